//! Plays the provider for Machines that a set makes, however many and whatever their names.
//!
//! ```text
//! test.running_cluster("demo");
//! let template = test.worker_template("demo", "small");
//! test.apply(/* a MachineSet or MachineDeployment with that template */);
//! test.provision_until("MachineSet/workers", |set| set["status"]["readyReplicas"] == 3);
//! ```

use serde_json::{Value, json};

use super::provider::reference;
use super::{Test, eventually};

fn name(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap()
}

fn is_deleting(object: &Value) -> bool {
    !object["metadata"]["deletionTimestamp"].is_null()
}

impl Test {
    /// Makes an InfraMachineTemplate and a BootstrapConfigTemplate of this name. Returns a `spec.template` that uses
    /// them, with the label `role: worker`.
    pub fn worker_template(&self, cluster: &str, name: &str) -> Value {
        let [host, config] =
            ["InfraMachineTemplate", "BootstrapConfigTemplate"].map(|kind| format!("{kind}/{name}"));
        for template in [&host, &config] {
            self.provide(template, json!({"template": {"spec": {"size": name}}}));
        }
        json!({
            "metadata": {"labels": {"role": "worker"}},
            "spec": {
                "clusterName": cluster,
                "version": "v1.34.3",
                "bootstrap": {"configRef": reference(&config)},
                "infrastructureRef": reference(&host),
            },
        })
    }

    /// Takes each Machine that `may_advance` one step on: bootstrap data, then a host, then a Ready Node. As with a
    /// real provider, a host waits for the Machine to name its data. Returns how many it advanced.
    pub fn advance_machines(&self, may_advance: impl Fn(&Value) -> bool) -> usize {
        let [machines, configs, hosts, nodes] =
            ["Machine", "BootstrapConfig", "InfraMachine", "Node"].map(|kind| self.list(kind));
        let mut advanced = 0;
        for machine in machines.iter().filter(|machine| !is_deleting(machine) && may_advance(machine)) {
            let spec = &machine["spec"];
            let config = configs.iter().find(|config| spec["bootstrap"]["configRef"]["name"] == name(config));
            let host = hosts.iter().find(|host| spec["infrastructureRef"]["name"] == name(host));
            let has_data = spec["bootstrap"]["dataSecretName"].is_string();
            let node = self.node_name(name(machine));
            match (config, host) {
                (Some(config), _) if config["status"].is_null() => {
                    let status = json!({"initialization": {"dataSecretCreated": true}, "dataSecretName": name(config)});
                    self.patch_unless_gone(
                        &format!("BootstrapConfig/{}/status", name(config)),
                        json!({"status": status}),
                    );
                }
                (_, Some(host)) if has_data && host["status"].is_null() => {
                    let (host, id) =
                        (format!("InfraMachine/{}", name(host)), self.provider_id(name(machine)));
                    self.patch_unless_gone(&host, json!({"spec": {"providerID": id}}));
                    let status = json!({"status": {"initialization": {"provisioned": true}}});
                    self.patch_unless_gone(&format!("{host}/status"), status);
                }
                (_, Some(_)) if has_data && nodes.iter().all(|known| name(known) != node) => {
                    _ = self.add_node_at(name(machine), spec["version"].as_str().unwrap_or("v1.34.3"))
                }
                _ => continue,
            }
            advanced += 1;
        }
        advanced
    }

    /// Provisions every Machine that appears, until the object satisfies `holds`. Returns the object.
    #[track_caller]
    pub fn provision_until(&self, object: &str, holds: impl Fn(&Value) -> bool) -> Value {
        self.provision_chosen_until(|_| true, object, holds)
    }

    /// Patience runs out only while nothing advances.
    #[track_caller]
    pub fn provision_chosen_until(
        &self,
        may_advance: impl Fn(&Value) -> bool,
        object: &str,
        holds: impl Fn(&Value) -> bool,
    ) -> Value {
        loop {
            let reached = eventually(|| match self.try_get(object) {
                Some(found) if holds(&found) => Ok(Some(found)),
                _ if self.advance_machines(&may_advance) > 0 => Ok(None),
                found => Err(format!(
                    "a change to {object}, whose status is {:#}",
                    found.unwrap_or_default()["status"]
                )),
            });
            if let Some(found) = reached {
                return found;
            }
        }
    }

    /// A rollout may delete a Machine at any moment.
    fn patch_unless_gone(&self, object: &str, patch: Value) {
        match self.management.request("PATCH", &self.path(object), "application/merge-patch+json", &patch) {
            Ok(_) | Err((404, _)) => {}
            Err(refusal) => panic!("patching {object}: {refusal:?}"),
        }
    }
}
