//! Repairs the `managedFields` of the objects that a reconcile has read, where they name an API version that is gone.

use std::sync::atomic::Ordering;

use capstan_meta::{CustomResourceDefinition, Key, Kind, Timestamp};

use super::view::View;
use crate::cache::{Cache, Entry};
use crate::fence::LeaseFence;
use crate::write::managed_fields::repair;
use crate::write::writer::WriteError;

/// The most objects that one pass repairs, so that it ends well within its time limit.
const BATCH: usize = 50;
/// Far longer than a request may take, so that repairs which time out leave room for the reconciles themselves.
const RETRY_SECONDS: i64 = 120;

/// Repairs what a pass has read, and says whether it has to plan again. It has after any try, since the plan's checks are
/// old by then. After a failure, the passes go on for a while without a repair.
pub(super) async fn repair_what_was_read(
    view: &View,
    cache: &Cache,
    fence: &LeaseFence,
    is_converted: fn(&Kind) -> bool,
) -> Result<bool, WriteError> {
    let suspects = view.take_objects_with_other_versions();
    let mut due: Vec<(Kind, Key, Vec<String>)> = Vec::new();
    for (kind, entries) in suspects {
        let index = CustomResourceDefinition::of_kind(&kind.group, &kind.name);
        let definitions = view.find::<CustomResourceDefinition>(index).await.unwrap_or_default();
        let Some(definition) = definitions.iter().find(|it| it.is_established()) else { continue };
        // Capstan converts each version that its own CRDs have, so those can be left to the migration.
        let is_own = is_converted(&kind);
        for (key, entry) in entries {
            let obsolete = definition.obsolete(&entry.other_versions, !is_own);
            due.extend((!obsolete.is_empty()).then(|| (kind.clone(), key, obsolete)));
        }
    }
    for (position, (kind, key, obsolete)) in due.iter().enumerate().take(BATCH) {
        let (error, is_only_this) = match repair(cache, fence, kind, key, obsolete).await {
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
