//! What users' objects can make the cache hold.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use capstan_api::names::label;
use capstan_api::{Index, Key, MetaExt};
use capstan_limits::Budget;
use k8s_openapi::api::core::v1::Secret;
use serde_json::{Value, json};

use super::{InfraMachine, Reader};
use crate::support::provider::GROUP;
use crate::support::{Test, eventually};

/// Text that does not compress.
fn noise(length: usize) -> String {
    BASE64_STANDARD.encode(Vec::from_iter((0..length * 3 / 32).flat_map(|_| rand::random::<[u8; 8]>())))
}

/// Decoded, each takes about 720 bytes.
fn small_objects(count: usize) -> Value {
    vec![json!({"a": 1}); count].into()
}

/// An apply would take the API server far longer.
fn create(test: &Test, object: &str, mut body: Value) {
    let (path, (kind, name)) = (test.path(object), object.split_once('/').unwrap());
    body["apiVersion"] = if kind == "Secret" { "v1".into() } else { format!("{GROUP}/v1").into() };
    body["kind"] = kind.into();
    body["metadata"]["name"] = name.into();
    body["metadata"]["labels"][label::CLUSTER_NAME] = "demo".into();
    test.management.request("POST", path.rsplit_once('/').unwrap().0, "application/json", &body).unwrap();
}

fn create_annotated_secrets(test: &Test, count: usize) {
    for number in 0..count {
        let metadata = json!({"annotations": {"example.com/note": noise(240_000)}});
        create(test, &format!("Secret/unrelated-{number}"), json!({"metadata": metadata}));
    }
}

#[test]
fn of_a_secret_that_nobody_reads_the_cache_keeps_only_the_metadata_that_it_uses() {
    // Together they are too large for one page.
    const COUNT: usize = 20;
    let test = Test::prepare("", &[]);
    create_annotated_secrets(&test, COUNT);
    let reader = Reader::of(&test);
    for number in 0..COUNT {
        let key = Key::new(&test.namespace, format!("unrelated-{number}"));
        let kept = reader.runtime.block_on(reader.view().metadata::<Secret>(&key)).unwrap().unwrap();
        assert_eq!(kept.label(label::CLUSTER_NAME), Some("demo"));
        assert!(kept.annotation("example.com/note").is_none());
    }
    let key = Key::new(&test.namespace, "unrelated-0");
    let whole = reader.runtime.block_on(reader.view().contents::<Secret>(&key)).unwrap().unwrap();
    assert!(whole.metadata.annotation("example.com/note").is_some());
    test.finish();
}

#[test]
fn an_object_that_is_too_large_to_decode_names_the_limit_and_is_read_once_it_shrinks() {
    let test = Test::prepare("", &[]);
    create(&test, "InfraMachine/large", json!({"spec": {"items": small_objects(30_000)}}));
    let (reader, key) = (Reader::of(&test), Key::new(&test.namespace, "large"));
    let read =
        || reader.runtime.block_on(reader.view().get::<InfraMachine>(&key)).map_err(|wait| wait.message);
    let refusal = read().unwrap_err();
    assert!(refusal.contains("16 MiB"), "{refusal}");
    test.patch("InfraMachine/large", json!({"spec": {"items": null}}));
    eventually(read).unwrap();
    test.finish();
}

#[test]
fn one_reconcile_cannot_read_more_large_objects_than_its_limit() {
    let test = Test::prepare("", &[]);
    for number in 0..4 {
        create(&test, &format!("InfraMachine/{number}"), json!({"spec": {"items": small_objects(20_000)}}));
    }
    let (reader, all) = (Reader::of(&test), Index::cluster(Key::new(&test.namespace, "demo")));
    let reconcile = async {
        let budget = Budget::for_reconcile(&test.namespace, Duration::from_secs(60));
        budget.scope(reader.view().find::<InfraMachine>(all)).await
    };
    let refusal = reader.runtime.block_on(reconcile).unwrap_err();
    assert!(refusal.message.contains("48 MiB"), "{refusal}");
    let key = Key::new(&test.namespace, "3");
    reader.runtime.block_on(reader.view().get::<InfraMachine>(&key)).unwrap().unwrap();
    test.finish();
}

mod long {
    use std::sync::atomic::{AtomicBool, Ordering};

    use super::*;
    use crate::support::fixtures::{apply_cluster, hosted_cluster};
    use crate::support::patiently;
    use crate::support::provider::reference;

    #[test]
    #[ignore = "stores 200 MB"]
    fn a_manager_that_starts_among_large_objects_stays_below_its_memory_target() {
        let mut test = Test::prepare("cluster", &[]);
        create_annotated_secrets(&test, 200);
        // Too large to decode, just small enough, and too much to store together.
        let groups =
            [(10, small_objects(140_000)), (40, small_objects(20_000)), (100, noise(1 << 20).into())];
        for (group, (count, items)) in groups.iter().enumerate() {
            for number in 0..*count {
                let (name, spec) = (format!("large-{group}-{number}"), json!({"items": items}));
                let infrastructure = format!("InfraCluster/{name}");
                create(&test, &infrastructure, json!({"spec": spec}));
                apply_cluster(&test, &name, json!({"infrastructureRef": reference(&infrastructure)}));
            }
        }
        test.manager.start();
        let (address, is_over) = (test.manager.address, AtomicBool::new(false));
        let peak = std::thread::scope(|scope| {
            let sampler = scope.spawn(|| {
                let mut peak = 0.0_f64;
                while let Some(metrics) =
                    crate::support::http_get((address, crate::support::METRICS_PORT), "/metrics")
                    && !is_over.load(Ordering::Relaxed)
                {
                    let sample =
                        metrics.lines().find_map(|it| it.strip_prefix("process_resident_memory_bytes "));
                    peak = peak.max(sample.unwrap().parse().unwrap());
                    std::thread::sleep(Duration::from_millis(200));
                }
                peak / f64::from(1 << 20)
            });
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                for cluster in test.names("Cluster") {
                    let has_status = || test.get(&format!("Cluster/{cluster}"))["status"].is_object();
                    patiently(|| has_status().then_some(()).ok_or(format!("a status of {cluster}")));
                }
                hosted_cluster(&test);
            }));
            is_over.store(true, Ordering::Relaxed);
            let peak = sampler.join().unwrap();
            println!("The manager's resident memory peaked at {peak:.0} MiB");
            outcome.unwrap();
            peak
        });
        assert!(peak > 0.0 && peak < 512.0);
        test.finish();
    }
}
