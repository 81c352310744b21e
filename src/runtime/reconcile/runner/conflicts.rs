//! Reports an object's field conflicts after each reconcile, and forgets old writes.

use std::time::Duration;

use capstan_meta::names::condition;
use capstan_meta::{Key, Resource};
use tokio::time::Instant;

use super::{ObjectState, Runner};
use crate::cache::Entry;
use crate::conflict::{FieldConflict, WriteTarget};
use crate::reconcile::events::{self, Subject};
use crate::reconcile::{Event, Reconciler};

const FORGET_INTERVAL: Duration = Duration::from_secs(30);

impl<R: Reconciler> Runner<R> {
    /// Returns when the conflicts need another reconcile.
    pub(super) async fn review_conflicts(
        &self,
        key: &Key,
        entry: &Entry,
        state: &mut ObjectState,
    ) -> Option<Instant> {
        let (cache, tracker) = (&self.shared.cache, state.conflicts.get_mut());
        let deadline =
            tracker.finish_reconcile(self.shared.options.field_backoff, |target| self.is_gone(target));
        let (current, new) = (tracker.conflicts(), tracker.take_new_conflicts());
        let registered = state.registration.as_ref().map_or(&[][..], |registration| &registration.conflicts);
        if current != registered {
            let object = entry.typed::<R::Object>();
            let cluster = key.sibling(object.as_deref().and_then(R::cluster_name).unwrap_or_default());
            state.registration =
                (!current.is_empty()).then(|| Box::new(cache.conflict_registry().register(cluster, current)));
        }
        if !new.is_empty() {
            let message = FieldConflict::summary(&new);
            tracing::warn!(conflicts = message, "backing off from contested fields");
            let subject = Subject { controller: R::NAME, kind: &R::Object::KIND, key, uid: &entry.uid };
            let event = Event::warning(condition::FIELD_CONFLICT, message);
            events::publish(cache, &self.shared.fence, &subject, &event).await;
        }
        deadline
    }

    /// A converged object has no further reconcile in which its last writes could be forgotten.
    pub(super) async fn forget_expired_conflicts(&self) {
        loop {
            tokio::time::sleep(FORGET_INTERVAL).await;
            for state in self.states.lock().values_mut() {
                state.conflicts.get_mut().forget_expired();
            }
        }
    }

    fn is_gone(&self, target: &WriteTarget) -> bool {
        let cache = &self.shared.cache;
        !target.is_in_workload
            && cache.is_synced(&target.kind)
            && cache.peek(&target.kind, &target.key).is_none_or(|cached| cached.uid != target.uid)
    }
}
