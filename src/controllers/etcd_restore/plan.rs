//! Does the work of a request's stage, and moves it to the next. A stage is stored only after the writes that lead to it, so a
//! restarted manager carries on from there.

use capstan_api::conditions::{ConditionState, ObservedAt, first_cause, name_some};
use capstan_api::fleet::{EtcdRestore, RestoreStage};
use capstan_api::names::{annotation, condition, label, secret};
use capstan_api::{Cluster, Machine, MetaExt, Owner, Resource, SignedDuration};
use capstan_bootstrap::restore::Source;
use capstan_runtime::{Plan, Precondition, Wait, WaitingFor, Write};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use serde_json::json;

use super::checks::{self, NOT_SUPPORTED};
use super::{Observed, clean_up};
use crate::control_plane::{self, KubeadmCluster};
use crate::shared::{disruption, metadata};

/// How long a kubelet gets to reconnect, and the new controller manager to notice those that have not.
const HEARTBEAT_WAIT: SignedDuration = SignedDuration::from_mins(3);
/// The workload cluster's ConfigMaps and namespaces are not watched.
const RETRY: SignedDuration = SignedDuration::from_secs(5);

enum Step {
    /// The stage goes on. This says what it waits for.
    Stay(String),
    Advance(RestoreStage),
    Fail(ConditionState),
}

pub(super) fn plan(observed: &Observed) -> Plan<EtcdRestore> {
    let (request, mut plan) = (&*observed.request, Plan::new(&*observed.request));
    let step = next_step(observed, &mut plan).unwrap_or_else(|wait| Step::Stay(wait.message));
    let (stage, state) = match step {
        Step::Stay(message) => {
            plan.wait(WaitingFor::Etcd, &message);
            (
                request.status.stage,
                ConditionState::no(format!("{:?}", request.status.stage)).with_message(message),
            )
        }
        Step::Advance(RestoreStage::Completed) => {
            plan.normal_event("Restored", format!("Restored snapshot {}", request.spec.snapshot));
            (RestoreStage::Completed, ConditionState::yes(condition::COMPLETED))
        }
        Step::Advance(stage) => (stage, ConditionState::no(format!("{stage:?}"))),
        Step::Fail(state) => {
            plan.write(delete_source(observed));
            plan.condition_warning("RestoreFailed", &state.message);
            (RestoreStage::Failed, state)
        }
    };
    plan.status_depends_on_writes = stage != request.status.stage;
    plan.object.status.stage = stage;
    plan.object.status.conditions.set(
        condition::COMPLETED,
        state,
        ObservedAt::new(&request.metadata, observed.now),
    );
    plan
}

fn fail(reason: &str, message: impl Into<String>) -> Result<Step, Wait> {
    Ok(Step::Fail(ConditionState::no(reason).with_message(message)))
}

fn next_step(observed: &Observed, plan: &mut Plan<EtcdRestore>) -> Result<Step, Wait> {
    let (request, stage) = (&*observed.request, observed.request.status.stage);
    if let Some(rival) = &observed.rival {
        return fail(
            "AnotherRestore",
            format!("EtcdRestore {rival} has not finished: wait for it, or delete it"),
        );
    }
    let has_old_hosts = observed.control_plane.iter().flat_map(|it| &it.machines).any(|it| !is_released(it));
    if stage == RestoreStage::Verifying || (stage == RestoreStage::Fencing && has_old_hosts) {
        if let Err(refusal) = checks::of_machines(observed) {
            return Ok(Step::Fail(refusal));
        }
        if request.spec.start_before.0 <= observed.now {
            return fail("Expired", "The restore could not begin by spec.startBefore");
        }
        plan.requeue_at(request.spec.start_before.0);
    }
    let cluster = match observed.cluster.as_deref() {
        Some(cluster) if !cluster.metadata.is_deleting() => cluster,
        _ => {
            return fail(
                "NoCluster",
                format!("Cluster {} does not exist, or is being deleted", request.spec.cluster_name),
            );
        }
    };
    Owner::of(cluster).add_to(&mut plan.object.metadata);
    let Some(control_plane) = &observed.control_plane else {
        let requirement = format!("A restore needs {}", KubeadmCluster::REQUIREMENT);
        // A topology creates its control plane only once the Cluster is unpaused.
        let may_appear = cluster.spec.control_plane_ref.as_ref().is_none_or(control_plane::is_built_in_kind);
        return if may_appear { Ok(Step::Stay(requirement)) } else { fail(NOT_SUPPORTED, requirement) };
    };
    match stage {
        RestoreStage::Verifying => verify(observed, cluster, control_plane, plan),
        RestoreStage::Fencing => {
            wait_for_old_hosts(observed, control_plane, plan)?;
            Ok(Step::Advance(RestoreStage::Booting))
        }
        RestoreStage::Booting => boot(observed, control_plane, plan),
        RestoreStage::CleaningUp => clean_up(observed, plan),
        RestoreStage::Growing => grow(observed, control_plane, plan),
        RestoreStage::Aborting => {
            wait_for_old_hosts(observed, control_plane, plan)?;
            fail(
                "NotRestored",
                "The new host came up without the snapshot's data, and has been destroyed. Something on it replaces etcd's folder after preKubeadmCommands",
            )
        }
        RestoreStage::Completed | RestoreStage::Failed => Ok(Step::Advance(stage)),
    }
}

