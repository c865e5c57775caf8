{{- $policy := .Values.networkPolicy }}
{{- if $policy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "detproxy.name" . }}
  labels: {{- include "detproxy.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "detproxy.selector" . | nindent 6 }}
  policyTypes: [Ingress{{ if $policy.egress }}, Egress{{ end }}]
  # A rule with no peers would admit everyone, so it is left out.
  ingress:
    {{- with $policy.clients }}
    - ports: [{port: 8400}]
      from: {{- toYaml . | nindent 8 }}
    {{- end }}
    {{- with $policy.admin }}
    - ports: [{port: 8401}]
      from: {{- toYaml . | nindent 8 }}
    {{- end }}
  {{- if $policy.egress }}
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    {{- if not .Values.redis.url }}
    - ports: [{port: 6379}]
      to:
        - podSelector:
            matchLabels: {{- include "detproxy.redisSelector" . | nindent 14 }}
    {{- end }}
    {{- toYaml $policy.egress | nindent 4 }}
  {{- end }}
{{- if not .Values.redis.url }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "detproxy.name" . }}-redis
  labels: {{- include "detproxy.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "detproxy.redisSelector" . | nindent 6 }}
  ingress:
    - ports: [{port: 6379}]
      from:
        - podSelector:
            matchLabels: {{- include "detproxy.selector" . | nindent 14 }}
{{- end }}
{{- end }}
