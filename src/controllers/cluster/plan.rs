//! Brings a Cluster up.

use capstan_api::contract::ExternalLookup;
use capstan_api::names::{condition, finalizer};
use capstan_api::pki::Algorithm;
use capstan_api::{Cluster, MetaExt, ObjectMeta, Owner};
use capstan_runtime::{Plan, WaitingFor, Write};

use super::{Observed, deletion, keys, status};
use crate::shared::{external, foreground, kubeconfig};

pub(super) fn plan(observed: &Observed) -> Plan<Cluster> {
    let mut plan = Plan::new(&*observed.cluster);
    follow_providers(observed, &mut plan);
    adopt_providers(observed, &mut plan);
    plan.write_all(observed.keys_at_risk.iter().filter_map(|key| keys::adopt(&observed.cluster, key)));
    let deleting = if observed.cluster.metadata.is_deleting() {
        foreground::release_from_collector(&mut plan.object.metadata);
        Some(deletion::plan(observed, &mut plan))
    } else {
        plan.object.metadata.add_finalizer(finalizer::CLUSTER);
        keep_kubeconfig(observed, &mut plan);
        None
    };
    status::report(observed, deleting, &mut plan);
    plan.debounce_for(observed.machines.len());
    if !observed.cluster.metadata.is_deleting() {
        wait_for_first_gap(&mut plan);
    }
    plan
}

/// Copies what the providers report. Initialization is a latch: providers may take their own flags back.
fn follow_providers(observed: &Observed, plan: &mut Plan<Cluster>) {
    let infrastructure =
        observed.infrastructure.as_ref().and_then(ExternalLookup::found).map(|found| &found.fields);
    let infrastructure = infrastructure.filter(|fields| fields.is_provisioned);
    let control_plane =
        observed.control_plane.as_ref().and_then(ExternalLookup::found).map(|found| &found.fields);
    let control_plane = control_plane.filter(|fields| fields.is_initialized);
    // A topology's references are filled in later, so their absence means nothing.
    let is_complete = plan.object.spec.topology.is_none();

    let offered = (infrastructure.and_then(|fields| fields.endpoint.clone()))
        .or_else(|| control_plane.and_then(|fields| fields.endpoint.clone()));
    if let Some(endpoint) = offered.filter(|_| !plan.object.spec.control_plane_endpoint.is_complete()) {
        plan.object.spec.control_plane_endpoint = endpoint;
    }
    if let Some(fields) = infrastructure {
        plan.object.status.failure_domains.clone_from(&fields.failure_domains);
    }

    let has_node = || observed.machines_by_role().0.iter().any(|machine| machine.status.node_ref.is_some());
    let is_provisioned = infrastructure.is_some() || (observed.infrastructure.is_none() && is_complete);
    let is_initialized =
        control_plane.is_some() || (observed.control_plane.is_none() && is_complete && has_node());
    // The events wait for the pass that writes the status, which is not one that changes the spec.
    let reports_now = plan.object.spec == observed.cluster.spec;
    let latches = &mut plan.object.status.initialization;
    let is_newly_provisioned =
        is_provisioned && latches.infrastructure_provisioned.replace(true) != Some(true);
    let is_newly_initialized =
        is_initialized && latches.control_plane_initialized.replace(true) != Some(true);
    if is_newly_provisioned && reports_now {
        plan.normal_event("InfrastructureReady", "The infrastructure is provisioned");
    }
    if is_newly_initialized && reports_now {
        plan.normal_event("ControlPlaneReady", "The control plane is initialized");
    }
}

/// Providers start work on an object once a Cluster owns it, so a Cluster that is being deleted adopts only those that
/// have a finalizer for the provider to take off, as after a restore.
fn adopt_providers(observed: &Observed, plan: &mut Plan<Cluster>) {
    let cluster = &*observed.cluster;
    let is_due = |part: &ObjectMeta| {
        !cluster.metadata.is_deleting() || part.finalizers.iter().flatten().next().is_some()
    };
    let own = |metadata: &mut ObjectMeta| {
        let controls = cluster.spec.topology.is_some() && metadata.controller().is_none();
        if controls { Owner::of(cluster).controlling() } else { Owner::of(cluster) }.add_to(metadata);
    };
    let infrastructure = observed.infrastructure.as_ref().and_then(ExternalLookup::found);
    if let Some(found) = infrastructure.filter(|found| is_due(&found.metadata)) {
        plan.write(external::adopt(found, cluster.metadata.name(), own));
    }
    let control_plane = observed.control_plane.as_ref().and_then(ExternalLookup::found);
    if let Some(found) = control_plane.filter(|found| is_due(&found.metadata)) {
        plan.write(external::adopt(found, cluster.metadata.name(), |metadata| {
            own(metadata);
            foreground::release_from_collector(metadata);
        }));
    }
}

fn keep_kubeconfig(observed: &Observed, plan: &mut Plan<Cluster>) {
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

fn wait_for_first_gap(plan: &mut Plan<Cluster>) {
    let steps = [
        (condition::INFRASTRUCTURE_READY, WaitingFor::Infrastructure),
        (status::CONTROL_PLANE_AVAILABLE, WaitingFor::ControlPlane),
        (status::REMOTE_CONNECTION_PROBE, WaitingFor::WorkloadCluster),
        (status::WORKERS_AVAILABLE, WaitingFor::Machines),
    ];
    let conditions = &plan.object.status.conditions;
    let gap = steps.into_iter().find(|(step, _)| conditions.get(step).is_some() && !conditions.is_true(step));
    if let Some((step, reason)) = gap {
        plan.wait(reason, conditions.state(step).message);
    }
}
