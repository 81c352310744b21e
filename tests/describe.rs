use std::io::Read;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};

use crate::support::fixtures::apply_cluster;
use crate::support::provider::{GROUP, reference, reported};
use crate::support::{CAPSTAN, Test, eventually, management};

fn describe(kubeconfig: &Path, arguments: &[&str]) -> Command {
    let mut command = Command::new(CAPSTAN);
    command.arg("describe").args(arguments).env("KUBECONFIG", kubeconfig);
    command
}

/// Standard output, or else standard error.
fn run(mut command: Command) -> Result<String, String> {
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

/// Ends the process if the test fails.
struct Running(Child);

impl Running {
    fn assert_ends_well(&mut self) {
        assert!(eventually(|| self.0.try_wait().unwrap().ok_or("describe to end".to_owned())).success());
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

#[test]
fn describe_follows_a_cluster_from_blocked_to_gone_with_rights_in_one_namespace() {
    let test = Test::start("cluster,machine");
    let (admin, namespace) = (&management().kubeconfig, test.namespace.as_str());
    // The administrator, reduced to a user who may read some kinds in this namespace, and no CRDs.
    let viewer = management().scratch.join(format!("{namespace}-viewer.kubeconfig"));
    let mut config: Value = serde_saphyr::from_str(&std::fs::read_to_string(admin).unwrap()).unwrap();
    config["users"][0]["user"]["as"] = format!("system:serviceaccount:{namespace}-viewers:viewer").into();
    config["contexts"][0]["context"]["namespace"] = namespace.into();
    std::fs::write(&viewer, config.to_string()).unwrap();
    test.apply(format!(
        "
        apiVersion: rbac.authorization.k8s.io/v1
        kind: Role
        metadata: {{name: viewer}}
        rules:
        - apiGroups: [cluster.x-k8s.io, {GROUP}]
          resources: [clusters, machines, machinesets, machinedeployments, machinepools, infraclusters, oldhostedcontrolplanes]
          verbs: [list, watch]
        ---
        apiVersion: rbac.authorization.k8s.io/v1
        kind: RoleBinding
        metadata: {{name: viewer}}
        roleRef: {{apiGroup: rbac.authorization.k8s.io, kind: Role, name: viewer}}
        subjects: [{{kind: ServiceAccount, name: viewer, namespace: $NAMESPACE-viewers}}]
        "
    ));
    let error = run(describe(admin, &["demo", "-n", namespace])).unwrap_err();
    // It may go on to suggest other tests' Clusters.
    assert!(
        error.starts_with(&format!("error: there is no Cluster demo in namespace {namespace}")),
        "{error}"
    );
    assert!(run(describe(&viewer, &["demo", "-n", "default"])).unwrap_err().contains("forbidden"));

    let (infrastructure, control_plane) = ("InfraCluster/demo", "OldHostedControlPlane/demo");
    let refs =
        json!({"infrastructureRef": reference(infrastructure), "controlPlaneRef": reference(control_plane)});
    apply_cluster(&test, "demo", refs);
    test.wait_condition("Cluster/demo", "InfrastructureReady", "ObjectDoesNotExist");
    eventually(|| run(describe(&viewer, &["demo"])));

    let log = management().scratch.join(format!("{namespace}-describe.log"));
    let output = std::fs::File::create(&log).unwrap();
    let mut watch = Running(describe(&viewer, &["demo", "--watch"]).stdout(output).spawn().unwrap());
    let wait_for = |text: &str| {
        eventually(|| {
            let all = std::fs::read_to_string(&log).unwrap();
            let frame = all.rsplit("NAME ").next().unwrap().to_owned();
            if frame.contains(text) { Ok(frame) } else { Err(format!("{text:?} in {frame}")) }
        })
    };
    wait_for("InfraCluster/demo: NotFound");

    test.provide(infrastructure, json!({"controlPlaneEndpoint": {"host": "127.0.0.1", "port": 6443}}));
    test.provide(control_plane, json!({}));
    let quota = reported("Ready", "False", "NoQuota", "\x1b[31mOut of addresses");
    test.patch_status(infrastructure, json!({"conditions": [quota]}));
    let frame = wait_for("InfraCluster/demo: NoQuota, for ");
    assert_eq!(frame.matches(r"\u001b[31mOut of addresses").count(), 1, "{frame}");

    test.patch_status(infrastructure, json!({"conditions": null}));
    test.provision(infrastructure);
    test.provision(control_plane);
    test.connect_workload("demo");
    wait_for("Nothing is blocking.");

    // A reader that has gone away ends the watch quietly.
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut unread =
        Running(describe(&viewer, &["demo", "-w"]).stdout(writer).stderr(Stdio::piped()).spawn().unwrap());
    unread.assert_ends_well();
    assert_eq!(unread.0.stderr.take().unwrap().read(&mut [0]).unwrap(), 0);

    test.provide("InfraMachine/lone", json!({}));
    test.patch_status(
        "InfraMachine/lone",
        json!({"conditions": [reported("Ready", "False", "NoImage", "No such image")]}),
    );
    test.apply(json!({
        "apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "Machine", "metadata": {"name": "lone"},
        "spec": {
            "clusterName": "demo",
            "bootstrap": {"dataSecretName": "data"},
            "infrastructureRef": reference("InfraMachine/lone"),
        },
    }));
    // The viewer may not read the provider's object, and still learns its message from the Machine.
    let frame = wait_for("Machine/lone: NoImage");
    assert!(frame.contains("No such image") && frame.contains("forbidden"), "{frame}");
    test.settle();
    let json = run(describe(admin, &["demo", "-n", namespace, "-o", "json"])).unwrap();
    let mut blocking = serde_json::from_str::<Value>(&json).unwrap()["blocking"].take();
    assert!(blocking[0].as_object_mut().unwrap().remove("since").is_some());
    let expected =
        json!([{"kind": "InfraMachine", "names": ["lone"], "reason": "NoImage", "message": "No such image"}]);
    assert_eq!(blocking, expected);

    test.patch(infrastructure, json!({"metadata": {"finalizers": ["example.com/provider"]}}));
    test.delete("Cluster/demo");
    wait_for("These finalizers remain: example.com/provider");
    test.patch(infrastructure, json!({"metadata": {"finalizers": null}}));
    watch.assert_ends_well();
    let all = std::fs::read_to_string(&log).unwrap();
    assert!(all.ends_with("Cluster demo is gone.\n") && !all.contains('\x1b'), "{all}");
    test.finish();
}
