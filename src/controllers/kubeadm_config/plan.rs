//! Decides what a KubeadmConfig needs next.

use std::collections::BTreeMap;
use std::sync::Arc;

use capstan_api::bootstrap::{Discovery, KubeadmConfig};
use capstan_api::conditions::ObservedAt;
use capstan_api::names::condition;
use capstan_api::pki::SecretError;
use capstan_api::{Cluster, Machine, MetaExt, ObjectMeta, Timestamp};
use capstan_runtime::{Plan, Wait, WaitingFor};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};

use super::consumer::Consumer;
use super::token::{self, Lifetime, Token};
use super::{data, generate, lock, status};

pub struct Snapshot {
    pub config: Arc<KubeadmConfig>,
    pub consumer: Consumer,
    pub cluster: Arc<Cluster>,
    /// Of the Secret that is named after the config.
    pub data_metadata: Option<ObjectMeta>,
    /// Of the init lock, which stays until a second Machine joins. Read only for a control-plane Machine.
    pub lock_metadata: Option<ObjectMeta>,
    /// Read only if [`Self::may_generate`].
    pub sources: Sources,
    /// The Secret of the spec's token, or why the cluster cannot be asked. Read only if [`Self::manages_token`].
    pub token_secret: Result<Option<Secret>, Wait>,
    /// For the plan to use if it needs a new one.
    pub spare_token: Token,
    pub lifetime: Lifetime,
    pub now: Timestamp,
}

/// What bootstrap data is made from.
#[derive(Default)]
pub struct Sources {
    /// Certificates, the sources of files and passwords, and the data Secret itself, by name.
    pub secrets: BTreeMap<String, Arc<Secret>>,
    /// Read only if a file is a template.
    pub control_plane_version: Option<Result<String, Wait>>,
    pub lock: Option<Arc<ConfigMap>>,
    /// The Cluster's Machines. Read only by a candidate for `kubeadm init`.
    pub machines: Vec<Arc<Machine>>,
}

impl Snapshot {
    pub fn is_cluster_initialized(&self) -> bool {
        let status = &self.cluster.status;
        status.conditions.is_true(condition::CONTROL_PLANE_INITIALIZED)
            || status.initialization.control_plane_initialized == Some(true)
    }

    /// A host boots once, so a Machine's data never changes after it is published. A pool's hosts keep coming.
    pub fn may_generate(&self) -> bool {
        !self.is_leaving() && (self.consumer.is_pool || self.published().is_none())
    }

    pub fn manages_token(&self) -> bool {
        let has_token = self.discovery().bootstrap_token.token.is_some();
        let is_needed = match self.published() {
            None => !has_token,
            Some(users_own) if users_own != self.config.metadata.name() => false,
            Some(_) => self.consumer.is_pool || (has_token && self.consumer.awaits_nodes),
        };
        is_needed && self.discovery().file.is_none() && self.is_cluster_initialized() && !self.is_leaving()
    }

    pub fn token(&self) -> Option<Token> {
        Token::parse(self.discovery().bootstrap_token.token.as_ref()?)
    }

    /// The Secret whose data has been handed out.
    fn published(&self) -> Option<&str> {
        let status = &self.config.status;
        let is_created = status.initialization.data_secret_created == Some(true);
        status
            .data_secret_name
            .as_deref()
            .filter(|_| is_created)
            .or(self.consumer.data_secret_name.as_deref())
    }

    /// A pool whose hosts cannot join gets no new token, so the user's correction must not wait for one.
    fn is_edited(&self) -> bool {
        let observed = self.config.status.observed_generation;
        observed.is_some() && observed != self.config.metadata.generation
    }

    fn is_leaving(&self) -> bool {
        self.consumer.is_deleting || self.config.metadata.is_deleting()
    }

    fn discovery(&self) -> &Discovery {
        &self.config.spec.join_configuration.discovery
    }
}

