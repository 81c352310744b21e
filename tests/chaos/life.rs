//! One seed: two clusters are created, rolled, healed and scaled in its order, and deleted.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::sleep;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use super::faults::Weather;
use super::judge::Judge;
use super::proxy::Proxy;
use super::records;
use super::site::Site;
use crate::simulator::{self, Change};
use crate::support::audit::Tail;
use crate::support::{Test, eventually, finished_workers};

/// Each is named after the bootstrap provider of its workers.
pub const CLUSTERS: [&str; 2] = ["scripted", "kubeadm"];
/// Timers that a storm can outlast.
const FLAGS: [&str; 7] = [
    "--reconcile-max-backoff=2s",
    "--remote-probe-interval=1s",
    "--remote-connection-grace-period=1s",
    "--remote-conditions-grace-period=3s",
    "--remediation-settle-time=500ms",
    "--remediation-min-backoff=1s",
    "--machine-first-status-delay=500ms",
];
/// The garbage collector can take a minute to find a restarted API server.
const PATIENCE: Duration = Duration::from_mins(4);
const CALM: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug)]
enum Step {
    Create,
    Roll,
    Break,
    Scale,
    Rest,
    Delete,
}

pub struct Life {
    site: Arc<Site>,
    test: Test,
    proxy: Arc<Proxy>,
    judges: Arc<Mutex<[Judge; 2]>>,
    dice: StdRng,
    audit: Tail,
    events: Vec<Value>,
    story: Vec<Step>,
    /// maxSurge and maxUnavailable.
    bounds: [(usize, usize); 2],
    size: u32,
    _tasks: [AbortOnDropHandle<()>; 2],
}

impl Life {
    pub fn begin(site: &Arc<Site>, seed: u64, restarts_api_server: bool) -> Self {
        let (audit, mut dice) = (Tail::of(&site.management), StdRng::seed_from_u64(!seed));
        let test = site.while_up(|| {
            let test = Test::prepare_in(&site.management, format!("seed-{seed}"), "*", &FLAGS);
            test.apply(include_str!("class.yaml"));
            test
        });
        let (proxy, listener) = Proxy::start(site, &test, Weather::new(seed, restarts_api_server));
        let bounds = CLUSTERS.map(|_| *[(1, 0), (0, 1), (1, 1), (2, 0)].choose(&mut dice).unwrap());
        let judges = Arc::new(Mutex::new(bounds.map(|(surge, unavailable)| Judge::new(surge, unavailable))));
        let witness = witness(site.clone(), proxy.clone(), judges.clone(), test.namespace.clone());
        let _tasks = [listener, AbortOnDropHandle::new(site.runtime.spawn(witness))];
        proxy.manager.lock().spawn();
        let (site, events, story) = (site.clone(), Vec::new(), Vec::new());
        Self { site, test, proxy, judges, dice, audit, events, story, bounds, size: 1, _tasks }
    }

    /// Returns the names of the faults that it met.
    pub fn live(mut self) -> Vec<String> {
        let (began, mut edits) = (Instant::now(), [Step::Roll, Step::Break, Step::Scale]);
        edits.shuffle(&mut self.dice);
        self.take(Step::Create);
        self.take(Step::Rest);
        for (position, edit) in edits.into_iter().enumerate() {
            self.take(edit);
            if position == edits.len() - 1 || self.dice.random_bool(0.5) {
                self.take(Step::Rest);
            }
        }
        self.assert_quiet();
        if self.dice.random_bool(0.3) {
            self.take(Step::Roll);
        }
        self.take(Step::Delete);

        let panics = self.proxy.manager.lock().errors().into_iter().filter(|line| line.contains("panicked"));
        assert_eq!(panics.collect::<Vec<String>>(), [""; 0]);
        let faults =
            Vec::from_iter(self.proxy.weather.lock().injected.iter().map(|fault| format!("{fault:?}")));
        println!("{} passed in {:.0?}, with {} faults", self.test.namespace, began.elapsed(), faults.len());
        faults
    }

