//! Converged, Stalled and CertificatesExpiring.

use capstan_workload::CertificateExpiries;

use super::*;
use crate::fixtures::patched;

const MINUTE: SignedDuration = SignedDuration::from_mins(1);

fn since(r#type: &str, status: &str, reason: &str, minutes_ago: i32) -> Value {
    let time = now() - MINUTE * minutes_ago;
    json!({"type": r#type, "status": status, "reason": reason, "message": "why", "lastTransitionTime": time})
}

/// A Machine of the MachineDeployment, which has been ready for a day unless `conditions` say otherwise.
fn worker(name: &str, conditions: &[Value]) -> Arc<Machine> {
    let usual = ["Ready", "Available", "UpToDate"].map(|r#type| since(r#type, "True", "R", 1440));
    let status = json!({"observedGeneration": 1, "conditions": ([conditions, &usual].concat())});
    let machine = machine(name, json!({label::DEPLOYMENT_NAME: "web"}));
    Arc::new(patched(&*machine, &json!({"metadata": controlled_by("MachineSet", "set"), "status": status})))
}

fn deleted(machine: &Machine, minutes_ago: i32) -> Arc<Machine> {
    Arc::new(patched(machine, &json!({"metadata": {"deletionTimestamp": now() - MINUTE * minutes_ago}})))
}

fn deployment(conditions: &[Value]) -> Arc<capstan_api::MachineDeployment> {
    let idle = ["RollingOut", "ScalingUp", "ScalingDown"].map(|r#type| since(r#type, "False", "R", 1440));
    let conditions = [conditions, &idle, &[since("Available", "True", "R", 1440)]].concat();
    let status = json!({
        "observedGeneration": 1, "replicas": 3, "availableReplicas": 3, "upToDateReplicas": 3, "conditions": conditions,
    });
    group("web", json!({}), status)
}

/// Its provider has scaled it past its two replicas.
fn idle_pool(is_provider_ready: &str) -> Arc<MachinePool> {
    let mut status = json!(deployment(&[since("InfrastructureReady", is_provider_ready, "R", 0)]).status);
    status["replicas"] = 5.into();
    pool(status)
}

fn whole_plan(observed: &Observed) -> Plan<Cluster> {
    let mut plan = plan::plan(observed);
    take_over::report(&observed.cluster, &[], observed.now, &mut plan);
    status::report_progress(observed, &mut plan);
    plan
}

fn converged() -> Observed {
    let mut observed = running();
    observed.deployments = vec![deployment(&[])];
    observed.machines = ["a", "b", "c"].map(|name| worker(name, &[])).to_vec();
    // The take-over check passes, a day ago.
    observed.now -= MINUTE * 1440;
    observed.cluster = Arc::new(whole_plan(&observed).object);
    observed.now = now();
    observed
}

fn state(observed: &Observed, r#type: &str) -> ConditionState {
    whole_plan(observed).object.status.conditions.state(r#type)
}

fn change<K: serde::Serialize + serde::de::DeserializeOwned>(object: &mut Arc<K>, patch: Value) {
    *object = Arc::new(patched(&**object, &patch));
}

#[test]
fn a_cluster_is_converged_only_when_nothing_is_left_to_reach_a_machine() {
    assert!(state(&converged(), "Converged").is_true());
    type Edit = fn(&mut Observed);
    let edits: [(Edit, &str, &str); 11] = [
        (
            |it| {
                it.sets = vec![group(
                    "set",
                    controlled_by("MachineDeployment", "web"),
                    json!({"observedGeneration": 1}),
                )];
                change(
                    &mut it.sets[0],
                    json!({"spec": {"template": {"metadata": {"labels": {"new": "label"}}}}}),
                );
            },
            "Progressing",
            "has not reached all its Machines",
        ),
        (|it| it.pools = vec![idle_pool("False")], "Progressing", "infrastructure of MachinePool"),
        (|it| change(&mut it.deployments[0], json!({"metadata": {"generation": 2}})), "Progressing", "web"),
        (|it| it.deployments[0] = deployment(&[since("RollingOut", "True", "R", 0)]), "RollingOut", "web"),
        (
            |it| it.machines[1] = worker("b", &[since("UpToDate", "False", "R", 0)]),
            "Progressing",
            "Machine b",
        ),
        (
            |it| it.machines[1] = worker("b", &[since("Ready", "False", "R", 0)]),
            "MachinesNotReady",
            "Machine b",
        ),
        (|it| it.machines[1] = deleted(&it.machines[1], 0), "MachinesNotReady", "Machine b"),
        (
            |it| change(&mut it.machines[1], json!({"metadata": {"generation": 2}})),
            "Progressing",
            "Machine b",
        ),
        (
            |it| it.sets = vec![group("new", controlled_by("MachineDeployment", "web"), json!({}))],
            "Progressing",
            "new",
        ),
        (
            |it| change(&mut it.deployments[0], json!({"status": {"replicas": 2}})),
            "Progressing",
            "2 of 3 replicas",
        ),
        (
            |it| {
                let reports_no_rollout = json!({"spec": {"version": "v1.34.0"}, "status": {"initialized": true, "version": "v1.33.0"}});
                it.control_plane =
                    Some(ExternalLookup::example("Plane", Contract::V1Beta1, reports_no_rollout));
            },
            "Progressing",
            "still runs v1.33.0",
        ),
    ];
    for (edit, reason, words) in edits {
        let mut observed = converged();
        edit(&mut observed);
        let state = state(&observed, "Converged");
        assert!(state.status == ConditionStatus::False && state.reason == reason, "{words}: {state:?}");
        assert!(state.message.contains(words), "{words}: {state:?}");
    }
}

#[test]
fn stand_alone_machines_and_pools_that_their_provider_scales_converge() {
    let mut observed = converged();
    let ready = ["Ready", "Available"].map(|r#type| since(r#type, "True", "R", 0));
    observed.machines.push(machine("alone", json!({})));
    change(&mut observed.machines[3], json!({"status": {"observedGeneration": 1, "conditions": ready}}));
    observed.pools = vec![idle_pool("True")];
    assert_eq!(state(&observed, "Converged"), ConditionState::yes("Converged"));
}

#[test]
fn a_paused_cluster_does_not_claim_to_be_converged() {
    let mut cluster = (*converged().cluster).clone();
    let observed_at = ObservedAt::new(&cluster.metadata, now());
    ClusterController::while_paused(&mut cluster, observed_at);
    assert_eq!(cluster.status.conditions.state("Converged").status, ConditionStatus::Unknown);
}

#[test]
fn a_drain_is_reported_once_when_it_stalls_and_no_longer_when_it_ends() {
    let mut observed = converged();
    observed.machines[0] = deleted(&worker("a", &[since("Deleting", "True", "DrainingNode", 29)]), 29);
    let waiting = whole_plan(&observed);
    assert_eq!(
        (waiting.object.status.conditions.get("Stalled"), waiting.requeue_at),
        (None, Some(now() + MINUTE))
    );

    observed.now += MINUTE;
    let stalled = whole_plan(&observed);
    let events =
        Vec::from_iter(stalled.events.iter().map(|it| (it.is_warning, it.reason, it.message.as_str())));
    assert_eq!(events, [(true, "DrainStalled", "Cluster demo: The drain of Machine a has stalled: why")]);
    observed.cluster = Arc::new(stalled.object);
    assert_eq!(whole_plan(&observed).events, []);

    observed.machines.remove(0);
    assert_eq!(whole_plan(&observed).object.status.conditions.get("Stalled"), None);
}

#[test]
fn a_rollout_stalls_unless_it_makes_progress_or_waits_for_its_user() {
    type Edit = fn(&mut Observed);
    let edits: [(Edit, bool); 8] = [
        (
            |it| {
                let upgrading = json!({"spec": {"version": "v1.34.0"}, "status": {"initialized": true, "version": "v1.33.0"}});
                it.control_plane = Some(ExternalLookup::example("Plane", Contract::V1Beta1, upgrading));
            },
            false,
        ),
        (|_| {}, true),
        (|it| it.machines[1] = worker("new", &[since("Available", "True", "R", 10)]), false),
        (|it| it.machines[1] = worker("updated", &[since("UpToDate", "True", "R", 10)]), false),
        (|it| it.machines[0] = deleted(&it.machines[0], 10), false),
        // A new Machine that has failed is being remediated.
        (|it| it.machines[1] = deleted(&worker("new", &[since("Available", "False", "R", 5)]), 1), true),
        (|it| change(&mut it.deployments[0], json!({"spec": {"paused": true}})), false),
        (
            |it| {
                let observed_at = ObservedAt::new(&it.cluster.metadata, now() - MINUTE);
                edit(it).status.conditions.set("Paused", ConditionState::no("NotPaused"), observed_at);
            },
            false,
        ),
    ];
    for (number, (edit, is_stalled)) in edits.into_iter().enumerate() {
        let mut observed = converged();
        observed.deployments[0] = deployment(&[since("RollingOut", "True", "R", 60)]);
        observed.machines[0] = worker("old", &[since("UpToDate", "False", "R", 60)]);
        edit(&mut observed);
        assert_eq!(state(&observed, "Stalled").reason == "RolloutStalled", is_stalled, "edit {number}");
    }
}

#[test]
fn a_deletion_stalls_when_no_step_has_begun_for_too_long() {
    let mut observed = converged();
    edit(&mut observed).metadata.deletion_timestamp = Some(Time(now() - MINUTE * 60));
    (observed.machines, observed.deployments, observed.control_plane) =
        (Vec::new(), Vec::new(), absent("Plane"));
    assert!(!state(&observed, "Stalled").is_true(), "the infrastructure is only now deleted");
    for (minutes_ago, is_stalled) in [(5, false), (35, true)] {
        let Some(ExternalLookup::Found(infrastructure)) = &mut observed.infrastructure else { panic!() };
        infrastructure.metadata.deletion_timestamp = Some(Time(now() - MINUTE * minutes_ago));
        assert_eq!(state(&observed, "Stalled").reason == "DeletionStalled", is_stalled);
    }
}

#[test]
fn the_first_certificate_to_expire_is_named_and_survives_a_restart() {
    let mut observed = converged();
    let days = |count: i32| Some(now() + MINUTE * 1440 * count);
    observed.certificate_expiries =
        Some(CertificateExpiries { authority: days(3650), kubeconfig: days(300) });
    change(&mut observed.machines[0], json!({"status": {"certificatesExpiryDate": days(31)}}));
    let plan = whole_plan(&observed);
    let reported = plan.object.status.conditions.state("CertificatesExpiring");
    assert_eq!(reported.message, "The first certificate to expire is machines, on 2026-02-01");
    assert_eq!((reported.is_true(), plan.requeue_at), (false, days(1)));

    observed.now = days(1).unwrap();
    observed.cluster = Arc::new(whole_plan(&observed).object);
    observed.certificate_expiries = None;
    assert!(state(&observed, "CertificatesExpiring").is_true());
}

#[test]
fn the_stall_clock_runs_only_while_a_rollout_is_permitted_and_a_wait_does_not_end_a_stall() {
    let rolling = |waiting: Value| {
        let mut observed = converged();
        observed.deployments = vec![deployment(&[since("RollingOut", "True", "RollingOut", 600), waiting])];
        observed
    };
    let is_stalled = |observed: &Observed| state(observed, "Stalled").is_true();
    assert!(!is_stalled(&rolling(since("RolloutWaiting", "True", "OutsideWindow", 590))));
    assert!(!is_stalled(&rolling(since("RolloutWaiting", "False", "NotWaiting", 5))));
    let stalled = rolling(since("RolloutWaiting", "False", "NotWaiting", 60));
    assert!(is_stalled(&stalled));

    let mut halted = rolling(since("RolloutWaiting", "True", "Halted", 0));
    halted.cluster = Arc::new(whole_plan(&stalled).object);
    halted.now += MINUTE;
    assert!(is_stalled(&halted));
    halted.machines.push(worker("new", &[since("Available", "True", "R", -1)]));
    assert!(!is_stalled(&halted));
}
