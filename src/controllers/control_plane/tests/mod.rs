//! Tests of the planner, against a model of the management and workload clusters.

mod building;
mod certificates;
mod deletion;
mod kubeadm_kind;
mod late_joins;
mod lifecycle;
mod membership;
mod property;
mod remediation;
mod reporting;
mod restores;
mod rollouts;
mod upgrades;
mod waiting;
mod workload;
mod world;

use capstan_api::conditions::ConditionStatus;
use serde_json::{Value, json};

use self::world::World;

const CA: &str = "Secret/demo-ca";

/// How one row of a table-driven test changes the world.
type Change = fn(&mut World);

#[track_caller]
fn assert_says(world: &World, r#type: &str, status: ConditionStatus, words: &str) {
    let state = world.condition(r#type);
    assert!(state.status == status && state.message.contains(words), "{type} lacks {words:?}: {state:?}");
}

fn first_machine(world: &World) -> String {
    world.ids("Machine").remove(0)
}

fn name(id: &str) -> &str {
    id.strip_prefix("Machine/").unwrap()
}

/// The verbs of the writes that change which Machines there are, and which of them have members.
fn changes(log: &[String]) -> Vec<&str> {
    let is_change = |write: &&String| {
        ["apply Host", "delete Machine", "move-leader", "remove"].iter().any(|start| write.starts_with(start))
    };
    let log = log.iter().filter(|write| !write.ends_with("placeholder"));
    let verbs = log.filter(is_change).map(|write| write.split(' ').next().unwrap());
    verbs.map(|verb| if verb == "apply" { "add" } else { verb }).collect()
}

fn use_external_etcd(world: &mut World) {
    let external =
        json!({"endpoints": ["https://127.0.0.1:2379"], "caFile": "a", "certFile": "b", "keyFile": "c"});
    world.edit_spec(
        json!({"bootstrap": {"spec": {"clusterConfiguration": {"etcd": {"external": external}}}}}),
    );
}

/// Adds a Secret as a user would, with no label, annotation or owner. Its data is copied from the generated Secret
/// `like`.
fn supply(world: &mut World, id: &str, like: &str) {
    world.add(id, json!({"data": World::running(1).objects[like]["data"]}));
}

fn add_foreign_machine(world: &mut World, name: &str, labels: Value) {
    world.add(
        &format!("Machine/{name}"),
        json!({"metadata": {"labels": labels}, "spec": {"clusterName": "demo"}}),
    );
}

/// Makes the cluster's etcd external, and supplies its Secrets.
fn supply_external_etcd(world: &mut World) {
    use_external_etcd(world);
    let data = World::running(1).objects["Secret/demo-etcd"]["data"].clone();
    for id in ["Secret/demo-etcd", "Secret/demo-apiserver-etcd-client"] {
        world.add(id, json!({"data": data}));
    }
}

/// kubeadm then adds each member as a voter.
fn turn_learners_off(world: &mut World) {
    let gates = json!({"featureGates": {"EtcdLearnerMode": false}});
    world.edit_spec(json!({"bootstrap": {"spec": {"clusterConfiguration": gates}}}));
    world.workload.skips_learning = true;
}
