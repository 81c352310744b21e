//! Kubernetes Events. Losing one never fails a pass.

use serde_json::json;

use super::cache::Cache;
use super::plan::Event;
use super::write::Write;
use super::writer;
use crate::api::{Key, Kind, Time, Timestamp};

const EVENT: Kind = Kind::new("", "v1", "Event", "events");
const MAX_NOTE_BYTES: usize = 1024;
const MAX_NAME_PREFIX_BYTES: usize = 200;

pub(super) struct Subject<'a> {
    pub controller: &'static str,
    pub kind: &'a Kind,
    pub key: &'a Key,
    pub uid: &'a str,
}

pub(super) async fn publish(cache: &Cache, subject: &Subject<'_>, event: &Event) {
    let Subject { controller, kind, key, uid } = subject;
    let now = Timestamp::now();
    let prefix = key.name[..key.name.floor_char_boundary(MAX_NAME_PREFIX_BYTES)].trim_end_matches(['.', '-']);
    let body = json!({
        "metadata": {"namespace": key.namespace, "name": format!("{prefix}.{:x}", now.as_nanosecond())},
        "involvedObject": {
            "apiVersion": kind.api_version(), "kind": kind.name,
            "namespace": key.namespace, "name": key.name, "uid": uid,
        },
        "type": if event.is_warning { "Warning" } else { "Normal" },
        "reason": event.reason,
        "message": event.note[..event.note.floor_char_boundary(MAX_NOTE_BYTES)],
        "source": {"component": format!("{controller}-controller")},
        "firstTimestamp": Time(now),
        "lastTimestamp": Time(now),
        "count": 1,
    });
    if let Err(error) = writer::send(cache, &Write::create_untyped(&EVENT, body)).await {
        tracing::debug!(%error, reason = event.reason, "event not published");
    }
}
