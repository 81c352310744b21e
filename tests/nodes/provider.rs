//! An infrastructure provider for the scripted kinds, whose hosts are real machines.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use capstan::api::names::label;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::balancer::Balancer;
use super::machine::Machine;
use crate::support::{Test, management};

/// By the name of the InfraMachine.
type Machines = Mutex<BTreeMap<String, Machine>>;

/// Its machines end with it.
pub struct Provider {
    machines: Arc<Machines>,
    thread: JoinHandle<()>,
}

impl Provider {
    pub fn start(test: &Test) -> Self {
        let (machines, test) = (Arc::default(), Test::within(management(), &test.namespace));
        let (shared, balancer): (Weak<Machines>, _) = (Arc::downgrade(&machines), Balancer::start());
        let thread = thread::spawn(move || {
            while let Some(machines) = shared.upgrade() {
                reconcile(&test, &balancer, &mut machines.lock());
                drop(machines);
                thread::sleep(Duration::from_millis(300));
            }
        });
        Self { machines, thread }
    }

    pub fn assert_well(&self) {
        assert!(!self.thread.is_finished(), "the provider has failed");
        let failure = self.machines.lock().values_mut().find_map(Machine::failure);
        assert!(failure.is_none(), "a machine has failed:\n{}", failure.unwrap_or_default());
    }

    pub fn running(&self) -> usize {
        self.machines.lock().len()
    }
}

fn reconcile(test: &Test, balancer: &Balancer, machines: &mut BTreeMap<String, Machine>) {
    if test.try_get("InfraCluster/demo").is_some_and(|it| it["status"].is_null()) {
        test.provision("InfraCluster/demo");
    }
    for host in test.list("InfraMachine") {
        let name = host["metadata"]["name"].as_str().unwrap();
        let object = format!("InfraMachine/{name}");
        if host["metadata"]["deletionTimestamp"].is_string() {
            machines.remove(name).into_iter().for_each(|machine| balancer.remove(machine.address));
            test.patch(&object, json!({"metadata": {"finalizers": null}}));
        } else if !machines.contains_key(name)
            && let Some((owner, data)) = bootstrap_data(test, &host)
        {
            test.patch(&object, json!({"metadata": {"finalizers": ["test.cluster.x-k8s.io/machine"]}}));
            let machine = Machine::boot(name, owner["spec"]["version"].as_str().unwrap(), &data);
            if owner["metadata"]["labels"][label::CONTROL_PLANE].is_string() {
                balancer.add(machine.address);
            }
            machines.insert(name.to_owned(), machine);
            test.patch(&object, json!({"spec": {"providerID": format!("nodes://{name}")}}));
            test.provision(&object);
        }
    }
}

/// With the Machine that it is for.
fn bootstrap_data(test: &Test, host: &Value) -> Option<(Value, String)> {
    let owner =
        test.try_get(&format!("Machine/{}", host["metadata"]["ownerReferences"][0]["name"].as_str()?))?;
    let secret = test.get(&format!("Secret/{}", owner["spec"]["bootstrap"]["dataSecretName"].as_str()?));
    let data = BASE64_STANDARD.decode(secret["data"]["value"].as_str()?).unwrap();
    Some((owner, String::from_utf8(data).unwrap()))
}
