//! The order in which a pass looks after a control plane.

use capstan_api::{Cluster, ControlPlane, MetaExt, Resource, SignedDuration};
use capstan_runtime::{Plan, Precondition, Wait, WaitingFor};

use super::certificates::{expiry, secrets};
use super::etcd::member_removal;
use super::observed::{ApiServer, Observed};
use super::rollout::next_machine::{self, Supply};
use super::rollout::remediation::{self, Refusals};
use super::rollout::scale::Step;
use super::rollout::{up_to_date, upgrade};
use super::status::{self, Findings, machine_health};
use super::{deletion, machine_writes};
use crate::shared::replica::adopt_template;
use crate::shared::restore;

/// The workload cluster's ConfigMaps are not watched, so nothing announces the last steps of `kubeadm init`.
const INIT_RECHECK: SignedDuration = SignedDuration::from_secs(5);

pub(super) fn plan(observed: &Observed) -> Plan<ControlPlane> {
    let mut plan = Plan::new(&*observed.control_plane);
    plan.debounce_for(observed.other_machines.len());
    let stock = secrets::inspect(observed);
    let mut findings = Findings {
        certificates: secrets::verdict(observed, &stock, &mut plan),
        machines: up_to_date::judge(observed, &mut plan),
        blocker: None,
        is_change_due: false,
        chores: Vec::new(),
        deleting: None,
    };
    machine_health::judge(observed, &mut findings.machines, &mut plan);

    if observed.control_plane.metadata.is_deleting() {
        findings.deleting = Some(deletion::plan(observed, &findings.machines, &mut plan));
    } else {
        match owning_cluster(observed) {
            Ok(cluster) => keep_up(observed, cluster, stock, &mut findings, &mut plan),
            Err(wait) => {
                findings.blocker = Some(wait);
                release_if_clusterless(observed, &mut plan);
            }
        }
        if let Some(wait) = findings.blocker.iter().chain(&findings.chores).next() {
            plan.wait(wait.reason, wait);
        }
        if observed.api_server == ApiServer::Starting && !observed.is_initialized() {
            plan.requeue_at(observed.now + INIT_RECHECK);
        }
    }
    status::report(observed, findings, &mut plan);
    restore::report(&*observed.control_plane, awaited(observed).as_ref(), observed.now, &mut plan);
    plan
}

fn keep_up(
    observed: &Observed,
    cluster: &Cluster,
    stock: Result<secrets::Stock, Wait>,
    findings: &mut Findings,
    plan: &mut Plan<ControlPlane>,
) {
    plan.object.metadata.add_finalizer(observed.face.finalizer);
    let adoptions =
        machine_writes::adoptions(observed).chain(secrets::adoptions(observed)).map(|write| vec![write]);
    if let Some(wait) = awaited(observed) {
        adoptions.for_each(|chain| plan.write_independently(chain));
        findings.blocker = Some(wait);
        return;
    }
    let pattern = next_machine::pattern_for_next(observed, cluster);
    let supply = check_ground(cluster)
        .and_then(|()| secrets::provide(observed, cluster, stock, plan))
        .and_then(|()| Supply::gather(observed, &pattern, plan));

    let mut refusals = Refusals::new();
    let step = Step { observed, cluster, machines: &findings.machines, supply: supply.as_ref() };
    let next_change = step.plan(&mut refusals, plan);
    remediation::close(observed, next_change.is_some(), plan);
    remediation::explain(observed, &mut findings.machines, &refusals, next_change.as_ref());
    if next_change.is_none() && !cluster.is_take_over_held() {
        findings.chores.extend(upgrade::finish(observed, plan).err());
    }
    findings.is_change_due = next_change.is_some();
    findings.blocker = next_change.map(|wait| with_etcd_failure(observed, wait)).or(supply.err());

    // These writes can lose a race with other controllers, so they come after all that makes progress. A failed one
    // would hold back the control plane's own annotations, so they give way to those too.
    let updates = machine_writes::updates(observed, cluster);
    if !updates.is_empty() {
        findings.chores.push(Wait::new(WaitingFor::Machines, "Updating Machines in place"));
    }
    if plan.object.metadata == observed.control_plane.metadata {
        let chains = adoptions.chain(updates).chain(expiry::record(observed, plan));
        chains.for_each(|chain| machine_writes::write_if_untouched(chain, plan));
    }
    machine_writes::report_on_machines(observed, &findings.machines, plan);
    machine_writes::write_if_untouched(
        Vec::from_iter(adopt_template(&observed.infrastructure.template, cluster)),
        plan,
    );
}

