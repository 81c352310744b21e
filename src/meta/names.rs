//! Names that Cluster API's users, providers and tools rely on.

/// Marks a Cluster that Capstan has created or has checked after a take-over. It is stored as the message of the
/// Cluster's Deleting condition, so **this text is a stored format**: changing it would put every Cluster on hold.
///
/// Cluster API's manager erases the message with its first status, and so does a restore. A condition or an annotation
/// of Capstan's own would outlast both, and would then be mistaken for a completed check at the next take-over.
pub const TAKE_OVER_MARK: &str = "Capstan manages this Cluster";

pub mod group {
    pub const CORE: &str = "cluster.x-k8s.io";
    pub const CAPSTAN: &str = "capstan.cluster.x-k8s.io";
    pub const ADDONS: &str = "addons.cluster.x-k8s.io";
    pub const IPAM: &str = "ipam.cluster.x-k8s.io";
    pub const RUNTIME: &str = "runtime.cluster.x-k8s.io";
    pub const BOOTSTRAP: &str = "bootstrap.cluster.x-k8s.io";
    pub const CONTROL_PLANE: &str = "controlplane.cluster.x-k8s.io";
    pub const INFRASTRUCTURE: &str = "infrastructure.cluster.x-k8s.io";
}

/// Values of the provider label on CRDs.
pub mod provider {
    pub const CORE: &str = "cluster-api";
    pub const BOOTSTRAP: &str = "bootstrap-kubeadm";
    pub const CONTROL_PLANE: &str = "control-plane-capstan";
    pub const KUBEADM_CONTROL_PLANE: &str = "control-plane-kubeadm";
}

pub mod label {
    pub const PROVIDER: &str = "cluster.x-k8s.io/provider";
    pub const CLUSTER_NAME: &str = "cluster.x-k8s.io/cluster-name";
    pub const CONTROL_PLANE: &str = "cluster.x-k8s.io/control-plane";
    pub const CONTROL_PLANE_NAME: &str = "cluster.x-k8s.io/control-plane-name";
    pub const POOL_NAME: &str = "cluster.x-k8s.io/pool-name";
    pub const SET_NAME: &str = "cluster.x-k8s.io/set-name";
    pub const DEPLOYMENT_NAME: &str = "cluster.x-k8s.io/deployment-name";
    /// Makes the selectors of a MachineDeployment's MachineSets differ.
    pub const TEMPLATE_HASH: &str = "machine-template-hash";
    /// On every object that a topology creates. The value is empty.
    pub const TOPOLOGY_OWNED: &str = "topology.cluster.x-k8s.io/owned";
    pub const TOPOLOGY_DEPLOYMENT: &str = "topology.cluster.x-k8s.io/deployment-name";
    pub const TOPOLOGY_POOL: &str = "topology.cluster.x-k8s.io/pool-name";
    pub const WATCH_FILTER: &str = "cluster.x-k8s.io/watch-filter";
    /// On a Pod: `skip` or `wait-completed`.
    pub const DRAIN: &str = "cluster.x-k8s.io/drain";
    /// On the Lease with which a shard claims a namespace. The value is empty.
    pub const SHARD_CLAIM: &str = "capstan.cluster.x-k8s.io/shard-claim";
    /// On an Event that has history entries, the Cluster's UID. On the ConfigMap that archives them, it is empty.
    pub const HISTORY: &str = "capstan.cluster.x-k8s.io/history";
    /// On a ClusterRecord that lists protected objects. The admission policy for deletions reads only those records.
    pub const DELETION_PROTECTED: &str = "capstan.cluster.x-k8s.io/deletion-protected";
    pub const INTERRUPTIBLE: &str = "cluster.x-k8s.io/interruptible";
    /// On a CRD, with an empty value. `clusterctl move` moves only the kinds whose CRDs have it.
    pub const CLUSTERCTL: &str = "clusterctl.cluster.x-k8s.io";
    /// On a CRD, with an empty value. `clusterctl move` takes the kind's objects along although no Cluster owns them.
    pub const CLUSTERCTL_MOVE: &str = "clusterctl.cluster.x-k8s.io/move";
    pub const CLUSTERCTL_CORE: &str = "clusterctl.cluster.x-k8s.io/core";
    pub const CONTRACT_V1BETA1: &str = "cluster.x-k8s.io/v1beta1";
    pub const CONTRACT_V1BETA2: &str = "cluster.x-k8s.io/v1beta2";

