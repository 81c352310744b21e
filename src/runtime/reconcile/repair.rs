//! Repairs the `managedFields` of the objects that a reconcile has read, where they name an API version that is gone.

use std::sync::atomic::Ordering;

use capstan_meta::{CustomResourceDefinition, Key, Kind, Timestamp};

use super::view::View;
use crate::cache::{Cache, Entry};
use crate::fence::LeaseFence;
use crate::write::managed_fields::repair;
use crate::write::writer::WriteError;

/// The most objects that one reconcile repairs, so that it ends well within its time limit.
const BATCH: usize = 50;
/// The delay after a failed repair. It is far longer than a request may take, so that repairs which time out leave room
/// for the reconciles themselves.
const RETRY_SECONDS: i64 = 120;

/// Repairs the objects that a reconcile has read. Returns whether the reconcile has to plan again, which it must after
/// any attempt, since the plan's checks are stale by then. After a failure, reconciles go on without a repair for
/// [`RETRY_SECONDS`].
pub(super) async fn repair_what_was_read(
    view: &View,
    cache: &Cache,
    fence: &LeaseFence,
    is_converted: fn(&Kind) -> bool,
) -> Result<bool, WriteError> {
    let due = find_repairs(view, is_converted).await;
    for (position, Repair { kind, key, obsolete }) in due.iter().enumerate().take(BATCH) {
        let (error, affects_only_this_object) = match repair(cache, fence, kind, key, obsolete).await {
            Err(stale @ WriteError::Stale(_)) => return Err(stale),
            Err(WriteError::Api(error)) => (error.to_string(), matches!(error.code(), Some(400 | 403 | 422))),
            Err(error) => (error.to_string(), false),
            Ok(()) if cache.peek(kind, key).is_some_and(|entry| names_any(&entry, obsolete)) => {
                ("the API server has kept the old records".to_owned(), true)
            }
            Ok(()) => continue,
        };
        tracing::warn!(kind = %kind.name, name = key.name, error, "cannot repair managedFields");
        let postponed = if affects_only_this_object { &due[position..=position] } else { &due[position..] };
        for entry in postponed.iter().filter_map(|repair| cache.peek(&repair.kind, &repair.key)) {
            entry.next_repair.store(Timestamp::now().as_second() + RETRY_SECONDS, Ordering::Relaxed);
        }
        if !affects_only_this_object {
            break;
        }
    }
    Ok(!due.is_empty())
}

/// An object whose `managedFields` name the `obsolete` API versions.
struct Repair {
    kind: Kind,
    key: Key,
    obsolete: Vec<String>,
}

async fn find_repairs(view: &View, is_converted: fn(&Kind) -> bool) -> Vec<Repair> {
    let mut repairs = Vec::new();
    for (kind, entries) in view.take_objects_with_other_versions() {
        let index = CustomResourceDefinition::of_kind(&kind.group, &kind.name);
        let definitions = view.find::<CustomResourceDefinition>(index).await.unwrap_or_default();
        let Some(definition) = definitions.iter().find(|it| it.is_established()) else { continue };
        // Capstan converts each version that its own CRDs have, so those can be left to the migration.
        let is_own = is_converted(&kind);
        for (key, entry) in entries {
            let obsolete = definition.obsolete(&entry.other_versions, !is_own);
            if !obsolete.is_empty() {
                repairs.push(Repair { kind: kind.clone(), key, obsolete });
            }
        }
    }
    repairs
}

fn names_any(entry: &Entry, versions: &[String]) -> bool {
    entry.other_versions.iter().any(|version| versions.contains(version))
}
