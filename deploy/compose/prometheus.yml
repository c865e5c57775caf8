global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: detproxy
    static_configs:
      - targets: ["proxy:8401"]
