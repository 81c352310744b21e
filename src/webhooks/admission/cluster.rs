//! Cluster.

use std::net::IpAddr;

use super::defaults::Defaults;
use super::field::{Field, quoted};
use super::findings::Findings;
use super::{metadata, topology};

/// What a Cluster is made of. It needs one, and can lose none.
const PARTS: [&str; 3] = ["spec.infrastructureRef", "spec.controlPlaneRef", "spec.topology"];

pub(super) fn default(cluster: &Field, _stored: &Field, defaults: &mut Defaults) {
    defaults.prefix_version(&cluster.at("spec.topology.version"));
}

pub(super) fn validate(cluster: &Field, found: &mut Findings) {
    metadata::validate_cluster_name(&cluster.at("metadata.name"), found);
    if !PARTS.iter().any(|part| cluster.at(part).is_set()) {
        found.required(
            &cluster.at("spec"),
            "set infrastructureRef, controlPlaneRef or both, or else topology",
        );
    }
    for ranges in ["pods", "services"] {
        for block in cluster.at("spec.clusterNetwork").at(ranges).at("cidrBlocks").items() {
            if let Some(text) = block.text().filter(|text| !is_cidr(text)) {
                let remedy = "write an address and a prefix length, such as 192.168.0.0/16 or fd00::/48";
                found.invalid(&block, format!("{} is not a CIDR block: {remedy}", quoted(text)));
            }
        }
    }
    if cluster.at("spec.topology").is_set() {
        topology::validate(cluster, found);
    }
}

pub(super) fn validate_change(cluster: &Field, stored: &Field, found: &mut Findings) {
    for part in PARTS.iter().filter(|part| stored.at(part).is_set()) {
        if !cluster.at(part).is_set() {
            found.forbidden(&cluster.at(part), "cannot be removed: put it back, or delete the Cluster");
        }
    }
    topology::validate_addition(cluster, stored, found);
}

/// As Go reads one: host bits may be set, and the length has no sign.
fn is_cidr(text: &str) -> bool {
    let Some((address, length)) = text.split_once('/') else { return false };
    let (Ok(address), Ok(bits)) = (address.parse::<IpAddr>(), length.parse::<u8>()) else { return false };
    !length.starts_with('+') && bits <= if address.is_ipv4() { 32 } else { 128 }
}
