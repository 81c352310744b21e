//! What all seeds share: the management cluster, the provider, and a replica that serves the webhooks.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use tokio::runtime::Handle;

use crate::simulator::{self, Provider, Workload};
use crate::support::{Management, Test, webhooks};

pub struct Site {
    webhooks: Mutex<Test>,
    /// ExtensionConfigs have no namespace, so one manager reconciles those of all seeds.
    _discoverer: Test,
    pub provider: Arc<Provider>,
    pub runtime: Handle,
    pub management: Arc<Management>,
    /// An administrator's.
    pub client: kube::Client,
    restarts: AtomicU32,
    is_up: RwLock<()>,
}

impl Site {
    pub fn start(runtime: Handle) -> Self {
        let management = Arc::new(Management::start());
        let client = runtime.block_on(simulator::connect(&management.kubeconfig));
        let provider = runtime.block_on(Provider::start(client.clone()));
        let webhooks = Mutex::new(webhooks::start_standby(&management));
        let mut _discoverer = Test::prepare_in(&management, "discoverer".to_owned(), "extensionconfig", &[]);
        _discoverer.manager.start();
        Self {
            webhooks,
            _discoverer,
            provider,
            runtime,
            management,
            client,
            restarts: AtomicU32::new(0),
            is_up: RwLock::new(()),
        }
    }

    pub fn workload(&self, namespace: &str, cluster: &str) -> Option<Arc<Workload>> {
        self.provider.server.cluster(&format!("{namespace}.{cluster}"))
    }

    /// The user's own requests are not under test, so no restart overlaps them.
    pub fn while_up<T>(&self, requests: impl FnOnce() -> T) -> T {
        let _up = self.is_up.read();
        requests()
    }

    pub fn restart_api_server(&self) {
        let _down = self.is_up.write();
        self.management.kill("kube-apiserver");
        self.restarts.fetch_add(1, Ordering::Relaxed);
        self.management.revive();
    }

    pub fn restart_webhooks(&self, outage: Duration) {
        let (_down, mut replica) = (self.is_up.write(), self.webhooks.lock());
        replica.manager.kill();
        std::thread::sleep(outage);
        replica.manager.start();
    }

    /// Counted while the server is down.
    pub fn restarts(&self) -> u32 {
        self.restarts.load(Ordering::Relaxed)
    }
}
