//! Which of a Cluster's Machines go, once the cache holds its objects as they would be.

use std::sync::Arc;

use anyhow::{Result, bail};
use capstan_api::contract::{ExternalLookup, Whole};
use capstan_api::names::{annotation, label};
use capstan_api::{
    Cluster, Index, Machine, MachineDeployment, MachinePool, MachineSet, MachineSpec, MetaExt, ObjectMeta,
    ObjectRef, Resource, Time,
};
use capstan_controllers::shared::ClusterApiView;
use capstan_controllers::{control_plane, machine_deployment};
use capstan_runtime::View;
use serde::Deserialize;
use serde_json::Value;

use super::edit::Edit;
use super::report::{Action, Change, Fate, Rollout};

/// The versions that an upgrade passes through. Each replaces the Machines again.
#[derive(Default)]
pub(super) struct Rounds {
    pub control_plane: Vec<String>,
    pub workers: Vec<String>,
}

/// `changes` are those to the Cluster's own objects, by the files and by its topology.
pub(super) async fn find(
    view: &View,
    cluster: &Cluster,
    edits: &[Edit],
    changes: &[Change],
    rounds: Rounds,
) -> Result<Vec<Rollout>> {
    let in_cluster = || Index::cluster(cluster.metadata.key());
    let mut machines: Vec<Arc<Machine>> = view.find(in_cluster()).await?;
    machines.retain(|machine| !machine.metadata.is_deleting());
    let finder = Finder { view, cluster, machines: &machines, edits, changes };
    let mut found = Vec::new();
    if let Some(reference) = &cluster.spec.control_plane_ref {
        found.extend(
            finder.control_plane(reference).await?.into_iter().map(|it| it.through(&rounds.control_plane)),
        );
    }
    let sets: Vec<Arc<MachineSet>> = view.find(in_cluster()).await?;
    for deployment in view.find::<MachineDeployment>(in_cluster()).await? {
        found.extend(
            finder.deployment(&deployment, &sets).await?.into_iter().map(|it| it.through(&rounds.workers)),
        );
    }
    for set in sets.iter().filter(|set| set.metadata.controller().is_none()) {
        found.extend(finder.lone_set(set));
    }
    for pool in view.find::<MachinePool>(in_cluster()).await? {
        found.extend(finder.pool(&pool));
    }
    found.retain(|rollout| rollout.count > 0);
    Ok(found)
}

/// Those that the Cluster's control plane and deployments make Machines from.
pub(super) async fn templates(view: &View, cluster: &Cluster) -> Result<Vec<ObjectRef>> {
    let mut all = Vec::new();
    if let Some(reference) = &cluster.spec.control_plane_ref {
        let control_plane = view.external::<Whole>(&cluster.metadata.key().namespace, reference).await?;
        all.extend(control_plane.found().and_then(|found| machine_template(&found.fields.0)));
    }
    for deployment in view.find::<MachineDeployment>(Index::cluster(cluster.metadata.key())).await? {
        all.extend(references(&deployment.spec.set.template.spec).cloned());
    }
    Ok(all)
}

fn machine_template(control_plane: &Value) -> Option<ObjectRef> {
    ObjectRef::deserialize(&control_plane["spec"]["machineTemplate"]["spec"]["infrastructureRef"]).ok()
}

fn references(spec: &MachineSpec) -> impl Iterator<Item = &ObjectRef> {
    spec.bootstrap.config_ref.iter().chain([&spec.infrastructure_ref])
}

struct Finder<'a> {
    view: &'a View,
    cluster: &'a Cluster,
    machines: &'a [Arc<Machine>],
    edits: &'a [Edit],
    changes: &'a [Change],
}

