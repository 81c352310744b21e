//! The managers of the KubeVirt provider and of Kamaji's control plane provider. Scripts stand in for KubeVirt itself
//! and for Kamaji's operator, and a second API server is the workload cluster's.

mod fights;
mod health_checks;
mod kamaji;
mod lifecycle;
mod vms;

use std::collections::BTreeSet;

use serde_json::{Value, json};

use self::kamaji::Kamaji;
use super::assert_at_rest;
use super::controller::{self, Release};
use crate::interop::pod::Pod;
use crate::interop::site::Site;
use crate::interop::{given, text};
use crate::support::{Audit, Test, eventually, finished_workers, patiently};

const CLUSTER: &str = "Cluster/demo";
const CLASS: &str = "ClusterClass/demo";

/// Capstan or upstream's managers, and the KubeVirt provider, for one Cluster.
struct Stage<Managers = Pod> {
    test: Test,
    managers: Managers,
    audit: Audit,
    _provider: Pod,
    site: Site,
}

impl<Managers> Stage<Managers> {
    fn start(install: impl FnOnce(&Site) -> Managers) -> Self {
        let site = Site::start();
        let managers = install(&site);
        let manifests = given("KUBEVIRT_SOURCE").join("config/default");
        Release::build(&site, "infrastructure-kubevirt", &manifests).install(&site, &[]);
        // Kamaji's class puts its VMs in this namespace.
        let test = site.namespace("default");
        vms::install(&test);
        let program = given("KUBEVIRT_MANAGER");
        let provider = controller::run(&site, "capk-system", &program, |command, ports, certificates| {
            command.arg(format!("--health-addr=127.0.0.1:{}", ports.health));
            command.arg(format!("--webhook-port={}", ports.webhook));
            command.arg(format!("--webhook-cert-dir={}", certificates.display()));
            command.args(["--diagnostics-address=0", "--leader-elect=false"]);
        });
        // The provider says that it is ready before its webhook is.
        eventually(|| {
            test.try_apply(include_str!("kubevirt/templates.yaml")).map_err(|(_, message)| message)
        });
        Self { test, managers, audit: Audit::of(&site.cluster, "capi-system"), _provider: provider, site }
    }

    /// The Cluster's `infrastructureRef` or `controlPlaneRef`, as `Kind/name`, once that object exists.
    fn referent(&self, field: &str) -> String {
        let cluster = self.test.wait(CLUSTER, |cluster| cluster["spec"][field].is_object());
        let reference = &cluster["spec"][field];
        let object = format!("{}/{}", text(&reference["kind"]), text(&reference["name"]));
        self.test.wait(&object, |_| true);
        object
    }

    /// Runs both scripts until the Cluster is Available with `count` workers, none of which is in `replaced`.
    #[track_caller]
    fn await_workers(&self, kamaji: &Kamaji, count: usize, replaced: &[String]) -> Vec<String> {
        let test = &self.test;
        patiently(|| {
            kamaji.step(test);
            vms::step(test, kamaji);
            let (cluster, machines) = (test.get(CLUSTER), test.names("Machine"));
            let is_finished = finished_workers(&cluster) == Some(count as u64)
                && machines.len() == count
                && machines.iter().all(|machine| !replaced.contains(machine));
            is_finished
                .then_some(())
                .ok_or(format!("{count} new workers in {machines:?}: {:#}", cluster["status"]))
        });
        let machines = test.list("Machine");
        for machine in &machines {
            let node = text(&machine["status"]["nodeRef"]["name"]);
            assert_eq!(machine["spec"]["providerID"], format!("kubevirt://{node}"));
            assert_eq!(kamaji.tenant.get(&format!("Node/{node}"))["spec"]["taints"], Value::Null);
        }
        assert_eq!(kamaji.tenant.names("Node"), test.names("VirtualMachine"));
        assert_eq!(test.names("KubevirtMachine"), test.names("VirtualMachine"));
        test.names("Machine")
    }

    /// The core manager's writes to objects of a kind so far, refused ones included.
    fn writes_to(&self, kind: &str) -> Vec<String> {
        let resource = format!(" {}s ", kind.to_lowercase());
        self.audit.writes().into_iter().filter(|write| write.contains(&resource)).collect()
    }

    /// Every object in the namespace, apart from Events.
    fn inventory(&self) -> BTreeSet<String> {
        let resources = self.site.kubectl("api-resources --namespaced --verbs=list --output=name");
        let resources = Vec::from_iter(resources.lines().filter(|resource| !resource.starts_with("events")));
        let get = format!("get {} --namespace={} --output=name", resources.join(","), self.test.namespace);
        self.site.kubectl(&get).lines().map(str::to_owned).collect()
    }

    /// Points the class's only kind of worker at another KubevirtMachineTemplate.
    fn use_machine_template(&self, name: &str) {
        let mut workers = self.test.get(CLASS)["spec"]["workers"].take();
        workers["machineDeployments"][0]["infrastructure"]["templateRef"]["name"] = name.into();
        self.test.patch(CLASS, json!({"spec": {"workers": workers}}));
    }

    /// Merges `fields` into the topology's only MachineDeployment.
    fn edit_workers(&self, fields: Value) {
        let mut workers = self.test.get(CLUSTER)["spec"]["topology"]["workers"].take();
        let deployment = workers["machineDeployments"][0].as_object_mut().unwrap();
        deployment.extend(fields.as_object().unwrap().clone());
        self.test.patch(CLUSTER, json!({"spec": {"topology": {"workers": workers}}}));
    }
}

impl Stage {
    /// Capstan must come to rest, and then write nothing when it is started again.
    fn restart_at_rest(mut self) -> Self {
        assert_at_rest(&self.site, &self.managers);
        self.managers.stop();
        let audit = Audit::of(&self.site.cluster, "capi-system");
        self.managers = self.site.run_capstan();
        assert_at_rest(&self.site, &self.managers);
        let writes = Vec::from_iter(audit.writes().into_iter().filter(|write| !write.contains(" leases ")));
        assert_eq!(writes, [""; 0]);
        self
    }

    /// Deletes the Cluster. Only `kept` may remain, and Capstan must have logged no error.
    fn finish(self, kept: &BTreeSet<String>) {
        self.test.delete(CLUSTER);
        patiently(|| {
            self.test.try_get(CLUSTER).map_or(Ok(()), |it| Err(format!("the end of {:#}", it["status"])))
        });
        assert_eq!(self.test.names("VirtualMachine"), [""; 0]);
        patiently(|| {
            let odd = Vec::from_iter(self.inventory().symmetric_difference(kept).cloned());
            odd.is_empty().then_some(()).ok_or(format!("only the class to remain, which differs by {odd:#?}"))
        });
        self.managers.stop();
    }
}

/// For an object of a program that a script stands in for.
fn crd(group: &str, version: &str, kind: &str, spec: &Value) -> Value {
    let plural = format!("{}s", kind.to_lowercase());
    let status = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{group}")},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{
                "name": version,
                "served": true,
                "storage": true,
                "subresources": {"status": {}},
                "schema": {"openAPIV3Schema": {"type": "object", "properties": {"spec": spec, "status": status}}},
            }],
        },
    })
}

/// Metadata for an object that goes when `owner` does.
fn owned_by(owner: &Value, name: &str) -> Value {
    let reference = json!({
        "apiVersion": owner["apiVersion"],
        "kind": owner["kind"],
        "name": owner["metadata"]["name"],
        "uid": owner["metadata"]["uid"],
        "controller": true,
    });
    json!({"name": name, "ownerReferences": [reference]})
}
