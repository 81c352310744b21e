//! Repairs `managedFields` that name an API version which is no longer served.
//!
//! For every write, the API server converts the object to the version of each record. Once it cannot, it refuses each
//! apply, and erases all records on any other write.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};

use super::cache::Cache;
use super::entry::Entry;
use super::index::Index;
use super::server::ApiError;
use super::view::View;
use super::write::Write;
use super::writer::{self, WriteError};
use crate::api::{Key, Kind, ObjectMeta, Timestamp, conversion};
use crate::contract::Definition;

/// The most objects that one pass repairs, so that it ends well within its time limit.
const BATCH: usize = 50;
/// Far longer than a request may take, so that repairs which time out leave room for the reconciles themselves.
const RETRY_SECONDS: i64 = 120;

/// The API versions that an object's records name, besides the one that it was read at.
pub(super) fn other_versions(records: &Value, object: &Value) -> Box<[String]> {
    let Some(own) = object["apiVersion"].as_str() else { return Box::default() };
    let named = records.as_array().into_iter().flatten().filter_map(|record| record["apiVersion"].as_str());
    let mut others: Vec<&str> = named.filter(|version| *version != own).collect();
    others.sort_unstable();
    others.dedup();
    others.into_iter().map(str::to_owned).collect()
}

/// Dropping a record would leave its fields without a manager, and an apply could then never remove them. So it gets
/// the `present` version. A path that this version lacks matches nothing, and goes with the manager's next apply.
fn relabelled(records: &[Value], obsolete: &[String], present: &str) -> Vec<Value> {
    let mut kept: Vec<Value> = Vec::new();
    for mut record in records.iter().cloned() {
        if obsolete.iter().any(|version| record["apiVersion"] == **version) {
            record["apiVersion"] = present.into();
        }
        // Of two records that agree in these, the server keeps only one.
        let identity = ["manager", "operation", "subresource", "apiVersion"];
        match kept.iter_mut().find(|other| identity.iter().all(|field| other[field] == record[field])) {
            Some(twin) if record["fieldsV1"].is_object() => {
                json_patch::merge(&mut twin["fieldsV1"], &record["fieldsV1"]);
            }
            Some(_) => {}
            None => kept.push(record),
        }
    }
    kept
}

/// Moves an object's records from the `obsolete` API versions to that of `kind`. No field changes.
pub async fn repair(cache: &Cache, kind: &Kind, key: &Key, obsolete: &[String]) -> Result<(), WriteError> {
    let Some((_, json)) = cache.refresh(kind, key).await? else { return Ok(()) };
    let mut live = serde_json::from_str::<Value>(&json).map_err(ApiError::from)?["metadata"].take();
    let Value::Array(records) = live["managedFields"].take() else { return Ok(()) };
    let wanted = relabelled(&records, obsolete, &kind.api_version());
    if wanted == records {
        return Ok(());
    }
    // A cached CRD may not show yet that a version has been added.
    for (_, version) in obsolete.iter().filter_map(|api_version| api_version.split_once('/')) {
        match cache.server().get(&Kind { version: version.to_owned().into(), ..kind.clone() }, key).await {
            Err(error) if error.code() == Some(404) => {}
            Err(error) => return Err(error.into()),
            Ok(_) => return Err(WriteError::Stale(format!("{version} is served"))),
        }
    }
    let metadata = ObjectMeta::deserialize(&live).map_err(ApiError::from)?;
    let patch = json!({"metadata": {"managedFields": wanted}});
    match Write::edit_fields(kind, &metadata, &json!({}), &patch) {
        Some(write) => writer::send(cache, &write).await.map(drop),
        None => Ok(()),
    }
}

/// The objects that a pass has read, as it read them, whose records name other versions.
#[derive(Default)]
pub(super) struct Suspects(Mutex<HashMap<Kind, HashMap<Key, Arc<Entry>>>>);

impl Suspects {
    pub(super) fn note(&self, kind: &Kind, key: &Key, entry: &Arc<Entry>) {
        if !entry.other_versions.is_empty()
            && entry.next_repair.load(Ordering::Relaxed) <= Timestamp::now().as_second()
        {
            self.0.lock().entry(kind.clone()).or_default().insert(key.clone(), entry.clone());
        }
    }
}

/// Repairs what a pass has read, and says whether it has to plan again. It has after any try, since the plan's checks are
/// old by then. After a failure, the passes go on for a while without a repair.
pub(super) async fn repair_what_was_read(view: &View, cache: &Cache) -> Result<bool, WriteError> {
    let suspects = std::mem::take(&mut *view.suspects.0.lock());
    let mut due: Vec<(Kind, Key, Vec<String>)> = Vec::new();
    for (kind, entries) in suspects {
        let index = Index::Defines { group: kind.group.to_string(), kind: kind.name.to_string() };
        let definitions = view.find::<Definition>(index).await.unwrap_or_default();
        let Some(definition) = definitions.iter().find(|it| it.is_established()) else { continue };
        // Capstan converts each version that its own CRDs have, so those can be left to the migration.
        let is_own = conversion::kinds().contains(&kind);
        for (key, entry) in entries {
            let obsolete = definition.obsolete(&entry.other_versions, !is_own);
            due.extend((!obsolete.is_empty()).then(|| (kind.clone(), key, obsolete)));
        }
    }
    for (position, (kind, key, obsolete)) in due.iter().enumerate().take(BATCH) {
        let (error, is_only_this) = match repair(cache, kind, key, obsolete).await {
            Err(stale @ WriteError::Stale(_)) => return Err(stale),
            Err(WriteError::Api(error)) => (error.to_string(), matches!(error.code(), Some(400 | 403 | 422))),
            Err(error) => (error.to_string(), false),
            Ok(()) if cache.peek(kind, key).is_some_and(|now| names_any(&now, obsolete)) => {
                ("the API server has kept the old records".to_owned(), true)
            }
            Ok(()) => continue,
        };
        tracing::warn!(kind = %kind.name, name = key.name, error, "cannot repair managedFields");
        let postponed = if is_only_this { &due[position..=position] } else { &due[position..] };
        for entry in postponed.iter().filter_map(|(kind, key, _)| cache.peek(kind, key)) {
            entry.next_repair.store(Timestamp::now().as_second() + RETRY_SECONDS, Ordering::Relaxed);
        }
        if !is_only_this {
            break;
        }
    }
    Ok(!due.is_empty())
}

fn names_any(entry: &Entry, versions: &[String]) -> bool {
    entry.other_versions.iter().any(|version| versions.contains(version))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(manager: &str, version: &str, fields: Value) -> Value {
        json!({"manager": manager, "operation": "Update", "apiVersion": version, "fieldsV1": {"f:spec": fields}})
    }

    #[test]
    fn a_manager_keeps_its_fields_and_has_one_record_for_each_version_that_is_served() {
        let records = [
            record("a", "g/v1", json!({"f:old": {}})),
            record("a", "g/v3", json!({"f:new": {}})),
            record("a", "g/v2", json!({"f:served": {}})),
            record("b", "g/v1", json!({"f:other": {}})),
        ];
        assert_eq!(*other_versions(&json!(records), &json!({"apiVersion": "g/v3"})), ["g/v1", "g/v2"]);
        assert_eq!(
            relabelled(&records, &["g/v1".to_owned()], "g/v3"),
            [
                record("a", "g/v3", json!({"f:old": {}, "f:new": {}})),
                record("a", "g/v2", json!({"f:served": {}})),
                record("b", "g/v3", json!({"f:other": {}})),
            ]
        );
    }
}
