//! What a test's manager may do: the chart's rules, granted as for a release with `watchNamespace`.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::management::Management;
use super::{Test, eventually, provider};

pub(super) const ACCOUNT: &str = "capi-manager";

const RULES: &str = include_str!("../../charts/capstan/files/rules.yaml");
const API: &str = "/apis/rbac.authorization.k8s.io/v1";

impl Management {
    pub(super) fn install_roles(&self) {
        let rules: BTreeMap<String, Vec<Value>> = serde_saphyr::from_str(RULES).unwrap();
        // Tests share the cluster, so each names its own Leases and webhook configurations. `chart` checks the names.
        let mut system =
            ["definitions", "guard", "leases", "metrics", "injection"].map(|part| &rules[part][..]).concat();
        system.iter_mut().for_each(|rule| rule["resourceNames"] = json!([]));
        let aggregated = json!({"cluster.x-k8s.io/aggregate-to-manager": "true"});
        let provided = json!([{
            "apiGroups": [provider::GROUP],
            "resources": ["*"],
            "verbs": ["get", "list", "watch", "create", "patch", "delete"],
        }]);
        for (name, mut role) in [
            ("manager-system", json!({"rules": system})),
            ("manager-fleet", json!({"rules": rules["fleet"]})),
            (
                "manager-providers",
                json!({"aggregationRule": {"clusterRoleSelectors": [{"matchLabels": aggregated}]}}),
            ),
            ("scripted-provider", json!({"metadata": {"labels": aggregated}, "rules": provided})),
        ] {
            role["metadata"]["name"] = name.into();
            self.request("POST", &format!("{API}/clusterroles"), "application/json", &role).unwrap();
        }
    }
}

impl Test {
    pub(super) fn authorize_manager(&self) {
        self.bind("ClusterRoleBinding", ACCOUNT, "manager-system");
        self.bind("RoleBinding", ACCOUNT, "manager-fleet");
        self.bind("RoleBinding", ACCOUNT, "manager-providers");
        self.wait_until_allowed(ACCOUNT, "list", "apiextensions.k8s.io", "customresourcedefinitions");
        self.wait_until_allowed(ACCOUNT, "list", provider::GROUP, "inframachines");
    }

    /// As for a release that watches every namespace.
    pub(super) fn authorize_manager_everywhere(&self) {
        self.bind("ClusterRoleBinding", ACCOUNT, "manager-fleet");
        self.bind("ClusterRoleBinding", ACCOUNT, "manager-providers");
    }

    pub(super) fn authorize_administrator(&self, account: &str) {
        self.bind("ClusterRoleBinding", account, "cluster-admin");
        self.wait_until_allowed(account, "list", "", "nodes");
    }

    fn bind(&self, kind: &str, account: &str, role: &str) {
        self.apply(json!({
            "apiVersion": "rbac.authorization.k8s.io/v1",
            "kind": kind,
            "metadata": {"name": format!("{}-{account}-{role}", self.namespace)},
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": role},
            "subjects": [{"kind": "ServiceAccount", "name": account, "namespace": self.namespace}],
        }));
    }

    /// The API server authorizes from a cache.
    pub fn wait_until_allowed(&self, account: &str, verb: &str, group: &str, resource: &str) {
        let review = json!({"spec": {
            "user": format!("system:serviceaccount:{}:{account}", self.namespace),
            "resourceAttributes": {"namespace": self.namespace, "verb": verb, "group": group, "resource": resource},
        }});
        let path = "/apis/authorization.k8s.io/v1/subjectaccessreviews";
        eventually(|| {
            let answer = self.management.request("POST", path, "application/json", &review).unwrap();
            (answer["status"]["allowed"] == true).then_some(()).ok_or_else(|| format!("access to {resource}"))
        });
    }
}
