//! An infrastructure provider for the scripted kinds, whose hosts are real machines.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use capstan_api::names::label;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::api::Api;
use super::balancer::Balancer;
use super::machine::Machine;
use crate::support::Periodic;

/// By the name of the InfraMachine. `None` stands for a host that is lost.
type Machines = Mutex<BTreeMap<String, Option<Machine>>>;

/// Its machines end with it.
pub struct Provider {
    machines: Arc<Machines>,
    /// Locked for the length of a round.
    api: Arc<Mutex<Arc<Api>>>,
    /// It owns the balancer, whose address the next test binds.
    rounds: Periodic,
}

impl Provider {
    pub fn start(api: Arc<Api>, endpoint: Ipv4Addr) -> Self {
        let (machines, api) = (Arc::<Machines>::default(), Arc::new(Mutex::new(api)));
        let (shared, followed, balancer) = (machines.clone(), api.clone(), Balancer::start(endpoint));
        let rounds = Periodic::start(Duration::from_millis(300), move || {
            reconcile(&followed.lock(), &balancer, &mut shared.lock());
        });
        Self { machines, api, rounds }
    }

    /// It stands still while its objects are moved, as a real one does for a paused Cluster.
    pub fn follow(&self, target: Arc<Api>, move_objects: impl FnOnce()) {
        let mut api = self.api.lock();
        move_objects();
        *api = target;
    }

    pub fn assert_well(&self) {
        assert!(!self.rounds.has_panicked(), "the provider has failed");
        let failure = self.machines.lock().values_mut().flatten().find_map(Machine::failure);
        assert!(failure.is_none(), "a machine has failed:\n{}", failure.unwrap_or_default());
    }

    /// The host goes with its disk, and its InfraMachine is not told.
    pub fn lose(&self, name: &str) {
        self.machines.lock().get_mut(name).unwrap().take();
    }

    pub fn running(&self) -> usize {
        self.machines.lock().len()
    }
}

/// It stops at a request that fails, and the next round carries on from there.
fn reconcile(api: &Api, balancer: &Balancer, machines: &mut BTreeMap<String, Option<Machine>>) -> Option<()> {
    let provisioned = json!({"status": {"initialization": {"provisioned": true}}});
    if api.get("InfraCluster/demo").is_some_and(|it| it["status"].is_null()) {
        api.patch("InfraCluster/demo/status", provisioned.clone())?;
    }
    for host in api.list("InfraMachine")? {
        let name = host["metadata"]["name"].as_str().unwrap();
        let object = format!("InfraMachine/{name}");
        if host["metadata"]["deletionTimestamp"].is_string() {
            machines.remove(name).flatten().into_iter().for_each(|machine| balancer.remove(machine.address));
            api.patch(&object, json!({"metadata": {"finalizers": null}}))?;
        } else if machines.contains_key(name) {
            // A move drops the status.
            if host["status"].is_null() {
                api.patch(&object, json!({"spec": {"providerID": format!("nodes://{name}")}}))?;
                api.patch(&format!("{object}/status"), provisioned.clone())?;
            }
        } else if let Some((owner, data)) = bootstrap_data(api, &host) {
            api.patch(&object, json!({"metadata": {"finalizers": ["test.cluster.x-k8s.io/machine"]}}))?;
            let machine = Machine::boot(name, owner["spec"]["version"].as_str().unwrap(), &data);
            if owner["metadata"]["labels"][label::CONTROL_PLANE].is_string() {
                balancer.add(machine.address);
            }
            machines.insert(name.to_owned(), Some(machine));
        }
    }
    Some(())
}

/// With the Machine that it is for.
fn bootstrap_data(api: &Api, host: &Value) -> Option<(Value, String)> {
    let owner = api.get(&format!("Machine/{}", host["metadata"]["ownerReferences"][0]["name"].as_str()?))?;
    let secret = api.get(&format!("Secret/{}", owner["spec"]["bootstrap"]["dataSecretName"].as_str()?))?;
    let data = BASE64_STANDARD.decode(secret["data"]["value"].as_str()?).unwrap();
    Some((owner, String::from_utf8(data).unwrap()))
}
