//! Works out which of a Cluster's Machines would be replaced or deleted. The cache must already show the Cluster's
//! objects as they would be after the apply.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, bail};
use capstan_api::contract::{ExternalLookup, WholeObject};
use capstan_api::hooks::Hook;
use capstan_api::names::{annotation, label};
use capstan_api::{
    Cluster, Index, Machine, MachineDeployment, MachinePool, MachineSet, MachineSpec, MetaExt, ObjectMeta,
    ObjectRef, Resource, Time,
};
use capstan_controllers::shared::ClusterApiView;
use capstan_controllers::shared::in_place::Method;
use capstan_controllers::{control_plane, machine_deployment};
use capstan_extensions::Extensions;
use capstan_runtime::View;
use serde::Deserialize;
use serde_json::Value;

use super::edit::Edit;
use super::in_place;
use super::report::{Action, Change, Effect, Rollout};

pub(super) const PRUNED: &str = "it is pruned";

/// The versions that an upgrade goes through. Each step replaces the Machines again.
#[derive(Default)]
pub(super) struct UpgradeSteps {
    pub control_plane: Vec<String>,
    pub workers: Vec<String>,
}

/// Finds the Cluster's rollouts. `changes` are the changes to the Cluster's objects, both by the files and by the
/// topology controller.
pub(super) async fn find(
    view: &View,
    extensions: &Extensions,
    cluster: &Cluster,
    edits: &[Edit],
    changes: &[Change],
    steps: UpgradeSteps,
) -> Result<Vec<Rollout>> {
    let in_cluster = || Index::cluster(cluster.metadata.key());
    let mut machines: Vec<Arc<Machine>> = view.find(in_cluster()).await?;
    machines.retain(|machine| !machine.metadata.is_deleting());
    let finder = RolloutFinder { view, extensions, cluster, machines: &machines, edits, changes };
    let mut found = Vec::new();
    if let Some(reference) = &cluster.spec.control_plane_ref {
        found.extend(
            finder
                .control_plane(reference)
                .await?
                .into_iter()
                .map(|it| it.with_upgrade_steps(&steps.control_plane)),
        );
    }
    let sets: Vec<Arc<MachineSet>> = view.find(in_cluster()).await?;
    for deployment in view.find::<MachineDeployment>(in_cluster()).await? {
        found.extend(
            finder
                .deployment(&deployment, &sets)
                .await?
                .into_iter()
                .map(|it| it.with_upgrade_steps(&steps.workers)),
        );
    }
    for set in sets.iter().filter(|set| set.metadata.controller().is_none()) {
        found.extend(finder.standalone_set(set));
    }
    for pool in view.find::<MachinePool>(in_cluster()).await? {
        found.extend(finder.pool(&pool));
    }
    for machine in machines.iter().filter(|machine| finder.deletion_reason(&***machine).is_some()) {
        let name = machine.metadata.name();
        found.push(Rollout::new(&Machine::KIND.name, name, Effect::Deleted, vec![name.to_owned()], [PRUNED]));
    }
    found.retain(|rollout| rollout.count > 0);
    Ok(found)
}

/// The templates from which the Cluster's control plane and MachineDeployments create Machines.
pub(super) async fn templates(view: &View, cluster: &Cluster) -> Result<Vec<ObjectRef>> {
    let mut all = Vec::from_iter(control_plane_template(view, cluster).await?);
    for deployment in view.find::<MachineDeployment>(Index::cluster(cluster.metadata.key())).await? {
        all.extend(references(&deployment.spec.set.template.spec).cloned());
    }
    Ok(all)
}

pub(super) async fn control_plane_template(view: &View, cluster: &Cluster) -> Result<Option<ObjectRef>> {
    let Some(reference) = &cluster.spec.control_plane_ref else { return Ok(None) };
    let control_plane = view.external::<WholeObject>(&cluster.metadata.key().namespace, reference).await?;
    Ok(control_plane.found().and_then(|found| machine_template(&found.fields.0)))
}

fn machine_template(control_plane: &Value) -> Option<ObjectRef> {
    ObjectRef::deserialize(&control_plane["spec"]["machineTemplate"]["spec"]["infrastructureRef"]).ok()
}

pub(super) fn references(spec: &MachineSpec) -> impl Iterator<Item = &ObjectRef> {
    spec.bootstrap.config_ref.iter().chain([&spec.infrastructure_ref])
}

