//! Makes the changes inside the workload cluster that `kubeadm upgrade` would make: some before a new Machine joins,
//! and some after the last has joined.
//!
//! A routine reconcile reads none of these objects. Each task has an annotation on the control plane, with a digest of
//! the settings for which it was last completed. The annotation is emptied before the task starts again, so that an
//! interrupted task is redone even if the spec is changed back.

mod add_ons;
mod rbac;
mod settings;

use capstan_api::names::annotation;
use capstan_api::pki::SecretPurpose;
use capstan_api::version::{self, Version};
use capstan_api::{ControlPlane, Key, Kind, MetaExt, SignedDuration};
use capstan_runtime::{Plan, Wait, WaitingFor, Write};
use serde_json::{Value, json};

use super::waiting;
use crate::control_plane::bootstrap;
use crate::control_plane::observed::{FetchedObjects, Observed, machines};
use crate::shared::digest::digest_of;
use crate::shared::machine_summary;

pub(crate) const KUBEADM_CONFIG: &str = "kubeadm-config";
/// The objects in the workload cluster are not watched, so a task that is blocked is retried on a timer.
const RECHECK: SignedDuration = SignedDuration::from_secs(30);

fn find<'a>(fetched: &'a FetchedObjects, kind: &Kind, name: &str) -> Option<&'a Value> {
    fetched.get(&(kind.name.clone(), name.to_owned()))
}

fn edit(kind: &Kind, live: &Value, desired: &Value) -> Option<Write> {
    let metadata = serde_json::from_value(live["metadata"].clone()).ok()?;
    Write::edit_fields(kind, &metadata, live, desired)
}

/// What the spec requires of the workload cluster.
struct UpgradeTarget {
    version: Version,
    /// kubeadm's ClusterConfiguration.
    configuration: Value,
    /// True of a KubeadmControlPlane that has no `clusterConfiguration`. The settings in the cluster are then kept as
    /// its builder left them, apart from what the version and the CA require.
    is_version_only: bool,
    /// Whether the Secret of the cluster's CA has further certificates after the CA's own.
    has_ca_bundle: bool,
    add_ons: add_ons::Images,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Task {
    /// Updates the ConfigMaps and RBAC that `kubeadm join` needs.
    Preparation,
    /// Updates the images of kube-proxy and CoreDNS.
    AddOns,
}

impl Task {
    fn annotation(self) -> &'static str {
        match self {
            Self::Preparation => annotation::PREPARED_FOR,
            Self::AddOns => annotation::ADD_ONS_FOR,
        }
    }

    fn digest(self, target: &UpgradeTarget) -> String {
        digest_of(match self {
            Self::Preparation => target.configuration.clone(),
            Self::AddOns => json!(target.add_ons),
        })
    }

    /// The add-ons wait until every Machine has the new version and a Node, because kube-proxy must not be newer than
    /// any API server.
    fn may_run(self, observed: &Observed) -> bool {
        let version = Some(&observed.control_plane.spec.version);
        self == Self::Preparation
            || observed
                .machines()
                .all(|it| it.spec.version.as_ref() == version && it.status.node_ref.is_some())
    }

    /// `writes` are to be sent even if this returns an error.
    fn add_writes(
        self,
        target: &UpgradeTarget,
        fetched: &FetchedObjects,
        writes: &mut Vec<Write>,
    ) -> Result<(), Wait> {
        match self {
            Self::Preparation => {
                writes.extend(settings::writes(target, fetched)?);
                writes.extend(rbac::writes(&target.version, fetched));
                Ok(())
            }
            Self::AddOns => target.add_ons.update(fetched, writes),
        }
    }

    /// Succeeds if the task is already complete for the current spec. Otherwise it plans the next step, and returns a
    /// wait.
    fn run(self, observed: &Observed, plan: &mut Plan<ControlPlane>) -> Result<(), Wait> {
        let Some(target) = target(observed)? else { return Ok(()) };
        let (own, key, digest) = (&observed.control_plane.metadata, self.annotation(), self.digest(&target));
        let what =
            if self == Self::AddOns { "kube-proxy and CoreDNS" } else { "kubeadm's settings in the cluster" };
        let updating = Wait::new(WaitingFor::WorkloadCluster, format!("Updating {what}"));
        match own.annotation(key) {
            Some(done) if done == digest => return Ok(()),
            Some(done) if !done.is_empty() => plan.object.metadata.set_annotation(key, ""),
            // A new finalizer is written before all other writes, and the annotations are written with it. The task
            // would then be recorded before it was done.
            _ if !own.has_finalizer(observed.kind.finalizer) || !self.may_run(observed) => {}
            _ => {
                let workload = observed.workload.as_ref().map_err(|outage| Wait::from(outage.clone()))?;
                let Some(fetched) = &workload.fetched else { return Err(updating) };
                let mut writes = Vec::new();
                let outcome = match fetched {
                    Ok(fetched) => self.add_writes(&target, fetched, &mut writes),
                    Err(wait) => Err(wait.clone()),
                };
                if !writes.is_empty() {
                    plan.normal_event("ClusterUpdated", format!("Updated {what}"));
                }
                plan.write_all(writes.into_iter().map(Write::in_workload));
                if let Err(wait) = outcome {
                    plan.requeue_at(observed.now + RECHECK);
                    return Err(wait);
                }
                plan.object.metadata.set_annotation(key, &digest);
            }
        }
        Err(updating)
    }
}

