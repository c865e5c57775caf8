apiVersion: 1
providers:
  - name: detproxy
    type: file
    options:
      path: /etc/grafana/dashboards
