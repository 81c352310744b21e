//! Probes a booted control plane's components, restarts those that die, and reports the host's health to the load
//! balancer.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result};
use capstan_runtime::Backoff;
use futures::future::select_all;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::component::{Component, ComponentState, ComponentStates};
use super::control_plane::ControlPlane;
use crate::process::POLL;

const PROBE_PERIOD: Duration = Duration::from_secs(1);
const PROBE_LIMIT: Duration = Duration::from_secs(3);
/// The threshold of kubeadm's readiness probes. A leader election or a busy computer can fail one or two probes.
const FAILURE_THRESHOLD: u32 = 3;
const RESTART: Backoff = Backoff { first: Duration::from_secs(3), longest: Duration::from_secs(30) };

pub(super) struct Supervisor<'a> {
    control_plane: &'a ControlPlane<'a>,
    states: watch::Sender<ComponentStates>,
}

impl<'a> Supervisor<'a> {
    /// Running components start out as ready, because the boot has just probed them.
    pub fn new(control_plane: &'a ControlPlane<'a>) -> Self {
        let state = |component| match control_plane.process(component).id() {
            Some(process) => (component, ComponentState::Running { process, is_ready: true }),
            None => (component, ComponentState::Stopped),
        };
        Self { control_plane, states: watch::Sender::new(Component::ALL.map(state).into()) }
    }

    pub fn states(&self) -> watch::Receiver<ComponentStates> {
        self.states.subscribe()
    }

    pub async fn run(&self) -> Infallible {
        select_all(Component::ALL.map(|component| Box::pin(self.supervise(component)))).await.0
    }

    async fn supervise(&self, component: Component) -> Infallible {
        let process = self.control_plane.process(component);
        let mut crashes = 0;
        loop {
            let started = Instant::now();
            let ended = async {
                while process.is_running() {
                    sleep(POLL).await;
                }
            };
            tokio::select! {
                () = ended => {}
                never = self.probe(component) => match never {},
            }
            self.set(component, ComponentState::Stopped);
            if component == Component::Etcd
                && let Err(removal) = self.control_plane.ensure_member()
            {
                tracing::info!("{removal}");
                return std::future::pending().await;
            }
            tracing::warn!("{}", process.failure());
            crashes = if started.elapsed() > RESTART.longest { 1 } else { crashes + 1 };
            sleep(RESTART.after(crashes)).await;
            if let Err(error) = self.control_plane.start(component) {
                tracing::warn!("{error:#}");
            }
        }
    }

    async fn probe(&self, component: Component) -> Infallible {
        let mut failures = 0;
        loop {
            let answer = timeout(PROBE_LIMIT, self.control_plane.probe(component)).await;
            let answer: Result<()> = answer.context("it did not answer").flatten();
            failures = if answer.is_ok() { 0 } else { failures + 1 };
            let was_ready = self.states.borrow().get(&component).is_some_and(|state| state.is_ready());
            let is_ready = answer.is_ok() || (was_ready && failures < FAILURE_THRESHOLD);
            if let Err(error) = answer
                && was_ready
                && !is_ready
            {
                tracing::warn!("{} is not ready: {error:#}", component.name());
            }
            if let Some(process) = self.control_plane.process(component).id() {
                self.set(component, ComponentState::Running { process, is_ready });
            }
            sleep(PROBE_PERIOD).await;
        }
    }

    fn set(&self, component: Component, state: ComponentState) {
        self.states.send_if_modified(|states| {
            if states.insert(component, state) == Some(state) {
                return false;
            }
            // The load balancer is updated first, because the mirror Pods are written through it.
            let is_ready = |needed| states.get(needed).is_some_and(|state| state.is_ready());
            let is_healthy = [Component::Etcd, Component::ApiServer].iter().all(is_ready);
            if let Err(error) = self.control_plane.set_serving(is_healthy) {
                tracing::warn!("{error:#}");
            }
            true
        });
    }
}
