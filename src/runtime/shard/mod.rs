//! Shards divide a fleet by the labels of its namespaces. Each is a manager with a Lease of its own.
//!
//! Two shards see a change of labels at different times, so a selector alone would let both act on a namespace. A shard
//! therefore acts only where it has a claim: a Lease that is named after the namespace, and that is never renewed. It
//! deletes the claim after its last reconcile there. Another shard may delete it only while holding this one's Lease.

mod claims;

use std::str::FromStr;

use capstan_meta::Key;

pub use self::claims::Claimant;
use crate::client::Filter;

/// With the prefix of its Lease, or of its Deployment in the chart, a name must still fit in a label.
const MAX_NAME_BYTES: usize = 30;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shard {
    pub name: String,
    /// As `kubectl get --selector` takes it. Only the API server evaluates it.
    selector: String,
}

impl Shard {
    /// The name of the Lease that its leader holds.
    pub fn lease_name(&self) -> String {
        lease_key("", &self.name).name
    }

    /// Picks the shard's namespaces.
    pub fn namespaces(&self) -> Filter {
        Filter { labels: self.selector.clone(), ..Filter::default() }
    }
}

/// The Lease of the shard's leader.
pub(crate) fn lease_key(own_namespace: &str, shard: &str) -> Key {
    Key::new(own_namespace, format!("capstan-shard-{shard}"))
}

impl FromStr for Shard {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (name, selector) = text.split_once(':').ok_or("expected NAME:SELECTOR")?;
        let is_name = (1..=MAX_NAME_BYTES).contains(&name.len())
            && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
            && name.trim_matches('-') == name;
        if !is_name {
            return Err(format!("the name must be a DNS label of at most {MAX_NAME_BYTES} characters"));
        }
        if selector.trim().is_empty() {
            return Err(
                "the selector is empty, so it would select every other shard's namespaces too".to_owned()
            );
        }
        Ok(Self { name: name.to_owned(), selector: selector.trim().to_owned() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shard_has_a_short_name_and_a_selector() {
        let shard: Shard = "eu-1: region in (eu),!old".parse().unwrap();
        assert_eq!((&*shard.name, &*shard.namespaces().labels), ("eu-1", "region in (eu),!old"));
        for text in ["region=eu", ":a=b", "a:", "a: ", "A:a=b", "a-:a=b", &format!("{}:a=b", "a".repeat(31))]
        {
            assert!(text.parse::<Shard>().is_err(), "{text}");
        }
    }
}
