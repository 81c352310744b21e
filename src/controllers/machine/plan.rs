//! Plans one reconcile of a Machine. It copies what the providers and the Node report, takes ownership of the bootstrap
//! and infrastructure objects, and hands a deleted Machine to `deletion`.

use capstan_api::contract::ExternalLookup;
use capstan_api::names::{annotation, condition, finalizer, group, label};
use capstan_api::{
    Machine, MachineSet, MetaExt, NodeRef, ObjectMeta, Owner, OwnerReference, Resource, Time, Timestamp,
};
use capstan_runtime::{Plan, WaitingFor};

use super::{Observed, deletion, in_place, node_sync, status};
use crate::shared::{external, foreground};

/// A Machine with one of these labels has a parent, which adopts it again after a restore. The Cluster must not become
/// its owner in the meantime.
const PARENT_LABELS: [&str; 4] =
    [label::SET_NAME, label::DEPLOYMENT_NAME, label::CONTROL_PLANE_NAME, label::POOL_NAME];

pub(super) fn plan(observed: &Observed) -> Plan<Machine> {
    let machine = &*observed.machine;
    let mut plan = Plan::new(machine);
    copy_from_bootstrap(observed, &mut plan);
    copy_from_infrastructure(observed, &mut plan.object);
    copy_from_node(observed, &mut plan);
    let mut deleting = None;
    if machine.metadata.is_deleting() {
        foreground::release_from_collector(&mut plan.object.metadata);
        // A provider removes its finalizer only from an object that a Machine owns, and a restore loses the owner
        // references.
        adopt_external_objects(observed, &mut plan, |object| {
            object.finalizers.iter().flatten().next().is_some()
        });
        deleting = Some(deletion::plan(observed, &mut plan));
    } else {
        plan_normal(observed, &mut plan);
    }
    let updating = in_place::plan(observed.update.as_ref(), &mut plan);
    status::report(observed, deleting, updating, &mut plan);
    wait_for_first_unmet_condition(&mut plan);
    defer_first_status(observed, &mut plan);
    plan
}

/// Delays the first status of a MachineSet's Machine. In its first seconds a Machine gets its infrastructure and
/// bootstrap objects and its bootstrap data, so each status would be outdated as soon as it was written, and a
/// MachineSet creates many Machines at once. An empty status says nothing false. Becoming Ready, or being deleted, is
/// reported at once.
fn defer_first_status(observed: &Observed, plan: &mut Plan<Machine>) {
    let Machine { metadata, status, .. } = &*observed.machine;
    let is_urgent = metadata.is_deleting() || plan.object.status.conditions.is_true(condition::READY);
    let Some(created_at) = metadata.creation_timestamp.as_ref().map(|time| time.0) else { return };
    let Ok(due) = created_at.checked_add(observed.options.machine_first_status_delay) else { return };
    if is_in_machine_set(metadata)
        && status.conditions.is_empty()
        && !is_urgent
        && (created_at..due).contains(&observed.now)
    {
        plan.object.status.clone_from(status);
        plan.requeue_at(due);
    }
}

pub(super) fn is_in_machine_set(machine: &ObjectMeta) -> bool {
    machine.owner_of_kind(&MachineSet::KIND).is_some()
}

/// For a Machine that is not being deleted: sets its finalizer, label and owner, adopts its objects and updates its
/// Node.
fn plan_normal(observed: &Observed, plan: &mut Plan<Machine>) {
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

    // Providers start work on an object once a Machine owns it, so nothing is adopted while the Cluster is being
    // deleted.
    if !cluster.metadata.is_deleting() {
        adopt_external_objects(observed, plan, |_| true);
    }
    plan.write(observed.node().and_then(|node| node_sync::plan(observed, node)));
}

