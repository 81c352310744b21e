//! Generated names, whose five-character suffix looks random but is computed from a seed.
//!
//! A seed gives the same suffix in every release. So a create that is sent twice uses the same name, and makes only one
//! object.

use aws_lc_rs::digest::{SHA256, digest};

/// The limit of a DNS label, because providers use the name as a host name and in labels.
const MAX_LENGTH: usize = 63;
const SUFFIX_LENGTH: usize = 5;
/// The alphabet of Kubernetes' generated names. It has no vowels, so a suffix never spells a word.
const ALPHABET: &[u8; 27] = b"bcdfghjklmnpqrstvwxz2456789";

/// The first eight bytes of the SHA-256 of `text`.
pub fn seed(text: &str) -> u64 {
    let hash = digest(&SHA256, text.as_bytes());
    hash.as_ref().iter().take(8).fold(0, |number, byte| number << 8 | u64::from(*byte))
}

pub fn suffix(seed: u64) -> String {
    let digits = std::iter::successors(Some(seed), |rest| Some(rest / 27)).take(SUFFIX_LENGTH);
    digits.map(|rest| char::from(ALPHABET[(rest % 27) as usize])).collect()
}

/// Validates a name that a naming template produced. A name that is too long is first truncated, and then ends in
/// `suffix`. In the error, "it" is the template.
pub fn fit(mut name: String, suffix: &str) -> Result<String, String> {
    if name.len() > MAX_LENGTH {
        name.truncate(name.floor_char_boundary(MAX_LENGTH - SUFFIX_LENGTH));
        name += suffix;
    }
    // The name is left out of the message, which would otherwise change with every reconcile.
    if name.split('.').all(is_dns_label) {
        Ok(name)
    } else {
        Err("it does not give a lower-case DNS name".to_owned())
    }
}

fn is_dns_label(text: &str) -> bool {
    let is_allowed = |letter: char| letter.is_ascii_lowercase() || letter.is_ascii_digit() || letter == '-';
    !text.is_empty() && !text.starts_with('-') && !text.ends_with('-') && text.chars().all(is_allowed)
}
