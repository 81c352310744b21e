//! One workload cluster's Nodes, Pods and Secrets, with the events of their changes.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, LazyLock, OnceLock};

use capstan_api::names::taint;
use capstan_api::{Time, Timestamp};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::support::Etcd;
use crate::support::kubeadm::{COMPONENTS, ROLE};
use crate::support::provider::reported;

const KEPT_EVENTS: usize = 4096;
/// Stands for the image list, which is the same on every Node and most of its bytes.
const IMAGES: &str = "<images>";

/// A kubelet lists up to 50.
static IMAGE_LIST: LazyLock<String> = LazyLock::new(|| {
    let image = |number: u32| {
        let name = format!("registry.example.com/team/application-{number}");
        json!({"names": [format!("{name}@sha256:{number:064}"), format!("{name}:v1.2.3")], "sizeBytes": 80_000_000})
    };
    Value::from_iter((0..50).map(image)).to_string()
});

pub fn render(value: &Value) -> String {
    value.to_string().replace(&format!("\"{IMAGES}\""), &IMAGE_LIST)
}

pub struct Workload {
    state: Mutex<State>,
    pub version: watch::Sender<u64>,
    /// Breaks every request and watch.
    pub is_cut_off: watch::Sender<bool>,
    /// Set when the first host of a control plane boots.
    pub etcd: OnceLock<Arc<Mutex<Etcd>>>,
}

