//! Keeps a Cluster readable when its stored topology is over the size limit.

use std::borrow::Cow;

use capstan_limits::weight::{self, MAX_SPEC_BYTES};
use capstan_meta::raw_json::{field, with_field};
use serde_json::value::RawValue;
use serde_json::{from_str, json};

use crate::topology::Topology;

/// No class can define a variable whose name has a dot, so nothing is ever built from a topology that has this one.
const TOO_LARGE: &str = "capstan.cluster.x-k8s.io/too-large";

/// A Cluster that was stored with a topology over the limit keeps only its class and version. So it still decodes, its
/// Machines are still repaired, and it can be deleted. Any other object is returned as it is.
pub fn without_large_topology(json: &str) -> Cow<'_, str> {
    let shorten = || {
        let topology = field(json, &["spec", "topology"])?;
        let weight = weight::of_json(topology);
        if weight <= MAX_SPEC_BYTES || field(json, &["kind"])? != r#""Cluster""# {
            return None;
        }
        let kept = |name| field(topology, &[name]).and_then(|json| from_str::<&RawValue>(json).ok());
        let marker = json!({"name": TOO_LARGE, "value": weight::excess(weight, MAX_SPEC_BYTES)});
        let rest = json!({"classRef": kept("classRef"), "version": kept("version"), "variables": [marker]});
        let shortened = with_field(json, &["spec", "topology"], Some(&rest.to_string()))?;
        with_field(&shortened, &["metadata", "managedFields"], None)
    };
    if weight::of_json(json) <= MAX_SPEC_BYTES {
        return json.into();
    }
    shorten().map_or(json.into(), Cow::Owned)
}

/// For a topology that [`without_large_topology`] has cut down. Completes a sentence about it.
pub fn excess_of(topology: &Topology) -> Option<&str> {
    topology.variables.iter().find(|variable| variable.name == TOO_LARGE)?.value.as_str()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cluster_loses_a_topology_that_is_over_the_limit_and_still_decodes() {
        let object = |kind: &str, items: usize| {
            let variables = json!([{"name": "a", "value": vec![json!({"a": 1}); items]}]);
            let topology = json!({"classRef": {"name": "c"}, "version": "v1.34.0", "variables": variables});
            json!({"kind": kind, "metadata": {"name": "a"}, "spec": {"paused": true, "topology": topology}})
                .to_string()
        };
        for json in [object("Cluster", 5000), object("InfraCluster", 10_000)] {
            assert_eq!(without_large_topology(&json), json);
        }
        let cluster: crate::Cluster = from_str(&without_large_topology(&object("Cluster", 10_000))).unwrap();
        let topology = cluster.spec.topology.unwrap();
        assert_eq!((cluster.spec.paused, topology.version.as_str()), (Some(true), "v1.34.0"));
        assert_eq!(excess_of(&topology), Some("takes 8 MiB in memory, and the limit is 4 MiB"));
    }
}
