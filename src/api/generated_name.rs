//! Names that end in five characters which only look random. They follow from a seed, the same in every release, so
//! a write that is made twice names one object.

use aws_lc_rs::digest::{SHA256, digest};

/// Providers use the name as a host name and in labels.
const MAX_LENGTH: usize = 63;
const SUFFIX_LENGTH: usize = 5;
/// Kubernetes' own choice for generated names: no vowels, so no words.
const ALPHABET: &[u8; 27] = b"bcdfghjklmnpqrstvwxz2456789";

pub fn seed(text: &str) -> u64 {
    let hash = digest(&SHA256, text.as_bytes());
    hash.as_ref().iter().take(8).fold(0, |number, byte| number << 8 | u64::from(*byte))
}

pub fn suffix(seed: u64) -> String {
    let digits = std::iter::successors(Some(seed), |rest| Some(rest / 27)).take(SUFFIX_LENGTH);
    digits.map(|rest| char::from(ALPHABET[(rest % 27) as usize])).collect()
}

/// A name that is too long is cut short, and ends in `suffix`. The error is about the template that gave the name.
pub fn fit(mut name: String, suffix: &str) -> Result<String, String> {
    if name.len() > MAX_LENGTH {
        name.truncate(name.floor_char_boundary(MAX_LENGTH - SUFFIX_LENGTH));
        name += suffix;
    }
    // The name is left out of the message, which would otherwise change with every pass.
    match name.split('.').all(is_dns_label) {
        true => Ok(name),
        false => Err("it does not give a lower-case DNS name".to_owned()),
    }
}

fn is_dns_label(text: &str) -> bool {
    let is_allowed = |letter: char| letter.is_ascii_lowercase() || letter.is_ascii_digit() || letter == '-';
    !text.is_empty() && !text.starts_with('-') && !text.ends_with('-') && text.chars().all(is_allowed)
}
