//! The manager under test, installed as its users install it, with its webhooks on.

use std::path::PathBuf;
use std::process::Command;

use crate::interop::cert_manager;
use crate::interop::pod::Pod;
use crate::interop::site::{CORE, IMAGE, Site};
use crate::support::setting;

/// The same for both, and too high to bind.
const LIMITS: [&str; 5] = [
    "--kube-api-qps=2000",
    "--kube-api-burst=4000",
    "--clustercache-client-qps=500",
    "--clustercache-client-burst=1000",
    "--leader-elect=false",
];

pub struct Subject {
    /// First, so that it ends before its cluster does.
    pod: Option<Pod>,
    pub site: Site,
    program: PathBuf,
    flags: Vec<String>,
}

impl Subject {
    /// `program` is Capstan, or Cluster API's core manager.
    pub fn install(program: PathBuf) -> Self {
        let help = Command::new(&program).arg("--help").output().expect("MANAGER does not run");
        let (site, flag) = if String::from_utf8_lossy(&help.stdout).contains("preflight  ") {
            let site = Site::empty();
            site.helm(&format!("install capstan charts/capstan --create-namespace {IMAGE}"));
            (site, "--webhook-host=127.0.0.1".to_owned())
        } else {
            let site = Site::start();
            site.clusterctl("init --core cluster-api --bootstrap - --control-plane -");
            let flag = format!("--webhook-cert-dir={}", cert_manager::issue(&site, CORE).display());
            (site, flag)
        };
        let further: String = setting("FLAGS");
        let flags =
            LIMITS.into_iter().chain(further.split_whitespace()).map(str::to_owned).chain([flag]).collect();
        let mut subject = Self { pod: None, site, program, flags };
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
        self.pod.take().unwrap().stop();
    }
}
