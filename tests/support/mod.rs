//! The harness: one real management cluster for the whole binary, and a namespace and a manager for each test.
//!
//! ```text
//! #[test]
//! fn a_cluster_waits_for_its_infrastructure() {
//!     let test = Test::start("cluster");
//!     test.provide("InfraCluster/demo", json!({}));
//!     test.apply(
//!         "
//!         apiVersion: cluster.x-k8s.io/v1beta2
//!         kind: Cluster
//!         metadata: {name: demo}
//!         spec:
//!           infrastructureRef: {apiGroup: test.cluster.x-k8s.io, kind: InfraCluster, name: demo}
//!         ",
//!     );
//!     test.wait_condition("Cluster/demo", "InfrastructureReady", "False");
//!     test.provision("InfraCluster/demo");
//!     test.wait_field("Cluster/demo", "/status/initialization/infrastructureProvisioned", true);
//!     test.finish();
//! }
//! ```
//!
//! Objects are named `Kind/name`. Every call blocks, and panics if it fails. A test that fails prints the end of its
//! manager's log. `objects` reads, writes and waits; `provider` plays providers and kubelets; `manager` runs the
//! process, with the rights in `rbac`; `audit` has the writes that the API server saw.

pub mod arbitrary;
pub mod audit;
mod client;
mod converter;
pub mod corpus;
mod etcd;
pub mod extension;
pub mod fixtures;
mod fleet;
pub mod kubeadm;
mod loopback_pod;
mod management;
mod manager;
mod objects;
mod periodic;
mod port_forwards;
mod process;
pub mod provider;
mod rbac;
pub mod rotation;
pub mod s3;
pub mod scratch;
pub mod spdy;
mod tls;
mod tools;
mod watchdog;
pub mod webhooks;

use std::fmt::Display;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use serde_json::json;

pub use self::audit::Audit;
pub use self::client::{Client, Written};
pub use self::etcd::Etcd;
pub use self::kubeadm::Kubelets;
pub use self::management::{CAPSTAN, Management, management, signal};
pub use self::manager::{METRICS_PORT, Manager, http_get, own_address, pending_work, sum_of_series};
pub use self::objects::{condition, finished_workers};
pub use self::periodic::Periodic;
pub use self::port_forwards::PortForwards;
pub use self::process::{Process, kibibytes};
pub use self::tls::{acceptor, http2_acceptor, key_pair_in};
pub use self::tools::{output, tool};
pub use self::watchdog::Watchdog;

/// Generous, because it only ever delays a test that fails.
const PATIENCE: Duration = Duration::from_secs(45);
const POLL: Duration = Duration::from_millis(40);

pub struct Test {
    pub namespace: String,
    pub manager: Manager,
    pub management: Arc<Management>,
    audit: Audit,
    expected_errors: Vec<String>,
    is_finished: bool,
}

impl Test {
    /// `controllers` is the value of `--controllers`.
    pub fn start(controllers: &str) -> Self {
        Self::start_with(controllers, &[])
    }

    pub fn start_with(controllers: &str, flags: &[&str]) -> Self {
        let mut test = Self::prepare(controllers, flags);
        test.manager.start();
        test
    }

    /// Leaves it to the test to call `manager.start()`, if it needs a manager at all.
    pub fn prepare(controllers: &str, flags: &[&str]) -> Self {
        let test = Self::prepare_without_webhooks(controllers, flags);
        webhooks::use_standby(&test);
        test
    }

    /// For a test that stores what the webhooks would refuse, as can happen before they are installed.
    pub fn start_without_webhooks(controllers: &str, flags: &[&str]) -> Self {
        let mut test = Self::prepare_without_webhooks(controllers, flags);
        test.manager.start();
        test
    }

