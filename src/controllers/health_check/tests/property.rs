//! Random histories, with two health checks that overlap.

use capstan_api::names::annotation;
use rand::prelude::*;
use serde_json::json;

use super::world::{CHECK, SETTLE, STARTUP, World};

fn is_ready(world: &World, name: &str) -> bool {
    let node = world.objects.get(&format!("Node/{name}"));
    node.is_some_and(|node| node["status"]["conditions"][0]["status"] == "True")
}

fn disturb(world: &mut World, random: &mut StdRng) {
    let (machines, nodes) = (world.names("Machine"), world.names("Node"));
    let machine = machines.choose(random).unwrap();
    match (random.random_range(0..12), nodes.choose(random)) {
        (0..=2, Some(node)) => {
            world.set_node_ready(node, ["True", "False", "Unknown"].choose(random).unwrap())
        }
        (3, Some(node)) => _ = world.objects.remove(&format!("Node/{node}")),
        (4, _) => nodes
            .iter()
            .filter(|_| random.random_bool(0.8))
            .for_each(|node| world.set_node_ready(node, "Unknown")),
        (5 | 6, _) if world.machine(machine).status.node_ref.is_none() => world.join(machine),
        (7, _) => world.connected_since = world.connected_since.map_or(Ok(world.now), |_| Err(world.now)),
        (8, _) => {
            let value = random.random_bool(0.3).then_some("");
            world.annotate(&format!("Machine/{machine}"), annotation::SKIP_REMEDIATION, value);
        }
        _ if world.connected_since.is_ok() => _ = world.replace(),
        _ => {}
    }
}

fn run(seed: u64) {
    let random = &mut StdRng::seed_from_u64(seed);
    let mut world = World::new(random.random_range(1..5));
    world.add_check("other", json!({"matchLabels": {"set": "b"}}));
    world.add_running("b", random.random_range(1..4));
    if random.random_bool(0.3) {
        world.edit(CHECK, json!({"spec": {"remediation": {"triggerIf": {"unhealthyLessThanOrEqualTo": 2}}}}));
        world.annotate(CHECK, annotation::REPAIR_ONE_AT_A_TIME, "true");
    }
    for _ in 0..40 {
        disturb(&mut world, random);
        let before = world.marked();
        let marked = world.advance(*[1, 20, 200, 700].choose(random).unwrap());
        let is_settled =
            world.connected_since.is_ok_and(|since| world.now.duration_since(since).as_secs() >= SETTLE);
        for name in &marked {
            assert!(is_settled || before.contains(name), "seed {seed}: {name} is marked on missing data");
            assert!(
                world.connected_since.is_err() || !is_ready(&world, name),
                "seed {seed}: {name} is healthy"
            );
        }
        // Reconciling again must write nothing. Otherwise the planner has failed to ask for a requeue.
        let writes = world.writes;
        world.advance(0);
        assert_eq!(world.writes, writes, "seed {seed}");
        if is_settled && world.requeue_at.is_none() {
            assert_eq!(world.clone().restart(), 0, "seed {seed}");
        }
    }

    world.connected_since = Ok(world.now);
    for name in world.names("Machine") {
        world.annotate(&format!("Machine/{name}"), annotation::SKIP_REMEDIATION, None::<&str>);
    }
    for _ in 0..30 {
        world.replace().iter().for_each(|name| world.join(name));
        world.advance(STARTUP);
    }
    let unhealthy: Vec<String> =
        world.names("Machine").into_iter().filter(|name| !is_ready(&world, name)).collect();
    assert!(
        unhealthy.is_empty(),
        "seed {seed}: {unhealthy:?} are never replaced: {:?}",
        world.remediation_held()
    );
    for object in world.objects.values() {
        let records =
            [annotation::REPAIRS, annotation::OUTAGE].map(|key| &object["metadata"]["annotations"][key]);
        assert!(records.iter().all(|record| record.is_null()), "seed {seed}: {records:?}");
    }
}

#[test]
fn no_healthy_machine_is_marked_and_the_cluster_heals_once_replacements_work() {
    (0..12).for_each(run);
}

mod long {
    #[test]
    #[ignore = "takes minutes"]
    fn no_healthy_machine_is_marked_in_many_more_histories() {
        (12..300).for_each(super::run);
    }
}