/// A change that etcd refuses is planned again and again, so the status has to say why it gets nowhere.
fn with_etcd_failure(observed: &Observed, wait: Wait) -> Wait {
    let report = observed.inside.as_ref().ok().and_then(|inside| inside.etcd.as_ref()?.as_ref().ok());
    match report.and_then(|report| report.failed_change.as_ref()) {
        Some(cause) if wait.reason == WaitingFor::Etcd => {
            Wait::new(wait.reason, format!("{wait}. The last attempt failed: {cause}"))
        }
        _ => wait,
    }
}

fn check_ground(cluster: &Cluster) -> Result<(), Wait> {
    if cluster.status.initialization.infrastructure_provisioned != Some(true) {
        Err(Wait::new(WaitingFor::Infrastructure, "Waiting for the Cluster's infrastructure"))
    } else if !cluster.spec.control_plane_endpoint.is_complete() {
        Err(Wait::new(WaitingFor::Infrastructure, "Waiting for the Cluster's controlPlaneEndpoint"))
    } else {
        Ok(())
    }
}

/// With no Cluster there is no etcd to leave.
fn release_if_clusterless(observed: &Observed, plan: &mut Plan<ControlPlane>) {
    for machine in observed.machines().filter(|it| observed.cluster.is_none() && it.metadata.is_deleting()) {
        let cluster = machine.metadata.key().sibling(&machine.spec.cluster_name);
        if let Some(release) = member_removal::release(observed, machine) {
            plan.write_independently([release.requiring([Precondition::absent(&Cluster::KIND, cluster)])]);
        }
    }
}

/// The Cluster to make things for.
fn owning_cluster(observed: &Observed) -> Result<&Cluster, Wait> {
    let (metadata, kind) = (&observed.control_plane.metadata, &observed.face.kind);
    let Some(owner) = metadata.owner_of_kind(&Cluster::KIND) else {
        return Err(Wait::new(
            WaitingFor::Owner,
            "Waiting for a Cluster to name this in spec.controlPlaneRef",
        ));
    };
    let held =
        |problem: &str| Err(Wait::new(WaitingFor::Cluster, format!("Cluster {} {problem}", owner.name)));
    let Some(cluster) = &observed.cluster else { return held("does not exist") };
    let is_in_use = cluster.spec.control_plane_ref.as_ref().is_some_and(|reference| {
        reference.api_group == kind.group && reference.kind == kind.name && reference.name == metadata.name()
    });
    if cluster.metadata.is_deleting() {
        held("is being deleted")
    } else if !is_in_use {
        held("no longer names this in spec.controlPlaneRef")
    } else {
        Ok(cluster)
    }
}

/// With none of its Machines back, a restored control plane could take itself for a new one, and make a new CA.
fn awaited(observed: &Observed) -> Option<Wait> {
    let desired = usize::try_from(observed.control_plane.desired_replicas()).unwrap_or_default();
    let missing = desired.saturating_sub(observed.members.len());
    if !restore::is_restored_with(&*observed.control_plane, observed.face.finalizer) {
        None
    } else if missing > 0 {
        Some(restore::wait_for(&format!("{missing} of its {desired} Machines")))
    } else {
        // It may have been the user's own, and a new one would keep that from being restored.
        observed.kubeconfig_secret().is_none().then(|| restore::wait_for("its Cluster's kubeconfig Secret"))
    }
}
