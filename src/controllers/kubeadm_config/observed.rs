//! What one reconcile of a KubeadmConfig has read.

use std::collections::BTreeMap;
use std::sync::Arc;

use capstan_api::bootstrap::{Discovery, KubeadmConfig};
use capstan_api::names::{annotation, condition};
use capstan_api::{Cluster, Machine, MetaExt, ObjectMeta, Timestamp};
use capstan_bootstrap::restore::Source;
use capstan_runtime::Wait;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};

use super::config_owner::ConfigOwner;
use super::token::{Lifetime, Token};

pub struct Observed {
    pub config: Arc<KubeadmConfig>,
    pub config_owner: ConfigOwner,
    pub cluster: Arc<Cluster>,
    /// The metadata of the Secret that is named after the KubeadmConfig.
    pub data_metadata: Option<ObjectMeta>,
    /// The metadata of the init lock, which exists until a second Machine joins. It is read only for a control plane
    /// Machine.
    pub lock_metadata: Option<ObjectMeta>,
    /// These are read only if [`Self::may_generate`].
    pub sources: Sources,
    /// The Secret of the spec's bootstrap token, or why the workload cluster cannot be reached. It is read only if
    /// [`Self::manages_token`].
    pub token_secret: Result<Option<Secret>, Wait>,
    /// A random token, which the plan uses if it needs a new one.
    pub new_token: Token,
    pub lifetime: Lifetime,
    pub now: Timestamp,
}

/// The objects from which bootstrap data is generated.
#[derive(Default)]
pub struct Sources {
    /// Certificates, the sources of files and passwords, and the data Secret itself, by name.
    pub secrets: BTreeMap<String, Arc<Secret>>,
    /// This is read only if a file is a template.
    pub control_plane_version: Option<Result<String, Wait>>,
    pub lock: Option<Arc<ConfigMap>>,
    /// The Cluster's Machines. They are read only for a Machine that might run `kubeadm init`.
    pub machines: Vec<Arc<Machine>>,
    /// The snapshot to boot from. It is set only if the KubeadmConfig names an EtcdRestore, and that is waiting for this host.
    pub snapshot: Option<Source>,
}

impl Observed {
    pub fn is_cluster_initialized(&self) -> bool {
        let status = &self.cluster.status;
        status.conditions.is_true(condition::CONTROL_PLANE_INITIALIZED)
            || status.initialization.control_plane_initialized == Some(true)
    }

    /// Whether this reconcile may generate bootstrap data. A host boots once, so a Machine's data never changes after
    /// it is published. A MachinePool keeps adding hosts, so its data is renewed.
    pub fn may_generate(&self) -> bool {
        !self.is_deleting() && (self.config_owner.is_pool || self.published_secret().is_none())
    }

    /// Whether this reconcile may have to create, extend or replace a bootstrap token in the workload cluster.
    pub fn manages_token(&self) -> bool {
        let has_token = self.discovery().bootstrap_token.token.is_some();
        let is_needed = match self.published_secret() {
            None => !has_token,
            // The data is in a Secret that the user supplied.
            Some(name) if name != self.config.metadata.name() => false,
            Some(_) => self.config_owner.is_pool || (has_token && self.config_owner.awaits_nodes),
        };
        is_needed && self.discovery().file.is_none() && self.is_cluster_initialized() && !self.is_deleting()
    }

    /// The name of the EtcdRestore for which the control plane has created this KubeadmConfig.
    pub fn restore(&self) -> Option<&str> {
        self.config
            .metadata
            .annotation(annotation::ETCD_RESTORE)
            .filter(|_| self.config_owner.is_control_plane)
    }

    /// Whether the control plane has created this KubeadmConfig for a stage of a CertificateRotation.
    pub fn is_rotating(&self) -> bool {
        self.config.metadata.annotation(annotation::CERTIFICATES).is_some()
    }

    pub fn token(&self) -> Option<Token> {
        Token::parse(self.discovery().bootstrap_token.token.as_ref()?)
    }

    /// The name of the data Secret, once the KubeadmConfig's status or its owner's spec has it.
    pub fn published_secret(&self) -> Option<&str> {
        let status = &self.config.status;
        let is_created = status.initialization.data_secret_created == Some(true);
        status
            .data_secret_name
            .as_deref()
            .filter(|_| is_created)
            .or(self.config_owner.data_secret_name.as_deref())
    }

    /// Whether the spec has changed since the last reconcile. A MachinePool's data is then regenerated at once: a pool
    /// whose hosts cannot join gets no new token, so the user's correction must not wait for one.
    pub fn is_edited(&self) -> bool {
        let generation = self.config.status.observed_generation;
        generation.is_some() && generation != self.config.metadata.generation
    }

    pub fn is_deleting(&self) -> bool {
        self.config_owner.is_deleting || self.config.metadata.is_deleting()
    }

    pub fn discovery(&self) -> &Discovery {
        &self.config.spec.join_configuration.discovery
    }
}