    /// An owner's name as the value of a label. One that is too long is hashed, as providers expect.
    pub fn value_for(name: &str) -> String {
        use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
        if name.len() <= 63 {
            return name.to_owned();
        }
        let fnv1a = name
            .bytes()
            .fold(0x811c_9dc5_u32, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193));
        format!("hash_{}_z", BASE64_URL_SAFE_NO_PAD.encode(fnv1a.to_be_bytes()))
    }
}

pub mod annotation {
    pub const OWN_PREFIX: &str = "capstan.cluster.x-k8s.io/";
    /// Set by the user to let a taken-over Cluster, or a restored parent, be reconciled although its check has not
    /// passed.
    pub const RELEASE_HOLD: &str = "capstan.cluster.x-k8s.io/release-hold";

    /// The annotation that lists the contested fields which a controller no longer writes. Each controller has its own,
    /// because several controllers reconcile a Cluster.
    pub fn conflicts_of(controller: &str) -> String {
        format!("capstan.cluster.x-k8s.io/{controller}-conflicts")
    }
    pub const PAUSED: &str = "cluster.x-k8s.io/paused";
    pub const CLONED_FROM_NAME: &str = "cluster.x-k8s.io/cloned-from-name";
    pub const CLONED_FROM_GROUP_KIND: &str = "cluster.x-k8s.io/cloned-from-groupkind";
    pub const CONVERSION_DATA: &str = "cluster.x-k8s.io/conversion-data";
    pub const MANAGED_BY: &str = "cluster.x-k8s.io/managed-by";
    pub const REPLICAS_MANAGED_BY: &str = "cluster.x-k8s.io/replicas-managed-by";
    pub const AUTOSCALER_MIN_SIZE: &str = "cluster.x-k8s.io/cluster-api-autoscaler-node-group-min-size";
    pub const AUTOSCALER_MAX_SIZE: &str = "cluster.x-k8s.io/cluster-api-autoscaler-node-group-max-size";
    /// On a Cluster: the control plane's version in the present step of a topology's upgrade.
    pub const UPGRADE_STEP: &str = "topology.internal.cluster.x-k8s.io/upgrade-step";
    /// On a provider's object: what its topology last applied.
    pub const APPLIED: &str = "capstan.cluster.x-k8s.io/applied";
    /// On a topology's control plane or MachineDeployment: the templates that stay in use although their names are not
    /// the ones that would be derived from their specs.
    pub const KEPT_TEMPLATES: &str = "capstan.cluster.x-k8s.io/kept-templates";
    /// On a parent: its position in its sequence of Machine names.
    pub const NAME_SEED: &str = "capstan.cluster.x-k8s.io/name-seed";
    pub const DELETE_MACHINE: &str = "cluster.x-k8s.io/delete-machine";
    pub const CERTIFICATES_EXPIRY: &str = "machine.cluster.x-k8s.io/certificates-expiry";
    pub const EXCLUDE_DRAIN: &str = "machine.cluster.x-k8s.io/exclude-node-draining";
    pub const EXCLUDE_VOLUME_WAIT: &str = "machine.cluster.x-k8s.io/exclude-wait-for-node-volume-detach";
    pub const PRE_DRAIN_HOOK_PREFIX: &str = "pre-drain.delete.hook.machine.cluster.x-k8s.io";
    pub const PRE_TERMINATE_HOOK_PREFIX: &str = "pre-terminate.delete.hook.machine.cluster.x-k8s.io";
    /// On a Secret: the control plane that generated it. Users' own Secrets never have this.
    pub const GENERATED_BY: &str = "capstan.cluster.x-k8s.io/generated-by";
    /// On a bootstrap object: a digest of the spec that it was made from.
    pub const BOOTSTRAP_DIGEST: &str = "capstan.cluster.x-k8s.io/bootstrap-digest";

