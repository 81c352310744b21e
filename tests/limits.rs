//! What one tenant's objects may cost the manager.

mod corpus;
mod inputs;
mod long;

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::support::{Test, condition, kibibytes, signal, sum_of_series, webhooks};
use crate::topology::{cluster, deployment};

const RECONCILED: &str = "TopologyReconciled";
const CAP_MIB: u64 = 512;

/// Kills the manager if its resident memory passes the cap, as a container's limit would.
struct MemoryCap {
    stop: mpsc::Sender<()>,
    thread: JoinHandle<u64>,
}

impl MemoryCap {
    fn on(test: &Test) -> Self {
        let (id, (stop, stopped)) = (test.manager.id(), mpsc::channel());
        let watch = move || {
            loop {
                let is_last =
                    stopped.recv_timeout(Duration::from_millis(20)) != Err(RecvTimeoutError::Timeout);
                let peak = kibibytes(id, "VmHWM") >> 10;
                if peak >= CAP_MIB {
                    eprintln!("killing the manager, which has reached {peak} MiB");
                    signal("KILL", id.into());
                }
                if is_last || peak >= CAP_MIB {
                    return peak;
                }
            }
        };
        Self { stop, thread: std::thread::spawn(watch) }
    }

    fn finish(self) {
        drop(self.stop);
        let peak = self.thread.join().unwrap();
        println!("The manager's resident memory peaked at {peak} MiB.");
        assert!(peak < CAP_MIB);
    }
}

#[track_caller]
fn wait_for_message(test: &Test, object: &str, r#type: &str, words: &str) {
    crate::support::eventually(|| {
        let message = condition(&test.get(object), r#type)["message"].to_string();
        message
            .contains(words)
            .then_some(())
            .ok_or_else(|| format!("{object} to say {words:?}, not {message}"))
    });
}

/// With POST, since the API server is slow to parse a large apply.
fn create(test: &Test, object: &Value, query: &str) -> Result<(), (u16, String)> {
    let collection = test.path(&format!("{}/", object["kind"].as_str().unwrap()));
    let path = format!("{}{query}", collection.trim_end_matches('/'));
    test.management.request("POST", &path, "application/json", object).map(drop)
}

#[test]
fn topologies_that_expand_get_a_condition_and_stop_no_other() {
    let test = Test::start("topology");
    let cap = MemoryCap::on(&test);
    for (name, items, words) in [
        ("one-value", 60_000, "exceeds the limit of 4 MiB in memory"),
        ("all-groups", 2_000, "exceeds the limit of 48 MiB in memory"),
    ] {
        test.apply(inputs::expanding_class(&test, name, items));
        test.apply(inputs::cluster_of(name, name, 200));
        wait_for_message(&test, &format!("Cluster/{name}"), RECONCILED, words);
    }
    test.apply(crate::topology::class(&test));
    test.apply(cluster(&["a"]));
    deployment(&test, "a");
    test.delete("Cluster/all-groups");
    cap.finish();
    test.finish();
}

#[test]
fn endless_rendering_ends_says_why_and_is_not_repeated_at_once() {
    let test = Test::start_without_webhooks("topology", &["--reconcile-timeout=20s"]);
    test.apply(inputs::looping_class(&test, "loops", 4000));
    test.apply(inputs::cluster_of("loops", "loops", 1));
    // It is the time limit on a busy machine, and the limit on steps elsewhere.
    wait_for_message(&test, "Cluster/loops", RECONCILED, "for one reconcile");

    let reconciles = || {
        let metrics = test.manager.get("/metrics").unwrap();
        sum_of_series(&metrics, "controller_runtime_reconcile_total").unwrap() as u64
    };
    let (before, started) = (reconciles(), Instant::now());
    for touch in 0..20 {
        test.patch(
            "InfraMachineTemplate/base",
            json!({"metadata": {"annotations": {"touch": touch.to_string()}}}),
        );
    }
    assert!(reconciles() - before <= 2 + started.elapsed().as_secs());
    test.delete("Cluster/loops");
    test.finish();
}

#[test]
fn large_objects_are_refused_and_a_stored_one_can_still_be_deleted() {
    let mut test = webhooks::prepare("cluster,topology,clusterresourceset");
    test.apply(inputs::open_class(&test, "open"));
    create(&test, &inputs::cluster_with_variable("stored", "open", 10_000), "").unwrap();
    webhooks::enforce(&mut test);
    let cap = MemoryCap::on(&test);

    let large = inputs::cluster_with_variable("new", "open", 140_000);
    std::thread::scope(|scope| {
        for request in [(); 3].map(|()| scope.spawn(|| create(&test, &large, "?dryRun=All"))) {
            let (code, message) = request.join().unwrap().unwrap_err();
            assert!(code == 413 && message.contains("in memory, and the limit is 4 MiB"), "{code} {message}");
        }
    });
    let (_, message) =
        create(&test, &inputs::class_with_patterns(&test, "patterns"), "?dryRun=All").unwrap_err();
    assert!(message.contains("takes over 2000000 steps"), "{message}");

    create(&test, &inputs::dense_manifest("dense"), "").unwrap();
    test.apply(inputs::resource_set("dense", &["dense".to_owned()]));
    wait_for_message(&test, "ClusterResourceSet/dense", "ResourcesApplied", "the limit of 16 MiB in memory");

    wait_for_message(&test, "Cluster/stored", RECONCILED, "spec.topology takes 8 MiB in memory");
    let stored = test.wait("Cluster/stored", |cluster| cluster["metadata"]["finalizers"].is_array());
    assert_eq!(
        stored["spec"]["topology"]["variables"][0]["value"]["items"].as_array().unwrap().len(),
        10_000
    );
    test.delete("Cluster/stored");
    test.wait_gone("Cluster/stored");
    cap.finish();
    test.finish();
}
