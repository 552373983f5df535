# /etc/quadriga is the viewer's folder from `quadriga secure`. See docs/operator/monitoring.md.
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yaml

scrape_configs:
  - job_name: quadriga-coordinator
    scheme: https
    authorization:
      credentials_file: /etc/quadriga/token
    tls_config:
      ca_file: /etc/quadriga/ca.crt
    static_configs:
      - targets: ["coordinator:7461"]

  - job_name: quadriga-worker
    scheme: https
    authorization:
      credentials_file: /etc/quadriga/token
    tls_config:
      ca_file: /etc/quadriga/ca.crt
      # Every worker's certificate is for this name, whatever its address.
      server_name: quadriga-worker
    http_sd_configs:
      - url: https://coordinator:7461/discovery/workers
        refresh_interval: 15s
        authorization:
          # Prometheus 2.42 fills in this default for scrapes, but not for discovery.
          type: Bearer
          credentials_file: /etc/quadriga/token
        tls_config:
          ca_file: /etc/quadriga/ca.crt
