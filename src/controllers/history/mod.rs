//! A Cluster's history: the Machines that were deleted or updated in place, with the time and the cause.
//!
//! An entry is first stored in an annotation of the Event that announces the change, so it needs no write of its own.
//! Events expire, usually after an hour. Before that, `archive` copies their entries to a ConfigMap. The history is the
//! union of the two.

mod archive;
mod deletions;

use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, Result, ensure};
use capstan_api::names::{annotation, label};
use capstan_api::{Cluster, Key, Kind, Machine, MetaExt, ObjectMeta, Resource, Time};
use capstan_runtime::{ApiClient, Event, Filter, METADATA_LIST, MetadataOnly, Pages};
use k8s_openapi::api::core::v1::ConfigMap;
use serde::{Deserialize, Serialize};

pub(crate) use self::archive::Archiver;
pub use self::deletions::OwnDeletions;

static EVENT: Kind = Kind::new("", "v1", "Event", "events");
/// The ConfigMap's key. Its value has one entry on each line, as JSON, oldest first.
const ENTRIES: &str = "entries.jsonl";
/// The oldest entries are dropped to stay below this size. It holds about a thousand.
const MAX_BYTES: usize = 256 << 10;
/// Capstan writes no entry of this size. Without the limit, one entry could push out all the others.
const MAX_ENTRY_BYTES: usize = 4 << 10;
/// The reason of an entry for a Machine that Capstan did not delete itself.
const DELETED_EXTERNALLY: &str = "DeletedExternally";

/// This is a stored format, and what `capstan history -o json` prints.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub time: Time,
    pub machine: String,
    pub uid: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    pub action: Action,
    pub reason: String,
    /// The fields that changed, or the health check that failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cause: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Action {
    Deleted,
    UpdatedInPlace,
}

impl Entry {
    pub(crate) fn new(
        machine: &Machine,
        time: Time,
        action: Action,
        reason: &str,
        cause: Option<&str>,
    ) -> Self {
        Self {
            time,
            machine: machine.metadata.name().to_owned(),
            uid: machine.metadata.uid().to_owned(),
            node: machine.status.node_ref.as_ref().map(|node| node.name.clone()),
            action,
            reason: reason.to_owned(),
            cause: cause.map(str::to_owned),
        }
    }

    fn line(&self) -> String {
        format!("{}\n", serde_json::json!(self))
    }
}

/// Adds the entries to an Event. A Cluster that is being deleted takes its history with it, so it gets no more entries.
pub(crate) fn attach(entries: &[Entry], cluster: &Cluster, event: &mut Event) {
    if !cluster.metadata.is_deleting() {
        event.labels.insert(label::HISTORY, cluster.metadata.uid().to_owned());
        event.annotations.insert(annotation::HISTORY, entries.iter().map(Entry::line).collect());
    }
}

/// The Cluster's whole history, oldest entry first.
pub async fn read(client: &ApiClient, cluster: &ObjectMeta) -> Result<Vec<Entry>> {
    let labels = format!("{}={}", label::HISTORY, cluster.uid());
    let filter = Filter { labels, ..Filter::namespace(&cluster.key().namespace) };
    // The Events are read first. In the other order, an entry could be archived and expire between the two reads.
    let recent = read_events(client, &filter, |_| true).await?.into_values().flatten().collect();
    let archived = read_archive(client, cluster).await?.map(|(_, entries)| entries).unwrap_or_default();
    Ok(merge(archived, recent))
}

/// The entries of the Events that match, by namespace and Cluster UID.
async fn read_events(
    client: &ApiClient,
    filter: &Filter,
    mut is_wanted: impl FnMut(&Key) -> bool,
) -> Result<BTreeMap<Key, Vec<Entry>>> {
    const PAGE_SIZE: u32 = 500;
    /// Real Events have far less, but users can create their own. Those beyond this are ignored.
    const MAX_TOTAL_BYTES: usize = 16 << 20;
    let mut by_cluster: BTreeMap<Key, Vec<Entry>> = BTreeMap::new();
    let mut bytes = 0;
    let mut pages = Pages::new(client, &EVENT, filter, METADATA_LIST, PAGE_SIZE);
    while let Some(items) = pages.next_items().await.context("listing Events")? {
        for MetadataOnly { metadata } in items {
            let cluster = metadata.key().sibling(metadata.label(label::HISTORY).unwrap_or_default());
            if !is_wanted(&cluster) {
                continue;
            }
            // Whoever may create Events can write anything here, and that must not block the other entries.
            let text = metadata.annotation(annotation::HISTORY).unwrap_or_default();
            bytes += text.len();
            if bytes > MAX_TOTAL_BYTES {
                return Ok(by_cluster);
            }
            let lines = text.lines().filter(|line| line.len() <= MAX_ENTRY_BYTES);
            let entries = lines.filter_map(|line| serde_json::from_str::<Entry>(line).ok());
            by_cluster.entry(cluster).or_default().extend(entries);
        }
    }
    Ok(by_cluster)
}

