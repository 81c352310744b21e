//! IPAddressClaim and IPAddress, through which infrastructure providers get addresses from IPAM providers.

use serde_json::Value;

use super::conditions::Conditions;
use super::health_check::ConditionsDeprecated;
use super::names::{group, provider};
use super::schema::{Crd, object};
use super::{ObjectMeta, ObjectRef};
use crate::resource;

object! {
    /// Asks an IPAM provider for one address from a pool.
    pub struct IPAddressClaim {
        metadata: ObjectMeta,
        required spec: IPAddressClaimSpec,
        status: IPAddressClaimStatus,
    }

    /// The request. It cannot be changed.
    pub struct IPAddressClaimSpec {
        /// The Cluster, in the same namespace, that the address is for.
        cluster_name: Option<String> [len(1, 63)],
        /// The pool to take the address from.
        required pool_ref: ObjectRef,
    }

    /// The IPAM provider's answer.
    pub struct IPAddressClaimStatus [non_empty] {
        conditions: Conditions,
        /// The IPAddress that answers the claim.
        address_ref: Option<NameRef>,
        deprecated: ConditionsDeprecated,
    }

    /// An address that an IPAM provider has handed out.
    pub struct IPAddress {
        metadata: ObjectMeta,
        required spec: IPAddressSpec,
    }

    /// The address and its network. It cannot be changed.
    pub struct IPAddressSpec {
        /// The IPAddressClaim that it answers.
        required claim_ref: NameRef,
        /// The pool that it was taken from.
        required pool_ref: ObjectRef,
        /// An IPv4 or IPv6 address, with no prefix length.
        required address: String [len(1, 39)],
        /// The network's prefix length, in bits.
        required prefix: i32 [range(0, 128)],
        /// The address of the network's router.
        gateway: Option<String> [len(1, 39)],
    }

    pub struct NameRef {
        /// The object's name, in the same namespace.
        required name: String [dns_subdomain],
    }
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
