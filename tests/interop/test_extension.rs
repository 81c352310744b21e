//! Installs and runs Cluster API's test extension.

use std::fs;

use serde_json::{Value, json};

use super::pod::Pod;
use super::site::Site;
use super::{given, text};
use crate::providers::controller::{self, Release};

const NAMESPACE: &str = "test-extension-system";
const SERVICE: &str = "test-extension-webhook-service";

/// The site must have a core provider in clusterctl's inventory.
pub fn run(site: &Site) -> Pod {
    let manifests = given("UPSTREAM_SOURCE").join("test/extension/config/default");
    Release::build(site, "runtime-extension-test-extension", &manifests).install(site, &[]);
    let pod = controller::run(site, NAMESPACE, &given("TEST_EXTENSION"), |command, ports, certificates| {
        command.arg(format!("--health-addr=127.0.0.1:{}", ports.health));
        command.arg(format!("--webhook-port={}", ports.webhook)).arg("--webhook-cert-dir").arg(certificates);
        command.args(["--leader-elect=false", "--diagnostics-address=0"]);
    });

    // Managers dial an extension by its Service's name. An earlier site may have had the same one.
    let (path, name) = (given("HOSTS_FILE"), format!("{SERVICE}.{NAMESPACE}.svc"));
    let service = site.namespace(NAMESPACE).get(&format!("Service/{SERVICE}"));
    let hosts = fs::read_to_string(&path).unwrap();
    let others = String::from_iter(hosts.split_inclusive('\n').filter(|line| !line.contains(&name)));
    fs::write(path, format!("{} {name}\n{others}", text(&service["spec"]["clusterIP"]))).unwrap();
    pod
}

/// An ExtensionConfig whose hooks never block.
pub fn config(name: &str, namespaces: &[&str]) -> Value {
    let annotations =
        json!({"runtime.cluster.x-k8s.io/inject-ca-from-secret": format!("{NAMESPACE}/{SERVICE}-cert")});
    let selected = json!({"key": "kubernetes.io/metadata.name", "operator": "In", "values": namespaces});
    json!({
        "apiVersion": "runtime.cluster.x-k8s.io/v1beta2",
        "kind": "ExtensionConfig",
        "metadata": {"name": name, "annotations": annotations},
        "spec": {
            "clientConfig": {"service": {"name": SERVICE, "namespace": NAMESPACE}},
            "namespaceSelector": {"matchExpressions": [selected]},
            "settings": {"extensionConfigName": name},
        },
    })
}
