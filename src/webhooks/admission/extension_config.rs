//! ExtensionConfig. Capstan calls no extension, but what it stores must be valid for Cluster API after a hand-back.

use http::uri::Authority;
use serde_json::json;

use super::defaults::Defaults;
use super::field::Field;
use super::findings::Findings;
use super::metadata;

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

pub(super) fn validate(config: &Field, found: &mut Findings) {
    validate_label(&config.at("metadata.name"), found);
    let client = config.at("spec.clientConfig");
    let (url, service) = (client.at("url"), client.at("service"));
    match (url.is_set(), service.is_set()) {
        (false, false) => found.required(&client, "set url or service"),
        (true, true) => found.forbidden(&client, "has both url and service: remove one"),
        _ => {}
    }
    if url.text().is_some_and(|url| !is_https_url(url)) {
        found.invalid(&url, "is not an https URL: write one such as https://example.com/hooks");
    }
    validate_service(&service, found);
    metadata::validate_whole_selector(&config.at("spec.namespaceSelector"), found);
    let warning = "Capstan keeps an ExtensionConfig, but calls no Runtime Extension. Deletions and upgrades of \
                   topologies in the namespaces that it selects will wait to be released";
    found.warn(&config.at("kind"), warning);
}

fn validate_service(service: &Field, found: &mut Findings) {
    let (name, path, port) = (service.at("name"), service.at("path"), service.at("port"));
    if name.text().is_some_and(|name| name.starts_with(|first: char| first.is_ascii_digit())) {
        found.invalid(&name, "is not a Service's name: start with a letter");
    }
    validate_label(&name, found);
    validate_label(&service.at("namespace"), found);
    if path.text().is_some_and(|path| !path.starts_with('/') || !is_well_escaped(path)) {
        found.invalid(&path, "is not a URL's path: write one such as /hooks");
    }
    if port.integer().is_some_and(|port| !(1..=65_535).contains(&port)) {
        found.invalid(&port, "must be from 1 to 65535");
    }
}

fn validate_label(field: &Field, found: &mut Findings) {
    let is_label = |text: &str| text.len() <= 63 && !text.contains('.') && metadata::is_dns_subdomain(text);
    if !field.text().is_none_or(is_label) {
        found.invalid(field, format!("is not a DNS label: {LABEL_RULE}"));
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

/// A query may hold any `%`.
fn is_well_escaped(text: &str) -> bool {
    let is_escape =
        |rest: &str| rest.get(..2).is_some_and(|code| code.bytes().all(|it| it.is_ascii_hexdigit()));
    !text.contains(|letter: char| letter.is_ascii_control())
        && text.split('?').next().unwrap_or_default().split('%').skip(1).all(is_escape)
}
