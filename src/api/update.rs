//! Decides whether an existing Machine is up to date, can be updated in place, or has to be replaced.

use crate::{MachineSpec, MachineTemplate, version};

/// Each list names the fields that differ, as messages and `capstan plan` show them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Update {
    Unchanged,
    /// The fields can be changed on the existing Machine.
    InPlace(Vec<&'static str>),
    /// The Machine has to be replaced. Fields that could have changed in place are not listed.
    Replace(Vec<&'static str>),
}

impl Update {
    /// Compares the template that a Machine was made from with the desired template.
    pub fn between(current: &MachineTemplate, desired: &MachineTemplate) -> Self {
        let (from, to) = (&current.spec, &desired.spec);
        let needing_replacement = changed([
            ("version", !is_same_version(from, to)),
            ("bootstrap", from.bootstrap != to.bootstrap),
            ("infrastructureRef", from.infrastructure_ref != to.infrastructure_ref),
            ("failureDomain", from.failure_domain != to.failure_domain),
        ]);
        let in_place = changed([
            ("metadata", current.metadata != desired.metadata),
            ("minReadySeconds", from.min_ready_seconds != to.min_ready_seconds),
            ("readinessGates", from.readiness_gates != to.readiness_gates),
            ("deletion", from.deletion != to.deletion),
            ("taints", from.taints != to.taints),
        ]);
        Self::of(needing_replacement, in_place)
    }

    /// Takes the changed fields that need a replacement, and those that can be changed in place.
    pub fn of(needing_replacement: Vec<&'static str>, in_place: Vec<&'static str>) -> Self {
        if !needing_replacement.is_empty() {
            Self::Replace(needing_replacement)
        } else if !in_place.is_empty() {
            Self::InPlace(in_place)
        } else {
            Self::Unchanged
        }
    }

    /// Adds one more field that needs a replacement.
    pub fn replacing(self, field: &'static str) -> Self {
        Self::Replace([self.replaced_fields(), &[field]].concat())
    }

    pub fn needs_replacement(&self) -> bool {
        matches!(self, Self::Replace(_))
    }

    /// The fields for which the Machine has to be replaced, if any.
    pub fn replaced_fields(&self) -> &[&'static str] {
        match self {
            Self::Replace(fields) => fields,
            Self::Unchanged | Self::InPlace(_) => &[],
        }
    }
}

fn changed<const N: usize>(fields: [(&'static str, bool); N]) -> Vec<&'static str> {
    fields.into_iter().filter(|(_, differs)| *differs).map(|(field, _)| field).collect()
}

/// `1.34.0` and `v1.34.0` are the same version.
fn is_same_version(a: &MachineSpec, b: &MachineSpec) -> bool {
    let normalized = |spec: &MachineSpec| {
        spec.version.as_ref().map(|text| version::normalized(text).unwrap_or_else(|| text.clone()))
    };
    normalized(a) == normalized(b)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_change_is_made_in_place_unless_a_field_needs_a_new_host() {
        let template = |spec| serde_json::from_value::<MachineTemplate>(json!({"spec": spec})).unwrap();
        let current = template(json!({"version": "v1.34.0"}));
        for (desired, update) in [
            (json!({"version": "1.34.0"}), Update::Unchanged),
            (json!({"version": "v1.34.0", "minReadySeconds": 5}), Update::InPlace(vec!["minReadySeconds"])),
            (json!({"version": "v1.35.0", "minReadySeconds": 5}), Update::Replace(vec!["version"])),
        ] {
            assert_eq!(Update::between(&current, &template(desired)), update);
        }
    }
}
