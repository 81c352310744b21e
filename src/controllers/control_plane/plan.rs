//! The planner: puts the steps of a control plane's reconcile in order.

use capstan_api::conditions::ObservedAt;
use capstan_api::names::condition;
use capstan_api::{Cluster, ControlPlane, MetaExt, Resource, SignedDuration};
use capstan_runtime::{ActionResult, Plan, Precondition, Verb, Wait, WaitingFor};

use super::certificates::{expiry, secrets};
use super::etcd::member_removal;
use super::observed::{ApiServer, Observed};
use super::rollout::next_machine::{self, NextMachine};
use super::rollout::remediation::{self, Refusals};
use super::rollout::scale::Scaler;
use super::rollout::{up_to_date, upgrade};
use super::status::{self, Findings, machine_health};
use super::{deletion, machine_writes};
use crate::shared::replica::adopt_template;
use crate::shared::{in_place, progress, restore};

/// The workload cluster's ConfigMaps are not watched, so the last steps of `kubeadm init` trigger no reconcile.
const INIT_RECHECK: SignedDuration = SignedDuration::from_secs(5);

pub(super) fn plan(observed: &Observed) -> Plan<ControlPlane> {
    let mut plan = Plan::new(&*observed.control_plane);
    plan.debounce_for(observed.other_machines.len());
    let checked = secrets::inspect(observed);
    let mut findings = Findings {
        certificates: secrets::available_condition(observed, &checked, &mut plan),
        machines: up_to_date::evaluate(observed, &mut plan),
        blocker: None,
        is_change_due: false,
        other_work: Vec::new(),
        deleting: None,
    };
    machine_health::set_conditions(observed, &mut findings.machines, &mut plan);

    if observed.control_plane.metadata.is_deleting() {
        findings.deleting = Some(deletion::plan(observed, &findings.machines, &mut plan));
    } else {
        match owning_cluster(observed) {
            Ok(cluster) => reconcile_normal(observed, cluster, checked, &mut findings, &mut plan),
            Err(wait) => {
                findings.blocker = Some(wait);
                remove_hooks_if_cluster_is_gone(observed, &mut plan);
            }
        }
        if let Some(wait) = findings.blocker.as_ref().or(findings.other_work.first()) {
            plan.wait(wait.reason, wait);
        }
        if observed.api_server == ApiServer::Starting && !observed.is_initialized() {
            plan.requeue_at(observed.now + INIT_RECHECK);
        }
    }
    status::report(observed, findings, &mut plan);
    restore::report(&*observed.control_plane, wait_for_restore(observed).as_ref(), observed.now, &mut plan);
    plan.may_postpone_status =
        progress::may_postpone_control_plane(&observed.control_plane.status, &plan.object.status);
    plan
}

/// For a control plane that is not being deleted, and that its Cluster uses.
fn reconcile_normal(
    observed: &Observed,
    cluster: &Cluster,
    checked: Result<secrets::CheckedCertificates, Wait>,
    findings: &mut Findings,
    plan: &mut Plan<ControlPlane>,
) {
    plan.object.metadata.add_finalizer(observed.kind.finalizer);
    let adoptions =
        machine_writes::adoptions(observed).chain(secrets::adoptions(observed)).map(|write| vec![write]);
    if let Some(wait) = wait_for_restore(observed) {
        for chain in adoptions {
            plan.add_write_chain(chain);
        }
        findings.blocker = Some(wait);
        return;
    }
    let desired_machine = next_machine::desired_next_machine(observed, cluster);
    let next_machine = check_cluster_infrastructure(cluster)
        .and_then(|()| secrets::ensure(observed, cluster, checked, plan))
        .and_then(|()| NextMachine::prepare(observed, &desired_machine, plan));

    let mut refusals = Refusals::new();
    let scaler =
        Scaler { observed, cluster, machines: &findings.machines, next_machine: next_machine.as_ref() };
    let next_change = scaler.plan(&mut refusals, plan);
    remediation::clear_finished_record(observed, next_change.is_some(), plan);
    remediation::set_owner_remediated(observed, &mut findings.machines, &refusals, next_change.as_ref());
    if next_change.is_none() && !cluster.is_take_over_held() {
        findings.other_work.extend(upgrade::update_add_ons(observed, plan).err());
    }
    findings.is_change_due = next_change.is_some();
    findings.blocker = next_change.map(|wait| with_etcd_failure(observed, plan, wait)).or(next_machine.err());

    // These writes can conflict with those of other controllers, so they come after all the writes that make progress.
    // A failed write would also keep the control plane's own annotations from being stored, so they are skipped if its
    // metadata changes.
    let updates = machine_writes::propagations(observed, cluster);
    if !updates.is_empty() {
        findings.other_work.push(Wait::new(WaitingFor::Machines, "Propagating changes to Machines"));
    }
    if plan.object.metadata == observed.control_plane.metadata {
        let chains = adoptions.chain(updates).chain(expiry::record(observed, plan));
        for chain in chains {
            machine_writes::write_if_untouched(chain, plan);
        }
    }
    // The planner above must not take these Machines for outdated ones, so this comes last.
    for machine in findings.machines.iter_mut().filter(|machine| machine.is_updating()) {
        let observed_at = ObservedAt::new(&machine.metadata, observed.now);
        machine.status.conditions.set(condition::UP_TO_DATE, in_place::not_while_updating(), observed_at);
    }
    machine_writes::write_statuses(observed, &findings.machines, plan);
    machine_writes::write_if_untouched(
        Vec::from_iter(adopt_template(&observed.infrastructure.template, cluster)),
        plan,
    );
}

