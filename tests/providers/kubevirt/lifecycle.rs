//! The ClusterClass for KubeVirt that Kamaji's provider ships, as it is.

use std::thread::sleep;
use std::time::Duration;

use serde_json::{Value, json};

use super::kamaji::Kamaji;
use super::{CLUSTER, Stage};
use crate::interop::{given, text};
use crate::providers::start_capstan;
use crate::support::{condition, output, patiently};

const VARIABLES: [(&str, &str); 6] = [
    ("CLUSTER_CLASS_NAME", "demo"),
    ("CLUSTER_CLASS_NAMESPACE", "default"),
    ("WORKER_CPU_CORES", "2"),
    ("WORKER_MEMORY", "4Gi"),
    ("POD_CIDR", "10.244.0.0/16"),
    ("SERVICE_CIDR", "10.96.0.0/16"),
];
/// That of the image in the KubevirtMachineTemplate `new`.
const VERSION: &str = "v1.33.1";

/// The Cluster, and all else.
fn manifests(stage: &Stage) -> (Vec<Value>, Vec<Value>) {
    let template = given("KAMAJI_SOURCE").join("templates/kubevirt/capi-kamaji-kubevirt-class.yaml");
    let mut command = stage.site.command(given("CLUSTERCTL"), "generate yaml --from");
    command.arg(template).arg("--config").arg(&stage.site.configuration).envs(VARIABLES);
    let objects: Vec<Value> = serde_saphyr::from_multiple(&output(&mut command)).unwrap();
    objects.into_iter().partition(|object| object["kind"] == "Cluster")
}

#[test]
#[ignore = "needs the KubeVirt and Kamaji providers"]
fn a_cluster_of_kamajis_class_is_created_upgraded_repaired_and_deleted() {
    let stage = Stage::start(start_capstan);
    let (kamaji, test) = (Kamaji::start(&stage.site), &stage.test);
    let (cluster, class) = manifests(&stage);
    class.iter().for_each(|object| test.apply(object));
    let kept = stage.inventory();
    test.apply(&cluster[0]);
    let first = stage.await_workers(&kamaji, 3, &[]);
    let endpoint = json!({"host": kamaji.endpoint.ip(), "port": kamaji.endpoint.port()});
    assert_eq!(test.get(CLUSTER)["spec"]["controlPlaneEndpoint"], endpoint);

    // A version comes with its image. Workers wait for the control plane, and are then replaced once for both.
    let control_plane = stage.referent("controlPlaneRef");
    test.patch(CLUSTER, json!({"spec": {"topology": {"version": VERSION}}}));
    test.wait_field(&control_plane.replace("Kamaji", "Tenant"), "/spec/kubernetes/version", VERSION);
    kamaji.step(test);
    test.wait_field(&control_plane, "/status/updatedReplicas", 0);
    stage.use_machine_template("new");
    sleep(Duration::from_secs(10));
    assert_eq!(condition(&test.get(CLUSTER), "TopologyReconciled")["reason"], "ClusterUpgrading");
    assert_eq!(test.names("Machine"), first);
    let second = stage.await_workers(&kamaji, 3, &first);
    for machine in test.list("Machine") {
        assert_eq!(machine["status"]["nodeInfo"]["kubeletVersion"], VERSION);
    }
    assert_eq!(stage.writes_to("Machine").iter().filter(|write| write.ends_with(" 201")).count(), 6);
    test.wait_condition(CLUSTER, "TopologyReconciled", "ReconcileSucceeded");

    let unready = json!([{"type": "Ready", "status": "False", "timeoutSeconds": 1}]);
    stage.edit_workers(json!({"healthCheck": {"checks": {"unhealthyNodeConditions": unready}}}));
    let failed = test.get(&format!("Machine/{}", second[0]));
    kamaji.tenant.set_node_ready(&format!("Node/{}", text(&failed["status"]["nodeRef"]["name"])), false);
    let third = stage.await_workers(&kamaji, 3, &second[..1]);
    assert!(second[1..].iter().all(|machine| third.contains(machine)), "{second:?} became {third:?}");
    patiently(|| (test.names("VirtualMachineInstance").len() == 3).then_some(()).ok_or("3 instances".into()));

    stage.restart_at_rest().finish(&kept);
}
