//! The defaulting and validation rules of each kind, and the table of webhooks that run them.

mod cluster;
mod cluster_class;
mod control_plane;
mod drain_rule;
mod extension_config;
mod fleet;
mod health_check;
mod ipam;
mod kubeadm_config;
mod kubeadm_control_plane;
mod machine;
mod machine_deployment;
mod machine_pool;
mod replicas;
mod resource_set;
mod topology;
mod topology_settings;

use capstan_api::bootstrap::{KubeadmConfig, KubeadmConfigTemplate};
use capstan_api::fleet::{EtcdSnapshotPolicy, FleetPolicy, RolloutPlan};
use capstan_api::{
    Cluster, ClusterClass, ClusterResourceSet, ClusterResourceSetBinding, ControlPlane, ControlPlaneTemplate,
    ExtensionConfig, IPAddress, IPAddressClaim, KubeadmControlPlane, KubeadmControlPlaneTemplate, Machine,
    MachineDeployment, MachineDrainRule, MachineHealthCheck, MachinePool, MachineSet,
};

use super::hook::{Hook, RelatedObjectRules};

/// Every mutating and validating webhook, except `crate::guard`, which refuses deletions that come in the wrong order.
pub static HOOKS: [Hook; 32] = [
    Hook::mutating::<Cluster>(cluster::default).with_related_objects(
        topology::objects_to_read_for_defaults,
        RelatedObjectRules::Defaults(topology::default_variables),
    ),
    Hook::mutating::<Machine>(machine::default),
    Hook::mutating::<MachineDeployment>(machine_deployment::default_deployment),
    Hook::mutating::<MachineSet>(machine_deployment::default_set),
    Hook::mutating::<MachinePool>(machine_pool::default),
    Hook::mutating::<MachineHealthCheck>(health_check::default),
    Hook::mutating::<ClusterResourceSet>(resource_set::default),
    Hook::mutating::<ExtensionConfig>(extension_config::default),
    Hook::mutating::<ControlPlane>(control_plane::default),
    Hook::mutating::<KubeadmControlPlane>(kubeadm_control_plane::default),
    Hook::validating::<Cluster>(cluster::validate, Some(cluster::validate_change)).with_related_objects(
        topology::objects_to_read,
        RelatedObjectRules::Checks(topology::validate_with_class),
    ),
    Hook::validating::<ClusterClass>(cluster_class::validate, Some(cluster_class::validate_change))
        .with_related_objects(
            cluster_class::objects_to_read,
            RelatedObjectRules::Checks(cluster_class::validate_with_clusters),
        )
        .with_deletion(),
    Hook::validating::<Machine>(machine::validate, Some(machine::forbid_cluster_name_change)),
    Hook::validating::<MachineDeployment>(
        machine_deployment::validate_deployment,
        Some(machine::forbid_cluster_name_change),
    )
    .with_scale(machine_deployment::validate_count),
    Hook::validating::<MachineSet>(
        machine_deployment::validate_set,
        Some(machine::forbid_cluster_name_change),
    )
    .with_scale(machine_deployment::validate_count),
    Hook::validating::<MachineDrainRule>(drain_rule::validate, None),
    Hook::validating::<MachinePool>(machine_pool::validate, Some(machine::forbid_cluster_name_change)),
    Hook::validating::<MachineHealthCheck>(health_check::validate, Some(machine::forbid_cluster_name_change)),
    Hook::validating::<ClusterResourceSet>(resource_set::validate, Some(resource_set::validate_change)),
    Hook::validating::<ClusterResourceSetBinding>(|_, _| {}, Some(machine::forbid_cluster_name_change)),
    Hook::validating::<IPAddress>(ipam::validate_address, Some(ipam::validate_change))
        .with_related_objects(ipam::objects_to_read, RelatedObjectRules::Checks(ipam::validate_with_claim)),
    Hook::validating::<IPAddressClaim>(|_, _| {}, Some(ipam::validate_change)),
    Hook::validating::<ExtensionConfig>(extension_config::validate, None),
    Hook::validating::<ControlPlane>(control_plane::validate, Some(control_plane::validate_change)),
    Hook::validating::<ControlPlaneTemplate>(
        control_plane::validate_template,
        Some(control_plane::validate_template_change),
    ),
    Hook::validating::<KubeadmControlPlane>(
        kubeadm_control_plane::validate,
        Some(control_plane::validate_change),
    )
    // This only subscribes to `/scale`. The check is on the next line, because it needs the whole control plane.
    .with_scale(|_, _| {})
    .with_related_objects(
        kubeadm_control_plane::objects_to_read,
        RelatedObjectRules::Checks(kubeadm_control_plane::validate_scale),
    ),
    Hook::validating::<KubeadmControlPlaneTemplate>(
        kubeadm_control_plane::validate_template,
        Some(kubeadm_control_plane::validate_template_change),
    ),
    Hook::validating::<KubeadmConfig>(kubeadm_config::validate, None),
    Hook::validating::<KubeadmConfigTemplate>(kubeadm_config::validate_template, None),
    Hook::validating::<FleetPolicy>(fleet::validate_policy, None),
    Hook::validating::<EtcdSnapshotPolicy>(fleet::validate_snapshot_policy, None),
    Hook::validating::<RolloutPlan>(fleet::validate_plan, None),
];
