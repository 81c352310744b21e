//! What the loop does about field conflicts between passes.

use std::time::Duration;

use tokio::time::Instant;

use super::{Controller, Loop, Memory};
use crate::api::names::condition;
use crate::api::{Key, Resource};
use crate::runtime::conflict::{FieldConflict, Target};
use crate::runtime::entry::Entry;
use crate::runtime::events::{self, Subject};
use crate::runtime::plan::Event;

const SWEEP_INTERVAL: Duration = Duration::from_secs(30);

impl<C: Controller> Loop<C> {
    /// Reports the conflicts that a pass has met. Returns when they need another.
    pub(super) async fn review_conflicts(
        &self,
        key: &Key,
        entry: &Entry,
        memory: &mut Memory,
    ) -> Option<Instant> {
        let disputes = memory.disputes.get_mut();
        let deadline = disputes.review(self.field_backoff, |target| self.is_gone(target));
        let (conflicts, news) = (disputes.conflicts(), disputes.take_news());
        if conflicts != memory.posting.as_ref().map_or(&[][..], |posting| &posting.conflicts) {
            let object = entry.typed::<C::Object>();
            let cluster = key.sibling(object.as_deref().and_then(C::cluster_name).unwrap_or_default());
            memory.posting =
                (!conflicts.is_empty()).then(|| Box::new(self.cache.board().post(cluster, conflicts)));
        }
        if !news.is_empty() {
            let note = FieldConflict::summary(&news);
            tracing::warn!(conflicts = note, "backing off from contested fields");
            let subject = Subject { controller: C::NAME, kind: &C::Object::KIND, key, uid: &entry.uid };
            let event = Event { is_warning: true, reason: condition::FIELD_CONFLICT, note };
            events::publish(&self.cache, &subject, &event).await;
        }
        deadline
    }

    /// An object at rest has no further pass in which to forget its last writes.
    pub(super) async fn sweep(&self) {
        loop {
            tokio::time::sleep(SWEEP_INTERVAL).await;
            self.memories.lock().values_mut().for_each(|memory| memory.disputes.get_mut().forget_expired());
        }
    }

    fn is_gone(&self, target: &Target) -> bool {
        !target.is_in_workload
            && self.cache.is_synced(&target.kind)
            && self.cache.peek(&target.kind, &target.key).is_none_or(|held| held.uid != target.uid)
    }
}
