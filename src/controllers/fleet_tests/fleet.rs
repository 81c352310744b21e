//! A model of a fleet: its user, its hosts, its topologies, and the parts of the Cluster controller that need a server.
//!
//! Each step is one reconcile, or a part of one. A revision's name is also that of its infrastructure template, and the hosts
//! of one whose name starts with `bad` never come up.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use capstan_api::fleet::{ClusterRecord, FleetPolicy, RolloutPlan};
use capstan_api::names::label;
use capstan_api::{Cluster, Key, Machine, MachineDeployment, MetaExt, SignedDuration, Time, Timestamp};
use capstan_fleet::policy::Policy;
use capstan_fleet::waves::{self, Health, Member, PlanState, Settings, Snapshot};
use capstan_runtime::Plan;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::json;

use super::checker::{self, Disruptions, History, SOAK, desired, in_service};
use crate::cluster::grants;
use crate::fixtures::{decode, patched};
use crate::machine_deployment::tests::world::{World, is_available, rolling_update, template};
use crate::machine_set::remediation::leaves_remediation_to_rollout;
use crate::shared::restrictions::Restrictions;

const STEPS: usize = 2500;
const WAVE_OF_CLUSTER: [usize; 4] = [0, 1, 1, 2];
const PROGRESS_DEADLINE: SignedDuration = SignedDuration::from_mins(45);
const MAX_AGE: &str = "150h";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Safeguard {
    Windows,
    Budget,
    WaveOrder,
    Soak,
    RemediationWhileWaiting,
}

struct Group {
    world: World,
    /// A plan that has been made and not yet sent, with the world that it was made from.
    in_flight: Option<(Plan<MachineDeployment>, World)>,
    disruptions: Disruptions,
}

struct Site {
    record: ClusterRecord,
    groups: Vec<Group>,
    node_creations: HashMap<String, Timestamp>,
    unhealthy: BTreeSet<String>,
    is_available: bool,
    history: History,
}

pub struct Fleet {
    random: StdRng,
    removed: Option<Safeguard>,
    now: Timestamp,
    cluster: Cluster,
    policy: Policy,
    budget: usize,
    plan: RolloutPlan,
    /// The class as Git has it, and every revision that it has been.
    revisions: Vec<String>,
    sites: Vec<Site>,
}

type Verdict = Result<(), String>;

impl Fleet {
    pub fn new(seed: u64, removed: Option<Safeguard>) -> Self {
        let mut random = StdRng::seed_from_u64(seed);
        let start = checker::second(checker::CLOCK_CHANGES[usize::from(seed % 2 == 1)]) - 30 * 3600;
        let (now, budget) = (Timestamp::from_second(start).unwrap(), random.random_range(1..=2));
        let mut policy = json!({"maintenance": checker::maintenance(), "budget": {"maxDisrupted": budget}});
        if random.random_bool(0.5) {
            policy["machineAge"] = json!({"max": MAX_AGE, "jitter": "75h"});
        }
        match removed {
            Some(Safeguard::Windows) => policy["maintenance"].take(),
            Some(Safeguard::Budget) => policy["budget"].take(),
            _ => json!(null),
        };
        let policy: FleetPolicy = decode(json!({"metadata": {"name": "policy"}, "spec": policy}));
        let soak =
            format!("{:#}", if removed == Some(Safeguard::Soak) { SignedDuration::ZERO } else { SOAK });
        let wave = |name: &str| json!({"name": name, "clusterSelector": {"matchLabels": {"ring": name}}, "soak": soak});
        let waves =
            json!([wave("canary"), patched(&wave("early"), &json!({"maxConcurrent": 2})), {"name": "rest"}]);
        let mut plan: RolloutPlan = decode(json!({"metadata": {"name": "plan"}, "spec": {"waves": waves}}));
        PlanState::starting_at("a", std::iter::empty()).store(&mut plan.metadata);

        let mut group = |number: u32| {
            let mut world = World::numbered(number, random.random_range(1..=3));
            let (surge, unavailable) = [(1, 0), (0, 1), (2, 1), (3, 0)][random.random_range(0..4)];
            world.edit(rolling_update(surge, unavailable));
            world.converge();
            Group { world, in_flight: None, disruptions: Disruptions::default() }
        };
        let sites = WAVE_OF_CLUSTER.map(|_| Site {
            record: decode(json!({"metadata": {"name": "demo", "namespace": "default"}})),
            groups: vec![group(1), group(2)],
            node_creations: HashMap::new(),
            unhealthy: BTreeSet::new(),
            is_available: true,
            history: History::default(),
        });
        let cluster = decode(json!({
            "metadata": {"name": "demo", "namespace": "default"},
            "spec": {"controlPlaneRef": {"name": "cp"}, "topology": {"version": "v1.34.3"}},
            "status": {"initialization": {"controlPlaneInitialized": true}},
        }));
        let (policy, revisions) = (Policy::combine([&policy]), vec!["a".to_owned()]);
        Self { random, removed, now, cluster, policy, budget, plan, revisions, sites: sites.into() }
    }

