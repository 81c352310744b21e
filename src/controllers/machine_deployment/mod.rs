//! MachineDeployment: keeps a MachineSet for its template, and moves replicas to it from the earlier ones.

mod ownership;
mod plan;
mod sets;
mod sizing;
mod status;
#[cfg(test)]
mod tests;

use std::num::NonZeroU16;
use std::sync::Arc;

use capstan_api::conditions::Conditions;
use capstan_api::contract::{ControlPlane, ExternalLookup, Template};
use capstan_api::{Cluster, Index, Machine, MachineDeployment, MachineSet, MetaExt, Timestamp};
use capstan_runtime::telemetry::Scrape;
use capstan_runtime::{Plan, ReconcileError, View};

use self::ownership::Claim;
pub(super) use self::ownership::claims;
pub use self::plan::current_set;
pub(super) use self::sets::has_made;
use crate::shared::preflight::Check;
use crate::shared::{ClusterApiView, Controller, ControllerGroup, metrics, replica, restore};

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The most MachineDeployments that are reconciled at a time.
    #[arg(long, default_value = "50", value_name = "COUNT")]
    machinedeployment_concurrency: NonZeroU16,
}

impl Options {
    pub fn register(&self, controllers: &mut ControllerGroup, checks: Vec<Check>) {
        controllers.add(Deployments { checks }, self.machinedeployment_concurrency);
    }
}

struct Deployments {
    checks: Vec<Check>,
}

struct Observed {
    deployment: Arc<MachineDeployment>,
    cluster: Option<Arc<Cluster>>,
    /// Its own, and those that it is to adopt. The oldest revision comes first.
    sets: Vec<Held>,
    /// The rest of the cluster's.
    other_sets: Vec<Arc<MachineSet>>,
    /// The cluster's other deployments. Read only if a set is claimed by its labels alone.
    rivals: Vec<Arc<MachineDeployment>>,
    /// The infrastructure's, then the bootstrap's.
    templates: Vec<ExternalLookup<Template>>,
    /// Read only during a rollout.
    control_plane: Option<ExternalLookup<ControlPlane>>,
    checks: Vec<Check>,
    now: Timestamp,
}

/// A set with its Machines. Decisions rest on these, since the set's counters may lag.
struct Held {
    set: Arc<MachineSet>,
    machines: Vec<Arc<Machine>>,
}

impl Controller for Deployments {
    type Object = MachineDeployment;
    const NAME: &'static str = "machinedeployment";

    async fn reconcile(
        &self,
        view: &View,
        deployment: &Arc<MachineDeployment>,
    ) -> Result<Plan<MachineDeployment>, ReconcileError> {
        let cluster = deployment.metadata.key().sibling(&deployment.spec.set.cluster_name);
        let mut observed = Observed {
            deployment: deployment.clone(),
            cluster: view.cluster(&cluster).await?,
            sets: Vec::new(),
            other_sets: Vec::new(),
            rivals: Vec::new(),
            templates: Vec::new(),
            control_plane: None,
            checks: self.checks.clone(),
            now: view.now(),
        };
        let of_cluster = Index::cluster(cluster.clone());
        let sets = view.find_partial::<MachineSet>(of_cluster.clone()).await?;
        for set in sets.requiring(|set| ownership::claim(deployment, set).is_some())? {
            let Some(claim) = ownership::claim(deployment, &set.metadata) else {
                observed.other_sets.push(set);
                continue;
            };
            if claim == Claim::Selected {
                observed.rivals = view.find(of_cluster.clone()).await?;
                observed.rivals.retain(|rival| rival.metadata.name != deployment.metadata.name);
            }
            let machines = view.find(Index::owner(set.metadata.uid().to_owned())).await?;
            observed.sets.push(Held { set, machines });
        }
        // One that is being deleted claims only the sets that it controls.
        if observed.sets.iter().any(|held| held.set.metadata.controller().is_none()) {
            replica::confirm_not_deleted(view, &**deployment).await?;
        }
        observed.sets.sort_by_key(|held| (held.set.revision(), held.set.metadata.creation_timestamp.clone()));

        let template = &deployment.spec.set.template.spec;
        for reference in [&template.infrastructure_ref].into_iter().chain(&template.bootstrap.config_ref) {
            observed.templates.push(view.external(&cluster.namespace, reference).await?);
        }
        let is_rolling = observed
            .sets
            .iter()
            .any(|held| deployment.update_for(&held.set, observed.now).needs_replacement());
        let reference = observed.cluster.as_ref().and_then(|cluster| cluster.spec.control_plane_ref.as_ref());
        if let Some(reference) = reference.filter(|_| is_rolling) {
            observed.control_plane = Some(view.external(&cluster.namespace, reference).await?);
        }
        Ok(restore::status_first(&**deployment, plan::plan(&observed)))
    }

    fn measure(&self, deployments: impl Iterator<Item = Arc<MachineDeployment>>, scrape: &mut Scrape) {
        deployments.for_each(|deployment| metrics::deployment(&deployment, scrape));
    }

    fn conditions(deployment: &mut MachineDeployment) -> &mut Conditions {
        &mut deployment.status.conditions
    }

    fn cluster_name(deployment: &MachineDeployment) -> Option<&str> {
        Some(&deployment.spec.set.cluster_name)
    }
}
