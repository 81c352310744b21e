//! The migration of Capstan's CRDs, judged by what etcd holds.

use std::collections::{BTreeMap, BTreeSet};

use capstan_api::names::annotation::MIGRATED_GENERATION;
use serde_json::{Value, json};

use crate::chart::site::{HOME, Site};
use crate::chart::{CHART, CRDS};
use crate::support::{Audit, eventually};

const CLUSTERS: &str = "clusters.cluster.x-k8s.io";
const RULES: &str = "machinedrainrules.cluster.x-k8s.io";
const CLAIMS: &str = "ipaddressclaims.ipam.cluster.x-k8s.io";
const TEMPLATES: &str = "kubeadmconfigtemplates.bootstrap.cluster.x-k8s.io";
const ALL: [&str; 4] = [CLUSTERS, RULES, CLAIMS, TEMPLATES];
const WEBHOOKS: &str = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations";
/// More than a page.
const RULE_COUNT: usize = 260;

fn path(crd: &str, version: &str, namespace: &str, name: &str) -> String {
    let (plural, group) = crd.split_once('.').unwrap();
    format!("/apis/{group}/{version}/namespaces/{namespace}/{plural}/{name}")
}

impl Site {
    fn edit_versions(&self, crd: &str, edit: impl Fn(&mut Vec<Value>)) {
        let path = format!("{CRDS}/{crd}");
        let mut versions = self.get(&path)["spec"]["versions"].take();
        edit(versions.as_array_mut().unwrap());
        self.patch(&path, &json!({"spec": {"versions": versions}})).unwrap();
    }

    fn set_storage(&self, version: &str) {
        for crd in ALL {
            self.edit_versions(crd, |all| {
                all.iter_mut().for_each(|it| it["storage"] = (it["name"] == version).into())
            });
        }
    }

    /// As a GitOps tool does. `object` needs no more than its kind and its spec.
    fn declare(&self, path: &str, mut object: Value) -> Result<Value, String> {
        let parts = Vec::from_iter(path.split('/'));
        object["apiVersion"] = parts[2..4].join("/").into();
        object["metadata"]["name"] = json!(parts.last());
        let path = format!("{path}?fieldManager=git");
        self.0.request("PATCH", &path, "application/apply-patch+yaml", &object).map_err(|(_, why)| why)
    }

    /// How many objects etcd holds in each version.
    fn in_etcd(&self, crd: &str) -> BTreeMap<String, usize> {
        let (plural, group) = crd.split_once('.').unwrap();
        let mut counts = BTreeMap::new();
        for object in self.0.stored_under(&format!("/registry/{group}/{plural}/")) {
            let version = object["apiVersion"].as_str().unwrap().split_once('/').unwrap().1;
            *counts.entry(version.to_owned()).or_default() += 1;
        }
        counts
    }

    #[track_caller]
    fn assert_all_stored_as(&self, version: &str) {
        for (crd, count) in ALL.into_iter().zip([2, RULE_COUNT, 1, 1]) {
            assert_eq!(self.in_etcd(crd), [(version.to_owned(), count)].into(), "{crd}");
        }
    }

    fn stored_versions(&self, crd: &str) -> Value {
        self.get(&format!("{CRDS}/{crd}"))["status"]["storedVersions"].take()
    }

    fn is_migrated(&self, crd: &str) -> bool {
        let metadata = self.get(&format!("{CRDS}/{crd}"))["metadata"].take();
        metadata["annotations"][MIGRATED_GENERATION].as_str() == Some(&metadata["generation"].to_string())
    }

    #[track_caller]
    fn wait_until_migrated(&self, crd: &str) {
        eventually(|| self.is_migrated(crd).then_some(()).ok_or(format!("the migration of {crd}")));
    }
}

fn template(labels: Value, arguments: Value) -> Value {
    let spec = json!({"joinConfiguration": {"nodeRegistration": {"kubeletExtraArgs": arguments}}});
    json!({"kind": "KubeadmConfigTemplate", "metadata": {"labels": labels}, "spec": {"template": {"spec": spec}}})
}

fn store_old_objects(site: &Site) {
    let declare = |crd, namespace, name: &str, object: Value| {
        eventually(|| site.declare(&path(crd, "v1beta1", namespace, name), object.clone()));
    };
    let infrastructure = json!({"apiVersion": "example.com/v1", "kind": "Absent", "name": "a"});
    for namespace in ["default", HOME] {
        let spec = json!({"paused": true, "infrastructureRef": infrastructure});
        declare(CLUSTERS, namespace, "a", json!({"kind": "Cluster", "spec": spec}));
    }
    let pool = json!({"apiGroup": "example.com", "kind": "Pool", "name": "a"});
    declare(CLAIMS, "default", "a", json!({"kind": "IPAddressClaim", "spec": {"poolRef": pool}}));
    declare(TEMPLATES, "default", "a", template(json!({"team": "red"}), json!({"v": "2"})));
    for name in (0..RULE_COUNT).map(|number| number.to_string()) {
        let (metadata, spec) = (json!({"labels": {"number": name}}), json!({"drain": {"behavior": "Skip"}}));
        declare(
            RULES,
            "default",
            &name,
            json!({"kind": "MachineDrainRule", "metadata": metadata, "spec": spec}),
        );
    }
    eventually(|| {
        site.get(&path(CLUSTERS, "v1beta2", HOME, "a")).get("status").map(drop).ok_or("a status".to_owned())
    });
}

