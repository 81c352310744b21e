# For `promtool test rules`, which `make test-alerts` runs. Each alert fires after its delay and not before, and look-alike
# series do not set it off. tests/metrics.rs checks that the manager really publishes these metrics.
rule_files: [../config/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: the manager is gone
    interval: 1m
    input_series:
      - {series: 'capstan_build_info{job="capstan", instance="a"}', values: 1 1 stale}
    alert_rule_test:
      - {alertname: CapstanDown, eval_time: 6m}
      - alertname: CapstanDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: No Capstan manager can be scraped.}

  - name: the manager is in trouble
    interval: 1m
    input_series:
      - {series: 'capstan_build_info{job="capstan", instance="a"}', values: 1+0x20}
      - {series: 'capstan_build_info{job="capstan", instance="b"}', values: 1+0x20}
      - {series: 'leader_election_master_status{job="capstan", instance="a", name="core"}', values: 0+0x20}
      - {series: 'leader_election_master_status{job="capstan", instance="a", name="held"}', values: 0+0x20}
      - {series: 'leader_election_master_status{job="capstan", instance="b", name="held"}', values: 1+0x20}
      - {series: 'leader_election_master_status{job="other", instance="c", name="other"}', values: 0+0x20}
      - {series: 'capstan_cache_synced{job="capstan", controller="machine"}', values: 0+0x20}
      - {series: 'capstan_cache_synced{job="capstan", controller="cluster"}', values: 1+0x20}
      - {series: 'capstan_waiting_objects{job="capstan", controller="topology", reason="ReadableObject"}', values: 1+0x20}
      - {series: 'capstan_waiting_objects{job="capstan", controller="cluster", reason="Drain"}', values: 1+0x20}
      - {series: 'capstan_failing_objects{job="capstan", controller="machine"}', values: 3+0x20}
      - {series: 'capstan_failing_objects{job="capstan", controller="cluster"}', values: 0+0x20}
      # The tests' clock starts at 0, so these are 6 and 8 days away.
      - {series: 'capstan_webhook_certificate_expiration_timestamp_seconds{job="capstan"}', values: 518400+0x20}
      - {series: 'capstan_webhook_certificate_expiration_timestamp_seconds{job="renewed"}', values: 691200+0x20}
    alert_rule_test:
      - {alertname: CapstanNoLeader, eval_time: 4m}
      - alertname: CapstanNoLeader
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, job: capstan, name: core}
            exp_annotations: {summary: "No replica of capstan holds Lease core, so its controllers are not running."}
      - {alertname: CapstanCannotRead, eval_time: 9m}
      - alertname: CapstanCannotRead
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, job: capstan, controller: machine}
            exp_annotations: {summary: The machine controller cannot read objects that it needs.}
          - exp_labels: {severity: critical, job: capstan, controller: topology}
            exp_annotations: {summary: The topology controller cannot read objects that it needs.}
      - {alertname: CapstanReconcileFailing, eval_time: 14m}
      - alertname: CapstanReconcileFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: capstan, controller: machine}
            exp_annotations: {summary: The machine controller keeps failing on 3 objects.}
      - {alertname: CapstanWebhookCertificateExpiring, eval_time: 14m}
      - alertname: CapstanWebhookCertificateExpiring
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, job: capstan}
            exp_annotations:
              summary: The webhook certificate has under 7 days left. Once it expires, Cluster API objects cannot be changed.

  - name: clusters are down, new, paused or being deleted
    interval: 1m
    input_series:
      - {series: 'capstan_build_info{job="capstan"}', values: 1+0x60}
      - {series: 'capi_cluster_cache_connection_up{job="capstan", cluster_namespace="shop", cluster_name="down"}', values: 0+0x60}
      - {series: 'capi_cluster_cache_connection_up{job="capstan", cluster_namespace="shop", cluster_name="new"}', values: 0+0x60}
      - {series: 'capi_cluster_cache_connection_up{job="capstan", cluster_namespace="shop", cluster_name="old"}', values: 0+0x60}
      - series: capi_cluster_status_condition{job="capstan", namespace="shop", name="down", type="ControlPlaneInitialized", status="True"}
        values: 1+0x60
      - series: capi_cluster_status_condition{job="capstan", namespace="shop", name="old", type="ControlPlaneInitialized", status="True"}
        values: 1+0x60
      - series: capi_cluster_status_condition{job="capstan", namespace="shop", name="down", type="Available", status="True"}
        values: 0+0x60
      - series: capi_cluster_status_condition{job="capstan", namespace="shop", name="old", type="Available", status="True"}
        values: 0+0x60
      - series: capi_cluster_status_condition{job="capstan", namespace="shop", name="paused", type="Available", status="True"}
        values: 0+0x60
      - series: capi_cluster_status_condition{job="capstan", namespace="shop", name="paused", type="Paused", status="True"}
        values: 1+0x60
      - {series: 'capi_cluster_status_phase{job="capstan", namespace="shop", name="old", phase="Deleting"}', values: 1+0x60}
      - {series: 'capi_cluster_status_phase{job="capstan", namespace="shop", name="down", phase="Deleting"}', values: 0+0x60}
    alert_rule_test:
      - {alertname: CapstanClusterUnreachable, eval_time: 4m}
      - alertname: CapstanClusterUnreachable
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, cluster_namespace: shop, cluster_name: down}
            exp_annotations: {summary: The API server of cluster shop/down cannot be reached.}
      - {alertname: CapstanClusterUnavailable, eval_time: 29m}
      - alertname: CapstanClusterUnavailable
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, name: down}
            exp_annotations: {summary: Cluster shop/down is not Available.}
      - {alertname: CapstanClusterDeletionStuck, eval_time: 59m}
      - alertname: CapstanClusterDeletionStuck
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, name: old}
            exp_annotations: {summary: Cluster shop/old has been deleting for over an hour.}

  - name: a cluster needs attention
    interval: 1m
    input_series:
      - {series: 'capstan_build_info{job="capstan"}', values: 1+0x20}
      - {series: 'capstan_cluster_stalled{cluster_namespace="shop", cluster_name="a", reason="DrainStalled"}', values: 1+0x20}
      - {series: 'capstan_cluster_stalled{cluster_namespace="shop", cluster_name="b"}', values: 0+0x20}
      - series: capi_machinehealthcheck_status_condition{job="capstan", namespace="shop", name="web", cluster_name="a", type="RemediationHeld", status="True"}
        values: 1+0x20
      - series: capstan_field_conflict{cluster_namespace="shop", cluster_name="a", kind="Node", name="n", field="spec.taints", manager="m"}
        values: 1+0x20
      # These are 29 and 31 days away.
      - series: capstan_cluster_certificate_expiration_timestamp_seconds{cluster_namespace="shop", cluster_name="a", certificate="machines"}
        values: 2505600+0x20
      - series: capstan_cluster_certificate_expiration_timestamp_seconds{cluster_namespace="shop", cluster_name="a", certificate="ca"}
        values: 2678400+0x20
    alert_rule_test:
      - {alertname: CapstanClusterStalled, eval_time: 0m}
      - alertname: CapstanClusterStalled
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, cluster_namespace: shop, cluster_name: a, reason: DrainStalled}
            exp_annotations: {summary: Cluster shop/a makes no progress (DrainStalled).}
      - {alertname: CapstanRemediationHeld, eval_time: 9m}
      - alertname: CapstanRemediationHeld
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, name: web, cluster_name: a}
            exp_annotations: {summary: MachineHealthCheck shop/web has unhealthy Machines that it does not remediate.}
      - {alertname: CapstanFieldConflict, eval_time: 14m}
      - alertname: CapstanFieldConflict
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, cluster_namespace: shop, cluster_name: a, kind: Node, field: spec.taints, manager: m}
            exp_annotations: {summary: Field spec.taints of a Node in cluster shop/a keeps being reverted.}
      - {alertname: CapstanClusterCertificateExpiring, eval_time: 14m}
      - alertname: CapstanClusterCertificateExpiring
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, cluster_namespace: shop, cluster_name: a, certificate: machines}
            exp_annotations: {summary: The machines certificate of cluster shop/a has under 30 days left.}

  - name: a change to a fleet needs someone
    interval: 1m
    input_series:
      - {series: 'capstan_rollout_plan_halted{plan_namespace="shop", plan_name="a"}', values: 1+0x20}
      - {series: 'capstan_rollout_plan_halted{plan_namespace="shop", plan_name="b"}', values: 0+0x20}
      - {series: 'capstan_cluster_rollout_waiting{cluster_namespace="shop", cluster_name="a", reason="WaveEmpty"}', values: 1+0x20}
      - {series: 'capstan_cluster_rollout_waiting{cluster_namespace="shop", cluster_name="b", reason="Frozen"}', values: 1+0x20}
      - {series: 'capstan_cluster_expired_machines{cluster_namespace="shop", cluster_name="a"}', values: 2+0x11520}
      # This one's window comes after six days.
      - {series: 'capstan_cluster_expired_machines{cluster_namespace="shop", cluster_name="b"}', values: 2+0x8640 0+0x10 1+0x2880}
    alert_rule_test:
      - alertname: CapstanRolloutHalted
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, plan_namespace: shop, plan_name: a}
            exp_annotations: {summary: "RolloutPlan shop/a has halted a change, because Clusters failed."}
      - {alertname: CapstanRolloutBlocked, eval_time: 14m}
      - alertname: CapstanRolloutBlocked
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, cluster_namespace: shop, cluster_name: a, reason: WaveEmpty}
            exp_annotations: {summary: The rollouts of cluster shop/a wait until someone acts (WaveEmpty).}
      - {alertname: CapstanMachinesOverdue, eval_time: 7d}
      - alertname: CapstanMachinesOverdue
        eval_time: 8d
        exp_alerts:
          - exp_labels: {severity: warning, cluster_namespace: shop, cluster_name: a}
            exp_annotations: {summary: Cluster shop/a has had Machines past their maximum age for over a week.}

  - name: etcd snapshots have stopped
    interval: 1m
    input_series:
      - {series: 'capstan_cluster_etcd_snapshot_timestamp_seconds{cluster_namespace="shop", cluster_name="a"}', values: 60+0x200}
      - {series: 'capstan_cluster_etcd_snapshot_interval_seconds{cluster_namespace="shop", cluster_name="a"}', values: 3600+0x200}
      - {series: 'capstan_cluster_etcd_snapshot_timestamp_seconds{cluster_namespace="shop", cluster_name="b"}', values: 0+60x200}
      - {series: 'capstan_cluster_etcd_snapshot_interval_seconds{cluster_namespace="shop", cluster_name="b"}', values: 3600+0x200}
    alert_rule_test:
      - {alertname: CapstanEtcdSnapshotTooOld, eval_time: 150m}
      - alertname: CapstanEtcdSnapshotTooOld
        eval_time: 152m
        exp_alerts:
          - exp_labels: {severity: warning, cluster_namespace: shop, cluster_name: a}
            exp_annotations: {summary: Cluster shop/a has no etcd snapshot from the last two intervals.}

  - name: a namespace has no shard
    interval: 1m
    input_series:
      - {series: 'capstan_shard_misassigned_clusters{cluster_namespace="shop", reason="NoShard"}', values: 2+0x10}
      - {series: 'capstan_shard_misassigned_clusters{cluster_namespace="moving", reason="SeveralShards"}', values: 1 stale}
    alert_rule_test:
      - {alertname: CapstanShardMisassigned, eval_time: 4m}
      - alertname: CapstanShardMisassigned
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, cluster_namespace: shop, reason: NoShard}
            exp_annotations: {summary: "Namespace shop has Clusters, and not exactly one shard (NoShard)."}

  - name: one shard has no Pod, and then the coordinator has none
    interval: 1m
    input_series:
      - {series: 'capstan_shard_info{name="capstan-shard-a"}', values: 1+0x9 stale}
      - {series: 'capstan_shard_info{name="capstan-shard-b"}', values: 1+0x9 stale}
      - {series: 'leader_election_master_status{instance="leader", name="capstan-shard-a"}', values: 1+0x20}
      - {series: 'leader_election_master_status{instance="standby", name="capstan-shard-a"}', values: 0+0x20}
    alert_rule_test:
      - {alertname: CapstanShardDown, eval_time: 4m}
      - alertname: CapstanShardDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, name: capstan-shard-b}
            exp_annotations: {summary: "No manager that can be scraped holds Lease capstan-shard-b, so nothing manages that shard's Clusters."}
      - {alertname: CapstanCoordinatorDown, eval_time: 14m}
      - alertname: CapstanCoordinatorDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "Shards are running, but their coordinator is not."}
