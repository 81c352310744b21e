//! Monitors a cluster's stacked etcd, and changes its membership.
//!
//! etcd has no watch for its members' health, so a background task for each cluster probes it. A reconcile reads the
//! latest report and does not wait for etcd. Only a reconcile that acts on the report waits, for a [`Confirmation`]
//! that the report is still true.

mod latest;
pub mod messages;
mod probe;
pub mod report;
mod session;
mod snapshot;

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use anyhow::Context;
use capstan_api::pki::KeyPair;
use capstan_api::{Cluster, MetaExt, Timestamp};
use capstan_runtime::telemetry::critical;
use capstan_runtime::{Backoff, Executor, LeaseFence, Subscribers, View, Wait, WaitingFor};
use futures::future::BoxFuture;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use self::latest::LatestResult;
use self::probe::Prober;
pub use self::report::{Confirmation, EtcdChange, Member, Report};
pub use self::snapshot::{EtcdSnapshot, SnapshotSource};
use crate::accessor::ClusterAccessor;
use crate::{Cause, Outage, WorkloadClusters};

/// The time between probes just after a change in etcd, when further changes are likely. The probes then slow down.
const SHORTEST_PROBE_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug)]
pub struct Timeouts {
    pub dial: Duration,
    pub call: Duration,
}

/// Which etcd members to probe, and how. A change to any field starts a probe.
#[derive(Clone, PartialEq)]
pub struct ProbeTargets {
    /// etcd's CA, which signs our client certificate.
    pub authority: KeyPair,
    /// The control plane's Nodes.
    pub nodes: Vec<String>,
    /// The Nodes in `nodes` whose etcd Pod is Ready.
    pub ready: Vec<String>,
    /// Keeps probes as frequent as they are just after a change.
    pub is_urgent: bool,
}

/// The state that one cluster's probing task shares with reconciles.
pub(super) struct Monitor {
    accessor: Weak<ClusterAccessor>,
    targets: Mutex<ProbeTargets>,
    prober: tokio::sync::Mutex<Prober>,
    latest: Mutex<LatestResult>,
    /// The report that a reconcile last asked to have confirmed, as JSON, and the time of that confirmation.
    confirmed: Mutex<Option<(Value, Instant)>>,
    subscribers: Arc<Subscribers>,
    /// Ends the wait between two probes early.
    probe_now: Notify,
}

impl WorkloadClusters {
    /// Returns the latest report without waiting for etcd. A change to the report triggers another reconcile. The etcd
    /// actions in this reconcile's plan are sent to this cluster's etcd.
    pub fn etcd(
        &self,
        view: &View,
        cluster: &Cluster,
        targets: ProbeTargets,
        timeouts: Timeouts,
    ) -> Result<Arc<Report>, Outage> {
        let accessor = self.accessor(cluster);
        let (monitor, _task) = accessor.etcd.get_or_init(|| {
            let monitor = Arc::new(Monitor {
                accessor: Arc::downgrade(&accessor),
                targets: Mutex::new(targets.clone()),
                prober: Prober::new(timeouts).into(),
                latest: Mutex::new(LatestResult::unprobed(Timestamp::now())),
                confirmed: Mutex::default(),
                subscribers: Arc::default(),
                probe_now: Notify::new(),
            });
            let span = tracing::info_span!(parent: None, "etcd", cluster = %cluster.metadata.key());
            let task = tokio::spawn(
                critical("etcd monitor", probe_forever(monitor.clone(), self.probe_interval))
                    .instrument(span),
            );
            (monitor, AbortOnDropHandle::new(task))
        });
        view.subscribe(&monitor.subscribers);
        view.set_executor::<Confirmation>(monitor.clone());
        view.set_executor::<EtcdChange>(monitor.clone());
        let latest = monitor.latest.lock().result.clone();
        let is_unprobed = latest.as_ref().is_err_and(|outage| outage.cause == Cause::Connecting);
        if std::mem::replace(&mut *monitor.targets.lock(), targets.clone()) != targets || is_unprobed {
            monitor.probe_now.notify_one();
        }
        latest
    }
}