    fn take(&mut self, step: Step) {
        self.story.push(step);
        if let Step::Rest = step {
            return self.rest();
        }
        self.proxy.weather.lock().start_storm();
        self.size += u32::from(matches!(step, Step::Roll));
        (0..CLUSTERS.len()).for_each(|cluster| self.edit(cluster, step));
        match step {
            Step::Delete => self.wait_for_census(&BTreeMap::new()),
            // The next edit may then fall anywhere in the work that this one starts.
            _ => sleep(Duration::from_secs(3).mul_f64(self.dice.random())),
        }
    }

    fn edit(&mut self, cluster: usize, step: Step) {
        let (name, (surge, unavailable)) = (CLUSTERS[cluster], self.bounds[cluster]);
        let mut judges = self.judges.lock();
        let judge = &mut judges[cluster];
        match step {
            Step::Create => judge.allow_scaling(self.dice.random_range(2..=3)),
            Step::Scale => judge.allow_scaling(*[1, 4].choose(&mut self.dice).unwrap()),
            Step::Roll => judge.allow_rollout(),
            Step::Break => {
                let workload = self.site.workload(&self.test.namespace, name).unwrap();
                let mut booted = judge.machines();
                booted.retain(|machine| workload.get("pods", machine).is_some());
                if let Some(machine) = booted.choose(&mut self.dice) {
                    judge.allow_repair(machine);
                    workload.break_down(machine);
                }
                return;
            }
            Step::Delete | Step::Rest => judge.allow_deletion(),
        }
        let strategy = json!({"type": "RollingUpdate", "rollingUpdate": {"maxSurge": surge, "maxUnavailable": unavailable}});
        let workers = json!({"class": name, "name": "main", "replicas": judge.replicas(), "rollout": {"strategy": strategy}});
        drop(judges);
        let topology = json!({
            "classRef": {"name": "standard"},
            "version": "v1.34.3",
            "variables": [{"name": "size", "value": self.size}],
            "workers": {"machineDeployments": [workers]},
        });
        self.site.while_up(|| match step {
            Step::Delete => self.test.delete(&format!("Cluster/{name}")),
            _ => self.test.apply(json!({
                "apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "Cluster", "metadata": {"name": name}, "spec": {"topology": topology},
            })),
        });
    }

    fn rest(&mut self) {
        self.wait(|life| {
            let is_done = life.judges.lock().iter().all(Judge::is_done);
            is_done.then_some(()).ok_or("the Machines that were asked for".to_owned())
        });
        self.proxy.weather.lock().end_storm();
        let replicas = self.judges.lock().each_ref().map(Judge::replicas);
        self.wait_for_census(&records::expected(replicas[0], replicas[1]));
        self.wait(|life| {
            CLUSTERS.iter().zip(replicas).try_for_each(|(name, replicas)| {
                let cluster = life.site.while_up(|| life.test.get(&format!("Cluster/{name}")));
                let is_finished = finished_workers(&cluster) == Some(replicas as u64);
                is_finished.then_some(()).ok_or_else(|| format!("a change to {:#}", cluster["status"]))
            })
        });
        self.judges.lock().iter_mut().for_each(Judge::rest);
    }

    /// Writes stop. Then neither an outage of the API server nor a restart of the manager causes one.
    fn assert_quiet(&mut self) {
        let mut last = (0, Instant::now());
        self.wait(|life| {
            // A manager that is kept out, or cannot see a cluster, may still have something to write.
            let can_act = life.proxy.manager.lock().get("/readyz").is_some() && life.are_clusters_in_sight();
            let writes = life.test.writes();
            if writes.len() != last.0 || !can_act {
                last = (writes.len(), Instant::now());
            }
            (last.1.elapsed() > CALM)
                .then_some(())
                .ok_or_else(|| format!("an end to writes, after {:?}", writes.last()))
        });
        // Long enough for each watch to try again, and fail.
        self.proxy.close_for(CALM);
        self.wait_until_ready();
        self.site.while_up(|| self.proxy.manager.lock().restart());
        self.wait_until_ready();
        assert_eq!(self.test.writes()[last.0..], [""; 0], "a fleet at rest was written to");
    }

