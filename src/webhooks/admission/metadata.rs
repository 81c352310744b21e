//! Kubernetes' rules for labels and annotations, which the API server applies only to an object's own.

use capstan_api::LabelSelector;
use serde::Deserialize;

use super::field::{Field, clipped, quoted};
use super::findings::Findings;

const MAX_ANNOTATION_BYTES: usize = 256 * 1024;
const NAME_RULE: &str =
    "use up to 63 letters, digits, '-', '_' or '.', and start and end with a letter or digit";

/// Metadata that will be copied to other objects.
pub(super) fn validate(metadata: &Field, found: &mut Findings) {
    validate_labels(&metadata.at("labels"), found);
    let annotations = metadata.at("annotations");
    let mut bytes = 0;
    for key in annotations.names() {
        let annotation = annotations.key(key);
        // Unlike a label's, its prefix may have capitals.
        validate_key(&annotation, &key.to_ascii_lowercase(), found);
        bytes += key.len() + annotation.text().map_or(0, str::len);
    }
    if bytes > MAX_ANNOTATION_BYTES {
        found.invalid(&annotations, "are over 256 KiB in all: shorten or remove some");
    }
}

/// [`validate_selector`], and its operators too.
pub(super) fn validate_whole_selector(selector: &Field, found: &mut Findings) {
    validate_selector(selector, found);
    if let Some(problem) = LabelSelector::deserialize(selector.value).ok().and_then(|read| read.problem()) {
        found.invalid(selector, format!("is not valid: {}", clipped(&problem)));
    }
}

/// The syntax of its keys and values.
pub(super) fn validate_selector(selector: &Field, found: &mut Findings) {
    validate_labels(&selector.at("matchLabels"), found);
    for requirement in selector.at("matchExpressions").items() {
        let key = requirement.at("key");
        validate_key(&key, key.text().unwrap_or_default(), found);
        requirement.at("values").items().for_each(|value| validate_value(&value, found));
    }
}

fn validate_labels(labels: &Field, found: &mut Findings) {
    for key in labels.names() {
        validate_key(&labels.key(key), key, found);
        validate_value(&labels.key(key), found);
    }
}

fn validate_value(value: &Field, found: &mut Findings) {
    if !value.text().is_none_or(is_label_value) {
        found.invalid(value, format!("is not a label value: {NAME_RULE}"));
    }
}

pub(super) fn validate_key(field: &Field, key: &str, found: &mut Findings) {
    let (prefix, name) = key.split_once('/').map_or((None, key), |(prefix, name)| (Some(prefix), name));
    if name.is_empty() || !is_label_value(name) || !prefix.is_none_or(is_dns_subdomain) {
        let message =
            format!("{} is not a key: after an optional DNS name and '/', {NAME_RULE}", quoted(key));
        found.forbidden(field, message);
    }
}

pub(super) fn validate_cluster_name(name: &Field, found: &mut Findings) {
    validate_name(name, "Cluster", found);
}

/// For a name that becomes the value of a label on all that belongs to the object.
pub(super) fn validate_name(name: &Field, kind: &str, found: &mut Findings) {
    if !name.text().is_none_or(is_label_value) {
        found.invalid(name, format!("a {kind}'s name must fit in a label: {NAME_RULE}"));
    }
}

pub(super) fn is_label_value(text: &str) -> bool {
    text.is_empty() || (text.len() <= 63 && is_word(text, char::is_ascii_alphanumeric, "-_."))
}

pub(super) fn is_dns_subdomain(text: &str) -> bool {
    let is_plain = |letter: &char| letter.is_ascii_lowercase() || letter.is_ascii_digit();
    text.len() <= 253 && text.split('.').all(|label| is_word(label, is_plain, "-"))
}

fn is_word(text: &str, is_plain: fn(&char) -> bool, inner: &str) -> bool {
    text.starts_with(|letter| is_plain(&letter))
        && text.ends_with(|letter| is_plain(&letter))
        && text.chars().all(|letter| is_plain(&letter) || inner.contains(letter))
}
