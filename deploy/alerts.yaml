---
# Prometheus alerts, for a scrape job called "carom". docs/operations.md explains each failure.
groups:
  - name: carom
    rules:
      - alert: CaromNodeDown
        expr: up{job="carom"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The node does not respond to scrapes.

      - alert: CaromDatabaseDown
        expr: carom_database_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The database is unavailable or its disk is full, so writes return 503.

      - alert: CaromChangeLogStale
        expr: carom_change_log_age_seconds > 5
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The node is behind on the change log, and may serve stale targets.

      - alert: CaromRedisDown
        expr: carom_redis_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Redis is unavailable or rejects commands, so caching or shared rate limits do not work.

      - alert: CaromListStale
        expr: carom_lists_stale > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The latest file of a blocklist or allowlist was refused, so the previous one applies.

      - alert: CaromRequestsFailing
        expr: |
          sum without (source, status) (rate(carom_requests_total{status=~"5.."}[5m]))
            / sum without (source, status) (rate(carom_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: More than 1% of requests fail.

      - alert: CaromLookupsSlow
        expr: |
          histogram_quantile(0.99, sum without (source) (
            rate(carom_request_duration_seconds_bucket{source=~"redis|database"}[5m]))) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: More than 1% of the requests that miss the LRU take over 100 ms.

      - alert: CaromSpoolFilling
        expr: carom_spool_bytes / carom_spool_capacity_bytes > 0.5
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: Unsent clicks fill half of the spool.

      - alert: CaromClickEventSpoolFilling
        expr: carom_click_event_spool_bytes / carom_spool_capacity_bytes > 0.5
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: Undelivered click events fill half of their spool.

      - alert: CaromSpoolFailing
        expr: increase(carom_spool_errors_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The data directory is not writable, or contains a corrupt file.

      - alert: CaromClickBatchesQuarantined
        expr: increase(carom_click_batches_quarantined_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Click batches were moved to carom.click_quarantine instead of being counted.

      - alert: CaromClicksDropped
        expr: increase(carom_clicks_dropped_total[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: Clicks are being lost.

      - alert: CaromStatisticsDropped
        expr: increase(carom_statistics_dropped_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Rule hits and unknown paths are not being counted.

      - alert: CaromConnectionsEvicted
        expr: rate(carom_connections_evicted_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The node closes connections because it is out of file descriptors or buffers.

      - alert: CaromAccessLogDropping
        expr: increase(carom_access_log_dropped_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The access log is dropping entries.

      - alert: CaromCodesExhausted
        expr: increase(carom_codes_exhausted_total[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: Creates fail because ten consecutive generated codes collide.

      - alert: CaromCertificateExpiring
        expr: carom_certificates_expiring > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A TLS certificate was not renewed, and has less than a sixth of its lifetime left.

      - alert: CaromCertificateOrderFailing
        expr: carom_certificates_failing > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: A certificate cannot be obtained. `carom certificates list` shows the cause.
