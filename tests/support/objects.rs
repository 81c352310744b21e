//! Reads, writes and waits, as an administrator. Objects are named `Kind/name`.

use serde_json::{Value, json};

use super::management::{Refusal, Served};
use super::{Test, eventually};

impl Test {
    /// Applies JSON, or YAML documents at any indentation. `$NAMESPACE` stands for the test's.
    #[track_caller]
    pub fn apply(&self, manifest: impl ToString) {
        self.try_apply(manifest).unwrap();
    }

    pub fn try_apply(&self, manifest: impl ToString) -> Result<(), Refusal> {
        let manifest = dedent(&manifest.to_string()).replace("$NAMESPACE", &self.namespace);
        for object in serde_saphyr::from_multiple::<Value>(&manifest).unwrap() {
            let text = |pointer| object.pointer(pointer).and_then(Value::as_str).expect(pointer);
            let served =
                Served { api_version: text("/apiVersion").into(), ..self.management.served(text("/kind")) };
            self.management
                .apply(&format!("{}/{}", self.collection(&served), text("/metadata/name")), &object)?;
        }
        Ok(())
    }

    #[track_caller]
    pub fn get(&self, object: &str) -> Value {
        let Some(found) = self.try_get(object) else { panic!("there is no {object}") };
        found
    }

    pub fn try_get(&self, object: &str) -> Option<Value> {
        match self.management.get(&self.path(object)) {
            Err((404, _)) => None,
            reply => Some(reply.unwrap()),
        }
    }

    /// In order of name.
    pub fn list(&self, kind: &str) -> Vec<Value> {
        let mut list = self.management.get(&self.collection(&self.management.served(kind))).unwrap();
        serde_json::from_value(list["items"].take()).unwrap()
    }

    pub fn names(&self, kind: &str) -> Vec<String> {
        self.list(kind).iter().map(|object| object["metadata"]["name"].as_str().unwrap().to_owned()).collect()
    }

    /// A JSON merge patch, by upstream's field manager for such writes. `Kind/name/scale` reaches a subresource.
    #[track_caller]
    pub fn patch(&self, object: &str, patch: Value) -> Value {
        let path = format!("{}?fieldManager=manager&fieldValidation=Strict", self.path(object));
        self.management.request("PATCH", &path, "application/merge-patch+json", &patch).unwrap()
    }

    #[track_caller]
    pub fn patch_status(&self, object: &str, status: Value) -> Value {
        self.patch(&format!("{object}/status"), json!({"status": status}))
    }

    /// Does not wait for finalizers.
    #[track_caller]
    pub fn delete(&self, object: &str) {
        // A first status comes before the finalizer, so a test that has seen the one has yet to wait for the other.
        const STATUS_FIRST: [&str; 6] = [
            "Cluster",
            "ControlPlane",
            "KubeadmControlPlane",
            "MachineDeployment",
            "MachinePool",
            "MachineSet",
        ];
        let is_between = |live: Value| {
            STATUS_FIRST.iter().any(|kind| live["kind"] == *kind)
                && live["status"]["observedGeneration"].is_number()
                && live["metadata"]["finalizers"].is_null()
        };
        if self.try_get(object).is_some_and(is_between) {
            self.settle_if_running();
        }
        self.management.request("DELETE", &self.path(object), "application/json", &json!({})).unwrap();
    }

    /// Waits until the object exists and satisfies `holds`, and returns it.
    #[track_caller]
    pub fn wait(&self, object: &str, holds: impl Fn(&Value) -> bool) -> Value {
        eventually(|| match self.try_get(object) {
            Some(found) if holds(&found) => Ok(found),
            Some(found) => Err(format!("a change to {}", shown(found))),
            None => Err(format!("{object} to exist")),
        })
    }

    /// `pointer` is a JSON pointer, such as `/status/phase`. A missing field equals null.
    #[track_caller]
    pub fn wait_field(&self, object: &str, pointer: &str, value: impl Into<Value>) -> Value {
        let value = value.into();
        self.wait(object, |found| *found.pointer(pointer).unwrap_or(&Value::Null) == value)
    }

    /// Waits for a condition of the current generation to have this status or this reason. Returns the condition.
    #[track_caller]
    pub fn wait_condition(&self, object: &str, r#type: &str, status_or_reason: &str) -> Value {
        let found = self.wait(object, |found| {
            let condition = condition(found, r#type);
            (condition["status"] == status_or_reason || condition["reason"] == status_or_reason)
                && condition["observedGeneration"] == found["metadata"]["generation"]
        });
        condition(&found, r#type).clone()
    }

    #[track_caller]
    pub fn wait_gone(&self, object: &str) {
        eventually(|| {
            self.try_get(object).map_or(Ok(()), |found| Err(format!("the end of {}", shown(found))))
        });
    }

    /// Waits until there are exactly `count` objects of a kind, and returns them.
    #[track_caller]
    pub fn wait_count(&self, kind: &str, count: usize) -> Vec<Value> {
        eventually(|| match self.list(kind) {
            found if found.len() == count => Ok(found),
            _ => Err(format!("{count} of kind {kind}, not {:?}", self.names(kind))),
        })
    }

    pub fn path(&self, object: &str) -> String {
        let (kind, name) = object.split_once('/').expect("objects are named Kind/name");
        format!("{}/{name}", self.collection(&self.management.served(kind)))
    }

    fn collection(&self, served: &Served) -> String {
        let root = if served.api_version.contains('/') { "apis" } else { "api" };
        let scope =
            if served.is_namespaced { format!("/namespaces/{}", self.namespace) } else { String::new() };
        format!("/{root}/{}{scope}/{}", served.api_version, served.plural)
    }
}

/// The entry of `status.conditions`, or null.
pub fn condition<'a>(object: &'a Value, r#type: &str) -> &'a Value {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.find(|condition| condition["type"] == r#type).unwrap_or(&Value::Null)
}

/// How many workers a Cluster has, once it is Available with all of them up to date and available.
pub fn finished_workers(cluster: &Value) -> Option<u64> {
    let (workers, available) = (&cluster["status"]["workers"], condition(cluster, "Available"));
    let counters = ["replicas", "availableReplicas", "upToDateReplicas"];
    let is_finished = available["status"] == "True"
        && available["observedGeneration"] == cluster["metadata"]["generation"]
        && counters.iter().all(|counter| workers[counter] == workers["desiredReplicas"]);
    workers["desiredReplicas"].as_u64().filter(|_| is_finished)
}

fn shown(mut object: Value) -> String {
    object["metadata"].as_object_mut().unwrap().remove("managedFields");
    format!("{object:#}")
}

fn dedent(text: &str) -> String {
    let lines = text.lines().filter(|line| !line.trim().is_empty());
    let margin = lines.map(|line| line.len() - line.trim_start().len()).min().unwrap_or_default();
    text.lines().map(|line| line.get(margin..).unwrap_or_default()).collect::<Vec<_>>().join("\n")
}
