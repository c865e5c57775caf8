# A user's own engine, with an init container and a volume, and a Service that is not labelled.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: mine
  labels: {detproxy/sidecar: "true"}
spec:
  selector:
    matchLabels: {app: mine}
  template:
    metadata:
      labels: {app: mine}
    spec:
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: fetch
          image: fetch:1
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
      containers:
        - name: server
          image: server:1
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          readinessProbe: {httpGet: {path: /health, port: 8000}}
          volumeMounts: [{name: weights, mountPath: /weights}]
      volumes: [{name: weights, emptyDir: {}}]
---
apiVersion: v1
kind: Service
metadata:
  name: mine
  labels: {detproxy/sidecar: "true"}
spec:
  selector: {app: mine}
  ports: [{port: 8000}]
---
apiVersion: v1
kind: Service
metadata:
  name: other
spec:
  ports: [{port: 80, targetPort: 8080}]