/// Probes etcd in a loop. The task is aborted when the Cluster is gone.
async fn probe_forever(monitor: Arc<Monitor>, interval: Duration) {
    let (backoff, mut backoff_step) =
        (Backoff { first: SHORTEST_PROBE_INTERVAL.min(interval), longest: interval }, 0_u32);
    loop {
        let mut prober = monitor.prober.lock().await;
        // An unreachable host makes a probe slow, so skip the probe between a confirmation and the change that follows
        // it.
        let is_change_pending =
            monitor.confirmed.lock().as_ref().is_some_and(|(_, at)| at.elapsed() < SHORTEST_PROBE_INTERVAL);
        let probe_soon =
            is_change_pending || monitor.refresh(&mut prober).await || monitor.targets.lock().is_urgent;
        drop(prober);
        backoff_step = if probe_soon { 1 } else { backoff_step.saturating_add(1) };
        if tokio::time::timeout(backoff.after(backoff_step), monitor.probe_now.notified()).await.is_ok() {
            backoff_step = 0;
        }
    }
}

impl Monitor {
    /// Probes etcd, and notifies the subscribers if the result has changed. Returns whether it has.
    async fn refresh(&self, prober: &mut Prober) -> bool {
        let client =
            self.accessor.upgrade().and_then(|accessor| Some(accessor.access().ok()?.0.client().clone()));
        let ProbeTargets { authority, nodes, .. } = self.targets.lock().clone();
        let probed = match client {
            Some(client) => Some(prober.probe(&client, &authority, &nodes).await),
            None => {
                prober.disconnect();
                None
            }
        };
        let mut latest = self.latest.lock();
        let has_changed = latest.update(probed, Timestamp::now());
        if has_changed {
            tracing::debug!(report = ?latest.result, "changed");
            drop(latest);
            self.subscribers.notify_all();
        }
        has_changed
    }

    async fn change(&self, prober: &Prober, report: &Report, change: EtcdChange) -> anyhow::Result<()> {
        let voters = || report.members.iter().filter(|member| member.is_healthy_voter());
        // A member that removes itself may stop before it has answered, so another one is asked.
        let session_except = |id: Option<u64>| {
            prober
                .session(voters().find(|member| Some(member.id) != id).context("no other member is healthy")?)
        };
        match change {
            EtcdChange::MoveLeaderTo(id) => {
                let leader =
                    voters().find(|member| Some(member.id) == report.leader).context("there is no leader")?;
                prober.session(leader)?.move_leader(id).await
            }
            EtcdChange::RemoveMember(id) => session_except(Some(id))?.remove(id).await,
            EtcdChange::AddPlaceholder => session_except(None)?.add_learner(report::PLACEHOLDER_URL).await,
            EtcdChange::DisarmCorruptAlarm(id) => session_except(Some(id))?.disarm_corrupt_alarm(id).await,
        }
    }

    /// The latest report, if it is the one that a reconcile last asked to have confirmed.
    fn confirmed_report(&self) -> Result<Arc<Report>, Wait> {
        let report = self.latest.lock().result.clone()?;
        if self.confirmed.lock().as_ref().is_none_or(|(confirmed, _)| *confirmed != json!(*report)) {
            return Err(Wait::new(WaitingFor::FreshCache, "etcd has changed"));
        }
        Ok(report)
    }
}

impl Executor<Confirmation> for Monitor {
    fn execute<'a>(
        &'a self,
        expected: &'a Confirmation,
        _: &'a LeaseFence,
    ) -> BoxFuture<'a, Result<(), Wait>> {
        Box::pin(async move {
            let mut prober = self.prober.lock().await;
            self.refresh(&mut prober).await;
            *self.confirmed.lock() = Some((expected.0.clone(), Instant::now()));
            self.confirmed_report().map(drop)
        })
    }
}

impl Executor<EtcdChange> for Monitor {
    fn execute<'a>(
        &'a self,
        change: &'a EtcdChange,
        fence: &'a LeaseFence,
    ) -> BoxFuture<'a, Result<(), Wait>> {
        Box::pin(async move {
            let mut prober = self.prober.lock().await;
            let report = self.confirmed_report()?;
            fence.check()?;
            let result = self.change(&prober, &report, *change).await;
            self.refresh(&mut prober).await;
            self.probe_now.notify_one();
            result.map_err(|error| Wait::new(WaitingFor::Etcd, format!("{error:#}")))
        })
    }
}
