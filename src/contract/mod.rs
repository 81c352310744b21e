//! Typed views of providers' objects, under contracts v1beta1 and v1beta2. No I/O.
//!
//! A provider's CRD says which contract it follows ([`ProviderKind`]). A [`Role`] names the fields that one kind of
//! reader needs, and knows where each contract keeps them.

mod definition;
mod provided;
mod roles;
mod template;

pub use definition::{Contract, Definition, ProviderKind, Unusable};
pub use provided::{Fields, Provided, Referent, Role};
pub use roles::{BootstrapConfig, ControlPlane, InfraCluster, InfraMachine, InfraMachinePool, Whole};
pub use template::Template;
