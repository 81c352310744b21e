//! Watches with a selector, which last only while a reconcile reads them. They are for kinds whose objects are too
//! many, or too seldom needed, to cache them all.

use std::sync::{Arc, Weak};

use capstan_meta::Kind;
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;
use tracing::{Instrument, Span};

use super::format::EntryFormat;
use super::store::Store;
use super::watch;
use crate::client::{ApiClient, Filter};
use crate::telemetry::critical;

/// Dropping this ends the watch. Replies to writes do not go into its store, because the object may not match the
/// filter.
pub(crate) struct FilteredWatch {
    pub store: Arc<Store>,
    filter: Filter,
    _watch: AbortOnDropHandle<()>,
}

/// The filtered watches of one server. Readers with the same filter share one.
#[derive(Default)]
pub(crate) struct FilteredWatches(Mutex<Vec<Weak<FilteredWatch>>>);

impl FilteredWatches {
    pub(crate) fn open(
        &self,
        client: &ApiClient,
        span: &Span,
        kind: &Kind,
        format: EntryFormat,
        filter: &Filter,
    ) -> Arc<FilteredWatch> {
        let mut open = self.0.lock();
        open.retain(|watch| watch.strong_count() > 0);
        let same = (open.iter().filter_map(Weak::upgrade)).find(|watch| {
            watch.store.kind == *kind && watch.store.format.id == format.id && watch.filter == *filter
        });
        same.unwrap_or_else(|| {
            let store = Arc::new(Store::new(kind.clone(), format));
            let watch = watch::run(client.clone(), filter.clone(), store.clone());
            let task =
                AbortOnDropHandle::new(tokio::spawn(critical("watch", watch).instrument(span.clone())));
            let filtered = Arc::new(FilteredWatch { store, filter: filter.clone(), _watch: task });
            open.push(Arc::downgrade(&filtered));
            filtered
        })
    }
}
