//! Reads each version of a Secret or ConfigMap once, however many Clusters and passes need it.

use std::any::Any;
use std::sync::{Arc, Weak};

use anyhow::Context;
use parking_lot::Mutex;

use super::Stocked;
use super::payload::{Flaw, Payload};
use crate::api::{ClusterResourceSet, MetaExt, PayloadKind};
use crate::runtime::View;

type Holder = Weak<dyn Any + Send + Sync>;

/// A payload is kept for as long as the cache keeps the version that it was read from.
#[derive(Default)]
pub(super) struct Shelf(Mutex<Vec<(Holder, Arc<Payload>)>>);

impl Shelf {
    pub(super) async fn stock(&self, view: &View, set: &Arc<ClusterResourceSet>) -> anyhow::Result<Stocked> {
        let mut payloads = Vec::new();
        for resource in &set.spec.resources {
            let key = set.metadata.key().sibling(&resource.name);
            payloads.push(match &resource.kind {
                PayloadKind::Secret => self.read(view.contents(&key).await?, Payload::in_secret).await?,
                PayloadKind::ConfigMap => {
                    self.read(view.contents(&key).await?, Payload::in_config_map).await?
                }
                PayloadKind::Other(_) => Arc::new(Payload::flawed(Flaw::Missing)),
            });
        }
        Ok(Stocked { set: set.clone(), payloads })
    }

    async fn read<K: Send + Sync + 'static>(
        &self,
        holder: Option<Arc<K>>,
        parse: fn(&K) -> Payload,
    ) -> anyhow::Result<Arc<Payload>> {
        let Some(holder) = holder else { return Ok(Arc::new(Payload::flawed(Flaw::Missing))) };
        let version: Holder = Arc::<K>::downgrade(&holder);
        if let Some((_, payload)) = self.0.lock().iter().find(|(known, _)| known.ptr_eq(&version)) {
            return Ok(payload.clone());
        }
        // On a thread of its own, a megabyte of YAML holds up no other pass and no Lease renewal.
        let parsed = tokio::task::spawn_blocking(move || Arc::new(parse(&holder))).await;
        let payload = parsed.ok().context("reading a resource's manifests panicked")?;
        let mut shelved = self.0.lock();
        shelved.retain(|(known, _)| known.strong_count() > 0);
        shelved.push((version, payload.clone()));
        Ok(payload)
    }
}
