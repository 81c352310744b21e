//! The old API versions, on the shared management cluster.

use std::sync::OnceLock;

use serde_json::{Value, json};

use super::manager::Manager;
use super::{Management, eventually};

const NAMESPACE: &str = "converter";

impl Management {
    /// Serves them from here on, through a manager that does nothing else. That restarts every watch and slows every
    /// write, so only the tests of `make conformance` call it, before anything else.
    pub fn serve_old_versions(&self) {
        static CONVERTER: OnceLock<Manager> = OnceLock::new();
        CONVERTER.get_or_init(|| self.start_converter());
    }

    fn start_converter(&self) -> Manager {
        let create =
            |path: &str, object: Value| self.request("POST", path, "application/json", &object).unwrap();
        let mut manager = Manager::new(&self.scratch, NAMESPACE, "cluster", &[]);
        let (address, core) = (manager.address, format!("/api/v1/namespaces/{NAMESPACE}"));
        let metadata = json!({"name": NAMESPACE});
        create("/api/v1/namespaces", json!({"metadata": metadata}));
        create(&format!("{core}/serviceaccounts"), json!({"metadata": metadata}));
        let spec = json!({"type": "ExternalName", "externalName": address});
        create(&format!("{core}/services"), json!({"metadata": metadata, "spec": spec}));
        let binding = json!({
            "metadata": metadata,
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "cluster-admin"},
            "subjects": [{"kind": "ServiceAccount", "name": NAMESPACE, "namespace": NAMESPACE}],
        });
        create("/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", binding);

        let mut crds = capstan_api::crds();
        for service in
            crds.iter_mut().filter_map(|crd| crd.pointer_mut("/spec/conversion/webhook/clientConfig/service"))
        {
            json_patch::merge(service, &json!({"namespace": NAMESPACE, "name": NAMESPACE, "port": 9443}));
        }
        self.install(&crds);

        std::fs::write(&manager.kubeconfig, self.kubeconfig_of(NAMESPACE, NAMESPACE)).unwrap();
        manager.flags.retain(|flag| !flag.starts_with("--webhook-port"));
        manager.flags.extend([format!("--webhook-host={address}"), format!("--webhook-service={NAMESPACE}")]);
        manager.start();
        for kind in capstan_api::conversion::kinds() {
            let crd = crds.iter().find(|crd| crd["spec"]["names"]["kind"] == *kind.name).unwrap();
            let old = format!("{}/{}", kind.group, crd["spec"]["versions"][1]["name"].as_str().unwrap());
            eventually(|| self.get(&format!("/apis/{old}/{}?limit=1", kind.plural)).map_err(|(_, why)| why));
        }
        manager
    }
}
