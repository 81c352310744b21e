//! Capstan with real providers' controllers. `make providers` runs these, one at a time: see docs/contributing/providers.md.
//!
//! ```text
//! let site = Site::start();
//! let capstan = start_capstan(&site);
//! Release::build(&site, "infrastructure-example", &given("EXAMPLE_SOURCE").join("config/default")).install(&site, &[]);
//! let provider = controller::run(&site, "capex-system", &given("EXAMPLE_MANAGER"), |command, ports, certificates| {
//!     command.arg(format!("--health-addr=127.0.0.1:{}", ports.health));
//! });
//! let test = site.namespace("demo");           // reads, writes and waits, as in other tests
//! assert_at_rest(&site, &capstan);
//! capstan.stop();                              // fails on an ERROR line
//! ```

mod autoscaler;
mod aws;
pub mod controller;
mod kubevirt;
mod openstack;
mod rke2;

use std::collections::BTreeSet;
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::interop::pod::Pod;
use crate::interop::site::{REPLACED, Site};
use crate::support::Audit;

/// Installs the chart, and waits until clusterctl would take Capstan for all three of Cluster API's managers.
pub fn start_capstan(site: &Site) -> Pod {
    start_capstan_with(site, &[])
}

pub fn start_capstan_with(site: &Site, flags: &[&str]) -> Pod {
    // Several managers and API servers on a few cores can keep a renewal waiting for longer than the default allows.
    let lease = ["--leader-elect-lease-duration=60s", "--leader-elect-renew-deadline=50s"];
    let capstan =
        site.install_capstan(&format!("--set=extraArgs={{{}}}", [&lease, flags].concat().join(",")));
    site.await_inventory(&REPLACED);
    capstan
}

/// Capstan must stop writing within a minute, and then stay silent for longer than a probe's period. Renewals of its
/// Leases do not count.
#[track_caller]
pub fn assert_at_rest(site: &Site, capstan: &Pod) {
    const SILENCE: Duration = Duration::from_secs(30);
    let (audit, start) = (Audit::of(&site.cluster, "capi-system"), Instant::now());
    let (mut count, mut since) = (0, start);
    while since.elapsed() < SILENCE {
        sleep(Duration::from_secs(1));
        let writes = Vec::from_iter(audit.writes().into_iter().filter(|it| !it.contains(" leases ")));
        if writes.len() > count {
            assert!(start.elapsed() < Duration::from_secs(60), "Capstan keeps writing: {writes:#?}");
            (count, since) = (writes.len(), Instant::now());
        }
    }
    assert_eq!(capstan.errors(), Vec::<String>::new());
}

/// The Secrets and the objects of Cluster API and its providers in a namespace, each as `Kind/name`.
pub fn objects_in(site: &Site, namespace: &str) -> BTreeSet<String> {
    // Helm has filled the usual cache before the kinds were installed.
    let cache = site.cluster.scratch.join("discovery");
    let columns = "KIND:.kind,NAME:.metadata.name,NAMESPACE:.metadata.namespace";
    let table = site.kubectl(&format!(
        "get cluster-api,secrets --namespace={namespace} --cache-dir={} --output=custom-columns={columns}",
        cache.display()
    ));
    let rows = table.lines().map(|row| Vec::from_iter(row.split_whitespace()));
    rows.filter(|row| row[2] == namespace).map(|row| format!("{}/{}", row[0], row[1])).collect()
}
