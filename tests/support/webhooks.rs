//! The admission webhooks and the deletion guard. A standby replica serves them for most tests, as one does in
//! production, so a test can write while its own manager is down. [`prepare`] has the test's manager serve them instead.

use std::net::Ipv4Addr;
use std::sync::{Arc, OnceLock};

use serde_json::{Value, json};

use super::provider::reference;
use super::{Management, Test, eventually, management};

const PORT: u16 = 9443;
/// On the namespaces that the standby replica's webhooks apply to.
const STANDBY_LABEL: &str = "test.cluster.x-k8s.io/webhooks";

/// Leaves it to [`enforce`] to send anything to the manager's webhooks.
pub fn prepare(controllers: &str) -> Test {
    let mut test = Test::prepare_without_webhooks(controllers, &[]);
    listen(&mut test);
    test
}

/// Puts every admission hook in force, for the test's namespace alone, and starts the manager.
pub fn enforce(test: &mut Test) {
    register(test, &json!({"kubernetes.io/metadata.name": test.namespace}), Vec::new());
    test.manager.start();
    await_refusal(test);
}

/// Puts the standby replica's webhooks in force for the test's namespace. The replica is started on first use.
pub(super) fn use_standby(test: &Test) {
    static STANDBY: OnceLock<Test> = OnceLock::new();
    STANDBY.get_or_init(|| start_standby(management()));
    send_to_standby(test);
}

pub fn send_to_standby(test: &Test) {
    test.patch(
        &format!("Namespace/{}", test.namespace),
        json!({"metadata": {"labels": {STANDBY_LABEL: ""}}}),
    );
    await_refusal(test);
}

pub fn start_standby(management: &Arc<Management>) -> Test {
    let flags = ["--leader-elect", "--core-lease=standby/taken"];
    let mut standby = Test::prepare_in(management, "standby".to_owned(), "cluster", &flags);
    standby.authorize_manager_everywhere();
    standby.manager.flags.retain(|flag| !flag.starts_with("--namespace"));
    standby.apply(json!({
        "apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": "taken"},
        "spec": {"holderIdentity": "another", "leaseDurationSeconds": i32::MAX},
    }));
    listen(&mut standby);
    let guard =
        capstan_sandbox::guard_webhooks(&json!({"namespace": "standby", "name": "hooks", "port": PORT}));
    register(&standby, &json!({STANDBY_LABEL: ""}), guard.unwrap());
    standby.manager.start();
    standby
}

fn listen(test: &mut Test) {
    let address = Ipv4Addr::new(127, rand::random_range(128..255), rand::random(), rand::random());
    let spec = json!({"type": "ExternalName", "externalName": address});
    test.apply(json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "hooks"}, "spec": spec}));
    test.manager.flags.retain(|flag| !flag.starts_with("--webhook-port"));
    test.manager.flags.extend([
        format!("--webhook-host={address}"),
        format!("--webhook-port={PORT}"),
        format!("--webhook-configurations={0},{0}", test.namespace),
        "--webhook-service=hooks".to_owned(),
    ]);
}

/// Sends the requests of the namespaces that have `labels` to the test's manager.
fn register(test: &Test, labels: &Value, guard: Vec<Value>) {
    let service = json!({"namespace": "$NAMESPACE", "name": "hooks", "port": PORT});
    for (kind, is_mutating, guard) in [("Mutating", true, Vec::new()), ("Validating", false, guard)] {
        let mut webhooks = capstan_sandbox::admission_webhooks(is_mutating, &service).unwrap();
        // The selector would let through every test's ExtensionConfigs.
        webhooks.iter_mut().for_each(|webhook| webhook["rules"][0]["scope"] = "Namespaced".into());
        webhooks.extend(guard);
        for webhook in &mut webhooks {
            webhook["namespaceSelector"] = json!({"matchLabels": labels});
        }
        test.apply(json!({
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": format!("{kind}WebhookConfiguration"),
            "metadata": {"name": "$NAMESPACE"},
            "webhooks": webhooks,
        }));
    }
}

fn await_refusal(test: &Test) {
    // The schema refuses this version unless it is defaulted, and only a validating hook refuses the count.
    let template = json!({"spec": {"infrastructureRef": reference("InfraMachineTemplate/small")}});
    let probe = json!({
        "apiVersion": "controlplane.cluster.x-k8s.io/v1alpha1", "kind": "ControlPlane", "metadata": {"name": "probe"},
        "spec": {"version": "1.34.3", "replicas": 2, "machineTemplate": template},
    });
    let path = format!("{}?dryRun=All", test.path("ControlPlane/").trim_end_matches('/'));
    eventually(|| match test.management.request("POST", &path, "application/json", &probe) {
        Err((422, message)) if message.contains("denied the request") => Ok(()),
        other => Err(format!("the API server to call the hooks, after {other:?}")),
    });
}
