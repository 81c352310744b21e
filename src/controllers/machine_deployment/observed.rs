//! Reads everything that the MachineDeployment planner needs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use capstan_api::contract::{ControlPlane, ExternalLookup, Template};
use capstan_api::names::{annotation, label};
use capstan_api::{
    Cluster, Index, Key, Machine, MachineDeployment, MachineSet, MachineSpec, MetaExt, Resource, Timestamp,
    caching,
};
use capstan_extensions::Extensions;
use capstan_runtime::{Precondition, ReconcileError, View, Wait};

use super::ownership::{self, SetMatch};
use super::{method, sets, waiting};
use crate::shared::in_place::Method;
use crate::shared::preflight::{self, Check, ProposedMachine};
use crate::shared::restrictions::Restrictions;
use crate::shared::{ClusterApiView, replica, restore};

pub(super) struct Observed {
    pub deployment: Arc<MachineDeployment>,
    pub cluster: Option<Arc<Cluster>>,
    /// The sets that the deployment owns or is about to adopt. The oldest revision comes first.
    pub sets: Vec<SetWithMachines>,
    /// The cluster's other MachineSets that have no controller, or have the deployment's label or a name that it might use.
    pub other_sets: Vec<Arc<MachineSet>>,
    /// The cluster's other MachineDeployments. Read only if one of `sets` matches by the selector alone.
    pub other_deployments: Vec<Arc<MachineDeployment>>,
    pub infrastructure_template: ExternalLookup<Template>,
    pub bootstrap_template: Option<ExternalLookup<Template>>,
    /// Read only during a rollout, or if Machines have a maximum age.
    pub control_plane: Option<ExternalLookup<ControlPlane>>,
    /// For each old set that has replicas, by name. The Machines of a set that is not listed are replaced.
    pub methods: BTreeMap<String, Method>,
    pub preflight_checks: Vec<Check>,
    pub restrictions: Restrictions,
    /// The cluster's MachineDeployments. Read only while this one is upgrading under a FleetPolicy or a RolloutPlan.
    pub upgrading_siblings: Vec<Arc<MachineDeployment>>,
    /// The names of the old sets whose templates are gone. Read only while the rollout is waiting.
    pub sets_without_templates: BTreeSet<String>,
    pub now: Timestamp,
}

/// The planner counts the Machines themselves, because the counters in the set's status may be out of date.
pub(super) struct SetWithMachines {
    pub set: Arc<MachineSet>,
    pub machines: Vec<Arc<Machine>>,
}

/// The fields of [`Observed`] that come from listing MachineSets.
#[derive(Default)]
struct ClusterSets {
    claimed: Vec<SetWithMachines>,
    others: Vec<Arc<MachineSet>>,
    other_deployments: Vec<Arc<MachineDeployment>>,
}

impl Observed {
    pub(super) async fn read(
        view: &View,
        extensions: &Extensions,
        deployment: &Arc<MachineDeployment>,
        preflight_checks: &[Check],
    ) -> Result<Self, ReconcileError> {
        let cluster_key = deployment.metadata.key().sibling(&deployment.spec.set.cluster_name);
        let (namespace, template) = (&cluster_key.namespace, &deployment.spec.set.template.spec);
        let cluster = view.cluster(&cluster_key).await?;
        let now = view.now();
        let sets = read_sets(view, deployment, &cluster_key).await?;
        let mut observed = Self {
            deployment: deployment.clone(),
            restrictions: Restrictions::observe(view, cluster.as_deref()).await,
            upgrading_siblings: Vec::new(),
            sets_without_templates: BTreeSet::new(),
            cluster,
            sets: sets.claimed,
            other_sets: sets.others,
            other_deployments: sets.other_deployments,
            infrastructure_template: view.external(namespace, &template.infrastructure_ref).await?,
            bootstrap_template: None,
            control_plane: None,
            methods: BTreeMap::new(),
            preflight_checks: preflight_checks.to_vec(),
            now,
        };
        if let Some(reference) = &template.bootstrap.config_ref {
            observed.bootstrap_template = Some(view.external(namespace, reference).await?);
        }
        let is_rolling_out =
            observed.own_sets().any(|set| deployment.update_for(set, now).needs_replacement());
        if observed.restrictions.apply() && waiting::is_upgrading(deployment) {
            observed.upgrading_siblings =
                view.find_partial(Index::cluster(cluster_key.clone())).await?.objects;
        }
        if waiting::delay(&observed).is_some() {
            observed.sets_without_templates = observed.read_sets_without_templates(view).await?;
        }
        if (is_rolling_out || observed.restrictions.policy.has_max_age())
            && let Some(cluster) = &observed.cluster
            && let Some(reference) = &cluster.spec.control_plane_ref
        {
            observed.control_plane = Some(view.external(namespace, reference).await?);
        }
        if is_rolling_out
            && !deployment.spec.is_on_delete()
            && deployment.spec.paused != Some(true)
            && !deployment.metadata.is_deleting()
        {
            observed.methods = observed.read_methods(view, extensions).await;
        }
        Ok(observed)
    }

