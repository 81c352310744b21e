//! Holds each change to a seed's Machines against what its user has asked for.

mod deployment;
mod group;

use capstan_api::names::label;
use serde_json::Value;

use self::deployment::DeploymentJudge;
use self::group::GroupJudge;
use super::setup::{CLUSTERS, Setup};

pub struct Judge {
    pub clusters: [ClusterJudge; 2],
    setup: Setup,
    /// The second cluster's rollout is allowed once the first has no outdated worker.
    is_second_wave_waiting: bool,
}

#[derive(Debug)]
pub struct ClusterJudge {
    pub workers: DeploymentJudge,
    pub control_plane: GroupJudge,
    pub pool: GroupJudge,
}

pub fn cluster_of(machine: &Value) -> usize {
    CLUSTERS.iter().position(|name| machine["metadata"]["labels"][label::CLUSTER_NAME] == *name).unwrap()
}

impl Judge {
    pub fn new(setup: Setup) -> Self {
        let clusters = setup.bounds.map(|(surge, unavailable)| ClusterJudge {
            workers: DeploymentJudge::new(surge, unavailable),
            control_plane: GroupJudge::default(),
            pool: GroupJudge::default(),
        });
        Self { clusters, setup, is_second_wave_waiting: false }
    }

    /// This is called before the edit is made, or before the window opens.
    pub fn allow_rollout(&mut self) {
        self.clusters[0].allow_rollout(self.setup);
        self.is_second_wave_waiting = self.setup.has_waves;
        if !self.setup.has_waves {
            self.clusters[1].allow_rollout(self.setup);
        }
    }

    pub fn stored(&mut self, machine: &Value, has_booted: bool) {
        let (metadata, cluster) = (&machine["metadata"], &mut self.clusters[cluster_of(machine)]);
        let name = metadata["name"].as_str().unwrap();
        if metadata["labels"][label::CONTROL_PLANE].is_string() {
            cluster.control_plane.stored(name, machine);
        } else if metadata["labels"][label::POOL_NAME].is_string() {
            cluster.pool.stored(name, machine);
        } else {
            cluster.workers.stored(machine, has_booted);
        }
        self.follow_waves();
    }

    pub fn deleted(&mut self, name: &str) {
        let has = |machines: Vec<String>| machines.iter().any(|own| own == name);
        for ClusterJudge { workers, control_plane, pool } in &mut self.clusters {
            if has(workers.machines()) {
                workers.deleted(name);
            }
            for group in [control_plane, pool].into_iter().filter(|group| has(group.machines())) {
                group.deleted(name);
            }
        }
        self.follow_waves();
    }

    fn follow_waves(&mut self) {
        if self.is_second_wave_waiting && !self.clusters[0].workers.has_outdated_machines() {
            self.is_second_wave_waiting = false;
            self.clusters[1].allow_rollout(self.setup);
        }
    }

    /// Whether all that has been allowed is done. Only the hosts show whether a control plane has been rolled out.
    pub fn is_done(&self) -> bool {
        let is_done =
            |it: &ClusterJudge| it.workers.is_done() && it.control_plane.is_done() && it.pool.is_done();
        !self.is_second_wave_waiting && self.clusters.iter().all(is_done)
    }

    /// Withdraws all that has been allowed.
    pub fn rest(&mut self) {
        for cluster in &mut self.clusters {
            cluster.workers.rest();
            cluster.control_plane.rest();
            cluster.pool.rest();
        }
    }

    pub fn machine_count(&self) -> usize {
        let count = |it: &ClusterJudge| {
            it.workers.machines().len() + it.control_plane.machines().len() + it.pool.machines().len()
        };
        self.clusters.iter().map(count).sum()
    }

    pub fn breaches(&self) -> Vec<String> {
        let lists = self
            .clusters
            .iter()
            .flat_map(|it| [&it.workers.breaches, &it.control_plane.breaches, &it.pool.breaches]);
        lists.flatten().cloned().collect()
    }
}

impl ClusterJudge {
    fn allow_rollout(&mut self, setup: Setup) {
        self.workers.allow_rollout(setup.updates_in_place);
        if setup.has_control_plane_machines {
            self.control_plane.allow_rollout(self.control_plane.replicas);
        }
    }

    pub fn allow_deletion(&mut self) {
        self.workers.allow_deletion();
        self.control_plane.allow_deletion();
        self.pool.allow_deletion();
    }
}
