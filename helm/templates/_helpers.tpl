{{/* (list $ moreLabels). Where both set a label, moreLabels wins. */}}
{{- define "train-exporter.labels" -}}
{{- $root := first . -}}
{{- $ours := dict "app.kubernetes.io/name" $root.Chart.Name "app.kubernetes.io/instance" $root.Release.Name
      "app.kubernetes.io/version" $root.Chart.AppVersion "app.kubernetes.io/managed-by" $root.Release.Service -}}
{{- mergeOverwrite $ours (last . | default dict) | toYaml -}}
{{- end }}

{{- define "train-exporter.name" -}}
{{- contains .Chart.Name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) -}}
{{- end }}

{{/* (list $ pattern). Fails if files/ lost its links, which would otherwise install no rules and say nothing. */}}
{{- define "train-exporter.needFiles" -}}
{{- if not ((first .).Files.Glob (last .)) -}}
{{- fail (printf "the chart has no %s: its files/ links to alerts/ and grafana/, so use a whole checkout with symbolic links, or `helm package`" (last .)) -}}
{{- end -}}
{{- end }}

{{/* A value without the spaces and quotes that shells and editors leave around it. */}}
{{- define "train-exporter.unquoted" -}}
{{- kindIs "string" . | ternary . (printf "%f" (float64 .)) | trim | trimAll "\"'“”‘’" | trim -}}
{{- end }}

{{/* (list name value). The milliseconds of a duration, which is written as in the exporter's own settings. */}}
{{- define "train-exporter.milliseconds" -}}
{{- $units := dict "ms" 1 "" 1000 -}}
{{- range $names, $size := dict "s sec secs second seconds" 1000 "m min mins minute minutes" 60000
      "h hr hrs hour hours" 3600000 "d day days" 86400000 -}}
  {{- range splitList " " $names }}{{ $_ := set $units . $size }}{{ end -}}
{{- end -}}
{{- $text := include "train-exporter.unquoted" (last .) | lower -}}
{{- $part := `(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*` -}}
{{- $parts := regexFindAll $part $text -1 -}}
{{- $valid := and (eq (join "" $parts) $text) (le (len $text) 40) -}}
{{- $total := 0.0 -}}
{{- range $parts -}}
  {{- $unit := regexReplaceAll $part . "${2}" -}}
  {{- $valid = and $valid (hasKey $units $unit) (or $unit (eq (len $parts) 1)) -}}
  {{- $total = regexReplaceAll $part . "${1}" | float64 | mulf (get $units $unit | default 0) | addf $total -}}
{{- end -}}
{{- if not (and $valid (ge $total 1.0) (lt $total 1e15)) -}}
  {{- fail (printf "%s is %s, but must be seconds above zero, or a number with a unit such as 15s, 45m or 1h30m" (first .) (toJson (last .))) -}}
{{- end -}}
{{- printf "%.0f" $total -}}
{{- end }}

{{/* (list name value). A URL without its last slash, or nothing. It must not be able to end a template or a string. */}}
{{- define "train-exporter.url" -}}
{{- $url := include "train-exporter.unquoted" (last . | default "") | trimSuffix "/" -}}
{{- if and $url (not (regexMatch `^(?i)https?://[^/:\s{}"'?#\\][^\s{}"'?#\\]*$` $url)) -}}
  {{- fail (printf "%s is %s, but must be an http:// or https:// URL without a query, such as https://example.com/path" (first .) (toJson (last .))) -}}
{{- end -}}
{{- $url -}}
{{- end }}