    pub fn prepare_without_webhooks(controllers: &str, flags: &[&str]) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(1);
        let namespace = format!("test-{}", COUNT.fetch_add(1, Ordering::Relaxed));
        // ExtensionConfigs have no namespace, so that controller would write to those of other tests.
        let controllers = format!("{controllers},-extensionconfig");
        let mut test = Self::prepare_in(management(), namespace, &controllers, flags);
        test.is_finished = false;
        test
    }

    /// [`Self::prepare`], in a cluster of the test's own. It needs no `finish`.
    pub fn prepare_in(
        management: &Arc<Management>,
        namespace: String,
        controllers: &str,
        flags: &[&str],
    ) -> Self {
        let test = Self::new(management, namespace, controllers, flags);
        test.authorize_manager();
        std::fs::write(&test.manager.kubeconfig, test.sign_in(rbac::ACCOUNT)).unwrap();
        test
    }

    /// A namespace in a cluster whose managers the test runs by other means. It needs no `finish`.
    pub fn within(management: &Arc<Management>, namespace: &str) -> Self {
        Self::new(management, namespace.to_owned(), "*", &[])
    }

    fn new(management: &Arc<Management>, namespace: String, controllers: &str, flags: &[&str]) -> Self {
        let test = Self {
            manager: Manager::new(&management.scratch, &namespace, controllers, flags),
            audit: Audit::of(management, &namespace),
            management: management.clone(),
            namespace,
            expected_errors: Vec::new(),
            is_finished: true,
        };
        test.apply(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": test.namespace}}));
        test
    }

    /// A kubeconfig with a fresh token of a ServiceAccount in the test's namespace, which may do anything. Deleting
    /// the ServiceAccount revokes it. Its writes count as the manager's.
    pub fn kubeconfig(&self, account: &str) -> String {
        assert_ne!(account, rbac::ACCOUNT, "the manager has the chart's rules and no others");
        self.authorize_administrator(account);
        self.sign_in(account)
    }

    fn sign_in(&self, account: &str) -> String {
        self.apply(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": account}}));
        self.management.kubeconfig_of(&self.namespace, account)
    }

    /// The manager's writes so far, refused ones included, such as "patch machines/status a 200".
    pub fn writes(&self) -> Vec<String> {
        self.audit.writes()
    }

    /// Lets `finish` accept ERROR lines that contain `text`. There must then be one.
    pub fn expect_error(&mut self, text: &str) {
        self.expected_errors.push(text.to_owned());
    }

    pub fn settle_if_running(&self) {
        if self.manager.get("/healthz").is_some() {
            self.settle();
        }
    }

    /// Waits until the manager's queues are empty, no retry is due, and it has stopped writing. Call this before asserting
    /// that something has not happened.
    pub fn settle(&self) {
        // The queues cannot show a change that a watch has yet to deliver, so there must be a short calm too. It is
        // counted in replies from both processes, so that a stall on a busy host does not pass for it.
        const CALM_ROUNDS: u32 = 8;
        let (mut last, mut calm) = (None, 0);
        eventually(|| {
            self.management.get("/version").unwrap();
            self.manager.get("/healthz").expect("the manager does not answer");
            let writes = self.writes();
            let activity = Some((writes.len(), self.manager.log_size()));
            calm = if activity == last { calm + 1 } else { 0 };
            last = activity;
            if calm < CALM_ROUNDS {
                return Err(format!(
                    "the manager to stop, after {:#?}",
                    &writes[writes.len().saturating_sub(10)..]
                ));
            }
            let pending = self.manager.pending_work();
            // A timer may have fired, and its reconcile ended, since the activity was read.
            if pending.is_empty() && last == Some((self.writes().len(), self.manager.log_size())) {
                return Ok(());
            }
            calm = 0;
            Err(format!("the manager's queues to be empty, but {pending:#?}"))
        });
    }

    /// The manager must come to rest, and write nothing when it is killed and started again.
    pub fn assert_quiet(&mut self) {
        self.settle();
        let before = self.writes().len();
        self.manager.restart();
        self.settle();
        let writes = self.writes().split_off(before);
        assert!(writes.is_empty(), "a restarted manager wrote to converged objects: {writes:#?}");
    }

    /// Ends the test. The manager must be quiet, and have logged no unexpected error.
    pub fn finish(mut self) {
        if self.manager.was_started() {
            self.assert_quiet();
        }
        let errors: Vec<String> = self.manager.errors();
        for line in &errors {
            assert!(self.expected_errors.iter().any(|text| line.contains(text)), "unexpected error: {line}");
        }
        for text in &self.expected_errors {
            assert!(errors.iter().any(|line| line.contains(text)), "no error says {text:?}");
        }
        self.is_finished = true;
    }
}

impl Drop for Test {
    fn drop(&mut self) {
        self.manager.kill();
        if std::thread::panicking() {
            eprintln!("The log of the manager of {} ends:\n{}", self.namespace, self.manager.log_tail());
        } else {
            assert!(self.is_finished, "the test did not call finish()");
        }
    }
}

/// A variable that the Makefile passes on.
pub fn setting<T: FromStr<Err: Display>>(variable: &str) -> T {
    let text = std::env::var(variable).unwrap_or_else(|_| panic!("set {variable}, as the Makefile does"));
    text.parse().unwrap_or_else(|error| panic!("{variable}: {error}"))
}

/// Polls until `attempt` succeeds. Its error says what is being waited for.
#[track_caller]
pub fn eventually<T>(attempt: impl FnMut() -> Result<T, String>) -> T {
    poll_until(Instant::now() + PATIENCE, POLL, attempt)
}

/// Like [`eventually`], with time for other people's programs. A provider's controller requeues after up to a minute, and
/// the API server needs half a minute of a core to list a hundred very large objects.
#[track_caller]
pub fn patiently<T>(attempt: impl FnMut() -> Result<T, String>) -> T {
    poll_until(Instant::now() + Duration::from_mins(5), Duration::from_millis(500), attempt)
}

#[track_caller]
pub fn poll_until<T>(
    deadline: Instant,
    interval: Duration,
    mut attempt: impl FnMut() -> Result<T, String>,
) -> T {
    loop {
        match attempt() {
            Ok(value) => return value,
            Err(awaited) => assert!(Instant::now() < deadline, "timed out waiting for {awaited}"),
        }
        std::thread::sleep(interval);
    }
}
