//! Watches that last only while some pass reads them, for kinds that are too many or too seldom needed to keep.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;
use tracing::{Instrument, Span};

use super::entry::Shape;
use super::server::{Server, escape};
use super::store::Store;
use super::watch;
use crate::api::Kind;
use crate::telemetry::critical;

/// Which objects of a kind the server is to send. The default is all of them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Filter {
    pub namespace: String,
    /// As `kubectl get --selector` takes them.
    pub labels: String,
    /// As `kubectl get --field-selector` takes them.
    pub fields: String,
}

impl Filter {
    pub fn namespace(namespace: &str) -> Self {
        Self { namespace: namespace.to_owned(), ..Self::default() }
    }

    /// To append to a query.
    pub(super) fn parameters(&self) -> String {
        let selectors = [("label", &self.labels), ("field", &self.fields)];
        let given = selectors.into_iter().filter(|(_, text)| !text.is_empty());
        given.map(|(name, text)| format!("&{name}Selector={}", escape(text))).collect()
    }
}

/// Dropping it ends the watch. Only the watch feeds its store: a write's reply may not pass the filter.
pub(super) struct Filtered {
    pub store: Arc<Store>,
    filter: Filter,
    _watch: AbortOnDropHandle<()>,
}

/// The filtered watches of one server. Readers with the same filter share one.
#[derive(Default)]
pub(super) struct Watches(Mutex<Vec<Weak<Filtered>>>);

impl Watches {
    pub(super) fn open(
        &self,
        server: &Server,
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
            let readers = store.readers.clone();
            store.listen(Box::new(move |_, _| readers.wake_all()));
            let watch = watch::run(server.clone(), filter.clone(), store.clone());
            let task =
                AbortOnDropHandle::new(tokio::spawn(critical("watch", watch).instrument(span.clone())));
            let filtered = Arc::new(Filtered { store, filter: filter.clone(), _watch: task });
            open.push(Arc::downgrade(&filtered));
            filtered
        })
    }
}
