//! A KubeadmControlPlane changes hands. Its etcd is external, since Cluster API cannot reach a scripted one.

use std::fs;

use capstan_api::names::annotation;
use capstan_api::pki::{Algorithm, Authority};
use capstan_api::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::fleet::Fleet;
use super::site::{CONTROL_PLANE, REPLACED, Site};
use super::text;

const CLUSTER: &str = "Cluster/kubeadm";

impl Fleet {
    fn with_control_plane(site: &Site) -> Self {
        let fleet = Self::at(site, site);
        let pair = Authority::generate(
            "etcd",
            Algorithm::EcdsaP256,
            SignedDuration::from_hours(24),
            Timestamp::now(),
        );
        let data = pair.map(|pair| json!({"tls.crt": pair.certificate, "tls.key": pair.key})).unwrap();
        for name in ["kubeadm-etcd", "kubeadm-apiserver-etcd-client"] {
            fleet.test.apply(
                json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": data}),
            );
        }
        let (class, cluster) = include_str!("control_plane.yaml").rsplit_once("---").unwrap();
        fleet.test.apply(class);
        fleet.test.wait_condition("ClusterClass/kubeadm", "VariablesReady", "True");
        fleet.test.apply(cluster);
        fleet.converge();
        fleet
    }

    /// What `kubeadm init` or `kubeadm join` leaves behind. Returns the host's provider ID.
    pub fn run_kubeadm(&self, machine: &Value) -> String {
        let (name, version) = (text(&machine["metadata"]["name"]), text(&machine["spec"]["version"]));
        // Cluster API would read this through a port-forward.
        let expiry =
            json!({"metadata": {"annotations": {annotation::CERTIFICATES_EXPIRY: "2099-01-01T00:00:00Z"}}});
        self.test.patch(&format!("KubeadmConfig/{name}"), expiry);
        if self.test.names("Machine") == [name] {
            let configuration = "apiVersion: kubeadm.k8s.io/v1beta4\nkind: ClusterConfiguration\nscheduler: {extraArgs: [{name: edited, value: a}]}\n";
            for (name, data) in [
                ("kubeadm-config", json!({"ClusterConfiguration": configuration})),
                ("kubelet-config", json!({"kubelet": ""})),
            ] {
                let (path, map) = (
                    "/api/v1/namespaces/kube-system/configmaps",
                    json!({"metadata": {"name": name}, "data": data}),
                );
                self.hosts.management.request("POST", path, "application/json", &map).unwrap();
            }
            let kubeconfig = fs::read_to_string(&self.hosts.management.kubeconfig).unwrap();
            self.test.patch("Secret/kubeadm-kubeconfig", json!({"stringData": {"value": kubeconfig}}));
        }
        self.hosts.add_control_plane_node(name, version, None)
    }

    /// Edits the topology, and counts the Machines that then go and come.
    fn turnover(&self, topology: Value) -> [usize; 2] {
        let before = self.test.names("Machine");
        self.test.patch(CLUSTER, json!({"spec": {"topology": topology}}));
        self.converge();
        let after = self.test.names("Machine");
        let missing =
            |these: &[String], those: &[String]| these.iter().filter(|it| !those.contains(it)).count();
        [missing(&before, &after), missing(&after, &before)]
    }
}

fn replicas(count: u32) -> Value {
    json!({"controlPlane": {"replicas": count}})
}

#[test]
#[ignore = "needs upstream's programs"]
fn one_that_upstream_founded_is_taken_over_rolled_and_handed_back() {
    let site = Site::start();
    let upstream = site.install_upstream();
    let fleet = Fleet::with_control_plane(&site);

    let capstan = fleet.assert_harmless("take-over", || site.take_over(upstream));
    assert_eq!(fleet.turnover(replicas(3)), [0, 1]);
    assert!(site.kubectl("-n kube-system get configmap/kubeadm-config -o yaml").contains("edited"));
    assert_eq!(fleet.turnover(json!({"variables": [{"name": "verbosity", "value": 2}]})), [3, 3]);

    let upstream = fleet.assert_harmless("hand-back", || site.hand_back(capstan));
    assert_eq!(fleet.turnover(replicas(2)), [1, 0]);
    upstream.stop();
}

#[test]
#[ignore = "needs upstream's programs"]
fn one_that_capstan_founded_is_left_to_upstreams_provider() {
    let site = Site::start();
    let capstan = site.install_capstan_and_provider("");
    let fleet = Fleet::with_control_plane(&site);

    let (capstan, provider) = fleet.assert_harmless("leaving", || {
        capstan.stop();
        site.helm("upgrade capstan charts/capstan --reuse-values --set=kubeadmControlPlane.enabled=false");
        let capstan = site.run_capstan();
        site.await_inventory(&[REPLACED[0], REPLACED[1], "infrastructure-scripted"]);
        site.clusterctl("init --control-plane kubeadm");
        (capstan, site.run_upstreams(CONTROL_PLANE))
    });
    assert_eq!(fleet.turnover(replicas(3)), [0, 1]);
    provider.stop();
    capstan.stop();
}
