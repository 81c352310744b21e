//! Validates an IPAddress and an IPAddressClaim.

use std::net::{IpAddr, Ipv6Addr};

use capstan_api::Key;

use crate::admission::field::Field;
use crate::admission::findings::Findings;
use crate::admission::metadata::is_dns_subdomain;
use crate::admission::related::{ObjectsToRead, RelatedObjects};

pub(super) fn validate_address(object: &Field, findings: &mut Findings) {
    for field in [object.at("spec.address"), object.at("spec.gateway")] {
        if field.text().is_some_and(|text| address(text).is_none()) {
            findings
                .invalid(&field, "is not an IP address: write one such as 192.0.2.1, with no prefix length");
        }
    }
    let (prefix, parsed) = (object.at("spec.prefix"), object.at("spec.address").text().and_then(address));
    let bits = if parsed.is_some_and(|it| it.is_ipv4()) { 32 } else { 128 };
    if prefix.integer().is_some_and(|length| !(0..=bits).contains(&length)) {
        findings.invalid(&prefix, format!("must be from 0 to {bits} for this address"));
    }
}

/// An IPv6 address may name a zone, as in `fe80::1%eth0`.
fn address(text: &str) -> Option<IpAddr> {
    match text.split_once('%') {
        Some((_, "")) => None,
        Some((address, _)) => address.parse::<Ipv6Addr>().ok().map(IpAddr::V6),
        None => text.parse().ok(),
    }
}

pub(super) fn validate_change(object: &Field, stored: &Field, findings: &mut Findings) {
    if object.at("spec").value != stored.at("spec").value {
        findings.forbidden(&object.at("spec"), "cannot be changed: delete the object, and create another");
    }
}

/// The spec never changes, so only a new address is compared with its claim.
pub(super) fn objects_to_read(address: &Field, stored: &Field) -> ObjectsToRead {
    let name = |path| address.at(path).text().filter(|name| is_dns_subdomain(name));
    let claim = name("metadata.namespace").zip(name("spec.claimRef.name")).filter(|_| !stored.is_set());
    ObjectsToRead {
        claim: claim.map(|(namespace, name)| Key::new(namespace, name)),
        ..ObjectsToRead::default()
    }
}

/// A missing claim is allowed, because a restore from a backup may create it later.
pub(super) fn validate_with_claim(
    address: &Field,
    _stored: &Field,
    related: &RelatedObjects,
    findings: &mut Findings,
) {
    let pool = address.at("spec.poolRef");
    if related.claim.as_ref().is_some_and(|claim| claim["spec"]["poolRef"] != *pool.value) {
        findings.invalid(&pool, "differs from the poolRef of the claim in spec.claimRef: make them the same");
    }
}
