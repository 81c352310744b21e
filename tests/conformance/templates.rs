//! Real providers' templates, each taken through the webhooks and on to an available Cluster.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;
use std::{fs, thread};

use base64::prelude::{BASE64_STANDARD, Engine};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::definitions::Definitions;
use super::provider::{FAILURE_DOMAIN, KUBEADM, Provider, collection, create};
use super::{files_below, text};
use crate::support::corpus::{corpus, with_providers_defaults};
use crate::support::webhooks::{enforce, prepare};
use crate::support::{Test, condition, eventually, management};

/// Add-ons are admitted but not applied, since the tests' own cluster stands in for each workload cluster.
const CONTROLLERS: &str = "*,-clusterresourceset,-extensionconfig";
const AT_ONCE: usize = 5;

struct Template {
    file: String,
    objects: Vec<Value>,
}

impl Template {
    fn read(file: String) -> Self {
        let objects = serde_saphyr::from_multiple(&fs::read_to_string(corpus(&file)).unwrap()).unwrap();
        Self { file, objects }
    }

    fn class_with_extension(&self) -> Option<&Value> {
        self.objects.iter().filter(|object| object["kind"] == "ClusterClass").find(|class| {
            let mut patches = class["spec"]["patches"].as_array().into_iter().flatten();
            !class["spec"]["upgrade"].is_null() || patches.any(|patch| !patch["external"].is_null())
        })
    }
}

/// The object, moved to the test's namespace along with what it refers to.
fn moved(object: &Value, test: &Test) -> Value {
    match object {
        Value::Array(items) => items.iter().map(|item| moved(item, test)).collect(),
        Value::Object(fields) => Value::from_iter(fields.iter().map(|(name, value)| {
            let is_namespace = ["namespace", "classNamespace"].contains(&name.as_str()) && value == "default";
            (name, if is_namespace { json!(test.namespace) } else { moved(value, test) })
        })),
        _ => object.clone(),
    }
}

/// Creates the objects in the file's order. Returns the Cluster as it was written.
fn submit<'a>(test: &Test, template: &'a Template) -> &'a Value {
    for object in &template.objects {
        let object = with_providers_defaults(moved(object, test));
        let is_shared = !test.path(&format!("{}/", text(&object["kind"]))).contains("/namespaces/");
        match create(test, &object) {
            Err((409, _)) if is_shared => {}
            reply => _ = reply.unwrap(),
        }
    }
    let clusters = Vec::from_iter(template.objects.iter().filter(|object| object["kind"] == "Cluster"));
    let [cluster] = clusters[..] else { panic!("the file must have one Cluster") };
    cluster
}

fn is_complete(cluster: &Value) -> bool {
    let available = condition(cluster, "Available");
    let is_full = |part: &Value| {
        let count = |name: &str| part[name].as_u64().unwrap_or(0);
        ["replicas", "readyReplicas", "availableReplicas", "upToDateReplicas"]
            .into_iter()
            .all(|name| count(name) == count("desiredReplicas"))
    };
    available["status"] == "True"
        && available["observedGeneration"] == cluster["metadata"]["generation"]
        && condition(cluster, "ControlPlaneMachinesReady")["status"] == "True"
        && is_full(&cluster["status"]["controlPlane"])
        && is_full(&cluster["status"]["workers"])
}

/// What the objects of the test's namespace complain of.
fn complaints(test: &Test) -> String {
    let kinds =
        ["ClusterClass", "Cluster", KUBEADM, "MachineDeployment", "MachinePool", "Machine", "KubeadmConfig"];
    let mut found = String::new();
    for object in kinds.into_iter().flat_map(|kind| test.list(kind)) {
        let conditions = object["status"]["conditions"].as_array().into_iter().flatten();
        for it in conditions.filter(|it| it["status"] != "True" && it["message"] != "") {
            found += &format!(
                "\n{} {} {}: {}",
                object["kind"], object["metadata"]["name"], it["type"], it["message"]
            );
        }
    }
    found
}

/// Patience runs out only while the provider has nothing to do.
fn provision(provider: &mut Provider, cluster: &str) {
    let mut is_done = false;
    while !is_done {
        let mut idle_rounds = 0;
        is_done = eventually(|| {
            let (live, steps) = (provider.test.get(cluster), provider.done.len());
            provider.advance(&live);
            if provider.done.len() > steps {
                return Ok(false);
            } else if is_complete(&live) {
                return Ok(true);
            }
            // A round takes several requests, which would crowd out the managers'.
            thread::sleep(Duration::from_millis(300));
            idle_rounds += 1;
            let details = if idle_rounds > 30 { complaints(provider.test) } else { String::new() };
            Err(format!("{cluster} to be available, with {}{details}", live["status"]["workers"]))
        });
    }
}