    fn are_clusters_in_sight(&self) -> bool {
        let workloads = CLUSTERS.map(|name| self.site.workload(&self.test.namespace, name));
        workloads.iter().flatten().all(|workload| !*workload.is_cut_off.borrow())
    }

    /// And for long enough to act on what it has read.
    fn wait_until_ready(&self) {
        self.site.while_up(|| {
            eventually(|| self.proxy.manager.lock().get("/readyz").ok_or("its caches".to_owned()))
        });
        sleep(CALM / 2);
    }

    fn wait_for_census(&mut self, expected: &BTreeMap<&str, usize>) {
        self.wait(|life| {
            let machines: usize = life.judges.lock().iter().map(|judge| judge.machines().len()).sum();
            if machines != expected.get("Machine").copied().unwrap_or_default() {
                return Err(format!("another number of Machines than {machines}"));
            }
            let found = life.site.while_up(|| records::census(&life.test));
            if found != *expected {
                sleep(POLL * 3);
            }
            (found == *expected).then_some(()).ok_or_else(|| format!("{expected:?} in place of {found:?}"))
        });
    }

    fn read_audit_log(&mut self) {
        self.events.extend(self.audit.events(&format!(r#""namespace":"{}""#, self.test.namespace)));
    }

    /// Fails at the first breach.
    fn wait(&mut self, mut attempt: impl FnMut(&Self) -> Result<(), String>) {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let result = attempt(self);
            self.read_audit_log();
            let mut breaches = records::breaches(&self.events);
            breaches.extend(self.judges.lock().iter().flat_map(|judge| judge.breaches.clone()));
            assert!(breaches.is_empty(), "{breaches:#?}");
            let Err(awaited) = result else { return };
            assert!(Instant::now() < deadline, "timed out waiting for {awaited}");
            sleep(POLL);
        }
    }
}

async fn witness(site: Arc<Site>, proxy: Arc<Proxy>, judges: Arc<Mutex<[Judge; 2]>>, namespace: String) {
    let name = |machine: &Value| machine["metadata"]["name"].as_str().unwrap().to_owned();
    let cluster = |machine: &Value| CLUSTERS.iter().position(|it| name(machine).starts_with(it)).unwrap();
    let machines = format!("/apis/cluster.x-k8s.io/v1beta2/namespaces/{namespace}/machines");
    // A workload cluster goes only after its Machines, which this watch may hear of later.
    let has_booted = |machine: &Value| {
        let workload = site.workload(&namespace, CLUSTERS[cluster(machine)]);
        workload.is_none_or(|workload| workload.has_ever_booted(&name(machine)))
    };
    simulator::follow(&site.client, &machines, |change| match change {
        Change::Stored(machine) => judges.lock()[cluster(&machine)].stored(&machine, has_booted(&machine)),
        Change::Deleted(machine) => judges.lock()[cluster(&machine)].deleted(&name(&machine)),
        Change::Listed => proxy.restarts_seen.store(site.restarts(), Ordering::Relaxed),
    })
    .await
}

impl Drop for Life {
    fn drop(&mut self) {
        self.proxy.weather.lock().end_storm();
        self.read_audit_log();
        let mut manager = self.proxy.manager.lock();
        manager.kill();
        if std::thread::panicking() {
            let (seed, log) = (&self.test.namespace, manager.log());
            let file = format!("{}/{seed}.json", env!("CARGO_TARGET_TMPDIR"));
            let lines = log.iter().chain(&self.events).map(|line| format!("{line}\n"));
            std::fs::write(&file, lines.collect::<String>()).unwrap();
            eprintln!(
                "{seed} failed in {:?}, with bounds {:?}. Its log and audit events: {file}",
                self.story, self.bounds
            );
        }
    }
}
