//! Repairs `managedFields` that name an API version which is no longer served.
//!
//! For every write, the API server converts the object to the version of each record. Once it cannot, it refuses each
//! apply, and erases all records on any other write.

use capstan_meta::{Key, Kind, ObjectMeta};
use serde::Deserialize;
use serde_json::{Value, json};

use super::Write;
use super::writer::{self, WriteError};
use crate::cache::Cache;
use crate::client::ApiError;
use crate::fence::LeaseFence;

/// Dropping a record would leave its fields without a manager, and an apply could then never remove them. So a record
/// of an `obsolete` version gets the `present` version instead. A path that this version lacks matches nothing, and is
/// removed by the manager's next apply.
fn relabelled(records: &[Value], obsolete: &[String], present: &str) -> Vec<Value> {
    let mut kept: Vec<Value> = Vec::new();
    for mut record in records.iter().cloned() {
        if obsolete.iter().any(|version| record["apiVersion"] == **version) {
            record["apiVersion"] = present.into();
        }
        // Of two records that agree in these, the server keeps only one.
        let identity = ["manager", "operation", "subresource", "apiVersion"];
        match kept.iter_mut().find(|other| identity.iter().all(|field| other[field] == record[field])) {
            Some(duplicate) if record["fieldsV1"].is_object() => {
                json_patch::merge(&mut duplicate["fieldsV1"], &record["fieldsV1"]);
            }
            Some(_) => {}
            None => kept.push(record),
        }
    }
    kept
}

/// Moves an object's records from the `obsolete` API versions to that of `kind`. No field changes.
pub async fn repair(
    cache: &Cache,
    fence: &LeaseFence,
    kind: &Kind,
    key: &Key,
    obsolete: &[String],
) -> Result<(), WriteError> {
    let Some((_, json)) = cache.refresh(kind, key).await? else { return Ok(()) };
    let mut live = serde_json::from_str::<Value>(&json).map_err(ApiError::from)?["metadata"].take();
    let Value::Array(records) = live["managedFields"].take() else { return Ok(()) };
    let desired = relabelled(&records, obsolete, &kind.api_version());
    if desired == records {
        return Ok(());
    }
    // A cached CRD may not show yet that a version has been added.
    for (_, version) in obsolete.iter().filter_map(|api_version| api_version.split_once('/')) {
        match cache.client().get(&Kind { version: version.to_owned().into(), ..kind.clone() }, key).await {
            Err(error) if error.code() == Some(404) => {}
            Err(error) => return Err(error.into()),
            Ok(_) => return Err(WriteError::Stale(format!("{version} is served"))),
        }
    }
    let metadata = ObjectMeta::deserialize(&live).map_err(ApiError::from)?;
    let patch = json!({"metadata": {"managedFields": desired}});
    match Write::edit_fields(kind, &metadata, &json!({}), &patch) {
        Some(write) => writer::send(cache, fence, &write).await.map(drop),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fields::managers::other_versions;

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
