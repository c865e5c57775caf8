{{/* Short enough for a suffix, and for the hash that a StatefulSet adds to its name in a label. */}}
{{- define "detproxy.name" -}}
{{- contains "detproxy" .Release.Name | ternary .Release.Name (print .Release.Name "-detproxy") | trunc 46 | trimSuffix "-" -}}
{{- end }}

{{- define "detproxy.secret" -}}
{{- .Values.secret.existing | default (include "detproxy.name" .) -}}
{{- end }}

{{- define "detproxy.selector" -}}
app.kubernetes.io/name: detproxy
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "detproxy.redisSelector" -}}
app.kubernetes.io/name: redis
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/part-of: detproxy
{{- end }}

{{- define "detproxy.labels" -}}
{{ include "detproxy.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "detproxy.config" -}}
{{- $store := .Values.redis.url | default (printf "redis://%s-redis:6379/0" (include "detproxy.name" .)) -}}
{{- $drain := dict "drain" (printf "%ds" (int .Values.drainSeconds)) -}}
{{- merge (dict "store" $store "timeouts" $drain) (deepCopy .Values.config) | toYaml -}}
{{- end }}

{{- define "detproxy.confined" -}}
readOnlyRootFilesystem: true
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
{{- end }}
