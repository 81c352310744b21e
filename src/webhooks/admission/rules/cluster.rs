//! Defaults and validates a Cluster.

use std::net::IpAddr;

use capstan_api::Timestamp;
use capstan_api::names::annotation;

use super::topology;
use crate::admission::defaults::Defaults;
use crate::admission::field::{Field, quoted};
use crate::admission::findings::Findings;
use crate::admission::metadata;

/// A Cluster must set at least one of these fields, and none can be removed once it is set.
const DEFINING_FIELDS: [&str; 3] = ["spec.infrastructureRef", "spec.controlPlaneRef", "spec.topology"];

pub(super) fn default(cluster: &Field, _stored: &Field, defaults: &mut Defaults) {
    defaults.prefix_version(&cluster.at("spec.topology.version"));
}

pub(super) fn validate(cluster: &Field, findings: &mut Findings) {
    metadata::validate_cluster_name(&cluster.at("metadata.name"), findings);
    if !DEFINING_FIELDS.iter().any(|path| cluster.at(path).is_set()) {
        findings.required(
            &cluster.at("spec"),
            "set infrastructureRef, controlPlaneRef or both, or else topology",
        );
    }
    for ranges in ["pods", "services"] {
        for block in cluster.at("spec.clusterNetwork").at(ranges).at("cidrBlocks").items() {
            if let Some(text) = block.text().filter(|text| !is_cidr(text)) {
                let remedy = "write an address and a prefix length, such as 192.168.0.0/16 or fd00::/48";
                findings.invalid(&block, format!("{} is not a CIDR block: {remedy}", quoted(text)));
            }
        }
    }
    let open_until = cluster.at("metadata.annotations").key(annotation::OPEN_UNTIL);
    if open_until.text().is_some_and(|text| text.parse::<Timestamp>().is_err()) {
        findings.invalid(&open_until, "must be a time with its offset, such as 2027-01-04T18:00:00Z");
    }
    if cluster.at("spec.topology").is_set() {
        topology::validate(cluster, findings);
    }
}

pub(super) fn validate_change(cluster: &Field, stored: &Field, findings: &mut Findings) {
    for path in DEFINING_FIELDS.iter().filter(|path| stored.at(path).is_set()) {
        if !cluster.at(path).is_set() {
            findings.forbidden(&cluster.at(path), "cannot be removed: put it back, or delete the Cluster");
        }
    }
    topology::validate_addition(cluster, stored, findings);
}

/// Whether Go would accept this CIDR block: host bits may be set, and the prefix length has no sign.
fn is_cidr(text: &str) -> bool {
    let Some((address, length)) = text.split_once('/') else { return false };
    let (Ok(address), Ok(bits)) = (address.parse::<IpAddr>(), length.parse::<u8>()) else { return false };
    !length.starts_with('+') && bits <= if address.is_ipv4() { 32 } else { 128 }
}