    pub fn run(mut self) -> Verdict {
        self.rest()?;
        for _ in 0..STEPS {
            let (site, group) =
                (self.random.random_range(0..self.sites.len()), self.random.random_range(0..2));
            match self.random.random_range(0..1000) {
                0..4 => self.edit_class(),
                4..10 => self.scale(site, group),
                10..18 => self.break_a_host(site, group),
                18..21 => self.sites[site].is_available ^= true,
                21..23 => self.plan.spec.resume = self.now.to_string(),
                23..25 => self.plan.spec.paused = self.random.random_bool(0.3),
                25..27 => self.now -= SignedDuration::from_mins(self.random.random_range(1..30)),
                27..40 => self.now += SignedDuration::from_hours(self.random.random_range(1..8)),
                40..140 => self.now += SignedDuration::from_mins(self.random.random_range(1..20)),
                140..150 => self.check_healing(site)?,
                150..220 => self.reconcile_plan(true)?,
                220..340 => self.reconcile_cluster(site),
                340..380 => self.reconcile_topology(site),
                380..700 => self.reconcile_deployment(site, group, true)?,
                700..870 => self.step_sets(site, group),
                _ => self.run_hosts(site, group),
            }
        }
        self.converge()
    }

    fn revision(&self) -> &str {
        self.revisions.last().unwrap()
    }

    fn edit_class(&mut self) {
        let number = self.revisions.len();
        let revision = match self.random.random_range(0..4) {
            0 => PlanState::of(&self.plan.metadata).unwrap().stable_revision,
            1 => format!("bad-{number}"),
            _ => format!("good-{number}"),
        };
        self.revisions.push(revision);
    }

    fn edit(world: &mut World, spec: serde_json::Value) {
        let before = world.deployment.spec.clone();
        world.edit(spec);
        let generation = world.deployment.metadata.generation.as_mut().unwrap();
        *generation += i64::from(before != world.deployment.spec);
    }

    fn scale(&mut self, site: usize, group: usize) {
        let Group { world, disruptions, .. } = &mut self.sites[site].groups[group];
        Self::edit(world, json!({"replicas": self.random.random_range(1..=4)}));
        disruptions.update(world);
        disruptions.is_scaling = true;
    }

    fn break_a_host(&mut self, site: usize, group: usize) {
        let Site { groups, unhealthy, .. } = &mut self.sites[site];
        let world = &mut groups[group].world;
        if let Some(at) = world.machines.iter().position(is_available) {
            world.set_health(at, false);
            unhealthy.insert(world.machines[at].metadata.name().to_owned());
        }
    }

    fn restrictions(&self, site: usize) -> Restrictions {
        let (plan, record) = (Arc::new(self.plan.clone()), Arc::new(self.sites[site].record.clone()));
        Restrictions::new(&self.cluster, self.policy.clone(), Some(plan), Some(record), self.now)
    }

