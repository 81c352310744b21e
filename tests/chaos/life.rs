//! One seed: two clusters are created, rolled, healed and scaled in its order, and deleted.

use std::collections::{BTreeMap, BTreeSet};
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
use super::judge::{self, Judge};
use super::proxy::Proxy;
use super::records;
use super::setup::{self, CLUSTERS, Setup};
use super::site::Site;
use crate::simulator::{self, Change};
use crate::support::audit::Tail;
use crate::support::{
    Periodic, Test, condition, extension, finished_workers, pending_work, sum_of_series, webhooks,
};

/// The garbage collector can take a minute to find a restarted API server.
const PATIENCE: Duration = Duration::from_mins(4);
const CALM: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Step {
    Create,
    Roll,
    Break,
    Scale,
    OpenWindow,
    Rest,
    Delete,
}

pub struct Life {
    /// Starts a manager again that has lost its Lease.
    kubelet: Option<Periodic>,
    site: Arc<Site>,
    setup: Setup,
    test: Test,
    proxy: Arc<Proxy>,
    extension: Option<Arc<extension::Server>>,
    judge: Arc<Mutex<Judge>>,
    dice: StdRng,
    audit: Tail,
    events: Vec<Value>,
    story: Vec<Step>,
    /// How many rollouts have been asked for.
    revision: u32,
    _tasks: Vec<AbortOnDropHandle<()>>,
}

impl Life {
    pub fn begin(site: &Arc<Site>, seed: u64, restarts_api_server: bool) -> Self {
        let (audit, dice, setup) =
            (Tail::of(&site.management), StdRng::seed_from_u64(!seed), Setup::of(seed));
        let (test, extension) = site.while_up(|| install(site, setup, format!("seed-{seed}")));
        let (weather, weak) =
            (Weather::new(seed, restarts_api_server), extension.as_ref().map(Arc::downgrade));
        let (proxy, mut _tasks) = Proxy::start(site, &test, setup, weather, weak.unwrap_or_default());
        let judge = Arc::new(Mutex::new(Judge::new(setup)));
        let witness = witness(site.clone(), proxy.clone(), judge.clone(), test.namespace.clone());
        _tasks.push(AbortOnDropHandle::new(site.runtime.spawn(witness)));
        proxy.managers.iter().for_each(|manager| manager.lock().spawn());
        let kubelet = setup.has_two_managers.then(|| {
            let proxy = proxy.clone();
            Periodic::start(POLL, move || proxy.managers.iter().for_each(|it| it.lock().respawn_if_exited()))
        });
        let (site, events, story) = (site.clone(), Vec::new(), Vec::new());
        Self {
            kubelet,
            site,
            setup,
            test,
            proxy,
            extension,
            judge,
            dice,
            audit,
            events,
            story,
            revision: 0,
            _tasks,
        }
    }

    /// Returns the names of the faults that it met, and of the features that it used.
    pub fn live(mut self) -> Vec<String> {
        let (began, mut edits) = (Instant::now(), [Step::Roll, Step::Break, Step::Scale]);
        edits.shuffle(&mut self.dice);
        self.take(Step::Create);
        self.take(Step::Rest);
        for (position, edit) in edits.into_iter().enumerate() {
            self.take(edit);
            if position == edits.len() - 1 || self.dice.random_bool(0.5) {
                if self.revision > 0 && self.is_window_closed() {
                    self.take(Step::OpenWindow);
                }
                self.take(Step::Rest);
            }
        }
        self.assert_quiet();
        if self.dice.random_bool(0.3) {
            self.take(Step::Roll);
        }
        self.take(Step::Delete);

        let errors = self.proxy.managers.iter().flat_map(|manager| manager.lock().errors());
        assert_eq!(Vec::from_iter(errors.filter(|line| line.contains("panicked"))), [""; 0]);
        let faults =
            Vec::from_iter(self.proxy.weather.lock().injected.iter().map(|fault| format!("{fault:?}")));
        println!("{} passed in {:.0?}, with {} faults", self.test.namespace, began.elapsed(), faults.len());
        let features = self.setup.features().into_iter().filter(|(_, is_used)| *is_used);
        faults.into_iter().chain(features.map(|(name, _)| name.to_owned())).collect()
    }

