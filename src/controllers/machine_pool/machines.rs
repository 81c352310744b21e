//! Keeps a Machine for each host that the provider has an infrastructure machine for, and deletes the Machines whose
//! hosts are gone.

use std::collections::{BTreeMap, BTreeSet};

use capstan_api::contract::{ExternalLookup, ExternalObject, InfraMachine};
use capstan_api::names::{finalizer, label};
use capstan_api::version::normalized;
use capstan_api::{
    Bootstrap, Machine, MachinePool, MachineSpec, MetaExt, ObjectMeta, ObjectRef, Owner, Resource,
};
use capstan_runtime::{Plan, Wait, WaitingFor, Write, intent};

use super::Observed;
use super::membership::Membership;
use crate::shared::disruption::{self, Cause};
use crate::shared::{external, restore};

const FIELD_MANAGER: &str = "machinepool-controller";

/// The pool's Machines: those that it controls, and those that have its label and no controller, as after a restore.
pub(super) fn of_pool(observed: &Observed) -> Vec<&Machine> {
    let (owner, name) = (Owner::of(&*observed.pool), label::value_for(observed.pool.metadata.name()));
    let machines = observed.cluster_machines.iter().map(AsRef::as_ref);
    machines
        .filter(|machine: &&Machine| match machine.metadata.controller() {
            Some(controller) => owner.is_named_by(controller),
            None => machine.metadata.label(label::POOL_NAME) == Some(&name),
        })
        .collect()
}

/// The infrastructure machines that have this pool's label.
fn host_objects(observed: &Observed) -> impl Iterator<Item = &ExternalObject<InfraMachine>> {
    let pool_name = label::value_for(observed.pool.metadata.name());
    let hosts = observed.infra_machines.iter().filter_map(ExternalLookup::found);
    hosts.filter(move |host| host.metadata.label(label::POOL_NAME) == Some(&pool_name))
}

/// Considers the hosts that have a Machine or are about to get one. Returns their provider IDs, and the number of them
/// whose ID is not known yet.
pub(super) fn provider_ids(observed: &Observed) -> (BTreeSet<&str>, usize) {
    let mut ids: BTreeMap<&str, Option<&str>> = host_objects(observed)
        .map(|host| (host.metadata.name(), host.fields.provider_id.as_deref()))
        .collect();
    for Machine { spec, .. } in of_pool(observed) {
        let id = ids.entry(&spec.infrastructure_ref.name).or_default();
        *id = spec.provider_id.as_deref().or(*id);
    }
    (ids.values().flatten().copied().collect(), ids.values().filter(|id| id.is_none()).count())
}

/// After a restore, returns a wait until the pool's Machines are back. If the provider supports Machines, one is
/// expected for each provider ID that was in the pool's spec and that the provider still lists. Otherwise the pool only
/// waits for the provider to be ready, because until then its support for Machines is unknown.
pub(super) fn restore_wait(observed: &Observed) -> Option<Wait> {
    let previous_ids = &observed.pool.spec.provider_id_list;
    if previous_ids.is_empty() || !restore::is_restored(&*observed.pool) {
        return None;
    }
    if observed.machine_kind().is_none() {
        let has_reported = observed.infra_pool().is_some_and(|provider| provider.fields.is_ready);
        return (!has_reported).then(|| restore::wait_for("its provider to report"));
    }
    let listed: BTreeSet<&str> = observed.reported_ids().collect();
    let known: BTreeSet<&str> =
        of_pool(observed).iter().filter_map(|machine| machine.spec.provider_id.as_deref()).collect();
    let is_missing =
        |id: &&String| !known.contains(id.as_str()) && (listed.is_empty() || listed.contains(id.as_str()));
    let count = previous_ids.iter().filter(is_missing).count();
    (count > 0).then(|| restore::wait_for(&format!("{count} of its {} Machines", previous_ids.len())))
}

pub(super) fn plan(observed: &Observed, membership: &Membership<'_>, plan: &mut Plan<MachinePool>) {
    let Some(kind) = observed.machine_kind().filter(|_| observed.is_cluster_active()) else { return };
    let pool = &*observed.pool;
    let is_restoring = restore_wait(observed).is_some();
    // A Machine that this plan already deletes for remediation must not be updated too.
    let deletions = plan.writes().filter(|write| write.reason.is_some());
    let remediated: BTreeSet<String> = deletions.map(|write| write.key.name.clone()).collect();
    let own = by_infrastructure_name(of_pool(observed), kind);
    let all = by_infrastructure_name(observed.cluster_machines.iter().map(AsRef::as_ref), kind);
    let names: BTreeSet<&str> =
        observed.cluster_machines.iter().map(|machine| machine.metadata.name()).collect();
    let versions: BTreeMap<&str, &str> = (membership.nodes.iter())
        .filter_map(|node| Some((node.spec.provider_id.as_str(), node.kubelet_version()?)))
        .collect();

    for host in host_objects(observed) {
        let name = host.metadata.name();
        let version = host.fields.provider_id.as_deref().and_then(|id| versions.get(id).copied());
        match own.get(name) {
            Some(live) if live.metadata.is_deleting() || remediated.contains(live.metadata.name()) => {}
            Some(live) => {
                let machine = desired_machine(
                    pool,
                    host,
                    live.metadata.name(),
                    version.or(live.spec.version.as_deref()),
                );
                plan.add_write_chain([Write::apply_to(
                    FIELD_MANAGER,
                    &Machine::KIND,
                    &live.metadata,
                    intent(&machine),
                )]);
            }
            None if host.metadata.is_deleting() || is_restoring => {}
            None if all.contains_key(name) || names.contains(name) => plan.wait(
                WaitingFor::ValidSpec,
                format!(
                    "A Machine outside this pool already refers to {}, or has the same name",
                    host.title()
                ),
            ),
            None => {
                let machine = desired_machine(pool, host, name, version);
                plan.add_write_chain([Write::apply_new(FIELD_MANAGER, &Machine::KIND, intent(&machine))]);
            }
        }
    }

    for host in &observed.infra_machines {
        if let ExternalLookup::Unusable(unusable) = host {
            plan.wait(WaitingFor::ReadableObject, &unusable.message);
        }
    }
    if membership.is_complete && may_delete(observed) {
        delete_machines_without_hosts(observed, plan);
    }
}

