//! Reads everything that the MachineSet planner needs.

use std::collections::BTreeSet;
use std::sync::Arc;

use capstan_api::contract::{ControlPlane, ExternalLookup};
use capstan_api::names::annotation;
use capstan_api::{
    Cluster, Index, Machine, MachineDeployment, MachineSet, MetaExt, Resource, Timestamp, caching,
};
use capstan_runtime::{ReconcileError, View, Wait};
use capstan_topology::machine_names;

use super::ownership::{self, MachineOwnership};
use super::{BATCH_SIZE, FIELD_MANAGERS};
use crate::shared::disruption::Changes;
use crate::shared::preflight::{self, Check, ProposedMachine};
use crate::shared::remediation::{RemediationGuard, RemediationReadiness};
use crate::shared::replica::naming::{self, NextNames};
use crate::shared::replica::{self, ObservedMachine, TemplateLookup};
use crate::shared::{ClusterApiView, machine_summary, restore, template_hash};

pub(super) struct Observed {
    pub set: Arc<MachineSet>,
    pub cluster: Option<Arc<Cluster>>,
    pub deployment: Option<Arc<MachineDeployment>>,
    /// The set to which this one is to move its surplus Machines, if that exists.
    pub move_target: Option<Arc<MachineSet>>,
    /// The Machines that the set owns or is about to adopt, in order of name.
    pub claimed: Vec<ObservedMachine<()>>,
    /// Machines that are not the set's, but have its label, have a name that it would use, or have no controller.
    pub foreign_machines: Vec<Arc<Machine>>,
    /// Says which Machine may belong to this set or to another. Until that is settled, the replicas cannot be counted.
    pub ambiguity: Option<String>,
    /// The names of the cluster's objects that have a field which another writer keeps reverting.
    pub conflicting_objects: BTreeSet<String>,
    pub infrastructure_template: TemplateLookup,
    pub bootstrap_template: Option<TemplateLookup>,
    /// Read only while a Machine is to be added or replaced.
    pub control_plane: Option<ExternalLookup<ControlPlane>>,
    pub preflight_checks: Vec<Check>,
    /// Worked out only while a Machine needs remediation.
    pub remediation_readiness: RemediationReadiness,
    /// Whether another set of the same MachineDeployment has replicas, which means that a rollout is under way. Read
    /// only during the Cluster's take-over hold.
    pub has_sibling_with_replicas: bool,
    pub now: Timestamp,
}

impl Observed {
    /// The fields for which the MachineDeployment replaces this set's Machines.
    pub(super) fn changes(&self) -> Changes {
        let Some(deployment) = &self.deployment else { return Changes::default() };
        let update = deployment.update_for(&self.set, self.now);
        Changes::between(
            update.replaced_fields(),
            &self.set.spec.template.spec,
            &deployment.spec.set.template.spec,
        )
    }

