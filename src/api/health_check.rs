//! MachineHealthCheck, whose settings a topology shares.

use std::ops::RangeInclusive;

use super::conditions::{Conditions, LegacyConditions, Truth};
use super::names::{group, provider};
use super::schema::{Crd, object};
use super::{IntOrString, LabelSelector, ObjectMeta, Share, TemplateRef};
use crate::resource;

object! {
    /// Watches some of a Cluster's Machines, and has the unhealthy ones repaired or replaced.
    pub struct MachineHealthCheck {
        metadata: ObjectMeta,
        required spec: MachineHealthCheckSpec,
        status: MachineHealthCheckStatus,
    }

    /// The health check as it should be.
    pub struct MachineHealthCheckSpec {
        /// The Cluster, in the same namespace, whose Machines are checked.
        required cluster_name: String [len(1, 63)],
        /// Picks the Machines. It must not be empty.
        required selector: LabelSelector,
        checks: HealthChecks,
        remediation: HealthRemediation,
    }

    /// What the health check last found.
    pub struct MachineHealthCheckStatus [non_empty] {
        conditions: Conditions,
        /// How many Machines it checks.
        expected_machines: Option<i32> [min(0)],
        /// How many of them have a Node and pass every check.
        current_healthy: Option<i32> [min(0)],
        /// How many more may stop being healthy before the threshold halts remediation.
        remediations_allowed: Option<i32> [min(0)],
        /// The generation that this status describes.
        observed_generation: Option<i64> [min(1)],
        /// The names of the Machines.
        targets: Vec<String> [max_items(10_000), each(|name| name.len(1, 253))],
        deprecated: ConditionsDeprecated,
    }

    /// Status that is kept for clients of older API versions.
    pub struct ConditionsDeprecated {
        v1beta1: ConditionsLegacyStatus,
    }

    /// Status that only v1beta1 has.
    pub struct ConditionsLegacyStatus {
        conditions: LegacyConditions,
    }

    /// What makes a Machine unhealthy.
    pub struct HealthChecks [non_empty] {
        /// How long a Machine may go without a Node. The default is 600, the least is 30, and 0 means for ever.
        node_startup_timeout_seconds: Option<i32> [min(0)],
        /// States of the Node, any one of which is unhealthy.
        unhealthy_node_conditions: Vec<UnhealthyNodeCondition> [items(1, 100)],
        /// States of the Machine, any one of which is unhealthy.
        unhealthy_machine_conditions: Vec<UnhealthyMachineCondition> [items(1, 100)],
    }

    pub struct UnhealthyNodeCondition {
        /// The type of the Node's condition.
        required r#type: String [min_len(1)],
        /// The status that is unhealthy.
        required status: String [min_len(1)],
        /// How long that status is tolerated.
        required timeout_seconds: i32 [min(0)],
    }

    pub struct UnhealthyMachineCondition {
        /// The type of the Machine's condition. Those that a health check itself affects are refused.
        required r#type: String [
            condition_type,
            rule(
                "!(self in ['Ready','Available','HealthCheckSucceeded','OwnerRemediated','ExternallyRemediated'])",
                "type must not be one of: Ready, Available, HealthCheckSucceeded, OwnerRemediated, ExternallyRemediated",
            ),
        ],
        /// The status that is unhealthy.
        required status: Truth,
        /// How long that status is tolerated.
        required timeout_seconds: i32 [min(0)],
    }

    /// What is done about unhealthy Machines.
    pub struct HealthRemediation [non_empty] {
        trigger_if: RemediationTrigger,
        /// Hands each unhealthy Machine to another controller, through an object made from this template.
        template_ref: Option<TemplateRef>,
    }

    /// Holds remediation back when too many Machines are unhealthy at once.
    pub struct RemediationTrigger [non_empty] {
        /// Remediate only while at most this number or percentage is unhealthy.
        unhealthy_less_than_or_equal_to: Option<IntOrString>,
        /// Remediate only while the unhealthy count is in this range, such as `[3-5]`. It overrides the other limit.
        unhealthy_in_range: Option<String> [len(1, 32), pattern(r"^\[[0-9]+-[0-9]+\]$")],
    }
}

resource!(MachineHealthCheck, group::CORE, "v1beta2", "machinehealthchecks");

impl HealthChecks {
    pub const DEFAULT_NODE_STARTUP_SECONDS: i32 = 600;
}

impl RemediationTrigger {
    /// How many of `total` Machines may be other than healthy for remediation to go ahead. The error is the field at
    /// fault, and what is wrong with it.
    pub fn bounds(&self, total: usize) -> Result<RangeInclusive<usize>, (&'static str, &'static str)> {
        let most = self.unhealthy_less_than_or_equal_to.as_ref().map(Share::parse).transpose();
        let most = most.map_err(|problem| ("unhealthyLessThanOrEqualTo", problem))?;
        let Some(text) = &self.unhealthy_in_range else {
            return Ok(0..=most.map_or(total, |share| share.rounded_down(total)));
        };
        let ends = text.trim_matches(['[', ']']).split_once('-');
        let range = ends.and_then(|(low, high)| Some(low.parse().ok()?..=high.parse().ok()?));
        (range.filter(|range| !range.is_empty()))
            .ok_or(("unhealthyInRange", "must be a range such as [3-5], with the lower number first"))
    }
}

impl MachineHealthCheckSpec {
    /// What the webhook would refuse, and what makes a controller that meets it all the same check no Machine.
    pub fn problem(&self) -> Option<String> {
        if self.selector.is_empty() {
            return Some("spec.selector must not be empty".to_owned());
        }
        let threshold = self.remediation.trigger_if.bounds(0).err();
        (self.selector.problem().map(|problem| format!("spec.selector is not valid: {problem}")))
            .or(threshold.map(|(field, problem)| format!("spec.remediation.triggerIf.{field} {problem}")))
    }
}

pub(super) fn crd() -> serde_json::Value {
    Crd::of::<MachineHealthCheck>(provider::CORE)
        .short_name("mhc")
        .short_name("mhcs")
        .column("Cluster", "string", ".spec.clusterName")
        .column("Replicas", "integer", ".status.expectedMachines")
        .column("Healthy", "integer", ".status.currentHealthy")
        .paused_column()
        .age_column()
        .build()
}
