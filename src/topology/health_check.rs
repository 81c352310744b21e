//! Builds the MachineHealthCheck of a control plane or a MachineDeployment.

use capstan_api::health_check::{HealthChecks, HealthRemediation, MachineHealthCheckSpec};
use capstan_api::names::label;
use capstan_api::{LabelSelector, MachineHealthCheck, MetaExt, Resource};
use serde_json::json;

use crate::objects;
use crate::unit::{ClusterBlueprint, DesiredObject, UnitRole};

pub(super) struct HealthCheckSettings {
    checks: HealthChecks,
    remediation: HealthRemediation,
}

impl HealthCheckSettings {
    /// If the Cluster sets any field, its settings replace all of the class's. Returns `None` if neither has settings,
    /// or if the Cluster disables the check.
    pub(super) fn from_cluster_or_class(
        enabled: Option<bool>,
        of_cluster: (&HealthChecks, &HealthRemediation),
        of_class: (&HealthChecks, &HealthRemediation),
    ) -> Option<Self> {
        let unset = (&HealthChecks::default(), &HealthRemediation::default());
        let (checks, remediation) = [of_cluster, of_class].into_iter().find(|settings| *settings != unset)?;
        (enabled != Some(false)).then(|| Self { checks: checks.clone(), remediation: remediation.clone() })
    }

    /// The MachineHealthCheck for the Machines that have the label `key=value`. It is named after the control plane or
    /// MachineDeployment. The Cluster owns it, because the Cluster is the only owner that is sure to exist.
    pub(super) fn build(
        self,
        blueprint: &ClusterBlueprint<'_>,
        name: &str,
        (key, value): (&str, &str),
    ) -> DesiredObject {
        let Self { mut checks, remediation } = self;
        let cluster = blueprint.cluster;
        checks.node_startup_timeout_seconds.get_or_insert(HealthChecks::DEFAULT_NODE_STARTUP_SECONDS);
        let match_labels = [(label::TOPOLOGY_OWNED, ""), (key, value)]
            .map(|(key, value)| (key.to_owned(), value.to_owned()));
        let metadata = objects::ownership_labels(blueprint, UnitRole::ControlPlane);
        let mut desired = objects::empty_object(cluster, &MachineHealthCheck::KIND, name, &metadata, false);
        desired.intent["spec"] = json!(MachineHealthCheckSpec {
            cluster_name: cluster.metadata.name().to_owned(),
            selector: LabelSelector { match_labels: match_labels.into(), ..LabelSelector::default() },
            checks,
            remediation,
        });
        desired
    }
}
