//! IPAddressClaim and IPAddress, through which infrastructure providers get addresses from IPAM providers.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::conditions::Conditions;
use crate::crd::Crd;
use crate::health_check::ConditionsDeprecated;
use crate::names::{group, provider};
use crate::schema::{self, is_default};
use crate::{ObjectMeta, ObjectRef, resource};

/// Asks an IPAM provider for one address from a pool.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct IPAddressClaim {
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(with = "schema::ObjectMeta")]
    pub metadata: ObjectMeta,
    pub spec: IPAddressClaimSpec,
    #[serde(skip_serializing_if = "is_default")]
    pub status: IPAddressClaimStatus,
}

/// The request. It cannot be changed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct IPAddressClaimSpec {
    /// The Cluster, in the same namespace, that the address is for.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 63))]
    pub cluster_name: Option<String>,
    /// The pool to take the address from.
    pub pool_ref: ObjectRef,
}

/// The IPAM provider's answer.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct IPAddressClaimStatus {
    #[serde(skip_serializing_if = "is_default")]
    pub conditions: Conditions,
    /// The IPAddress that answers the claim.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address_ref: Option<NameRef>,
    #[serde(skip_serializing_if = "is_default")]
    pub deprecated: ConditionsDeprecated,
}

/// An address that an IPAM provider has handed out.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct IPAddress {
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(with = "schema::ObjectMeta")]
    pub metadata: ObjectMeta,
    pub spec: IPAddressSpec,
}

/// The address and its network. It cannot be changed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct IPAddressSpec {
    /// The IPAddressClaim that it answers.
    pub claim_ref: NameRef,
    /// The pool that it was taken from.
    pub pool_ref: ObjectRef,
    /// An IPv4 or IPv6 address, with no prefix length.
    #[schemars(length(min = 1, max = 39))]
    pub address: String,
    /// The network's prefix length, in bits.
    #[schemars(range(min = 0, max = 128))]
    pub prefix: i32,
    /// The address of the network's router.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 39))]
    pub gateway: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct NameRef {
    /// The object's name, in the same namespace.
    #[schemars(transform = schema::dns_subdomain)]
    pub name: String,
}

resource!(IPAddressClaim, group::IPAM, "v1beta2", "ipaddressclaims");
resource!(IPAddress, group::IPAM, "v1beta2", "ipaddresses");

pub(super) fn crds() -> Vec<Value> {
    let address = Crd::of::<IPAddress>(provider::CORE).column("Address", "string", ".spec.address");
    let with_pool = |crd: Crd| {
        crd.column("Pool Name", "string", ".spec.poolRef.name")
            .column("Pool Kind", "string", ".spec.poolRef.kind")
            .age_column()
            .build()
    };
    vec![with_pool(address), with_pool(Crd::of::<IPAddressClaim>(provider::CORE))]
}