/// Whether the Machine's host is going already, whatever becomes of the request.
fn is_released(machine: &Machine) -> bool {
    machine.metadata.is_deleting()
        && annotation::ETCD_HOOKS.iter().all(|hook| machine.metadata.annotation(hook).is_none())
}

fn verify(
    observed: &Observed,
    cluster: &Cluster,
    control_plane: &KubeadmCluster,
    plan: &mut Plan<EtcdRestore>,
) -> Result<Step, Wait> {
    if let Err(refusal) = checks::of_request(observed, control_plane) {
        return Ok(Step::Fail(refusal));
    }
    let snapshot = match observed.verification.as_deref() {
        None => return Ok(Step::Stay("Reading the snapshot".to_owned())),
        Some(Err(failure)) => return fail(&format!("{:?}", failure.reason), &failure.message),
        Some(Ok(snapshot)) => snapshot,
    };
    if let Err(refusal) = checks::of_snapshot(observed, control_plane, snapshot) {
        return Ok(Step::Fail(refusal));
    }
    disruption::check_take_over_hold(Some(cluster))?;
    for saved in &snapshot.keys {
        if observed.keys.iter().all(|live| live.metadata.name != saved.metadata.name) {
            plan.write(restore_key(saved, cluster));
        }
    }
    if observed.source.is_none() {
        let endpoint = cluster.spec.control_plane_endpoint.address();
        let missing =
            || Wait::new(WaitingFor::Infrastructure, "Waiting for the Cluster's controlPlaneEndpoint");
        let has_new_endpoint = snapshot.details.endpoint != Some(endpoint.ok_or_else(missing)?);
        plan.write(store_source(observed, cluster, &Source { has_new_endpoint, ..snapshot.source.clone() }));
    }
    plan.object.status.cluster_id.clone_from(&snapshot.details.cluster_id);
    Ok(Step::Advance(RestoreStage::Fencing))
}

/// Whoever has the store's key can write a manifest, so only the cluster's own Secrets are taken from it.
fn restore_key(saved: &Secret, cluster: &Cluster) -> Option<Write> {
    let name =
        capstan_api::pki::key_secrets(cluster.metadata.name()).find(|name| name == saved.metadata.name())?;
    let metadata = metadata::in_cluster(cluster, &name, &Owner::of(cluster));
    Some(Write::create(&Secret {
        metadata,
        data: saved.data.clone(),
        type_: saved.type_.clone(),
        ..Secret::default()
    }))
}

fn store_source(observed: &Observed, cluster: &Cluster, source: &Source) -> Write {
    let metadata =
        metadata::in_cluster(cluster, &observed.request.source_key().name, &Owner::of(&*observed.request));
    let data = [(secret::VALUE.to_owned(), ByteString(json!(source).to_string().into_bytes()))];
    Write::create(&Secret { metadata, data: Some(data.into()), ..Secret::default() })
}

fn delete_source(observed: &Observed) -> Option<Write> {
    Write::delete(&Secret::KIND, observed.source.as_ref()?)
}