    fn take(&mut self, step: Step) {
        match step {
            // Neither scaling nor remediation waits for the window.
            Step::OpenWindow => self.wait_for_judge(),
            // From here on, hosts go without a drain and etcd ends.
            Step::Delete => self.wait(|_| Ok(())),
            _ => {}
        }
        self.story.push(step);
        if step != Step::Rest {
            self.proxy.weather.lock().start_storm();
        }
        match step {
            Step::Create | Step::Scale => self.scale(step == Step::Create),
            Step::Roll => self.roll(),
            Step::Break => self.break_hosts(),
            Step::OpenWindow => {
                self.judge.lock().allow_rollout();
                self.apply([setup::policy(&self.test.namespace, true)]);
            }
            Step::Rest => return self.rest(),
            Step::Delete => return self.delete(),
        }
        // The next edit may then fall anywhere in the work that this one starts.
        sleep(Duration::from_secs(3).mul_f64(self.dice.random()));
    }

    fn is_window_closed(&self) -> bool {
        self.setup.has_window && !self.story.contains(&Step::OpenWindow)
    }

    fn apply(&self, objects: impl IntoIterator<Item = Value>) {
        self.site.while_up(|| objects.into_iter().for_each(|object| self.test.apply(object)));
    }

    fn apply_clusters(&self) {
        let revision = if self.setup.has_waves { 0 } else { self.revision };
        let sizes = self.judge.lock().clusters.each_ref().map(|it| (it.workers.replicas(), it.pool.replicas));
        let manifest = |(index, (workers, pool))| {
            self.setup.cluster(&self.test.namespace, index, revision, workers, pool)
        };
        self.apply(sizes.into_iter().enumerate().map(manifest));
    }

    fn scale(&mut self, is_creation: bool) {
        let (workers, pool) = if is_creation { (&[2, 3], &[2][..]) } else { (&[1, 4], &[0, 1, 3][..]) };
        for (index, cluster) in self.judge.lock().clusters.iter_mut().enumerate() {
            cluster.workers.allow_scaling(*workers.choose(&mut self.dice).unwrap());
            if is_creation {
                cluster.control_plane.allow_scaling(self.setup.control_plane_replicas(index));
            }
            if self.setup.has_pool && index == 0 {
                cluster.pool.allow_scaling(*pool.choose(&mut self.dice).unwrap());
            }
        }
        self.apply_clusters();
    }

    fn roll(&mut self) {
        self.revision += 1;
        if !self.is_window_closed() {
            self.judge.lock().allow_rollout();
        }
        if self.setup.has_waves {
            self.apply(self.setup.class(&self.test.namespace, self.revision).pop());
        } else {
            self.apply_clusters();
        }
    }

    /// One in each group, except in a control plane that would lose its quorum.
    fn break_hosts(&mut self) {
        for (cluster, name) in self.judge.lock().clusters.iter_mut().zip(CLUSTERS) {
            let workload = self.site.workload(&self.test.namespace, name).unwrap();
            let mut pick = |mut machines: Vec<String>| {
                machines.retain(|machine| workload.get("pods", machine).is_some());
                machines.choose(&mut self.dice).cloned()
            };
            let worker = pick(cluster.workers.machines()).inspect(|it| cluster.workers.allow_repair(it));
            let pool_host = pick(cluster.pool.machines()).inspect(|it| cluster.pool.allow_repair(it, 1));
            let member =
                pick(cluster.control_plane.machines()).filter(|_| cluster.control_plane.replicas >= 3);
            member.iter().for_each(|it| cluster.control_plane.allow_repair(it, 0));
            [worker, pool_host, member].iter().flatten().for_each(|host| workload.break_down(host));
        }
    }