/// Nothing listens on its port.
fn refuse_edits_to_one_rule(site: &Site) {
    let rule = json!({"apiGroups": ["*"], "apiVersions": ["*"], "resources": ["machinedrainrules"], "operations": ["UPDATE"]});
    let hook = json!({
        "name": "refuser.example.com",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "clientConfig": {"url": "https://127.0.0.1:1"},
        "objectSelector": {"matchLabels": {"number": "7"}},
        "rules": [rule],
    });
    site.create(WEBHOOKS, &json!({"metadata": {"name": "refuser"}, "webhooks": [hook]})).unwrap();
}

#[test]
fn old_objects_are_stored_anew_once_each_and_then_their_version_can_be_removed() {
    let site = Site::start();
    site.helm(HOME, &["install", "capstan", CHART]);
    site.set_storage("v1beta1");
    let manager = site.run_manager(HOME);
    store_old_objects(&site);
    manager.stop();
    site.set_storage("v1beta2");
    refuse_edits_to_one_rule(&site);

    let manager = site.run_manager_with(HOME, &["--namespace=default"]);
    manager.wait_for_log("--namespace prevents their migration");
    manager.stop();
    site.edit_versions("kubeadmcontrolplanes.controlplane.cluster.x-k8s.io", |all| {
        all[1]["served"] = false.into()
    });
    let manager = site.run_manager_with(HOME, &["--skip-crd-migration-phases=StorageVersionMigration"]);
    site.wait_until_migrated("kubeadmcontrolplanes.controlplane.cluster.x-k8s.io");
    manager.stop();
    site.assert_all_stored_as("v1beta1");
    assert!(ALL.iter().all(|crd| !site.is_migrated(crd) && site.stored_versions(crd)[1].is_string()));

    let (audit, manager) = (Audit::of(&site.0, HOME), site.run_manager(HOME));
    manager.wait_for_log("1 of its objects are left, such as default/7");
    [CLUSTERS, CLAIMS, TEMPLATES].iter().for_each(|crd| site.wait_until_migrated(crd));
    assert_eq!(site.in_etcd(RULES), [("v1beta1".into(), 1), ("v1beta2".into(), RULE_COUNT - 1)].into());
    assert!(!site.is_migrated(RULES) && site.stored_versions(RULES)[1].is_string());
    site.delete(&format!("{WEBHOOKS}/refuser"));
    site.wait_until_migrated(RULES);
    site.assert_all_stored_as("v1beta2");
    assert_eq!(ALL.map(|crd| site.stored_versions(crd)), ALL.map(|_| json!(["v1beta2"])));
    let mut writes = audit.writes();
    writes
        .retain(|it| it.ends_with(" 200") && !it.contains(" leases ") && !it.contains(" customresourcedef"));
    assert_eq!(writes.len(), RULE_COUNT + 4, "{writes:#?}");
    assert_eq!(BTreeSet::from_iter(&writes).len(), RULE_COUNT + 3, "only the Clusters share a name");

    // One version stops being served before it is removed, and the other is removed at once.
    let (template_path, cluster_path) =
        (path(TEMPLATES, "v1beta2", "default", "a"), path(CLUSTERS, "v1beta2", "default", "a"));
    let records = |path: &str| site.get(path)["metadata"]["managedFields"].to_string();
    let specs = || [&template_path, &cluster_path].map(|path| site.get(path)["spec"].take());
    let before = specs();
    assert!(records(&template_path).contains("/v1beta1") && records(&cluster_path).contains("/v1beta1"));
    site.edit_versions(TEMPLATES, |all| all[1]["served"] = false.into());
    site.edit_versions(CLUSTERS, |all| all.truncate(1));
    [CLUSTERS, TEMPLATES].iter().for_each(|crd| site.wait_until_migrated(crd));
    assert!(!records(&template_path).contains("/v1beta1") && !records(&cluster_path).contains("/v1beta1"));
    assert_eq!(specs(), before);
    site.edit_versions(TEMPLATES, |all| all.truncate(1));
    site.wait_until_migrated(TEMPLATES);

    // Its manager can still remove what it declared, though `kubeletExtraArgs` was a map then and is a list now.
    let edited = template(json!({"unit": "b"}), json!([{"name": "v", "value": "2"}]));
    let stored = site.declare(&template_path, edited).unwrap();
    assert_eq!((&stored["metadata"]["labels"], &stored["spec"]), (&json!({"unit": "b"}), &before[0]));

    manager.stop();
    let (audit, manager) = (Audit::of(&site.0, HOME), site.run_manager(HOME));
    site.edit_versions("ipaddresses.ipam.cluster.x-k8s.io", |all| all[1]["served"] = false.into());
    site.wait_until_migrated("ipaddresses.ipam.cluster.x-k8s.io");
    manager.stop();
    let writes = Vec::from_iter(audit.writes().into_iter().filter(|it| !it.contains(" leases ")));
    assert_eq!(writes, ["patch customresourcedefinitions ipaddresses.ipam.cluster.x-k8s.io 200"]);
}