/// An old member that came back beside the new one would be a second cluster behind the same endpoint.
fn wait_for_old_hosts(
    observed: &Observed,
    control_plane: &KubeadmCluster,
    plan: &mut Plan<EtcdRestore>,
) -> Result<(), Wait> {
    if let Some(first) = control_plane.machines.first() {
        let names = Vec::from_iter(control_plane.machines.iter().map(|it| it.metadata.name()));
        let detail = match first.status.conditions.state(condition::DELETING) {
            deleting if deleting.is_true() => detail_of(first, &deleting),
            _ => control_plane.progress(),
        };
        return Err(Wait::new(
            WaitingFor::Deletion,
            format!("Waiting for {} to be deleted{detail}", name_some("Machine", &names)),
        ));
    }
    let (key, cluster) = (observed.request.metadata.key(), &observed.request.spec.cluster_name);
    let workers = observed.machines.iter().filter(|it| it.metadata.label(label::CONTROL_PLANE).is_none());
    let workers = workers.map(|it| it.metadata.uid().to_owned()).collect();
    plan.require([Precondition::none_labelled_besides(
        &Machine::KIND,
        &key.namespace,
        label::CLUSTER_NAME,
        cluster,
        workers,
    )]);
    Ok(())
}

fn detail_of(machine: &Machine, state: &ConditionState) -> String {
    match first_cause(&state.message) {
        message if message.is_empty() => message,
        message => format!(". Machine {}: {message}", machine.metadata.name()),
    }
}

fn boot(
    observed: &Observed,
    control_plane: &KubeadmCluster,
    plan: &mut Plan<EtcdRestore>,
) -> Result<Step, Wait> {
    let Some(machine) = control_plane.machines.iter().find(|it| !it.metadata.is_deleting()) else {
        return Ok(Step::Stay(format!("Waiting for a new Machine{}", control_plane.progress())));
    };
    match &observed.workload {
        Ok(workload) if workload.cluster_id != observed.request.status.cluster_id => {
            Ok(Step::Advance(RestoreStage::Aborting))
        }
        Ok(_) if machine.status.node_ref.is_some() => {
            plan.object.status.booted_at = Some(ObservedAt::new(&machine.metadata, observed.now).time());
            Ok(Step::Advance(RestoreStage::CleaningUp))
        }
        workload => {
            // The new Node may need its provider ID from a Pod that the snapshot has on one of these.
            let old_nodes = workload.iter().flat_map(|it| clean_up::old_control_plane_nodes(observed, it));
            plan.write_all(old_nodes.filter(|node| node.is_unreachable()).filter_map(clean_up::delete_node));
            plan.requeue_at(observed.now + RETRY);
            let (name, ready) = (machine.metadata.name(), machine.status.conditions.state(condition::READY));
            Ok(Step::Stay(format!(
                "Waiting for Machine {name} to boot from the snapshot{}",
                detail_of(machine, &ready)
            )))
        }
    }
}

fn clean_up(observed: &Observed, plan: &mut Plan<EtcdRestore>) -> Result<Step, Wait> {
    let workload = observed
        .workload
        .as_ref()
        .map_err(Wait::clone)
        .inspect_err(|_| plan.requeue_at(observed.now + RETRY))?;
    let old_nodes = clean_up::old_control_plane_nodes(observed, workload);
    if !old_nodes.is_empty() || clean_up::has_old_etcd_pods(workload) {
        plan.write_all(old_nodes.into_iter().filter_map(clean_up::delete_node));
        return Ok(Step::Stay(
            "The API server is serving. Waiting for the old control-plane Nodes and their Pods to go"
                .to_owned(),
        ));
    }
    plan.write_all(clean_up::publish_present_cas(observed, workload));
    plan.write_all(clean_up::replace_unknown_workers(observed, workload)?);
    plan.write(delete_source(observed));
    Ok(Step::Advance(RestoreStage::Growing))
}

fn grow(
    observed: &Observed,
    control_plane: &KubeadmCluster,
    plan: &mut Plan<EtcdRestore>,
) -> Result<Step, Wait> {
    let workload = observed.workload.as_ref().map_err(Wait::clone)?;
    let abandoned = clean_up::abandoned_nodes(observed, workload);
    let decided_at =
        observed.request.status.booted_at.as_ref().and_then(|it| it.0.checked_add(HEARTBEAT_WAIT).ok());
    let undecided_until = decided_at.filter(|time| observed.now < *time && !abandoned.is_empty());
    match undecided_until {
        Some(time) => plan.requeue_at(time),
        None => plan.write_all(
            abandoned.into_iter().filter(|node| node.is_unreachable()).filter_map(clean_up::delete_node),
        ),
    }
    let awaited = if !control_plane.is_whole() {
        format!("Waiting for the control plane's Machines{}", control_plane.progress())
    } else if undecided_until.is_some() {
        "Waiting to see whether the Nodes that have no Machine still have a host".to_owned()
    } else {
        return Ok(Step::Advance(RestoreStage::Completed));
    };
    Ok(Step::Stay(format!("The API server is serving. {awaited}")))
}
