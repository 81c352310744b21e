//! Keeps watch over a cluster's stacked etcd, and changes its membership.
//!
//! etcd announces no change in its members' health, so a task for each cluster probes it. A pass reads the latest
//! report and never waits for etcd, until it acts: then it has the report confirmed first.

mod latest;
pub mod messages;
mod probe;
pub mod report;
mod session;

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

use self::latest::Latest;
use self::probe::Prober;
pub use self::report::{Confirmation, EtcdChange, Member, Report};
use crate::link::Link;
use crate::{Cause, Outage, WorkloadClusters};

/// One change tends to follow another, so probes start this far apart after each, and then slow down.
const FIRST_PAUSE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug)]
pub struct Timeouts {
    pub dial: Duration,
    pub call: Duration,
}

/// Where to find etcd. A change to any of it starts a probe.
#[derive(Clone, PartialEq)]
pub struct Inquiry {
    /// etcd's CA, which signs our client certificate.
    pub authority: KeyPair,
    /// The control plane's Nodes.
    pub nodes: Vec<String>,
    /// Those of them whose etcd Pod is Ready.
    pub ready: Vec<String>,
    /// Keeps probes as frequent as they are just after a change.
    pub is_urgent: bool,
}

pub(super) struct Monitor {
    link: Weak<Link>,
    inquiry: Mutex<Inquiry>,
    prober: tokio::sync::Mutex<Prober>,
    latest: Mutex<Latest>,
    /// The report that a pass has last had confirmed, and when.
    confirmed: Mutex<Option<(Value, Instant)>>,
    readers: Arc<Subscribers>,
    hurry: Notify,
}

impl WorkloadClusters {
    /// Returns at once. The pass is woken when the report changes, and its plan's calls go to this etcd.
    pub fn etcd(
        &self,
        view: &View,
        cluster: &Cluster,
        inquiry: Inquiry,
        timeouts: Timeouts,
    ) -> Result<Arc<Report>, Outage> {
        let link = self.link(cluster);
        let (monitor, _task) = link.etcd.get_or_init(|| {
            let monitor = Arc::new(Monitor {
                link: Arc::downgrade(&link),
                inquiry: Mutex::new(inquiry.clone()),
                prober: Prober::new(timeouts).into(),
                latest: Mutex::new(Latest::unprobed(Timestamp::now())),
                confirmed: Mutex::default(),
                readers: Arc::default(),
                hurry: Notify::new(),
            });
            let span = tracing::info_span!(parent: None, "etcd", cluster = %cluster.metadata.key());
            let task = tokio::spawn(
                critical("etcd monitor", keep_probing(monitor.clone(), self.probe_interval)).instrument(span),
            );
            (monitor, AbortOnDropHandle::new(task))
        });
        view.subscribe(&monitor.readers);
        view.set_executor::<Confirmation>(monitor.clone());
        view.set_executor::<EtcdChange>(monitor.clone());
        let latest = monitor.latest.lock().result.clone();
        let is_unprobed = latest.as_ref().is_err_and(|outage| outage.cause == Cause::Connecting);
        if std::mem::replace(&mut *monitor.inquiry.lock(), inquiry.clone()) != inquiry || is_unprobed {
            monitor.hurry.notify_one();
        }
        latest
    }
}

/// Ends with the Cluster.
async fn keep_probing(monitor: Arc<Monitor>, interval: Duration) {
    let (backoff, mut calm) = (Backoff { first: FIRST_PAUSE.min(interval), longest: interval }, 0_u32);
    loop {
        let mut prober = monitor.prober.lock().await;
        // A dead host makes a probe slow, so none comes between a confirmation and its change.
        let is_acting = monitor.confirmed.lock().as_ref().is_some_and(|(_, at)| at.elapsed() < FIRST_PAUSE);
        let is_lively = is_acting || monitor.refresh(&mut prober).await || monitor.inquiry.lock().is_urgent;
        drop(prober);
        calm = if is_lively { 1 } else { calm.saturating_add(1) };
        if tokio::time::timeout(backoff.after(calm), monitor.hurry.notified()).await.is_ok() {
            calm = 0;
        }
    }
}

impl Monitor {
    /// Returns whether anything has changed.
    async fn refresh(&self, prober: &mut Prober) -> bool {
        let server = self.link.upgrade().and_then(|link| Some(link.access().ok()?.0.client().clone()));
        let Inquiry { authority, nodes, .. } = self.inquiry.lock().clone();
        let probed = match server {
            Some(server) => Some(prober.probe(&server, &authority, &nodes).await),
            None => {
                prober.hang_up();
                None
            }
        };
        let mut latest = self.latest.lock();
        let is_news = latest.update(probed, Timestamp::now());
        if is_news {
            tracing::debug!(report = ?latest.result, "changed");
            drop(latest);
            self.readers.notify_all();
        }
        is_news
    }

    async fn change(&self, prober: &Prober, report: &Report, change: EtcdChange) -> anyhow::Result<()> {
        let voters = || report.members.iter().filter(|member| member.is_healthy_voter());
        // A member that removes itself may stop before it has answered, so another one is asked.
        let session_besides = |id: Option<u64>| {
            prober
                .session(voters().find(|member| Some(member.id) != id).context("no other member is healthy")?)
        };
        match change {
            EtcdChange::MoveLeaderTo(id) => {
                let leader =
                    voters().find(|member| Some(member.id) == report.leader).context("there is no leader")?;
                prober.session(leader)?.move_leader(id).await
            }
            EtcdChange::RemoveMember(id) => session_besides(Some(id))?.remove(id).await,
            EtcdChange::AddPlaceholder => session_besides(None)?.add_learner(report::PLACEHOLDER_URL).await,
            EtcdChange::DisarmCorruptAlarm(id) => session_besides(Some(id))?.disarm_corrupt_alarm(id).await,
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
            let failure =
                self.change(&prober, &report, *change).await.err().map(|error| format!("{error:#}"));
            self.refresh(&mut prober).await;
            self.latest.lock().record_change(failure.clone());
            self.hurry.notify_one();
            failure.map_or(Ok(()), |cause| Err(Wait::new(WaitingFor::Etcd, cause)))
        })
    }
}
