apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "detproxy.name" . }}
  labels: {{- include "detproxy.labels" . | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "detproxy.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "detproxy.labels" . | nindent 8 }}
      annotations:
        # The proxy reads both only at its start.
        checksum/config: {{ include "detproxy.config" . | sha256sum | quote }}
        checksum/secret: {{ toJson .Values.secret | sha256sum | quote }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{- end }}
    spec:
      serviceAccountName: {{ include "detproxy.name" . }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 10 }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: detproxy
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          env:
            - {name: DETPROXY_CONFIG, value: /etc/detproxy/config/config.yaml}
            - name: DETPROXY_STORE_PASSWORD
              valueFrom:
                secretKeyRef:
                  name: {{ include "detproxy.secret" . | quote }}
                  key: store-password
                  optional: {{ not (empty .Values.redis.url) }}
            - name: DETPROXY_ADMIN_TOKEN
              valueFrom:
                secretKeyRef:
                  name: {{ include "detproxy.secret" . | quote }}
                  key: admin-token
                  optional: true
            {{- with .Values.env }}{{ toYaml . | nindent 12 }}{{- end }}
          ports:
            - {name: http, containerPort: 8400}
            - {name: admin, containerPort: 8401}
          startupProbe:
            httpGet: {path: /-/healthy, port: admin}
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /-/ready, port: admin}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /-/healthy, port: admin}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:
              exec:
                command: [detproxy, drain, --settle, 5s]
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext: {{- include "detproxy.confined" . | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/detproxy/config, readOnly: true}
            - {name: secret, mountPath: /etc/detproxy/secret, readOnly: true}
            - {name: state, mountPath: /var/lib/detproxy}
      volumes:
        - name: config
          configMap:
            name: {{ include "detproxy.name" . }}
        - name: secret
          secret:
            secretName: {{ include "detproxy.secret" . | quote }}
        - name: state
          emptyDir: {}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "detproxy.selector" . | nindent 14 }}
      {{- range $field, $value := pick .Values "nodeSelector" "tolerations" "affinity" }}
      {{- with $value }}
      {{ $field }}: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