/// Why data cannot be generated yet.
#[derive(Debug, thiserror::Error)]
pub enum Obstacle {
    #[error("Waiting for the Cluster's infrastructure to be provisioned")]
    Infrastructure,
    #[error("{0}")]
    ControlPlane(String),
    #[error(transparent)]
    Certificates(#[from] SecretError),
    #[error(transparent)]
    Render(#[from] capstan_bootstrap::Error),
    #[error(transparent)]
    Held(Wait),
}

impl Obstacle {
    fn waiting_for(&self) -> WaitingFor {
        match self {
            Self::Infrastructure => WaitingFor::Infrastructure,
            Self::ControlPlane(_) => WaitingFor::ControlPlane,
            Self::Render(capstan_bootstrap::Error::Invalid(_)) => WaitingFor::ValidSpec,
            Self::Certificates(_) | Self::Render(_) => WaitingFor::Secret,
            Self::Held(wait) => wait.reason,
        }
    }
}

pub fn plan(snapshot: &Snapshot) -> Plan<KubeadmConfig> {
    let mut plan = Plan::new(&*snapshot.config);
    if snapshot.is_leaving() {
        return plan;
    }
    let name = snapshot.config.metadata.name();
    let result = match snapshot.published() {
        None => first_data(snapshot, &mut plan).map(|()| name),
        Some(published) => {
            let has_rewritten = snapshot.manages_token() && keep_token_valid(snapshot, &mut plan);
            if published == name && !has_rewritten {
                plan.write(data::adopt(snapshot));
            }
            plan.write_independently(lock::update_owner(snapshot));
            Ok(published)
        }
    };
    if let Err(obstacle) = &result {
        plan.wait(obstacle.waiting_for(), obstacle);
    }
    status::report(
        &mut plan.object.status,
        &result,
        ObservedAt::new(&snapshot.config.metadata, snapshot.now),
    );
    plan
}

fn first_data(snapshot: &Snapshot, plan: &mut Plan<KubeadmConfig>) -> Result<(), Obstacle> {
    capstan_bootstrap::check_format(&snapshot.config.spec)?;
    if snapshot.cluster.status.initialization.infrastructure_provisioned != Some(true) {
        return Err(Obstacle::Infrastructure);
    }
    if snapshot.is_cluster_initialized() {
        generate::join(snapshot, snapshot.manages_token(), plan)?;
        plan.write(lock::release(snapshot));
    } else if snapshot.consumer.is_control_plane {
        generate::init(snapshot, plan)?;
    } else {
        return Err(Obstacle::ControlPlane("Waiting for the control plane to be initialized".to_owned()));
    }
    Ok(())
}

/// Extends the token while hosts may be using it, and otherwise replaces a pool's. Returns whether it planned new data.
fn keep_token_valid(snapshot: &Snapshot, plan: &mut Plan<KubeadmConfig>) -> bool {
    let Snapshot { consumer, lifetime, now, .. } = snapshot;
    let live = match &snapshot.token_secret {
        Ok(live) => live.as_ref(),
        Err(outage) => {
            plan.wait(outage.reason, outage);
            return false;
        }
    };
    let expiry = live.and_then(token::expiry);

    if consumer.is_pool {
        let replace_at = expiry.filter(|_| !consumer.awaits_nodes).map(|expiry| lifetime.replace_at(expiry));
        let needs_token = live.is_none() || replace_at.is_some_and(|due| due <= *now);
        let has_token = snapshot.token().is_some_and(|token| data::holds(snapshot, &token));
        if needs_token || !has_token || snapshot.is_edited() {
            // Where new data cannot be made, the old data's token is extended below, so that the pool can still grow.
            let Err(obstacle) = generate::join(snapshot, needs_token, plan) else { return true };
            plan.wait(obstacle.waiting_for(), &obstacle);
            plan.warning_event("DataNotRenewed", obstacle.to_string());
        } else if let Some(due) = replace_at {
            plan.requeue_at(due);
            return false;
        }
    }

    match (live, expiry) {
        // Making it again would undo a revocation, and would revive every old token after a restore.
        (None, _) => {
            plan.wait(WaitingFor::Node, "The bootstrap token no longer exists, so it cannot be extended")
        }
        (Some(_), None) => {}
        (Some(_), Some(expiry)) if *now < lifetime.extend_at(expiry) => {
            plan.requeue_at(lifetime.extend_at(expiry))
        }
        (Some(live), Some(_)) => {
            let expiry = lifetime.expiry(*now);
            plan.write(token::extend(live, expiry));
            plan.requeue_at(lifetime.extend_at(expiry));
        }
    }
    false
}

#[cfg(test)]
mod tests;
