//! The Machine or MachinePool that owns a KubeadmConfig, and whose hosts boot from its data.

use std::sync::Arc;

use capstan_api::bootstrap::KubeadmConfig;
use capstan_api::names::label;
use capstan_api::{Machine, MachinePool, MetaExt, Resource};
use capstan_runtime::{View, Wait};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ConfigOwner {
    pub name: String,
    pub cluster_name: String,
    pub version: Option<String>,
    pub is_pool: bool,
    pub is_control_plane: bool,
    pub is_deleting: bool,
    /// Whether some host has no Node yet, and so may be booting from the data now.
    pub awaits_nodes: bool,
    /// The name of the data Secret that the owner has taken from this KubeadmConfig. It comes from the owner's spec, so
    /// it survives a restore.
    pub data_secret_name: Option<String>,
}

impl ConfigOwner {
    /// Returns `None` if no Machine or MachinePool uses the KubeadmConfig. Owners are looked up by name, because their
    /// UIDs are stale after a restore.
    pub async fn observe(view: &View, config: &KubeadmConfig) -> Result<Option<Self>, Wait> {
        let key = config.metadata.key();
        if let Some(owner) = config.metadata.owner_of_kind(&Machine::KIND) {
            return Ok(view.get(&key.sibling(&owner.name)).await?.as_deref().map(Self::of_machine));
        }
        let mut pools = Vec::new();
        for owner in config.metadata.owners().iter().filter(|owner| MachinePool::KIND.is_kind_of(owner)) {
            pools.extend(view.get(&key.sibling(&owner.name)).await?);
        }
        Ok(Self::of_pools(config, &pools))
    }

    fn of_machine(machine: &Machine) -> Self {
        Self {
            name: machine.metadata.name().to_owned(),
            cluster_name: machine.spec.cluster_name.clone(),
            version: machine.spec.version.clone(),
            is_pool: false,
            is_control_plane: machine.metadata.label(label::CONTROL_PLANE).is_some(),
            is_deleting: machine.metadata.is_deleting(),
            awaits_nodes: machine.status.node_ref.is_none(),
            data_secret_name: machine.spec.bootstrap.data_secret_name.clone().filter(|name| !name.is_empty()),
        }
    }

    /// Several MachinePools may share a KubeadmConfig, and one is chosen to represent them all. A pool that is not
    /// being deleted is preferred, and among those the controlling owner.
    fn of_pools(config: &KubeadmConfig, pools: &[Arc<MachinePool>]) -> Option<Self> {
        let name = config.metadata.name();
        let users = || {
            pools.iter().filter(|pool| {
                pool.spec.template.spec.bootstrap.config_ref.as_ref().is_none_or(|used| used.name == name)
            })
        };
        let controller = config.metadata.controller().map(|owner| owner.name.as_str());
        let chosen = users()
            .min_by_key(|pool| (pool.metadata.is_deleting(), Some(pool.metadata.name()) != controller))?;
        let lacks_nodes = |pool: &MachinePool| {
            pool.status.node_refs.len() < pool.desired_replicas().try_into().unwrap_or(0)
        };
        Some(Self {
            name: chosen.metadata.name().to_owned(),
            cluster_name: chosen.spec.cluster_name.clone(),
            version: chosen.spec.template.spec.version.clone(),
            is_pool: true,
            is_control_plane: false,
            is_deleting: chosen.metadata.is_deleting(),
            awaits_nodes: users().any(|pool| !pool.metadata.is_deleting() && lacks_nodes(pool)),
            // A pool that has just been pointed at this KubeadmConfig still names the Secret of its previous one.
            data_secret_name: users()
                .filter_map(|pool| pool.spec.template.spec.bootstrap.data_secret_name.clone())
                .find(|taken| taken == name),
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn pool(name: &str, config: &str, nodes: usize) -> MachinePool {
        let bootstrap = json!({"configRef": {"name": config}, "dataSecretName": "old"});
        let spec = json!({"replicas": 1, "template": {"spec": {"bootstrap": bootstrap}}});
        let status = json!({"nodeRefs": vec![json!({}); nodes]});
        from_value(json!({"metadata": {"name": name}, "spec": spec, "status": status})).unwrap()
    }

    fn config_owner<const N: usize>(pools: [MachinePool; N]) -> Option<ConfigOwner> {
        let owner = json!({"apiVersion": "", "kind": "", "uid": "", "name": "b", "controller": true});
        let config = from_value(json!({"metadata": {"name": "k", "ownerReferences": [owner]}})).unwrap();
        ConfigOwner::of_pools(&config, &pools.map(Arc::new))
    }

    #[test]
    fn a_shared_config_follows_its_controller_and_waits_for_every_pools_nodes() {
        let shared = config_owner([pool("a", "k", 0), pool("b", "k", 1)]).unwrap();
        assert_eq!((shared.name.as_str(), shared.awaits_nodes), ("b", true));

        let mut deleting = pool("b", "k", 0);
        deleting.metadata.deletion_timestamp = Some(capstan_api::Time(Default::default()));
        let shared = config_owner([pool("a", "k", 1), deleting]).unwrap();
        assert_eq!((shared.name.as_str(), shared.awaits_nodes, shared.is_deleting), ("a", false, false));
    }

    #[test]
    fn a_pool_that_changes_config_leaves_the_old_one_and_gets_new_data() {
        assert_eq!(config_owner([pool("b", "other", 1)]), None);
        assert_eq!(config_owner([pool("b", "k", 1)]).unwrap().data_secret_name, None);
    }
}
