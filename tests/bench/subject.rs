//! The manager under test, installed as its users install it, with its webhooks on.

use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::interop::cert_manager;
use crate::interop::pod::{Pod, free_port};
use crate::interop::site::{CORE, IMAGE, Site};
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
    /// First, so that it ends before its cluster does.
    pod: Option<Pod>,
    pub site: Site,
    program: PathBuf,
    flags: Vec<String>,
    scraper: Periodic,
    was_scraped: Arc<AtomicBool>,
}

impl Subject {
    pub fn install(program: &Program) -> Self {
        let help = Command::new(&program.path).arg("--help").output().expect(program.name);
        let (site, flag) = if String::from_utf8_lossy(&help.stdout).contains("preflight  ") {
            let site = Site::empty();
            site.helm(&format!("install capstan {} --create-namespace {IMAGE}", program.chart));
            (site, "--webhook-host=127.0.0.1".to_owned())
        } else {
            let site = Site::start();
            site.clusterctl("init --core cluster-api --bootstrap - --control-plane -");
            let flag = format!("--webhook-cert-dir={}", cert_manager::issue(&site, CORE).display());
            (site, flag)
        };
        let port = free_port();
        let metrics = format!("--diagnostics-address=127.0.0.1:{port}");
        let own = [&*flag, &metrics, "--insecure-diagnostics"];
        let flags = LIMITS
            .into_iter()
            .chain(own)
            .chain(program.flags.split_whitespace())
            .map(str::to_owned)
            .collect();
        let was_scraped = Arc::<AtomicBool>::default();
        let scraper = scrape(port, was_scraped.clone());
        let mut subject =
            Self { pod: None, site, program: program.path.clone(), flags, scraper, was_scraped };
        subject.restart();
        subject
    }

    /// Returns once its webhooks answer.
    pub fn restart(&mut self) {
        self.pod = None;
        self.pod = Some(Pod::run(&self.site.cluster, CORE, &self.program, &self.flags));
        self.site.await_webhooks(CORE);
    }

    pub fn process(&self) -> u32 {
        self.pod.as_ref().unwrap().id()
    }

    pub fn stop(mut self) {
        drop(self.scraper);
        assert!(self.was_scraped.load(Ordering::Relaxed), "no scrape has succeeded");
        self.pod.take().unwrap().stop();
    }
}

fn scrape(port: u16, was_scraped: Arc<AtomicBool>) -> Periodic {
    Periodic::start(SCRAPE_INTERVAL, move || {
        was_scraped.fetch_or(http_get((Ipv4Addr::LOCALHOST, port), "/metrics").is_some(), Ordering::Relaxed);
    })
}
