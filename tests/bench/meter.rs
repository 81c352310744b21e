//! What the manager costs: CPU and memory from the kernel, and writes from the API server's audit log.

use std::collections::BTreeMap;
use std::fs;
use std::sync::{Arc, Weak};
use std::thread::sleep;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde_json::Value;

use super::subject::Subject;
use crate::support::audit::{self, Tail};

/// A phase's late writes are its own. Cluster API makes some 15 s after their cause.
const LEAST_CALM: Duration = Duration::from_secs(20);
/// A large fleet takes longer than that to list, and the API server to convert its last changes.
const CALM_PER_CLUSTER: Duration = Duration::from_millis(150);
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
    /// The manager's CPU seconds at the start of the phase, and those of its earlier processes.
    cpu: (f64, f64),
    peak_mib: f64,
    writes: usize,
}

fn cpu_seconds(process: u32) -> f64 {
    let stat = fs::read_to_string(format!("/proc/{process}/stat")).unwrap();
    let times = stat.rsplit_once(") ").unwrap().1.split(' ').skip(11).take(2);
    times.map(|ticks| ticks.parse::<f64>().unwrap()).sum::<f64>() / TICKS_PER_SECOND
}

fn mebibytes(process: u32, field: &str) -> f64 {
    let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    let value = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    value.trim().trim_end_matches(" kB").parse::<f64>().unwrap() / 1024.0
}

impl Meter {
    pub fn new(subject: &Subject, clusters: usize) -> Self {
        let tally = Arc::<Mutex<Tally>>::default();
        let (shared, tail) = (Arc::downgrade(&tally), Tail::of(&subject.site.cluster));
        std::thread::spawn(move || count(tail, &shared));
        println!(
            "{:17}{:>8}{:>8}{:>9}{:>9}{:>9}",
            "phase", "time/s", "CPU/s", "RSS/MiB", "writes", "dry runs"
        );
        Self {
            tally,
            calm: LEAST_CALM.max(CALM_PER_CLUSTER.mul_f64(clusters as f64)),
            began: Instant::now(),
            cpu: (cpu_seconds(subject.process()), 0.0),
            peak_mib: 0.0,
            writes: 0,
        }
    }

    /// Call it before the process ends.
    pub fn retire_process(&mut self, subject: &Subject) {
        self.cpu.1 += cpu_seconds(subject.process());
        self.peak_mib = self.peak_mib.max(mebibytes(subject.process(), "VmHWM:"));
    }

    /// Its time ends here. Its costs run on until the manager has stopped writing.
    pub fn end_phase(&mut self, name: &str, subject: &Subject) {
        let (took, ended) = (self.began.elapsed().as_secs_f64(), Instant::now());
        while self.tally.lock().last.map_or(ended, |last| last.max(ended)).elapsed() < self.calm {
            sleep(Duration::from_millis(200));
        }
        let Tally { writes, dry_runs, .. } = std::mem::take(&mut *self.tally.lock());
        let (cpu, count) = (self.cpu.1 + cpu_seconds(subject.process()), writes.values().sum::<usize>());
        let (used, rss) = (cpu - self.cpu.0, mebibytes(subject.process(), "VmRSS:"));
        println!("{name:17}{took:8.1}{used:8.1}{rss:9.0}{count:9}{dry_runs:9}");
        let mut largest = Vec::from_iter(writes);
        largest.sort_by_key(|(_, count)| usize::MAX - count);
        largest.iter().take(12).for_each(|(write, count)| println!("{write:>42}{count:9}"));
        (self.began, self.cpu.0, self.writes) = (Instant::now(), cpu, self.writes + count);
    }

    pub fn sum_up(mut self, subject: &Subject) {
        self.retire_process(subject);
        println!(
            "In all: {:.1} s of CPU, a peak RSS of {:.0} MiB, {} writes.",
            self.cpu.1, self.peak_mib, self.writes
        );
    }
}

fn count(mut tail: Tail, tally: &Weak<Mutex<Tally>>) {
    while let Some(tally) = tally.upgrade() {
        tail.events(&audit::accounts_of("capi-system")).iter().for_each(|event| tally.lock().add(event));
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
