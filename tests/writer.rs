use std::sync::Arc;

use capstan_api::conditions::{ConditionState, ObservedAt};
use capstan_api::{Cluster, Key, Machine, MetaExt, Owner, Resource, Timestamp};
use capstan_runtime::writer::{self, WriteError, Written};
use capstan_runtime::{ApiClient, Cache, LeaseFence, Precondition, View, Write, intent};
use k8s_openapi::api::core::v1::Secret;
use serde_json::{Value, json};

use crate::support::fixtures::apply_cluster;
use crate::support::provider::{reference, reported};
use crate::support::{Test, condition, eventually};

const MANAGER: &str = "capi-machineset";

/// The writer and its cache, in this process, with Cluster `demo` to own things.
struct Bench {
    test: Test,
    runtime: tokio::runtime::Runtime,
    cache: Cache,
}

impl Bench {
    fn new() -> Self {
        let test = Test::prepare_without_webhooks("", &[]);
        apply_cluster(&test, "demo", json!({"paused": true}));
        Self::over(test)
    }

    /// Starts with an empty cache, as after a restart.
    fn over(test: Test) -> Self {
        // On one thread the watches run only during a call, so the cache can be made to lag.
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let (server, _) = runtime.block_on(ApiClient::locate(Some(&test.manager.kubeconfig), None)).unwrap();
        let bench = Self { cache: Cache::new(server, &test.namespace), test, runtime };
        bench.cached::<Machine>("a");
        bench.cached::<Cluster>("demo");
        bench
    }

    fn cached<K: Resource>(&self, name: &str) -> Option<Arc<K>> {
        let view = View::new(&self.cache, Arc::new(|| ()));
        self.runtime.block_on(view.get(&Key::new(&self.test.namespace, name))).unwrap()
    }

    /// Lets the watch catch up with the server.
    fn current<K: Resource>(&self, name: &str) -> Arc<K> {
        let version =
            self.test.get(&format!("{}/{name}", K::KIND.name))["metadata"]["resourceVersion"].clone();
        eventually(|| {
            self.runtime.block_on(async { tokio::time::sleep(std::time::Duration::from_millis(5)).await });
            let cached =
                self.cached::<K>(name).filter(|found| json!(found.meta().resource_version) == version);
            cached.ok_or(format!("the cache to show {name}"))
        })
    }

    fn send(&self, write: impl Into<Option<Write>>) -> Result<Written, WriteError> {
        self.runtime.block_on(writer::send(
            &self.cache,
            &LeaseFence::always_open(),
            &write.into().expect("nothing to write"),
        ))
    }

    fn machine(&self, owner: &Owner, labels: Value) -> Value {
        let mut machine: Machine = serde_json::from_value(json!({
            "metadata": {"namespace": self.test.namespace, "name": "a", "labels": labels},
            "spec": {
                "clusterName": "demo",
                "bootstrap": {"dataSecretName": ""},
                "infrastructureRef": reference("InfraMachine/a"),
                "readinessGates": [{"conditionType": "B"}, {"conditionType": "A"}],
            },
        }))
        .unwrap();
        machine.metadata.add_finalizer("example.com/ours");
        owner.add_to(&mut machine.metadata);
        intent(&machine)
    }

    fn owner(&self) -> Owner {
        Owner::of(&*self.current::<Cluster>("demo"))
    }

    fn create(&self, labels: Value) -> Arc<Machine> {
        self.send(Write::apply_new(MANAGER, &Machine::KIND, self.machine(&self.owner(), labels))).unwrap();
        self.cached("a").expect("the cache lacks our own write")
    }

    fn update(&self, live: &Machine, owner: &Owner, labels: Value) -> Result<Written, WriteError> {
        self.send(Write::apply_to(MANAGER, &Machine::KIND, &live.metadata, self.machine(owner, labels)))
    }

    fn remove_machine(&self) {
        self.test.patch("Machine/a", json!({"metadata": {"finalizers": null}}));
        self.test.delete("Machine/a");
    }
}

