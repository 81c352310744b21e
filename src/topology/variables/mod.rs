//! Defaults and checks a Cluster's variables against their definitions.

use crate::api::cluster_class::ClusterClassSpec;
use crate::api::topology::{Topology, Variable};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{path}: {message}")]
pub struct Fault {
    /// From the root of the object, such as `spec.topology.variables[proxy].value.port`.
    pub path: String,
    pub message: String,
}

/// The topology with its variables' defaults. `previous` is the one that it is to replace.
pub fn resolve(
    class: &ClusterClassSpec,
    topology: &Topology,
    _previous: Option<&Topology>,
) -> Result<Topology, Vec<Fault>> {
    let (mut resolved, mut faults) = (topology.clone(), Vec::new());
    for definition in &class.variables {
        let name = definition.name.clone();
        match definition.terms.schema.open_api.default.clone() {
            _ if topology.variables.iter().any(|given| given.name == name) => {}
            Some(value) => resolved.variables.push(Variable { name, value }),
            None if definition.terms.required => faults.push(Fault {
                path: format!("spec.topology.variables[{name}]"),
                message: "is required".to_owned(),
            }),
            None => {}
        }
    }
    if faults.is_empty() { Ok(resolved) } else { Err(faults) }
}
