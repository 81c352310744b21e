//! A cluster is moved into itself, and Capstan's Pods there replace the control plane that they run on.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use serde_json::{Value, json};

use super::api::Api;
use super::chart::{REPOSITORY, add_image};
use super::machine::EXTRA_IMAGE;
use super::{Demo, NEW, OLD};
use crate::support::{condition, management, output, provider, setting, tool};

/// Both replicas run on the control plane, so that the upgrade has to evict the one that is carrying it out.
fn install(demo: &Demo) {
    let role = json!({
        "apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole",
        "metadata": {"name": "scripted", "labels": {"cluster.x-k8s.io/aggregate-to-manager": "true"}},
        "rules": [{"apiGroups": [provider::GROUP], "resources": ["*"], "verbs": ["*"]}],
    });
    let mut crds = Vec::from(["InfraCluster", "InfraMachine", "InfraMachineTemplate"].map(provider::crd));
    // clusterctl moves only the kinds that have its label.
    crds.iter_mut().for_each(|crd| crd["metadata"]["labels"]["clusterctl.cluster.x-k8s.io"] = json!(""));
    management().install(&crds);
    crds.push(role);
    let file = management().scratch.join("provider.json");
    fs::write(&file, json!({"apiVersion": "v1", "kind": "List", "items": crds}).to_string()).unwrap();
    demo.kubectl(&format!("apply -f {}", file.display()));

    let place = json!({"node-role.kubernetes.io/control-plane": ""});
    let values = format!("--set=image.repository={REPOSITORY} --set-json=nodeSelector={place}");
    let arguments =
        format!("install capstan charts/capstan -n capi-system --create-namespace {values} --wait");
    output(&mut demo.command(tool("helm"), &arguments));
}

fn move_into_itself(demo: &mut Demo) {
    let target = Arc::new(Api::new(&demo.kubeconfig(), &demo.test.namespace));
    let arguments = format!(
        "move --namespace={} --kubeconfig={} --to-kubeconfig={}",
        demo.test.namespace,
        management().kubeconfig.display(),
        demo.kubeconfig().display()
    );
    let mut clusterctl = demo.command(setting("CLUSTERCTL"), &arguments);
    demo.provider
        .follow(target.clone(), || _ = output(clusterctl.env("CLUSTERCTL_DISABLE_VERSIONCHECK", "true")));
    demo.api = target;
    assert_eq!(demo.test.names("Machine"), [""; 0]);
    demo.test.assert_quiet();
    demo.test.manager.kill();
}

fn machines(demo: &Demo) -> BTreeSet<String> {
    let mut found = None;
    demo.wait("a list of Machines", || {
        found = demo.api.list("Machine");
        found.is_some()
    });
    found.iter().flatten().map(|machine| machine["metadata"]["name"].as_str().unwrap().to_owned()).collect()
}

#[test]
#[ignore = "needs root, Debian's packages and clusterctl"]
fn a_cluster_that_manages_itself_upgrades_the_control_plane_that_its_managers_run_on() {
    assert!(setting::<PathBuf>("CLUSTERCTL").is_file(), "CLUSTERCTL must be the path of clusterctl");
    add_image();
    let mut demo = Demo::found("KubeadmControlPlane", OLD);
    let before = machines(&demo);
    install(&demo);
    move_into_itself(&mut demo);
    demo.converge("at rest in itself", |_| {});
    demo.wait("Available", || {
        demo.api
            .get("Cluster/demo")
            .is_some_and(|cluster| condition(&cluster, "Available")["status"] == "True")
    });
    assert_eq!(machines(&demo), before);

    demo.api.patch(&demo.control_plane, json!({"spec": {"version": NEW}})).unwrap();
    demo.converge("upgraded", |control_plane: &Value| {
        assert!(control_plane["status"]["replicas"].as_u64() <= Some(2))
    });
    let after = machines(&demo);
    let [new] = Vec::from_iter(after.difference(&before))[..] else { panic!("{before:?} became {after:?}") };
    assert_eq!((after.len(), demo.provider.running()), (2, 2));
    assert_eq!(demo.kubectl(&format!("get node {new} -o=jsonpath={{..kubeletVersion}}")), NEW);
    demo.kubectl("-n capi-system rollout status deployment/capi-controller-manager --timeout=3m");
    assert_eq!(
        demo.kubectl("-n capi-system get pods -o=jsonpath={.items[*].spec.nodeName}"),
        format!("{new} {new}")
    );
    // This comes through a port-forward, at the in-cluster address.
    assert_eq!(
        condition(&demo.api.get(&demo.control_plane).unwrap(), "EtcdClusterHealthy")["status"],
        "True"
    );
    let log = demo.kubectl("-n capi-system logs --selector=control-plane=controller-manager --tail=-1");
    println!("restarts: {}\n{log}", demo.kubectl("-n capi-system get pods -o=jsonpath={..restartCount}"));
    assert!(log.contains("in-cluster address") && !log.contains("ERROR"));

    // A cluster cannot delete itself, so its machines end with the provider.
    fs::remove_file(EXTRA_IMAGE).unwrap();
    demo.test.manager.start();
    demo.test.finish();
}