#[test]
fn an_apply_is_skipped_exactly_when_it_would_change_nothing() {
    let bench = Bench::new();
    bench.create(json!({"kept": "1", "dropped": "1"}));
    // As upstream's other controllers write: by merge patch, with whole lists.
    let owners = bench.test.get("Machine/a")["metadata"]["ownerReferences"].clone();
    let account = bench.test.get("ServiceAccount/capi-manager")["metadata"]["uid"].clone();
    let theirs =
        json!({"apiVersion": "v1", "kind": "ServiceAccount", "name": "capi-manager", "uid": account});
    let finalizers = ["example.com/theirs", "example.com/ours"];
    let metadata =
        json!({"finalizers": finalizers, "ownerReferences": [theirs, owners[0]], "labels": {"theirs": "1"}});
    bench.test.patch("Machine/a", json!({"metadata": metadata, "spec": {"providerID": "id"}}));
    bench.test.patch_status("Machine/a", json!({"phase": "Running"}));

    let bench = Bench::over(bench.test);
    let update = |labels: Value| bench.update(&bench.current("a"), &bench.owner(), labels).unwrap();
    assert_eq!(update(json!({"kept": "1", "dropped": "1"})), Written::Skipped);
    assert_ne!(update(json!({"kept": "1"})), Written::Skipped);
    assert_eq!(update(json!({"kept": "1"})), Written::Skipped);

    bench.test.patch("Machine/a", json!({"metadata": {"labels": {"kept": "overwritten"}}}));
    assert_ne!(update(json!({"kept": "1"})), Written::Skipped);
    let machine = bench.test.get("Machine/a");
    assert_eq!(machine["metadata"]["labels"], json!({"kept": "1", "theirs": "1"}));
    assert_eq!(machine["metadata"]["finalizers"], json!(finalizers));
    assert_eq!(machine["metadata"]["ownerReferences"].as_array().unwrap().len(), 2);
    assert_eq!(
        (&machine["spec"]["providerID"], &machine["status"]["phase"]),
        (&json!("id"), &json!("Running"))
    );
    eventually(|| (bench.test.writes().len() == 3).then_some(()).ok_or(format!("{:?}", bench.test.writes())));
    bench.test.finish();
}

#[test]
fn an_owner_is_resolved_before_a_create_and_before_an_update() {
    let bench = Bench::new();
    let create = |owner: &Owner| {
        bench.send(Write::apply_new(MANAGER, &Machine::KIND, bench.machine(owner, json!({}))))
    };
    let (by_name, nobody) =
        (Owner::created_earlier::<Cluster>("demo"), Owner::created_earlier::<Cluster>("nobody"));
    assert!(matches!(create(&nobody), Err(WriteError::UnresolvedOwner(_))));
    create(&by_name).unwrap();
    let live = bench.current::<Machine>("a");
    let first = bench.current::<Cluster>("demo");
    assert_eq!(live.metadata.owners()[0].uid, first.metadata.uid());
    assert_eq!(bench.update(&live, &by_name, json!({})).unwrap(), Written::Skipped);
    assert!(matches!(bench.update(&live, &nobody, json!({})), Err(WriteError::UnresolvedOwner(_))));

    // A restore gives the owner a new UID.
    bench.test.patch("Machine/a", json!({"metadata": {"ownerReferences": null}}));
    bench.test.delete("Cluster/demo");
    apply_cluster(&bench.test, "demo", json!({"paused": true}));
    let (second, live) = (bench.current::<Cluster>("demo"), bench.current::<Machine>("a"));
    assert!(matches!(bench.update(&live, &Owner::of(&*first), json!({})), Err(WriteError::Stale(_))));
    let mut adopted = live.metadata.clone();
    Owner::of(&*first).add_to(&mut adopted);
    let adoption = Write::edit_metadata(&Machine::KIND, &live.metadata, &adopted);
    assert!(matches!(bench.send(adoption), Err(WriteError::Stale(_))));
    bench.update(&live, &by_name, json!({})).unwrap();
    assert_eq!(bench.test.get("Machine/a")["metadata"]["ownerReferences"][0]["uid"], second.metadata.uid());

    bench.remove_machine();
    bench.test.patch("Cluster/demo", json!({"metadata": {"finalizers": ["example.com/hold"]}}));
    bench.test.delete("Cluster/demo");
    bench.current::<Cluster>("demo");
    bench
        .runtime
        .block_on(Precondition::absent(&Machine::KIND, live.metadata.key()).check(&bench.cache))
        .unwrap();
    assert!(create(&by_name).unwrap_err().to_string().contains("is being deleted"));
    bench.test.finish();
}

