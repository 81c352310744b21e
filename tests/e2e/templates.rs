//! Reads the suite's cluster templates as objects, so that they can be fitted to a provider, and writes them back.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use regex::Regex;
use serde_json::{Value, json};

use crate::interop::given;
use crate::interop::site::Site;
use crate::support::output;

/// `path` is relative to the suite's own folder.
pub fn upstream_file(path: &str) -> PathBuf {
    given("UPSTREAM_SOURCE").join("test/e2e").join(path)
}

/// `name` is that of a template or class without `.yaml`. The suite has it as a file, as a kustomization,
/// or as two kustomizations whose objects it tells apart by a label.
pub fn read(site: &Site, name: &str) -> Vec<Value> {
    let path = upstream_file("data/infrastructure-docker/main").join(name);
    let kustomize = |folder: PathBuf| {
        let mut kubectl = Command::new(site.cluster.bin_dir.join("kubectl"));
        output(kubectl.args(["kustomize", "--load-restrictor=LoadRestrictionsNone"]).arg(folder))
    };
    let text = if path.join("step1").is_dir() {
        ["step1", "step2"].map(|step| kustomize(path.join(step))).join("---\n")
    } else if path.is_dir() {
        kustomize(path)
    } else {
        fs::read_to_string(path.with_extension("yaml")).unwrap()
    };
    let mut objects: Vec<Value> = serde_saphyr::from_multiple(&text).unwrap();
    for object in objects.iter_mut().filter(|it| it["data"] == "${CNI_RESOURCES}") {
        object["data"] =
            json!({"resources": fs::read_to_string(upstream_file("data/cni/kindnet/kindnet.yaml")).unwrap()});
    }
    objects
}

pub fn write(folder: &Path, name: &str, objects: &[Value]) {
    let text = String::from_iter(objects.iter().map(|object| format!("---\n{object}\n")));
    // These variables stand for numbers and lists, which must not be in quotes.
    let not_text = Regex::new(r#""(\$\{(\w+_COUNT|DOCKER_PRELOAD_IMAGES)[^}]*\})""#).unwrap();
    fs::write(folder.join(format!("{name}.yaml")), not_text.replace_all(&text, "$1").as_bytes()).unwrap();
}

/// Removes the definitions and operations of a class's patches that `is_unwanted` picks, and any patch left empty.
pub fn remove_from_patches(class: &mut Value, is_unwanted: impl Fn(&Value, &Value) -> bool) {
    let patches = class["spec"]["patches"].as_array_mut().unwrap();
    patches.retain_mut(|patch| {
        let definitions = patch["definitions"].as_array_mut().unwrap();
        definitions.retain_mut(|definition| {
            let selector = definition["selector"].clone();
            let operations = definition["jsonPatches"].as_array_mut().unwrap();
            operations.retain(|operation| !is_unwanted(&selector, operation));
            !operations.is_empty()
        });
        !definitions.is_empty()
    });
}
