//! The settings of a Machine health check.

use super::conditions::Truth;
use super::schema::object;
use super::{IntOrString, TemplateRef};

object! {
    /// What makes a Machine unhealthy.
    pub struct HealthChecks [non_empty] {
        /// How long a Machine may go without a Node. 0 means for ever.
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
