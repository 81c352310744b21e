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

use anyhow::{Context, bail};
use futures::future::BoxFuture;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use self::latest::Latest;
use self::probe::Prober;
pub use self::report::{Member, Report};
use super::link::Link;
use super::{Cause, Outage, Workloads};
use crate::api::{Cluster, MetaExt, Timestamp};
use crate::pki::KeyPair;
use crate::runtime::{Backoff, Callee, Hold, Readers, View, WaitingFor, may_write};
use crate::telemetry::critical;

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
    readers: Arc<Readers>,
    hurry: Notify,
}

impl Workloads {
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
        view.follow(&monitor.readers);
        view.calls_go_to(monitor.clone());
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
        let server = self.link.upgrade().and_then(|link| Some(link.access().ok()?.0.server().clone()));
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
            self.readers.wake_all();
        }
        is_news
    }

    async fn change(&self, prober: &Prober, report: &Report, action: &str, id: u64) -> anyhow::Result<()> {
        let mut voters = report.members.iter().filter(|member| member.is_healthy_voter());
        if action == report::MOVE_LEADER {
            let leader =
                voters.find(|member| Some(member.id) == report.leader).context("there is no leader")?;
            return prober.session(leader)?.move_leader(id).await;
        }
        // A member that removes itself may stop before it has answered.
        let other = voters.find(|member| member.id != id).context("no other member is healthy")?;
        let session = prober.session(other)?;
        match action {
            report::REMOVE => session.remove(id).await,
            report::ADD_PLACEHOLDER => session.add_learner(report::PLACEHOLDER_URL).await,
            report::DISARM => session.disarm_corrupt_alarm(id).await,
            _ => bail!("{action} is not a call to etcd"),
        }
    }
}

impl Callee for Monitor {
    fn call<'a>(&'a self, action: &'static str, body: &'a Value) -> BoxFuture<'a, Result<(), Hold>> {
        Box::pin(async move {
            let mut prober = self.prober.lock().await;
            if action == report::CONFIRM {
                self.refresh(&mut prober).await;
                *self.confirmed.lock() = Some((body.clone(), Instant::now()));
            }
            let report = self.latest.lock().result.clone()?;
            if self.confirmed.lock().as_ref().is_none_or(|(confirmed, _)| *confirmed != json!(*report)) {
                return Err(Hold::new(WaitingFor::FreshCache, "etcd has changed"));
            } else if action == report::CONFIRM {
                return Ok(());
            }
            may_write()?;
            let changed = self.change(&prober, &report, action, body.as_u64().unwrap_or_default()).await;
            self.refresh(&mut prober).await;
            self.hurry.notify_one();
            changed.map_err(|error| Hold::new(WaitingFor::Etcd, format!("{error:#}")))
        })
    }
}