    /// On an Event: entries of a Cluster's history, one on each line, as JSON.
    pub const HISTORY: &str = "capstan.cluster.x-k8s.io/history";

    // For topologies.
    pub const DEFER_UPGRADE: &str = "topology.cluster.x-k8s.io/defer-upgrade";
    pub const HOLD_UPGRADE_SEQUENCE: &str = "topology.cluster.x-k8s.io/hold-upgrade-sequence";
    pub const UPGRADE_CONCURRENCY: &str = "topology.cluster.x-k8s.io/upgrade-concurrency";
    /// Tells a provider's webhook to let a dry run change what is immutable.
    pub const DRY_RUN: &str = "topology.cluster.x-k8s.io/dry-run";
    pub const SKIP_CLASS_NAME_CHECK: &str =
        "unsafe.topology.cluster.x-k8s.io/disable-update-class-name-check";
    pub const SKIP_VERSION_CHECK: &str = "unsafe.topology.cluster.x-k8s.io/disable-update-version-check";

    // For Runtime Extensions.
    /// On an ExtensionConfig: `NAMESPACE/NAME` of the Secret whose `ca.crt` is copied to its `caBundle`.
    pub const INJECT_CA: &str = "runtime.cluster.x-k8s.io/inject-ca-from-secret";
    /// On a Cluster or a Machine: the hooks that have yet to pass, as a list.
    pub const PENDING_HOOKS: &str = "runtime.cluster.x-k8s.io/pending-hooks";
    /// On a Cluster: every BeforeClusterDelete hook has passed.
    pub const OK_TO_DELETE: &str = "runtime.cluster.x-k8s.io/ok-to-delete";
    /// Set by the user on a Cluster, to upgrade to this one version without calling lifecycle hooks.
    pub const OK_TO_UPGRADE: &str = "capstan.cluster.x-k8s.io/ok-to-upgrade";

    // For in-place updates.
    /// Set by the user on a Cluster, a control plane or a MachineDeployment: no rollout may replace a Machine.
    pub const IN_PLACE_ONLY: &str = "capstan.cluster.x-k8s.io/in-place-only";
    /// On a Machine, and on its infrastructure and bootstrap objects.
    pub const UPDATE_IN_PROGRESS: &str = "in-place-updates.internal.cluster.x-k8s.io/update-in-progress";
    /// On an old MachineSet: the set to which it moves its surplus Machines.
    pub const MOVE_MACHINES_TO: &str =
        "in-place-updates.internal.cluster.x-k8s.io/move-machines-to-machineset";
    /// On a MachineSet: the sets that may move Machines to it, as a list.
    pub const RECEIVE_MACHINES_FROM: &str =
        "in-place-updates.internal.cluster.x-k8s.io/receive-machines-from-machinesets";
    /// On a Machine that has been moved, until its new set has started the update.
    pub const PENDING_ACKNOWLEDGE_MOVE: &str =
        "in-place-updates.internal.cluster.x-k8s.io/pending-acknowledge-move";
    /// On a MachineSet: the moved Machines for which its replicas have been raised, as a list.
    pub const ACKNOWLEDGED_MOVE: &str = "in-place-updates.internal.cluster.x-k8s.io/acknowledged-move";

