//! The manager under test, installed as its users install it, with its webhooks on.

use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::workload;
use crate::interop::pod::{Pod, free_port};
use crate::interop::site::{ALL_THREE, BOOTSTRAP, CONTROL_PLANE, CORE, IMAGE, REPLACED, Site};
use crate::interop::{cert_manager, given};
use crate::support::{Periodic, http_get, setting};

/// The same for both, and too high to bind.
const LIMITS: [&str; 5] = [
    "--kube-api-qps=2000",
    "--kube-api-burst=4000",
    "--clustercache-client-qps=500",
    "--clustercache-client-burst=1000",
    "--leader-elect=false",
];

/// Prometheus Operator's default.
const SCRAPE_INTERVAL: Duration = Duration::from_secs(30);

/// Capstan, or Cluster API's core manager.
pub struct Program {
    pub name: &'static str,
    path: PathBuf,
    flags: String,
    /// For Capstan: the chart, and any further arguments for Helm.
    chart: String,
}

impl Program {
    /// `None` if the Makefile's variable of this name is empty.
    pub fn named(name: &'static str) -> Option<Self> {
        let path: PathBuf = setting(name);
        let own = |suffix: &str| setting(&format!("{name}_{suffix}"));
        (path != PathBuf::new()).then(|| Self { name, path, flags: own("FLAGS"), chart: own("CHART") })
    }
}

pub struct Subject {
    /// First, so that they end before their cluster does.
    pods: Vec<Pod>,
    pub site: Site,
    managers: Vec<Manager>,
    scrapers: Vec<(Periodic, Arc<AtomicBool>)>,
}

/// Capstan has one, and Cluster API has up to three.
struct Manager {
    /// That of its Deployment's name and namespace.
    prefix: &'static str,
    program: PathBuf,
    flags: Vec<String>,
}

impl Subject {
    pub fn install(program: &Program) -> Self {
        let help = Command::new(&program.path).arg("--help").output().expect(program.name);
        let is_capstan = String::from_utf8_lossy(&help.stdout).contains("preflight  ");
        let site = if is_capstan && !workload::is_dev() { Site::empty() } else { Site::start() };
        let mut programs = vec![(CORE, program.path.clone())];
        if is_capstan {
            site.helm(&format!("install capstan {} --create-namespace {IMAGE}", program.chart));
        } else if workload::is_dev() {
            site.clusterctl(&format!("init {ALL_THREE}"));
            programs.extend([
                (BOOTSTRAP, given("BOOTSTRAP_MANAGER")),
                (CONTROL_PLANE, given("CONTROL_PLANE_MANAGER")),
            ]);
        } else {
            site.clusterctl("init --core cluster-api --bootstrap - --control-plane -");
        }
        let (mut managers, mut scrapers) = (Vec::new(), Vec::new());
        for (prefix, path) in programs {
            let webhooks = if is_capstan {
                "--webhook-host=127.0.0.1".to_owned()
            } else {
                format!("--webhook-cert-dir={}", cert_manager::issue(&site, prefix).display())
            };
            let port = free_port();
            let metrics = format!("--diagnostics-address=127.0.0.1:{port}");
            let own = [&*webhooks, &metrics, "--insecure-diagnostics"];
            let given_flags = program.flags.split_whitespace().filter(|_| prefix == CORE);
            let flags = LIMITS.into_iter().chain(own).chain(given_flags).map(str::to_owned).collect();
            managers.push(Manager { prefix, program: path, flags });
            let was_scraped = Arc::<AtomicBool>::default();
            scrapers.push((scrape(port, was_scraped.clone()), was_scraped));
        }
        let mut subject = Self { pods: Vec::new(), site, managers, scrapers };
        subject.restart();
        if is_capstan && workload::is_dev() {
            subject.site.await_inventory(&REPLACED);
        }
        subject
    }

    /// Returns once its webhooks answer.
    pub fn restart(&mut self) {
        self.pods.clear();
        for Manager { prefix, program, flags } in &self.managers {
            self.pods.push(Pod::run(&self.site.cluster, prefix, program, flags));
            self.site.await_webhooks(prefix);
        }
    }

    pub fn processes(&self) -> impl Iterator<Item = u32> {
        self.pods.iter().map(Pod::id)
    }

    pub fn stop(self) {
        for (scraper, was_scraped) in self.scrapers {
            drop(scraper);
            assert!(was_scraped.load(Ordering::Relaxed), "no scrape has succeeded");
        }
        self.pods.into_iter().rev().for_each(Pod::stop);
    }
}

fn scrape(port: u16, was_scraped: Arc<AtomicBool>) -> Periodic {
    Periodic::start(SCRAPE_INTERVAL, move || {
        was_scraped.fetch_or(http_get((Ipv4Addr::LOCALHOST, port), "/metrics").is_some(), Ordering::Relaxed);
    })
}
