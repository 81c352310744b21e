//! MachineSet: keeps a number of like Machines.

mod deletion;
mod members;
mod plan;
pub mod ranking;
mod remediation;
mod scale;
mod status;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::num::NonZeroU16;
use std::sync::Arc;

use capstan_api::conditions::Conditions;
use capstan_api::contract::{ControlPlane, ExternalLookup};
use capstan_api::{
    Cluster, Index, Machine, MachineDeployment, MachineSet, MetaExt, Resource, Timestamp, caching,
};
use capstan_runtime::{Plan, ReconcileError, View, Wait};

use self::members::Claim;
pub(super) use self::members::claims;
pub(super) use self::plan::add_finalizers;
use crate::machine_deployment;
use crate::shared::preflight::{self, Candidate, Check};
use crate::shared::remediation::{RemediationGuard, RemediationReadiness};
use crate::shared::replica::{self, FieldManagers, Member, Source};
use crate::shared::{ClusterApiView, Controller, ControllerGroup, disruption, machine_summary, restore};

const MANAGERS: FieldManagers =
    FieldManagers { main: "capi-machineset", metadata: "capi-machineset-metadata" };

/// The most Machines that a pass makes, and the most that it deletes, adopts or edits. So a pass ends well within its
/// time limit, and the next one heeds a change of mind.
const BATCH: usize = 50;

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The most MachineSets that are reconciled at a time.
    #[arg(long, default_value = "50", value_name = "COUNT")]
    machineset_concurrency: NonZeroU16,
}

impl Options {
    pub fn register(
        &self,
        controllers: &mut ControllerGroup,
        remediation_guard: &RemediationGuard,
        checks: Vec<Check>,
    ) {
        let reasons =
            [disruption::SCALE_DOWN, disruption::ROLLOUT, disruption::REMEDIATION, disruption::OWNER_DELETED];
        disruption::register_metrics(MachineSets::NAME, &reasons);
        controllers.add(
            MachineSets { remediation_guard: remediation_guard.clone(), checks },
            self.machineset_concurrency,
        );
    }
}

struct MachineSets {
    remediation_guard: RemediationGuard,
    checks: Vec<Check>,
}

struct Observed {
    set: Arc<MachineSet>,
    cluster: Option<Arc<Cluster>>,
    deployment: Option<Arc<MachineDeployment>>,
    /// In order of name, with those that are still to be adopted.
    members: Vec<Member<()>>,
    /// Machines that are not the set's, but have its label, a name that it would give, or no controller.
    others: Vec<Arc<Machine>>,
    /// Why the set's Machines cannot be counted.
    dispute: Option<String>,
    /// The names of the cluster's objects that have a field which another writer keeps reverting.
    contested: BTreeSet<String>,
    infrastructure: Source,
    bootstrap: Option<Source>,
    /// Read only while a Machine is to be added or replaced.
    control_plane: Option<ExternalLookup<ControlPlane>>,
    checks: Vec<Check>,
    /// Asked for only while a Machine is to be replaced.
    remediation_readiness: RemediationReadiness,
    /// Whether its deployment has other sets with replicas. Read only while the Cluster is held.
    has_busy_siblings: bool,
    now: Timestamp,
}

impl Observed {
    fn machines(&self) -> impl Iterator<Item = &Machine> {
        self.members.iter().map(|member| &*member.machine)
    }

    fn is_restored(&self) -> bool {
        let is_new =
            |deployment: &Arc<MachineDeployment>| machine_deployment::has_made(deployment, &self.set);
        restore::is_restored(&*self.set) && !self.deployment.iter().any(is_new)
    }

    fn preflight(&self) -> Result<(), Wait> {
        let bootstrap = self.bootstrap.as_ref().and_then(|source| source.template.found());
        preflight::check(&Candidate {
            spec: &self.set.spec.template.spec,
            parent: &self.set.metadata,
            bootstrap_template: bootstrap.map(|found| &found.metadata),
            cluster: self.cluster.as_deref(),
            control_plane: self.control_plane.as_ref(),
            checks: &self.checks,
        })
    }
}

impl Controller for MachineSets {
    type Object = MachineSet;
    const NAME: &'static str = "machineset";

