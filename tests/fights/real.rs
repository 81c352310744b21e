//! Kamaji and KubeVirt: their real CRDs, and rivals that do what their controllers do.

use serde_json::{Value, json};

use super::rival::{RIVAL, Rival, drop_empties};
use super::{CONFLICT, assert_drift, conflict_events, edit_template, fleet, writes_to};
use crate::support::corpus::corpus;
use crate::support::{Test, condition, management};
use crate::topology::{CLASS, CLUSTER, CONTROLLERS, class, cluster, referent};

const HOSTS: &str = "KubevirtMachineTemplate";
const KUBEVIRT: &str = "infrastructure.cluster.x-k8s.io/v1alpha1";
const KAMAJI: &str = "controlplane.cluster.x-k8s.io/v1alpha2";

/// A Cluster of both providers, with one Machine.
struct Site {
    test: Test,
    infrastructure: String,
    control_plane: String,
    fleet: [Vec<String>; 4],
}

impl Site {
    fn new() -> Self {
        let folders = ["kamaji", "kubevirt"].map(|name| corpus(&format!("provider-crds/{name}")));
        let files = folders.iter().flat_map(|folder| folder.read_dir().unwrap());
        let crds =
            files.map(|file| serde_json::from_slice(&std::fs::read(file.unwrap().path()).unwrap()).unwrap());
        management().install(&crds.collect::<Vec<Value>>());

        let test = Test::start(CONTROLLERS);
        let template = |api_version: &str, kind: &str, spec: Value| {
            let spec = json!({"template": {"spec": spec}});
            test.apply(
                json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": "base"}, "spec": spec}),
            );
            json!({"templateRef": {"apiVersion": api_version, "kind": kind, "name": "base"}})
        };
        let control_plane = json!({
            "addons": {"coreDNS": {}},
            "apiServer": {"extraArgs": [], "extraVolumeMounts": []},
            "controllerManager": {"extraArgs": []},
            "scheduler": {"extraArgs": []},
            "deployment": {"extraContainers": [], "extraVolumes": [], "tolerations": [], "nodeSelector": {}},
            "network": {
                "certSANs": ["api.example.com"],
                // The schema gives each item a protocol.
                "additionalServicePorts": [{"name": "extra", "port": 1, "targetPort": 1}],
            },
        });
        let mut class = class(&test);
        let spec = &mut class["spec"];
        spec["controlPlane"] = template(KAMAJI, "KamajiControlPlaneTemplate", control_plane);
        spec["infrastructure"] = template(
            KUBEVIRT,
            "KubevirtClusterTemplate",
            json!({"sshKeys": {"dataSecretName": "public-key"}}),
        );
        spec["workers"]["machineDeployments"][0]["infrastructure"] =
            template(KUBEVIRT, HOSTS, json!({"virtualMachineTemplate": {}}));
        spec.as_object_mut().unwrap().remove("patches");
        test.apply(class);
        test.apply(cluster(&["a"]));

        let [infrastructure, control_plane] =
            ["infrastructureRef", "controlPlaneRef"].map(|field| referent(&test, field));
        test.connect_workload("demo");
        test.patch_status(&infrastructure, json!({"ready": true}));
        let status = json!({
            "initialization": {"controlPlaneInitialized": true},
            "externalManagedControlPlane": true, "ready": true, "version": "v1.33.0",
        });
        test.patch_status(&control_plane, status);
        test.wait_count("KubevirtMachine", 1);
        test.settle();
        Self { fleet: fleet(&test, HOSTS), test, infrastructure, control_plane }
    }

    /// Once there is an endpoint, every reconcile writes the whole object back from its Go types.
    fn kamaji(&self) -> Rival {
        let rival = Rival::rewriting(&self.test, &self.control_plane, |object| {
            object["spec"]["controlPlaneEndpoint"] = json!({"host": "127.0.0.1", "port": 6443});
            drop_empties(&mut object["spec"], &["nodeSelector"]);
        });
        self.test.wait_field(&self.control_plane, "/spec/apiServer/extraArgs", Value::Null);
        rival
    }