fn archive_key(cluster: &ObjectMeta) -> Key {
    cluster.key().sibling(format!("{}-machine-history", cluster.name()))
}

/// The Cluster's ConfigMap with its entries, if it exists.
async fn read_archive(client: &ApiClient, cluster: &ObjectMeta) -> Result<Option<(ConfigMap, Vec<Entry>)>> {
    let key = archive_key(cluster);
    let found =
        client.get(&ConfigMap::KIND, &key).await.with_context(|| format!("reading ConfigMap {key}"))?;
    let Some(found) = found else { return Ok(None) };
    let archive: ConfigMap = serde_json::from_str(&found)?;
    ensure!(
        archive.metadata.label(label::HISTORY).is_some(),
        "ConfigMap {key} lacks the label {}, so it is not Capstan's: rename it",
        label::HISTORY
    );
    let text = archive.data.as_ref().and_then(|data| data.get(ENTRIES)).map_or("", String::as_str);
    let entries: serde_json::Result<Vec<Entry>> =
        serde_json::Deserializer::from_str(text).into_iter().collect();
    let entries = entries.with_context(|| format!("ConfigMap {key} is damaged: correct or delete it"))?;
    Ok(Some((archive, entries)))
}

/// Joins two lists of entries. The result is in order of time, has no duplicates, and fits in [`MAX_BYTES`].
fn merge(archived: Vec<Entry>, recent: Vec<Entry>) -> Vec<Entry> {
    let mut entries: Vec<Entry> = archived.into_iter().chain(recent).collect();
    // A manager that has restarted during a drain no longer knows that it deleted the Machine, and reports that again.
    // So the entries that have Capstan's own cause come first, and are the ones that stay.
    entries.sort_by_key(|entry| entry.reason == DELETED_EXTERNALLY);
    let mut seen: HashSet<(String, Option<i64>)> = HashSet::new();
    entries.retain(|entry| {
        // A Machine is deleted once, but can be updated many times.
        let update = (entry.action == Action::UpdatedInPlace).then(|| entry.time.0.as_second());
        seen.insert((entry.uid.clone(), update))
    });
    entries.sort_by(|a, b| (&a.time, &a.machine, &a.uid).cmp(&(&b.time, &b.machine, &b.uid)));
    let mut bytes = 0;
    let newest = entries.iter().rev().take_while(|entry| {
        bytes += entry.line().len();
        bytes <= MAX_BYTES
    });
    let kept = newest.count();
    entries.split_off(entries.len() - kept)
}

#[cfg(test)]
mod tests {
    use capstan_api::Timestamp;

    use super::*;

    fn entry(machine: &str, second: i64, action: Action, reason: &str) -> Entry {
        let (machine, time) = (machine.to_owned(), Time(Timestamp::from_second(second).unwrap()));
        Entry {
            time,
            uid: machine.clone(),
            machine,
            node: None,
            action,
            reason: reason.to_owned(),
            cause: None,
        }
    }

    #[test]
    fn a_machine_has_every_update_and_one_deletion_with_its_known_cause() {
        let [first, second] = [1, 2].map(|time| entry("a", time, Action::UpdatedInPlace, "InPlaceUpdate"));
        let known = entry("a", 4, Action::Deleted, "Rollout");
        let [again, other] = ["a", "b"].map(|name| entry(name, 3, Action::Deleted, DELETED_EXTERNALLY));
        let merged = merge(
            vec![first.clone(), again],
            vec![known.clone(), other.clone(), second.clone(), first.clone()],
        );
        assert_eq!(merged, [first, second, other, known]);
    }

    #[test]
    fn the_oldest_entries_are_dropped_and_do_not_come_back() {
        let all =
            Vec::from_iter((0..5_000).map(|it| entry(&format!("m-{it}"), it, Action::Deleted, "Rollout")));
        let merged = merge(Vec::new(), all.clone());
        let bytes: usize = merged.iter().map(|entry| entry.line().len()).sum();
        assert!((MAX_BYTES - 200..=MAX_BYTES).contains(&bytes) && all.ends_with(&merged), "{bytes}");
        assert_eq!(merge(merged.clone(), all), merged);
    }

    #[test]
    fn an_entry_is_stored_in_this_form() {
        let line = r#"{"action":"Deleted","machine":"a","reason":"Rollout","time":"1970-01-01T00:00:04Z","uid":"a"}"#;
        assert_eq!(serde_json::from_str::<Entry>(line).unwrap(), entry("a", 4, Action::Deleted, "Rollout"));
    }
}