    /// With `may_crash`, only some of the writes may be sent.
    fn reconcile_plan(&mut self, may_crash: bool) -> Verdict {
        let member = |(index, site): (usize, &Site)| {
            let admission = site.record.spec.admission.clone();
            let has_stalled = admission.as_ref().is_some_and(|it| {
                it.revision.starts_with("bad")
                    && self.now > it.admitted_at.as_ref().unwrap().0 + PROGRESS_DEADLINE
            });
            Member {
                key: Key::new("default", index.to_string()),
                wave: if self.removed == Some(Safeguard::WaveOrder) { 0 } else { WAVE_OF_CLUSTER[index] },
                version: "v1.34.3".to_owned(),
                health: if site.is_available { Health::Available } else { Health::NotAvailable },
                is_open: self.policy.check(&self.cluster.metadata, self.now).0.is_none(),
                trouble: has_stalled.then(|| "it has stalled".to_owned()),
                admission,
            }
        };
        let members = self.sites.iter().enumerate().map(member).collect();
        let stored = PlanState::of(&self.plan.metadata).unwrap();
        let (mut state, settings) = (stored.clone(), Settings::of(&self.plan.spec));
        state.set_revision(self.revision());
        let mut decision =
            waves::decide(Snapshot { settings: &settings, state, settling: None, members, now: self.now });
        if decision.state != stored {
            decision.state.store(&mut self.plan.metadata);
            return Ok(());
        }
        if may_crash && self.random.random_bool(0.2) {
            decision.updates.truncate(1);
        }
        for site in &mut self.sites {
            site.history.is_excused = !site.is_available;
        }
        for update in decision.updates {
            let (revision, wave) = (&update.admission.revision, WAVE_OF_CLUSTER[update.member]);
            let before = self.sites[update.member].record.spec.admission.as_ref().map(|it| &it.revision);
            if before.is_some_and(|before| before != revision) {
                let is_known = [&stored.stable_revision, &stored.previous_revision].contains(&revision);
                let histories = |wave: usize| {
                    let sites = self.sites.iter().zip(WAVE_OF_CLUSTER).filter(|(_, own)| *own == wave);
                    Vec::from_iter(sites.map(|(site, _)| &site.history))
                };
                if self.plan.spec.paused || !checker::is_open(self.now) {
                    return Err(format!(
                        "{revision} was admitted outside a window or while paused, at {}",
                        self.now
                    ));
                } else if !is_known {
                    checker::check_admission(revision, &Vec::from_iter((0..wave).map(histories)), self.now)?;
                }
                self.sites[update.member].history.finished.clear();
            }
            self.sites[update.member].record.spec.admission = Some(update.admission);
        }
        Ok(())
    }

    fn reconcile_topology(&mut self, site: usize) {
        let Site { record, groups, .. } = &mut self.sites[site];
        for group in groups {
            if let Some(admission) = &record.spec.admission {
                Self::edit(&mut group.world, template(&admission.revision));
            }
        }
    }

    fn is_converged(site: &Site, revision: &str) -> bool {
        site.groups.iter().all(|Group { world, .. }| {
            world.deployment.spec.set.template.spec.infrastructure_ref.name == revision
                && [world.machines.len(), world.made_from(revision).len(), in_service(world).len()]
                    == [desired(world); 3]
        })
    }

