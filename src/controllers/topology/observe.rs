//! Works out what a topology's objects should be.

use std::sync::Arc;
use std::time::Duration;

use capstan_api::contract::{ExternalObject, Unusable, Whole};
use capstan_api::topology::Topology;
use capstan_api::{
    Cluster, ClusterClass, Index, Key, Kind, MachineDeployment, MachineHealthCheck, MachinePool, MachineSet,
    MetaExt, ObjectMeta, ObjectRef, Resource, Timestamp, large_topology,
};
use capstan_limits::{Budget, Exceeded};
use capstan_runtime::{View, Wait, WaitingFor};
use capstan_topology::upgrade::Course;
use capstan_topology::{Blueprint, MissingLists, Role, Wanted, variables};

use super::plan::{CLASS_MISSING, FAILED};
use super::reader::Reader;
use super::{clean_up, versions};

/// How far ahead to look.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pace {
    /// For a Cluster that is held.
    Standstill,
    NextStep,
    /// As if every upgrade that is not deferred were over.
    Outcome,
}

pub struct Observed {
    pub cluster: Arc<Cluster>,
    pub(super) held: Held,
    /// `None` for a Cluster that is being deleted, or at a standstill.
    pub goal: Option<Result<Goal, Obstacle>>,
    pub(super) now: Timestamp,
}

/// The cluster's objects of Cluster API's own kinds.
pub(super) struct Held {
    pub deployments: Vec<Arc<MachineDeployment>>,
    pub sets: Vec<Arc<MachineSet>>,
    pub pools: Vec<Arc<MachinePool>>,
    pub health_checks: Vec<Arc<MachineHealthCheck>>,
}

impl Held {
    fn has_group(&self, wanted: &Wanted) -> bool {
        let deployments = self.deployments.iter().map(|it| (MachineDeployment::KIND, it.metadata.name()));
        let pools = self.pools.iter().map(|it| (MachinePool::KIND, it.metadata.name()));
        deployments.chain(pools).any(|(kind, name)| kind == wanted.kind && name == wanted.name())
    }
}

pub struct Goal {
    /// With its variables' defaults.
    pub topology: Topology,
    /// The Cluster's `infrastructureRef` and `controlPlaneRef`.
    pub references: [ObjectRef; 2],
    /// Each in order, and apart from the others.
    pub chains: Vec<Vec<Change>>,
    /// What the topology made, and no longer has.
    pub surplus: Vec<(Kind, ObjectMeta)>,
    pub course: Course,
}

pub struct Change {
    pub wanted: Wanted,
    pub live: Option<ExternalObject<Whole>>,
    /// For a new template: the name of the one whose place it takes.
    pub replaces: Option<String>,
}

/// Why nothing is changed.
#[derive(Debug)]
pub struct Obstacle {
    pub reason: &'static str,
    pub wait: Wait,
}

impl Obstacle {
    pub(super) const TEMPLATE_MISSING: &str = "TemplateMissing";

    pub(super) fn missing_template(message: String) -> Self {
        Self { reason: Self::TEMPLATE_MISSING, wait: Wait::new(WaitingFor::ValidSpec, message) }
    }
}

impl From<String> for Obstacle {
    fn from(message: String) -> Self {
        Wait::new(WaitingFor::ValidSpec, message).into()
    }
}

impl From<Exceeded> for Obstacle {
    fn from(exceeded: Exceeded) -> Self {
        format!("The topology cannot be built: {exceeded}").into()
    }
}

impl From<Wait> for Obstacle {
    fn from(wait: Wait) -> Self {
        Self { reason: FAILED, wait }
    }
}

impl From<Unusable> for Obstacle {
    fn from(unusable: Unusable) -> Self {
        Wait::new(WaitingFor::ReadableObject, unusable.message).into()
    }
}

pub async fn observe(view: &View, cluster: &Arc<Cluster>, pace: Pace) -> Result<Observed, Wait> {
    observe_with(view, cluster, pace, MissingLists::AreMade).await
}

