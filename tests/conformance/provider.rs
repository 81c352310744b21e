//! One script for every provider of the corpus. It knows an object's role from what refers to it, and the fields to
//! write from its CRD's contract label. Like a real provider, it leaves an object alone until that has its owner.

use std::collections::HashSet;

use capstan_api::names::{label, taint};
use capstan_api::pki::{Algorithm, CertificateSettings, Certificates};
use capstan_api::{Key, MetaExt, Timestamp};
use serde_json::{Value, json};

use super::definitions::Definitions;
use super::text;
use crate::support::provider::reported;
use crate::support::{Kubelets, Test, management};

pub const FAILURE_DOMAIN: &str = "zone-a";
/// The one control plane that is Capstan's to run.
pub const KUBEADM: &str = "KubeadmControlPlane";

pub struct Provider<'a> {
    pub test: &'a Test,
    pub definitions: &'a Definitions,
    /// The steps that have been taken.
    pub done: HashSet<String>,
    pub kubelets: Option<Kubelets>,
}

/// Where an object of any served version is created.
pub fn collection(test: &Test, api_version: &str, kind: &str) -> String {
    let preferred = test.path(&format!("{kind}/"));
    // The first steps are `/apis/GROUP/VERSION` or `/api/VERSION`.
    let root = if api_version.contains('/') { "apis" } else { "api" };
    let rest = preferred.splitn(4 + api_version.matches('/').count(), '/').last().unwrap();
    format!("/{root}/{api_version}/{}", rest.trim_end_matches('/'))
}

/// As `kubectl apply` makes a new object.
pub fn create(test: &Test, object: &Value) -> Result<Value, (u16, String)> {
    let path = collection(test, text(&object["apiVersion"]), text(&object["kind"]));
    management().request("POST", &format!("{path}?fieldValidation=Strict"), "application/json", object)
}

fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

/// Nothing listens on this port.
fn endpoint() -> Value {
    json!({"host": "127.0.0.1", "port": 1})
}

