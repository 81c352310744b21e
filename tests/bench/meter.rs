//! What the manager costs the management cluster: CPU and memory from the kernel, writes from the API server's audit log,
//! and webhook calls from its metrics.

use std::collections::BTreeMap;
use std::fs;
use std::sync::{Arc, Weak};
use std::thread::sleep;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde_json::Value;

use super::report::{self, COLUMNS, Figures, Run};
use super::subject::Subject;
use crate::support::audit::{self, Tail};
use crate::support::{kibibytes, sum_of_series};

/// A phase's late writes are its own. Cluster API makes some 15 s after their cause.
const LEAST_CALM: Duration = Duration::from_secs(20);
/// A large fleet takes longer than that to list, and the API server to convert its last changes.
const CALM_PER_CLUSTER: Duration = Duration::from_millis(150);
/// Picks the audit events of the ServiceAccounts in the namespaces of Capstan and of Cluster API's three managers.
const MANAGERS: &str = r#""username":"system:serviceaccount:capi-"#;
/// The unit of /proc's times, on every Linux architecture that Kubernetes supports.
const TICKS_PER_SECOND: f64 = 100.0;

#[derive(Default)]
struct Tally {
    /// By verb, resource and status code.
    writes: BTreeMap<String, usize>,
    dry_runs: usize,
    last: Option<Instant>,
}

pub struct Meter {
    tally: Arc<Mutex<Tally>>,
    calm: Duration,
    began: Instant,
    /// The processes of the API server and of etcd.
    servers: [u32; 2],
    /// The CPU seconds and the peak RSS of the manager's earlier processes.
    retired_cpu: f64,
    retired_peak_mib: f64,
    at_phase_start: Counters,
    phases: Run,
}

/// These only grow, so a phase's share is a difference.
#[derive(Clone, Copy)]
struct Counters {
    manager_cpu: f64,
    api_server_cpu: f64,
    etcd_cpu: f64,
    admissions: f64,
    conversions: f64,
}

impl Counters {
    fn read(subject: &Subject, servers: [u32; 2], retired_cpu: f64) -> Self {
        let metrics = subject.site.kubectl("get --raw /metrics");
        // A series appears with its first call.
        let calls = |prefix| sum_of_series(&metrics, prefix).unwrap_or(0.0);
        let [api_server_cpu, etcd_cpu] = servers.map(cpu_seconds);
        Self {
            manager_cpu: retired_cpu + subject.processes().map(cpu_seconds).sum::<f64>(),
            api_server_cpu,
            etcd_cpu,
            admissions: calls("apiserver_admission_webhook_request_total{"),
            // apiserver_conversion_webhook_request_total also counts objects that had the right version, and needed no call.
            conversions: calls("apiserver_crd_conversion_webhook_duration_seconds_count{"),
        }
    }
}

fn cpu_seconds(process: u32) -> f64 {
    let stat = fs::read_to_string(format!("/proc/{process}/stat")).unwrap();
    let times = stat.rsplit_once(") ").unwrap().1.split(' ').skip(11).take(2);
    times.map(|ticks| ticks.parse::<f64>().unwrap()).sum::<f64>() / TICKS_PER_SECOND
}

fn mebibytes(process: u32, field: &str) -> f64 {
    kibibytes(process, field) as f64 / 1024.0
}

fn manager_mebibytes(subject: &Subject, field: &str) -> f64 {
    subject.processes().map(|process| mebibytes(process, field)).sum()
}

impl Meter {
    pub fn new(subject: &Subject, clusters: usize) -> Self {
        let tally = Arc::<Mutex<Tally>>::default();
        let (shared, tail) = (Arc::downgrade(&tally), Tail::of(&subject.site.cluster));
        std::thread::spawn(move || count(tail, &shared));
        report::print_row("phase", COLUMNS);
        let servers = ["kube-apiserver", "etcd"]
            .map(|name| subject.site.cluster.process(name).unwrap().try_into().unwrap());
        Self {
            tally,
            calm: LEAST_CALM.max(CALM_PER_CLUSTER.mul_f64(clusters as f64)),
            servers,
            retired_cpu: 0.0,
            retired_peak_mib: 0.0,
            at_phase_start: Counters::read(subject, servers, 0.0),
            began: Instant::now(),
            phases: Vec::new(),
        }
    }

    /// Call it before the manager is stopped.
    pub fn retire_processes(&mut self, subject: &Subject) {
        self.retired_cpu += subject.processes().map(cpu_seconds).sum::<f64>();
        self.retired_peak_mib = self.retired_peak_mib.max(manager_mebibytes(subject, "VmHWM"));
    }

    /// Its time ends here. Its costs run on until the manager has stopped writing.
    pub fn end_phase(&mut self, name: &'static str, subject: &Subject) {
        let (took, ended) = (self.began.elapsed().as_secs_f64(), Instant::now());
        while self.tally.lock().last.map_or(ended, |last| last.max(ended)).elapsed() < self.calm {
            sleep(Duration::from_millis(200));
        }
        let Tally { writes, dry_runs, .. } = std::mem::take(&mut *self.tally.lock());
        let (before, now) = (self.at_phase_start, Counters::read(subject, self.servers, self.retired_cpu));
        let [api_server_rss, etcd_rss] = self.servers.map(|process| mebibytes(process, "VmRSS"));
        let figures = [
            took,
            now.manager_cpu - before.manager_cpu,
            manager_mebibytes(subject, "VmRSS"),
            writes.values().sum::<usize>() as f64,
            dry_runs as f64,
            now.api_server_cpu - before.api_server_cpu,
            api_server_rss,
            now.etcd_cpu - before.etcd_cpu,
            etcd_rss,
            now.admissions - before.admissions,
            now.conversions - before.conversions,
        ];
        self.add_row(name, figures);
        let mut largest = Vec::from_iter(writes);
        largest.sort_by_key(|(_, count)| usize::MAX - count);
        largest.iter().take(12).for_each(|(write, count)| println!("{write:>64}{count:9}"));
        (self.began, self.at_phase_start) = (Instant::now(), now);
    }

    /// Adds the row of the whole run, which has the peaks of memory, and the sums of the rest.
    pub fn finish(mut self, subject: &Subject) -> Run {
        self.retire_processes(subject);
        let [api_server_peak, etcd_peak] = self.servers.map(|process| mebibytes(process, "VmHWM"));
        let whole = std::array::from_fn(|column| match COLUMNS[column] {
            "RSS/MiB" => self.retired_peak_mib,
            "API MiB" => api_server_peak,
            "etcd MiB" => etcd_peak,
            _ => self.phases.iter().map(|(_, figures)| figures[column]).sum(),
        });
        self.add_row("whole", whole);
        assert!(self.at_phase_start.admissions > 0.0, "the API server's metric of webhook calls is missing");
        self.phases
    }

    fn add_row(&mut self, name: &'static str, figures: Figures) {
        report::print_row(name, figures.map(report::number));
        self.phases.push((name, figures));
    }
}

fn count(mut tail: Tail, tally: &Weak<Mutex<Tally>>) {
    while let Some(tally) = tally.upgrade() {
        tail.events(MANAGERS).iter().for_each(|event| tally.lock().add(event));
        sleep(Duration::from_millis(200));
    }
}

impl Tally {
    fn add(&mut self, event: &Value) {
        if audit::is_dry_run(event) {
            self.dry_runs += 1;
        } else {
            let (verb, code) = (event["verb"].as_str().unwrap(), &event["responseStatus"]["code"]);
            *self.writes.entry(format!("{verb} {} {code}", audit::resource(event))).or_default() += 1;
        }
        self.last = Some(Instant::now());
    }
}