    // For FleetPolicies and RolloutPlans.
    /// Set by the user on a Cluster: a time until which its maintenance windows and freezes do not apply.
    pub const OPEN_UNTIL: &str = "capstan.cluster.x-k8s.io/open-until";
    /// Set by the user on a protected Cluster or CRD, to its UID.
    pub const CONFIRM_DELETION: &str = "capstan.cluster.x-k8s.io/confirm-deletion";
    /// On a RolloutPlan: its halts and its last completed revisions, as JSON. A status would not survive a move.
    pub const ROLLOUT_STATE: &str = "capstan.cluster.x-k8s.io/rollout-state";
    /// On an old MachineSet whose rollout is waiting. The set then remediates its own Machines.
    pub const ROLLOUT_WAITING: &str = "capstan.cluster.x-k8s.io/rollout-waiting";
    /// The value of [`DELETE_MACHINE`] on a Machine that is replaced because of its age.
    pub const DELETE_AS_EXPIRED: &str = "expired";

    // For health checks.
    pub const SKIP_REMEDIATION: &str = "cluster.x-k8s.io/skip-remediation";
    pub const REMEDIATE_MACHINE: &str = "cluster.x-k8s.io/remediate-machine";
    /// On a MachineHealthCheck: set by the user to allow remediation, one Machine at a time, beyond the threshold.
    pub const REPAIR_ONE_AT_A_TIME: &str = "capstan.cluster.x-k8s.io/repair-one-at-a-time";
    /// On a MachineHealthCheck: the remediations that have not led to a healthy Machine yet.
    pub const REPAIRS: &str = "capstan.cluster.x-k8s.io/repairs";
    /// On a Cluster: the state of the breaker that stops remediation after most of the Cluster's Nodes were lost
    /// together.
    pub const OUTAGE: &str = "capstan.cluster.x-k8s.io/outage";

    // On control planes.
    pub const SKIP_COREDNS: &str = "controlplane.cluster.x-k8s.io/skip-coredns";
    pub const SKIP_KUBE_PROXY: &str = "controlplane.cluster.x-k8s.io/skip-kube-proxy";
    pub const REMEDIATION_IN_PROGRESS: &str = "controlplane.cluster.x-k8s.io/remediation-in-progress";
    /// Set by the user to confirm that a Machine can be deleted without removing an etcd member.
    pub const UNMANAGED_ETCD: &str = "capstan.cluster.x-k8s.io/unmanaged-etcd";
    /// A digest of the settings that were last stored in the workload cluster.
    pub const PREPARED_FOR: &str = "capstan.cluster.x-k8s.io/prepared-for";
    /// A digest of the add-ons' images that were last set in the workload cluster.
    pub const ADD_ONS_FOR: &str = "capstan.cluster.x-k8s.io/add-ons-for";
    /// On a KubeadmConfig: the EtcdRestore whose snapshot its host boots from. On a control plane that has never served: the one
    /// that has begun to bring it back.
    pub const ETCD_RESTORE: &str = "capstan.cluster.x-k8s.io/etcd-restore";
    /// A stage of a CertificateRotation: see `pki::lacks_certificates`.
    pub const CERTIFICATES: &str = "capstan.cluster.x-k8s.io/certificates";

    // On a control plane's Machines, and not on their infrastructure and bootstrap objects.
    pub const ETCD_HOOK: &str = "pre-terminate.delete.hook.machine.cluster.x-k8s.io/capstan-etcd";
    pub const KUBEADM_HOOK: &str = "pre-terminate.delete.hook.machine.cluster.x-k8s.io/kcp-cleanup";
    pub const ETCD_HOOKS: [&str; 2] = [ETCD_HOOK, KUBEADM_HOOK];
    pub const REMEDIATION_FOR: &str = "controlplane.cluster.x-k8s.io/remediation-for";

    // On MachineSets.
    pub const DISABLE_MACHINE_CREATE: &str = "cluster.x-k8s.io/disable-machine-create";
    pub const SKIP_PREFLIGHT_CHECKS: &str = "machineset.cluster.x-k8s.io/skip-preflight-checks";
    /// Also on the MachineDeployment, where it is the revision of the current MachineSet.
    pub const REVISION: &str = "machinedeployment.clusters.x-k8s.io/revision";
    /// The MachineDeployment's replica count when it last scaled the MachineSet.
    pub const DESIRED_REPLICAS: &str = "machinedeployment.clusters.x-k8s.io/desired-replicas";
    /// [`DESIRED_REPLICAS`] plus maxSurge.
    pub const MAX_REPLICAS: &str = "machinedeployment.clusters.x-k8s.io/max-replicas";
    /// The `rollout.after` that the set was made for.
    pub const ROLLOUT_AFTER: &str = "capstan.cluster.x-k8s.io/rollout-after";

