{{- if .Values.rules.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "detproxy.name" . }}
  labels: {{- include "detproxy.labels" . | nindent 4 }}
    {{- with .Values.rules.labels }}{{ toYaml . | nindent 4 }}{{- end }}
spec: {{- .Files.Get "rules/alerts.yaml" | nindent 2 }}
{{- end }}
