//! Random objects of every kind, sent to both conversion webhooks.

use std::collections::BTreeMap;

use capstan_api::names::annotation::CONVERSION_DATA;
use serde_json::{Value, json};

use super::pod::Pod;
use super::site::Site;
use super::{differences, items, text};
use crate::support::arbitrary;

const SEEDS: u64 = 100;

fn convert(manager: &Pod, objects: &[Value], api_version: &str) -> Vec<Value> {
    let convert = |objects: &[Value]| {
        let request = json!({"uid": "a", "desiredAPIVersion": api_version, "objects": objects});
        let review =
            json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "ConversionReview", "request": request});
        let response = manager.post("/convert", &review)["response"].take();
        assert_eq!(response["result"]["status"], "Success", "{}", response["result"]);
        items(&response["convertedObjects"]).to_vec()
    };
    objects.chunks(10).flat_map(convert).collect()
}

/// Go writes nulls, which the API server drops, and empty values for parts that are unset. To kubeadm, no taints and
/// an empty list of them differ.
fn is_unset(name: &str, value: &Value) -> bool {
    let is_number_of_status = ["observedGeneration", "prefix"].contains(&name) || name.ends_with("eplicas");
    value.is_null()
        || *value == json!({})
        || (*value == json!([]) && name != "taints")
        || (*value == 0 && is_number_of_status)
        || (*value == "0" && name == "divisor")
        || (*value == false && name == "controlPlane")
}

fn comparable(value: &Value) -> Value {
    match value {
        Value::Object(fields) => {
            let fields = fields.iter().map(|(name, value)| match value.as_str() {
                Some(_) if name == CONVERSION_DATA => (name.clone(), true.into()),
                _ => (name.clone(), comparable(value)),
            });
            fields.filter(|(name, value)| !is_unset(name, value)).collect()
        }
        Value::Array(items) => items.iter().map(comparable).collect(),
        other => other.clone(),
    }
}

#[test]
#[ignore = "needs Cluster API's programs"]
fn both_convert_alike_and_read_each_others_annotation() {
    let (theirs, ours) = (Site::start(), Site::start());
    let upstream = theirs.install_upstream();
    let capstan = ours.install_capstan_and_provider("--set=webhooks.servicePort=444");

    let (mut found, mut count) = (BTreeMap::<String, String>::new(), 0);
    for crd in capstan_api::crds() {
        let (group, kind) = (text(&crd["spec"]["group"]), text(&crd["spec"]["names"]["kind"]));
        let peer = match group.split('.').next() {
            Some("bootstrap") => &upstream.bootstrap,
            Some("controlplane") => &upstream.control_plane,
            _ => &upstream.core,
        };
        let (current, old) = items(&crd["spec"]["versions"]).split_first().unwrap();
        for old in old {
            let random =
                |version| Vec::from_iter((0..SEEDS).map(|seed| arbitrary::object(&crd, version, "v1", seed)));
            let [up, down] = [current, old].map(|version| format!("{group}/{}", text(&version["name"])));
            let [lowered_by_us, lowered_by_them] =
                [&capstan, peer].map(|by| convert(by, &random(current), &down));
            for (way, left, right) in [
                ("up", convert(&capstan, &random(old), &up), convert(peer, &random(old), &up)),
                ("back", convert(peer, &lowered_by_us, &up), convert(peer, &lowered_by_them, &up)),
                (
                    "back here",
                    convert(&capstan, &lowered_by_us, &up),
                    convert(&capstan, &lowered_by_them, &up),
                ),
                ("down", lowered_by_us, lowered_by_them),
            ] {
                for (left, right) in left.iter().zip(&right) {
                    for line in
                        differences(&format!("{down} {kind} {way} "), &comparable(left), &comparable(right))
                    {
                        let place =
                            line.split(": ").next().unwrap().replace(|it: char| it.is_ascii_digit(), "");
                        found.entry(place).or_insert(line);
                    }
                    count += 1;
                }
            }
        }
    }
    println!("{count} conversions compared");
    let lines = Vec::from_iter(found.into_values());
    assert!(lines.is_empty(), "ours, then theirs:\n{}", lines.join("\n"));
    capstan.stop();
    upstream.stop();
}
