//! What blocks a deployment, and how it behaves on adoption, restore and deletion.

use capstan_api::names::label;
use capstan_api::{MetaExt, Time};
use capstan_extensions::QueryError;
use capstan_runtime::{Verb, Wait, WaitingFor};
use serde_json::json;

use super::world::{World, rolling_update, template};
use crate::fixtures::{PlanStep, patched, steps, take_over_hold};
use crate::shared::in_place::Method;

fn writes(world: &World) -> Vec<String> {
    steps(&world.plan()).into_iter().map(PlanStep::without_name).collect()
}

#[test]
fn a_blocked_deployment_says_why_and_changes_no_machine() {
    type Change = fn(&mut World);
    let cases: [(Change, &str, &str); 6] = [
        (|world| world.has_template = false, "TemplateUnusable", "HostTemplate b does not exist"),
        (|world| world.edit(rolling_update(0, "0%")), "InvalidSpec", "must not be 0 while maxSurge is 0"),
        (|world| world.edit(rolling_update("many", 1)), "InvalidSpec", "maxSurge"),
        (|world| world.edit(json!({"selector": {"matchLabels": {"role": "db"}}})), "InvalidSpec", "role=db"),
        (|world| world.cluster = None, "ClusterDoesNotExist", "Cluster demo"),
        (
            |world| world.cluster.as_mut().unwrap().metadata.deletion_timestamp = Some(Time(world.now)),
            "ClusterDeleting",
            "Cluster demo",
        ),
    ];
    for (change, reason, text) in cases {
        let mut world = World::running(3, rolling_update(0, 3));
        let (working, machines) = (world.clone(), world.machines.clone());
        world.edit(template("b"));
        change(&mut world);
        world.converge();
        let state = world.condition("ReconcileBlocked");
        assert!(state.reason == reason && state.message.contains(text), "{state:?}");
        assert_eq!((world.sizes(), &world.machines), (vec![3], &machines), "{reason}");

        (world.deployment.spec, world.cluster, world.has_template) =
            (working.deployment.spec, working.cluster, true);
        world.reconcile();
        assert_eq!(world.deployment.status.conditions.get("ReconcileBlocked"), None);
    }
}

fn stop_extension(world: &mut World) {
    let failure = QueryError::Failed(Wait::new(WaitingFor::Extension, "The extension is down"));
    world.methods.insert(world.sets[0].metadata.name().to_owned(), Method::Undecided(failure));
}

#[test]
fn a_replica_that_a_rollout_has_freed_does_not_go_back_to_the_old_template_while_an_extension_is_down() {
    // A manager may stop after the first of the two writes that begin a rollout.
    for (writes, sizes) in [(1, [4, 0]), (2, [3, 1])] {
        let mut world = World::running(4, rolling_update(0, 1));
        world.edit(template("b"));
        world.plan().writes().take(writes).for_each(|write| world.carry_out(write));
        stop_extension(&mut world);
        world.converge();
        assert_eq!(world.sizes(), sizes);
        assert_eq!([world.made_from("a").len(), world.made_from("b").len()], sizes);
        assert_eq!(world.condition("ReconcileBlocked").reason, "ExtensionFailed");

        world.methods.clear();
        world.converge();
        assert_eq!(world.made_from("b").len(), 4);
    }
}

#[test]
fn a_deployment_is_scaled_from_its_old_template_while_an_extension_is_down() {
    let mut world = World::running(4, rolling_update(0, 2));
    stop_extension(&mut world);
    world.edit(template("b"));
    for replicas in [5, 2, 6] {
        world.edit(json!({"replicas": replicas}));
        world.converge();
        assert_eq!((world.sizes(), world.made_from("a").len()), (vec![replicas], replicas));
    }
}

#[test]
fn a_scale_up_that_had_to_wait_for_a_drain_is_finished_while_an_extension_is_down() {
    let mut world = World::running(4, rolling_update(0, 2));
    stop_extension(&mut world);
    world.edit(template("b"));
    for replicas in [2, 3] {
        world.edit(json!({"replicas": replicas}));
        world.settle();
    }
    world.converge();
    assert_eq!(world.sizes(), [3]);
}

#[test]
fn after_a_restore_sets_are_adopted_by_name_and_nothing_is_made_or_deleted() {
    for keeps_owners in [true, false] {
        let mut world = World::running(2, json!({}));
        let machines = world.machines.clone();
        world.deployment.metadata.uid = Some("restored".to_owned());
        world.deployment.status = Default::default();
        if !keeps_owners {
            world.sets[0].metadata.owner_references = None;
        }
        // Its selector matches too, but the label has another name.
        let mut neighbours = world.sets[0].clone();
        (neighbours.metadata.name, neighbours.metadata.owner_references) = (Some("theirs".to_owned()), None);
        neighbours.metadata.set_label(label::DEPLOYMENT_NAME, "neighbour");
        neighbours.spec.replicas = Some(0);
        world.sets.push(neighbours.clone());

        assert_eq!(writes(&world)[0], "patch MachineSet");
        world.converge();
        assert_eq!(world.sets[0].metadata.controller().unwrap().uid, "restored");
        assert_eq!((&world.sets[1..], &world.machines), (&[neighbours][..], &machines));
    }
}

#[test]
fn a_set_that_two_selectors_match_is_left_alone() {
    let mut world = World::running(2, json!({}));
    let orphan = json!({"metadata": {"ownerReferences": null, "labels": {label::DEPLOYMENT_NAME: null}}});
    world.sets[0] = patched(&world.sets[0], &orphan);
    assert_eq!(writes(&world), ["patch MachineSet", "apply MachineSet"]);

    world.other_deployments.push(patched(&world.deployment, &json!({"metadata": {"name": "rival"}})));
    assert_eq!(writes(&world), [""; 0]);
    world.reconcile();
    assert!(world.condition("ReconcileBlocked").message.contains("MachineDeployment rival"));
}