#[derive(Default)]
struct State {
    /// By collection and name. A Pod is called as its Node is.
    objects: BTreeMap<(&'static str, String), Value>,
    /// With its version and collection.
    events: VecDeque<(u64, &'static str, Value)>,
    booted: BTreeSet<String>,
    undrained: BTreeSet<String>,
}

impl Workload {
    pub fn new() -> Self {
        let workload = Self {
            state: Mutex::default(),
            version: watch::Sender::new(1),
            is_cut_off: watch::Sender::new(false),
            etcd: OnceLock::new(),
        };
        let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "default"}});
        workload.create("namespaces", namespace).unwrap();
        workload
    }

    /// Registers the host's Node, with one Pod for a drain to evict.
    pub fn boot(&self, name: &str, provider_id: &str, version: &str) {
        let metadata = json!({"name": name, "uid": name, "creationTimestamp": Time(Timestamp::now())});
        let conditions = [
            ("MemoryPressure", "False"),
            ("DiskPressure", "False"),
            ("PIDPressure", "False"),
            ("Ready", "True"),
        ]
        .map(|(r#type, status)| reported(r#type, status, "Kubelet", "kubelet is posting its status"));
        let room =
            json!({"cpu": "8", "ephemeral-storage": "264212084Ki", "memory": "32681188Ki", "pods": "110"});
        let mut node = json!({
            "apiVersion": "v1", "kind": "Node", "metadata": metadata,
            "spec": {"providerID": provider_id, "taints": [{"key": taint::UNINITIALIZED, "effect": "NoSchedule"}]},
            "status": {
                "addresses": [{"type": "InternalIP", "address": "192.0.2.1"}, {"type": "Hostname", "address": name}],
                "allocatable": room, "capacity": room, "conditions": conditions, "images": IMAGES,
                "nodeInfo": {
                    "architecture": "amd64", "operatingSystem": "linux", "osImage": "Debian GNU/Linux 13", "kernelVersion": "6.12.0",
                    "containerRuntimeVersion": "containerd://1.7.24", "kubeletVersion": version, "kubeProxyVersion": "",
                    "bootID": name, "machineID": name, "systemUUID": name,
                },
            },
        });
        node["metadata"]["labels"] = json!({"kubernetes.io/arch": "amd64", "kubernetes.io/os": "linux", "kubernetes.io/hostname": name});
        let mut pod = json!({
            "apiVersion": "v1", "kind": "Pod", "metadata": metadata,
            "spec": {"nodeName": name, "containers": [{"name": "a", "image": "a"}]}, "status": {"phase": "Running"},
        });
        let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "a", "uid": "a", "controller": true});
        json_patch::merge(&mut pod["metadata"], &json!({"namespace": "default", "ownerReferences": [owner]}));
        let mut state = self.state.lock();
        state.booted.insert(name.to_owned());
        if !state.objects.contains_key(&("nodes", name.to_owned())) {
            self.record(&mut state, "ADDED", "nodes", node);
            self.record(&mut state, "ADDED", "pods", pod);
        }
    }

    pub fn has_ever_booted(&self, name: &str) -> bool {
        self.state.lock().booted.contains(name)
    }

    /// [`Self::boot`], for a host that also runs the control plane's static Pods and joins etcd. It does nothing while
    /// etcd refuses the host.
    pub fn boot_control_plane(&self, name: &str, provider_id: &str, version: &str) {
        if self.has_ever_booted(name) || !self.etcd.get().unwrap().lock().join(name) {
            return;
        }
        for component in COMPONENTS {
            let metadata = json!({
                "name": format!("{component}-{name}"), "namespace": "kube-system",
                "labels": {"tier": "control-plane", "component": component},
                "annotations": {"kubernetes.io/config.mirror": "a"},
            });
            let pod = json!({
                "apiVersion": "v1", "kind": "Pod", "metadata": metadata,
                "spec": {"nodeName": name, "containers": [{"name": component, "image": "a"}]},
                "status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]},
            });
            self.create("pods", pod).unwrap();
        }
        self.boot(name, provider_id, version);
        let taints = [ROLE, taint::UNINITIALIZED].map(|key| json!({"key": key, "effect": "NoSchedule"}));
        let role = json!({"metadata": {"labels": {ROLE: ""}}, "spec": {"taints": taints}});
        self.patch("nodes", name, &role).unwrap();
    }

    /// Its Node stays, for the manager to delete.
    pub fn power_off(&self, name: &str) {
        // No Pod would really have been scheduled while the Node had its start-up taint.
        let is_in_service = self
            .get("nodes", name)
            .is_some_and(|node| !node["spec"]["taints"].to_string().contains(taint::UNINITIALIZED));
        if self.delete("pods", name).is_some() && is_in_service {
            self.state.lock().undrained.insert(name.to_owned());
        }
        if let Some(etcd) = self.etcd.get() {
            etcd.lock().stop(name);
            COMPONENTS.iter().for_each(|component| _ = self.delete("pods", &format!("{component}-{name}")));
        }
    }

    /// The hosts that still had their Pod when they were powered off.
    pub fn undrained_hosts(&self) -> BTreeSet<String> {
        self.state.lock().undrained.clone()
    }

    /// For good, unless the Node is gone by now.
    pub fn break_down(&self, name: &str) {
        let conditions = [reported("Ready", "False", "KubeletNotReady", "the runtime is down")];
        _ = self.patch("nodes", name, &json!({"status": {"conditions": conditions}}));
        self.etcd.get().inspect(|etcd| etcd.lock().stop(name));
    }

    /// A kubelet reports every five minutes, even with nothing new to say.
    pub fn heartbeat(&self) {
        let mut state = self.state.lock();
        let nodes = state.objects.iter().filter(|((collection, _), _)| *collection == "nodes");
        for mut node in nodes.map(|(_, node)| node.clone()).collect::<Vec<_>>() {
            for condition in node["status"]["conditions"].as_array_mut().unwrap() {
                condition["lastHeartbeatTime"] = json!(Time(Timestamp::now()));
            }
            self.record(&mut state, "MODIFIED", "nodes", node);
        }
    }

    pub fn get(&self, collection: &'static str, name: &str) -> Option<Value> {
        self.state.lock().objects.get(&(collection, name.to_owned())).cloned()
    }

    /// With the version that it is of.
    pub fn list(&self, collection: &str, is_selected: impl Fn(&Value) -> bool) -> (Vec<Value>, u64) {
        let state = self.state.lock();
        let found =
            state.objects.iter().filter(|((own, _), object)| *own == collection && is_selected(object));
        (found.map(|(_, object)| object.clone()).collect(), *self.version.borrow())
    }

    /// With the version that they lead to. `None` if some are no longer kept.
    pub fn events_since(&self, version: u64, collection: &str) -> Option<(Vec<Value>, u64)> {
        let state = self.state.lock();
        let later = state.events.range(state.events.partition_point(|(own, ..)| *own <= version)..);
        let events = later.filter(|(_, own, _)| *own == collection).map(|(.., event)| event.clone());
        let is_whole = state.events.front().is_none_or(|(oldest, ..)| *oldest <= version + 1);
        is_whole.then(|| (events.collect(), *self.version.borrow()))
    }

    /// The error is a status code.
    pub fn create(&self, collection: &'static str, mut object: Value) -> Result<Value, u16> {
        let (name, mut state) =
            (object["metadata"]["name"].as_str().ok_or(422_u16)?.to_owned(), self.state.lock());
        object["metadata"]["uid"] = name.as_str().into();
        if state.objects.contains_key(&(collection, name)) {
            return Err(409);
        }
        Ok(self.record(&mut state, "ADDED", collection, object))
    }

    /// The error is a status code. A Node's taints are replaced whole, so a strategic patch is a merge patch here.
    pub fn patch(&self, collection: &'static str, name: &str, patch: &Value) -> Result<Value, u16> {
        let mut state = self.state.lock();
        let mut object = state.objects.get(&(collection, name.to_owned())).ok_or(404_u16)?.clone();
        let guard = &patch["metadata"]["resourceVersion"];
        if guard.is_string() && *guard != object["metadata"]["resourceVersion"] {
            return Err(409);
        }
        json_patch::merge(&mut object, patch);
        Ok(self.record(&mut state, "MODIFIED", collection, object))
    }

    pub fn delete(&self, collection: &'static str, name: &str) -> Option<Value> {
        let mut state = self.state.lock();
        let object = state.objects.get(&(collection, name.to_owned()))?.clone();
        Some(self.record(&mut state, "DELETED", collection, object))
    }

    fn record(&self, state: &mut State, r#type: &str, collection: &'static str, mut object: Value) -> Value {
        self.version.send_modify(|version| *version += 1);
        let (version, key) =
            (*self.version.borrow(), (collection, object["metadata"]["name"].as_str().unwrap().to_owned()));
        object["metadata"]["resourceVersion"] = version.to_string().into();
        match r#type {
            "DELETED" => state.objects.remove(&key),
            _ => state.objects.insert(key, object.clone()),
        };
        if state.events.len() == KEPT_EVENTS {
            state.events.pop_front();
        }
        state.events.push_back((version, collection, json!({"type": r#type, "object": object})));
        object
    }
}