impl Finder<'_> {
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

    fn is_deleted<K: Resource>(&self, object: &K) -> bool {
        self.changes_to(&K::KIND.name, object.meta().name()).any(|change| change.action == Action::Delete)
    }

    /// No Machine is replaced while the template of its replacement is missing.
    async fn require(&self, rollout: &Rollout, template: &ObjectRef) -> Result<()> {
        let (key, ObjectRef { api_group, kind, name }) =
            (self.cluster.metadata.key().sibling(&template.name), template);
        let is_made = self.changes_to(kind, name).next().is_some()
            || self.edits.iter().any(|it| it.is(api_group, kind, &key));
        if rollout.count > 0
            && !is_made
            && let ExternalLookup::Absent(..) = self.view.external::<()>(&key.namespace, template).await?
        {
            bail!("{} {} names {kind} {name}, which does not exist", rollout.kind, rollout.name);
        }
        Ok(())
    }

    /// The Machines that there are today will be older than a time that is yet to come.
    fn scheduled(&self, kind: &str, name: &str, after: Option<&Time>) -> Option<String> {
        let is_new = self.changed_fields(kind, name).iter().any(|path| path.starts_with("spec.rollout"));
        after
            .filter(|after| is_new && after.0 > self.view.now())
            .map(|after| format!("rollout.after, at {}", after.0))
    }

    async fn control_plane(&self, reference: &ObjectRef) -> Result<Vec<Rollout>> {
        let ObjectRef { kind, name, .. } = reference;
        let found =
            match self.view.external::<Whole>(&self.cluster.metadata.key().namespace, reference).await? {
                ExternalLookup::Found(found) => found,
                ExternalLookup::Absent(..) => return Ok(Vec::new()),
                ExternalLookup::Unusable(unusable) => bail!("{}", unusable.message),
            };
        let machines = self.names(|machine| machine.label(label::CONTROL_PLANE).is_some());
        let surplus = self.new_size(kind, name).map_or(0, |size| machines.len().saturating_sub(size));
        let keeper = control_plane::Keeper::Capstan;
        let rollout = match control_plane::forecast(self.view, self.cluster, self.machines, keeper).await? {
            Some(forecast) => {
                let (outdated, reasons): (Vec<String>, Vec<Vec<&str>>) =
                    forecast.outdated.into_iter().unzip();
                let after = Time::deserialize(&found.fields.0["spec"]["rollout"]["after"]).ok();
                let scheduled = self.scheduled(kind, name, after.as_ref());
                let going = if scheduled.is_some() { machines } else { outdated };
                let reasons = reasons.concat().into_iter().chain(scheduled.as_deref());
                Rollout::new(kind, name, Fate::Replaced, going, reasons)
            }
            // The contract says what a new version or template does. The rest is the provider's own affair.
            None => {
                let mut fields = self.changed_fields(kind, name);
                fields.retain(|path| path != "spec.replicas");
                let is_sure = fields
                    .iter()
                    .any(|path| path == "spec.version" || path.ends_with("infrastructureRef.name"));
                let fate = if is_sure { Fate::Replaced } else { Fate::UpToProvider };
                Rollout::new(kind, name, fate, if fields.is_empty() { Vec::new() } else { machines }, fields)
            }
        };
        if let Some(template) = machine_template(&found.fields.0) {
            self.require(&rollout, &template).await?;
        }
        Ok(with_scale_down(rollout, surplus, &found.metadata))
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
        if self.is_deleted(deployment) {
            let rollout =
                Rollout::new(&kind, name, Fate::Deleted, machines_of(&sets), ["it leaves the topology"]);
            return Ok(with_scale_down(rollout, 0, &deployment.metadata));
        }
        let (mut old, now) = (sets.clone(), self.view.now());
        let scheduled = self.scheduled(&kind, name, spec.rollout.after.as_ref());
        if scheduled.is_none()
            && let Some(current) = machine_deployment::current_set(deployment, sets.iter().copied(), now)
        {
            old.remove(current);
        }
        let reasons = old
            .iter()
            .flat_map(|set| deployment.update_for(set, now).replaced_fields().to_vec())
            .map(str::to_owned)
            .chain(scheduled);
        let is_held = spec.paused == Some(true) || spec.is_on_delete();
        let fate = if is_held { Fate::Outdated } else { Fate::Replaced };
        let rollout = Rollout::new(&kind, name, fate, machines_of(&old), reasons);
        for template in references(&spec.set.template.spec) {
            self.require(&rollout, template).await?;
        }
        // In a rollout that is under way, the Machines above the count are its surge.
        let is_surge = rollout.count > 0 && !is_held && self.new_size(&kind, name).is_none();
        let surplus =
            if is_surge { 0 } else { machines_of(&sets).len().saturating_sub(spec.set.desired_replicas()) };
        Ok(with_scale_down(rollout, surplus, &deployment.metadata))
    }

    /// A set replaces no Machine.
    fn lone_set(&self, set: &MachineSet) -> Vec<Rollout> {
        let surplus = self.controlled_by(&set.metadata).len().saturating_sub(set.spec.desired_replicas());
        let none =
            Rollout::new(&MachineSet::KIND.name, set.metadata.name(), Fate::Replaced, Vec::new(), [""; 0]);
        with_scale_down(none, surplus, &set.metadata)
    }

    fn pool(&self, pool: &MachinePool) -> Vec<Rollout> {
        let (kind, name, template) = (MachinePool::KIND.name, pool.metadata.name(), &pool.spec.template.spec);
        let mut fields = self.changed_fields(&kind, name);
        fields.retain(|path| {
            ["version", "infrastructureRef", "bootstrap", "failureDomain"].iter().any(|it| path.contains(it))
        });
        for part in references(template) {
            fields.extend(
                self.changed_fields(&part.kind, &part.name)
                    .iter()
                    .map(|path| format!("{} {path}", part.kind)),
            );
        }
        let machines = self.controlled_by(&pool.metadata);
        // A pool may have hosts and no Machines.
        let hosts = machines.len().max(pool.spec.provider_id_list.len());
        if self.is_deleted(pool) {
            let rollout = Rollout::new(&kind, name, Fate::Deleted, machines, ["it leaves the topology"]);
            return with_scale_down(Rollout { count: hosts, ..rollout }, 0, &pool.metadata);
        }
        let count = if fields.is_empty() { 0 } else { hosts };
        let is_autoscaled =
            pool.metadata.annotation(annotation::REPLICAS_MANAGED_BY).is_some_and(|it| it != "false");
        let surplus = self
            .new_size(&kind, name)
            .filter(|_| !is_autoscaled)
            .map_or(0, |size| hosts.saturating_sub(size));
        let rollout = Rollout { count, ..Rollout::new(&kind, name, Fate::UpToProvider, machines, fields) };
        with_scale_down(rollout, surplus, &pool.metadata)
    }
}

/// The `surplus` Machines go first and get no replacement. Which they are is decided later. Nothing goes while their
/// `owner` has the paused annotation.
fn with_scale_down(mut rollout: Rollout, surplus: usize, owner: &ObjectMeta) -> Vec<Rollout> {
    let deletion = Rollout::new(&rollout.kind, &rollout.name, Fate::Deleted, Vec::new(), ["replicas"]);
    if surplus > 0 {
        rollout.count = rollout.count.saturating_sub(surplus);
        rollout.machines.clear();
    }
    let mut both = vec![rollout, Rollout { count: surplus, ..deletion }];
    if owner.annotation(annotation::PAUSED).is_some() {
        both.iter_mut().for_each(|rollout| rollout.fate = Fate::Outdated);
    }
    both
}