/// Makes the Machine the controller of its bootstrap and infrastructure objects, if `should_adopt` accepts them.
fn adopt_external_objects(
    observed: &Observed,
    plan: &mut Plan<Machine>,
    should_adopt: fn(&ObjectMeta) -> bool,
) {
    let (machine, cluster_name) = (&*observed.machine, &observed.machine.spec.cluster_name);
    let own = |metadata: &mut ObjectMeta| take_control(machine, metadata);
    if let Some(found) =
        observed.bootstrap.as_ref().and_then(ExternalLookup::found).filter(|it| should_adopt(&it.metadata))
    {
        plan.write(external::adopt(found, cluster_name, own));
    }
    let infrastructure = observed.infrastructure.as_ref().and_then(ExternalLookup::found);
    if let Some(found) = infrastructure.filter(|it| should_adopt(&it.metadata)) {
        plan.write(external::adopt(found, cluster_name, own));
    }
}

/// A MachineSet or control plane owns a new bootstrap or infrastructure object only until the Machine does, so its
/// owner reference is removed here.
fn take_control(machine: &Machine, object: &mut ObjectMeta) {
    let is_temporary_owner = |owner: &OwnerReference| {
        let owner_group = owner.api_version.split('/').next().unwrap_or_default();
        owner_group == group::CONTROL_PLANE || (owner_group == group::CORE && owner.kind == "MachineSet")
    };
    object.owner_references.get_or_insert_default().retain(|owner| !is_temporary_owner(owner));
    external::own(machine, object);
}

/// Copies the data Secret's name, and the expiry date of a control plane Machine's certificates.
fn copy_from_bootstrap(observed: &Observed, plan: &mut Plan<Machine>) {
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
        // The date is kept while the bootstrap object is missing or unreadable, because the annotation may be on that.
        None if found.is_some() || observed.bootstrap.is_none() => status.certificates_expiry_date = None,
        _ => {}
    }
}

/// Copies the provider ID, addresses and failure domain. Once `infrastructureProvisioned` is true, it stays true.
fn copy_from_infrastructure(observed: &Observed, machine: &mut Machine) {
    let Some(found) = observed.infrastructure.as_ref().and_then(ExternalLookup::found) else { return };
    let (fields, provisioned) =
        (&found.fields, &mut machine.status.initialization.infrastructure_provisioned);
    let Some(provider_id) = &fields.provider_id else { return };
    if fields.is_provisioned {
        *provisioned = Some(true);
    }
    // A Machine deleted early still needs the ID, in case its Node has registered.
    if *provisioned == Some(true) || machine.metadata.is_deleting() {
        machine.spec.provider_id = Some(provider_id.clone());
        machine.status.addresses.clone_from(&fields.addresses);
        if fields.requested_failure_domain.is_some() {
            machine.spec.failure_domain.clone_from(&fields.requested_failure_domain);
        }
        machine.status.failure_domain =
            fields.actual_failure_domain.clone().or_else(|| machine.spec.failure_domain.clone());
    }
}

fn copy_from_node(observed: &Observed, plan: &mut Plan<Machine>) {
    let Some(node) = observed.node() else { return };
    let name = node.metadata.name();
    plan.object.status.node_info.clone_from(&node.status.node_info);
    let is_new = plan.object.status.node_ref.replace(NodeRef { name: name.to_owned() }).is_none();
    // A MachineSet can have many Machines, and each event costs a write, so they get none.
    if is_new && !is_in_machine_set(&plan.object.metadata) {
        plan.normal_event("SuccessfulSetNodeRef", format!("Node {name} has joined"));
    }
}

/// Reports that the Machine is waiting for the first provisioning step whose condition is not True.
fn wait_for_first_unmet_condition(plan: &mut Plan<Machine>) {
    let steps = [
        (condition::BOOTSTRAP_CONFIG_READY, WaitingFor::Bootstrap),
        (condition::INFRASTRUCTURE_READY, WaitingFor::Infrastructure),
        (condition::NODE_HEALTHY, WaitingFor::Node),
    ];
    let conditions = &plan.object.status.conditions;
    let unmet = steps.into_iter().find(|(step, _)| !conditions.is_true(step));
    if let Some((step, reason)) = unmet.filter(|_| !plan.object.metadata.is_deleting()) {
        plan.wait(reason, conditions.state(step).message);
    }
}
