//! v1beta1, behind the real API server, and what an outage of its webhook leaves behind.

mod round_trips;

use capstan_api::names::annotation::CONVERSION_DATA;
use serde_json::{Value, json};

use crate::chart::site::{HOME, Site};
use crate::chart::{CHART, CRDS};
use crate::support::{Test, eventually, management};
use crate::topology::{self, CLUSTER, CONTROLLERS};

const OLD: &str = "/apis/cluster.x-k8s.io/v1beta1/namespaces/default";
const CURRENT: &str = "/apis/cluster.x-k8s.io/v1beta2/namespaces/default";

impl Site {
    fn store_as(&self, plural: &str, version: &str) {
        let path = format!("{CRDS}/{plural}.cluster.x-k8s.io");
        let mut versions = self.get(&path)["spec"]["versions"].take();
        versions
            .as_array_mut()
            .unwrap()
            .iter_mut()
            .for_each(|it| it["storage"] = (it["name"] == version).into());
        self.patch(&path, &json!({"spec": {"versions": versions}})).unwrap();
    }

    fn send_clusters_to_port(&self, port: u16) {
        let webhook = json!({"clientConfig": {"service": {"port": port}}});
        self.patch(
            &format!("{CRDS}/clusters.cluster.x-k8s.io"),
            &json!({"spec": {"conversion": {"webhook": webhook}}}),
        )
        .unwrap();
    }

    #[track_caller]
    fn wait_until_observed(&self, path: &str) -> Value {
        eventually(|| {
            let found = self.try_get(path)?;
            let is_observed = found["status"]["observedGeneration"] == found["metadata"]["generation"];
            is_observed.then(|| found.clone()).ok_or_else(|| format!("a current status in {found}"))
        })
    }
}

fn yaml(text: &str) -> Value {
    serde_saphyr::from_str(text).unwrap()
}

