//! The provider and the class that a run's clusters use.

use std::any::Any;
use std::fs;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use super::fleet::Size;
use crate::e2e::dev;
use crate::interop::given;
use crate::interop::site::Site;
use crate::support::provider::{self, GROUP};
use crate::support::{Process, Test, eventually, setting};

const WORKERS_TEMPLATE: &str = "/spec/workers/machineDeployments/0/infrastructure/templateRef/name";

/// Whether the run uses Cluster API's Dev provider, in place of the simulator.
pub fn is_dev() -> bool {
    match setting::<String>("WORKLOAD").as_str() {
        "simulated" => false,
        "dev" => true,
        other => panic!("WORKLOAD is {other}, and must be simulated or dev"),
    }
}

pub struct Workload {
    _provider: Box<dyn Any>,
    pub class: &'static str,
    pub worker_class: &'static str,
    /// It is 0 for a hosted control plane.
    pub control_plane_machines: usize,
    /// The path of their collection.
    pub hosts: String,
    /// The pointer to the field of a host that the rollout changes, and its values before and after.
    pub marker: (&'static str, [&'static str; 2]),
    /// The JSON patch of the class that starts the rollout.
    pub rollout: Value,
}

impl Workload {
    /// Installs and starts the provider, and applies the class in `test`'s namespace.
    pub fn install(site: &Site, test: &Test, size: Size) -> Self {
        // The benchmark measures the rate of plain writes with one of these kinds.
        site.cluster.install(&provider::crds());
        let workload = if is_dev() { Self::dev(site, test) } else { Self::simulated(site, test, size) };
        test.wait_condition(&format!("ClusterClass/{}", workload.class), "VariablesReady", "True");
        workload
    }

    fn simulated(site: &Site, test: &Test, size: Size) -> Self {
        let mut objects: Vec<Value> = serde_saphyr::from_multiple(include_str!("class.yaml")).unwrap();
        let patches = objects.last_mut().unwrap()["spec"]["patches"].as_array_mut().unwrap();
        patches.extend((0..size.patches).map(further_patch));
        objects.iter().for_each(|object| test.apply(object));
        let process = Process::spawn(
            Command::new(std::env::current_exe().unwrap())
                .args(["simulator::process", "--exact", "--ignored", "--nocapture"])
                .env("SIMULATOR_KUBECONFIG", &site.cluster.kubeconfig)
                .stdout(Stdio::null()),
        );
        Self {
            _provider: Box::new(process),
            class: "standard",
            worker_class: "worker",
            control_plane_machines: 0,
            hosts: format!("/apis/{GROUP}/v1/inframachines"),
            marker: ("/spec/size", ["small", "large"]),
            rollout: json!([{"op": "replace", "path": WORKERS_TEMPLATE, "value": "large"}]),
        }
    }

    /// The class is the provider's own. The rollout moves all its Machines to a template that differs only in a jitter.
    fn dev(site: &Site, test: &Test) -> Self {
        const JITTER: &str = "/spec/backend/inMemory/vm/provisioning/startupJitter";
        const CONTROL_PLANE_TEMPLATE: &str = "/spec/controlPlane/machineInfrastructure/templateRef/name";
        let (_, pod) = dev::start_provider(site);
        let class =
            given("UPSTREAM_SOURCE").join("test/infrastructure/docker/templates/clusterclass-in-memory.yaml");
        let objects: Vec<Value> = serde_saphyr::from_multiple(&fs::read_to_string(class).unwrap()).unwrap();
        let mut next = objects.iter().find(|it| it["kind"] == "DevMachineTemplate").unwrap().clone();
        next["metadata"]["name"] = "next".into();
        *next["spec"]["template"].pointer_mut(JITTER).unwrap() = "0.1".into();
        for object in objects.iter().chain([&next]) {
            // The API server takes a moment to reach the provider's webhooks.
            eventually(|| test.try_apply(object).map_err(|(_, message)| message));
        }
        let edits = [WORKERS_TEMPLATE, CONTROL_PLANE_TEMPLATE]
            .map(|path| json!({"op": "replace", "path": path, "value": "next"}));
        Self {
            _provider: Box::new(pod),
            class: "in-memory",
            worker_class: "default-worker",
            control_plane_machines: 3,
            hosts: "/apis/infrastructure.cluster.x-k8s.io/v1beta2/devmachines".to_owned(),
            marker: (JITTER, ["0.2", "0.1"]),
            rollout: json!(edits),
        }
    }
}

/// It has a condition and a template, and applies to each deployment.
fn further_patch(number: usize) -> Value {
    let resources = json!({"machineDeploymentClass": {"names": ["worker"]}});
    let selector = json!({"apiVersion": format!("{GROUP}/v1"), "kind": "InfraMachineTemplate", "matchResources": resources});
    let template = format!("{{{{ .region }}}}-{{{{ .builtin.machineDeployment.topologyName }}}}-{number}");
    let change = json!({"op": "add", "path": format!("/spec/template/spec/tag{number}"), "valueFrom": {"template": template}});
    json!({
        "name": format!("tag-{number}"),
        "enabledIf": "{{ gt (int .maxPods) 0 }}",
        "definitions": [{"selector": selector, "jsonPatches": [change]}],
    })
}
