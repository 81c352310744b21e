//! Keeps a Cluster's ClusterRecord: its policies, its protected objects, its grants, and the success of its admission. The
//! RolloutPlan controller and the topology controller write the rest of the admission, and the snapshot controller its own field.

use capstan_api::conditions::ObservedAt;
use capstan_api::contract::ExternalLookup;
use capstan_api::fleet::{ClusterRecord, ClusterRecordSpec};
use capstan_api::names::{annotation, condition, label};
use capstan_api::{Cluster, Key, MetaExt, Owner, Resource, SignedDuration, Timestamp, pki};
use capstan_runtime::telemetry::Scrape;
use capstan_runtime::{Cache, Plan, Write};

use super::observed::Observed;
use super::{converged, grants};
use crate::control_plane;
use crate::shared::class_revision;

/// How long after a Cluster the rest of a move or a restore may arrive.
const RESTORE_TIME: SignedDuration = SignedDuration::from_mins(30);

/// The plan must have the new status already.
pub(super) fn plan(observed: &Observed, plan: &mut Plan<Cluster>) {
    let (cluster, restrictions) = (&*observed.cluster, &observed.restrictions);
    if let Some(leftover) = &restrictions.leftover_record {
        return plan.add_write_chain(Write::delete(&ClusterRecord::KIND, leftover));
    }
    if restrictions.unreadable.is_some() || (restrictions.record.is_none() && !restrictions.apply()) {
        return;
    }
    let mut record = restrictions.record.as_deref().cloned().unwrap_or_else(|| new_record(cluster));
    update(observed, &mut record.spec, plan);
    Owner::of(cluster).add_to(&mut record.metadata);
    if record.spec.protected_objects.is_empty() {
        record.metadata.labels.iter_mut().for_each(|labels| _ = labels.remove(label::DELETION_PROTECTED));
    } else {
        record.metadata.set_label(label::DELETION_PROTECTED, "");
    }
    let is_empty = record.spec == ClusterRecordSpec::default();
    let restored_by = awaits_restored_record(cluster, observed.now);
    if let Some(time) = restored_by {
        plan.requeue_at(time);
    }
    plan.add_write_chain(match &restrictions.record {
        // Nothing here may keep the Cluster's finalizer from being removed.
        Some(live) if cluster.metadata.is_deleting() => Write::edit(&**live, &record).map(Write::best_effort),
        Some(live) if is_empty => Write::delete_unchanged(&ClusterRecord::KIND, &live.metadata),
        Some(live) => Write::edit(&**live, &record),
        None if is_empty || cluster.metadata.is_deleting() || restored_by.is_some() => None,
        None => Some(Write::create(&record)),
    });
}

/// Until when no record may be created, because a restored Cluster's own may be on its way and must find its name free.
pub(crate) fn awaits_restored_record(cluster: &Cluster, now: Timestamp) -> Option<Timestamp> {
    let until = cluster.metadata.creation_timestamp.as_ref()?.0.checked_add(RESTORE_TIME).ok()?;
    (cluster.is_take_over_held() && until > now).then_some(until)
}

pub(crate) fn new_record(cluster: &Cluster) -> ClusterRecord {
    let mut record = ClusterRecord::default();
    record.metadata.name.clone_from(&cluster.metadata.name);
    record.metadata.namespace.clone_from(&cluster.metadata.namespace);
    Owner::of(cluster).add_to(&mut record.metadata);
    record
}

fn update(observed: &Observed, record: &mut ClusterRecordSpec, plan: &mut Plan<Cluster>) {
    let (cluster, restrictions) = (&*observed.cluster, &observed.restrictions);
    let is_confirmed =
        cluster.metadata.annotation(annotation::CONFIRM_DELETION) == Some(cluster.metadata.uid());
    // A policy that cannot be read, or has yet to be restored, may be the one that protects the Cluster or limits its rollouts.
    let is_policy_known = restrictions.policy.unreadable.is_none()
        && !(cluster.is_take_over_held() && restrictions.lost_policies().next().is_some());
    let is_protected = restrictions.policy.is_deletion_protected
        || (!is_policy_known && !record.protected_objects.is_empty());
    record.protected_objects = if is_protected && !is_confirmed && !cluster.metadata.is_deleting() {
        protected_objects(cluster)
    } else {
        Vec::new()
    };
    if cluster.metadata.is_deleting() {
        return;
    }
    if is_policy_known {
        record.policies.clone_from(&restrictions.policy.names);
        let next_expiry = grants::update(&grant_inputs(observed), record);
        for time in next_expiry.into_iter().chain(restrictions.changes_at) {
            plan.requeue_at(time);
        }
    }
    if restrictions.admission(cluster).is_none() {
        record.admission = None;
    }
    if let Some(admission) = record.admission.as_mut().filter(|it| it.succeeded_at.is_none()) {
        let reconciled = cluster.status.conditions.state(condition::TOPOLOGY_RECONCILED);
        let built_from = class_revision::built_from(&admission.revision, &admission.topology.version);
        if reconciled.message.lines().any(|line| line == built_from)
            && converged::has_finished_admission(observed, &plan.object)
        {
            admission.succeeded_at = Some(ObservedAt::new(&cluster.metadata, observed.now).time());
        }
    }
}

/// The admission policy in the chart's `files/protection.yaml` compares each deletion with these.
fn protected_objects(cluster: &Cluster) -> Vec<String> {
    let name = cluster.metadata.name();
    let own = format!("{}/{}/{name}", Cluster::KIND.group, Cluster::KIND.name);
    let references =
        [&cluster.spec.control_plane_ref, &cluster.spec.infrastructure_ref].into_iter().flatten();
    let parts = references.map(|it| format!("{}/{}/{}", it.api_group, it.kind, it.name));
    let keys = pki::key_secrets(name).map(|secret| format!("/Secret/{secret}"));
    [own].into_iter().chain(parts).chain(keys).collect()
}

fn grant_inputs(observed: &Observed) -> grants::Inputs<'_> {
    let cluster = &*observed.cluster;
    let is_own_kind = cluster.spec.control_plane_ref.as_ref().is_some_and(control_plane::is_built_in_kind);
    let count = i32::try_from(observed.control_plane_machines().len()).ok();
    let control_plane = observed.control_plane.as_ref().and_then(ExternalLookup::found);
    let control_plane = control_plane.filter(|it| is_own_kind && it.fields.desired_replicas == count);
    grants::Inputs {
        cluster,
        restrictions: &observed.restrictions,
        deployments: &observed.deployments,
        sets: &observed.sets,
        pools: &observed.pools,
        machines: &observed.machines,
        own_control_plane: control_plane.map(|found| &found.metadata),
        node_creations: observed.node_creations.as_ref(),
        is_reachable: observed.outage.is_none(),
        now: observed.now,
    }
}

pub(super) fn measure(cache: &Cache, cluster: &Cluster, scrape: &mut Scrape) {
    let key = cluster.metadata.key();
    let Some(record) = cache.cached::<ClusterRecord>(&key) else { return };
    let Key { namespace, name } = key;
    let labels = [("cluster_namespace", &*namespace), ("cluster_name", &*name)];
    let help = "Machines that are past the maximum age of a FleetPolicy";
    scrape.gauge("capstan_cluster_expired_machines", help).add_count(&labels, record.spec.expired_machines);
    let help = "1 while a FleetPolicy protects the Cluster from deletion";
    scrape
        .gauge("capstan_cluster_deletion_protected", help)
        .add(&labels, !record.spec.protected_objects.is_empty());
}
