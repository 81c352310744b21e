//! A Cluster's `spec.topology`.

use serde_json::Value;

use super::health_check::{HealthChecks, HealthRemediation};
use super::schema::{choice, object};
use super::{Gate, IntOrString, MachineDeletion, MachineTaint, TemplateMeta, Time};

object! {
    /// Builds the cluster's objects from a ClusterClass.
    pub struct Topology {
        required class_ref: ClassRef,
        /// The Kubernetes version of the whole cluster.
        required version: String [len(1, 256)],
        control_plane: ControlPlaneTopology,
        workers: WorkersTopology,
        /// Values for the variables that the class defines.
        variables: Vec<Variable> [items(1, 1000), keyed(&["name"])],
    }

    /// The ClusterClass to build from.
    pub struct ClassRef {
        /// The name of the class.
        required name: String [dns_subdomain],
        /// The namespace of the class. The default is the Cluster's.
        namespace: Option<String> [dns_label],
    }

    pub struct Variable {
        /// The variable's name in the class.
        required name: String [len(1, 256)],
        /// Any JSON value that the variable's schema accepts.
        required value: Value,
    }

    /// Variables that differ for this part of the cluster.
    pub struct VariableOverrides [non_empty] {
        /// Values that replace the cluster-wide ones.
        overrides: Vec<Variable> [items(1, 1000), keyed(&["name"])],
    }

    /// What every part of a topology can set.
    pub struct TopologyPart {
        metadata: TemplateMeta,
        /// How many Machines there should be. If unset, the count is left to others, such as an autoscaler.
        replicas: Option<i32>,
        /// Taints for the Nodes.
        taints: Vec<MachineTaint> [items(1, 64), keyed(&["key", "effect"])],
        variables: VariableOverrides,
    }

    /// Settings for the control plane, which take precedence over the class's.
    pub struct ControlPlaneTopology [non_empty] {
        ..part: TopologyPart,
        rollout: ControlPlaneTopologyRollout,
        health_check: ControlPlaneHealthCheck,
        deletion: MachineDeletion,
        /// Further conditions of each Machine that count towards Ready.
        readiness_gates: Vec<Gate> [items(1, 32), keyed(&["conditionType"])],
    }

    /// When Machines are replaced.
    pub struct ControlPlaneTopologyRollout [non_empty] {
        /// Once this time has passed, Machines older than it are replaced.
        after: Option<Time>,
    }

    /// The health check of the control plane's Machines.
    pub struct ControlPlaneHealthCheck [non_empty] {
        /// Whether to check at all. If unset, there is a check when the class or this object defines one.
        enabled: Option<bool>,
        checks: HealthChecks,
        remediation: HealthRemediation,
    }

    /// The cluster's groups of workers.
    pub struct WorkersTopology [non_empty] {
        /// The MachineDeployments to keep.
        machine_deployments: Vec<DeploymentTopology> [items(1, 2000), keyed(&["name"])],
        /// The MachinePools to keep.
        machine_pools: Vec<PoolTopology> [items(1, 2000), keyed(&["name"])],
    }

    /// What both kinds of worker group can set.
    pub struct WorkerGroup {
        /// The worker class, within the ClusterClass, to build from.
        required class: String [len(1, 256)],
        /// Tells this group from the cluster's others, and goes into the names of its objects.
        required name: String [dns_subdomain, max_len(63)],
        /// How long a Machine must be Ready to count as Available.
        min_ready_seconds: Option<i32> [min(0)],
        ..part: TopologyPart,
    }

    pub struct DeploymentTopology {
        ..group: WorkerGroup,
        /// The failure domain to place the Machines in.
        failure_domain: Option<String> [len(1, 256)],
        health_check: DeploymentHealthCheck,
        deletion: DeploymentDeletion,
        /// Further conditions of each Machine that count towards Ready.
        readiness_gates: Vec<Gate> [items(1, 32), keyed(&["conditionType"])],
        rollout: DeploymentRollout,
    }

    /// The health check of the deployment's Machines.
    pub struct DeploymentHealthCheck [non_empty] {
        /// Whether to check at all. If unset, there is a check when the class or this object defines one.
        enabled: Option<bool>,
        checks: HealthChecks,
        remediation: DeploymentRemediation,
    }

    /// What is done about unhealthy Machines.
    pub struct DeploymentRemediation [non_empty] {
        /// How many Machines may be replaced at once, as a number or a percentage.
        max_in_flight: Option<IntOrString>,
        ..remediation: HealthRemediation,
    }

    /// Which Machines are deleted first, and how long each may take.
    pub struct DeploymentDeletion [non_empty] {
        order: Option<DeletionOrder>,
        ..timeouts: MachineDeletion,
    }

    /// When and how Machines are replaced.
    pub struct DeploymentRollout [non_empty] {
        /// Once this time has passed, Machines older than it are replaced.
        after: Option<Time>,
        strategy: Option<DeploymentStrategy>,
    }

    /// How old Machines give way to new ones.
    pub struct DeploymentStrategy [non_empty] {
        required r#type: DeploymentStrategyType,
        rolling_update: DeploymentRollingUpdate,
    }

    /// The pace of a rolling update.
    pub struct DeploymentRollingUpdate [non_empty] {
        /// How far below the desired count the available Machines may fall, as a number or a percentage.
        max_unavailable: Option<IntOrString>,
        /// How far above the desired count the Machines may rise, as a number or a percentage.
        max_surge: Option<IntOrString>,
    }

    pub struct PoolTopology {
        ..group: WorkerGroup,
        /// The failure domains to spread the pool over.
        failure_domains: Vec<String> [items(1, 100), each(|name| name.len(1, 256))],
        deletion: MachineDeletion,
    }
}

choice! {
    /// Which Machines go first in a scale-down.
    pub enum DeletionOrder { Random, Newest, Oldest }

    /// RollingUpdate replaces Machines by itself. OnDelete replaces each one when someone deletes it.
    pub enum DeploymentStrategyType { RollingUpdate, OnDelete }
}
