//! The Helm chart: its whole life on a management cluster of its own. `rendering` needs no cluster.

mod rendering;
mod shards;
pub mod site;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use self::site::{HOME, Site};
use crate::support::eventually;

pub const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/charts/capstan");
const IMAGE: &str = "--set=image.repository=example.com/capstan";

pub const CRDS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";
const INVENTORY: &str = "/apis/clusterctl.cluster.x-k8s.io/v1alpha3";
const KUBEADM_CONFIGS: &str = "/apis/bootstrap.cluster.x-k8s.io/v1beta2/namespaces/default/kubeadmconfigs";

fn clusters(namespace: &str) -> String {
    format!("/apis/cluster.x-k8s.io/v1beta2/namespaces/{namespace}/clusters")
}

fn cluster(name: &str, pod_range: &str) -> Value {
    json!({
        "apiVersion": "cluster.x-k8s.io/v1beta2",
        "kind": "Cluster",
        "metadata": {"name": name},
        "spec": {
            "clusterNetwork": {"pods": {"cidrBlocks": [pod_range]}},
            "infrastructureRef": {"apiGroup": "infrastructure.cluster.x-k8s.io", "kind": "AbsentCluster", "name": name},
        },
    })
}

impl Site {
    /// A bad Cluster is refused through the webhook Service, and a good one is reconciled.
    #[track_caller]
    fn assert_works(&self, namespace: &str, name: &str) {
        let path = clusters(namespace);
        // The API server takes a moment to notice a new Service or CA.
        eventually(|| match self.create(&format!("{path}?dryRun=All"), &cluster("bad", "not a range")) {
            Err(message) if message.contains(r#""validation.cluster.cluster.x-k8s.io" denied"#) => {
                assert!(message.contains("spec.clusterNetwork.pods.cidrBlocks"), "{message}");
                Ok(())
            }
            other => Err(format!("a refusal, not {other:?}")),
        });
        eventually(|| self.create(&path, &cluster(name, "10.1.0.0/16")));
        eventually(|| {
            let found = self.get(&format!("{path}/{name}"));
            found["status"].get("phase").map(drop).ok_or_else(|| format!("a phase in {found}"))
        });
    }

    /// What must outlive anything that Helm does.
    fn fleet(&self) -> Vec<Value> {
        let lists = [CRDS, &clusters("default"), KUBEADM_CONFIGS].map(|path| self.get(path)["items"].take());
        let objects =
            lists.iter().flat_map(|list| list.as_array().unwrap()).map(|object| &object["metadata"]);
        objects.map(|meta| json!([meta["name"], meta["uid"], meta["deletionTimestamp"]])).collect()
    }

    /// One for each webhook.
    fn ca_bundles(&self) -> Vec<Value> {
        let hooks = ["mutating", "validating"].map(|r#type| {
            let api = "/apis/admissionregistration.k8s.io/v1";
            self.get(&format!("{api}/{type}webhookconfigurations/capi-{type}-webhook-configuration"))["webhooks"].take()
        });
        let crds = self.get(CRDS)["items"].take();
        let converters =
            crds.as_array().unwrap().iter().filter_map(|crd| crd["spec"]["conversion"].get("webhook"));
        let hooks = hooks.iter().flat_map(|list| list.as_array().unwrap()).chain(converters);
        hooks.map(|hook| hook["clientConfig"]["caBundle"].clone()).collect()
    }

    fn machines_have_field(&self, name: &str) -> bool {
        let crd = self.get(&format!("{CRDS}/machines.cluster.x-k8s.io"));
        crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"].get(name).is_some()
    }

    /// Waits until clusterctl's inventory has these entries and no others.
    fn await_inventory(&self, names: &[&str]) {
        let wanted: Vec<Value> = names.iter().map(|name| json!([HOME, name, "v1.14.0"])).collect();
        eventually(|| {
            let list = self.try_get(&format!("{INVENTORY}/providers"))?;
            let entries = list["items"].as_array().unwrap().iter();
            let found =
                entries.map(|it| json!([it["metadata"]["namespace"], it["metadata"]["name"], it["version"]]));
            (Vec::from_iter(found) == wanted).then_some(()).ok_or_else(|| format!("{names:?} in {list}"))
        });
    }

    fn may(&self, namespace: &str, request: &str) -> bool {
        let [verb, resource, target] = request.split(' ').collect::<Vec<_>>()[..] else {
            panic!("{request}")
        };
        let (resource, group) = resource.split_once('.').unwrap_or((resource, ""));
        let (scope, name) = target.split_once('/').unwrap();
        let review = json!({"spec": {
            "user": format!("system:serviceaccount:{namespace}:capi-manager"),
            "resourceAttributes": {"verb": verb, "group": group, "resource": resource, "namespace": scope, "name": name},
        }});
        self.create("/apis/authorization.k8s.io/v1/subjectaccessreviews", &review).unwrap()["status"]["allowed"]
            == true
    }
}

