---
# For `promtool test rules`. Each alert must fire for the unhealthy node, and not for the healthy one.
rule_files: [../../deploy/alerts.yaml]

tests:
  - interval: 1m
    input_series:
      - series: up{job="carom", instance="healthy"}
        values: 1x20
      - series: up{job="carom", instance="unhealthy"}
        values: 0x20
    alert_rule_test:
      - alertname: CaromNodeDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: carom, instance: unhealthy, severity: critical}
            exp_annotations:
              summary: The node does not respond to scrapes.

  - interval: 1m
    input_series:
      - series: carom_database_up{job="carom", instance="healthy"}
        values: 1x20
      - series: carom_database_up{job="carom", instance="unhealthy"}
        values: 0x20
    alert_rule_test:
      - alertname: CaromDatabaseDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: carom, instance: unhealthy, severity: critical}
            exp_annotations:
              summary: The database is unavailable or its disk is full, so writes return 503.

  - interval: 1m
    input_series:
      - series: carom_change_log_age_seconds{job="carom", instance="healthy"}
        values: 0.1x20
      - series: carom_change_log_age_seconds{job="carom", instance="unhealthy"}
        values: 0+60x20
    alert_rule_test:
      - alertname: CaromChangeLogStale
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: carom, instance: unhealthy, severity: critical}
            exp_annotations:
              summary: The node is behind on the change log, and may serve stale targets.

  - interval: 1m
    input_series:
      - series: carom_redis_up{job="carom", instance="healthy"}
        values: 1x20
      - series: carom_redis_up{job="carom", instance="unhealthy"}
        values: 0x20
    alert_rule_test:
      - alertname: CaromRedisDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: carom, instance: unhealthy, severity: warning}
            exp_annotations:
              summary: Redis is unavailable or rejects commands, so caching or shared rate limits do not work.

  - interval: 1m
    input_series:
      - series: carom_requests_total{source="lru", status="302", job="carom", instance="healthy"}
        values: 0+1000x20
      - series: carom_requests_total{source="lru", status="302", job="carom", instance="unhealthy"}
        values: 0+1000x20
      - series: carom_requests_total{source="other", status="503", job="carom", instance="healthy"}
        values: 0+5x20
      - series: carom_requests_total{source="other", status="503", job="carom", instance="unhealthy"}
        values: 0+20x20
    alert_rule_test:
      - alertname: CaromRequestsFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: carom, instance: unhealthy, severity: critical}
            exp_annotations:
              summary: More than 1% of requests fail.

  - interval: 1m
    input_series:
      - series: carom_request_duration_seconds_bucket{source="database", le="0.1", job="carom", instance="healthy"}
        values: 0+995x20
      - series: carom_request_duration_seconds_bucket{source="database", le="0.1", job="carom", instance="unhealthy"}
        values: 0+900x20
      - series: carom_request_duration_seconds_bucket{source="database", le="0.25", job="carom", instance="healthy"}
        values: 0+1000x20
      - series: carom_request_duration_seconds_bucket{source="database", le="0.25", job="carom", instance="unhealthy"}
        values: 0+1000x20
      - series: carom_request_duration_seconds_bucket{source="database", le="+Inf", job="carom", instance="healthy"}
        values: 0+1000x20
      - series: carom_request_duration_seconds_bucket{source="database", le="+Inf", job="carom", instance="unhealthy"}
        values: 0+1000x20
    alert_rule_test:
      - alertname: CaromLookupsSlow
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: carom, instance: unhealthy, severity: warning}
            exp_annotations:
              summary: More than 1% of the requests that miss the LRU take over 100 ms.

  - interval: 1m
    input_series:
      - series: carom_spool_bytes{job="carom", instance="healthy"}
        values: 10x20
      - series: carom_spool_bytes{job="carom", instance="unhealthy"}
        values: 60x20
      - series: carom_spool_capacity_bytes{job="carom", instance="healthy"}
        values: 100x20
      - series: carom_spool_capacity_bytes{job="carom", instance="unhealthy"}
        values: 100x20
    alert_rule_test:
      - alertname: CaromSpoolFilling
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: carom, instance: unhealthy, severity: warning}
            exp_annotations:
              summary: Unsent clicks fill half of the spool.

  - interval: 1m
    input_series:
      - series: carom_click_batches_quarantined_total{job="carom", instance="healthy"}
        values: 3x20
      - series: carom_click_batches_quarantined_total{job="carom", instance="unhealthy"}
        values: 0+1x20
    alert_rule_test:
      - alertname: CaromClickBatchesQuarantined
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: carom, instance: unhealthy, severity: warning}
            exp_annotations:
              summary: Click batches were moved to carom.click_quarantine instead of being counted.

  - interval: 1m
    input_series:
      - series: carom_spool_errors_total{job="carom", instance="healthy"}
        values: 3x20
      - series: carom_spool_errors_total{job="carom", instance="unhealthy"}
        values: 0+1x20
    alert_rule_test:
      - alertname: CaromSpoolFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: carom, instance: unhealthy, severity: warning}
            exp_annotations:
              summary: The data directory is not writable, or contains a corrupt file.

  - interval: 1m
    input_series:
      - series: carom_clicks_dropped_total{job="carom", instance="healthy"}
        values: 3x20
      - series: carom_clicks_dropped_total{job="carom", instance="unhealthy"}
        values: 0+1x20
    alert_rule_test:
      - alertname: CaromClicksDropped
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: carom, instance: unhealthy, severity: critical}
            exp_annotations:
              summary: Clicks are being lost.

  - interval: 1m
    input_series:
      - series: carom_connections_evicted_total{job="carom", instance="healthy"}
        values: 3x20
      - series: carom_connections_evicted_total{job="carom", instance="unhealthy"}
        values: 0+1x20
    alert_rule_test:
      - alertname: CaromConnectionsEvicted
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: carom, instance: unhealthy, severity: warning}
            exp_annotations:
              summary: The node closes connections because it is out of file descriptors or buffers.

  - interval: 1m
    input_series:
      - series: carom_access_log_dropped_total{job="carom", instance="healthy"}
        values: 3x20
      - series: carom_access_log_dropped_total{job="carom", instance="unhealthy"}
        values: 0+1x20
    alert_rule_test:
      - alertname: CaromAccessLogDropping
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: carom, instance: unhealthy, severity: warning}
            exp_annotations:
              summary: The access log is dropping entries.

  - interval: 1m
    input_series:
      - series: carom_codes_exhausted_total{job="carom", instance="healthy"}
        values: 3x20
      - series: carom_codes_exhausted_total{job="carom", instance="unhealthy"}
        values: 0+1x20
    alert_rule_test:
      - alertname: CaromCodesExhausted
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: carom, instance: unhealthy, severity: critical}
            exp_annotations:
              summary: Creates fail because ten consecutive generated codes collide.

  - interval: 1m
    input_series:
      - series: carom_lists_stale{job="carom", instance="healthy"}
        values: 0x20
      - series: carom_lists_stale{job="carom", instance="unhealthy"}
        values: 1x20
    alert_rule_test:
      - alertname: CaromListStale
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: carom, instance: unhealthy, severity: warning}
            exp_annotations:
              summary: The latest file of a blocklist or allowlist was refused, so the previous one applies.

  - interval: 1m
    input_series:
      - series: carom_statistics_dropped_total{job="carom", instance="healthy"}
        values: 3x20
      - series: carom_statistics_dropped_total{job="carom", instance="unhealthy"}
        values: 0+1x20
    alert_rule_test:
      - alertname: CaromStatisticsDropped
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: carom, instance: unhealthy, severity: warning}
            exp_annotations:
              summary: Rule hits and unknown paths are not being counted.

  - interval: 1m
    input_series:
      - series: carom_certificates_expiring{job="carom", instance="healthy"}
        values: 0x20
      - series: carom_certificates_expiring{job="carom", instance="unhealthy"}
        values: 0x9 1x10
    alert_rule_test:
      - alertname: CaromCertificateExpiring
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: carom, instance: unhealthy, severity: critical}
            exp_annotations:
              summary: A TLS certificate was not renewed, and has less than a sixth of its lifetime left.

  - interval: 1m
    input_series:
      - series: carom_certificates_failing{job="carom", instance="recent"}
        values: 0x39 1x30
      - series: carom_certificates_failing{job="carom", instance="unhealthy"}
        values: 1x70
    alert_rule_test:
      - alertname: CaromCertificateOrderFailing
        eval_time: 70m
        exp_alerts:
          - exp_labels: {job: carom, instance: unhealthy, severity: warning}
            exp_annotations:
              summary: A certificate cannot be obtained. `carom certificates list` shows the cause.