/// A change that etcd refuses is planned again by every reconcile, so the status has to say why it does not succeed.
fn with_etcd_failure(observed: &Observed, plan: &Plan<ControlPlane>, wait: Wait) -> Wait {
    let last = observed.workload.as_ref().ok().and_then(|workload| workload.last_etcd_change.as_deref());
    let Some(ActionResult { action, result: Err(failure) }) = last else { return wait };
    let is_repeated =
        plan.writes().any(|write| matches!(&write.verb, Verb::External(it) if it.downcast() == Some(action)));
    if is_repeated && failure.reason == WaitingFor::Etcd {
        Wait::new(wait.reason, format!("{wait}. The last attempt failed: {failure}"))
    } else {
        wait
    }
}

fn check_cluster_infrastructure(cluster: &Cluster) -> Result<(), Wait> {
    if cluster.status.initialization.infrastructure_provisioned != Some(true) {
        Err(Wait::new(WaitingFor::Infrastructure, "Waiting for the Cluster's infrastructure"))
    } else if !cluster.spec.control_plane_endpoint.is_complete() {
        Err(Wait::new(WaitingFor::Infrastructure, "Waiting for the Cluster's controlPlaneEndpoint"))
    } else {
        Ok(())
    }
}

/// With no Cluster there is no etcd member to remove, so the hook of a deleted Machine would stay forever.
fn remove_hooks_if_cluster_is_gone(observed: &Observed, plan: &mut Plan<ControlPlane>) {
    for machine in observed.machines().filter(|it| observed.cluster.is_none() && it.metadata.is_deleting()) {
        let cluster = machine.metadata.key().sibling(&machine.spec.cluster_name);
        if let Some(release) = member_removal::remove_hook(observed, machine) {
            plan.add_write_chain([release.requiring([Precondition::absent(&Cluster::KIND, cluster)])]);
        }
    }
}

/// The Cluster that owns and uses this control plane. Nothing is created without it.
fn owning_cluster(observed: &Observed) -> Result<&Cluster, Wait> {
    let (metadata, kind) = (&observed.control_plane.metadata, &observed.kind.api_kind);
    let Some(owner) = metadata.owner_of_kind(&Cluster::KIND) else {
        return Err(Wait::new(
            WaitingFor::Owner,
            "Waiting for a Cluster to name this in spec.controlPlaneRef",
        ));
    };
    let wait_because =
        |problem: &str| Err(Wait::new(WaitingFor::Cluster, format!("Cluster {} {problem}", owner.name)));
    let Some(cluster) = &observed.cluster else { return wait_because("does not exist") };
    let is_in_use = cluster.spec.control_plane_ref.as_ref().is_some_and(|reference| {
        reference.api_group == kind.group && reference.kind == kind.name && reference.name == metadata.name()
    });
    if cluster.metadata.is_deleting() {
        wait_because("is being deleted")
    } else if !is_in_use {
        wait_because("no longer names this in spec.controlPlaneRef")
    } else {
        Ok(cluster)
    }
}

/// What a control plane that was restored from a backup still waits for. With none of its Machines restored yet, it
/// would look like a new control plane, and could generate a new CA.
fn wait_for_restore(observed: &Observed) -> Option<Wait> {
    let desired = usize::try_from(observed.control_plane.desired_replicas()).unwrap_or_default();
    let missing = desired.saturating_sub(observed.owned_machines.len());
    if !restore::is_restored_with(&*observed.control_plane, observed.kind.finalizer) {
        None
    } else if missing > 0 {
        Some(restore::wait_for(&format!("{missing} of its {desired} Machines")))
    } else {
        // The kubeconfig may have been supplied by the user, and a generated one would keep it from being restored.
        observed.kubeconfig_secret().is_none().then(|| restore::wait_for("its Cluster's kubeconfig Secret"))
    }
}