    async fn reconcile(
        &self,
        view: &View,
        set: &Arc<MachineSet>,
    ) -> Result<Plan<MachineSet>, ReconcileError> {
        let (key, template) = (set.metadata.key(), &set.spec.template.spec);
        let conflicts = view.conflicts(&key.sibling(&set.spec.cluster_name));
        let mut observed = Observed {
            set: set.clone(),
            cluster: view.cluster(&key.sibling(&set.spec.cluster_name)).await?,
            deployment: None,
            members: Vec::new(),
            others: Vec::new(),
            dispute: None,
            contested: conflicts.iter().map(|conflict| conflict.object_name().to_owned()).collect(),
            infrastructure: Source::observe(view, &key.namespace, &template.infrastructure_ref).await?,
            bootstrap: None,
            control_plane: None,
            checks: self.checks.clone(),
            remediation_readiness: RemediationReadiness::Given,
            has_busy_siblings: false,
            now: view.now(),
        };
        if let Some(reference) = &template.bootstrap.config_ref {
            observed.bootstrap = Some(Source::observe(view, &key.namespace, reference).await?);
        }
        observe_machines(view, &mut observed).await?;
        observe_taken_names(view, &mut observed).await?;
        if !set.metadata.is_deleting() && observed.machines().any(|it| it.metadata.controller().is_none()) {
            replica::confirm_not_deleted(view, &**set).await?;
        }

        let has_unhealthy = observed.machines().any(machine_summary::needs_remediation);
        if has_unhealthy {
            let remediation_readiness =
                self.remediation_guard.remediation_readiness(view, observed.cluster.as_deref());
            observed.remediation_readiness =
                remediation_readiness.for_marks(view, observed.machines().collect()).await?;
        }
        if let Some(owner) = set.metadata.owner_of_kind(&MachineDeployment::KIND) {
            let key = key.sibling(&owner.name);
            // `maxInFlight` may be a share of the replicas, which an outline leaves out.
            observed.deployment =
                if has_unhealthy { view.get(&key).await? } else { view.get_parent(&key).await? };
            if observed.cluster.as_ref().is_some_and(|cluster| cluster.is_take_over_held()) {
                let sets = view.find::<MachineSet>(Index::owner(owner.uid.clone())).await?;
                observed.has_busy_siblings = sets
                    .iter()
                    .any(|it| it.metadata.name != set.metadata.name && it.spec.desired_replicas() > 0);
            }
        }
        let reference = observed.cluster.as_ref().and_then(|cluster| cluster.spec.control_plane_ref.as_ref());
        if let Some(reference) = reference.filter(|_| has_unhealthy || scale::shortfall(&observed) > 0) {
            observed.control_plane = Some(view.external(&key.namespace, reference).await?);
        }
        Ok(restore::status_first(&**set, plan::plan(&observed)))
    }

    fn conditions(set: &mut MachineSet) -> &mut Conditions {
        &mut set.status.conditions
    }

    fn cluster_name(set: &MachineSet) -> Option<&str> {
        Some(&set.spec.cluster_name)
    }
}

/// Other sets' Machines are not read, so they neither wake this one nor slow it down.
async fn observe_machines(view: &View, observed: &mut Observed) -> Result<(), Wait> {
    let set = observed.set.clone();
    let (key, mut machines) = (set.metadata.key(), Vec::new());
    let cluster = key.sibling(&set.spec.cluster_name);
    for index in [
        Index::owner(set.metadata.uid().to_owned()),
        caching::machines_with_set_label(key.sibling(members::name_label(&set))),
    ] {
        machines.extend(view.find::<Machine>(index).await?);
    }
    let orphans = view.find_partial::<Machine>(caching::orphaned_machines(cluster.clone())).await?;
    machines.extend(orphans.requiring(|orphan| members::selects(&set, orphan))?);
    machines.sort_by(|a, b| a.metadata.name.cmp(&b.metadata.name));
    machines.dedup_by(|a, b| a.metadata.name == b.metadata.name);

    let is_open = |machine: &Arc<Machine>| members::depends_on_siblings(&set, machine);
    let siblings =
        if machines.iter().any(is_open) { view.find(Index::cluster(cluster)).await? } else { Vec::new() };
    for machine in machines {
        match members::claim(&set, &machine, &siblings) {
            Claim::Ours => observed.members.push(Member::observe(view, machine, MANAGERS).await?),
            Claim::NotOurs => observed.others.push(machine),
            Claim::Disputed(cause) => {
                observed.dispute.get_or_insert(cause);
                observed.others.push(machine);
            }
        }
    }
    // The set that a Machine names may be yet to be restored. Taking it would only make one too many.
    let is_foreign = |member: &Member<()>| members::names_another(&set, &member.machine);
    let own = observed.members.iter().filter(|member| !is_foreign(member)).count();
    if own >= set.spec.desired_replicas() || restore::is_restored(&*set) {
        let foreign = observed.members.extract_if(.., |member| is_foreign(member));
        observed.others.extend(foreign.map(|member| member.machine));
    }
    Ok(())
}

/// Sets that share a naming template can come upon the same name.
async fn observe_taken_names(view: &View, observed: &mut Observed) -> Result<(), Wait> {
    loop {
        let known = observed.others.len();
        for key in scale::names(observed).map(|names| names.free).unwrap_or_default() {
            observed.others.extend(view.get::<Machine>(&key).await?);
        }
        if observed.others.len() == known {
            return Ok(());
        }
    }
}
