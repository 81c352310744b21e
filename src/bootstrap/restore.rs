//! Has a host fill etcd's folder from a snapshot before it runs `kubeadm init`.

use capstan_api::Timestamp;
use capstan_api::bootstrap::KubeadmConfigSpec;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::commands::{add_to_list, quote};

pub const SCRIPT_PATH: &str = "/etc/kubernetes/capstan-restore-etcd.sh";
/// These would overwrite what the snapshot has, which users may have edited since the cluster was created.
const SKIPPED_PHASES: &[&str] = &["upload-config", "bootstrap-token", "addon", "show-join-command"];
/// The other phases write the objects that have the cluster's endpoint in them.
const SKIPPED_WITH_NEW_ENDPOINT: &[&str] = &["addon/coredns"];
/// More writes than any etcd can take.
const REVISIONS_PER_SECOND: i64 = 100_000;
/// What etcd's own guide adds.
const DEFAULT_BUMP: i64 = 1_000_000_000;

/// All that a host needs to read one snapshot, and no other.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Source {
    /// A presigned URL.
    pub url: String,
    /// Of the stored object.
    pub sha256: String,
    /// The snapshot's own key, in hex.
    pub key: String,
    /// The PEM of the store's CAs, or nothing.
    pub store_ca: String,
    pub revision: i64,
    /// Whether the cluster had another endpoint when the snapshot was taken.
    pub has_new_endpoint: bool,
}

/// A restore, as one host is to carry it out.
pub struct Restore {
    pub source: Source,
    pub now: Timestamp,
}

impl Restore {
    /// A client that has seen a higher revision than etcd's keeps its stale view. So the new revision is taken from the
    /// clock, which also puts it above that of every earlier restore, from whichever snapshot.
    fn bump(&self) -> i64 {
        let bump = (self.now.as_second() * REVISIONS_PER_SECOND).saturating_sub(self.source.revision);
        if bump > 0 { bump } else { DEFAULT_BUMP }
    }

    /// `config` is the path of kubeadm's configuration.
    pub(crate) fn script(&self, config: &str) -> String {
        let (Source { url, sha256, key, store_ca, .. }, bump) = (&self.source, self.bump().to_string());
        let variables = [
            ("config", config),
            ("url", url),
            ("sha256", sha256),
            ("key", key),
            ("store_ca", store_ca),
            ("bump", &bump),
        ];
        let assignments =
            String::from_iter(variables.map(|(name, value)| format!("{name}={}\n", quote(value))));
        let lines =
            include_str!("restore-etcd.sh").lines().filter(|line| !line.trim_start().starts_with('#'));
        format!("#!/bin/sh\n{assignments}{}\n", Vec::from_iter(lines).join("\n"))
    }
}

/// Edits kubeadm's InitConfiguration for a cluster that exists already.
pub(crate) fn adapt_init(init: &mut Value, spec: &KubeadmConfigSpec, source: &Source) {
    let skipped = if source.has_new_endpoint { SKIPPED_WITH_NEW_ENDPOINT } else { SKIPPED_PHASES };
    skipped.iter().for_each(|phase| add_to_list(&mut init["skipPhases"], phase));
    let folder = spec.cluster_configuration.etcd.local.data_dir.as_deref().unwrap_or("/var/lib/etcd");
    let ignored = &mut init["nodeRegistration"]["ignorePreflightErrors"];
    // kubeadm refuses a list that has both "all" and a name.
    if !ignored
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(Value::as_str)
        .any(|it| it.eq_ignore_ascii_case("all"))
    {
        add_to_list(ignored, &format!("DirAvailable-{}", folder.replace('/', "-")));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_restore_ends_at_a_higher_revision_than_any_before() {
        let revision_after = |revision: i64, second: i64| {
            let text = String::new;
            let source = Source {
                url: text(),
                sha256: text(),
                key: text(),
                store_ca: text(),
                revision,
                has_new_endpoint: false,
            };
            revision + Restore { source, now: Timestamp::from_second(1_800_000_000 + second).unwrap() }.bump()
        };
        let first = revision_after(9_000_000, 0);
        assert!(first < 1 << 53, "JavaScript and jq could not compare it");
        for revision in [5, 9_000_000, first + 500] {
            assert!(revision_after(revision, 60) > first + 1_000_000);
        }
        assert_eq!(revision_after(first * 2, 60), first * 2 + DEFAULT_BUMP);
    }
}
