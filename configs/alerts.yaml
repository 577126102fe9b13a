# Prometheus alert rules. They expect the scrape job to be named dnsguard.
groups:
  - name: dnsguard
    rules:
      - alert: DnsguardIncident
        # By time, not by a counter's rise, which a restart before the next scrape would hide.
        expr: time() - dnsguard_last_incident_timestamp_seconds < 900
        labels: {severity: critical}
        annotations:
          summary: An incident opened or escalated on {{ $labels.instance }}.
          description: Read it with `dnsguard incidents list --open`.

      - alert: DnsguardDown
        expr: up{job="dnsguard"} == 0 or absent(up{job="dnsguard"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: dnsguard cannot be scraped, so may not be watching.

      - alert: DnsguardNoQueries
        expr: increase(dnsguard_queries_total[5m]) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} sees no queries. Check the mirror, the log or the resolver."

      - alert: DnsguardSourceDown
        expr: dnsguard_source_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is cut off from {{ $labels.source }}."

      - alert: DnsguardSensorSilent
        expr: dnsguard_sensor_healthy == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The sensor {{ $labels.sensor }} is silent, or its clock is wrong.

      - alert: DnsguardDrops
        expr: increase(dnsguard_packets_dropped_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} lost traffic unread, so its bound is degraded."

      - alert: DnsguardUnparsed
        expr: >-
          rate(dnsguard_records_unparsed_total[10m])
          / (rate(dnsguard_records_unparsed_total[10m]) + rate(dnsguard_queries_total[10m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot parse over 5% of what should be queries."

      - alert: DnsguardLag
        expr: dnsguard_lag_seconds > 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is more than a minute behind."

      - alert: DnsguardRetrainFailed
        expr: increase(dnsguard_retrains_total{outcome=~"failed|timed_out"}[2h]) > 0
        labels: {severity: warning}
        annotations:
          summary: A retrain failed on {{ $labels.instance }}. The journal says why.

      - alert: DnsguardStaleModel
        expr: time() - dnsguard_model_timestamp_seconds > 7 * 86400
        labels: {severity: warning}
        annotations:
          summary: The model on {{ $labels.instance }} is a week old. `dnsguard model list` says why.

      - alert: DnsguardDiskFull
        expr: dnsguard_disk_free_bytes < 256 * 1024 * 1024
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The state's disk on {{ $labels.instance }} is nearly full.

      - alert: DnsguardStateFault
        expr: dnsguard_state_healthy == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} detects, but its state is damaged or cannot be written."

      - alert: DnsguardOutputDown
        expr: dnsguard_output_waiting_events > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Events wait for the {{ $labels.output }} output of {{ $labels.instance }}.

      - alert: DnsguardOutputDropped
        expr: increase(dnsguard_output_dropped_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.output }} output of {{ $labels.instance }} will never get some events.

      - alert: DnsguardRisingBound
        expr: >-
          dnsguard_leak_bound_bytes_per_day
          > 2 * min_over_time(dnsguard_leak_bound_bytes_per_day[14d])
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The leak bound on {{ $labels.instance }} has doubled. Someone may be pushing it.
