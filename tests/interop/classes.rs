//! Upstream and Capstan are each given the corpus's classes, and must make the same objects of them. No provider runs,
//! so nothing is provisioned and no address is dialled.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;

use capstan_api::names::{annotation, label};
use serde_json::{Value, json};

use super::pod::Pod;
use super::site::{CRDS, Site};
use super::{differences, items, test_extension, text};
use crate::providers::start_capstan;
use crate::support::corpus::{corpus, with_providers_defaults};
use crate::support::{Test, condition};

/// Files, by the namespace that each is given, that need the same version of any kind that they share.
#[derive(Default)]
struct Batch {
    files: BTreeMap<String, Vec<Value>>,
    crds: BTreeMap<String, Value>,
}

fn files_below(folder: &str) -> Vec<PathBuf> {
    let entries = |folder: PathBuf| folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let mut files: Vec<PathBuf> = entries(corpus(folder)).flat_map(entries).collect();
    files.sort();
    files
}

/// The name of the ExtensionConfig whose handlers a file's class uses.
fn extension_of(objects: &[Value]) -> Option<&str> {
    let mut patches = objects.iter().flat_map(|object| items(&object["spec"]["patches"]));
    let handler = patches.find_map(|patch| patch["external"]["discoverVariablesExtension"].as_str())?;
    Some(handler.split_once('.')?.1)
}

/// Runs upstream's test extension under each name that the batch uses, if there is any.
fn register_extensions(site: &Site, batch: &Batch) -> Option<Pod> {
    let mut users: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for (namespace, objects) in &batch.files {
        extension_of(objects).into_iter().for_each(|name| users.entry(name).or_default().push(namespace));
    }
    let pod = (!users.is_empty()).then(|| test_extension::run(site));
    for (name, namespaces) in users {
        let test = site.namespace("default");
        test.apply(test_extension::config(name, &namespaces));
        test.wait_condition(&format!("ExtensionConfig/{name}"), "Discovered", "True");
    }
    pod
}

/// The definition, if `objects` need it, with only the version that they use: no provider is there to convert.
fn needed(crd: &Value, objects: &[Value]) -> Option<(String, Value)> {
    let kind = text(&crd["spec"]["names"]["kind"]);
    let user = objects.iter().find(|it| it["kind"] == kind || it["kind"] == format!("{kind}Template"))?;
    let (_, version) = text(&user["apiVersion"]).split_once('/').unwrap();
    let mut crd = crd.clone();
    crd["spec"]["versions"].as_array_mut().unwrap().retain(|served| served["name"] == version);
    crd["spec"]["versions"][0]["storage"] = true.into();
    let labels = crd["metadata"]["labels"].as_object_mut().unwrap();
    labels.retain(|name, versions| !name.contains("/v1") || text(versions).ends_with(version));
    Some((kind.to_owned(), crd))
}

