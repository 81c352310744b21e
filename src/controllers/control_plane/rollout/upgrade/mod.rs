//! What `kubeadm upgrade` would do to the cluster itself: some of it before a new Machine joins, and some after the last.
//!
//! A routine pass reads none of these objects. An annotation for each task holds a digest of what it was last done for.
//! That is emptied before the task starts again, so that one cut short is redone even if the spec is changed back.

mod access;
mod add_ons;
mod settings;

use capstan_api::names::annotation;
use capstan_api::pki::Purpose;
use capstan_api::version::{self, Version};
use capstan_api::{ControlPlane, Key, Kind, MetaExt, SignedDuration};
use capstan_runtime::{Plan, Wait, WaitingFor, Write};
use serde_json::{Value, json};

use crate::control_plane::bootstrap;
use crate::control_plane::observed::{Observed, Stored, machines};
use crate::shared::digest::digest_of;
use crate::shared::machine_summary;

pub(crate) const KUBEADM_CONFIG: &str = "kubeadm-config";
/// These objects are not watched.
const RECHECK: SignedDuration = SignedDuration::from_secs(30);

fn find<'a>(stored: &'a Stored, kind: &Kind, name: &str) -> Option<&'a Value> {
    stored.get(&(kind.name.clone(), name.to_owned()))
}

fn edit(kind: &Kind, live: &Value, wanted: &Value) -> Option<Write> {
    let metadata = serde_json::from_value(live["metadata"].clone()).ok()?;
    Write::edit_fields(kind, &metadata, live, wanted)
}

/// What the spec asks of the cluster.
struct Target {
    version: Version,
    /// kubeadm's ClusterConfiguration.
    configuration: Value,
    /// A KubeadmControlPlane that has no `clusterConfiguration` leaves the stored one to whoever built the cluster.
    is_version_only: bool,
    /// Whether the cluster's CA comes with other certificates.
    has_ca_bundle: bool,
    add_ons: add_ons::Images,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Task {
    Preparation,
    AddOns,
}

impl Task {
    fn annotation(self) -> &'static str {
        match self {
            Self::Preparation => annotation::PREPARED_FOR,
            Self::AddOns => annotation::ADD_ONS_FOR,
        }
    }

    fn digest(self, target: &Target) -> String {
        digest_of(match self {
            Self::Preparation => target.configuration.clone(),
            Self::AddOns => json!(target.add_ons),
        })
    }

    /// Add-ons follow the last Machine, as kube-proxy must not be newer than any API server.
    fn is_timely(self, observed: &Observed) -> bool {
        let version = Some(&observed.control_plane.spec.version);
        self == Self::Preparation
            || observed
                .machines()
                .all(|it| it.spec.version.as_ref() == version && it.status.node_ref.is_some())
    }

    fn run(self, observed: &Observed, plan: &mut Plan<ControlPlane>) -> Result<(), Wait> {
        let Some(target) = target(observed)? else { return Ok(()) };
        let (own, key, digest) = (&observed.control_plane.metadata, self.annotation(), self.digest(&target));
        let what =
            if self == Self::AddOns { "kube-proxy and CoreDNS" } else { "kubeadm's settings in the cluster" };
        let updating = Wait::new(WaitingFor::WorkloadCluster, format!("Updating {what}"));
        match own.annotation(key) {
            Some(done) if done == digest => return Ok(()),
            Some(done) if !done.is_empty() => plan.object.metadata.set_annotation(key, ""),
            // A new finalizer is written before all else, and annotations go with it.
            _ if !own.has_finalizer(observed.face.finalizer) || !self.is_timely(observed) => {}
            _ => {
                let inside = observed.inside.as_ref().map_err(|outage| Wait::from(outage.clone()))?;
                let stored = inside.stored.as_ref().ok_or_else(|| updating.clone())?.as_ref();
                let mut writes = Vec::new();
                let outcome = stored.map_err(Wait::clone).and_then(|stored| match self {
                    Self::Preparation => {
                        writes.extend(settings::writes(&target, stored)?);
                        writes.extend(access::writes(&target.version, stored));
                        Ok(())
                    }
                    Self::AddOns => target.add_ons.update(stored, &mut writes),
                });
                if !writes.is_empty() {
                    plan.normal_event("ClusterUpdated", format!("Updated {what}"));
                }
                plan.write_all(writes.into_iter().map(Write::in_workload));
                outcome.inspect_err(|_| plan.requeue_at(observed.now + RECHECK))?;
                plan.object.metadata.set_annotation(key, &digest);
            }
        }
        Err(updating)
    }
}

