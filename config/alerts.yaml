# Prometheus alert rules for Capstan. docs/reference/alerts.md says what to do about each.
# Other programs publish some of the same names, so rules keep to targets that have capstan_build_info.
groups:
  - name: capstan
    rules:
      - alert: CapstanDown
        expr: absent(capstan_build_info)
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: No Capstan manager can be scraped.
      - alert: CapstanNoLeader
        expr: max by (job, namespace, name) (leader_election_master_status and on (job, instance) capstan_build_info) == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: No replica of {{ $labels.job }} holds Lease {{ $labels.name }}, so its controllers are not running.
      - alert: CapstanShardDown
        expr: max by (name) (capstan_shard_info) unless on (name) leader_election_master_status == 1
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: No manager that can be scraped holds Lease {{ $labels.name }}, so nothing manages that shard's Clusters.
      - alert: CapstanCoordinatorDown
        expr: count(leader_election_master_status{name=~"capstan-shard-.+"}) unless count(capstan_shard_info)
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Shards are running, but their coordinator is not.
      - alert: CapstanShardMisassigned
        expr: max by (cluster_namespace, reason) (capstan_shard_misassigned_clusters) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Namespace {{ $labels.cluster_namespace }} has Clusters, and not exactly one shard ({{ $labels.reason }}).
      - alert: CapstanCannotRead
        expr: >-
          max by (job, controller) (capstan_cache_synced == bool 0) > 0
          or sum by (job, controller) (capstan_waiting_objects{reason="ReadableObject"}) > 0
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: The {{ $labels.controller }} controller cannot read objects that it needs.
      - alert: CapstanReconcileFailing
        expr: sum by (job, controller) (capstan_failing_objects) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: The {{ $labels.controller }} controller keeps failing on {{ $value }} objects.
      - alert: CapstanClusterUnreachable
        expr: >-
          max by (cluster_namespace, cluster_name) (capi_cluster_cache_connection_up and on (job, instance) capstan_build_info) == 0
          and on (cluster_namespace, cluster_name) label_replace(label_replace(
            capi_cluster_status_condition{type="ControlPlaneInitialized", status="True"} == 1
            unless on (namespace, name) capi_cluster_status_phase{phase="Deleting"} == 1,
          "cluster_namespace", "$1", "namespace", "(.*)"), "cluster_name", "$1", "name", "(.*)")
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: The API server of cluster {{ $labels.cluster_namespace }}/{{ $labels.cluster_name }} cannot be reached.
      - alert: CapstanClusterUnavailable
        expr: >-
          max by (namespace, name) (capi_cluster_status_condition{type="Available", status="True"} and on (job, instance) capstan_build_info) == 0
          unless on (namespace, name) capi_cluster_status_phase{phase="Deleting"} == 1
          unless on (namespace, name) capi_cluster_status_condition{type="Paused", status="True"} == 1
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: Cluster {{ $labels.namespace }}/{{ $labels.name }} is not Available.
      - alert: CapstanRemediationHeld
        expr: >-
          max by (namespace, name, cluster_name) (
            capi_machinehealthcheck_status_condition{type="RemediationHeld", status="True"} and on (job, instance) capstan_build_info
          ) == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: MachineHealthCheck {{ $labels.namespace }}/{{ $labels.name }} has unhealthy Machines that it does not remediate.
      - alert: CapstanFieldConflict
        expr: max by (cluster_namespace, cluster_name, kind, field, manager) (capstan_field_conflict) == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Field {{ $labels.field }} of a {{ $labels.kind }} in cluster {{ $labels.cluster_namespace }}/{{ $labels.cluster_name }} keeps being reverted.
      - alert: CapstanClusterStalled
        expr: max by (cluster_namespace, cluster_name, reason) (capstan_cluster_stalled) == 1
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: Cluster {{ $labels.cluster_namespace }}/{{ $labels.cluster_name }} makes no progress ({{ $labels.reason }}).
      - alert: CapstanRolloutHalted
        expr: max by (plan_namespace, plan_name) (capstan_rollout_plan_halted) == 1
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: RolloutPlan {{ $labels.plan_namespace }}/{{ $labels.plan_name }} has halted a change, because Clusters failed.
      - alert: CapstanRolloutBlocked
        expr: >-
          max by (cluster_namespace, cluster_name, reason) (
            capstan_cluster_rollout_waiting{reason=~"NeverOpen|PolicyUnreadable|WaveEmpty|NoSuccess|PlanInvalid|PlanMissing"}
          ) == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: The rollouts of cluster {{ $labels.cluster_namespace }}/{{ $labels.cluster_name }} wait until someone acts ({{ $labels.reason }}).
      - alert: CapstanMachinesOverdue
        expr: max by (cluster_namespace, cluster_name) (capstan_cluster_expired_machines) > 0
        for: 8d
        labels:
          severity: warning
        annotations:
          summary: Cluster {{ $labels.cluster_namespace }}/{{ $labels.cluster_name }} has had Machines past their maximum age for over a week.
      - alert: CapstanEtcdSnapshotTooOld
        expr: >-
          time() - max by (cluster_namespace, cluster_name) (capstan_cluster_etcd_snapshot_timestamp_seconds)
          > 2 * max by (cluster_namespace, cluster_name) (capstan_cluster_etcd_snapshot_interval_seconds)
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: Cluster {{ $labels.cluster_namespace }}/{{ $labels.cluster_name }} has no etcd snapshot from the last two intervals.
      - alert: CapstanClusterDeletionStuck
        expr: max by (namespace, name) (capi_cluster_status_phase{phase="Deleting"} and on (job, instance) capstan_build_info) == 1
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: Cluster {{ $labels.namespace }}/{{ $labels.name }} has been deleting for over an hour.
      - alert: CapstanClusterCertificateExpiring
        expr: min by (cluster_namespace, cluster_name, certificate) (capstan_cluster_certificate_expiration_timestamp_seconds) - time() < 30 * 86400
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: The {{ $labels.certificate }} certificate of cluster {{ $labels.cluster_namespace }}/{{ $labels.cluster_name }} has under 30 days left.
      - alert: CapstanWebhookCertificateExpiring
        expr: min by (job) (capstan_webhook_certificate_expiration_timestamp_seconds) - time() < 7 * 86400
        for: 15m
        labels:
          severity: critical
        annotations:
          summary: The webhook certificate has under 7 days left. Once it expires, Cluster API objects cannot be changed.