    /// On an entry of clusterctl's inventory: Capstan made it.
    pub const STAND_IN: &str = "capstan.cluster.x-k8s.io/stand-in";

    // On Nodes.
    pub const CLUSTER_NAME: &str = "cluster.x-k8s.io/cluster-name";
    pub const CLUSTER_NAMESPACE: &str = "cluster.x-k8s.io/cluster-namespace";
    pub const MACHINE: &str = "cluster.x-k8s.io/machine";
    pub const OWNER_KIND: &str = "cluster.x-k8s.io/owner-kind";
    pub const OWNER_NAME: &str = "cluster.x-k8s.io/owner-name";
    /// On a CRD: its generation when its objects were last migrated.
    pub const MIGRATED_GENERATION: &str = "crd-migration.cluster.x-k8s.io/observed-generation";
    pub const LABELS_FROM_MACHINE: &str = "cluster.x-k8s.io/labels-from-machine";
    pub const ANNOTATIONS_FROM_MACHINE: &str = "cluster.x-k8s.io/annotations-from-machine";
    pub const TAINTS_FROM_MACHINE: &str = "cluster.x-k8s.io/taints-from-machine";
}

pub mod finalizer {
    pub const CLUSTER: &str = "cluster.cluster.x-k8s.io";
    pub const MACHINE: &str = "machine.cluster.x-k8s.io";
    pub const MACHINE_SET: &str = "cluster.x-k8s.io/machineset";
    pub const MACHINE_DEPLOYMENT: &str = "cluster.x-k8s.io/machinedeployment";
    /// Cluster API uses these two finalizers to clean up a topology's templates. Capstan finds unused templates without
    /// them, and sets them so that the objects are as Cluster API's tools expect. Each is added and removed together
    /// with the kind's own finalizer.
    pub const TOPOLOGY_SET: &str = "machineset.topology.cluster.x-k8s.io";
    pub const TOPOLOGY_DEPLOYMENT: &str = "machinedeployment.topology.cluster.x-k8s.io";
    pub const MACHINE_POOL: &str = "machinepool.cluster.x-k8s.io";
    pub const RESOURCE_SET: &str = "addons.cluster.x-k8s.io";
    pub const CONTROL_PLANE: &str = "capstan.cluster.x-k8s.io/control-plane";
    pub const KUBEADM_CONTROL_PLANE: &str = "kubeadm.controlplane.cluster.x-k8s.io";
}

pub mod field_manager {
    pub const TOPOLOGY: &str = "capi-topology";
}

pub mod taint {
    /// Keeps Pods off a new Node until its labels are synced.
    pub const UNINITIALIZED: &str = "node.cluster.x-k8s.io/uninitialized";
    /// Steers Pods away from a Node that a rollout will replace.
    pub const OUTDATED_REVISION: &str = "node.cluster.x-k8s.io/outdated-revision";
}

