# Prometheus rules for Coppice. They expect each node to be a target of the job "coppice".
groups:
  - name: coppice
    rules:
      - alert: CoppiceDown
        expr: up{job="coppice"} == 0
        for: 2m
        labels: {severity: page}
        annotations: {summary: "A node does not answer. Read its log, and start it."}
      - alert: CoppiceFault
        expr: coppice_fault == 1
        for: 5m
        labels: {severity: page}
        annotations: {summary: "The server has failed or been taken over, or its flushes or cleaning fail. 'coppice status' says why."}
      - alert: CoppiceFlushIsLate
        expr: coppice_unflushed_bytes > 0 and time() - coppice_flushed_timestamp_seconds > 300
        for: 5m
        labels: {severity: page}
        annotations: {summary: "The bucket lacks minutes of writes, which would be lost with the host."}
      - alert: CoppiceJournalIsFilling
        expr: coppice_unflushed_bytes / coppice_unflushed_limit_bytes > 0.75 or coppice_fullest_share_ratio > 0.75
        for: 5m
        labels: {severity: page}
        annotations: {summary: "Writers are about to slow down, and then get ENOSPC. Check the bucket, or raise --journal-size."}
      - alert: CoppiceHostIsFilling
        expr: coppice_host_free_bytes < 2 * 1024^3
        for: 5m
        labels: {severity: page}
        annotations: {summary: "The data directory's disk is nearly full. Free space, or lower --cache-size."}
      - alert: CoppiceMountIsDown
        expr: coppice_mounts_down > 0
        for: 1m
        labels: {severity: page}
        annotations: {summary: "A mount did not come back after a restart. 'coppice status' says why."}
      - alert: CoppiceHasNoBucket
        expr: coppice_host_only == 1
        for: 15m
        labels: {severity: ticket}
        annotations: {summary: "Everything would be lost with the host. Give the server a --bucket."}
      - alert: CoppiceStandingCopyIsLate
        expr: coppice_standing_copy_overdue_seconds > 900
        for: 5m
        labels: {severity: ticket}
        annotations: {summary: "A standing copy's pushes fail, or cannot keep up. The log and 'coppice push --list' say which, and why."}
      - alert: CoppiceHasNoLeader
        expr: coppice_cluster_has_leader == 0
        for: 1m
        labels: {severity: page}
        annotations: {summary: "This node cannot reach most of its cluster, or none of those has reached the bucket since it started. Read its log."}
      - alert: CoppiceReplicaIsDown
        expr: coppice_replica_up == 0
        for: 5m
        labels: {severity: page}
        annotations: {summary: "Node {{ $labels.node }} is down, so the cluster has less to spare. Start it, or replace it."}
      - alert: CoppiceReplicaLags
        expr: coppice_replica_lag_bytes > 1024^3 and coppice_replica_up == 1
        for: 15m
        labels: {severity: ticket}
        annotations: {summary: "Node {{ $labels.node }} cannot keep up. Check its disk and its network."}
      - alert: CoppiceBucketIsFailing
        expr: sum without (verb) (rate(coppice_bucket_errors_total[10m])) / sum without (verb) (rate(coppice_bucket_requests_total[10m])) > 0.05
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "Many requests to a {{ $labels.bucket }} bucket fail, and are being tried again."}
      - alert: CoppiceSyncsAreSlow
        expr: histogram_quantile(0.99, rate(coppice_sync_duration_seconds_bucket[10m])) > 0.25
        for: 15m
        labels: {severity: ticket}
        annotations: {summary: "Syncs wait for the host's disk, or for other nodes."}
