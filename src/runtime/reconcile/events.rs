//! Publishes Kubernetes Events. Losing one never fails a reconcile.

use capstan_meta::{Key, Kind, Time, Timestamp};
use serde_json::json;

use super::plan::Event;
use crate::cache::Cache;
use crate::fence::LeaseFence;
use crate::write::{Write, writer};

const EVENT: Kind = Kind::new("", "v1", "Event", "events");
const MAX_MESSAGE_BYTES: usize = 1024;
const MAX_NAME_PREFIX_BYTES: usize = 200;

pub(crate) struct Subject<'a> {
    pub controller: &'static str,
    pub kind: &'a Kind,
    pub key: &'a Key,
    pub uid: &'a str,
}

pub(crate) async fn publish(cache: &Cache, fence: &LeaseFence, subject: &Subject<'_>, event: &Event) {
    let Subject { controller, kind, key, uid } = subject;
    let now = Timestamp::now();
    let prefix = key.name[..key.name.floor_char_boundary(MAX_NAME_PREFIX_BYTES)].trim_end_matches(['.', '-']);
    let body = json!({
        "metadata": {
            "namespace": key.namespace, "name": format!("{prefix}.{:x}", now.as_nanosecond()),
            "labels": event.labels, "annotations": event.annotations,
        },
        "involvedObject": {
            "apiVersion": kind.api_version(), "kind": kind.name,
            "namespace": key.namespace, "name": key.name, "uid": uid,
        },
        "type": if event.is_warning { "Warning" } else { "Normal" },
        "reason": event.reason,
        "message": event.message[..event.message.floor_char_boundary(MAX_MESSAGE_BYTES)],
        "source": {"component": format!("{controller}-controller")},
        "firstTimestamp": Time(now),
        "lastTimestamp": Time(now),
        "count": 1,
    });
    if let Err(error) = writer::send(cache, fence, &Write::create_untyped(&EVENT, body)).await {
        tracing::debug!(%error, reason = event.reason, "event not published");
    }
}
