//! Plans the reconcile of a Cluster: its providers' objects, its kubeconfig and its status.

use capstan_api::contract::ExternalLookup;
use capstan_api::names::{condition, finalizer};
use capstan_api::pki::Algorithm;
use capstan_api::{Cluster, MetaExt, ObjectMeta, Owner};
use capstan_runtime::{Plan, WaitingFor, Write};

use super::observed::Observed;
use super::{deletion, key_secrets, status};
use crate::shared::{external, foreground, kubeconfig};

pub(super) fn plan(observed: &Observed) -> Plan<Cluster> {
    let mut plan = Plan::new(&*observed.cluster);
    copy_from_providers(observed, &mut plan);
    adopt_external_objects(observed, &mut plan);
    plan.write_all(observed.keys_at_risk.iter().filter_map(|key| key_secrets::adopt(&observed.cluster, key)));
    let deleting = if observed.cluster.metadata.is_deleting() {
        foreground::release_from_collector(&mut plan.object.metadata);
        Some(deletion::plan(observed, &mut plan))
    } else {
        plan.object.metadata.add_finalizer(finalizer::CLUSTER);
        reconcile_kubeconfig(observed, &mut plan);
        None
    };
    status::report(observed, deleting, &mut plan);
    plan.debounce_for(observed.machines.len());
    if !observed.cluster.metadata.is_deleting() {
        wait_for_first_unmet_condition(&mut plan);
    }
    plan
}

/// Copies the endpoint, the failure domains and the initialization flags from the providers' objects. A flag of the
/// Cluster stays true once it is set, even if the provider resets its own.
fn copy_from_providers(observed: &Observed, plan: &mut Plan<Cluster>) {
    let infrastructure =
        observed.infrastructure.as_ref().and_then(ExternalLookup::found).map(|found| &found.fields);
    let infrastructure = infrastructure.filter(|fields| fields.is_provisioned);
    let control_plane =
        observed.control_plane.as_ref().and_then(ExternalLookup::found).map(|found| &found.fields);
    let control_plane = control_plane.filter(|fields| fields.is_initialized);
    // The topology controller fills in a Cluster's references later, so a missing reference then does not mean that the
    // Cluster has no such provider.
    let has_final_references = plan.object.spec.topology.is_none();

    let offered = (infrastructure.and_then(|fields| fields.endpoint.clone()))
        .or_else(|| control_plane.and_then(|fields| fields.endpoint.clone()));
    if let Some(endpoint) = offered.filter(|_| !plan.object.spec.control_plane_endpoint.is_complete()) {
        plan.object.spec.control_plane_endpoint = endpoint;
    }
    if let Some(fields) = infrastructure {
        plan.object.status.failure_domains.clone_from(&fields.failure_domains);
    }

    let has_node =
        || observed.control_plane_machines().iter().any(|machine| machine.status.node_ref.is_some());
    let is_provisioned =
        infrastructure.is_some() || (observed.infrastructure.is_none() && has_final_references);
    let is_initialized =
        control_plane.is_some() || (observed.control_plane.is_none() && has_final_references && has_node());
    // A reconcile that changes the spec does not write the status, so the events are left to the next reconcile, which
    // does.
    let writes_status = plan.object.spec == observed.cluster.spec;
    let initialization = &mut plan.object.status.initialization;
    let is_newly_provisioned =
        is_provisioned && initialization.infrastructure_provisioned.replace(true) != Some(true);
    let is_newly_initialized =
        is_initialized && initialization.control_plane_initialized.replace(true) != Some(true);
    if is_newly_provisioned && writes_status {
        plan.normal_event("InfrastructureReady", "The infrastructure is provisioned");
    }
    if is_newly_initialized && writes_status {
        plan.normal_event("ControlPlaneReady", "The control plane is initialized");
    }
}

/// Makes the Cluster an owner of its infrastructure cluster and its control plane. A provider starts work on an object
/// once a Cluster owns it. So a Cluster that is being deleted adopts only an object that has a finalizer for the
/// provider to remove, as after a restore.
fn adopt_external_objects(observed: &Observed, plan: &mut Plan<Cluster>) {
    let cluster = &*observed.cluster;
    let should_adopt = |metadata: &ObjectMeta| {
        !cluster.metadata.is_deleting() || metadata.finalizers.iter().flatten().next().is_some()
    };
    let add_owner = |metadata: &mut ObjectMeta| {
        let controls = cluster.spec.topology.is_some() && metadata.controller().is_none();
        let owner = if controls { Owner::of(cluster).controlling() } else { Owner::of(cluster) };
        owner.add_to(metadata);
    };
    let infrastructure = observed.infrastructure.as_ref().and_then(ExternalLookup::found);
    if let Some(found) = infrastructure.filter(|found| should_adopt(&found.metadata)) {
        plan.write(external::adopt(found, cluster.metadata.name(), add_owner));
    }
    let control_plane = observed.control_plane.as_ref().and_then(ExternalLookup::found);
    if let Some(found) = control_plane.filter(|found| should_adopt(&found.metadata)) {
        plan.write(external::adopt(found, cluster.metadata.name(), |metadata| {
            add_owner(metadata);
            foreground::release_from_collector(metadata);
        }));
    }
}

/// Creates and renews the kubeconfig of a Cluster that has no control plane provider.
fn reconcile_kubeconfig(observed: &Observed, plan: &mut Plan<Cluster>) {
    let Some(signer) = &observed.kubeconfig_signer else { return };
    let (cluster, algorithm, now) = (&*observed.cluster, Algorithm::default(), observed.now);
    let result = match &observed.kubeconfig {
        None => kubeconfig::secret(&plan.object, signer, algorithm, &Owner::of(cluster), now)
            .map(|made| plan.write(made.as_ref().map(Write::create))),
        Some(live) if kubeconfig::is_made_for(cluster, live) => {
            kubeconfig::renew(live, cluster, signer, algorithm, now, plan)
        }
        Some(_) => Ok(()),
    };
    if let Err(error) = result {
        plan.wait(WaitingFor::Secret, format!("No kubeconfig can be made: {error:#}"));
    }
}

fn wait_for_first_unmet_condition(plan: &mut Plan<Cluster>) {
    let steps = [
        (condition::INFRASTRUCTURE_READY, WaitingFor::Infrastructure),
        (status::CONTROL_PLANE_AVAILABLE, WaitingFor::ControlPlane),
        (condition::REMOTE_CONNECTION_PROBE, WaitingFor::WorkloadCluster),
        (status::WORKERS_AVAILABLE, WaitingFor::Machines),
    ];
    let conditions = &plan.object.status.conditions;
    let unmet =
        steps.into_iter().find(|(step, _)| conditions.get(step).is_some() && !conditions.is_true(step));
    if let Some((step, reason)) = unmet {
        plan.wait(reason, conditions.state(step).message);
    }
}
