//! Kubernetes' syntax rules for labels, annotations and selectors. The API server applies them only to an object's own
//! metadata, and not to metadata in a template.

use capstan_api::LabelSelector;
use serde::Deserialize;

use super::field::{Field, clipped, quoted};
use super::findings::Findings;

const MAX_ANNOTATION_BYTES: usize = 256 * 1024;
const NAME_RULE: &str =
    "use up to 63 letters, digits, '-', '_' or '.', and start and end with a letter or digit";

/// Validates metadata that will be copied to other objects.
pub(super) fn validate(metadata: &Field, findings: &mut Findings) {
    validate_labels(&metadata.at("labels"), findings);
    let annotations = metadata.at("annotations");
    let mut bytes = 0;
    for key in annotations.names() {
        let annotation = annotations.key(key);
        // Unlike a label key, an annotation key may have capitals in its prefix.
        validate_key(&annotation, &key.to_ascii_lowercase(), findings);
        bytes += key.len() + annotation.text().map_or(0, str::len);
    }
    if bytes > MAX_ANNOTATION_BYTES {
        findings.invalid(&annotations, "are over 256 KiB in all: shorten or remove some");
    }
}

/// Like [`validate_selector`], but also checks the operators.
pub(super) fn validate_whole_selector(selector: &Field, findings: &mut Findings) {
    validate_selector(selector, findings);
    if let Some(problem) = LabelSelector::deserialize(selector.value).ok().and_then(|read| read.problem()) {
        findings.invalid(selector, format!("is not valid: {}", clipped(&problem)));
    }
}

/// Checks the syntax of a selector's keys and values.
pub(super) fn validate_selector(selector: &Field, findings: &mut Findings) {
    validate_labels(&selector.at("matchLabels"), findings);
    for requirement in selector.at("matchExpressions").items() {
        let key = requirement.at("key");
        validate_key(&key, key.text().unwrap_or_default(), findings);
        for value in requirement.at("values").items() {
            validate_value(&value, findings);
        }
    }
}

fn validate_labels(labels: &Field, findings: &mut Findings) {
    for key in labels.names() {
        validate_key(&labels.key(key), key, findings);
        validate_value(&labels.key(key), findings);
    }
}

fn validate_value(value: &Field, findings: &mut Findings) {
    if !value.text().is_none_or(is_label_value) {
        findings.invalid(value, format!("is not a label value: {NAME_RULE}"));
    }
}

pub(super) fn validate_key(field: &Field, key: &str, findings: &mut Findings) {
    let (prefix, name) = key.split_once('/').map_or((None, key), |(prefix, name)| (Some(prefix), name));
    if name.is_empty() || !is_label_value(name) || !prefix.is_none_or(is_dns_subdomain) {
        let message =
            format!("{} is not a key: after an optional DNS name and '/', {NAME_RULE}", quoted(key));
        findings.forbidden(field, message);
    }
}

pub(super) fn validate_cluster_name(name: &Field, findings: &mut Findings) {
    validate_name(name, "Cluster", findings);
}

/// Validates a name that becomes a label value on everything that belongs to the object.
pub(super) fn validate_name(name: &Field, kind: &str, findings: &mut Findings) {
    if !name.text().is_none_or(is_label_value) {
        findings.invalid(name, format!("a {kind}'s name must fit in a label: {NAME_RULE}"));
    }
}

pub(super) fn is_label_value(text: &str) -> bool {
    text.is_empty() || (text.len() <= 63 && is_word(text, char::is_ascii_alphanumeric, "-_."))
}

pub(super) fn is_dns_subdomain(text: &str) -> bool {
    let is_plain = |letter: &char| letter.is_ascii_lowercase() || letter.is_ascii_digit();
    text.len() <= 253 && text.split('.').all(|label| is_word(label, is_plain, "-"))
}

/// Whether the text consists of plain characters, with those in `inner` allowed except at its ends.
fn is_word(text: &str, is_plain: fn(&char) -> bool, inner: &str) -> bool {
    text.starts_with(|letter| is_plain(&letter))
        && text.ends_with(|letter| is_plain(&letter))
        && text.chars().all(|letter| is_plain(&letter) || inner.contains(letter))
}