/// `None` unless kubeadm builds the cluster.
fn target(observed: &Observed) -> Result<Option<UpgradeTarget>, Wait> {
    let (ControlPlane { metadata, spec, .. }, cluster) = (&*observed.control_plane, &observed.cluster);
    let (Some(cluster), Some(inline)) = (cluster, bootstrap::kubeadm_spec(&spec.bootstrap)?) else {
        return Ok(None);
    };
    let version = desired_version(observed)?;
    let authority = observed.key_pair(SecretPurpose::ClusterCa);
    let authority = authority.map_err(|error| Wait::new(WaitingFor::Secret, error.to_string()))?;
    let has_ca_bundle = authority.first_of_bundle().is_some();
    Ok(Some(UpgradeTarget {
        configuration: settings::configuration(
            &inline,
            cluster,
            waiting::next_version(observed),
            &version,
            has_ca_bundle,
        )?,
        has_ca_bundle,
        is_version_only: observed.kind.is_kubeadm_control_plane()
            && inline.cluster_configuration == Default::default(),
        add_ons: add_ons::Images::of(&inline.cluster_configuration, &spec.version, metadata),
        version,
    }))
}

fn desired_version(observed: &Observed) -> Result<Version, Wait> {
    version::parse(waiting::next_version(observed))
        .ok_or_else(|| Wait::new(WaitingFor::ValidSpec, "spec.version is not a version"))
}

/// The objects of the workload cluster that the tasks which are due need to read.
pub(crate) fn objects_to_fetch(observed: &Observed) -> Vec<(Kind, Key)> {
    let is_due = |task: Task| {
        observed.control_plane.metadata.annotation(task.annotation()).is_none_or(str::is_empty)
            && task.may_run(observed)
            && observed.is_initialized()
            && !observed.control_plane.metadata.is_deleting()
    };
    let mut reads = Vec::new();
    if let Some(version) = desired_version(observed).ok().filter(|_| is_due(Task::Preparation)) {
        reads.extend(settings::reads(&version).into_iter().chain(rbac::reads(&version)));
    }
    if is_due(Task::AddOns) {
        reads.extend(add_ons::reads());
    }
    reads
}

/// Records both tasks as complete, because `kubeadm init` on the first Machine does them.
pub(crate) fn record_done_by_init(observed: &Observed, plan: &mut Plan<ControlPlane>) {
    record(observed, &[Task::Preparation, Task::AddOns], plan);
}

fn record(observed: &Observed, tasks: &[Task], plan: &mut Plan<ControlPlane>) {
    if let Ok(Some(target)) = target(observed) {
        for task in tasks {
            plan.object.metadata.set_annotation(task.annotation(), &task.digest(&target));
        }
    }
}

/// Succeeds once the cluster is prepared for a Machine of the current spec to join.
pub(crate) fn prepare(
    observed: &Observed,
    is_rolling: bool,
    plan: &mut Plan<ControlPlane>,
) -> Result<(), Wait> {
    check_skew(observed)
        .map_err(|problem| Wait::new(WaitingFor::ValidSpec, format!("spec.version: {problem}")))?;
    // Cluster API has prepared the cluster for the existing Machines, and users may have edited the settings since. So
    // they are left alone until a rollout.
    let is_inherited = observed.kind.is_kubeadm_control_plane()
        && observed.control_plane.metadata.annotation(annotation::PREPARED_FOR).is_none();
    if is_inherited && !is_rolling {
        record(observed, &[Task::Preparation], plan);
        return Ok(());
    }
    Task::Preparation.run(observed, plan)
}

/// Succeeds once the add-ons are as the spec says.
pub(crate) fn update_add_ons(observed: &Observed, plan: &mut Plan<ControlPlane>) -> Result<(), Wait> {
    if observed.is_initialized() { Task::AddOns.run(observed, plan) } else { Ok(()) }
}

/// Checks the version skew policy. The webhook makes the same check, but it may be turned off, and does not see the
/// workers.
fn check_skew(observed: &Observed) -> Result<(), String> {
    let Ok(desired) = desired_version(observed) else { return Ok(()) };
    let joined = observed.machines().filter(|machine| machines::has_joined(observed, machine));
    let running: Vec<Version> = joined.filter_map(machines::version).collect();
    version::check_upgrade(&running, &desired)?;
    if running.iter().any(|version| version.minor == desired.minor) {
        return Ok(());
    }
    let machines =
        observed.other_machines.iter().filter_map(|machine| machine_summary::running_version(machine));
    let workers = machines.chain(observed.pools.iter().flat_map(|pool| pool.status.versions.clone()));
    match workers.filter_map(|count| version::parse(&count.version)).min() {
        Some(oldest) if desired.minor.saturating_sub(oldest.minor) > version::MAX_KUBELET_LAG => {
            Err(format!(
                "workers at v{oldest} would be more than {} minor versions behind: upgrade them first",
                version::MAX_KUBELET_LAG
            ))
        }
        _ => Ok(()),
    }
}
