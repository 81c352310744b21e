//! Brings a Machine up.

use capstan_api::contract::ExternalLookup;
use capstan_api::names::{annotation, condition, finalizer, group, label};
use capstan_api::{
    Machine, MachineSet, MetaExt, NodeRef, ObjectMeta, Owner, OwnerReference, Resource, Time, Timestamp,
};
use capstan_runtime::{Plan, WaitingFor};

use super::{Observed, deletion, node_sync, status};
use crate::shared::{external, foreground};

/// The labels by which a parent finds its Machines again after a restore.
const PARENT_LABELS: [&str; 4] =
    [label::SET_NAME, label::DEPLOYMENT_NAME, label::CONTROL_PLANE_NAME, label::POOL_NAME];

pub(super) fn plan(observed: &Observed) -> Plan<Machine> {
    let machine = &*observed.machine;
    let mut plan = Plan::new(machine);
    follow_bootstrap(observed, &mut plan);
    follow_infrastructure(observed, &mut plan.object);
    follow_node(observed, &mut plan);
    let mut deleting = None;
    if machine.metadata.is_deleting() {
        foreground::release_from_collector(&mut plan.object.metadata);
        // A provider takes its finalizer off only an object that a Machine owns, and after a restore none does.
        adopt_parts(observed, &mut plan, |part| part.finalizers.iter().flatten().next().is_some());
        deleting = Some(deletion::plan(observed, &mut plan));
    } else {
        take_up(observed, &mut plan);
    }
    status::report(observed, deleting, &mut plan);
    wait_for_first_gap(&mut plan);
    defer_first_status(observed, &mut plan);
    plan
}

/// In its first seconds a Machine gains its parts and its bootstrap data, and each status would be outdated as it
/// was written. A set makes many Machines at once, so theirs waits a moment. Having none claims nothing.
fn defer_first_status(observed: &Observed, plan: &mut Plan<Machine>) {
    let Machine { metadata, status, .. } = &*observed.machine;
    let is_news = metadata.is_deleting() || plan.object.status.conditions.is_true(condition::READY);
    let Some(born) = metadata.creation_timestamp.as_ref().map(|time| time.0) else { return };
    let Ok(due) = born.checked_add(observed.options.machine_first_status_delay) else { return };
    if is_of_a_set(metadata)
        && status.conditions.is_empty()
        && !is_news
        && (born..due).contains(&observed.now)
    {
        plan.object.status.clone_from(status);
        plan.requeue_at(due);
    }
}

fn is_of_a_set(machine: &ObjectMeta) -> bool {
    machine.owner_of_kind(&MachineSet::KIND).is_some()
}

fn take_up(observed: &Observed, plan: &mut Plan<Machine>) {
    let machine = &*observed.machine;
    let cluster_name = &machine.spec.cluster_name;
    let metadata = &mut plan.object.metadata;
    metadata.add_finalizer(finalizer::MACHINE);
    metadata.set_label(label::CLUSTER_NAME, cluster_name);
    let Some(cluster) = &observed.cluster else {
        return plan.wait(WaitingFor::Cluster, format!("Cluster {cluster_name} does not exist"));
    };
    if metadata.controller().is_none() && PARENT_LABELS.iter().all(|key| metadata.label(key).is_none()) {
        Owner::of(&**cluster).add_to(metadata);
    }

    // Providers start work on an object once a Machine owns it, so under a Cluster on its way out they get none.
    if !cluster.metadata.is_deleting() {
        adopt_parts(observed, plan, |_| true);
    }
    plan.write(observed.node().and_then(|node| node_sync::plan(observed, node)));
}

fn adopt_parts(observed: &Observed, plan: &mut Plan<Machine>, is_due: fn(&ObjectMeta) -> bool) {
    let (machine, cluster_name) = (&*observed.machine, &observed.machine.spec.cluster_name);
    let own = |metadata: &mut ObjectMeta| take_control(machine, metadata);
    if let Some(found) =
        observed.bootstrap.as_ref().and_then(ExternalLookup::found).filter(|it| is_due(&it.metadata))
    {
        plan.write(external::adopt(found, cluster_name, own));
    }
    let infrastructure = observed.infrastructure.as_ref().and_then(ExternalLookup::found);
    if let Some(found) = infrastructure.filter(|it| is_due(&it.metadata)) {
        plan.write(external::adopt(found, cluster_name, own));
    }
}