    /// The user's Secret has no private key, so the provider points the field at a Secret of its own.
    fn kubevirt(&self) -> Rival {
        Rival::rewriting(&self.test, &self.infrastructure, |object| {
            let config = json!({"kind": "KubevirtCluster", "name": object["metadata"]["name"]});
            object["spec"]["sshKeys"] = json!({"configRef": config, "dataSecretName": "demo-ssh-keys"});
        })
    }

    /// KubeVirt's templates are immutable, so the class gets another.
    fn declare_infrastructure(&self, spec: Value) {
        let (kind, spec) = ("KubevirtClusterTemplate", json!({"template": {"spec": spec}}));
        self.test
            .apply(json!({"apiVersion": KUBEVIRT, "kind": kind, "metadata": {"name": "next"}, "spec": spec}));
        self.test.patch(CLASS, json!({"spec": {"infrastructure": {"templateRef": {"name": "next"}}}}));
    }

    fn assert_conflict_is_reported_once(&self) {
        let object = self.infrastructure.replace('/', " ");
        let message =
            format!(r#"* {object}: field manager "{RIVAL}" keeps reverting spec.sshKeys.dataSecretName"#);
        assert_eq!(self.test.wait_condition(CLUSTER, CONFLICT, "True")["message"], message);
        self.test.settle();
        assert_eq!(conflict_events(&self.test).len(), 1);
    }

    fn finish(self) {
        assert_eq!(fleet(&self.test, HOSTS), self.fleet);
        self.test.finish();
    }
}

mod conformance {
    use super::*;

    #[test]
    #[ignore = "needs the corpus"]
    fn kamajis_round_trip_causes_one_write_and_a_list_can_still_be_cleared() {
        let mut site = Site::new();
        let _kamaji = site.kamaji();
        assert_drift(&site.test, &site.control_plane, "spec.deployment.nodeSelector");
        site.test.assert_quiet();
        let (test, control_plane) = (&site.test, &site.control_plane);
        assert_eq!(
            test.get(control_plane)["spec"]["network"]["additionalServicePorts"][0]["protocol"],
            "TCP"
        );
        assert_eq!(writes_to(test, control_plane), 2);

        edit_template(test, "KamajiControlPlaneTemplate/base", json!({"network": {"certSANs": []}}));
        test.wait_field(control_plane, "/spec/network/certSANs", Value::Null);
        test.settle();
        assert_eq!(writes_to(test, control_plane), 3);
        assert_eq!(condition(&test.get(CLUSTER), CONFLICT)["status"], "False");
        site.finish();
    }

    #[test]
    #[ignore = "needs the corpus"]
    fn kubevirts_overwritten_field_is_reported_until_the_provider_gives_way() {
        let site = Site::new();
        let (test, infrastructure) = (&site.test, &site.infrastructure);
        let kubevirt = site.kubevirt();
        site.assert_conflict_is_reported_once();
        drop(kubevirt);

        site.declare_infrastructure(json!({
            "sshKeys": {"dataSecretName": "public-key"},
            "controlPlaneServiceTemplate": {"spec": {"type": "NodePort"}},
        }));
        let edited =
            test.wait_field(infrastructure, "/spec/controlPlaneServiceTemplate/spec/type", "NodePort");
        let keys = &edited["spec"]["sshKeys"];
        assert!(keys["dataSecretName"].is_string() && keys["configRef"].is_object(), "{keys}");

        test.wait_field(infrastructure, "/spec/sshKeys/dataSecretName", "public-key");
        test.wait_condition(CLUSTER, CONFLICT, "False");
        site.finish();
    }
}

mod long {
    use std::time::Duration;

    use super::*;

    #[test]
    #[ignore = "takes minutes, and needs the corpus"]
    fn two_minutes_of_both_fights_cost_at_most_ten_writes() {
        let site = Site::new();
        let rivals = [site.kamaji(), site.kubevirt()];
        std::thread::sleep(Duration::from_secs(120));
        let writes = [&site.control_plane, &site.infrastructure].map(|object| writes_to(&site.test, object));
        println!("Writes since creation to the KamajiControlPlane and the KubevirtCluster: {writes:?}");
        assert!(writes.iter().sum::<usize>() <= 10, "{:#?}", site.test.writes());
        site.assert_conflict_is_reported_once();

        site.declare_infrastructure(json!({}));
        site.test.wait_condition(CLUSTER, CONFLICT, "False");
        drop(rivals);
        site.finish();
    }
}
