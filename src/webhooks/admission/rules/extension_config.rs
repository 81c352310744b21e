//! Defaults and validates an ExtensionConfig.

use http::uri::Authority;
use serde_json::json;

use crate::admission::defaults::Defaults;
use crate::admission::field::Field;
use crate::admission::findings::Findings;
use crate::admission::metadata;

const LABEL_RULE: &str = "use up to 63 lower-case letters, digits or '-', and start and end with no '-'";

pub(super) fn default(config: &Field, _stored: &Field, defaults: &mut Defaults) {
    let (selector, service) = (config.at("spec.namespaceSelector"), config.at("spec.clientConfig.service"));
    if !selector.is_set() {
        defaults.set(&selector, json!({}));
    }
    if service.is_set() && !service.at("port").is_set() {
        defaults.set(&service.at("port"), 443);
    }
}

pub(super) fn validate(config: &Field, findings: &mut Findings) {
    validate_label(&config.at("metadata.name"), findings);
    let client = config.at("spec.clientConfig");
    let (url, service) = (client.at("url"), client.at("service"));
    match (url.is_set(), service.is_set()) {
        (false, false) => findings.required(&client, "set url or service"),
        (true, true) => findings.forbidden(&client, "has both url and service: remove one"),
        _ => {}
    }
    if url.text().is_some_and(|url| !is_https_url(url)) {
        findings.invalid(&url, "is not an https URL: write one such as https://example.com/hooks");
    }
    validate_service(&service, findings);
    metadata::validate_whole_selector(&config.at("spec.namespaceSelector"), findings);
}

fn validate_service(service: &Field, findings: &mut Findings) {
    let (name, path, port) = (service.at("name"), service.at("path"), service.at("port"));
    if name.text().is_some_and(|name| name.starts_with(|first: char| first.is_ascii_digit())) {
        findings.invalid(&name, "is not a Service's name: start with a letter");
    }
    validate_label(&name, findings);
    validate_label(&service.at("namespace"), findings);
    if path.text().is_some_and(|path| !path.starts_with('/') || !is_well_escaped(path)) {
        findings.invalid(&path, "is not a URL's path: write one such as /hooks");
    }
    if port.integer().is_some_and(|port| !(1..=65_535).contains(&port)) {
        findings.invalid(&port, "must be from 1 to 65535");
    }
}

fn validate_label(field: &Field, findings: &mut Findings) {
    let is_label = |text: &str| text.len() <= 63 && !text.contains('.') && metadata::is_dns_subdomain(text);
    if !field.text().is_none_or(is_label) {
        findings.invalid(field, format!("is not a DNS label: {LABEL_RULE}"));
    }
}

fn is_https_url(url: &str) -> bool {
    let Some((scheme, rest)) = url.split_once("://") else { return false };
    let Ok(authority) = rest.split(['/', '?']).next().unwrap_or_default().parse::<Authority>() else {
        return false;
    };
    let after_host = authority.as_str().rsplit(['@', ']']).next().unwrap_or_default();
    let port = after_host.split_once(':').map_or("", |(_, port)| port);
    scheme.eq_ignore_ascii_case("https") && port.bytes().all(|it| it.is_ascii_digit()) && is_well_escaped(url)
}

/// Whether the text has no control character, and each `%` before the query starts a valid escape.
fn is_well_escaped(text: &str) -> bool {
    let is_escape =
        |rest: &str| rest.get(..2).is_some_and(|code| code.bytes().all(|it| it.is_ascii_hexdigit()));
    !text.contains(|letter: char| letter.is_ascii_control())
        && text.split('?').next().unwrap_or_default().split('%').skip(1).all(is_escape)
}