    pub(super) async fn read(
        view: &View,
        set: &Arc<MachineSet>,
        remediation_guard: &RemediationGuard,
        preflight_checks: &[Check],
    ) -> Result<Self, ReconcileError> {
        let (key, template) = (set.metadata.key(), &set.spec.template.spec);
        let conflicts = view.conflicts(&key.sibling(&set.spec.cluster_name));
        let mut observed = Self {
            set: set.clone(),
            cluster: view.cluster(&key.sibling(&set.spec.cluster_name)).await?,
            deployment: None,
            move_target: None,
            claimed: Vec::new(),
            foreign_machines: Vec::new(),
            ambiguity: None,
            conflicting_objects: conflicts.iter().map(|conflict| conflict.object_name().to_owned()).collect(),
            infrastructure_template: TemplateLookup::observe(
                view,
                &key.namespace,
                &template.infrastructure_ref,
            )
            .await?,
            bootstrap_template: None,
            control_plane: None,
            preflight_checks: preflight_checks.to_vec(),
            remediation_readiness: RemediationReadiness::Ready,
            has_sibling_with_replicas: false,
            now: view.now(),
        };
        if let Some(reference) = &template.bootstrap.config_ref {
            observed.bootstrap_template =
                Some(TemplateLookup::observe(view, &key.namespace, reference).await?);
        }
        if let Some(target) = set.metadata.annotation(annotation::MOVE_MACHINES_TO) {
            observed.move_target = view.get(&key.sibling(target)).await?;
        }
        observed.read_machines(view).await?;
        observed.read_taken_names(view).await?;
        let has_orphan = observed.machines().any(|machine| machine.metadata.controller().is_none());
        if has_orphan && !set.metadata.is_deleting() {
            replica::confirm_not_deleted(view, &**set).await?;
        }

        let needs_remediation = observed.machines().any(machine_summary::needs_remediation);
        if needs_remediation {
            let readiness = remediation_guard.readiness(view, observed.cluster.as_deref());
            observed.remediation_readiness =
                readiness.require_health_checks(view, observed.machines().collect()).await?;
        }
        observed.read_deployment(view, needs_remediation).await?;
        if (needs_remediation || observed.missing_replicas() > 0)
            && let Some(cluster) = &observed.cluster
            && let Some(reference) = &cluster.spec.control_plane_ref
        {
            observed.control_plane = Some(view.external(&key.namespace, reference).await?);
        }
        Ok(observed)
    }

    /// Other sets' Machines are not read, so they neither trigger this set's reconcile nor slow it down.
    async fn read_machines(&mut self, view: &View) -> Result<(), Wait> {
        let set = self.set.clone();
        let (key, mut machines) = (set.metadata.key(), Vec::new());
        let cluster = key.sibling(&set.spec.cluster_name);
        for index in [
            Index::owner(set.metadata.uid().to_owned()),
            caching::machines_with_set_label(key.sibling(ownership::name_label(&set))),
        ] {
            machines.extend(view.find::<Machine>(index).await?);
        }
        let orphans = view.find_partial::<Machine>(caching::orphans(cluster.clone())).await?;
        machines.extend(orphans.requiring(|orphan| ownership::selects(&set, orphan))?);
        machines.sort_by(|a, b| a.metadata.name.cmp(&b.metadata.name));
        machines.dedup_by(|a, b| a.metadata.name == b.metadata.name);

        let needs_siblings =
            machines.iter().any(|machine| ownership::matches_by_selector_only(&set, machine));
        let siblings = if needs_siblings { view.find(Index::cluster(cluster)).await? } else { Vec::new() };
        for machine in machines {
            match ownership::of_machine(&set, &machine, &siblings) {
                MachineOwnership::Ours => {
                    self.claimed.push(ObservedMachine::observe(view, machine, FIELD_MANAGERS).await?)
                }
                MachineOwnership::NotOurs => self.foreign_machines.push(machine),
                MachineOwnership::Ambiguous(message) => {
                    self.ambiguity.get_or_insert(message);
                    self.foreign_machines.push(machine);
                }
            }
        }
        // An orphan's label may name a set that a restore has not brought back yet. If this set has enough Machines, or
        // is still waiting for its own to be restored, adopting that orphan would only give it one too many.
        let is_foreign =
            |claimed: &ObservedMachine<()>| ownership::is_orphan_of_another_set(&set, &claimed.machine);
        let own_count = self.claimed.iter().filter(|claimed| !is_foreign(claimed)).count();
        if own_count >= set.spec.desired_replicas() || restore::is_restored(&*set) {
            let foreign = self.claimed.extract_if(.., |claimed| is_foreign(claimed));
            self.foreign_machines.extend(foreign.map(|claimed| claimed.machine));
        }
        Ok(())
    }

    /// Sets that share a naming template can generate the same name. This looks the next names up, and repeats until
    /// none of them belongs to an existing Machine.
    async fn read_taken_names(&mut self, view: &View) -> Result<(), Wait> {
        loop {
            let known = self.foreign_machines.len();
            for key in self.next_names().map(|names| names.free).unwrap_or_default() {
                self.foreign_machines.extend(view.get::<Machine>(&key).await?);
            }
            if self.foreign_machines.len() == known {
                return Ok(());
            }
        }
    }

