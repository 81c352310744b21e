//! The fields of each sort of external object, and where each contract keeps them.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{Contract, ContractFields, FieldReader};
use crate::{ApiEndpoint, FailureDomain, MachineAddress, VersionCount};

const PROVISIONED: &str = "status.initialization.provisioned";

/// The whole object, for callers that compare or copy it.
#[derive(Clone, Debug, PartialEq)]
pub struct WholeObject(pub Value);

impl ContractFields for WholeObject {
    const KEEPS_WHOLE_OBJECT: bool = true;

    fn read(fields: FieldReader<'_>) -> Result<Self, String> {
        Ok(Self(fields.object.clone()))
    }
}

/// For callers that need only the metadata.
impl ContractFields for () {
    fn read(_: FieldReader<'_>) -> Result<Self, String> {
        Ok(())
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct InfraCluster {
    pub is_provisioned: bool,
    pub endpoint: Option<ApiEndpoint>,
    /// In order of name.
    pub failure_domains: Vec<FailureDomain>,
}

impl ContractFields for InfraCluster {
    fn read(fields: FieldReader<'_>) -> Result<Self, String> {
        const PATH: &str = "status.failureDomains";
        let listed: Vec<Value> = match fields.contract {
            Contract::V1Beta2 => fields.at(PATH)?,
            Contract::V1Beta1 => {
                let by_name: BTreeMap<String, serde_json::Map<String, Value>> = fields.at(PATH)?;
                let named = by_name.into_iter().map(|(name, mut domain)| {
                    domain.insert("name".to_owned(), name.into());
                    Value::Object(domain)
                });
                named.collect()
            }
        };
        let mut failure_domains: Vec<FailureDomain> = serde_json::from_value(listed.into())
            .map_err(|_| format!("{PATH} does not have the contract's type"))?;
        failure_domains.retain(|domain| !domain.name.is_empty());
        failure_domains.sort_by(|a, b| a.name.cmp(&b.name));
        failure_domains.dedup_by(|a, b| a.name == b.name);
        for domain in &mut failure_domains {
            domain.control_plane.get_or_insert(false);
        }
        Ok(Self {
            is_provisioned: fields.by_contract("status.ready", PROVISIONED)?,
            endpoint: endpoint(fields)?,
            failure_domains,
        })
    }
}

/// The control-plane endpoint, once it is set. Until then, providers write an empty host and port 0.
fn endpoint(fields: FieldReader<'_>) -> Result<Option<ApiEndpoint>, String> {
    let host: Option<String> = fields.at("spec.controlPlaneEndpoint.host")?;
    let port: Option<i32> = fields.at("spec.controlPlaneEndpoint.port")?;
    Ok((host.is_some() && port > Some(0)).then_some(ApiEndpoint { host, port }))
}

#[derive(Clone, Debug, PartialEq)]
pub struct InfraMachine {
    pub is_provisioned: bool,
    pub provider_id: Option<String>,
    pub addresses: Vec<MachineAddress>,
    /// From the spec.
    pub requested_failure_domain: Option<String>,
    /// From the status.
    pub actual_failure_domain: Option<String>,
    pub is_interruptible: bool,
}

impl ContractFields for InfraMachine {
    fn read(fields: FieldReader<'_>) -> Result<Self, String> {
        // Addresses that a Machine's schema would refuse are left out, as one of them would fail the whole status
        // write.
        const TYPES: [&str; 5] = ["Hostname", "ExternalIP", "InternalIP", "ExternalDNS", "InternalDNS"];
        let addresses: Vec<Value> = fields.at("status.addresses")?;
        let addresses = addresses.into_iter().filter(|entry| {
            TYPES.iter().any(|known| entry["type"] == *known)
                && entry["address"].as_str().is_some_and(|address| (1..=256).contains(&address.len()))
        });
        Ok(Self {
            is_provisioned: fields.by_contract("status.ready", PROVISIONED)?,
            provider_id: fields.at("spec.providerID")?,
            addresses: addresses.filter_map(|entry| serde_json::from_value(entry).ok()).take(256).collect(),
            requested_failure_domain: fields.at("spec.failureDomain")?,
            actual_failure_domain: fields.at("status.failureDomain")?,
            is_interruptible: fields.at("status.interruptible")?,
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct InfraMachinePool {
    /// Unlike `is_provisioned` of a cluster or a machine, this can become false again.
    pub is_ready: bool,
    pub provider_ids: Vec<String>,
    pub replicas: Option<i32>,
    /// The kind of the pool's own machines, if it exposes them.
    pub machine_kind: Option<String>,
}

impl ContractFields for InfraMachinePool {
    fn read(fields: FieldReader<'_>) -> Result<Self, String> {
        // Upstream reads `status.ready` under both contracts, though it documents the new field for v1beta2.
        let is_ready = match fields.at("status.ready")? {
            Some(is_ready) => is_ready,
            None => fields.by_contract("status.ready", PROVISIONED)?,
        };
        Ok(Self {
            is_ready,
            provider_ids: fields.at("spec.providerIDList")?,
            replicas: fields.at("status.replicas")?,
            machine_kind: fields.at("status.infrastructureMachineKind")?,
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct BootstrapConfig {
    /// Set once the provider says that the Secret exists.
    pub data_secret_name: Option<String>,
}

impl ContractFields for BootstrapConfig {
    fn read(fields: FieldReader<'_>) -> Result<Self, String> {
        let is_created: bool =
            fields.by_contract("status.ready", "status.initialization.dataSecretCreated")?;
        Ok(Self {
            data_secret_name: fields.at::<Option<String>>("status.dataSecretName")?.filter(|_| is_created),
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct ControlPlane {
    pub is_initialized: bool,
    /// Whether the control plane is externally managed, and so has no Machines of its own.
    pub is_hosted: bool,
    pub endpoint: Option<ApiEndpoint>,
    pub desired_version: Option<String>,
    /// The versions that are running, oldest first.
    pub versions: Vec<VersionCount>,
    pub desired_replicas: Option<i32>,
    pub replicas: Option<i32>,
    pub ready_replicas: Option<i32>,
    pub available_replicas: Option<i32>,
    pub up_to_date_replicas: Option<i32>,
}

impl ContractFields for ControlPlane {
    fn read(fields: FieldReader<'_>) -> Result<Self, String> {
        let desired_replicas: Option<i32> = fields.at("spec.replicas")?;
        let replicas: Option<i32> = fields.at("status.replicas")?;
        let available_replicas = match fields.contract {
            Contract::V1Beta2 => fields.at("status.availableReplicas")?,
            // v1beta1 providers leave out counters that are zero. So a missing `unavailableReplicas` counts as 0, but
            // only if `replicas` is reported.
            Contract::V1Beta1 => {
                let unavailable: i32 = fields.at("status.unavailableReplicas")?;
                replicas.map(|replicas| replicas.saturating_sub(unavailable).max(0))
            }
        };
        let mut versions: Vec<VersionCount> = fields.at("status.versions")?;
        if versions.is_empty() {
            let oldest: Option<String> = fields.at("status.version")?;
            versions.extend(oldest.map(|version| VersionCount { version, replicas: None }));
        }
        Ok(Self {
            is_initialized: fields
                .by_contract("status.initialized", "status.initialization.controlPlaneInitialized")?,
            is_hosted: fields.at("status.externalManagedControlPlane")?,
            endpoint: endpoint(fields)?,
            desired_version: fields.at("spec.version")?,
            versions,
            desired_replicas,
            replicas,
            ready_replicas: fields.at("status.readyReplicas")?,
            available_replicas,
            up_to_date_replicas: fields.by_contract("status.updatedReplicas", "status.upToDateReplicas")?,
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::Contract::{V1Beta1, V1Beta2};
    use super::*;

    fn read<R: ContractFields>(contract: Contract, object: Value) -> Result<R, String> {
        R::read(FieldReader { contract, object: &object })
    }

    #[test]
    fn both_contracts_give_the_same_infrastructure_cluster() {
        let spec = json!({"controlPlaneEndpoint": {"host": "", "port": 0}});
        let old = json!({"ready": true, "failureDomains": {"b": {"controlPlane": true}, "a": {}}});
        let new = json!({
            "initialization": {"provisioned": true},
            "failureDomains": [{"name": "b", "controlPlane": true}, {"name": "a"}],
        });
        let old: InfraCluster = read(V1Beta1, json!({"spec": spec, "status": old})).unwrap();
        assert_eq!(read(V1Beta2, json!({"spec": spec, "status": new})), Ok(old.clone()));
        assert!(old.is_provisioned && old.endpoint.is_none());
        assert_eq!(
            json!(old.failure_domains),
            json!([{"name": "a", "controlPlane": false}, {"name": "b", "controlPlane": true}])
        );
    }

    #[test]
    fn the_other_contracts_field_is_not_read() {
        let object = json!({"status": {"ready": true}});
        assert!(!read::<InfraMachine>(V1Beta2, object.clone()).unwrap().is_provisioned);
        assert!(!read::<ControlPlane>(V1Beta1, object.clone()).unwrap().is_initialized);
        assert!(read::<InfraMachinePool>(V1Beta2, object).unwrap().is_ready);
    }

    #[test]
    fn a_field_of_the_wrong_type_is_named_but_not_quoted() {
        let error = read::<InfraMachine>(V1Beta1, json!({"status": {"ready": "hunter2"}})).unwrap_err();
        assert_eq!(error, "status.ready does not have the contract's type");
    }

    #[test]
    fn addresses_that_a_machine_cannot_hold_are_left_out() {
        let good = json!({"type": "InternalIP", "address": "192.0.2.1"});
        let addresses = json!([{"type": "ExternalIP", "address": ""}, {"type": "MAC", "address": "a"}, good]);
        let machine: InfraMachine = read(V1Beta2, json!({"status": {"addresses": addresses}})).unwrap();
        assert_eq!(json!(machine.addresses), json!([good]));
    }

    #[test]
    fn an_old_control_plane_is_never_more_available_than_it_has_replicas() {
        for (status, available) in [
            (json!({}), None),
            (json!({"replicas": 1, "unavailableReplicas": 1}), Some(0)),
            (json!({"replicas": 4, "unavailableReplicas": 1}), Some(3)),
        ] {
            let object = json!({"spec": {"replicas": 3}, "status": status});
            assert_eq!(read::<ControlPlane>(V1Beta1, object).unwrap().available_replicas, available);
        }
    }
}