pub async fn observe_with(
    view: &View,
    cluster: &Arc<Cluster>,
    pace: Pace,
    missing_lists: MissingLists,
) -> Result<Observed, Wait> {
    let in_cluster = || Index::cluster(cluster.metadata.key());
    let held = Held {
        deployments: view.find(in_cluster()).await?,
        sets: view.find(in_cluster()).await?,
        pools: view.find(in_cluster()).await?,
        health_checks: view.find(in_cluster()).await?,
    };
    let goal = match &cluster.spec.topology {
        Some(topology) if !cluster.metadata.is_deleting() && pace != Pace::Standstill => {
            // `capstan plan` runs outside a reconcile, and must refuse what the manager would.
            let budget = Budget::current()
                .unwrap_or_else(|| Budget::for_reconcile(&cluster.metadata.key().namespace, Duration::MAX));
            Some(budget.scope(goal(view, cluster, topology, &held, pace, missing_lists)).await)
        }
        _ => None,
    };
    // A group that is missing may have to wait for an upgrade, and this one was given its version while it existed.
    let mut changes = goal.iter().flatten().flat_map(|goal| goal.chains.iter().flatten());
    if pace == Pace::NextStep
        && let Some(gone) = changes.find(|change| change.live.is_none() && held.has_group(&change.wanted))
    {
        return Err(Wait::new(WaitingFor::FreshCache, format!("{} has just gone", gone.wanted.name())));
    }
    Ok(Observed { cluster: cluster.clone(), held, goal, now: view.now() })
}

async fn goal(
    view: &View,
    cluster: &Cluster,
    given: &Topology,
    held: &Held,
    pace: Pace,
    missing_lists: MissingLists,
) -> Result<Goal, Obstacle> {
    if let Some(excess) = large_topology::excess_of(given) {
        return Err(format!("spec.topology {excess}: make it smaller").into());
    }
    let class = class(view, cluster).await?;
    let topology = variables::resolve(&class.spec, given, None).map_err(|faults| {
        faults.iter().take(5).map(ToString::to_string).collect::<Vec<String>>().join("; ")
    })?;
    let roles = Role::all(&class, &topology)?;
    let reader = Reader { view, cluster, class: &class, held, sightings: Default::default() };
    let templates = reader.templates(&roles).await?;
    let mut existing = Vec::new();
    for role in &roles {
        existing.push(reader.existing(*role, &templates, pace).await?);
    }
    let course = versions::course(view, cluster, &class, &topology, held, (&roles, &existing), pace).await?;

    let mut labelled = cluster.clone();
    super::plan::label(&mut labelled.metadata);
    let blueprint = Blueprint {
        cluster: &labelled,
        topology: &topology,
        class: &class,
        templates: &templates,
        missing_lists,
    };
    let versions = [Some(topology.version.clone()), course.control_plane.clone()]
        .into_iter()
        .chain(course.workers.clone());
    let (mut chains, mut references, mut health_checks) = (Vec::new(), Vec::new(), Vec::new());
    for ((role, existing), version) in roles.iter().zip(&existing).zip(versions) {
        // A unit that waits for its version still gets its health check, which replaces no Machine by itself.
        let is_held = version.is_none();
        if is_held && existing.name.is_none() {
            continue;
        }
        let unit = reader
            .build(&blueprint, *role, version.as_ref().unwrap_or(&topology.version), existing, is_held)
            .await?;
        references.push(unit.main.reference());
        if !is_held {
            chains.push(reader.changes(*role, existing, unit.parts, unit.main).await?);
        }
        if let Some(check) = unit.health_check {
            health_checks.push(check.name().to_owned());
            chains.push(vec![reader.change(check).await?]);
        }
    }
    let surplus =
        clean_up::surplus(view, cluster, &class, &topology, held, (&existing, &chains), &health_checks)
            .await?;
    capstan_limits::check()?;
    let mut references = references.into_iter();
    let references = [(); 2].map(|()| references.next().unwrap_or_default());
    Ok(Goal { topology, references, chains, surplus, course })
}

async fn class(view: &View, cluster: &Cluster) -> Result<Arc<ClusterClass>, Obstacle> {
    let key = cluster.class_key().unwrap_or_else(|| Key::new("", ""));
    let unusable = |problem: String| Obstacle {
        reason: CLASS_MISSING,
        wait: Wait::new(WaitingFor::ValidSpec, format!("ClusterClass {key} {problem}")),
    };
    let class = view.get::<ClusterClass>(&key).await?.ok_or_else(|| unusable("does not exist".to_owned()))?;
    match class.spec.extension_field() {
        Some(field) => {
            Err(unusable(format!("needs a Runtime Extension for {field}, and Capstan calls none")))
        }
        None => Ok(class),
    }
}