fn batches() -> Vec<Batch> {
    let crds = files_below("provider-crds").into_iter();
    let crds: Vec<Value> =
        crds.map(|file| serde_json::from_slice(&fs::read(file).unwrap()).unwrap()).collect();

    let mut batches: Vec<Batch> = Vec::new();
    for file in files_below("templates") {
        // Two files have quotes in their handlers' names, which no ExtensionConfig's name can have.
        let content = fs::read_to_string(&file).unwrap().replace(r#"."scale""#, ".scale");
        let mut objects: Vec<Value> = serde_saphyr::from_multiple(&content).unwrap();
        if objects.iter().all(|object| object["kind"] != "ClusterClass") {
            continue;
        }
        objects.retain(|it| it["kind"] != "ClusterResourceSet" && it["kind"] != "ConfigMap");
        let crds: BTreeMap<String, Value> = crds.iter().filter_map(|crd| needed(crd, &objects)).collect();
        let fits =
            |batch: &Batch| crds.iter().all(|(kind, crd)| batch.crds.get(kind).is_none_or(|it| it == crd));
        if !batches.iter().any(fits) {
            batches.push(Batch::default());
        }
        let batch = batches.iter_mut().find(|batch| fits(batch)).unwrap();
        let [provider, name] = [file.parent().unwrap(), &file].map(|it| it.file_stem().unwrap().display());
        batch.files.insert(format!("{provider}-{name}").replace('.', "-"), objects);
        batch.crds.extend(crds);
    }
    batches
}

/// Every object of a custom kind.
fn everything(site: &Site) -> Vec<Value> {
    let mut found = Vec::new();
    for crd in items(&site.cluster.get(CRDS).unwrap()["items"]) {
        let (group, plural) = (text(&crd["spec"]["group"]), text(&crd["spec"]["names"]["plural"]));
        let version = text(&crd["status"]["storedVersions"][0]);
        let list = site.cluster.get(&format!("/apis/{group}/{version}/{plural}")).unwrap();
        found.extend_from_slice(items(&list["items"]));
    }
    found
}

/// A control plane that reports its version lets the sets make their Machines. Returns what is yet to happen.
fn advance(test: &Test) -> Vec<String> {
    let mut unfinished = Vec::new();
    for cluster in test.list("Cluster") {
        let reference = &cluster["spec"]["controlPlaneRef"];
        if let Some((kind, name)) = reference["kind"].as_str().zip(reference["name"].as_str())
            && let Some(control_plane) = test.try_get(&format!("{kind}/{name}"))
            && control_plane["status"]["version"].is_null()
            && (kind != "KubeadmControlPlane" || control_plane["metadata"]["finalizers"].is_array())
        {
            // Or its controller would take the version out again.
            let paused = json!({"metadata": {"annotations": {annotation::PAUSED: ""}}});
            test.patch(&format!("{kind}/{name}"), paused);
            // Some schemas require the rest, and the others drop what they lack.
            let status =
                json!({"version": control_plane["spec"]["version"], "ready": false, "initialized": false});
            let (path, patch) = (test.path(&format!("{kind}/{name}/status")), json!({"status": status}));
            test.management.request("PATCH", &path, "application/merge-patch+json", &patch).unwrap();
        }
        let reconciled = condition(&cluster, "TopologyReconciled");
        if reconciled["status"] != "True" {
            unfinished.push(format!("{}: {reconciled}", test.namespace));
        }
    }
    for deployment in test.list("MachineDeployment") {
        if deployment["spec"]["replicas"] != deployment["status"]["replicas"].as_i64().unwrap_or(0) {
            unfinished.push(format!("{}: {}", test.namespace, condition(&deployment, "ScalingUp")));
        }
    }
    unfinished
}

/// What the site's managers make of each file.
fn generate(site: &Site, batch: &Batch) -> Value {
    site.cluster.install(&Vec::from_iter(batch.crds.values().cloned()));
    let tests: Vec<Test> = batch.files.keys().map(|namespace| site.namespace(namespace)).collect();
    let _extension = register_extensions(site, batch);
    for is_cluster in [false, true] {
        for (test, objects) in tests.iter().zip(batch.files.values()) {
            for class in test.names("ClusterClass") {
                test.wait_condition(&format!("ClusterClass/{class}"), "VariablesReady", "True");
            }
            for mut object in objects.iter().filter(|it| (it["kind"] == "Cluster") == is_cluster).cloned() {
                for (place, field) in [
                    ("/metadata", "namespace"),
                    ("/spec/topology/classRef", "namespace"),
                    ("/spec/topology", "classNamespace"),
                ] {
                    object.pointer_mut(place).and_then(|it| it.as_object_mut()?.remove(field));
                }
                test.apply(with_providers_defaults(object));
            }
        }
    }
    site.writes().settle(|| tests.iter().flat_map(advance).collect());

    let all = everything(site);
    let outcome = |(namespace, file): (&String, &Vec<Value>)| {
        let objects: Vec<&Value> =
            all.iter().filter(|it| it["metadata"]["namespace"] == *namespace).collect();
        (namespace.clone(), comparable(&objects, file))
    };
    batch.files.iter().map(outcome).collect()
}

/// Lists of objects by `Kind/name`, with what is random masked: UIDs, the ends of generated names, and sets' hashes.
fn comparable(objects: &[&Value], file: &[Value]) -> Value {
    let mut masks = BTreeMap::new();
    for meta in objects.iter().map(|it| &it["metadata"]) {
        masks.insert(text(&meta["uid"]), "UID");
        let (_, end) = text(&meta["name"]).split_at(text(&meta["name"]).len().saturating_sub(5));
        let is_random = end.chars().all(|it| "bcdfghjklmnpqrstvwxz2456789".contains(it));
        if is_random && file.iter().all(|it| it["metadata"]["name"] != meta["name"]) {
            masks.insert(end, "?????");
            // A name at the limit also has part of its parent's random end.
            if let Some((_, both)) = text(&meta["name"]).get(53..63).and_then(|end| end.rsplit_once('-')) {
                masks.insert(both, &"?????????"[..both.len()]);
            }
        }
        if let Some(hash) = meta["labels"][label::TEMPLATE_HASH].as_str() {
            masks.insert(hash, "HASH");
        }
    }
    let mut masks = Vec::from_iter(masks);
    masks.sort_by_key(|(random, _)| usize::MAX - random.len());
    let mask = |it: &Value| masks.iter().fold(it.to_string(), |it, (random, mask)| it.replace(random, mask));
    let mut masked: Vec<String> = objects.iter().map(|it| mask(&essence(it))).collect();
    masked.sort();

    let mut found: BTreeMap<String, Vec<Value>> = BTreeMap::new();
    for object in masked.iter().map(|it| serde_json::from_str::<Value>(it).unwrap()) {
        found.entry(text(&object["title"]).to_owned()).or_default().push(object);
    }
    json!(found)
}

/// The fields that each manager applies count too: after a switch, one that is no longer applied is deleted.
fn essence(object: &Value) -> Value {
    let meta = &object["metadata"];
    let title = |it: &Value, name: &Value| format!("{}/{}", text(&it["kind"]), text(name));
    let owners = items(&meta["ownerReferences"]).iter().map(|it| (title(it, &it["name"]), it.clone()));
    let applies = items(&meta["managedFields"]).iter().filter(|it| it["operation"] == "Apply");
    json!({
        "title": title(object, &meta["name"]),
        "labels": meta["labels"],
        "annotations": meta["annotations"],
        "finalizers": BTreeSet::from_iter(items(&meta["finalizers"]).iter().map(text)),
        "owners": Value::from_iter(owners),
        "applied": Value::from_iter(applies.map(|it| (text(&it["manager"]), it["fieldsV1"].clone()))),
        "spec": object["spec"],
        "variables": object["status"]["variables"],
    })
}

/// The differences that docs/contributing/interop.md lists.
fn is_deliberate(line: &str) -> bool {
    const OLD_EMPTIES: [&str; 8] =
        ["apiServer", "discovery", "dns", "etcd", "localAPIEndpoint", "metadata", "networking", "scheduler"];
    let (path, values) = line.split_once(": ").unwrap();
    let ends = |ends: &[&str]| ends.iter().any(|end| path.ends_with(end));
    let (is_only_ours, is_only_theirs) = (values.starts_with("null, "), values.ends_with(", null"));
    let is_part = !path.contains(".Machine/");
    let is_kubeadms_spec = path.contains(".Kubeadm") && path.contains(".capi-topology.f:spec");
    (is_only_ours && ends(&[annotation::APPLIED, annotation::NAME_SEED]))
        || path.contains(".capi-topology.f:metadata.f:ownerReferences")
        || (is_only_theirs && path.contains(".owners.Secret/") && ends(&["-shim"]))
        || (is_only_theirs && path.contains(".applied.") && ends(&[annotation::CONVERSION_DATA]))
        || (is_only_ours && is_part && ends(&[".capi-machineset", ".capi-machineset.f:metadata"]))
        || (is_only_theirs && ends(&[".capi-machineset-metadata"]))
        || (is_kubeadms_spec && values == "{}, null" && ends(&OLD_EMPTIES))
        || (is_kubeadms_spec && values == r#"{"f:template":{"f:metadata":{},"f:spec":{}}}, null"#)
}

#[test]
#[ignore = "needs upstream's programs and the corpus"]
fn both_make_the_same_objects_of_every_class() {
    let (mut classes, mut objects, mut found) = (0, 0, Vec::new());
    for batch in batches() {
        let theirs = {
            let site = Site::start_with_extension_gates();
            let _upstream = site.install_upstream();
            generate(&site, &batch)
        };
        let site = Site::start();
        let capstan = start_capstan(&site);
        let ours = generate(&site, &batch);
        for (namespace, made) in theirs.as_object().unwrap() {
            let made_count: usize = made.as_object().unwrap().values().map(|it| items(it).len()).sum();
            let mut lines = differences(namespace, made, &ours[namespace]);
            lines.retain(|line| !is_deliberate(line));
            if extension_of(&batch.files[namespace]).is_none() {
                let pending = json!({annotation::PENDING_HOOKS: "AfterControlPlaneInitialized"});
                lines.retain(|line| !line.ends_with(&format!(".annotations: {pending}, null")));
            }
            println!("{namespace}: {made_count} objects, {} differences", lines.len());
            lines.iter().for_each(|line| println!("  {line}"));
            (classes, objects) = (classes + 1, objects + made_count);
            found.extend(lines);
        }
        capstan.stop();
    }
    println!("{classes} classes, {objects} objects");
    assert_ne!(classes, 0, "the corpus has no class");
    assert_eq!(found.len(), 0, "each difference is printed above, with upstream's value first");
}