#[test]
fn old_manifests_work_and_the_manager_starts_cold_on_objects_stored_in_the_old_version() {
    let site = Site::start();
    site.helm(HOME, &["install", "capstan", CHART]);
    site.store_as("machinedeployments", "v1beta1");
    let manager = site.run_manager(HOME);
    let cluster = yaml(
        "
        apiVersion: cluster.x-k8s.io/v1beta1
        kind: Cluster
        metadata: {name: demo}
        spec:
          controlPlaneRef: {apiVersion: controlplane.cluster.x-k8s.io/v0, kind: ControlPlane, name: demo}",
    );
    let mut workers = yaml(
        "
        apiVersion: cluster.x-k8s.io/v1beta1
        kind: MachineDeployment
        metadata: {name: workers}
        spec:
          clusterName: demo
          selector: {matchLabels: null}
          template:
            spec:
              clusterName: demo
              version: 1.34.3
              nodeDrainTimeout: 5m
              bootstrap: {dataSecretName: data}
              infrastructureRef: {apiVersion: example.com/v3, kind: AbsentTemplate, name: a}",
    );
    eventually(|| site.create(&format!("{OLD}/clusters"), &cluster));
    eventually(|| site.create(&format!("{OLD}/machinedeployments"), &workers));

    let seen = site.wait_until_observed(&format!("{OLD}/clusters/demo"));
    assert_eq!(seen["spec"]["controlPlaneRef"]["apiVersion"], "controlplane.cluster.x-k8s.io/v1alpha1");
    assert!(seen["metadata"]["annotations"][CONVERSION_DATA].is_string());
    let mut conditions = seen["status"]["conditions"].as_array().unwrap().iter();
    assert!(
        conditions.any(|it| it["type"] == "ControlPlaneInitialized" && it["severity"].is_string()),
        "{seen}"
    );
    let stored = site.wait_until_observed(&format!("{CURRENT}/machinedeployments/workers"));
    assert_eq!(stored["spec"]["replicas"], 1);
    assert_eq!(stored["spec"]["selector"]["matchLabels"]["cluster.x-k8s.io/cluster-name"], "demo");
    assert_eq!(stored["spec"]["template"]["spec"]["version"], "v1.34.3");
    assert_eq!(stored["spec"]["template"]["spec"]["deletion"]["nodeDrainTimeoutSeconds"], 300);
    assert!(stored["metadata"]["annotations"][CONVERSION_DATA].is_null());

    workers["metadata"]["name"] = "bad".into();
    workers["spec"]["template"]["spec"]["nodeDrainTimeout"] = "soon".into();
    let refusal = site.create(&format!("{OLD}/machinedeployments"), &workers).unwrap_err();
    assert!(
        refusal.contains(r#"spec.template.spec.nodeDrainTimeout: "soon" is not a duration"#),
        "{refusal}"
    );
    a_list_may_be_larger_than_a_request_to_the_webhook(&site);

    // The API server forgets what it has converted, the certificate is lost, and Clusters cannot be converted.
    manager.stop();
    site.store_as("machinedeployments", "v1beta2");
    site.delete(&format!("/api/v1/namespaces/{HOME}/secrets/capi-webhook-service-cert"));
    site.send_clusters_to_port(9);
    let path = format!("{CURRENT}/machinedeployments/workers");
    for path in [&path, &format!("{OLD}/clusters/demo")] {
        eventually(|| site.try_get(path).err().ok_or(format!("{path} to need the webhook")));
    }

    let manager = site.run_manager(HOME);
    let edited = eventually(|| site.patch(&path, &json!({"spec": {"replicas": 2}})));
    manager.wait_for_log("waiting for the API server to reach the conversion webhook");
    assert_eq!(site.get(&path)["metadata"]["resourceVersion"], edited["metadata"]["resourceVersion"]);
    site.send_clusters_to_port(9443);
    assert_eq!(site.wait_until_observed(&path)["metadata"]["generation"], 2);
    manager.stop();
}

fn a_list_may_be_larger_than_a_request_to_the_webhook(site: &Site) {
    let path = |version| {
        format!("/apis/bootstrap.cluster.x-k8s.io/{version}/namespaces/default/kubeadmconfigtemplates")
    };
    let files = (0..100).map(|at| json!({"path": format!("/{at}"), "content": "x".repeat(10_000)}));
    let template = json!({
        "apiVersion": "bootstrap.cluster.x-k8s.io/v1beta2",
        "kind": "KubeadmConfigTemplate",
        "metadata": {"generateName": "large-"},
        "spec": {"template": {"spec": {"files": Vec::from_iter(files)}}},
    });
    (0..8).for_each(|_| _ = site.create(&path("v1beta2"), &template).unwrap());
    let count = |query: &str| {
        site.try_get(&(path("v1beta1") + query)).map(|list| list["items"].as_array().unwrap().len())
    };
    assert_eq!(eventually(|| count("")), 8);
    // This one comes from etcd, not from the API server's cache.
    let version = site.get(&path("v1beta2"))["metadata"]["resourceVersion"].take();
    assert_eq!(
        count(&format!("?resourceVersionMatch=Exact&resourceVersion={}", version.as_str().unwrap())),
        Ok(8)
    );
    site.delete(&path("v1beta2"));
}

#[test]
fn lost_field_managers_are_put_back_and_nothing_rolls() {
    let test = Test::start(CONTROLLERS);
    test.apply(topology::class(&test));
    let mut cluster = topology::cluster(&["a"]);
    cluster["spec"]["topology"]["workers"]["machineDeployments"][0]["metadata"] =
        json!({"labels": {"team": "a"}});
    test.apply(&cluster);
    topology::bring_up(&test, 1);
    test.settle();

    let kinds = [
        "MachineDeployment",
        "MachineSet",
        "Machine",
        "InfraMachine",
        "InfraMachineTemplate",
        "HostedControlPlane",
    ];
    let fleet = || -> Vec<(String, Value)> {
        let named = |kind| test.names(kind).into_iter().map(move |name| format!("{kind}/{name}"));
        let objects = kinds.into_iter().flat_map(named).filter(|object| !object.ends_with("/base"));
        objects.map(|object| (object.clone(), test.get(&object)["metadata"]["generation"].clone())).collect()
    };
    let before = fleet();
    // The first leaves none. With the second, an apply that follows gives every field to `before-first-apply`.
    for is_then_applied in [false, true] {
        test.manager.signal("STOP");
        for (object, _) in &before {
            let erased = test.patch(object, json!({"metadata": {"managedFields": [{}]}}));
            assert!(erased["metadata"]["managedFields"].is_null());
            if is_then_applied {
                let metadata = json!({"name": erased["metadata"]["name"], "annotations": {"note": "a"}});
                let note =
                    json!({"apiVersion": erased["apiVersion"], "kind": erased["kind"], "metadata": metadata});
                let path = format!("{}?fieldManager=user", test.path(object));
                let applied =
                    management().request("PATCH", &path, "application/apply-patch+yaml", &note).unwrap();
                assert!(applied["metadata"]["managedFields"].to_string().contains("before-first-apply"));
            }
        }
        let damaged = fleet();
        test.manager.signal("CONT");
        for (object, _) in &before {
            test.wait(object, |found| {
                let records = found["metadata"]["managedFields"].to_string();
                records.contains("capi-")
                    && !records.contains("before-first-apply")
                    && !records.contains("dry-run")
            });
        }
        test.settle();
        assert_eq!(fleet(), damaged);
    }

    // Only a field's one manager can remove it.
    cluster["spec"]["topology"]["workers"]["machineDeployments"][0]["metadata"] =
        json!({"labels": {"unit": "b"}});
    test.apply(&cluster);
    for (object, _) in
        before.iter().filter(|(object, _)| !object.contains("Template/") && !object.contains("Plane/"))
    {
        test.wait(object, |found| {
            found["metadata"]["labels"]["unit"] == "b" && found["metadata"]["labels"]["team"].is_null()
        });
    }
    test.wait_condition(CLUSTER, "Available", "True");
    test.finish();
}
