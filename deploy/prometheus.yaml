---
# Scrapes every node, never the load balancer. alerts.yaml and grafana.json expect this job name.
rule_files: [alerts.yaml]

scrape_configs:
  - job_name: carom
    scrape_interval: 15s
    # Each node's --admin-listen address, where /metrics needs no key. On any other address, add:
    #   authorization: {credentials_file: /etc/prometheus/carom-admin-key}
    static_configs:
      - targets: ["127.0.0.1:9091", "127.0.0.1:9092"]
