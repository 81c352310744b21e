//! Random objects of every kind, converted there and back. No server is needed.

use std::collections::BTreeMap;

use capstan_api::conversion;
use capstan_api::names::annotation::CONVERSION_DATA;
use serde_json::Value;

use crate::support::arbitrary;

const SEEDS: u64 = 30;

struct Pair<'a> {
    crd: &'a Value,
    current: &'a Value,
    old: &'a Value,
}

fn for_every_old_version(check: impl Fn(&Pair, u64)) {
    let mut checked = 0;
    for crd in capstan_api::crds() {
        let (current, old) = crd["spec"]["versions"].as_array().unwrap().split_first().unwrap();
        for old in old {
            (0..SEEDS).for_each(|seed| check(&Pair { crd: &crd, current, old }, seed));
            checked += 1;
        }
    }
    assert_eq!(checked, 19);
}

impl Pair<'_> {
    fn object(&self, version: &Value, seed: u64) -> Value {
        arbitrary::object(self.crd, version, "v7", seed)
    }

    /// The API server would prune a field that the schema lacks, so there must be none.
    fn convert(&self, object: &Value, version: &Value) -> Value {
        let [group, name] = [&self.crd["spec"]["group"], &version["name"]].map(|text| text.as_str().unwrap());
        let converted =
            conversion::convert(object.clone(), &format!("{group}/{name}"), &|_, _| "v7".into()).unwrap();
        assert_fits(&self.name(0), &converted, &version["schema"]["openAPIV3Schema"]);
        converted
    }

    fn name(&self, seed: u64) -> String {
        format!("{} {}, seed {seed}", self.crd["spec"]["names"]["kind"], self.old["name"])
    }
}

fn assert_fits(path: &str, value: &Value, schema: &Value) {
    match (schema["type"].as_str(), value) {
        (None, _) | (Some("string"), Value::String(_)) => {}
        (Some("integer"), Value::Number(_)) | (Some("boolean"), Value::Bool(_)) => {}
        (Some("array"), Value::Array(items)) => {
            items.iter().for_each(|item| assert_fits(path, item, &schema["items"]))
        }
        (Some("object"), Value::Object(fields)) => {
            for (name, field) in fields.iter().filter(|_| schema["properties"].is_object()) {
                assert!(schema["properties"].get(name).is_some(), "{path} has no field {name}");
                assert_fits(&format!("{path}.{name}"), field, &schema["properties"][name]);
            }
        }
        (Some(wanted), _) => panic!("{path} is {value}, not {wanted}"),
    }
}

/// Whether false or 0 means the same there as no value. In a spec it mostly does not: think of `replicas`.
fn is_zero_unset(path: &str) -> bool {
    let names = "append controlPlane exclusiveMaximum exclusiveMinimum infrastructureCluster insecureSkipTLSVerify \
        layout minReadySeconds paused port provideClusterInfo readOnly strict uniqueItems unsafeSkipCAVerification \
        x-kubernetes-int-or-string x-kubernetes-preserve-unknown-fields apiServerPort bindPort \
        certificatesExpiryDays certificateValidityPeriodDays caCertificateValidityPeriodDays";
    path.starts_with(".status.") || names.split(' ').any(|name| path.ends_with(&format!(".{name}")))
}

/// The paths at which two objects differ, where empty values count as no value.
fn differences(left: &Value, right: &Value) -> Vec<String> {
    fn leaves(path: String, value: &Value, found: &mut BTreeMap<String, Value>) {
        match value {
            Value::Object(fields) => {
                fields.iter().for_each(|(name, it)| leaves(format!("{path}.{name}"), it, found))
            }
            Value::Array(items) => {
                items.iter().zip(0..).for_each(|(it, at)| leaves(format!("{path}[{at}]"), it, found))
            }
            _ if path.ends_with(".retryPeriod") && *value == "0s" => {}
            _ if (*value == false || *value == 0) && is_zero_unset(&path) => {}
            _ if *value == "" || path.ends_with(CONVERSION_DATA) => {}
            _ => _ = found.insert(path, value.clone()),
        }
    }
    let [left, right] = [left, right].map(|object| {
        let mut found = BTreeMap::new();
        leaves(String::new(), object, &mut found);
        found
    });
    left.keys().chain(right.keys()).filter(|path| left.get(*path) != right.get(*path)).cloned().collect()
}

#[test]
fn an_old_client_that_changes_nothing_loses_nothing() {
    for_every_old_version(|pair, seed| {
        let original = pair.object(pair.current, seed);
        let old = pair.convert(&original, pair.old);
        let back = pair.convert(&old, pair.current);
        if old["metadata"]["annotations"][CONVERSION_DATA].is_string() {
            assert_eq!(back, original, "{}", pair.name(seed));
        } else {
            assert_eq!(differences(&back, &original), [""; 0], "{}", pair.name(seed));
        }
    });
}

#[test]
fn an_old_clients_edits_win_over_the_stash() {
    for_every_old_version(|pair, seed| {
        let [read, mut edited] =
            [seed, seed + SEEDS].map(|seed| pair.convert(&pair.object(pair.current, seed), pair.old));
        if let Some(stash) = read["metadata"]["annotations"].get(CONVERSION_DATA) {
            edited["metadata"]["annotations"][CONVERSION_DATA] = stash.clone();
        }
        let read_again = pair.convert(&pair.convert(&edited, pair.current), pair.old);
        assert_eq!(differences(&read_again, &edited), [""; 0], "{}", pair.name(seed));
    });
}

/// As docs/reference/old-versions.md lists them.
fn is_documented_loss(kind: &Value, path: &str) -> bool {
    let (parent, name) = path.rsplit_once('.').unwrap();
    let is_in = |parents: &[&str]| parents.iter().any(|end| parent.ends_with(end));
    match name {
        "namespace" | "uid" | "resourceVersion" | "fieldPath" => {
            is_in(&["Ref", ".ref", ".remediationTemplate"])
        }
        "apiVersion" | "kind" => is_in(&[".nodeRef", "Configuration"]),
        "progressDeadlineSeconds"
        | "revisionHistoryLimit"
        | "definitionFrom"
        | "useExperimentalRetryJoin" => true,
        "ready" => kind == "KubeadmControlPlane",
        "type" => kind == "KubeadmControlPlaneTemplate" && is_in(&[".rolloutStrategy"]),
        "rolloutAfter" => is_in(&[".topology"]),
        "clusterName" | "kubernetesVersion" => is_in(&[".clusterConfiguration"]),
        _ => is_in(&[".clusterConfiguration.networking"]),
    }
}

#[test]
fn an_old_manifest_loses_only_what_is_documented() {
    for_every_old_version(|pair, seed| {
        let original = pair.object(pair.old, seed);
        let mut lost =
            differences(&pair.convert(&pair.convert(&original, pair.current), pair.old), &original);
        lost.retain(|path| !is_documented_loss(&original["kind"], path));
        assert_eq!(lost, [""; 0], "{}", pair.name(seed));
    });
}
