//! Watches that last only while some pass reads them, for kinds that are too many or too seldom needed to keep.

use std::sync::{Arc, Weak};

use capstan_meta::Kind;
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;
use tracing::{Instrument, Span};

use super::entry::Shape;
use super::store::Store;
use super::watch;
use crate::client::{ApiClient, Filter};
use crate::telemetry::critical;

/// Dropping it ends the watch. Only the watch feeds its store: a write's reply may not pass the filter.
pub(crate) struct Filtered {
    pub store: Arc<Store>,
    filter: Filter,
    _watch: AbortOnDropHandle<()>,
}

/// The filtered watches of one server. Readers with the same filter share one.
#[derive(Default)]
pub(crate) struct Watches(Mutex<Vec<Weak<Filtered>>>);

impl Watches {
    pub(crate) fn open(
        &self,
        client: &ApiClient,
        span: &Span,
        kind: &Kind,
        shape: Shape,
        filter: &Filter,
    ) -> Arc<Filtered> {
        let mut open = self.0.lock();
        open.retain(|watch| watch.strong_count() > 0);
        let same = (open.iter().filter_map(Weak::upgrade))
            .find(|watch| watch.store.shape.id == shape.id && watch.filter == *filter);
        same.unwrap_or_else(|| {
            let store = Arc::new(Store::new(kind.clone(), shape));
            let subscribers = store.subscribers.clone();
            store.listen(Box::new(move |_, _| subscribers.notify_all()));
            let watch = watch::run(client.clone(), filter.clone(), store.clone());
            let task =
                AbortOnDropHandle::new(tokio::spawn(critical("watch", watch).instrument(span.clone())));
            let filtered = Arc::new(Filtered { store, filter: filter.clone(), _watch: task });
            open.push(Arc::downgrade(&filtered));
            filtered
        })
    }
}
