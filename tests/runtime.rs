mod memory;
mod namespaces;
mod postponing;
mod refusals;
mod tasks;
mod watches;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use capstan_api::conditions::{ConditionState, Conditions, ObservedAt};
use capstan_api::{MetaExt, ObjectMeta, Resource};
use capstan_controllers::shared::{Controller, ControllerGroup};
use capstan_runtime::{
    ApiClient, Backoff, Cache, Manager, Plan, ReconcileError, ReconcileOptions, View, Wait, WaitingFor, Write,
};
use k8s_openapi::api::core::v1::ConfigMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::machine::running_machine;
use crate::support::fixtures::{apply_cluster, hosted_cluster};
use crate::support::provider::GROUP;
use crate::support::{Test, condition, eventually};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct InfraMachine {
    metadata: ObjectMeta,
    #[serde(default)]
    status: Status,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Status {
    conditions: Conditions,
}

capstan_api::resource!(InfraMachine, GROUP, "v1", "inframachines");

/// A cache in the test's own process, with the manager's credentials.
struct Reader {
    cache: Cache,
    runtime: tokio::runtime::Runtime,
}

impl Reader {
    fn of(test: &Test) -> Self {
        Self::watching(test, &test.namespace)
    }

    fn watching(test: &Test, namespace: &str) -> Self {
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let (server, _) = runtime.block_on(ApiClient::locate(Some(&test.manager.kubeconfig), None)).unwrap();
        Self { cache: Cache::new(server, namespace), runtime }
    }

    fn view(&self) -> View {
        View::new(&self.cache, Arc::new(|| {}))
    }

    fn sync<K: Resource>(&self) -> Result<(), String> {
        self.runtime.block_on(self.view().sync::<K>()).map_err(|wait| wait.message)
    }
}

/// Behaves as the object's name says, and counts its reconciles.
struct Moody(Arc<Mutex<HashMap<String, u32>>>);

impl Controller for Moody {
    type Object = InfraMachine;
    const NAME: &'static str = "moody";

    async fn reconcile(
        &self,
        view: &View,
        object: &Arc<InfraMachine>,
    ) -> Result<Plan<InfraMachine>, ReconcileError> {
        let name = object.metadata.name();
        let count = *self.0.lock().entry(name.to_owned()).and_modify(|count| *count += 1).or_insert(1);
        let (mut plan, mut seen) = (Plan::new(&**object), ConditionState::yes("Seen"));
        plan.may_postpone_status = name != "works";
        match name {
            "busy" => {
                seen = seen.with_message(view.now().to_string());
                plan.requeue_at(view.now() + Duration::from_millis(20));
            }
            "announces" => plan.condition_warning("Seen", "It has been seen"),
            "retries" if count == 1 => {
                return Err(Wait::new(WaitingFor::FreshCache, "A race was lost").into());
            }
            "panics" => panic!("on purpose"),
            "hangs" => std::future::pending().await,
            "blind" => return Err(Wait::new(WaitingFor::ReadableObject, "Widget cannot be watched").into()),
            "miswrites" => {
                let metadata = ObjectMeta { name: Some("Not_A_Name".to_owned()), ..object.metadata.clone() };
                plan.write(Write::create(&ConfigMap { metadata, ..ConfigMap::default() }));
                plan.object.metadata.add_finalizer("example.com/early");
                plan.object.metadata.remove_finalizer("example.com/guard");
            }
            _ => {}
        }
        plan.object.status.conditions.set("Seen", seen, ObservedAt::new(&object.metadata, view.now()));
        Ok(plan)
    }

    fn conditions(object: &mut InfraMachine) -> &mut Conditions {
        &mut object.status.conditions
    }
}

#[test]
fn a_panic_a_hang_or_a_refused_write_affects_that_object_alone() {
    let test = Test::prepare("", &[]);
    for name in ["hangs", "panics", "miswrites", "blind", "works"] {
        test.provide(&format!("InfraMachine/{name}"), json!({}));
    }
    test.patch("InfraMachine/miswrites", json!({"metadata": {"finalizers": ["example.com/guard"]}}));
    let passes = Arc::default();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    runtime.block_on(async {
        let (server, _) = ApiClient::locate(Some(&test.manager.kubeconfig), None).await.unwrap();
        let backoff = Backoff { first: Duration::from_millis(10), longest: Duration::from_millis(200) };
        let pacing =
            ReconcileOptions { time_limit: Duration::from_secs(2), backoff, ..ReconcileOptions::default() };
        let mut controllers =
            ControllerGroup::new(Manager::new(&Cache::new(server, &test.namespace), pacing));
        controllers.add(Moody(Arc::clone(&passes)), 2.try_into().unwrap());
        tokio::spawn(controllers.manager.run(std::future::pending()));
    });

    test.wait_condition("InfraMachine/works", "Seen", "True");
    test.wait_condition("InfraMachine/blind", "ReconcileBlocked", "True");
    for name in ["hangs", "panics", "miswrites"] {
        eventually(|| {
            (passes.lock().get(name) >= Some(&2)).then_some(()).ok_or(format!("a retry of {name}"))
        });
        eventually(|| {
            let is_its = |event: &serde_json::Value| {
                event["involvedObject"]["name"] == name && event["type"] == "Warning"
            };
            test.list("Event").iter().any(is_its).then_some(()).ok_or(format!("an event about {name}"))
        });
    }
    // A failed write keeps the finalizer that guards it, and does not hold the status back.
    test.wait_condition("InfraMachine/miswrites", "Seen", "True");
    let finalizers = &test.get("InfraMachine/miswrites")["metadata"]["finalizers"];
    assert_eq!(*finalizers, json!(["example.com/guard", "example.com/early"]));
    drop(runtime);
    test.finish();
}

#[test]
fn an_object_that_does_not_decode_stops_no_other_and_recovers() {
    let mut test = Test::start("cluster,machine");
    hosted_cluster(&test);
    running_machine(&test, "broken");
    // The API server accepts this time, but it is past the end of ours.
    test.patch_status("Machine/broken", json!({"lastUpdated": "9999-12-31T23:59:59Z"}));
    test.expect_error("does not decode");
    test.manager.restart();
    running_machine(&test, "fine");
    let cluster = test.wait_field("Cluster/demo", "/status/workers/readyReplicas", 1);
    assert_eq!(cluster["status"]["workers"]["replicas"], 2);
    test.delete("Machine/fine");
    test.wait_gone("Machine/fine");

    test.delete("Machine/broken");
    test.settle();
    assert!(test.try_get("InfraMachine/broken").is_some());
    test.patch_status("Machine/broken", json!({"lastUpdated": null}));
    test.wait_gone("Machine/broken");
    test.finish();
}

#[test]
fn pausing_stops_everything_but_the_paused_condition() {
    let test = Test::start("cluster,machine");
    hosted_cluster(&test);
    let node = running_machine(&test, "a");
    test.patch("Cluster/demo", json!({"spec": {"paused": true}}));
    test.wait_condition("Cluster/demo", "Paused", "True");
    test.wait_condition("Machine/a", "Paused", "True");

    test.patch("Machine/a", json!({"metadata": {"annotations": {"cluster.x-k8s.io/paused": ""}}}));
    test.patch("Cluster/demo", json!({"spec": {"paused": false}}));
    test.wait_condition("Cluster/demo", "Paused", "False");
    test.set_node_ready(&node, false);
    test.delete("Machine/a");
    test.settle();
    assert_eq!(condition(&test.get("Machine/a"), "NodeHealthy")["status"], "True");

    test.patch("Machine/a", json!({"metadata": {"annotations": null}}));
    test.wait_gone("Machine/a");
    test.finish();
}

#[test]
fn each_pass_has_its_own_id_and_sigterm_ends_the_manager_cleanly() {
    let mut test = Test::start("cluster");
    test.connect_workload("demo");
    apply_cluster(&test, "demo", json!({"paused": false}));
    test.wait_condition("Cluster/demo", "RemoteConnectionProbe", "True");
    test.patch("Cluster/demo", json!({"spec": {"paused": true}}));
    test.wait_condition("Cluster/demo", "Paused", "True");
    assert!(test.manager.terminate().success());

    let log = test.manager.log();
    assert_eq!(log.last().unwrap()["message"], "stopped");
    let connected = log.iter().find(|line| line["message"] == "connected").unwrap();
    assert!(connected["span"]["reconcileID"].is_null(), "a cached client logs under a pass's ID");
    let statuses = log.iter().filter(|line| line["write"] == "patch-status Cluster demo");
    let ids = Vec::from_iter(statuses.map(|line| line["span"]["reconcileID"].as_str().unwrap()));
    assert_ne!(ids.first(), ids.last());
    test.manager.start();
    test.finish();
}