pub(super) fn may_delete(observed: &Observed) -> bool {
    observed.machine_kind().is_some() && observed.is_cluster_active() && restore_wait(observed).is_none()
}

/// Copies the drain and volume timeouts to Machines that are being deleted, because setting a timeout is how a user
/// ends a drain that is stuck. No other change to the template reaches such a Machine.
pub(super) fn propagate_timeouts(observed: &Observed, plan: &mut Plan<MachinePool>) {
    let timeouts = &observed.pool.spec.template.spec.deletion;
    for live in of_pool(observed).into_iter().filter(|machine| machine.metadata.is_deleting()) {
        let mut desired = live.clone();
        let limits = &mut desired.spec.deletion;
        limits.node_drain_timeout_seconds =
            timeouts.node_drain_timeout_seconds.or(limits.node_drain_timeout_seconds);
        limits.node_volume_detach_timeout_seconds =
            timeouts.node_volume_detach_timeout_seconds.or(limits.node_volume_detach_timeout_seconds);
        plan.add_write_chain(Write::edit(live, &desired));
    }
}

/// Indexes Machines by the name of their infrastructure object. Older releases of upstream gave the Machine a different
/// name.
fn by_infrastructure_name<'a>(
    machines: impl IntoIterator<Item = &'a Machine>,
    kind: &str,
) -> BTreeMap<&'a str, &'a Machine> {
    let machines = machines.into_iter().filter(|machine| machine.spec.infrastructure_ref.kind == kind);
    machines.map(|machine| (machine.spec.infrastructure_ref.name.as_str(), machine)).collect()
}

fn desired_machine(
    pool: &MachinePool,
    host: &ExternalObject<InfraMachine>,
    name: &str,
    version: Option<&str>,
) -> Machine {
    let template = &pool.spec.template;
    let mut metadata = ObjectMeta {
        name: Some(name.to_owned()),
        namespace: pool.metadata.namespace.clone(),
        labels: Some(template.metadata.labels.clone()),
        annotations: Some(template.metadata.annotations.clone())
            .filter(|annotations| !annotations.is_empty()),
        ..ObjectMeta::default()
    };
    metadata.set_label(label::CLUSTER_NAME, &pool.spec.cluster_name);
    metadata.set_label(label::POOL_NAME, &label::value_for(pool.metadata.name()));
    metadata.add_finalizer(finalizer::MACHINE);
    Owner::of(pool).controlling().add_to(&mut metadata);
    let spec = MachineSpec {
        cluster_name: pool.spec.cluster_name.clone(),
        // The host got its bootstrap data through the pool. An empty name tells the Machine controller not to wait for
        // any.
        bootstrap: Bootstrap { config_ref: None, data_secret_name: Some(String::new()) },
        infrastructure_ref: ObjectRef {
            api_group: host.kind.group.to_string(),
            kind: host.kind.name.to_string(),
            name: host.metadata.name().to_owned(),
        },
        // The webhooks would refuse a version in any other form, or would rewrite it, and then this apply would never
        // become a no-op.
        version: version.and_then(normalized),
        provider_id: None,
        failure_domain: None,
        ..template.spec.clone()
    };
    Machine { metadata, spec, ..Machine::default() }
}

/// Whether the provider has removed the Machine's host. Being unlisted is not enough, because a new host's object can
/// appear before its ID is listed, and deleting the Machine would destroy that host. So the host's infrastructure
/// object must be deleted too.
pub(super) fn has_lost_its_host(observed: &Observed, machine: &Machine) -> bool {
    match observed.unlisted_hosts.get(machine.metadata.name()) {
        Some(ExternalLookup::Found(host)) => host.metadata.is_deleting(),
        Some(ExternalLookup::Absent(..)) => true,
        Some(ExternalLookup::Unusable(_)) | None => false,
    }
}

fn delete_machines_without_hosts(observed: &Observed, plan: &mut Plan<MachinePool>) {
    let Ok(permit) = disruption::request(observed.cluster.as_deref(), Cause::HostGone) else { return };
    for machine in of_pool(observed) {
        if has_lost_its_host(observed, machine) && !machine.metadata.is_deleting() {
            let host_is_gone = external::confirm_gone(observed.unlisted_hosts.get(machine.metadata.name()));
            plan.add_write_chain(Write::all_requiring(
                host_is_gone,
                permit.delete_machine(&machine.metadata),
            ));
        }
    }
}
