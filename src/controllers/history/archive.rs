//! The job that copies history entries from Events, which expire, to a ConfigMap for each Cluster.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Result;
use capstan_api::names::label;
use capstan_api::{Cluster, Key, MetaExt, Owner, Timestamp};
use capstan_runtime::{Cache, Filter, LeaseFence, Write, writer};

use super::{ENTRIES, Entry, archive_key, merge, read_archive, read_events};

pub(crate) struct Archiver {
    pub cache: Cache,
    pub watch_filter: Option<String>,
    /// The time between passes, and the age at which an entry is archived. So one write takes in all the entries of
    /// about twice this time, however many there are.
    pub interval: Duration,
}

impl Archiver {
    pub(crate) async fn run(self, fence: LeaseFence) {
        // The first pass comes soon, so that the history is archived even if no manager lives for a whole interval.
        const FIRST_DELAY: Duration = Duration::from_secs(30);
        tokio::time::sleep(FIRST_DELAY.min(self.interval)).await;
        loop {
            if let Err(error) = self.archive_all(&fence).await {
                tracing::warn!(error = format!("{error:#}"), "cannot archive the history of Machines");
            }
            tokio::time::sleep(self.interval).await;
        }
    }

    /// This includes paused Clusters. Users pause one when something has gone wrong, and then need its history most.
    async fn archive_all(&self, fence: &LeaseFence) -> Result<()> {
        let mut keys_by_uid: BTreeMap<Key, Key> = BTreeMap::new();
        for cluster in self.cache.all_cached::<Cluster>() {
            let (key, watch_filter) = (cluster.metadata.key(), cluster.metadata.label(label::WATCH_FILTER));
            if self.watch_filter.as_deref().is_none_or(|wanted| watch_filter == Some(wanted)) {
                keys_by_uid.insert(key.sibling(cluster.metadata.uid()), key);
            }
        }
        // The namespaces are read one at a time, so that the Events of one cannot crowd out another's.
        let mut namespaces: BTreeSet<String> = BTreeSet::new();
        let note_namespace = |uid: &Key| {
            namespaces.extend(keys_by_uid.get(uid).map(|key| key.namespace.clone()));
            false
        };
        read_events(self.cache.client(), &with_history(self.cache.namespace()), note_namespace).await?;
        for namespace in namespaces {
            let is_known = |uid: &Key| keys_by_uid.contains_key(uid);
            for (uid, recent) in read_events(self.cache.client(), &with_history(&namespace), is_known).await?
            {
                let cluster = keys_by_uid.get(&uid).and_then(|key| self.cache.cached::<Cluster>(key));
                if let Some(cluster) =
                    cluster.filter(|it| it.metadata.uid() == uid.name && !it.metadata.is_deleting())
                    && let Err(error) = self.archive(fence, &cluster, recent).await
                {
                    let (cluster, error) = (cluster.metadata.key(), format!("{error:#}"));
                    tracing::warn!(%cluster, error, "cannot archive the history of a Cluster's Machines");
                }
            }
        }
        Ok(())
    }

    async fn archive(&self, fence: &LeaseFence, cluster: &Cluster, recent: Vec<Entry>) -> Result<()> {
        let (live, archived) = read_archive(self.cache.client(), &cluster.metadata).await?.unzip();
        let archived = archived.unwrap_or_default();
        let entries = merge(archived.clone(), recent);
        let due_before = Timestamp::now().checked_sub(self.interval)?;
        if !entries.iter().any(|entry| entry.time.0 <= due_before && !archived.contains(entry)) {
            return Ok(());
        }
        let mut desired = live.clone().unwrap_or_default();
        let Key { namespace, name } = archive_key(&cluster.metadata);
        (desired.metadata.namespace, desired.metadata.name) = (Some(namespace), Some(name));
        desired.metadata.set_label(label::HISTORY, "");
        desired.metadata.set_label(label::CLUSTER_NAME, cluster.metadata.name());
        // With this owner, the ConfigMap is deleted with the Cluster, and `clusterctl move` takes it along.
        Owner::of(cluster).add_to(&mut desired.metadata);
        desired
            .data
            .get_or_insert_default()
            .insert(ENTRIES.to_owned(), entries.iter().map(Entry::line).collect());
        let write = match &live {
            Some(live) => Write::edit(live, &desired),
            None => Some(Write::create(&desired)),
        };
        if let Some(write) = write {
            writer::send(&self.cache, fence, &write).await?;
        }
        Ok(())
    }
}

fn with_history(namespace: &str) -> Filter {
    Filter { labels: label::HISTORY.to_owned(), ..Filter::namespace(namespace) }
}
