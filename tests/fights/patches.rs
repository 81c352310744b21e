//! Merge patches that someone keeps undoing, with a controller in this process so that its waits are short.

use std::sync::Arc;
use std::time::Duration;

use capstan_api::conditions::{ConditionState, Conditions, ObservedAt};
use capstan_api::{Cluster, Key, MetaExt, ObjectMeta};
use capstan_controllers::shared::{Controller, ControllerGroup};
use capstan_runtime::{
    ApiClient, Backoff, Cache, FieldConflict, Manager, Plan, ReconcileError, ReconcileOptions, View, Write,
};
use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use super::rival::{RIVAL, Rival};
use super::{conflict_events, writes_to};
use crate::support::fixtures::apply_cluster;
use crate::support::{Test, eventually};
use crate::topology::CLUSTER;

/// Keeps a label, a finalizer and a condition on a Cluster. The annotation `wish` is copied to a label, and names a
/// ConfigMap to make.
struct Keeper;

impl Controller for Keeper {
    type Object = Cluster;
    const NAME: &'static str = "keeper";

    async fn reconcile(&self, view: &View, cluster: &Arc<Cluster>) -> Result<Plan<Cluster>, ReconcileError> {
        let mut plan = Plan::new(&**cluster);
        plan.object.metadata.set_label("kept", "ours");
        plan.object.metadata.add_finalizer("example.com/guard");
        plan.object.status.conditions.set(
            "Kept",
            ConditionState::yes("Kept"),
            ObservedAt::new(&cluster.metadata, view.now()),
        );
        if let Some(wish) = cluster.metadata.annotation("wish") {
            plan.object.metadata.set_label("wish", wish);
            let key = cluster.metadata.key().sibling(wish);
            if view.metadata::<ConfigMap>(&key).await?.is_none() {
                let metadata = ObjectMeta {
                    name: Some(key.name),
                    namespace: Some(key.namespace),
                    ..ObjectMeta::default()
                };
                plan.write(Write::create(&ConfigMap { metadata, ..ConfigMap::default() }));
            }
        }
        Ok(plan)
    }

    fn conditions(cluster: &mut Cluster) -> &mut Conditions {
        &mut cluster.status.conditions
    }

    fn cluster_name(cluster: &Cluster) -> Option<&str> {
        Some(cluster.metadata.name())
    }
}

struct Bench {
    test: Test,
    cache: Cache,
    runtime: Runtime,
}

impl Bench {
    fn new(first_wait: Duration) -> Self {
        let (test, runtime) = (Test::prepare("", &[]), Runtime::new().unwrap());
        apply_cluster(&test, "demo", json!({"paused": false}));
        let (server, _) = runtime.block_on(ApiClient::locate(Some(&test.manager.kubeconfig), None)).unwrap();
        let cache = Cache::new(server, &test.namespace);
        let backoff = Backoff { first: first_wait, longest: first_wait * 2 };
        let mut controllers = ControllerGroup::new(Manager::new(
            &cache,
            ReconcileOptions { field_backoff: backoff, ..ReconcileOptions::default() },
        ));
        controllers.add(Keeper, 1.try_into().unwrap());
        runtime.spawn(controllers.manager.run(std::future::pending()));
        test.wait_condition(CLUSTER, "Kept", "True");
        Self { test, cache, runtime }
    }

    #[track_caller]
    fn wait_for_conflicts(&self, expected: &str) {
        eventually(|| {
            let conflicts =
                View::new(&self.cache, Arc::new(|| ())).conflicts(&Key::new(&self.test.namespace, "demo"));
            let summary = FieldConflict::summary(&conflicts);
            (summary == expected).then_some(()).ok_or(format!("{expected:?}, not {summary:?}"))
        });
    }

    fn wish(&self, name: &str) {
        self.test.patch(CLUSTER, json!({"metadata": {"annotations": {"wish": name}}}));
    }

    fn finish(self) {
        drop(self.runtime);
        self.test.finish();
    }
}

#[test]
fn a_contested_label_holds_nothing_else_up_and_its_conflict_ends_with_the_fight() {
    let bench = Bench::new(Duration::from_secs(2));
    let test = &bench.test;
    let rival =
        Rival::rewriting(test, CLUSTER, |cluster| cluster["metadata"]["labels"]["kept"] = "theirs".into());
    bench.wait_for_conflicts(&format!(
        r#"* Cluster demo: field manager "{RIVAL}" keeps reverting metadata.labels.kept"#
    ));
    bench.wish("granted");
    test.wait_field(CLUSTER, "/metadata/labels/wish", "granted");
    test.wait("ConfigMap/granted", |_| true);

    drop(rival);
    test.wait_field(CLUSTER, "/metadata/labels/kept", "ours");
    bench.wait_for_conflicts("");
    assert!(writes_to(test, CLUSTER) <= 10, "{:#?}", test.writes());
    assert_eq!(conflict_events(test).len(), 1);
    bench.finish();
}

#[test]
fn nothing_is_made_while_the_finalizer_that_guards_it_is_held_back() {
    let bench = Bench::new(Duration::from_secs(600));
    let test = &bench.test;
    let rival = Rival::rewriting(test, CLUSTER, |cluster| cluster["metadata"]["finalizers"] = json!([]));
    bench.wait_for_conflicts("* Cluster demo: an unknown field manager keeps reverting metadata.finalizers");
    drop(rival);
    bench.wish("orphan");
    // The status is the last thing that a reconcile writes.
    test.patch(CLUSTER, json!({"spec": {"paused": null, "clusterNetwork": {"apiServerPort": 443}}}));
    test.wait_condition(CLUSTER, "Kept", "True");
    assert_eq!(test.try_get("ConfigMap/orphan"), None);
    bench.finish();
}

#[test]
fn a_status_that_someone_keeps_wiping_is_left_alone() {
    let bench = Bench::new(Duration::from_secs(600));
    let test = &bench.test;
    let wipe = |status: &mut Value| status["status"] = json!({"phase": "Unknown"});
    let rival = Rival::rewriting(test, &format!("{CLUSTER}/status"), wipe);
    bench.wait_for_conflicts(&format!(r#"* Cluster demo: field manager "{RIVAL}" keeps reverting status"#));
    drop(rival);
    bench.wish("granted");
    test.wait_field(CLUSTER, "/metadata/labels/wish", "granted");
    assert_eq!(test.get(CLUSTER)["status"], json!({"phase": "Unknown"}));
    bench.finish();
}