impl Provider<'_> {
    /// Takes every step that is due.
    pub fn advance(&mut self, cluster: &Value) {
        let machines = self.test.list("Machine");
        self.once("secrets", |provider| provider.secrets(cluster));
        if self.done.contains("secrets") {
            self.once("infrastructure", |provider| provider.infrastructure(cluster));
        }
        if cluster["spec"]["controlPlaneRef"]["kind"] != KUBEADM {
            self.once("control plane", |provider| provider.control_plane(cluster, &machines));
        }
        for machine in &machines {
            let step = format!("Machine/{}", name(machine));
            self.once(&format!("{step} data"), |provider| provider.bootstrap(machine, &machine["spec"]));
            self.once(&step, |provider| provider.host(machine));
        }
        for pool in &self.test.list("MachinePool") {
            let (step, spec) = (format!("MachinePool/{}", name(pool)), &pool["spec"]["template"]["spec"]);
            self.once(&format!("{step} data"), |provider| provider.bootstrap(pool, spec));
            self.once(&step, |provider| provider.group(pool, spec));
        }
    }

    /// A step gives `None` while it has to wait.
    fn once(&mut self, step: &str, take: impl FnOnce(&mut Self) -> Option<()>) {
        if !self.done.contains(step) && take(self).is_some() {
            self.done.insert(step.to_owned());
        }
    }

    fn infrastructure(&self, cluster: &Value) -> Option<()> {
        let object = self.owned(&cluster["spec"]["infrastructureRef"], cluster)?;
        // A hosted control plane brings its own endpoint.
        if machine_template(&self.get(&cluster["spec"]["controlPlaneRef"])?).is_some() {
            self.offer_endpoint(&object);
        }
        let mut status = self.provisioned(&object);
        status["failureDomains"] = match self.is_old(&object) {
            true => json!({FAILURE_DOMAIN: {"controlPlane": true}}),
            false => json!([{"name": FAILURE_DOMAIN, "controlPlane": true}]),
        };
        self.report(&object, "Ready", status);
        Some(())
    }

    /// The management cluster stands in for the workload cluster. Its kubeconfig comes before the CA, so that none
    /// can ever be made for an address in a template.
    fn secrets(&self, cluster: &Value) -> Option<()> {
        self.owned(&cluster["spec"]["controlPlaneRef"], cluster)?;
        let is_capstans = cluster["spec"]["controlPlaneRef"]["kind"] == KUBEADM;
        let mut kubeconfig: Value = serde_json::from_str(&self.test.kubeconfig("workload")).unwrap();
        // Capstan founds no cluster that answers already.
        if is_capstans {
            kubeconfig["clusters"][0]["cluster"]["server"] = "https://127.0.0.1:1".into();
        }
        self.test.write_kubeconfig(name(cluster), &kubeconfig.to_string());
        let key = Key { namespace: self.test.namespace.clone(), name: name(cluster).to_owned() };
        let settings = CertificateSettings { algorithm: Algorithm::EcdsaP256, ..Default::default() };
        let secrets =
            Certificates::read(&key, settings, []).unwrap().generate_missing(Timestamp::now()).unwrap();
        for secret in secrets.iter().filter(|it| !is_capstans || it.metadata.name().ends_with("-ca")) {
            self.test.apply(json!(secret));
        }
        Some(())
    }

    fn control_plane(&mut self, cluster: &Value, machines: &[Value]) -> Option<()> {
        let object = self.owned(&cluster["spec"]["controlPlaneRef"], cluster)?;
        let desired = object["spec"]["replicas"].as_u64();
        if machine_template(&object).is_none() {
            self.offer_endpoint(&object);
            self.report_control_plane(&object, desired);
            return Some(());
        }
        cluster["status"]["initialization"]["infrastructureProvisioned"].as_bool().filter(|it| *it)?;
        let members = machines.iter().filter(|it| it["metadata"]["labels"][label::CONTROL_PLANE].is_string());
        let running = members.filter(|member| member["status"]["nodeRef"].is_object()).count() as u64;
        let is_initialized = cluster["status"]["initialization"]["controlPlaneInitialized"] == true;
        for index in 0..if is_initialized { desired? } else { 1 } {
            let member = format!("{}-{index}", name(&object));
            self.once(&format!("member {member}"), |provider| provider.add_member(cluster, &object, &member));
        }
        if running > 0 {
            self.once(&format!("{running} members"), |provider| {
                provider.report_control_plane(&object, Some(running));
                Some(())
            });
        }
        (Some(running) == desired).then_some(())
    }

    fn report_control_plane(&self, object: &Value, count: Option<u64>) {
        let (r#type, mut status) = match self.is_old(object) {
            true => ("Ready", json!({"initialized": true, "updatedReplicas": count})),
            false => {
                let initialization = json!({"controlPlaneInitialized": true});
                let counts = json!({"initialization": initialization, "upToDateReplicas": count, "availableReplicas": count});
                ("Available", counts)
            }
        };
        let version = &object["spec"]["version"];
        json_patch::merge(
            &mut status,
            // Neither contract reads `ready` here, but some schemas require it.
            &json!({"ready": true, "version": version, "replicas": count, "readyReplicas": count}),
        );
        self.report(object, r#type, status);
    }

    fn add_member(&self, cluster: &Value, control_plane: &Value, member: &str) -> Option<()> {
        let template = self.get(&machine_template(control_plane)?["infrastructureRef"])?;
        let mut metadata = json!({
            "name": member,
            "labels": {label::CLUSTER_NAME: name(cluster), label::CONTROL_PLANE: ""},
        });
        if let Some(given) = control_plane["spec"]["machineTemplate"].get("metadata") {
            json_patch::merge(&mut metadata, given);
        }
        let make = |api_version: &str, kind: &str, metadata: &Value, spec: &Value| {
            let object = json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec});
            create(self.test, &object).unwrap();
            json!({"apiGroup": api_version.split_once('/').unwrap().0, "kind": kind, "name": member})
        };
        let kind = text(&template["kind"]).strip_suffix("Template").unwrap();
        let host =
            make(text(&template["apiVersion"]), kind, &metadata, &template["spec"]["template"]["spec"]);
        let bootstrap = json!({"dataSecretName": member});
        metadata["ownerReferences"] = json!([{
            "apiVersion": control_plane["apiVersion"], "kind": control_plane["kind"], "name": name(control_plane),
            "uid": control_plane["metadata"]["uid"], "controller": true,
        }]);
        let mut spec = control_plane["spec"]["machineTemplate"]["spec"].clone();
        let version = &control_plane["spec"]["version"];
        json_patch::merge(
            &mut spec,
            &json!({"clusterName": name(cluster), "version": version, "bootstrap": bootstrap, "infrastructureRef": host}),
        );
        make("cluster.x-k8s.io/v1beta2", "Machine", &metadata, &spec);
        Some(())
    }

    /// A KubeadmConfig is Capstan's to serve.
    fn bootstrap(&self, owner: &Value, spec: &Value) -> Option<()> {
        let reference = &spec["bootstrap"]["configRef"];
        if reference["kind"].as_str().is_some_and(|kind| self.definitions.has(kind)) {
            let object = self.owned(reference, owner)?;
            let mut status = match self.is_old(&object) {
                true => json!({"ready": true}),
                false => json!({"initialization": {"dataSecretCreated": true}}),
            };
            status["dataSecretName"] = name(&object).into();
            self.report(&object, "Ready", status);
        }
        Some(())
    }

    fn host(&mut self, machine: &Value) -> Option<()> {
        let spec = &machine["spec"];
        spec["bootstrap"]["dataSecretName"].as_str()?;
        let object = self.owned(&spec["infrastructureRef"], machine)?;
        let id = if machine["metadata"]["ownerReferences"][0]["kind"] == KUBEADM {
            let kubelets = self.kubelets.get_or_insert_with(|| {
                self.test.connect_workload(text(&spec["clusterName"]));
                Kubelets::start(self.test, text(&spec["clusterName"]))
            });
            kubelets.join(self.test, name(machine), text(&spec["version"]))
        } else {
            self.boot(name(machine), spec)
        };
        self.patch(&object, "", json!({"spec": {"providerID": id}}));
        self.report(&object, "Ready", self.provisioned(&object));
        Some(())
    }

    fn group(&self, pool: &Value, spec: &Value) -> Option<()> {
        spec["bootstrap"]["dataSecretName"].as_str()?;
        let object = self.owned(&spec["infrastructureRef"], pool)?;
        let count = pool["spec"]["replicas"].as_u64()?;
        let ids = Vec::from_iter((0..count).map(|index| self.boot(&format!("{}-{index}", name(pool)), spec)));
        self.patch(&object, "", json!({"spec": {"providerIDList": ids}}));
        // Pools say `ready` under both contracts.
        self.report(&object, "Ready", json!({"ready": true, "replicas": count}));
        Some(())
    }

    /// Registers the host's Node in one write, since every manager hears of each, and returns its provider ID.
    fn boot(&self, host: &str, spec: &Value) -> String {
        let (id, version) = (self.test.provider_id(host), spec["version"].as_str().unwrap_or("v1.34.3"));
        let states = [
            ("Ready", "True"),
            ("MemoryPressure", "False"),
            ("DiskPressure", "False"),
            ("PIDPressure", "False"),
        ];
        let conditions = states.map(|(r#type, status)| reported(r#type, status, "Healthy", ""));
        let node = json!({
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {"name": self.test.node_name(host)},
            "spec": {"providerID": id, "taints": [{"key": taint::UNINITIALIZED, "effect": "NoSchedule"}]},
            "status": {"nodeInfo": {"kubeletVersion": version}, "conditions": conditions},
        });
        create(self.test, &node).unwrap();
        id
    }

    /// One that the template gives stays.
    fn offer_endpoint(&self, object: &Value) {
        if object["spec"]["controlPlaneEndpoint"]["host"].as_str().is_none_or(str::is_empty) {
            self.patch(object, "", json!({"spec": {"controlPlaneEndpoint": endpoint()}}));
        }
    }

    fn provisioned(&self, object: &Value) -> Value {
        if self.is_old(object) {
            json!({"ready": true})
        } else {
            json!({"initialization": {"provisioned": true}})
        }
    }

    fn is_old(&self, object: &Value) -> bool {
        self.definitions.is_old(text(&object["kind"]))
    }

    pub fn get(&self, reference: &Value) -> Option<Value> {
        match management().get(&self.path(reference["kind"].as_str()?, text(&reference["name"]))) {
            Err((404, _)) => None,
            reply => Some(reply.unwrap()),
        }
    }

    fn owned(&self, reference: &Value, owner: &Value) -> Option<Value> {
        let object = self.get(reference)?;
        let owners = object["metadata"]["ownerReferences"].as_array()?;
        owners.iter().any(|it| it["uid"] == owner["metadata"]["uid"]).then_some(object)
    }

    fn report(&self, object: &Value, condition: &str, mut status: Value) {
        status["conditions"] = json!([reported(condition, "True", condition, "All is well")]);
        self.patch(object, "/status", json!({"status": status}));
    }

    /// The API server drops the fields that a provider's schema lacks.
    fn patch(&self, object: &Value, subresource: &str, patch: Value) {
        let path = format!("{}{subresource}", self.path(text(&object["kind"]), name(object)));
        management().request("PATCH", &path, "application/merge-patch+json", &patch).unwrap();
    }

    fn path(&self, kind: &str, name: &str) -> String {
        match self.definitions.has(kind) {
            true => format!("{}/{name}", collection(self.test, &self.definitions.api_version(kind), kind)),
            false => self.test.path(&format!("{kind}/{name}")),
        }
    }
}

/// What holds the `infrastructureRef`, under either contract. A hosted control plane has none.
fn machine_template(control_plane: &Value) -> Option<&Value> {
    let template = &control_plane["spec"]["machineTemplate"];
    [&template["spec"], template].into_iter().find(|it| it["infrastructureRef"].is_object())
}
