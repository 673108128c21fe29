# prometheus --config.file deploy/monitoring/prometheus.yml --web.listen-address 127.0.0.1:9090
global:
  scrape_interval: 10s
  scrape_timeout: 5s # A scrape waits up to 2 s for a frozen replica.
  evaluation_interval: 10s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: spillover
    # List every router. /metrics needs no key; with --ssl-certfile, add `scheme: https`.
    static_configs:
      - targets: ["127.0.0.1:30000"]
