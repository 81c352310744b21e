//! Which of a Cluster's Machines go, once the cache holds its objects as they would be.

use std::sync::Arc;

use anyhow::Result;

use super::report::{Action, Change, Fate, Forecast, Rollout};
use crate::api::names::label;
use crate::api::{
    Cluster, Machine, MachineDeployment, MachinePool, MachineSet, MetaExt, ObjectMeta, ObjectRef, Resource,
};
use crate::controllers::{control_plane, machine_deployment};
use crate::runtime::{Index, View};

/// The versions that an upgrade passes through. Each replaces the Machines again.
#[derive(Default)]
pub(super) struct Rounds {
    pub control_plane: Vec<String>,
    pub workers: Vec<String>,
}

pub(super) async fn find(
    view: &View,
    cluster: &Cluster,
    changes: &[Change],
    rounds: Rounds,
    forecast: &mut Forecast,
) -> Result<()> {
    let in_cluster = || Index::Cluster(cluster.metadata.key());
    let mut machines: Vec<Arc<Machine>> = view.find(in_cluster()).await?;
    machines.retain(|machine| !machine.metadata.is_deleting());
    let finder = Finder { machines: &machines, changes };
    let mut found = Vec::new();
    if let Some(reference) = &cluster.spec.control_plane_ref {
        found.extend(
            finder.control_plane(view, cluster, reference).await?.map(|it| it.through(&rounds.control_plane)),
        );
    }
    let sets: Vec<Arc<MachineSet>> = view.find(in_cluster()).await?;
    for deployment in view.find::<MachineDeployment>(in_cluster()).await? {
        found.extend(
            finder.deployment(&deployment, &sets, view).into_iter().map(|it| it.through(&rounds.workers)),
        );
    }
    for pool in view.find::<MachinePool>(in_cluster()).await? {
        found.extend(finder.pool(&pool));
    }
    found.retain(|rollout| rollout.count > 0);
    forecast.rollouts = found;
    Ok(())
}

struct Finder<'a> {
    machines: &'a [Arc<Machine>],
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

    fn is_deleted<K: Resource>(&self, object: &K) -> bool {
        self.changes_to(&K::KIND.name, object.meta().name()).any(|change| change.action == Action::Delete)
    }

    async fn control_plane(
        &self,
        view: &View,
        cluster: &Cluster,
        reference: &ObjectRef,
    ) -> Result<Option<Rollout>> {
        let ObjectRef { kind, name, .. } = reference;
        if let Some(forecast) =
            control_plane::forecast(view, cluster, self.machines, control_plane::Keeper::Capstan).await?
        {
            let (machines, reasons): (Vec<String>, Vec<Vec<&str>>) = forecast.outdated.into_iter().unzip();
            return Ok(Some(Rollout::new(kind, name, Fate::Replaced, machines, reasons.concat())));
        }
        // The contract says what a new version or template does. The rest is the provider's own affair.
        let mut fields = self.changed_fields(kind, name);
        fields.retain(|path| path != "spec.replicas");
        let is_sure =
            fields.iter().any(|path| path == "spec.version" || path.ends_with("infrastructureRef.name"));
        let machines = self.names(|machine| machine.label(label::CONTROL_PLANE).is_some());
        let fate = if is_sure { Fate::Replaced } else { Fate::UpToProvider };
        Ok((!fields.is_empty()).then(|| Rollout::new(kind, name, fate, machines, fields)))
    }

    fn deployment(
        &self,
        deployment: &MachineDeployment,
        sets: &[Arc<MachineSet>],
        view: &View,
    ) -> Vec<Rollout> {
        let (kind, name, spec) = (MachineDeployment::KIND.name, deployment.metadata.name(), &deployment.spec);
        let is_own = |set: &&MachineSet| {
            set.metadata.controller().is_some_and(|it| it.uid == deployment.metadata.uid())
        };
        let sets: Vec<&MachineSet> = sets.iter().map(AsRef::as_ref).filter(is_own).collect();
        let machines_of = |sets: &[&MachineSet]| {
            sets.iter().flat_map(|set| self.controlled_by(&set.metadata)).collect::<Vec<String>>()
        };
        if self.is_deleted(deployment) {
            return vec![Rollout::new(
                &kind,
                name,
                Fate::Deleted,
                machines_of(&sets),
                ["it leaves the topology"],
            )];
        }
        let mut old = sets.clone();
        machine_deployment::current_set(deployment, sets.iter().copied(), view.now())
            .map(|index| old.remove(index));
        let reasons = old.iter().flat_map(|set| deployment.outdates(set, view.now()));
        let is_held = spec.paused == Some(true) || spec.is_on_delete();
        let fate = if is_held { Fate::Outdated } else { Fate::Replaced };
        let rollout = Rollout::new(&kind, name, fate, machines_of(&old), reasons);
        let count = machines_of(&sets).len();
        let surplus =
            if rollout.count == 0 || is_held { count.saturating_sub(spec.set.desired_replicas()) } else { 0 };
        vec![
            rollout,
            Rollout { count: surplus, ..Rollout::new(&kind, name, Fate::Deleted, Vec::new(), ["replicas"]) },
        ]
    }

    fn pool(&self, pool: &MachinePool) -> Option<Rollout> {
        let (kind, name, template) = (MachinePool::KIND.name, pool.metadata.name(), &pool.spec.template.spec);
        let mut fields = self.changed_fields(&kind, name);
        fields.retain(|path| {
            ["version", "infrastructureRef", "bootstrap", "failureDomain"].iter().any(|it| path.contains(it))
        });
        for part in template.bootstrap.config_ref.iter().chain([&template.infrastructure_ref]) {
            fields.extend(
                self.changed_fields(&part.kind, &part.name)
                    .iter()
                    .map(|path| format!("{} {path}", part.kind)),
            );
        }
        let machines = self.controlled_by(&pool.metadata);
        let rollout = match self.is_deleted(pool) {
            true => Rollout::new(&kind, name, Fate::Deleted, machines, ["it leaves the topology"]),
            false if fields.is_empty() => return None,
            false => Rollout::new(&kind, name, Fate::UpToProvider, machines, fields),
        };
        // A pool may have hosts and no Machines.
        Some(Rollout { count: rollout.count.max(pool.spec.provider_id_list.len()), ..rollout })
    }
}