    fn delete(&mut self) {
        self.judge.lock().clusters.iter_mut().for_each(judge::ClusterJudge::allow_deletion);
        let policy = if self.setup.deletes_in_foreground { "Foreground" } else { "Background" };
        for name in CLUSTERS {
            let (path, options) =
                (self.test.path(&format!("Cluster/{name}")), json!({"propagationPolicy": policy}));
            self.site
                .while_up(|| self.site.management.request("DELETE", &path, "application/json", &options))
                .unwrap();
        }
        self.wait_for_census(&BTreeMap::new());
    }

    fn wait_for_judge(&mut self) {
        self.wait(|life| {
            let judge = life.judge.lock();
            judge
                .is_done()
                .then_some(())
                .ok_or_else(|| format!("the Machines that were asked for: {:?}", judge.clusters))
        });
    }

    fn rest(&mut self) {
        self.wait_for_judge();
        self.wait(|life| {
            let revisions =
                life.site.while_up(|| records::revisions(&life.test, life.setup.updates_in_place));
            let is_reached = revisions == BTreeSet::from([life.revision.to_string()]);
            is_reached.then_some(()).ok_or(format!("revision {} in place of {revisions:?}", life.revision))
        });
        self.proxy.weather.lock().end_storm();
        let expected = records::expected(&self.judge.lock(), self.setup.has_pool);
        self.wait_for_census(&expected);
        let workers =
            self.judge.lock().clusters.each_ref().map(|it| it.workers.replicas() + it.pool.replicas);
        self.wait(|life| {
            CLUSTERS.iter().zip(workers).try_for_each(|(name, workers)| {
                let cluster = life.site.while_up(|| life.test.get(&format!("Cluster/{name}")));
                let is_finished = finished_workers(&cluster) == Some(workers as u64)
                    && condition(&cluster, "Converged")["status"] == "True";
                is_finished.then_some(()).ok_or_else(|| format!("a change to {:#}", cluster["status"]))
            })
        });
        self.wait_for_judge();
        self.judge.lock().rest();
    }

