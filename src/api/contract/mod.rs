//! Typed views of providers' objects, under contracts v1beta1 and v1beta2. No I/O.
//!
//! A provider's CRD says which contract it follows ([`ProviderKind`]). A [`Role`] names the fields that one kind of
//! reader needs, and knows where each contract keeps them.

mod definition;
mod external;
mod roles;
mod template;

pub use self::definition::{Contract, ProviderKind, Unusable};
pub use self::external::{ExternalLookup, ExternalObject, Fields, Role};
pub use self::roles::{BootstrapConfig, ControlPlane, InfraCluster, InfraMachine, InfraMachinePool, Whole};
pub use self::template::Template;
