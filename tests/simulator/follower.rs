//! A list and a watch, for ever.

use std::collections::HashMap;
use std::time::Duration;

use futures::{AsyncBufReadExt, TryStreamExt};
use serde_json::{Value, json};

pub enum Change {
    Stored(Value),
    /// With its name and namespace at least.
    Deleted(Value),
    /// A list has been handed over in full, in the order of its versions.
    Listed,
}

/// `collection` is a path with no query.
pub async fn follow(client: &kube::Client, collection: &str, mut take: impl FnMut(Change)) -> ! {
    let mut known = HashMap::new();
    loop {
        _ = list_and_watch(client, collection, &mut known, &mut take).await;
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}

/// `known` has a stub of each object, by UID.
async fn list_and_watch(
    client: &kube::Client,
    collection: &str,
    known: &mut HashMap<String, Value>,
    take: &mut impl FnMut(Change),
) -> anyhow::Result<()> {
    let get = |query: &str| http::Request::get(format!("{collection}{query}")).body(Vec::new());
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let mut list: Value = client.request(get("")?).await?;
    let (mut version, items) = (text(&list["metadata"]["resourceVersion"]), list["items"].take());
    let mut items: Vec<Value> = serde_json::from_value(items)?;
    items.sort_by_cached_key(|item| text(&item["metadata"]["resourceVersion"]).parse::<u64>().ok());
    let mut vanished = std::mem::take(known);
    items.iter().for_each(|item| _ = vanished.remove(&text(&item["metadata"]["uid"])));
    vanished.into_values().for_each(|stub| take(Change::Deleted(stub)));

    let mut note = |mut object: Value, is_deleted: bool| {
        let metadata = &mut object["metadata"];
        metadata["managedFields"].take();
        if is_deleted {
            known.remove(&text(&metadata["uid"]));
            return Change::Deleted(object);
        }
        let stub = || json!({"metadata": {"name": metadata["name"], "namespace": metadata["namespace"]}});
        known.entry(text(&metadata["uid"])).or_insert_with(stub);
        Change::Stored(object)
    };
    items.into_iter().for_each(|item| take(note(item, false)));
    take(Change::Listed);
    loop {
        let events =
            client.request_stream(get(&format!("?watch=true&timeoutSeconds=240&resourceVersion={version}"))?);
        let mut lines = std::pin::pin!(events.await?.lines());
        while let Some(line) = lines.try_next().await? {
            let mut event: Value = serde_json::from_str(&line)?;
            anyhow::ensure!(event["type"] != "ERROR", "{}", event["object"]["message"]);
            version = text(&event["object"]["metadata"]["resourceVersion"]);
            take(note(event["object"].take(), event["type"] == "DELETED"));
        }
    }
}
