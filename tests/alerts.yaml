# For `promtool test rules`. Each fault fires its own alert and no other; a sound sensor fires none.
rule_files: [../configs/alerts.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="dnsguard",instance="sound"}', values: 1x40}
      - {series: 'dnsguard_last_incident_timestamp_seconds{job="dnsguard",instance="sound"}', values: -9999x40}
      - {series: 'dnsguard_queries_total{job="dnsguard",instance="sound"}', values: 0+600x40}
      - {series: 'dnsguard_sensor_healthy{job="dnsguard",instance="sound"}', values: 1x40}
      - {series: 'dnsguard_packets_dropped_total{job="dnsguard",instance="sound"}', values: 7x40}
      - {series: 'dnsguard_records_unparsed_total{job="dnsguard",instance="sound"}', values: 0+6x40}
      - {series: 'dnsguard_lag_seconds{job="dnsguard",instance="sound"}', values: 1x40}
      - {series: 'dnsguard_retrains_total{job="dnsguard",instance="sound",outcome="failed"}', values: 1x40}
      - {series: 'dnsguard_model_timestamp_seconds{job="dnsguard",instance="sound"}', values: -86400x40}
      - {series: 'dnsguard_disk_free_bytes{job="dnsguard",instance="sound"}', values: 1e10x40}
      - {series: 'dnsguard_state_healthy{job="dnsguard",instance="sound"}', values: 1x40}
      - {series: 'dnsguard_output_waiting_events{job="dnsguard",instance="sound"}', values: 0x28 3 0x10}
      - {series: 'dnsguard_leak_bound_bytes_per_day{job="dnsguard",instance="sound"}', values: 150000x9 2000x9 3000x20}
      - {series: 'dnsguard_last_incident_timestamp_seconds{job="dnsguard",instance="Incident"}', values: -9999x24 1500x15}
      - {series: 'up{job="dnsguard",instance="Down"}', values: 1x24 0x15}
      - {series: 'dnsguard_queries_total{job="dnsguard",instance="NoQueries"}', values: 0+600x20 12000x19}
      - {series: 'dnsguard_sensor_healthy{job="dnsguard",instance="SensorSilent"}', values: 1x24 0x15}
      - {series: 'dnsguard_packets_dropped_total{job="dnsguard",instance="Drops"}', values: 0x24 5x15}
      - {series: 'dnsguard_records_unparsed_total{job="dnsguard",instance="Unparsed"}', values: 0+60x40}
      - {series: 'dnsguard_lag_seconds{job="dnsguard",instance="Lag"}', values: 0+10x40}
      - {series: 'dnsguard_retrains_total{job="dnsguard",instance="RetrainFailed",outcome="failed"}', values: 0x24 1x15}
      - {series: 'dnsguard_model_timestamp_seconds{job="dnsguard",instance="StaleModel"}', values: -700000x40}
      - {series: 'dnsguard_disk_free_bytes{job="dnsguard",instance="DiskFull"}', values: 1e10x24 1e6x15}
      - {series: 'dnsguard_state_healthy{job="dnsguard",instance="StateFault"}', values: 1x24 0x15}
      - {series: 'dnsguard_output_waiting_events{job="dnsguard",instance="OutputDown"}', values: 0x9 3x30}
      - {series: 'dnsguard_leak_bound_bytes_per_day{job="dnsguard",instance="RisingBound"}', values: 2000x9 5000x30}
      - {series: 'dnsguard_queries_total{job="dnsguard",instance="Unparsed"}', values: 0+600x40}
      - {series: 'dnsguard_source_up{job="dnsguard",instance="sound"}', values: 1x40}
      - {series: 'dnsguard_source_up{job="dnsguard",instance="SourceDown"}', values: 1x24 0x15}
      - {series: 'dnsguard_output_dropped_total{job="dnsguard",instance="sound"}', values: 2x40}
      - {series: 'dnsguard_output_dropped_total{job="dnsguard",instance="OutputDropped"}', values: 0x24 1x15}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="DnsguardSourceDown",instance="SourceDown"}', value: 1}
          - {labels: '{alertname="DnsguardIncident",instance="Incident"}', value: 1}
          - {labels: '{alertname="DnsguardDown",instance="Down"}', value: 1}
          - {labels: '{alertname="DnsguardNoQueries",instance="NoQueries"}', value: 1}
          - {labels: '{alertname="DnsguardSensorSilent",instance="SensorSilent"}', value: 1}
          - {labels: '{alertname="DnsguardDrops",instance="Drops"}', value: 1}
          - {labels: '{alertname="DnsguardUnparsed",instance="Unparsed"}', value: 1}
          - {labels: '{alertname="DnsguardLag",instance="Lag"}', value: 1}
          - {labels: '{alertname="DnsguardRetrainFailed",instance="RetrainFailed"}', value: 1}
          - {labels: '{alertname="DnsguardStaleModel",instance="StaleModel"}', value: 1}
          - {labels: '{alertname="DnsguardDiskFull",instance="DiskFull"}', value: 1}
          - {labels: '{alertname="DnsguardStateFault",instance="StateFault"}', value: 1}
          - {labels: '{alertname="DnsguardOutputDown",instance="OutputDown"}', value: 1}
          - {labels: '{alertname="DnsguardOutputDropped",instance="OutputDropped"}', value: 1}
          - {labels: '{alertname="DnsguardRisingBound",instance="RisingBound"}', value: 1}
