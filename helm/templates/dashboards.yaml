{{- with .Values.dashboards }}
{{- if .enabled }}
{{- include "train-exporter.needFiles" (list $ "files/dashboards/*.json") }}
{{- $labels := mergeOverwrite (dict "grafana_dashboard" "1") (.additionalLabels | default dict) }}
{{- range $path, $_ := $.Files.Glob "files/dashboards/*.json" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "train-exporter.name" $ }}-{{ base $path | trimSuffix ".json" }}
  namespace: {{ $.Values.dashboards.namespace | default $.Release.Namespace | quote }}
  labels: {{- include "train-exporter.labels" (list $ $labels) | nindent 4 }}
  {{- with $.Values.dashboards.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
data:
  # The sidecar puts the files of all ConfigMaps in one folder, so the name must be ours alone.
  train-exporter-{{ base $path }}: | {{- $.Files.Get $path | trim | nindent 4 }}
{{- end }}
{{- end }}
{{- end }}