#[test]
fn clusters_outlive_upgrade_rollback_uninstall_and_reinstall() {
    let site = Site::start();
    site.helm(HOME, &["install", "capstan", CHART]);
    assert_eq!(site.get(CRDS)["items"].as_array().unwrap().len(), capstan_api::crds().len());
    the_release_fits_its_secret(&site);
    the_pod_is_restricted(&site);
    providers_add_to_the_least_rights(&site);

    let manager = site.run_manager(HOME);
    site.assert_works("default", "first");
    site.await_inventory(&["bootstrap-kubeadm", "cluster-api", "control-plane-kubeadm"]);
    site.delete(&format!("{INVENTORY}/namespaces/{HOME}/providers/cluster-api"));
    site.await_inventory(&["bootstrap-kubeadm", "cluster-api", "control-plane-kubeadm"]);
    let config = json!({"apiVersion": "bootstrap.cluster.x-k8s.io/v1beta2", "kind": "KubeadmConfig", "metadata": {"name": "a"}});
    site.create(KUBEADM_CONFIGS, &config).unwrap();
    let (fleet, bundles) = (site.fleet(), site.ca_bundles());
    assert!(bundles.iter().all(|bundle| bundle.is_string() && *bundle == bundles[0]), "{bundles:?}");

    // Nothing runs that could repair what Helm does.
    manager.stop();
    let change = |arguments: &[&str], hooks: usize| {
        site.helm(HOME, arguments);
        assert_eq!(site.fleet(), fleet, "after {arguments:?}");
        assert_eq!(site.ca_bundles(), bundles[..hooks], "after {arguments:?}");
    };
    let next = site.chart_with(|crd| {
        crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["novel"] =
            json!({"type": "string"});
    });
    change(&["upgrade", "capstan", &next, "--set=networkPolicy.enabled=true"], bundles.len());
    assert!(site.machines_have_field("novel"));
    change(&["rollback", "capstan", "1"], bundles.len());
    assert!(!site.machines_have_field("novel"));
    change(&["upgrade", "capstan", CHART, "--set=crds.install=false"], bundles.len());
    change(&["rollback", "capstan", "1"], bundles.len());
    change(
        &[
            "upgrade",
            "capstan",
            CHART,
            "--set=kubeadmBootstrap.enabled=false,controlPlane.enabled=false,kubeadmControlPlane.enabled=false",
        ],
        bundles.len() - 8,
    );

    let manager = site.run_manager(HOME);
    site.assert_works("default", "second");
    site.await_inventory(&["cluster-api"]);
    let fleet = site.fleet();
    manager.stop();
    site.helm(HOME, &["uninstall", "capstan"]);
    assert_eq!(site.fleet(), fleet);

    site.helm(HOME, &["install", "capstan", CHART, "--set=watchNamespace=default"]);
    let manager = site.run_manager(HOME);
    assert_eq!(site.fleet(), fleet);
    assert_eq!(site.ca_bundles(), bundles);
    site.assert_works("default", "third");
    a_second_release_takes_another_namespace(&site);
    manager.stop();

    site.helm(HOME, &["upgrade", "capstan", CHART, "--set=webhooks.enabled=false"]);
    assert!(site.get("/apis/cluster.x-k8s.io/v1beta2/clusters")["items"].as_array().unwrap().len() >= 4);
    assert_eq!(site.get(&format!("{CRDS}/clusters.cluster.x-k8s.io"))["spec"]["versions"][1], Value::Null);
}