fn bring_up(template: &Template, definitions: &Definitions) {
    let mut test = prepare(CONTROLLERS);
    enforce(&mut test);
    let written = submit(&test, template);
    let name = text(&written["metadata"]["name"]);
    let mut provider = Provider { test: &test, definitions, done: Default::default(), kubelets: None };
    provision(&mut provider, &format!("Cluster/{name}"));
    test.settle();

    let cluster = test.get(&format!("Cluster/{name}"));
    assert!(is_complete(&cluster), "{}", complaints(&test));
    assert_eq!(cluster["status"]["phase"], "Provisioned");
    assert_eq!(cluster["status"]["failureDomains"][0]["name"], FAILURE_DOMAIN);
    if cluster["spec"]["controlPlaneRef"]["kind"] == KUBEADM {
        let control_plane = provider.get(&cluster["spec"]["controlPlaneRef"]).unwrap();
        assert_eq!(condition(&control_plane, "Ready")["status"], "True", "{}", complaints(&test));
        assert_eq!(control_plane["spec"]["replicas"], provider.kubelets.as_ref().unwrap().members().len());
    }
    if let Some(topology) = cluster["spec"].get("topology") {
        assert_eq!(condition(&cluster, "TopologyReconciled")["status"], "True");
        for (kind, groups) in [("MachineDeployment", "machineDeployments"), ("MachinePool", "machinePools")] {
            assert_eq!(
                test.list(kind).len(),
                topology["workers"][groups].as_array().map_or(0, Vec::len),
                "{kind}"
            );
        }
        let control_plane = provider.get(&cluster["spec"]["controlPlaneRef"]).unwrap();
        assert_eq!(control_plane["spec"]["version"], topology["version"]);
    }
    if written["apiVersion"] != cluster["apiVersion"] {
        let path = format!("{}/{name}", collection(&test, text(&written["apiVersion"]), "Cluster"));
        let old = management().get(&path).unwrap();
        assert_eq!(condition(&old, "Ready")["status"], "True");
        assert_eq!(
            [&old["status"]["infrastructureReady"], &old["status"]["controlPlaneReady"]],
            [true, true]
        );
    }
    assert_bootstrap_data(&test);
    assert_eq!(test.list("MachineSet").len(), test.list("MachineDeployment").len(), "there was a rollout");
    assert!(
        !test.writes().iter().any(|write| write.starts_with("delete machines")),
        "a Machine was replaced"
    );

    let (_kubelets, nodes) = (provider.kubelets, Test::within(management(), &test.namespace));
    test.finish();
    nodes.remove_nodes();
}

fn assert_bootstrap_data(test: &Test) {
    for config in test.list("KubeadmConfig") {
        let secret = test.get(&format!("Secret/{}", text(&config["status"]["dataSecretName"])));
        let entry = |key: &str| {
            String::from_utf8(BASE64_STANDARD.decode(text(&secret["data"][key])).unwrap()).unwrap()
        };
        assert_eq!(entry("format"), config["spec"]["format"].as_str().unwrap_or("cloud-config"));
        assert!(entry("value").contains("kubeadm"));
    }
}

/// Returns the files that failed.
fn bring_up_all(templates: &[Template], definitions: &Definitions) -> Vec<String> {
    definitions.install();
    let (queue, failed) = (Mutex::new(templates.iter()), Mutex::new(Vec::new()));
    let next = || queue.lock().next();
    let work = || {
        while let Some(template) = next() {
            if catch_unwind(AssertUnwindSafe(|| bring_up(template, definitions))).is_err() {
                eprintln!("That was {}", template.file);
                failed.lock().push(template.file.clone());
            }
        }
    };
    thread::scope(|scope| (0..AT_ONCE).for_each(|_| _ = scope.spawn(work)));
    failed.into_inner()
}

fn templates() -> impl Iterator<Item = Template> {
    ["templates", "needs-defaulting"].into_iter().flat_map(files_below).map(Template::read)
}

/// `TEMPLATES` lists parts of file names. With none, all are chosen.
fn is_chosen(template: &Template) -> bool {
    let chosen = std::env::var("TEMPLATES").unwrap_or_default();
    chosen.is_empty() || chosen.split_whitespace().any(|part| template.file.contains(part))
}

#[test]
#[ignore = "needs the corpus"]
fn every_template_that_needs_no_extension_becomes_available_and_is_then_left_alone() {
    management().serve_old_versions();
    for part in std::env::var("TEMPLATES").unwrap_or_default().split_whitespace() {
        let runs = templates().any(|it| it.file.contains(part) && it.class_with_extension().is_none());
        assert!(runs, "TEMPLATES has {part:?}, which names no template that can run");
    }
    let all = Definitions::of_corpus();
    // Templates run together if they agree on the version of each provider's kind.
    let mut batches: Vec<(Definitions, Vec<Template>)> = Vec::new();
    for template in templates().filter(|it| is_chosen(it) && it.class_with_extension().is_none()) {
        let needed = all.needed_by(&template.objects);
        match batches.iter_mut().position(|(definitions, _)| definitions.merge(&needed)) {
            Some(position) => batches[position].1.push(template),
            None => batches.push((needed, vec![template])),
        }
    }
    let count: usize = batches.iter().map(|(_, batch)| batch.len()).sum();
    println!("{count} templates");
    assert_ne!(count, 0, "the corpus has no template");
    let failed = batches.iter().flat_map(|(definitions, batch)| bring_up_all(batch, definitions));
    assert_eq!(Vec::from_iter(failed), [""; 0]);
}

#[test]
#[ignore = "needs the corpus"]
fn a_class_that_needs_an_extension_is_admitted_before_the_extension_is_there() {
    management().serve_old_versions();
    let mut test = prepare("clusterclass");
    enforce(&mut test);
    let mut admitted = 0;
    for template in templates() {
        let Some(class) = template.class_with_extension() else { continue };
        create(&test, &moved(class, &test)).expect(&template.file);
        test.delete(&format!("ClusterClass/{}", class["metadata"]["name"].as_str().unwrap()));
        admitted += 1;
    }
    println!("{admitted} classes");
    assert_ne!(admitted, 0, "the corpus has no such class");
    test.finish();
}