    async fn read_methods(&self, view: &View, extensions: &Extensions) -> BTreeMap<String, Method> {
        let (deployment, mut methods) = (&*self.deployment, BTreeMap::new());
        let current = self.current_index().map(|index| &*self.sets[index].set);
        for set in
            self.own_sets().filter(|set| set.spec.desired_replicas() > 0 && !set.metadata.is_deleting())
        {
            if deployment.update_for(set, self.now).needs_replacement() {
                let method =
                    method::method_for(view, extensions, self.cluster.as_deref(), deployment, set, current)
                        .await;
                methods.insert(set.metadata.name().to_owned(), method);
            }
        }
        methods
    }

    async fn read_sets_without_templates(&self, view: &View) -> Result<BTreeSet<String>, Wait> {
        let mut names = BTreeSet::new();
        for (_, set) in self.old_sets() {
            let (key, template) = (set.metadata.key(), &set.spec.template.spec);
            for reference in template.bootstrap.config_ref.iter().chain([&template.infrastructure_ref]) {
                if view.external::<()>(&key.namespace, reference).await?.found().is_none() {
                    names.insert(key.name.clone());
                }
            }
        }
        Ok(names)
    }

    /// The sets that still have replicas to roll out, each with its position in [`Self::sets`].
    pub(super) fn old_sets(&self) -> impl Iterator<Item = (usize, &MachineSet)> {
        let current = self.current_index();
        self.own_sets().enumerate().filter(move |(index, set)| {
            Some(*index) != current && set.spec.desired_replicas() > 0 && !set.metadata.is_deleting()
        })
    }

    pub(super) fn is_updated_in_place(&self, set: &MachineSet) -> bool {
        self.methods.get(set.metadata.name()) == Some(&Method::InPlace)
    }

    /// [`Self::sets`] without the Machines.
    pub(super) fn own_sets(&self) -> impl Iterator<Item = &MachineSet> {
        self.sets.iter().map(|owned| &*owned.set)
    }

    /// The deployment's sets, and [`Self::other_sets`].
    pub(super) fn all_sets(&self) -> impl Iterator<Item = &MachineSet> {
        self.own_sets().chain(self.other_sets.iter().map(AsRef::as_ref))
    }

    /// The position of the current set in [`Self::sets`].
    pub(super) fn current_index(&self) -> Option<usize> {
        current_set(&self.deployment, self.own_sets(), self.now)
    }

    pub(super) fn templates(&self) -> impl Iterator<Item = &ExternalLookup<Template>> {
        [&self.infrastructure_template].into_iter().chain(&self.bootstrap_template)
    }

    /// Says why a Machine of the deployment's template could not join the cluster now, if it could not.
    pub(super) fn preflight_failure(&self) -> Option<String> {
        self.preflight_failure_of(&self.deployment.spec.set.template.spec)
    }

    pub(super) fn preflight_failure_of(&self, spec: &MachineSpec) -> Option<String> {
        let bootstrap_template = self.bootstrap_template.as_ref().and_then(ExternalLookup::found);
        let proposed = ProposedMachine {
            spec,
            parent: &self.deployment.metadata,
            bootstrap_template: bootstrap_template.map(|found| &found.metadata),
            cluster: self.cluster.as_deref(),
            control_plane: self.control_plane.as_ref(),
            checks: &self.preflight_checks,
        };
        preflight::check(&proposed).err().map(|wait| wait.message)
    }

