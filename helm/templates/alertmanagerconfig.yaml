{{- /* alerts/alertmanager.yml in the operator's spelling, with the user's receivers. */}}

{{- define "train-exporter.matchers" }}
{{- $matchers := list }}
{{- range . }}
  {{- $parts := splitn " " 3 . }}
  {{- $matchers = append $matchers (dict "name" $parts._0 "matchType" $parts._1 "value" (trimAll `"` $parts._2)) }}
{{- end }}
{{- toJson $matchers }}
{{- end }}

{{- define "train-exporter.route" }}
{{- $route := dict }}
{{- range $key, $value := . }}
  {{- if eq $key "matchers" }}
    {{- $value = include "train-exporter.matchers" $value | fromJsonArray }}
  {{- else if eq $key "routes" }}
    {{- $children := list }}
    {{- range $value }}{{ $children = append $children (include "train-exporter.route" . | fromJson) }}{{ end }}
    {{- $value = $children }}
  {{- end }}
  {{- $_ := set $route (camelcase $key | untitle) $value }}
{{- end }}
{{- toJson $route }}
{{- end }}

{{- with .Values.alertmanagerConfig }}
{{- if .enabled }}
{{- include "train-exporter.needFiles" (list $ "files/alerts/alertmanager.yml") }}
{{- $source := $.Files.Get "files/alerts/alertmanager.yml" | fromYaml }}
{{- /* In a shared Alertmanager, the route must not take other people's alerts. */}}
{{- $_ := set $source.route "matchers" (list `alertname =~ "Training.+"`) }}

{{- $receivers := list }}
{{- range $name := list "pager" "warnings" }}
  {{- $receiver := get $.Values.alertmanagerConfig $name }}
  {{- if not $receiver }}
    {{- fail (printf "alertmanagerConfig.%s is empty, so its alerts would reach nobody: give a receiver such as {webhookConfigs: [{url: ...}]}" $name) }}
  {{- end }}
  {{- $receivers = append $receivers (set (deepCopy $receiver) "name" (print "training-" $name)) }}
{{- end }}

{{- $namespaces := eq .matcherStrategy "OnNamespace" | ternary $.Values.namespaces (list $.Release.Namespace) }}
{{- if not $namespaces }}
  {{- fail "namespaces is empty, but under alertmanagerConfig.matcherStrategy OnNamespace a config sees only the alerts of its own namespace: list the jobs' namespaces, or set that strategy to None both here and in your Alertmanager" }}
{{- end }}
{{- range $namespaces }}
---
apiVersion: monitoring.coreos.com/v1alpha1
kind: AlertmanagerConfig
metadata:
  name: {{ include "train-exporter.name" $ }}
  namespace: {{ quote . }}
  labels: {{- include "train-exporter.labels" (list $ $.Values.additionalLabels) | nindent 4 }}
spec:
  route: {{- include "train-exporter.route" $source.route | fromJson | toYaml | nindent 4 }}
  inhibitRules:
    {{- range $source.inhibit_rules }}
    - sourceMatch: {{ include "train-exporter.matchers" .source_matchers }}
      targetMatch: {{ include "train-exporter.matchers" .target_matchers }}
      equal: {{ toJson .equal }}
    {{- end }}
  receivers: {{- toYaml $receivers | nindent 4 }}
{{- end }}
{{- end }}
{{- end }}