    fn reconcile_cluster(&mut self, index: usize) {
        let restrictions = self.restrictions(index);
        let site = &mut self.sites[index];
        let worlds = || site.groups.iter().map(|group| &group.world);
        let machines = Vec::from_iter(worlds().flat_map(|world| &world.machines).map(|machine| {
            let mut machine: Machine = machine.clone();
            machine.metadata.set_label(label::DEPLOYMENT_NAME, "any");
            Arc::new(machine)
        }));
        let inputs = grants::Inputs {
            cluster: &self.cluster,
            restrictions: &restrictions,
            deployments: &Vec::from_iter(worlds().map(|world| Arc::new(world.deployment.clone()))),
            sets: &Vec::from_iter(worlds().flat_map(|world| &world.sets).cloned().map(Arc::new)),
            pools: &[],
            machines: &machines,
            own_control_plane: None,
            node_creations: Some(&site.node_creations),
            is_reachable: site.is_available,
            now: self.now,
        };
        grants::update(&inputs, &mut site.record.spec);
        let revision = site.record.spec.admission.as_ref().map(|it| it.revision.clone()).unwrap_or_default();
        if site.is_available && Self::is_converged(site, &revision) {
            site.record.spec.admission.as_mut().unwrap().succeeded_at.get_or_insert(Time(self.now));
            site.history.finished.entry(revision).or_insert(self.now);
        }
    }

    /// With `may_lag`, the writes may be sent after other controllers have acted, or only in part.
    fn reconcile_deployment(&mut self, site: usize, index: usize, may_lag: bool) -> Verdict {
        let restrictions = self.restrictions(site);
        let groups = &mut self.sites[site].groups;
        let group = &mut groups[index];
        let (plan, read) = match group.in_flight.take() {
            Some(in_flight) => in_flight,
            None => {
                (group.world.restrictions, group.world.now) = (restrictions, self.now);
                let (plan, mut planned) = (group.world.plan(), group.world.clone());
                plan.writes().for_each(|write| planned.carry_out(write));
                if !checker::is_open(self.now) && checker::starts_a_disruption(&group.world, &planned) {
                    return Err(format!(
                        "a disruption started outside a window, at {}: {:?}",
                        self.now,
                        planned.sizes()
                    ));
                }
                if may_lag && self.random.random_bool(0.3) {
                    group.in_flight = Some((plan, group.world.clone()));
                    return Ok(());
                }
                (plan, group.world.clone())
            }
        };
        // The API server refuses a write to a set that has changed since it was read.
        if read.sets != group.world.sets || read.machines != group.world.machines {
            return Ok(());
        }
        let sent =
            if may_lag && self.random.random_bool(0.1) { self.random.random_range(0..2) } else { usize::MAX };
        plan.writes().take(sent).for_each(|write| group.world.carry_out(write));
        if sent == usize::MAX && read.deployment == group.world.deployment {
            group.world.deployment = plan.object;
        }
        let has_taken = group.disruptions.add(&read, &group.world);
        groups.iter_mut().for_each(|group| group.disruptions.update(&group.world));
        let disrupted: usize = groups.iter().map(|group| group.disruptions.count).sum();
        if has_taken && disrupted > self.budget {
            return Err(format!("{disrupted} Machines are disrupted, beyond the budget of {}", self.budget));
        }
        Ok(())
    }

    /// One whole reconcile of each set, with its remediation.
    fn step_sets(&mut self, site: usize, group: usize) {
        let Site { groups, unhealthy, .. } = &mut self.sites[site];
        let world = &mut groups[group].world;
        for at in 0..world.sets.len() {
            while !world.step_set(at) {}
            let mut set = world.sets[at].clone();
            if self.removed == Some(Safeguard::RemediationWhileWaiting) {
                set.metadata.remove_annotation(capstan_api::names::annotation::ROLLOUT_WAITING);
            }
            let own = Vec::from_iter(world.machines_of(&set).iter().map(|it| it.metadata.name().to_owned()));
            for name in own.iter().filter(|name| unhealthy.contains(*name)) {
                if !leaves_remediation_to_rollout(&set, &world.deployment) {
                    world.delete_machine(
                        world.machines.iter().position(|it| it.metadata.name() == name).unwrap(),
                    );
                }
            }
        }
    }