fn the_release_fits_its_secret(site: &Site) {
    let secret = site.get(&format!("/api/v1/namespaces/{HOME}/secrets/sh.helm.release.v1.capstan.v1"));
    let size = BASE64_STANDARD.decode(secret["data"]["release"].as_str().unwrap()).unwrap().len();
    println!("The release Secret holds {size} bytes.");
    assert!(size <= 750 * 1024, "shorten the descriptions in the CRDs");
}

fn the_pod_is_restricted(site: &Site) {
    let mut pod = site.pod_template(HOME);
    pod["metadata"]["name"] = "trial".into();
    let path = format!("/api/v1/namespaces/{HOME}/pods?dryRun=All");
    eventually(|| site.create(&path, &pod));
    pod["spec"]["securityContext"].take();
    assert!(site.create(&path, &pod).unwrap_err().contains("violates PodSecurity"));
}

fn providers_add_to_the_least_rights(site: &Site) {
    let role = json!({
        "metadata": {"name": "provider", "labels": {"cluster.x-k8s.io/aggregate-to-manager": "true"}},
        "rules": [{"apiGroups": ["example.com"], "resources": ["hosts"], "verbs": ["list"]}],
    });
    site.create("/apis/rbac.authorization.k8s.io/v1/clusterroles", &role).unwrap();
    eventually(|| site.may(HOME, "list hosts.example.com /").then_some(()).ok_or("aggregation".to_owned()));
    for request in [
        "delete clusters.cluster.x-k8s.io default/a",
        "delete customresourcedefinitions.apiextensions.k8s.io /clusters.cluster.x-k8s.io",
        "patch customresourcedefinitions.apiextensions.k8s.io /hosts.example.com",
        "patch leases.coordination.k8s.io kube-system/kube-scheduler",
        "patch validatingwebhookconfigurations.admissionregistration.k8s.io /another",
        "create pods default/",
        "create customresourcedefinitions.apiextensions.k8s.io /",
        "delete providers.clusterctl.cluster.x-k8s.io capa-system/infrastructure-aws",
    ] {
        assert!(!site.may(HOME, request), "{request}");
    }
}

fn a_second_release_takes_another_namespace(site: &Site) {
    site.create("/api/v1/namespaces", &json!({"metadata": {"name": "team-b"}})).unwrap();
    let values = [
        "--set=watchNamespace=team-b,crds.install=false,webhooks.enabled=false",
        "--set=leaderElection.coreLease=capstan-b/core,leaderElection.kubeadmBootstrapLease=capstan-b/bootstrap",
        "--set=leaderElection.kubeadmControlPlaneLease=capstan-b/control-plane",
    ];
    site.helm("capstan-b", &[&["install", "capstan", CHART, "--create-namespace"], &values[..]].concat());
    let manager = site.run_manager("capstan-b");
    site.assert_works("team-b", "theirs");
    assert!(!site.may("capstan-b", "get secrets default/a") && !site.may(HOME, "get secrets team-b/a"));
    assert!(
        !site.may(
            "capstan-b",
            "patch customresourcedefinitions.apiextensions.k8s.io /clusters.cluster.x-k8s.io"
        )
    );
    manager.stop();
    site.helm("capstan-b", &["uninstall", "capstan"]);
    site.assert_works("default", "fourth");
}
