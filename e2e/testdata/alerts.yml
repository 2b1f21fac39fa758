# For promtool: every alert fires for the node "sick", and none for the node "well".
rule_files: [../../deploy/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="coppice", instance="sick"}', values: 0+0x30}
      - {series: 'up{job="coppice", instance="well"}', values: 1+0x30}
      - {series: 'coppice_fault{instance="sick"}', values: 1+0x30}
      - {series: 'coppice_fault{instance="well"}', values: 0+0x30}
      - {series: 'coppice_unflushed_bytes{instance="sick"}', values: 80+0x30}
      - {series: 'coppice_unflushed_bytes{instance="well"}', values: 1+0x30}
      - {series: 'coppice_unflushed_limit_bytes{instance="sick"}', values: 100+0x30}
      - {series: 'coppice_unflushed_limit_bytes{instance="well"}', values: 100+0x30}
      - {series: 'coppice_flushed_timestamp_seconds{instance="sick"}', values: 0+0x30}
      - {series: 'coppice_flushed_timestamp_seconds{instance="well"}', values: 0+60x30}
      - {series: 'coppice_host_free_bytes{instance="sick"}', values: 1e9+0x30}
      - {series: 'coppice_host_free_bytes{instance="well"}', values: 1e11+0x30}
      - {series: 'coppice_mounts_down{instance="sick"}', values: 1+0x30}
      - {series: 'coppice_mounts_down{instance="well"}', values: 0+0x30}
      - {series: 'coppice_host_only{instance="sick"}', values: 1+0x30}
      - {series: 'coppice_host_only{instance="well"}', values: 0+0x30}
      - {series: 'coppice_standing_copy_overdue_seconds{instance="sick"}', values: 0+60x30}
      - {series: 'coppice_standing_copy_overdue_seconds{instance="well"}', values: 20+0x30}
      - {series: 'coppice_cluster_has_leader{instance="sick"}', values: 0+0x30}
      - {series: 'coppice_cluster_has_leader{instance="well"}', values: 1+0x30}
      - {series: 'coppice_replica_up{node="a", instance="sick"}', values: 0+0x30}
      - {series: 'coppice_replica_up{node="a", instance="well"}', values: 1+0x30}
      - {series: 'coppice_replica_up{node="b", instance="sick"}', values: 1+0x30}
      - {series: 'coppice_replica_up{node="b", instance="well"}', values: 1+0x30}
      - {series: 'coppice_replica_lag_bytes{node="b", instance="sick"}', values: 2e9+0x30}
      - {series: 'coppice_replica_lag_bytes{node="b", instance="well"}', values: 1e6+0x30}
      - {series: 'coppice_bucket_requests_total{bucket="store", verb="put", instance="sick"}', values: 0+100x30}
      - {series: 'coppice_bucket_requests_total{bucket="store", verb="put", instance="well"}', values: 0+100x30}
      - {series: 'coppice_bucket_errors_total{bucket="store", verb="put", instance="sick"}', values: 0+10x30}
      - {series: 'coppice_bucket_errors_total{bucket="store", verb="put", instance="well"}', values: 0+1x30}
      - {series: 'coppice_sync_duration_seconds_bucket{le="0.25", instance="sick"}', values: 0+90x30}
      - {series: 'coppice_sync_duration_seconds_bucket{le="0.25", instance="well"}', values: 0+100x30}
      - {series: 'coppice_sync_duration_seconds_bucket{le="1", instance="sick"}', values: 0+100x30}
      - {series: 'coppice_sync_duration_seconds_bucket{le="1", instance="well"}', values: 0+100x30}
      - {series: 'coppice_sync_duration_seconds_bucket{le="+Inf", instance="sick"}', values: 0+100x30}
      - {series: 'coppice_sync_duration_seconds_bucket{le="+Inf", instance="well"}', values: 0+100x30}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="CoppiceDown", instance="sick"}', value: 1}
          - {labels: '{alertname="CoppiceFault", instance="sick"}', value: 1}
          - {labels: '{alertname="CoppiceFlushIsLate", instance="sick"}', value: 1}
          - {labels: '{alertname="CoppiceJournalIsFilling", instance="sick"}', value: 1}
          - {labels: '{alertname="CoppiceHostIsFilling", instance="sick"}', value: 1}
          - {labels: '{alertname="CoppiceMountIsDown", instance="sick"}', value: 1}
          - {labels: '{alertname="CoppiceHasNoBucket", instance="sick"}', value: 1}
          - {labels: '{alertname="CoppiceStandingCopyIsLate", instance="sick"}', value: 1}
          - {labels: '{alertname="CoppiceHasNoLeader", instance="sick"}', value: 1}
          - {labels: '{alertname="CoppiceReplicaIsDown", instance="sick"}', value: 1}
          - {labels: '{alertname="CoppiceReplicaLags", instance="sick"}', value: 1}
          - {labels: '{alertname="CoppiceBucketIsFailing", instance="sick"}', value: 1}
          - {labels: '{alertname="CoppiceSyncsAreSlow", instance="sick"}', value: 1}
