//! The provider's controllers. They take no time, so that all of a run's time is the manager's and the API server's. A
//! host whose size is `broken` never comes up. An InfraCluster with `isForMachines` expects a control plane of Machines.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use capstan_api::names::{label, secret};
use capstan_api::pki::SecretPurpose;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::control_plane::Endpoint;
use super::server::Server;
use super::{Change, follow, send};
use crate::support::provider::{GROUP, reported};

const WORKERS: usize = 16;
/// Of a host whose Machine gives none.
const VERSION: &str = "v1.34.3";
const KINDS: [&str; 5] =
    ["InfraCluster", "HostedControlPlane", "BootstrapConfig", "InfraMachine", "InfraMachinePool"];

/// Kind, namespace and name.
pub(super) type Key = (&'static str, String, String);

pub struct Provider {
    pub(super) client: kube::Client,
    pub server: Server,
    /// Those of the control planes that have Machines, by cluster.
    endpoints: Mutex<HashMap<String, Arc<Endpoint>>>,
    objects: Mutex<HashMap<Key, Arc<Value>>>,
    /// The hosts whose Machines have their bootstrap data, each with its Machine's version.
    bootable: Mutex<HashMap<Key, String>>,
    /// An object always goes to the same worker, so it has one reconcile at a time.
    queues: Vec<UnboundedSender<Key>>,
    hasher: RandomState,
}

pub(super) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub(super) fn key(kind: &'static str, object: &Value, name: &Value) -> Key {
    (kind, text(&object["metadata"]["namespace"]).to_owned(), text(name).to_owned())
}

pub(super) fn cluster_of(object: &Value) -> String {
    let metadata = &object["metadata"];
    format!("{}.{}", text(&metadata["namespace"]), text(&metadata["labels"][label::CLUSTER_NAME]))
}

impl Provider {
    /// It runs until the runtime ends.
    pub async fn start(client: kube::Client) -> Arc<Self> {
        let (queues, receivers): (Vec<_>, Vec<_>) = (0..WORKERS).map(|_| unbounded_channel()).unzip();
        let (server, hasher) = (Server::start().await, RandomState::new());
        let provider = Arc::new(Self {
            client,
            server,
            endpoints: Mutex::default(),
            objects: Mutex::default(),
            bootable: Mutex::default(),
            queues,
            hasher,
        });
        receivers.into_iter().for_each(|receiver| drop(tokio::spawn(provider.clone().work(receiver))));
        for kind in KINDS {
            let (provider, collection) =
                (provider.clone(), format!("/apis/{GROUP}/v1/{}s", kind.to_lowercase()));
            tokio::spawn(async move {
                follow(&provider.client, &collection, |change| provider.take(kind, change)).await
            });
        }
        tokio::spawn(provider.clone().follow_machines());
        tokio::spawn(provider.clone().follow_pools());
        provider
    }

    async fn follow_machines(self: Arc<Self>) {
        follow(&self.client, "/apis/cluster.x-k8s.io/v1beta2/machines", |change| {
            if let Change::Stored(machine) = change
                && machine["spec"]["bootstrap"]["dataSecretName"].is_string()
                && machine["spec"]["providerID"].is_null()
            {
                let host = key("InfraMachine", &machine, &machine["spec"]["infrastructureRef"]["name"]);
                self.bootable
                    .lock()
                    .insert(host.clone(), machine["spec"]["version"].as_str().unwrap_or(VERSION).to_owned());
                self.wake(host);
            }
        })
        .await
    }

    fn take(&self, kind: &'static str, change: Change) {
        match change {
            Change::Stored(object) => {
                self.wake_pool_of(&object);
                self.wake(self.store(kind, object));
            }
            Change::Deleted(stub) => {
                let key = key(kind, &stub, &stub["metadata"]["name"]);
                self.bootable.lock().remove(&key);
                let Some(last) = self.objects.lock().remove(&key) else { return };
                self.wake_pool_of(&last);
                let cluster = cluster_of(&last);
                if kind == "HostedControlPlane"
                    || (kind == "InfraCluster" && self.endpoints.lock().remove(&cluster).is_some())
                {
                    self.server.remove(&cluster);
                }
            }
            Change::Listed => {}
        }
    }

    /// The reply to a write can overtake the watch.
    fn store(&self, kind: &'static str, object: Value) -> Key {
        let version = |object: &Value| text(&object["metadata"]["resourceVersion"]).parse::<u64>().unwrap();
        let (key, mut objects) = (key(kind, &object, &object["metadata"]["name"]), self.objects.lock());
        if objects.get(&key).is_none_or(|known| version(known) < version(&object)) {
            objects.insert(key.clone(), Arc::new(object));
        }
        key
    }

    pub(super) fn wake(&self, key: Key) {
        self.queues[self.hasher.hash_one(&key) as usize % WORKERS].send(key).unwrap();
    }

    async fn work(self: Arc<Self>, mut queue: UnboundedReceiver<Key>) {
        while let Some(key) = queue.recv().await {
            let Some(object) = self.objects.lock().get(&key).cloned() else { continue };
            if self.reconcile(&key, &object).await.is_err() {
                self.retry(key).await;
            }
        }
    }

    async fn retry(&self, key: Key) {
        tokio::time::sleep(Duration::from_millis(200)).await;
        self.wake(key);
    }

    async fn reconcile(&self, key: &Key, object: &Value) -> kube::Result<()> {
        let (metadata, is_new) = (&object["metadata"], object["status"].is_null());
        let mut owners = metadata["ownerReferences"].as_array().into_iter().flatten();
        let is_owned = owners.any(|owner| owner["kind"] == "Machine" || owner["kind"] == "Cluster");
        let provisioned = json!({"initialization": {"provisioned": true}, "conditions": [reported("Ready", "True", "Ready", "")]});
        match key.0 {
            "InfraMachine" if metadata["deletionTimestamp"].is_string() => {
                self.server.cluster(&cluster_of(object)).inspect(|cluster| cluster.power_off(&key.2));
                if metadata["finalizers"].is_array() {
                    self.patch(key, "", json!({"metadata": {"finalizers": null}})).await?;
                    self.objects.lock().remove(key);
                    self.wake_pool_of(object);
                }
                Ok(())
            }
            "HostedControlPlane" if !is_new && object["status"]["version"] != object["spec"]["version"] => {
                self.patch(key, "/status", json!({"status": {"version": object["spec"]["version"]}})).await
            }
            "InfraMachinePool" => self.reconcile_pool(key, object).await,
            "InfraMachine" if is_new && metadata["labels"][label::POOL_NAME].is_string() => {
                self.server.add(&cluster_of(object)).boot(
                    &key.2,
                    text(&object["spec"]["providerID"]),
                    VERSION,
                );
                self.patch(key, "/status", json!({"status": provisioned})).await
            }
            _ if !is_owned || !is_new || object["spec"]["size"] == "broken" => Ok(()),
            "InfraCluster" => {
                let endpoint = if object["spec"]["isForMachines"] == true {
                    self.endpoint_of(object).address()
                } else {
                    self.server.endpoint()
                };
                self.patch(key, "", json!({"spec": {"controlPlaneEndpoint": endpoint}})).await?;
                self.patch(key, "/status", json!({"status": provisioned})).await
            }
            "HostedControlPlane" => self.host_control_plane(key, object).await,
            "BootstrapConfig" => {
                let status = json!({"initialization": {"dataSecretCreated": true}, "dataSecretName": key.2});
                self.patch(key, "/status", json!({"status": status})).await
            }
            _ => {
                let Some(version) = self.bootable.lock().get(key).cloned() else { return Ok(()) };
                let (id, finalizer) = (format!("simulated://{}", key.2), format!("{GROUP}/host"));
                let claim = json!({"metadata": {"finalizers": [finalizer]}, "spec": {"providerID": id}});
                self.patch(key, "", claim).await?;
                let workload = self.server.add(&cluster_of(object));
                if metadata["labels"][label::CONTROL_PLANE].is_string() {
                    self.endpoint_of(object).open(&self.client, object).await?;
                    workload.boot_control_plane(&key.2, &id, &version);
                    if !workload.has_ever_booted(&key.2) {
                        self.retry(key.clone()).await;
                        return Ok(());
                    }
                } else {
                    workload.boot(&key.2, &id, &version);
                }
                self.patch(key, "/status", json!({"status": provisioned})).await
            }
        }
    }

    fn endpoint_of(&self, object: &Value) -> Arc<Endpoint> {
        let cluster = cluster_of(object);
        let workload = self.server.add(&cluster);
        self.endpoints.lock().entry(cluster).or_insert_with(|| Arc::new(Endpoint::bind(workload))).clone()
    }

    async fn host_control_plane(&self, key: &Key, object: &Value) -> kube::Result<()> {
        let (metadata, cluster) = (&object["metadata"], cluster_of(object));
        let name = text(&metadata["labels"][label::CLUSTER_NAME]);
        self.server.add(&cluster);
        let owner = json!({"apiVersion": format!("{GROUP}/v1"), "kind": key.0, "name": key.2, "uid": metadata["uid"]});
        for (secret, data) in [
            (secret::kubeconfig(name), json!({secret::VALUE: self.server.kubeconfig(&cluster)})),
            (SecretPurpose::ClusterCa.secret_name(name), json!({"tls.crt": self.server.authority})),
        ] {
            let metadata =
                json!({"name": secret, "labels": {label::CLUSTER_NAME: name}, "ownerReferences": [owner]});
            let secret = json!({"metadata": metadata, "type": secret::TYPE, "stringData": data});
            match send(&self.client, "POST", &format!("/api/v1/namespaces/{}/secrets", key.1), &secret).await
            {
                Err(kube::Error::Api(status)) if status.code == 409 => {}
                other => _ = other?,
            }
        }
        let status = json!({
            "initialization": {"controlPlaneInitialized": true},
            "externalManagedControlPlane": true,
            "version": object["spec"]["version"],
            "conditions": [reported("Available", "True", "Available", "")],
        });
        self.patch(key, "/status", json!({"status": status})).await
    }

    pub(super) async fn patch(
        &self,
        (kind, namespace, name): &Key,
        part: &str,
        patch: Value,
    ) -> kube::Result<()> {
        let path = format!("/apis/{GROUP}/v1/namespaces/{namespace}/{}s/{name}{part}", kind.to_lowercase());
        let mut reply = send(&self.client, "PATCH", &path, &patch).await?;
        reply["metadata"]["managedFields"].take();
        self.store(kind, reply);
        Ok(())
    }
}