#[test]
fn deletion_takes_the_sets_first_unless_they_are_to_be_orphaned() {
    let mut world = World::running(2, json!({}));
    world.deployment.metadata.deletion_timestamp = Some(Time(world.now));
    assert_eq!(writes(&world), ["delete MachineSet"]);
    assert_eq!(world.plan().object.metadata, world.deployment.metadata);

    let mut orphaning = world.clone();
    orphaning.deployment.metadata.add_finalizer("orphan");
    world.sets.clear();
    for (world, left) in [(orphaning, json!(["orphan"])), (world, json!([]))] {
        assert_eq!(writes(&world), ["confirm-none MachineSet"]);
        assert_eq!(json!(world.plan().object.metadata.finalizers), left);
    }
}

#[test]
fn a_shorter_drain_reaches_a_set_that_is_being_deleted() {
    let mut world = World::running(2, json!({}));
    world.deployment.metadata.deletion_timestamp = Some(Time(world.now));
    world.sets[0].metadata.deletion_timestamp = Some(Time(world.now));
    world.edit(json!({"template": {"spec": {"deletion": {"nodeDrainTimeoutSeconds": 1}}}}));
    world.reconcile();
    assert_eq!(world.sets[0].spec.template.spec.deletion.node_drain_timeout_seconds, Some(1));
    assert_eq!(writes(&world), [""; 0]);
}

#[test]
fn in_a_held_cluster_a_deployment_scales_but_neither_starts_nor_continues_a_rollout() {
    let hold = |mut world: World| {
        world.cluster = patched(&world.cluster, &take_over_hold());
        world
    };
    let mut growing = hold(World::running(2, json!({})));
    growing.edit(json!({"replicas": 3}));
    growing.converge();
    assert_eq!(growing.sizes(), [3]);
    growing.edit(json!({"replicas": 1}));
    assert_eq!(writes(&growing), [""; 0], "a scale-down must be possible to take back");

    let mut rolling = World::running(2, rolling_update(1, 1));
    rolling.edit(template("b"));
    for _ in 0..2 {
        assert!(!writes(&rolling).is_empty());
        assert_eq!(writes(&hold(rolling.clone())), [""; 0]);
        rolling.reconcile();
        rolling.settle();
        (0..rolling.machines.len()).for_each(|at| rolling.set_health(at, true));
        rolling.finish_deletions();
        (0..rolling.sets.len()).for_each(|at| while rolling.step_set(at) {});
    }
}

#[test]
fn a_deployment_that_is_restored_in_mid_rollout_waits_for_both_its_sets() {
    let mut whole = World::running(3, json!({}));
    whole.edit(template("b"));
    whole.settle();
    assert_eq!(whole.sizes(), [3, 1]);
    whole.deployment.status = Default::default();
    for back in [0..0, 0..1, 1..2] {
        let mut world = whole.clone();
        world.sets = whole.sets[back].to_vec();
        world.reconcile();
        assert_eq!((writes(&world), &*world.condition("ReconcileBlocked").reason), (Vec::new(), "Restoring"));
    }
    whole.converge();
    assert_eq!(whole.sizes(), [3]);
}

#[test]
fn neither_an_adoption_nor_the_deletion_of_an_empty_set_blocks_scaling() {
    let mut world = World::running(2, json!({}));
    let mut empty = world.sets[0].clone();
    (empty.metadata.name, empty.spec.replicas) = (Some("empty".to_owned()), Some(0));
    empty.metadata.set_annotation("machinedeployment.clusters.x-k8s.io/revision", "0");
    world.sets.insert(0, empty);
    world.edit(json!({"replicas": 3}));
    let chains = |world: &World| {
        let verbs = |write: &capstan_runtime::Write| {
            let checks = write
                .preconditions
                .iter()
                .map(|check| check.to_string().split(' ').next().unwrap().to_owned());
            Vec::from_iter(checks.chain([write.verb_name().to_owned()]))
        };
        Vec::from_iter(world.plan().chains.iter().map(|chain| Vec::from_iter(chain.iter().flat_map(verbs))))
    };
    assert_eq!(chains(&world), [vec!["apply"], vec!["confirm-none", "delete"]]);

    world.sets.remove(0);
    world.sets[0].metadata.owner_references = None;
    assert_eq!(chains(&world), [["patch"], ["apply"]]);
}

#[test]
fn the_cluster_adopts_a_template_that_no_set_uses() {
    for (spec, expected) in
        [(json!({"paused": true}), true), (rolling_update(0, "0%"), true), (json!({}), false)]
    {
        let mut world = World::running(2, json!({}));
        world.edit(spec.clone());
        world.edit(template("b"));
        world.is_template_owned = false;
        let plan = world.plan();
        let adoption = plan.writes().find(|write| write.kind.name == "HostTemplate");
        assert_eq!(adoption.is_some(), expected, "{spec}");
        if let Some(adoption) = adoption {
            let Verb::Patch { body, .. } = &adoption.verb else { panic!("{adoption}") };
            let owner = &body["metadata"]["ownerReferences"][0];
            assert_eq!([&owner["kind"], &owner["uid"]], ["Cluster", "demo"]);
        }
        world.is_template_owned = true;
        assert!(!writes(&world).contains(&"patch HostTemplate".to_owned()));
    }
}
