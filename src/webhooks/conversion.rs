//! Answers the API server's ConversionReviews, and checks that the API server can reach the conversion webhook.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use capstan_api::contract::ProviderKind;
use capstan_api::{Cluster, CustomResourceDefinition, Key, Kind, Resource, conversion};
use capstan_runtime::{ApiClient, ApiError, Backoff, Cache, Filter, View, list_request};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokio::runtime::Handle;

/// The API version for a reference to a kind that no CRD defines. Failing the conversion instead would break the
/// watches of all v1beta1 clients, in every namespace.
const UNKNOWN_VERSION: &str = "v1beta1";
/// Used instead of serde's message, which could quote the object.
const MALFORMED: &str = "the body is not a ConversionReview";

#[derive(Deserialize)]
struct Review<'a> {
    #[serde(borrow)]
    request: Request<'a>,
}

#[derive(Deserialize)]
struct Request<'a> {
    uid: String,
    #[serde(rename = "desiredAPIVersion")]
    api_version: String,
    #[serde(borrow)]
    objects: Vec<&'a RawValue>,
}

pub(super) struct Converter {
    cache: Cache,
    /// The last known API version of each provider group and kind. It is used while the CRDs cannot be watched.
    versions: Mutex<HashMap<(String, String), String>>,
}

impl Converter {
    pub(super) fn new(cache: &Cache) -> Self {
        Self { cache: cache.clone(), versions: Mutex::default() }
    }

    /// Answers the ConversionReview in `body`. This may block the thread.
    pub(super) fn review(&self, body: &str) -> String {
        answer(body, &|group, kind| self.version_of(group, kind))
    }

    fn version_of(&self, group: &str, kind: &str) -> String {
        let view = View::new(&self.cache, Arc::new(|| {}));
        let definitions =
            view.find::<CustomResourceDefinition>(CustomResourceDefinition::of_kind(group, kind));
        let found = Handle::current()
            .block_on(definitions)
            .map(|all| ProviderKind::resolve(group, kind, all.iter().map(AsRef::as_ref)));
        let (key, mut versions) = ((group.to_owned(), kind.to_owned()), self.versions.lock());
        if let Ok(Ok(provider)) = found {
            versions.insert(key.clone(), provider.kind.version.into_owned());
        }
        versions.get(&key).map_or(UNKNOWN_VERSION, String::as_str).to_owned()
    }
}

fn answer(body: &str, versions: conversion::ProviderVersions) -> String {
    let failure = |message: &str| json!({"status": "Failure", "message": message});
    let (uid, result, objects) = match serde_json::from_str::<Review>(body) {
        Err(_) => (String::new(), failure(MALFORMED), Vec::new()),
        Ok(Review { request: Request { uid, api_version, objects } }) => {
            let convert = |object: &&RawValue| conversion::convert_json(object.get(), &api_version, versions);
            match objects.iter().map(convert).collect::<Result<Vec<String>, String>>() {
                Ok(objects) => (uid, json!({"status": "Success"}), objects),
                Err(message) => (uid, failure(&message), Vec::new()),
            }
        }
    };
    // The objects stay text, which is far smaller than their parsed form.
    let (uid, objects) = (Value::from(uid), objects.join(","));
    let response = format!(r#"{{"uid":{uid},"result":{result},"convertedObjects":[{objects}]}}"#);
    format!(r#"{{"apiVersion":"apiextensions.k8s.io/v1","kind":"ConversionReview","response":{response}}}"#)
}

/// Returns once the API server can convert a Cluster, or has no need to. While conversion is unavailable, a write to an
/// object that a v1beta1 client has written would succeed but erase the object's field managers.
pub async fn await_conversion(client: &ApiClient, namespace: &str) {
    let backoff = Backoff { first: Duration::from_millis(200), longest: Duration::from_secs(2) };
    for failures in 1_u32.. {
        match convert_a_cluster(client, namespace).await {
            Err(error) if error.code().is_none_or(|code| code == 429 || code >= 500) => {
                // The first failures are not logged, because a new Pod takes a moment to become an endpoint of its
                // Service.
                if failures >= 4 && failures.is_power_of_two() {
                    tracing::warn!(%error, "waiting for the API server to reach the conversion webhook");
                }
            }
            _ => return,
        }
        tokio::time::sleep(backoff.after(failures)).await;
    }
}

async fn convert_a_cluster(client: &ApiClient, namespace: &str) -> Result<(), ApiError> {
    let path = list_request(&Cluster::KIND, &Filter::namespace(namespace), 1, "")?;
    let list: Value = serde_json::from_str(&client.read(&path, "application/json").await?)?;
    let metadata = &list["items"][0]["metadata"];
    if let Some((namespace, name)) = metadata["namespace"].as_str().zip(metadata["name"].as_str()) {
        client.get(&Kind { version: "v1beta1".into(), ..Cluster::KIND }, &Key::new(namespace, name)).await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn respond(objects: Value) -> Value {
        let request =
            json!({"uid": "7", "desiredAPIVersion": "cluster.x-k8s.io/v1beta2", "objects": objects});
        let reply = answer(&json!({"request": request}).to_string(), &|_, _| "v1".to_owned());
        serde_json::from_str::<Value>(&reply).unwrap()["response"].take()
    }

    fn machine(timeout: &str) -> Value {
        json!({"apiVersion": "cluster.x-k8s.io/v1beta1", "kind": "Machine", "spec": {"nodeDrainTimeout": timeout}})
    }

    #[test]
    fn objects_come_back_in_their_order() {
        let response = respond(json!([machine("1m"), machine("2m")]));
        assert_eq!([&response["uid"], &response["result"]["status"]], ["7", "Success"]);
        let seconds =
            |at: usize| &response["convertedObjects"][at]["spec"]["deletion"]["nodeDrainTimeoutSeconds"];
        assert_eq!([seconds(0), seconds(1)], [60, 120]);
    }

    #[test]
    fn a_failure_names_its_cause() {
        for (objects, cause) in [
            (json!([machine("soon")]), r#"spec.nodeDrainTimeout: "soon" is not a duration"#),
            (json!([{"apiVersion": "v1", "kind": "Pod"}]), r#"converts no kind "Pod""#),
            (json!([3]), "is not an object"),
        ] {
            let result = &respond(objects)["result"];
            assert!(
                result["status"] == "Failure" && result["message"].as_str().unwrap().contains(cause),
                "{result}"
            );
        }
    }
}