/// `None` unless kubeadm builds the cluster.
fn target(observed: &Observed) -> Result<Option<Target>, Wait> {
    let (ControlPlane { metadata, spec, .. }, cluster) = (&*observed.control_plane, &observed.cluster);
    let (Some(cluster), Some(inline)) = (cluster, bootstrap::kubeadm_spec(&spec.bootstrap)?) else {
        return Ok(None);
    };
    let version = wanted_version(observed)?;
    let authority = observed.key_pair(Purpose::ClusterCa);
    let authority = authority.map_err(|error| Wait::new(WaitingFor::Secret, error.to_string()))?;
    let has_ca_bundle = authority.first_of_bundle().is_some();
    Ok(Some(Target {
        configuration: settings::configuration(&inline, cluster, &spec.version, &version, has_ca_bundle)?,
        has_ca_bundle,
        is_version_only: observed.face.is_upstreams() && inline.cluster_configuration == Default::default(),
        add_ons: add_ons::Images::of(&inline.cluster_configuration, &spec.version, metadata),
        version,
    }))
}

fn wanted_version(observed: &Observed) -> Result<Version, Wait> {
    version::parse(&observed.control_plane.spec.version)
        .ok_or_else(|| Wait::new(WaitingFor::ValidSpec, "spec.version is not a version"))
}

pub(crate) fn wanted_reads(observed: &Observed) -> Vec<(Kind, Key)> {
    let is_due = |task: Task| {
        observed.control_plane.metadata.annotation(task.annotation()).is_none_or(str::is_empty)
            && task.is_timely(observed)
            && observed.is_initialized()
            && !observed.control_plane.metadata.is_deleting()
    };
    let mut reads = Vec::new();
    if let Some(version) = wanted_version(observed).ok().filter(|_| is_due(Task::Preparation)) {
        reads.extend(settings::reads(&version).into_iter().chain(access::reads(&version)));
    }
    if is_due(Task::AddOns) {
        reads.extend(add_ons::reads());
    }
    reads
}

/// `kubeadm init` does both tasks.
pub(crate) fn record_founding(observed: &Observed, plan: &mut Plan<ControlPlane>) {
    record(observed, &[Task::Preparation, Task::AddOns], plan);
}

fn record(observed: &Observed, tasks: &[Task], plan: &mut Plan<ControlPlane>) {
    if let Ok(Some(target)) = target(observed) {
        for task in tasks {
            plan.object.metadata.set_annotation(task.annotation(), &task.digest(&target));
        }
    }
}

/// Succeeds once a Machine of the present spec could join.
pub(crate) fn prepare(
    observed: &Observed,
    is_rolling: bool,
    plan: &mut Plan<ControlPlane>,
) -> Result<(), Wait> {
    check_skew(observed)
        .map_err(|problem| Wait::new(WaitingFor::ValidSpec, format!("spec.version: {problem}")))?;
    // Cluster API has prepared it for the Machines that there are, and its users may have edited it since.
    let is_inherited = observed.face.is_upstreams()
        && observed.control_plane.metadata.annotation(annotation::PREPARED_FOR).is_none();
    if is_inherited && !is_rolling {
        record(observed, &[Task::Preparation], plan);
        return Ok(());
    }
    Task::Preparation.run(observed, plan)
}

/// Succeeds once the add-ons are as the spec says.
pub(crate) fn finish(observed: &Observed, plan: &mut Plan<ControlPlane>) -> Result<(), Wait> {
    if observed.is_initialized() { Task::AddOns.run(observed, plan) } else { Ok(()) }
}

/// The webhook makes the same test, but may be off, and does not see the workers.
fn check_skew(observed: &Observed) -> Result<(), String> {
    let Ok(wanted) = wanted_version(observed) else { return Ok(()) };
    let joined = observed.machines().filter(|machine| machines::has_run(observed, machine));
    let running: Vec<Version> = joined.filter_map(machines::version).collect();
    version::check_step(&running, &wanted)?;
    if running.iter().any(|version| version.minor == wanted.minor) {
        return Ok(());
    }
    let machines =
        observed.other_machines.iter().filter_map(|machine| machine_summary::running_version(machine));
    let workers = machines.chain(observed.pools.iter().flat_map(|pool| pool.status.versions.clone()));
    match workers.filter_map(|count| version::parse(&count.version)).min() {
        Some(oldest) if wanted.minor.saturating_sub(oldest.minor) > version::MAX_KUBELET_LAG => Err(format!(
            "workers at v{oldest} would be more than {} minor versions behind: upgrade them first",
            version::MAX_KUBELET_LAG
        )),
        _ => Ok(()),
    }
}
