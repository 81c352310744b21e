//! Reads external objects, which are the objects of providers' kinds, under contracts v1beta1 and v1beta2. No I/O.
//!
//! A provider's CRD says which contract its kind follows: see [`ProviderKind`]. Each type that implements
//! [`ContractFields`], such as [`InfraMachine`], has the fields that the contract defines for one sort of object, and
//! reads them from where that contract keeps them. An [`ExternalObject`] adds what all external objects have, and an
//! [`ExternalLookup`] is the result of following a reference to one.

mod external;
mod fields;
mod provider_kind;
mod template;

pub use self::external::{ContractFields, ExternalLookup, ExternalObject, FieldReader};
pub use self::fields::{
    BootstrapConfig, ControlPlane, InfraCluster, InfraMachine, InfraMachinePool, WholeObject,
};
pub use self::provider_kind::{Contract, LookupError, ProviderKind};
pub use self::template::Template;