    fn run_hosts(&mut self, site: usize, group: usize) {
        let Site { groups, node_creations, .. } = &mut self.sites[site];
        let Group { world, disruptions, .. } = &mut groups[group];
        world.finish_deletions();
        for at in 0..world.machines.len() {
            let Machine { metadata, spec, status } = &mut world.machines[at];
            if status.node_ref.is_none() && !spec.infrastructure_ref.name.starts_with("bad") {
                status.node_ref = Some(decode(json!({"name": metadata.name()})));
                node_creations.insert(metadata.name().to_owned(), self.now);
                world.set_health(at, true);
            }
        }
        disruptions.update(world);
    }

    /// Runs one Cluster's controllers and hosts until nothing changes, with the clock stopped.
    fn rest_site(&mut self, site: usize) -> Verdict {
        let state = |site: &Site| {
            let groups = site
                .groups
                .iter()
                .map(|it| (it.world.sets.clone(), it.world.machines.clone(), it.in_flight.is_some()));
            (site.record.clone(), Vec::from_iter(groups))
        };
        let mut calm_rounds = 0;
        for _ in 0..300 {
            let before = state(&self.sites[site]);
            self.reconcile_topology(site);
            self.reconcile_cluster(site);
            for group in 0..2 {
                self.reconcile_deployment(site, group, false)?;
                self.step_sets(site, group);
                self.run_hosts(site, group);
            }
            calm_rounds = if before == state(&self.sites[site]) { calm_rounds + 1 } else { 0 };
            if calm_rounds == 2 {
                return Ok(());
            }
        }
        Err("a Cluster does not come to rest".to_owned())
    }

    fn rest(&mut self) -> Verdict {
        self.reconcile_plan(false)?;
        (0..self.sites.len()).try_for_each(|site| self.rest_site(site))
    }

    /// Outside a window, a Cluster must still replace its unhealthy Machines and reach its size.
    fn check_healing(&mut self, site: usize) -> Verdict {
        if checker::is_open(self.now) {
            return Ok(());
        }
        self.rest_site(site)?;
        let Site { groups, unhealthy, record, .. } = &self.sites[site];
        for Group { world, .. } in groups {
            if let Some(machine) = world.machines.iter().find(|it| unhealthy.contains(it.metadata.name())) {
                return Err(format!("Machine {} is not remediated", machine.metadata.name()));
            }
            let broken =
                world.machines.iter().filter(|it| it.spec.infrastructure_ref.name.starts_with("bad")).count();
            // A Machine that the rollout has added stays as a spare if the budget lets it displace no old one.
            let added = world.machines.len()
                - world.sets.iter().map(|set| world.machines_of(set).len()).max().unwrap();
            let surge = world.deployment.spec.rolling_update_bounds().unwrap().surge;
            let is_waiting_for_budget = record.spec.grants.iter().all(|grant| {
                !world.machines.iter().any(|it| it.metadata.name() == grant.machine && is_available(it))
            });
            let spare = if is_waiting_for_budget { added.min(surge) } else { 0 };
            if !(desired(world)..=desired(world) + broken + spare).contains(&world.machines.len()) {
                return Err(format!("{:?} replicas do not scale to {}", world.sizes(), desired(world)));
            }
        }
        Ok(())
    }

    /// With a good revision and nothing in its way, every Machine must get it.
    fn converge(&mut self) -> Verdict {
        self.revisions.push("good-at-last".to_owned());
        self.plan.spec.paused = false;
        self.sites.iter_mut().for_each(|site| site.is_available = true);
        for _ in 0..100 {
            self.rest()?;
            if self.sites.iter().all(|site| Self::is_converged(site, self.revision())) {
                return Ok(());
            }
            self.now += SignedDuration::from_hours(if checker::is_open(self.now) { 1 } else { 5 });
        }
        Err(format!(
            "the fleet does not converge: {:#?}",
            Vec::from_iter(self.sites.iter().map(|it| &it.record.spec))
        ))
    }
}
