apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "detproxy.name" . }}
  labels: {{- include "detproxy.labels" . | nindent 4 }}
data:
  config.yaml: | {{- include "detproxy.config" . | nindent 4 }}
