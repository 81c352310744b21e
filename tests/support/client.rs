//! A workload cluster's client that keeps writing, and remembers what was acknowledged.

use std::collections::BTreeSet;
use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::ConfigMap;
use kube::config::{KubeConfigOptions, Kubeconfig};
use serde_json::json;

const PAUSE: Duration = Duration::from_millis(20);

/// Creates one ConfigMap after another through the cluster's endpoint.
pub struct Client {
    stop: Arc<AtomicBool>,
    thread: JoinHandle<Written>,
}

#[derive(Default)]
pub struct Written {
    acknowledged: BTreeSet<String>,
    failures: usize,
    longest_gap: Duration,
}

impl Client {
    /// It reads the file again after each failure.
    pub fn start(kubeconfig: &Path) -> Self {
        let (stop, kubeconfig) = (Arc::new(AtomicBool::new(false)), kubeconfig.to_owned());
        let is_stopped = stop.clone();
        let write = async move {
            let connect = async || {
                let (file, options) =
                    (Kubeconfig::read_from(&kubeconfig).unwrap(), KubeConfigOptions::default());
                let config = kube::Config::from_custom_kubeconfig(file, &options).await.unwrap();
                kube::Api::<ConfigMap>::namespaced(config.try_into().unwrap(), "default")
            };
            let (mut maps, mut written, mut last) = (connect().await, Written::default(), Instant::now());
            for name in (0..)
                .map(|count| format!("write-{count}"))
                .take_while(|_| !is_stopped.load(Ordering::Relaxed))
            {
                let map = serde_json::from_value(json!({"metadata": {"name": name}})).unwrap();
                match tokio::time::timeout(Duration::from_secs(5), maps.create(&Default::default(), &map))
                    .await
                {
                    Ok(Ok(_)) => {
                        written.longest_gap =
                            written.longest_gap.max(std::mem::replace(&mut last, Instant::now()).elapsed());
                        written.acknowledged.insert(name);
                    }
                    _ => (maps, written.failures) = (connect().await, written.failures + 1),
                }
                // The hosts share two cores with this.
                tokio::time::sleep(PAUSE).await;
            }
            written
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        Self { stop, thread: std::thread::spawn(move || runtime.block_on(write)) }
    }

    pub fn finish(self) -> Written {
        self.stop.store(true, Ordering::Relaxed);
        self.thread.join().unwrap()
    }
}

impl Written {
    /// `stored` has the names of the ConfigMaps, with a space between each two.
    #[track_caller]
    pub fn assert_all_among(&self, stored: &str) {
        let stored: BTreeSet<String> = stored.split(' ').map(str::to_owned).collect();
        assert!(self.acknowledged.len() > 100, "the client hardly wrote");
        assert_eq!(self.acknowledged.difference(&stored).collect::<Vec<_>>(), [""; 0], "writes were lost");
    }
}

impl fmt::Display for Written {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { acknowledged, failures, longest_gap } = self;
        write!(
            f,
            "{} writes acknowledged, {failures} failed, longest gap {longest_gap:.1?}",
            acknowledged.len()
        )
    }
}
