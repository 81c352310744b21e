//! Whether each template that a class names is of a kind that suits its place.

use capstan_api::names::group;

use super::compatibility;
use crate::admission::field::{Field, quoted};
use crate::admission::findings::Findings;

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    InfrastructureCluster,
    ControlPlane,
    InfrastructureMachine,
    InfrastructurePool,
    Bootstrap,
}

impl Purpose {
    fn noun(self) -> &'static str {
        match self {
            Self::InfrastructureCluster => "an infrastructure cluster",
            Self::ControlPlane => "a control plane",
            Self::InfrastructureMachine => "an infrastructure machine",
            Self::InfrastructurePool => "an infrastructure machine pool",
            Self::Bootstrap => "a bootstrap config",
        }
    }

    /// Of the kinds that Capstan defines.
    fn known(api_group: &str, kind: &str) -> Option<Self> {
        match (api_group, kind) {
            (group::BOOTSTRAP, "KubeadmConfigTemplate") => Some(Self::Bootstrap),
            (group::CONTROL_PLANE, "ControlPlaneTemplate" | "KubeadmControlPlaneTemplate") => {
                Some(Self::ControlPlane)
            }
            _ => None,
        }
    }

    /// Nothing in a CRD says what a kind is for. Providers name theirs alike, but need not.
    fn by_convention(kind: &str) -> Option<Self> {
        let endings = [
            ("ClusterTemplate", Self::InfrastructureCluster),
            ("ControlPlaneTemplate", Self::ControlPlane),
            ("MachineTemplate", Self::InfrastructureMachine),
            ("MachinePoolTemplate", Self::InfrastructurePool),
            ("ConfigTemplate", Self::Bootstrap),
        ];
        endings.into_iter().find(|(ending, _)| kind.ends_with(ending)).map(|(_, purpose)| purpose)
    }
}

pub(super) fn validate(spec: &Field, found: &mut Findings) {
    validate_one(&spec.at("infrastructure"), Purpose::InfrastructureCluster, found);
    validate_one(&spec.at("controlPlane"), Purpose::ControlPlane, found);
    validate_one(&spec.at("controlPlane.machineInfrastructure"), Purpose::InfrastructureMachine, found);
    for (list, infrastructure) in [
        ("workers.machineDeployments", Purpose::InfrastructureMachine),
        ("workers.machinePools", Purpose::InfrastructurePool),
    ] {
        for class in spec.at(list).items() {
            validate_one(&class.at("bootstrap"), Purpose::Bootstrap, found);
            validate_one(&class.at("infrastructure"), infrastructure, found);
        }
    }
}

fn validate_one(user: &Field, needed: Purpose, found: &mut Findings) {
    let field = user.at("templateRef.kind");
    let Some(kind) = field.text() else { return };
    let api_group = compatibility::group(user.at("templateRef.apiVersion").text().unwrap_or_default());
    let (name, remedy) = (quoted(kind), format!("name the template of {}", needed.noun()));
    if kind.strip_suffix("Template").is_none_or(str::is_empty) {
        found.invalid(&field, format!("{name} is no template: use a kind that ends in Template"));
    } else if let Some(purpose) = Purpose::known(api_group, kind).filter(|it| *it != needed) {
        found.invalid(&field, format!("{name} makes {}: {remedy}", purpose.noun()));
    } else if let Some(purpose) = Purpose::by_convention(kind).filter(|it| *it != needed) {
        found.warn(&field, format!("{name} seems to make {}: {remedy}", purpose.noun()));
    }
}
