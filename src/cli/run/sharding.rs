//! The flags that divide a fleet among shards.

use std::collections::HashSet;

use anyhow::{Context, Result, ensure};
use capstan_runtime::Shard;

use super::selection::ControllerName;

#[derive(clap::Args)]
pub(super) struct Sharding {
    /// A shard, and the label selector of its namespaces. Give this once for each shard. Without --shard, this manager
    /// is their coordinator: it runs only the controllers that concern the whole fleet.
    #[arg(long, value_name = "NAME:SELECTOR", conflicts_with = "namespace")]
    shard_selector: Vec<Shard>,
    /// Run as this shard. It needs only its own --shard-selector.
    #[arg(long, value_name = "NAME")]
    shard: Option<String>,
}

/// What part of the work this manager does.
pub(super) enum Role {
    Whole,
    Coordinator(Vec<Shard>),
    Shard(Shard),
}

impl Sharding {
    pub(super) fn role(&self, has_leader_election: bool) -> Result<Role> {
        let shards = &self.shard_selector;
        ensure!(shards.is_empty() || has_leader_election, "--shard-selector needs --leader-elect");
        let mut names: HashSet<&str> = HashSet::new();
        for shard in shards {
            ensure!(names.insert(&shard.name), "--shard-selector is given twice for shard {}", shard.name);
        }
        match &self.shard {
            Some(name) => {
                let own = shards.iter().find(|shard| shard.name == *name);
                Ok(Role::Shard(own.with_context(|| format!("shard {name} has no --shard-selector"))?.clone()))
            }
            None if shards.is_empty() => Ok(Role::Whole),
            None => Ok(Role::Coordinator(shards.clone())),
        }
    }
}

impl Role {
    pub(super) fn runs(&self, controller: ControllerName) -> bool {
        // The objects of these controllers serve Clusters in any namespace.
        let is_fleet_wide = matches!(
            controller,
            ControllerName::ClusterClass | ControllerName::RolloutPlan | ControllerName::ExtensionConfig
        );
        match self {
            Self::Whole => true,
            Self::Coordinator(_) => is_fleet_wide,
            Self::Shard(_) => !is_fleet_wide,
        }
    }
}
