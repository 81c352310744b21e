//! A Machine for each host that the provider has an object for.

use std::collections::{BTreeMap, BTreeSet};

use capstan_api::contract::{ExternalLookup, ExternalObject, InfraMachine};
use capstan_api::names::{finalizer, label};
use capstan_api::version::normalized;
use capstan_api::{
    Bootstrap, Machine, MachinePool, MachineSpec, MetaExt, ObjectMeta, ObjectRef, Owner, Resource,
};
use capstan_runtime::{Plan, Wait, WaitingFor, Write, intent};

use super::Observed;
use super::nodes::Membership;
use crate::shared::disruption::{self, Cause};
use crate::shared::{external, restore};

const FIELD_MANAGER: &str = "machinepool-controller";

/// Those that the pool controls, and those with its label that nothing controls, as after a restore.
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

/// The provider's objects for the pool's hosts.
fn host_objects(observed: &Observed) -> impl Iterator<Item = &ExternalObject<InfraMachine>> {
    let pool_name = label::value_for(observed.pool.metadata.name());
    let hosts = observed.infra_machines.iter().filter_map(ExternalLookup::found);
    hosts.filter(move |host| host.metadata.label(label::POOL_NAME) == Some(&pool_name))
}

/// The IDs of the hosts that have a Machine or are about to, and how many more of those have no known ID.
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

/// Each host that a restored pool had, and that its provider still lists, had a Machine if the provider offers any.
pub(super) fn awaited(observed: &Observed) -> Option<Wait> {
    let earlier = &observed.pool.spec.provider_id_list;
    if earlier.is_empty() || !restore::is_restored(&*observed.pool) {
        return None;
    }
    if observed.machine_kind().is_none() {
        let has_spoken = observed.provider().is_some_and(|provider| provider.fields.is_ready);
        return (!has_spoken).then(|| restore::wait_for("its provider to report"));
    }
    let listed: BTreeSet<&str> = observed.reported_ids().collect();
    let known: BTreeSet<&str> =
        of_pool(observed).iter().filter_map(|it| it.spec.provider_id.as_deref()).collect();
    let is_missing =
        |id: &&String| !known.contains(id.as_str()) && (listed.is_empty() || listed.contains(id.as_str()));
    let count = earlier.iter().filter(is_missing).count();
    (count > 0).then(|| restore::wait_for(&format!("{count} of its {} Machines", earlier.len())))
}

pub(super) fn plan(observed: &Observed, membership: &Membership<'_>, plan: &mut Plan<MachinePool>) {
    let Some(kind) = observed.machine_kind().filter(|_| observed.is_cluster_staying()) else { return };
    let pool = &*observed.pool;
    let is_restoring = awaited(observed).is_some();
    let deletions = plan.writes().filter(|write| write.reason.is_some());
    let remediated: BTreeSet<String> = deletions.map(|write| write.key.name.clone()).collect();
    let own = by_host(of_pool(observed), kind);
    let all = by_host(observed.cluster_machines.iter().map(AsRef::as_ref), kind);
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
                let machine =
                    wanted(pool, host, live.metadata.name(), version.or(live.spec.version.as_deref()));
                plan.write_independently([Write::apply_to(
                    FIELD_MANAGER,
                    &Machine::KIND,
                    &live.metadata,
                    intent(&machine),
                )]);
            }
            None if host.metadata.is_deleting() || is_restoring => {}
            None if all.contains_key(name) || names.contains(name) => plan.wait(
                WaitingFor::ValidSpec,
                format!("A Machine that is not this pool's has {} or its name", host.title()),
            ),
            None => {
                let machine = wanted(pool, host, name, version);
                plan.write_independently([Write::apply_new(FIELD_MANAGER, &Machine::KIND, intent(&machine))]);
            }
        }
    }

    for host in &observed.infra_machines {
        if let ExternalLookup::Unusable(unusable) = host {
            plan.wait(WaitingFor::ReadableObject, &unusable.message);
        }
    }
    if membership.is_complete && may_delete(observed) {
        retire(observed, plan);
    }
}

pub(super) fn may_delete(observed: &Observed) -> bool {
    observed.machine_kind().is_some() && observed.is_cluster_staying() && awaited(observed).is_none()
}

/// A time limit is how a user ends a drain that holds a deletion up. Nothing else reaches a Machine on its way out.
pub(super) fn pass_on_time_limits(observed: &Observed, plan: &mut Plan<MachinePool>) {
    let given = &observed.pool.spec.template.spec.deletion;
    for live in of_pool(observed).into_iter().filter(|machine| machine.metadata.is_deleting()) {
        let mut wanted = live.clone();
        let limits = &mut wanted.spec.deletion;
        limits.node_drain_timeout_seconds =
            given.node_drain_timeout_seconds.or(limits.node_drain_timeout_seconds);
        limits.node_volume_detach_timeout_seconds =
            given.node_volume_detach_timeout_seconds.or(limits.node_volume_detach_timeout_seconds);
        plan.write_independently(Write::edit(live, &wanted));
    }
}

/// By the name of their infrastructure object, which older releases of upstream did not give to the Machine.
fn by_host<'a>(
    machines: impl IntoIterator<Item = &'a Machine>,
    kind: &str,
) -> BTreeMap<&'a str, &'a Machine> {
    let machines = machines.into_iter().filter(|machine| machine.spec.infrastructure_ref.kind == kind);
    machines.map(|machine| (machine.spec.infrastructure_ref.name.as_str(), machine)).collect()
}

fn wanted(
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
        // The host got its data through the pool. An empty name tells the Machine not to wait for any.
        bootstrap: Bootstrap { config_ref: None, data_secret_name: Some(String::new()) },
        infrastructure_ref: ObjectRef {
            api_group: host.kind.group.to_string(),
            kind: host.kind.name.to_string(),
            name: host.metadata.name().to_owned(),
        },
        // The webhooks would refuse any other form, or change it so that this apply never became a no-op.
        version: version.and_then(normalized),
        provider_id: None,
        failure_domain: None,
        ..template.spec.clone()
    };
    Machine { metadata, spec, ..Machine::default() }
}

/// Deleting a Machine destroys its host, and a new host's object can be seen before its ID is listed. So being
/// unlisted is not enough: the provider must have deleted the host's object too.
pub(super) fn has_lost_its_host(observed: &Observed, machine: &Machine) -> bool {
    match observed.unlisted_hosts.get(machine.metadata.name()) {
        Some(ExternalLookup::Found(host)) => host.metadata.is_deleting(),
        Some(ExternalLookup::Absent(..)) => true,
        Some(ExternalLookup::Unusable(_)) | None => false,
    }
}

fn retire(observed: &Observed, plan: &mut Plan<MachinePool>) {
    let Ok(permit) = disruption::request(observed.cluster.as_deref(), Cause::HostGone) else { return };
    for machine in of_pool(observed) {
        if has_lost_its_host(observed, machine) && !machine.metadata.is_deleting() {
            let proof = external::confirm_gone(observed.unlisted_hosts.get(machine.metadata.name()));
            plan.write_independently(Write::all_requiring(proof, permit.delete_machine(&machine.metadata)));
        }
    }
}
