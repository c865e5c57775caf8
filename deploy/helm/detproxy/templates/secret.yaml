{{- $secret := .Values.secret }}
{{- if $secret.existing }}
{{- if or $secret.storePassword $secret.adminToken $secret.files }}
{{- fail "secret.existing takes the place of secret.storePassword, adminToken and files: set one or the others" }}
{{- end }}
{{- else }}
{{- $password := $secret.storePassword | b64enc }}
{{- if not (or $password .Values.redis.url) }}
{{- /* A running Redis keeps the password that it started with, so an upgrade must too. */}}
{{- $installed := lookup "v1" "Secret" .Release.Namespace (include "detproxy.name" .) }}
{{- $password = dig "data" "store-password" "" $installed | default (randAlphaNum 32 | b64enc) }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "detproxy.name" . }}
  labels: {{- include "detproxy.labels" . | nindent 4 }}
data:
  store-password: {{ $password | quote }}
  admin-token: {{ $secret.adminToken | b64enc | quote }}
  {{- range $name, $text := $secret.files }}
  {{ $name | quote }}: {{ $text | b64enc | quote }}
  {{- end }}
{{- end }}
