//! The planner, run against a model.

mod building;
mod kubeadm_kind;
mod lifecycle;
mod membership;
mod property;
mod remediation;
mod reporting;
mod rollouts;
mod site;
mod upgrades;
mod world;

use serde_json::json;

use self::world::World;
use crate::api::conditions::Truth;

/// A named row of a table changes the world with this.
type Change = fn(&mut World);

#[track_caller]
fn assert_says(world: &World, r#type: &str, status: Truth, words: &str) {
    let verdict = world.condition(r#type);
    assert!(
        verdict.status == status && verdict.message.contains(words),
        "{type} lacks {words:?}: {verdict:?}"
    );
}

fn first_machine(world: &World) -> String {
    world.ids("Machine").remove(0)
}

fn name(id: &str) -> &str {
    id.strip_prefix("Machine/").unwrap()
}

/// The verbs of the writes that change which Machines and members there are.
fn changes(log: &[String]) -> Vec<&str> {
    let is_change = |write: &&String| {
        ["apply Host", "delete Machine", "move-leader", "remove"].iter().any(|start| write.starts_with(start))
    };
    let verbs = log.iter().filter(is_change).map(|write| write.split(' ').next().unwrap());
    verbs.map(|verb| if verb == "apply" { "add" } else { verb }).collect()
}

fn use_external_etcd(world: &mut World) {
    let external =
        json!({"endpoints": ["https://127.0.0.1:2379"], "caFile": "a", "certFile": "b", "keyFile": "c"});
    world.edit_spec(
        json!({"bootstrap": {"spec": {"clusterConfiguration": {"etcd": {"external": external}}}}}),
    );
}

/// A Secret as a user makes it: no label, annotation or owner.
fn supply(world: &mut World, id: &str, like: &str) {
    world.add(id, json!({"data": World::running(1).objects[like]["data"]}));
}