    /// Writes stop. Then neither an outage of the API server nor a restart of the managers causes one.
    fn assert_quiet(&mut self) {
        let mut last = (0, Instant::now());
        self.wait(|life| {
            // A manager that is kept out, or cannot see a cluster, may still have something to write.
            let (can_act, writes) = (life.proxy.can_managers_act() && life.is_idle(), life.writes());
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
        for manager in &self.proxy.managers {
            let mut manager = manager.lock();
            manager.kill();
            manager.spawn();
        }
        self.wait_until_ready();
        assert_eq!(self.writes()[last.0..], [""; 0], "a fleet at rest was written to");
    }

    /// Those to Leases never end.
    fn writes(&self) -> Vec<String> {
        self.test.writes().into_iter().filter(|write| !write.contains(" leases ")).collect()
    }

    /// Whether each group of controllers has a leader, which has nothing to do.
    fn is_idle(&self) -> bool {
        let pages =
            Vec::from_iter(self.proxy.managers.iter().filter_map(|manager| manager.lock().get("/metrics")));
        let leads: f64 =
            pages.iter().filter_map(|page| sum_of_series(page, "leader_election_master_status")).sum();
        (!self.setup.has_two_managers || leads >= 3.0)
            && pages.iter().all(|page| pending_work(page).is_empty())
    }

    /// And for long enough to act on what they have read.
    fn wait_until_ready(&mut self) {
        self.wait(|life| {
            (life.proxy.can_managers_act() && life.is_idle()).then_some(()).ok_or("its caches".to_owned())
        });
        sleep(CALM / 2);
    }

    fn wait_for_census(&mut self, expected: &BTreeMap<&str, usize>) {
        self.wait(|life| {
            let machines = life.judge.lock().machine_count();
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
        let events = self.audit.events(&format!(r#""namespace":"{}""#, self.test.namespace));
        self.events.extend(events.into_iter().filter(|event| event["objectRef"]["resource"] != "leases"));
    }

    /// What the simulator has seen happen to the hosts of clusters that are to live on.
    fn harm_to_hosts(&self) -> Vec<String> {
        let mut breaches = Vec::new();
        for name in CLUSTERS.iter().filter(|_| !self.story.contains(&Step::Delete)) {
            let Some(workload) = self.site.workload(&self.test.namespace, name) else { continue };
            breaches
                .extend(workload.undrained_hosts().iter().map(|host| format!("{host} went without a drain")));
            if workload.etcd.get().is_some_and(|etcd| etcd.lock().has_lost_quorum) {
                breaches.push(format!("the etcd of {name} has lost its quorum"));
            }
        }
        breaches
    }

    /// Fails at the first breach.
    fn wait(&mut self, mut attempt: impl FnMut(&Self) -> Result<(), String>) {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let result = attempt(self);
            self.read_audit_log();
            let breaches =
                [records::breaches(&self.events), self.judge.lock().breaches(), self.harm_to_hosts()]
                    .concat();
            assert!(breaches.is_empty(), "{breaches:#?}");
            let Err(awaited) = result else { return };
            assert!(Instant::now() < deadline, "timed out waiting for {awaited}");
            sleep(POLL);
        }
    }
}

/// Applies all that is there before the Clusters are.
fn install(site: &Site, setup: Setup, namespace: String) -> (Test, Option<Arc<extension::Server>>) {
    let mut test = Test::prepare_in(&site.management, namespace.clone(), "*,-extensionconfig", &[]);
    test.manager.flags.extend(setup.flags(&namespace));
    webhooks::send_to_standby(&test);
    let extension = setup.has_extension.then(|| {
        let server = extension::Server::start(&test, &json!({"timeoutSeconds": 2}), extension::plain_tls);
        test.apply(server.manifest());
        test.wait_condition(&server.config, "Discovered", "True");
        Arc::new(server)
    });
    let optional = [
        setup.has_pool.then(setup::pool_health_check),
        setup.has_window.then(|| setup::policy(&namespace, false)),
        setup.has_waves.then(setup::plan),
    ];
    setup
        .class(&namespace, 0)
        .into_iter()
        .chain(optional.into_iter().flatten())
        .for_each(|object| test.apply(object));
    (test, extension)
}

async fn witness(site: Arc<Site>, proxy: Arc<Proxy>, judge: Arc<Mutex<Judge>>, namespace: String) {
    let name = |machine: &Value| machine["metadata"]["name"].as_str().unwrap().to_owned();
    let machines = format!("/apis/cluster.x-k8s.io/v1beta2/namespaces/{namespace}/machines");
    // A workload cluster goes only after its Machines, which this watch may hear of later.
    let has_booted = |machine: &Value| {
        let workload = site.workload(&namespace, CLUSTERS[judge::cluster_of(machine)]);
        workload.is_none_or(|workload| workload.has_ever_booted(&name(machine)))
    };
    simulator::follow(&site.client, &machines, |change| match change {
        Change::Stored(machine) => judge.lock().stored(&machine, has_booted(&machine)),
        Change::Deleted(machine) => judge.lock().deleted(&name(&machine)),
        Change::Listed => proxy.restarts_seen.store(site.restarts(), Ordering::Relaxed),
    })
    .await
}

impl Drop for Life {
    fn drop(&mut self) {
        self.proxy.weather.lock().end_storm();
        self.kubelet = None;
        self.read_audit_log();
        self.proxy.managers.iter().for_each(|manager| manager.lock().kill());
        let seed = &self.test.namespace;
        if std::thread::panicking() {
            let logs = Vec::from_iter(self.proxy.managers.iter().flat_map(|manager| manager.lock().log()));
            let file = format!("{}/{seed}.json", env!("CARGO_TARGET_TMPDIR"));
            let lines = logs.iter().chain(&self.events).map(|line| format!("{line}\n"));
            std::fs::write(&file, lines.collect::<String>()).unwrap();
            eprintln!(
                "{seed} failed in {:?}, with {:?}. Its logs and audit events: {file}",
                self.story, self.setup
            );
            return;
        }
        // These have no namespace, so every later seed's managers would read them.
        let policy = self.setup.has_window.then(|| format!("FleetPolicy/{seed}"));
        for object in policy.iter().chain(self.extension.iter().map(|extension| &extension.config)) {
            self.site.while_up(|| self.test.delete(object));
        }
    }
}
