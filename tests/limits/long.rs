//! Every input at once, from two namespaces, beside a third that only wants its edits applied.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use capstan_api::names::label;
use serde_json::{Value, json};

use super::{MemoryCap, RECONCILED, create, inputs, wait_for_message};
use crate::support::{Test, management, webhooks};
use crate::topology::{CLUSTER, class, cluster, deployment};

const FILTER: &str = "limits";

/// The manager watches every namespace, and must leave other tests' objects alone.
fn store(test: &Test, mut object: Value) {
    object["metadata"]["labels"][label::WATCH_FILTER] = FILTER.into();
    create(test, &object, "").unwrap();
}

/// As if they had been stored while the webhooks were off.
fn store_everything(tenant: &Test) {
    store(tenant, inputs::open_class(tenant, "open"));
    store(tenant, inputs::class_with_patterns(tenant, "patterns"));
    store(tenant, inputs::expanding_class(tenant, "one-value", 60_000));
    store(tenant, inputs::expanding_class(tenant, "all-groups", 2_000));
    store(tenant, inputs::looping_class(tenant, "loops", 4000));
    store(tenant, inputs::cluster_with_variable("huge", "open", 140_000));
    for number in 0..15 {
        for class in ["one-value", "all-groups", "loops"] {
            store(tenant, inputs::cluster_of(&format!("{class}-{number}"), class, 200));
        }
        store(tenant, inputs::cluster_with_variable(&format!("large-{number}"), "open", 5000));
    }
    let names: Vec<String> = (0..100).map(|number| format!("manifest-{number}")).collect();
    for (number, name) in names.iter().enumerate() {
        store(tenant, if number < 5 { inputs::dense_manifest(name) } else { inputs::aliased_manifest(name) });
    }
    store(tenant, inputs::resource_set("add-ons", &names));
}

#[test]
#[ignore = "takes minutes"]
fn no_mix_of_inputs_passes_the_memory_cap_or_stops_another_namespace() {
    let mut test = webhooks::prepare("cluster,topology,clusterclass,clusterresourceset");
    let tenants = ["a", "b"].map(|name| Test::within(management(), &format!("{}-{name}", test.namespace)));
    tenants.iter().for_each(store_everything);
    store(&test, class(&test));
    store(&test, cluster(&["a"]));

    std::fs::write(&test.manager.kubeconfig, test.kubeconfig("everywhere")).unwrap();
    test.manager.flags.retain(|flag| !flag.starts_with("--namespace"));
    test.manager.flags.push(format!("--watch-filter={FILTER}"));
    webhooks::enforce(&mut test);
    let cap = MemoryCap::on(&test);
    let namespaces = [&test.namespace, &tenants[0].namespace, &tenants[1].namespace];
    let among = json!({"key": "kubernetes.io/metadata.name", "operator": "In", "values": namespaces});
    for kind in ["Mutating", "Validating"] {
        let configuration = format!("{kind}WebhookConfiguration/{}", test.namespace);
        let mut hooks = test.get(&configuration)["webhooks"].take();
        for hook in hooks.as_array_mut().unwrap() {
            hook["namespaceSelector"] = json!({"matchExpressions": [among]});
        }
        test.patch(&configuration, json!({"webhooks": hooks}));
    }

    let is_over = AtomicBool::new(false);
    let times = std::thread::scope(|scope| {
        for tenant in &tenants {
            for object in [
                inputs::cluster_with_variable("new", "open", 140_000),
                inputs::cluster_with_variable("new", "open", 5000),
                inputs::class_with_patterns(tenant, "new"),
            ] {
                let is_over = &is_over;
                scope.spawn(move || {
                    while !is_over.load(Ordering::Relaxed) {
                        _ = create(tenant, &object, "?dryRun=All");
                        std::thread::sleep(Duration::from_secs(1));
                    }
                });
            }
        }
        let times = scope.spawn(|| time_edits(&test)).join();
        is_over.store(true, Ordering::Relaxed);
        times.unwrap()
    });
    println!("Another namespace's edits were applied in {times:.1?}.");

    for tenant in &tenants {
        wait_for_message(tenant, "Cluster/huge", RECONCILED, "the limit is 4 MiB");
    }
    cap.finish();
    // The tenants' Clusters take turns for minutes, so the manager does not come to rest until they are gone.
    test.manager.kill();
    for kind in ["Mutating", "Validating"] {
        test.delete(&format!("{kind}WebhookConfiguration/{}", test.namespace));
    }
    for tenant in &tenants {
        for name in tenant.names("Cluster") {
            tenant.patch(&format!("Cluster/{name}"), json!({"metadata": {"finalizers": null}}));
            tenant.delete(&format!("Cluster/{name}"));
        }
    }
    test.manager.flags.retain(|flag| !flag.starts_with("--watch-filter"));
    test.manager.flags.push(format!("--namespace={}", test.namespace));
    test.manager.start();
    test.finish();
}

fn time_edits(test: &Test) -> Vec<Duration> {
    let deployment = deployment(test, "a");
    let edit = |replicas: u32| {
        std::thread::sleep(Duration::from_secs(3));
        let (started, groups) =
            (Instant::now(), json!([{"class": "worker", "name": "a", "replicas": replicas}]));
        test.patch(CLUSTER, json!({"spec": {"topology": {"workers": {"machineDeployments": groups}}}}));
        test.wait_field(&deployment, "/spec/replicas", replicas);
        started.elapsed()
    };
    (2..22).map(edit).collect()
}
