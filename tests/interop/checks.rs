//! What a fleet must go through unharmed, whoever manages it.

use serde_json::{Value, json};

use super::fleet::{Census, Fleet};
use super::{differences, items, text};

const GROWING: [&str; 4] = ["Machine", "MachineSet", "InfraMachineTemplate", "KubeadmConfigTemplate"];

impl Fleet {
    /// Runs `switch` on a fleet at rest. It must change no object's identity, owners, labels or spec.
    pub fn assert_harmless<T>(&self, what: &str, switch: impl FnOnce() -> T) -> T {
        let (before, earlier) = (self.census(), self.writes.list().len());
        let managers = switch();
        self.converge();
        let (machines, writes) = (count(&before, "Machine"), self.writes.list().len() - earlier);
        println!("{what}: {} objects, {machines} Machines, {writes} writes", before.len());
        self.assert_no_birth_or_death(earlier);
        let changes = changes(&before, &self.census());
        assert!(changes.is_empty(), "{what}:\n{}", changes.join("\n"));
        managers
    }

    /// Not even of an object that came and went, since the first `earlier` writes.
    pub fn assert_no_birth_or_death(&self, earlier: usize) {
        let mut writes = self.writes.list().split_off(earlier);
        writes
            .retain(|it| [" machine", " kubeadm", " infra", " hosted"].iter().any(|kind| it.contains(kind)));
        writes.retain(|it| it.starts_with("delete") || it.ends_with(" 201"));
        assert!(writes.is_empty(), "{writes:#?}");
    }

    /// Adds a Machine to a deployment of `plain` and of each of `clusters`. That must replace nothing, and make no set
    /// or template.
    pub fn assert_scales(&self, clusters: &[&str], replicas: i32) {
        let before = self.census();
        self.test.patch("MachineDeployment/plain-web/scale", json!({"spec": {"replicas": replicas}}));
        clusters.iter().for_each(|cluster| self.edit_workers(cluster, "replicas", replicas.into()));
        self.converge();
        let after = self.census();
        let is_kept = |title: &&String| {
            after.get(*title).is_some_and(|it| it["metadata"]["uid"] == before[*title]["metadata"]["uid"])
        };
        let lost: Vec<&String> = before.keys().filter(|title| !is_kept(title)).collect();
        assert!(lost.is_empty(), "scaling replaced {lost:#?}");
        let growth = GROWING.map(|kind| count(&after, kind) - count(&before, kind));
        assert_eq!(growth, [clusters.len() + 1, 0, 0, 0]);
    }

    /// Rolls a deployment of `plain` and one of `classy`, which leaves old sets and a rotated template.
    pub fn assert_rolls(&self, size: &str, replicas: usize) {
        let before = self.census();
        let moved = json!({"spec": {"template": {"spec": {"failureDomain": size}}}});
        self.test.patch("MachineDeployment/plain-web", moved);
        self.edit_workers("classy", "variables", json!({"overrides": [{"name": "size", "value": size}]}));
        self.converge();
        let mut new = self.census();
        new.retain(|title, _| !before.contains_key(title));
        assert_eq!(GROWING.map(|kind| count(&new, kind)), [2 * replicas, 2, 1, 0]);
    }
}

/// The lines of [`differences`] in what says who an object is, who owns it and what it asks for.
pub fn changes(before: &Census, after: &Census) -> Vec<String> {
    let essence = |census: &Census| -> Value {
        let of = |object: &Value| {
            let meta = &object["metadata"];
            let owners = items(&meta["ownerReferences"]).iter();
            let owners = owners.map(|it| {
                (format!("{}/{}", text(&it["kind"]), text(&it["name"])), json!(it["controller"] == true))
            });
            json!({
                "uid": meta["uid"], "deleted": meta["deletionTimestamp"], "labels": meta["labels"],
                "owners": Value::from_iter(owners), "spec": object["spec"], "data": object["data"],
            })
        };
        census.iter().map(|(title, object)| (title, of(object))).collect()
    };
    let mut lines = differences("", &essence(before), &essence(after));
    // Cluster API would lose these with the first Machine, so Capstan makes the Cluster an owner too.
    for key in ["ca", "etcd", "proxy", "sa"] {
        lines.retain(|line| *line != format!(".Secret/plain-{key}.owners.Cluster/plain: null, false"));
    }
    lines
}

fn count(census: &Census, kind: &str) -> usize {
    census.keys().filter(|title| title.starts_with(&format!("{kind}/"))).count()
}