    /// A wait, if the deployment was restored from a backup and some of its sets are not back yet.
    ///
    /// A deployment that has a revision once had a set of that revision. That set's desired-replicas annotation says
    /// how many replicas all the sets had together.
    pub(super) fn wait_for_restore(&self) -> Option<Wait> {
        let deployment = &*self.deployment;
        if !restore::is_restored(deployment) || deployment.revision() == 0 {
            return None;
        }
        let desired = deployment.spec.set.desired_replicas();
        let expected = self.own_sets().find(|set| set.revision() >= deployment.revision()).map(|newest| {
            let recorded = newest.metadata.annotation(annotation::DESIRED_REPLICAS);
            recorded.and_then(|text| text.parse().ok()).unwrap_or(desired).min(desired)
        });
        let replicas: usize = self.own_sets().map(|set| set.spec.desired_replicas()).sum();
        expected.is_none_or(|expected| replicas < expected).then(|| restore::wait_for("its MachineSets"))
    }

    /// Fails if the API server has a MachineSet with the deployment's label that the cache has not seen yet.
    pub(super) fn confirm_no_other_set(&self) -> Precondition {
        let key = self.deployment.metadata.key();
        let known = self.all_sets().map(|set| set.metadata.uid().to_owned()).collect();
        Precondition::none_labelled_besides(
            &MachineSet::KIND,
            &key.namespace,
            label::DEPLOYMENT_NAME,
            &key.name,
            known,
        )
    }
}

async fn read_sets(
    view: &View,
    deployment: &MachineDeployment,
    cluster: &Key,
) -> Result<ClusterSets, ReconcileError> {
    let mut sets = ClusterSets::default();
    // The sets of other deployments are not read, so they neither trigger this one's reconcile nor slow it down.
    let mut listed: BTreeMap<Key, Arc<MachineSet>> = BTreeMap::new();
    let names = BTreeSet::from([deployment.metadata.name(), sets::name_prefix(deployment)]);
    let indexes = names.into_iter().map(|name| caching::sets_named_after(cluster, name));
    for index in indexes.chain([caching::orphans(cluster.clone())]) {
        let found = view.find_partial::<MachineSet>(index).await?;
        let found = found.requiring(|set| ownership::match_set(deployment, set).is_some())?;
        listed.extend(found.into_iter().map(|set| (set.metadata.key(), set)));
    }
    for set in listed.into_values() {
        let Some(matched) = ownership::match_set(deployment, &set.metadata) else {
            sets.others.push(set);
            continue;
        };
        if matched == SetMatch::Selector {
            sets.other_deployments = view.find(Index::cluster(cluster.clone())).await?;
            sets.other_deployments.retain(|other| other.metadata.name != deployment.metadata.name);
        }
        let machines = view.find(Index::owner(set.metadata.uid().to_owned())).await?;
        sets.claimed.push(SetWithMachines { set, machines });
    }
    // This never applies to a deployment that the cache shows as being deleted, since that claims only the sets that it
    // controls.
    if sets.claimed.iter().any(|owned| owned.set.metadata.controller().is_none()) {
        replica::confirm_not_deleted(view, deployment).await?;
    }
    sets.claimed.sort_by_key(|owned| (owned.set.revision(), owned.set.metadata.creation_timestamp.clone()));
    Ok(sets)
}

/// The position of the current set, which is the set whose Machines need no replacing. If several sets qualify, the
/// largest is chosen, so that the fewest Machines are replaced.
pub fn current_set<'a>(
    deployment: &MachineDeployment,
    sets: impl Iterator<Item = &'a MachineSet>,
    now: Timestamp,
) -> Option<usize> {
    let matching = sets.enumerate().filter(|(_, set)| {
        !set.metadata.is_deleting() && !deployment.update_for(set, now).needs_replacement()
    });
    matching.max_by_key(|(_, set)| set.spec.desired_replicas()).map(|(index, _)| index)
}
