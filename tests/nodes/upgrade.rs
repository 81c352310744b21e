//! A control plane grows, and is upgraded while a client writes to it.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{Demo, NEW, OLD};
use crate::support::{Client, condition};

fn grow_and_upgrade(kind: &str) {
    let demo = Demo::found(kind, OLD);
    demo.scale(&demo.control_plane, 3);
    demo.converge("three members", |_| {});
    let old = demo.test.names("Machine");

    let (client, mut lapses) = (Client::start(&demo.kubeconfig()), BTreeSet::new());
    demo.test.patch(&demo.control_plane, json!({"spec": {"version": NEW}}));
    demo.converge("upgraded", |control_plane: &Value| {
        let available = condition(control_plane, "Available");
        lapses.extend((available["status"] != "True").then(|| available["message"].to_string()));
        assert!(control_plane["status"]["replicas"].as_u64() <= Some(4));
    });
    let written = client.finish();
    println!("{kind}: {written}");
    written.assert_all_among(&demo.kubectl("get configmaps -o=jsonpath={.items[*].metadata.name}"));
    assert_eq!(lapses, BTreeSet::new(), "it was not Available throughout");

    demo.test.patch("MachineDeployment/workers", json!({"spec": {"template": {"spec": {"version": NEW}}}}));
    demo.converge("the worker upgraded", |_| {});
    assert!(demo.test.names("Machine").iter().all(|name| !old.contains(name)));
    assert_eq!(demo.kubectl("get nodes -o=jsonpath={..kubeletVersion}"), [NEW; 4].join(" "));
    demo.kubectl("-n kube-system rollout status daemonset/kube-proxy --timeout=3m");
    assert!(demo.kubectl("-n kube-system get daemonset/kube-proxy -o=jsonpath={..image}").ends_with(NEW));
    // Both come through the kubelets' port-forwarding.
    assert_eq!(condition(&demo.test.get(&demo.control_plane), "EtcdClusterHealthy")["status"], "True");
    let dated =
        demo.test.list("Machine").into_iter().filter(|it| it["status"]["certificatesExpiryDate"].is_string());
    assert_eq!(dated.count(), 3);
    demo.finish();
}

#[test]
#[ignore = "needs root and Debian's packages"]
fn a_kubeadm_control_plane_grows_and_is_upgraded_with_no_write_lost() {
    grow_and_upgrade("KubeadmControlPlane");
}

#[test]
#[ignore = "needs root and Debian's packages"]
fn a_control_plane_grows_and_is_upgraded_with_no_write_lost() {
    grow_and_upgrade("ControlPlane");
}