    async fn read_deployment(&mut self, view: &View, needs_remediation: bool) -> Result<(), Wait> {
        let set = &self.set.metadata;
        let Some(owner) = set.owner_of_kind(&MachineDeployment::KIND) else { return Ok(()) };
        let key = set.key().sibling(&owner.name);
        // `maxInFlight` may be a percentage of the deployment's replicas. The spec fingerprint leaves the replicas out,
        // so with `get_parent` a change to them would trigger no reconcile.
        self.deployment =
            if needs_remediation { view.get(&key).await? } else { view.get_parent(&key).await? };
        if self.cluster.as_ref().is_some_and(|cluster| cluster.is_take_over_held()) {
            let siblings = view.find::<MachineSet>(Index::owner(owner.uid.clone())).await?;
            self.has_sibling_with_replicas = siblings
                .iter()
                .any(|other| other.metadata.name != set.name && other.spec.desired_replicas() > 0);
        }
        Ok(())
    }

    pub(super) fn machines(&self) -> impl Iterator<Item = &Machine> {
        self.claimed.iter().map(|claimed| &*claimed.machine)
    }

    pub(super) fn desired_replicas(&self) -> usize {
        if self.set.metadata.is_deleting() { 0 } else { self.set.spec.desired_replicas() }
    }

    /// Whether this is an old set whose rollout is waiting for a window, a budget or a wave.
    pub(super) fn is_rollout_waiting(&self) -> bool {
        self.set.metadata.annotation(annotation::ROLLOUT_WAITING).is_some()
    }

    /// The deployment, if its current set would create the replacement for a Machine that this set remediates.
    pub(super) fn replacing_deployment(&self) -> Option<&MachineDeployment> {
        let cannot_create = self.set.metadata.annotation(annotation::DISABLE_MACHINE_CREATE) == Some("true");
        self.deployment.as_deref().filter(|_| cannot_create && self.is_rollout_waiting())
    }

    fn missing_replicas(&self) -> usize {
        self.desired_replicas().saturating_sub(self.claimed.len())
    }

    /// The names for the Machines that this reconcile would create. Fails if the naming template is invalid.
    pub(super) fn next_names(&self) -> Result<NextNames, Wait> {
        let MachineSet { metadata, spec, .. } = &*self.set;
        let machines = self.machines().chain(self.foreign_machines.iter().map(AsRef::as_ref));
        let count = self.missing_replicas().min(BATCH_SIZE);
        naming::next(
            &machine_names::MACHINE_SET,
            &spec.machine_naming,
            &spec.cluster_name,
            metadata,
            machines,
            count,
        )
    }

    /// A wait, if the set was restored from a backup and some of its Machines are not back yet.
    pub(super) fn wait_for_restore(&self) -> Option<Wait> {
        let (count, desired) = (self.claimed.len(), self.set.spec.desired_replicas());
        (count < desired && self.is_restored())
            .then(|| restore::wait_for(&format!("{} of its {desired} Machines", desired - count)))
    }

    /// A set that its deployment has just created also has a finalizer and no status, but was not restored.
    fn is_restored(&self) -> bool {
        let has_created_set =
            |deployment: &MachineDeployment| template_hash::is_created_by(&self.set, deployment);
        restore::is_restored(&*self.set) && !self.deployment.as_deref().is_some_and(has_created_set)
    }

    /// Fails if a new Machine could not join the cluster now.
    pub(super) fn check_preflight(&self) -> Result<(), Wait> {
        let bootstrap = self.bootstrap_template.as_ref().and_then(|lookup| lookup.template.found());
        preflight::check(&ProposedMachine {
            spec: &self.replacing_deployment().map_or(&self.set.spec, |it| &it.spec.set).template.spec,
            parent: &self.set.metadata,
            bootstrap_template: bootstrap.map(|found| &found.metadata),
            cluster: self.cluster.as_deref(),
            control_plane: self.control_plane.as_ref(),
            checks: &self.preflight_checks,
        })
    }
}
