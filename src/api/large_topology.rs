//! Keeps a Cluster readable when its stored topology is over the size limit.

use std::borrow::Cow;

use capstan_limits::weight::{self, MAX_SPEC_BYTES};
use capstan_meta::raw_json::{field, with_field};
use serde_json::value::RawValue;
use serde_json::{from_str, json};

use crate::topology::Topology;

/// The name of the variable that marks a shortened topology. No class can define a variable whose name has a dot, so a
/// topology with this variable is invalid and nothing is ever built from it.
const TOO_LARGE: &str = "capstan.cluster.x-k8s.io/too-large";

/// If `json` is a Cluster whose topology is over the size limit, reduces the topology to its class and version. The
/// Cluster then still decodes, its Machines are still remediated, and it can be deleted. Any other object is returned
/// unchanged.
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

/// If [`without_large_topology`] has shortened this topology, says how large it was and what the limit is. The text
/// completes a sentence whose subject is the topology.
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
