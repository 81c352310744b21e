//! Reads the Clusters of a RolloutPlan with their admissions, and writes the admissions back.
//!
//! The Clusters belong to many tenants and there may be thousands. So only a summary of each is kept.

use std::collections::HashMap;

use capstan_api::fleet::{Admission, ClusterRecord, RolloutPlan};
use capstan_api::names::{annotation, condition};
use capstan_api::topology::Topology;
use capstan_api::{Cluster, Key, MetaExt, ObjectMeta, Timestamp, caching};
use capstan_fleet::admitted;
use capstan_fleet::policy::Policy;
use capstan_fleet::waves::{self, Health, Member, Update};
use capstan_runtime::{Reason, View, Wait, Write};
use parking_lot::Mutex;

use super::trouble::FirstSeen;
use crate::cluster;
use crate::shared::restrictions;

pub(super) struct Members {
    /// In order of key. Clusters that are being deleted are left out.
    pub all: Vec<Member>,
    /// When a member may next change by itself: its window opens, or its outage is no longer tolerated.
    pub changes_at: Option<Timestamp>,
    /// The records that have an admission for the class.
    records: HashMap<Key, (ObjectMeta, Admission)>,
}

impl Members {
    pub(super) async fn read(view: &View, plan: &RolloutPlan) -> Result<Self, Wait> {
        let (of_class, now) = (caching::of_class(plan.class_key()), view.now());
        let mut records: HashMap<Key, (ObjectMeta, Admission)> = HashMap::new();
        let add_record = |record: &ClusterRecord| {
            let summary = record.spec.admission.as_ref().map(without_variables);
            records.extend(
                summary.map(|it| (record.metadata.key(), (without_annotations(&record.metadata), it))),
            );
        };
        view.for_each(of_class.clone(), add_record).await?;

        let (mut listed, mut deadlines): (Vec<(Member, ObjectMeta)>, Vec<Timestamp>) =
            (Vec::new(), Vec::new());
        let memo = view.memo::<Mutex<FirstSeen>>(&"first seen");
        let (earlier, mut seen) = (std::mem::take(&mut *memo.lock()), FirstSeen::default());
        let add_cluster = |cluster: &Cluster| {
            let key = cluster.metadata.key();
            let Some(topology) = cluster.spec.topology.as_ref().filter(|_| !cluster.metadata.is_deleting())
            else {
                return;
            };
            let record = records.get(&key).filter(|(record, _)| !restrictions::is_leftover(record, cluster));
            let admission = record.map(|(_, admission)| admission.clone());
            let admitted_at = admission.as_ref().and_then(|it| it.admitted_at.as_ref());
            let trouble = admitted_at.and_then(|at| seen.trouble(&earlier, cluster, at.0, now));
            deadlines.extend(trouble.as_ref().map(|it| it.counts_from).filter(|from| *from > now));
            let member = Member {
                key,
                wave: waves::wave_of(&plan.spec, &cluster.metadata),
                version: topology.version.clone(),
                health: health(cluster, admission.is_some()),
                is_open: false,
                trouble: trouble.filter(|it| it.counts_from <= now).map(|it| it.message),
                admission,
            };
            listed.push((member, without_annotations(&cluster.metadata)));
        };
        view.for_each(of_class, add_cluster).await?;
        *memo.lock() = seen;

        let policies = restrictions::read_policies(view).await;
        for (member, metadata) in &mut listed {
            let policy = match &policies {
                Ok(policies) => restrictions::policy_of(view, policies, metadata).await,
                Err(wait) => Policy::unreadable(wait.message.clone()),
            };
            let (delay, changes_at) = policy.check(metadata, now);
            member.is_open = delay.is_none();
            deadlines.extend(changes_at);
        }
        let all = listed.into_iter().map(|(member, _)| member).collect();
        Ok(Self { all, changes_at: deadlines.into_iter().min(), records })
    }

    pub(super) fn admitted_revisions(&self) -> impl Iterator<Item = &str> {
        self.records.values().map(|(_, admission)| admission.revision.as_str())
    }

    /// `None` if the Cluster or its record has changed since it was read, which has triggered another reconcile.
    pub(super) async fn write(&self, view: &View, update: &Update) -> Option<Write> {
        let key = &self.all[update.member].key;
        let (cluster, live) =
            (view.get::<Cluster>(key).await.ok()??, view.get::<ClusterRecord>(key).await.ok()?);
        let stored = live.as_ref().and_then(|it| it.spec.admission.as_ref());
        let is_as_read = match self.records.get(key) {
            Some((read, _)) => {
                live.as_ref().is_some_and(|it| it.metadata.resource_version == read.resource_version)
            }
            None => stored.is_none(),
        };
        if !is_as_read || live.as_ref().is_some_and(|it| restrictions::is_leftover(&it.metadata, &cluster)) {
            return None;
        }
        let topology = if update.takes_topology {
            let declared = cluster.spec.topology.as_ref();
            admitted::to_store(declared.filter(|it| it.version == update.admission.topology.version)?)
        } else {
            stored?.topology.clone()
        };
        let mut record = live.as_deref().cloned().unwrap_or_else(|| cluster::new_record(&cluster));
        let admission = record.spec.admission.insert(Admission { topology, ..update.admission.clone() });
        let is_new = stored.is_none_or(|it| {
            (&it.revision, &it.topology.version) != (&admission.revision, &admission.topology.version)
        });
        let detail = format!("{} at {}", admission.revision, admission.topology.version);
        let write = match live {
            Some(live) => Write::edit(&*live, &record)?,
            None => Write::create(&record),
        };
        Some(Write { reason: is_new.then_some(Reason { code: "Admitted", detail: Some(detail) }), ..write })
    }
}

fn without_variables(admission: &Admission) -> Admission {
    let topology = Topology { version: admission.topology.version.clone(), ..Topology::default() };
    Admission { topology, ..admission.clone() }
}

/// Keeps only the one annotation that a FleetPolicy reads.
fn without_annotations(metadata: &ObjectMeta) -> ObjectMeta {
    let mut metadata = metadata.clone();
    metadata.annotations.iter_mut().for_each(|all| all.retain(|key, _| key == annotation::OPEN_UNTIL));
    metadata
}

fn health(cluster: &Cluster, is_admitted: bool) -> Health {
    let Cluster { metadata, spec, status } = cluster;
    // A restored Cluster may not know yet that it has run. It has its references, and so is not taken for a new one.
    let is_new = status.initialization.control_plane_initialized != Some(true)
        && (is_admitted || spec.control_plane_ref.is_none());
    if cluster.is_take_over_held() {
        Health::Held
    } else if is_new {
        Health::New
    } else if spec.paused == Some(true) || metadata.annotation(annotation::PAUSED).is_some() {
        Health::Paused
    } else if status.conditions.is_true(condition::AVAILABLE) {
        Health::Available
    } else {
        Health::NotAvailable
    }
}