/// Condition types that more than one controller reads or writes.
pub mod condition {
    pub const AVAILABLE: &str = "Available";
    pub const READY: &str = "Ready";
    pub const UP_TO_DATE: &str = "UpToDate";
    pub const UPDATING: &str = "Updating";
    pub const PAUSED: &str = "Paused";
    /// Capstan's own. It is there only while a controller cannot read what it needs.
    pub const BLOCKED: &str = "ReconcileBlocked";
    pub const DELETING: &str = "Deleting";
    pub const ROLLING_OUT: &str = "RollingOut";
    pub const SCALING_UP: &str = "ScalingUp";
    pub const SCALING_DOWN: &str = "ScalingDown";
    pub const REMEDIATING: &str = "Remediating";
    pub const MACHINES_READY: &str = "MachinesReady";
    pub const MACHINES_UP_TO_DATE: &str = "MachinesUpToDate";
    pub const INFRASTRUCTURE_READY: &str = "InfrastructureReady";
    pub const BOOTSTRAP_CONFIG_READY: &str = "BootstrapConfigReady";
    pub const CONTROL_PLANE_INITIALIZED: &str = "ControlPlaneInitialized";
    pub const TOPOLOGY_RECONCILED: &str = "TopologyReconciled";
    /// Capstan's own. True while another field manager keeps reverting a field that Capstan declares.
    pub const FIELD_CONFLICT: &str = "FieldConflict";
    pub const RESOURCES_APPLIED: &str = "ResourcesApplied";
    pub const VARIABLES_READY: &str = "VariablesReady";
    pub const DISCOVERED: &str = "Discovered";
    /// Capstan's own. Only a Cluster that Capstan has taken over from Cluster API has this.
    pub const TAKE_OVER_HELD: &str = "TakeOverHeld";
    /// Capstan's own. True when every change to a Cluster has reached every Machine.
    pub const CONVERGED: &str = "Converged";
    /// Capstan's own. It is there only while a drain, a deletion or a rollout has made no progress for too long.
    pub const STALLED: &str = "Stalled";
    /// Capstan's own. It is there only under a FleetPolicy or a RolloutPlan, and is True while one delays a change.
    pub const ROLLOUT_WAITING: &str = "RolloutWaiting";
    /// Capstan's own, on a Cluster under an EtcdSnapshotPolicy: True if the last attempt to take a snapshot succeeded.
    pub const ETCD_SNAPSHOT_READY: &str = "EtcdSnapshotReady";
    /// On a RolloutPlan: True after too many Clusters have failed.
    pub const HALTED: &str = "Halted";
    /// On a RolloutPlan: True when no Cluster is waiting for a change or is still proving one.
    pub const COMPLETED: &str = "Completed";
    /// Capstan's own. Its message names the Cluster's first certificate to expire.
    pub const CERTIFICATES_EXPIRING: &str = "CertificatesExpiring";
    pub const REMOTE_CONNECTION_PROBE: &str = "RemoteConnectionProbe";
    pub const CONTROL_PLANE_MACHINES_READY: &str = "ControlPlaneMachinesReady";
    pub const WORKER_MACHINES_READY: &str = "WorkerMachinesReady";
    pub const NODE_READY: &str = "NodeReady";
    pub const NODE_HEALTHY: &str = "NodeHealthy";
    pub const HEALTH_CHECK_SUCCEEDED: &str = "HealthCheckSucceeded";
    pub const OWNER_REMEDIATED: &str = "OwnerRemediated";
    pub const REMEDIATION_ALLOWED: &str = "RemediationAllowed";
    /// Capstan's own. True while an unhealthy Machine waits for its MachineHealthCheck to allow its remediation.
    pub const REMEDIATION_HELD: &str = "RemediationHeld";
}

pub mod secret {
    pub const TYPE: &str = "cluster.x-k8s.io/secret";
    /// The type of a Secret that a ClusterResourceSet may read.
    pub const RESOURCE_SET_TYPE: &str = "addons.cluster.x-k8s.io/resource-set";
    /// The key of a kubeconfig, and of bootstrap data.
    pub const VALUE: &str = "value";

    pub fn kubeconfig(cluster: &str) -> String {
        format!("{cluster}-kubeconfig")
    }
}

#[cfg(test)]
mod tests {
    use super::label::value_for;

    #[test]
    fn a_long_name_gets_the_label_value_that_cluster_api_gives_it() {
        assert_eq!(value_for(&"a".repeat(63)), "a".repeat(63));
        assert_eq!(value_for(&"machineSetName".repeat(12)), "hash_FR_ghQ_z");
    }
}