#[test]
fn a_write_meant_for_one_object_neither_recreates_it_nor_touches_its_namesake() {
    let bench = Bench::new();
    let (owner, first) = (bench.owner(), bench.create(json!({})));
    let mut labelled = (*first).clone();
    labelled.metadata.set_label("late", "1");
    // This one watches nothing but the owner, so the server alone stands guard.
    let blind = Cache::new(bench.cache.client().clone(), &bench.test.namespace);
    bench.runtime.block_on(View::new(&blind, Arc::new(|| ())).sync::<Cluster>()).unwrap();
    let late_writes = [
        Write::apply_to(
            MANAGER,
            &Machine::KIND,
            &first.metadata,
            bench.machine(&owner, json!({"late": "1"})),
        ),
        Write::edit(&*first, &labelled).unwrap(),
        Write::delete(&Machine::KIND, &first.metadata).unwrap(),
    ];
    let is_stale = |write| {
        matches!(
            bench.runtime.block_on(writer::send(&blind, &LeaseFence::always_open(), write)),
            Err(WriteError::Stale(_))
        )
    };

    bench.remove_machine();
    assert!(late_writes[..2].iter().all(is_stale));
    assert_eq!(bench.send(late_writes[2].clone()).unwrap(), Written::Gone);
    assert_eq!(bench.test.try_get("Machine/a"), None);

    bench.create(json!({}));
    let namesake = bench.test.get("Machine/a");
    assert!(late_writes.iter().all(is_stale));

    let second_create =
        Write::apply_new(MANAGER, &Machine::KIND, bench.machine(&owner, json!({"late": "1"})));
    assert!(matches!(
        bench.runtime.block_on(writer::send(&blind, &LeaseFence::always_open(), &second_create)),
        Err(WriteError::Stale(_))
    ));
    assert_eq!(bench.test.get("Machine/a"), namesake);
    bench.test.finish();
}

#[test]
fn patches_remove_what_another_manager_wrote_and_never_overwrite_its_newer_conditions() {
    let bench = Bench::new();
    let before = bench.create(json!({}));
    bench.test.patch("Machine/a", json!({"metadata": {"finalizers": ["example.com/theirs"]}}));
    bench.test.patch_status("Machine/a", json!({"conditions": [reported("Theirs", "True", "Fine", "")]}));
    let set_ours = |live: &Machine| {
        let mut wanted = live.clone();
        wanted.status.conditions.set(
            "Ours",
            ConditionState::yes("Fine"),
            ObservedAt::new(&live.metadata, Timestamp::now()),
        );
        bench.send(Write::edit_status(live, &wanted))
    };
    assert!(matches!(set_ours(&before), Err(WriteError::Stale(_))));
    assert!(matches!(bench.update(&before, &bench.owner(), json!({"late": "1"})), Err(WriteError::Stale(_))));
    set_ours(&bench.current("a")).unwrap();
    let machine = bench.test.get("Machine/a");
    assert_eq!(
        [&condition(&machine, "Theirs")["status"], &condition(&machine, "Ours")["status"]],
        ["True"; 2]
    );

    assert!(matches!(
        bench.send(Write::delete_unchanged(&Machine::KIND, &before.metadata)),
        Err(WriteError::Stale(_))
    ));
    bench.send(Write::delete(&Machine::KIND, &before.metadata)).unwrap();
    let deleting = bench.cached::<Machine>("a").unwrap();
    assert!(deleting.metadata.is_deleting());
    let mut released = (*deleting).clone();
    released.metadata.remove_finalizer("example.com/theirs");
    assert_eq!(bench.send(Write::edit(&*deleting, &released)).unwrap(), Written::Gone);
    assert_eq!((bench.cached::<Machine>("a"), bench.test.try_get("Machine/a")), (None, None));
    bench.test.finish();
}

#[test]
fn key_material_is_never_overwritten() {
    let bench = Bench::new();
    let secret = |value: &str| {
        let metadata = json!({"namespace": bench.test.namespace, "name": "demo-ca"});
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {"tls.key": value}})
    };
    bench.test.apply(secret("theirs"));
    let theirs = bench.test.get("Secret/demo-ca");
    let key = Key::new(&bench.test.namespace, "demo-ca");
    let create = Write::create_untyped(&Secret::KIND, secret("ours"));
    let delete =
        Write::delete(&Secret::KIND, &serde_json::from_value(theirs["metadata"].clone()).unwrap()).unwrap();
    for write in [delete.requiring([Precondition::absent(&Secret::KIND, key)]), create] {
        assert!(matches!(bench.send(write), Err(WriteError::Stale(_))));
    }
    assert_eq!(bench.test.get("Secret/demo-ca"), theirs);
    bench.test.finish();
}
