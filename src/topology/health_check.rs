//! The MachineHealthCheck of a control plane or a deployment.

use capstan_api::health_check::{HealthChecks, HealthRemediation, MachineHealthCheckSpec};
use capstan_api::names::label;
use capstan_api::{LabelSelector, MachineHealthCheck, MetaExt, Resource};
use serde_json::json;

use crate::objects;
use crate::unit::{Blueprint, Role, Wanted};

pub(super) struct Settings(HealthChecks, HealthRemediation);

impl Settings {
    /// If the Cluster sets any field, its settings replace all of the class's.
    pub(super) fn chosen(
        enabled: Option<bool>,
        of_cluster: (&HealthChecks, &HealthRemediation),
        of_class: (&HealthChecks, &HealthRemediation),
    ) -> Option<Self> {
        let unset = (&HealthChecks::default(), &HealthRemediation::default());
        let (checks, remediation) = [of_cluster, of_class].into_iter().find(|settings| *settings != unset)?;
        (enabled != Some(false)).then(|| Self(checks.clone(), remediation.clone()))
    }

    /// It has the name of what it checks, but the Cluster owns it: that is the one owner that is sure to exist.
    pub(super) fn wanted(self, blueprint: &Blueprint<'_>, name: &str, (key, value): (&str, &str)) -> Wanted {
        let (Self(mut checks, remediation), cluster) = (self, blueprint.cluster);
        checks.node_startup_timeout_seconds.get_or_insert(HealthChecks::DEFAULT_NODE_STARTUP_SECONDS);
        let match_labels = [(label::TOPOLOGY_OWNED, ""), (key, value)]
            .map(|(key, value)| (key.to_owned(), value.to_owned()));
        let metadata = objects::ownership(blueprint, Role::ControlPlane);
        let mut wanted = objects::wanted(cluster, &MachineHealthCheck::KIND, name, &metadata, false);
        wanted.intent["spec"] = json!(MachineHealthCheckSpec {
            cluster_name: cluster.metadata.name().to_owned(),
            selector: LabelSelector { match_labels: match_labels.into(), ..LabelSelector::default() },
            checks,
            remediation,
        });
        wanted
    }
}