/// A MachineSet or control plane owns a new part only until its Machine does.
fn take_control(machine: &Machine, part: &mut ObjectMeta) {
    let is_stand_in = |owner: &OwnerReference| {
        let owner_group = owner.api_version.split('/').next().unwrap_or_default();
        owner_group == group::CONTROL_PLANE || (owner_group == group::CORE && owner.kind == "MachineSet")
    };
    part.owner_references.get_or_insert_default().retain(|owner| !is_stand_in(owner));
    external::own(machine, part);
}

fn follow_bootstrap(observed: &Observed, plan: &mut Plan<Machine>) {
    let found = observed.bootstrap.as_ref().and_then(ExternalLookup::found);
    let Machine { metadata, spec, status } = &mut plan.object;
    if spec.bootstrap.data_secret_name.is_none() {
        spec.bootstrap.data_secret_name = found.and_then(|found| found.fields.data_secret_name.clone());
    }
    if spec.bootstrap.data_secret_name.is_some() {
        status.initialization.bootstrap_data_secret_created = Some(true);
    }

    let expiry = (metadata.annotation(annotation::CERTIFICATES_EXPIRY))
        .or_else(|| found?.metadata.annotation(annotation::CERTIFICATES_EXPIRY))
        .filter(|_| metadata.label(label::CONTROL_PLANE).is_some());
    match expiry.map(|text| text.parse().and_then(|time: Timestamp| Timestamp::from_second(time.as_second())))
    {
        Some(Ok(time)) => status.certificates_expiry_date = Some(Time(time)),
        Some(Err(_)) if !metadata.is_deleting() => plan.wait(
            WaitingFor::ValidSpec,
            format!("Annotation {} is not an RFC 3339 time", annotation::CERTIFICATES_EXPIRY),
        ),
        None if found.is_some() || observed.bootstrap.is_none() => status.certificates_expiry_date = None,
        _ => {}
    }
}

fn follow_infrastructure(observed: &Observed, machine: &mut Machine) {
    let Some(found) = observed.infrastructure.as_ref().and_then(ExternalLookup::found) else { return };
    let (fields, latch) = (&found.fields, &mut machine.status.initialization.infrastructure_provisioned);
    let Some(provider_id) = &fields.provider_id else { return };
    if fields.is_provisioned {
        *latch = Some(true);
    }
    // A Machine deleted early still needs the ID, in case its Node has registered.
    if *latch == Some(true) || machine.metadata.is_deleting() {
        machine.spec.provider_id = Some(provider_id.clone());
        machine.status.addresses.clone_from(&fields.addresses);
        if fields.requested_failure_domain.is_some() {
            machine.spec.failure_domain.clone_from(&fields.requested_failure_domain);
        }
        machine.status.failure_domain =
            fields.actual_failure_domain.clone().or_else(|| machine.spec.failure_domain.clone());
    }
}

fn follow_node(observed: &Observed, plan: &mut Plan<Machine>) {
    let Some(node) = observed.node() else { return };
    let name = node.metadata.name();
    plan.object.status.node_info.clone_from(&node.status.node_info);
    let is_new = plan.object.status.node_ref.replace(NodeRef { name: name.to_owned() }).is_none();
    // A set's Machines are many, and an event is a write.
    if is_new && !is_of_a_set(&plan.object.metadata) {
        plan.normal_event("SuccessfulSetNodeRef", format!("Node {name} has joined"));
    }
}

fn wait_for_first_gap(plan: &mut Plan<Machine>) {
    let steps = [
        (condition::BOOTSTRAP_CONFIG_READY, WaitingFor::Bootstrap),
        (condition::INFRASTRUCTURE_READY, WaitingFor::Infrastructure),
        (condition::NODE_HEALTHY, WaitingFor::Node),
    ];
    let conditions = &plan.object.status.conditions;
    let gap = steps.into_iter().find(|(step, _)| !conditions.is_true(step));
    if let Some((step, reason)) = gap.filter(|_| !plan.object.metadata.is_deleting()) {
        plan.wait(reason, conditions.state(step).message);
    }
}