struct RolloutFinder<'a> {
    view: &'a View,
    extensions: &'a Extensions,
    cluster: &'a Cluster,
    machines: &'a [Arc<Machine>],
    edits: &'a [Edit],
    changes: &'a [Change],
}

impl RolloutFinder<'_> {
    fn controlled_by(&self, owner: &ObjectMeta) -> Vec<String> {
        self.names(|machine| machine.controller().is_some_and(|controller| controller.uid == owner.uid()))
    }

    fn names(&self, is_chosen: impl Fn(&ObjectMeta) -> bool) -> Vec<String> {
        self.machines
            .iter()
            .filter(|it| is_chosen(&it.metadata))
            .map(|it| it.metadata.name().to_owned())
            .collect()
    }

    fn changes_to(&self, kind: &str, name: &str) -> impl Iterator<Item = &Change> {
        self.changes.iter().filter(move |change| change.kind == kind && change.name == name)
    }

    /// The paths of the spec's fields that change.
    fn changed_fields(&self, kind: &str, name: &str) -> Vec<String> {
        let fields = self.changes_to(kind, name).flat_map(|change| &change.fields);
        fields.map(|field| field.path.clone()).filter(|path| path.starts_with("spec")).collect()
    }

    /// The new `spec.replicas`, if that changes.
    fn new_size(&self, kind: &str, name: &str) -> Option<usize> {
        let fields = self.changes_to(kind, name).flat_map(|change| &change.fields);
        fields.filter(|field| field.path == "spec.replicas").last()?.after.as_u64()?.try_into().ok()
    }

    /// Why the object would be deleted, if it would.
    fn deletion_reason<K: Resource>(&self, object: &K) -> Option<&'static str> {
        let kind = K::KIND.name;
        let mut changes = self.changes_to(&kind, object.meta().name());
        let is_in_topology = object.meta().label(label::TOPOLOGY_OWNED).is_some();
        let reason = if is_in_topology { "it leaves the topology" } else { PRUNED };
        changes.any(|change| change.action == Action::Delete).then_some(reason)
    }

    /// Fails if the rollout needs a template that neither exists nor is being created, because no Machine is replaced
    /// while its template is missing.
    async fn require_template(&self, rollout: &Rollout, template: &ObjectRef) -> Result<()> {
        let (key, ObjectRef { api_group, kind, name }) =
            (self.cluster.metadata.key().sibling(&template.name), template);
        let is_created = self.changes_to(kind, name).next().is_some()
            || self.edits.iter().any(|it| it.is(api_group, kind, &key));
        if rollout.count > 0
            && !is_created
            && let ExternalLookup::Absent(..) = self.view.external::<()>(&key.namespace, template).await?
        {
            bail!("{} {} names {kind} {name}, which does not exist", rollout.kind, rollout.name);
        }
        Ok(())
    }

    /// The reason to report if the apply sets `rollout.after` to a future time. All existing Machines will be older
    /// than that time, so all will be replaced.
    fn scheduled_reason(&self, kind: &str, name: &str, after: Option<&Time>) -> Option<String> {
        let is_new = self.changed_fields(kind, name).iter().any(|path| path.starts_with("spec.rollout"));
        after
            .filter(|after| is_new && after.0 > self.view.now())
            .map(|after| format!("rollout.after, at {}", after.0))
    }

    async fn control_plane(&self, reference: &ObjectRef) -> Result<Vec<Rollout>> {
        let ObjectRef { kind, name, .. } = reference;
        let found =
            match self.view.external::<WholeObject>(&self.cluster.metadata.key().namespace, reference).await?
            {
                ExternalLookup::Found(found) => found,
                ExternalLookup::Absent(..) => return Ok(Vec::new()),
                ExternalLookup::Unusable(unusable) => bail!("{}", unusable.message),
            };
        let machines = self.names(|machine| machine.label(label::CONTROL_PLANE).is_some());
        let surplus = self.new_size(kind, name).map_or(0, |size| machines.len().saturating_sub(size));
        let reconciled_by = control_plane::ReconciledBy::Capstan;
        let rollout =
            match control_plane::forecast(self.view, self.cluster, self.machines, reconciled_by).await? {
                Some(forecast) => {
                    let (outdated, reasons): (Vec<String>, Vec<Vec<&str>>) =
                        forecast.outdated.into_iter().unzip();
                    let after = Time::deserialize(&found.fields.0["spec"]["rollout"]["after"]).ok();
                    let scheduled_reason = self.scheduled_reason(kind, name, after.as_ref());
                    let to_replace = if scheduled_reason.is_some() { machines } else { outdated };
                    let reasons = reasons.concat().into_iter().chain(scheduled_reason.as_deref());
                    Rollout::new(kind, name, Effect::Replaced, to_replace, reasons)
                }
                // This is another provider's control plane. The contract says that a new version or template replaces the
                // Machines. The effect of any other field is up to the provider.
                None => {
                    let mut fields = self.changed_fields(kind, name);
                    fields.retain(|path| path != "spec.replicas");
                    let must_replace = fields
                        .iter()
                        .any(|path| path == "spec.version" || path.ends_with("infrastructureRef.name"));
                    // A provider asks CanUpdateMachine by itself, with objects that only it can work out.
                    let namespace = self.cluster.metadata.key().namespace;
                    let may_update = must_replace
                        && !self
                            .extensions
                            .handlers(self.view, Hook::CanUpdateMachine, &namespace)
                            .await?
                            .is_empty();
                    let effect =
                        if must_replace && !may_update { Effect::Replaced } else { Effect::UpToProvider };
                    Rollout::new(
                        kind,
                        name,
                        effect,
                        if fields.is_empty() { Vec::new() } else { machines },
                        fields,
                    )
                }
            };
        if let Some(template) = machine_template(&found.fields.0) {
            self.require_template(&rollout, &template).await?;
        }
        let mut rollouts = vec![rollout];
        if rollouts[0].count > 0
            && let Some(methods) =
                control_plane::update_methods(self.view, self.extensions, self.cluster).await?
        {
            let method_of =
                |machine: &str| methods.by_machine.get(machine).cloned().unwrap_or(Method::Replace);
            rollouts = in_place::split(rollouts.remove(0), method_of, methods.replaces_one)?;
        }
        Ok(with_scale_down(rollouts, surplus, &found.metadata))
    }

    async fn deployment(
        &self,
        deployment: &MachineDeployment,
        sets: &[Arc<MachineSet>],
    ) -> Result<Vec<Rollout>> {
        let (kind, name, spec) = (MachineDeployment::KIND.name, deployment.metadata.name(), &deployment.spec);
        let is_own = |set: &&MachineSet| {
            set.metadata.controller().is_some_and(|it| it.uid == deployment.metadata.uid())
        };
        let sets: Vec<&MachineSet> = sets.iter().map(AsRef::as_ref).filter(is_own).collect();
        let machines_of = |sets: &[&MachineSet]| {
            sets.iter().flat_map(|set| self.controlled_by(&set.metadata)).collect::<Vec<String>>()
        };
        if let Some(reason) = self.deletion_reason(deployment) {
            let rollout = Rollout::new(&kind, name, Effect::Deleted, machines_of(&sets), [reason]);
            return Ok(with_scale_down(vec![rollout], 0, &deployment.metadata));
        }
        let (mut old, now) = (sets.clone(), self.view.now());
        let scheduled_reason = self.scheduled_reason(&kind, name, spec.rollout.after.as_ref());
        let is_scheduled = scheduled_reason.is_some();
        if !is_scheduled
            && let Some(current) = machine_deployment::current_set(deployment, sets.iter().copied(), now)
        {
            old.remove(current);
        }
        let reasons = old
            .iter()
            .flat_map(|set| deployment.update_for(set, now).replaced_fields().to_vec())
            .map(str::to_owned)
            .chain(scheduled_reason);
        let is_rollout_stopped = spec.paused == Some(true) || spec.is_on_delete();
        let effect = if is_rollout_stopped { Effect::Outdated } else { Effect::Replaced };
        let rollout = Rollout::new(&kind, name, effect, machines_of(&old), reasons);
        for template in references(&spec.set.template.spec) {
            self.require_template(&rollout, template).await?;
        }
        // During a rollout, the Machines above the desired count are its surge, and not a scale-down.
        let is_surge = rollout.count > 0 && !is_rollout_stopped && self.new_size(&kind, name).is_none();
        let surplus =
            if is_surge { 0 } else { machines_of(&sets).len().saturating_sub(spec.set.desired_replicas()) };
        let mut methods: BTreeMap<String, Method> = BTreeMap::new();
        for set in old.iter().filter(|_| effect == Effect::Replaced && !is_scheduled) {
            let machines = self.controlled_by(&set.metadata);
            if !machines.is_empty() && deployment.update_for(set, now).needs_replacement() {
                let method = machine_deployment::method_for(
                    self.view,
                    self.extensions,
                    Some(self.cluster),
                    deployment,
                    set,
                    None,
                )
                .await;
                methods.extend(machines.into_iter().map(|machine| (machine, method.clone())));
            }
        }
        let method_of = |machine: &str| methods.get(machine).cloned().unwrap_or(Method::Replace);
        let replaces_one = spec.rolling_update_bounds().unwrap_or_default().unavailable == 0;
        Ok(with_scale_down(in_place::split(rollout, method_of, replaces_one)?, surplus, &deployment.metadata))
    }

    /// A MachineSet without a MachineDeployment never replaces Machines, but it can scale down.
    fn standalone_set(&self, set: &MachineSet) -> Vec<Rollout> {
        if let Some(reason) = self.deletion_reason(set) {
            let machines = self.controlled_by(&set.metadata);
            let rollout = Rollout::new(
                &MachineSet::KIND.name,
                set.metadata.name(),
                Effect::Deleted,
                machines,
                [reason],
            );
            return with_scale_down(vec![rollout], 0, &set.metadata);
        }
        let surplus = self.controlled_by(&set.metadata).len().saturating_sub(set.spec.desired_replicas());
        let none =
            Rollout::new(&MachineSet::KIND.name, set.metadata.name(), Effect::Replaced, Vec::new(), [""; 0]);
        with_scale_down(vec![none], surplus, &set.metadata)
    }

    fn pool(&self, pool: &MachinePool) -> Vec<Rollout> {
        let (kind, name, template) = (MachinePool::KIND.name, pool.metadata.name(), &pool.spec.template.spec);
        let mut fields = self.changed_fields(&kind, name);
        fields.retain(|path| {
            ["version", "infrastructureRef", "bootstrap", "failureDomain"].iter().any(|it| path.contains(it))
        });
        for reference in references(template) {
            fields.extend(
                self.changed_fields(&reference.kind, &reference.name)
                    .iter()
                    .map(|path| format!("{} {path}", reference.kind)),
            );
        }
        let machines = self.controlled_by(&pool.metadata);
        // A MachinePool may have instances without Machine objects.
        let hosts = machines.len().max(pool.spec.provider_id_list.len());
        if let Some(reason) = self.deletion_reason(pool) {
            let rollout = Rollout::new(&kind, name, Effect::Deleted, machines, [reason]);
            return with_scale_down(vec![Rollout { count: hosts, ..rollout }], 0, &pool.metadata);
        }
        let count = if fields.is_empty() { 0 } else { hosts };
        let is_autoscaled =
            pool.metadata.annotation(annotation::REPLICAS_MANAGED_BY).is_some_and(|it| it != "false");
        let surplus = self
            .new_size(&kind, name)
            .filter(|_| !is_autoscaled)
            .map_or(0, |size| hosts.saturating_sub(size));
        let rollout = Rollout { count, ..Rollout::new(&kind, name, Effect::UpToProvider, machines, fields) };
        with_scale_down(vec![rollout], surplus, &pool.metadata)
    }
}

/// Splits a scale-down by `surplus` Machines off one owner's rollouts, and returns them all. Those Machines are deleted
/// first and get no replacement, and the controller chooses them later. If `owner` has the paused annotation, no Machine
/// is replaced or deleted.
fn with_scale_down(mut rollouts: Vec<Rollout>, surplus: usize, owner: &ObjectMeta) -> Vec<Rollout> {
    let Some(first) = rollouts.first() else { return rollouts };
    let deletion = Rollout::new(&first.kind, &first.name, Effect::Deleted, Vec::new(), ["replicas"]);
    // The replacements come first in the list. They are reduced last, so that their count is never too low.
    let mut left = surplus;
    for rollout in rollouts.iter_mut().rev().filter(|_| surplus > 0) {
        let taken = left.min(rollout.count);
        (rollout.count, left) = (rollout.count - taken, left - taken);
        rollout.machines.clear();
    }
    rollouts.push(Rollout { count: surplus, ..deletion });
    if owner.annotation(annotation::PAUSED).is_some() {
        rollouts.iter_mut().for_each(|rollout| rollout.effect = Effect::Outdated);
    }
    rollouts
}
