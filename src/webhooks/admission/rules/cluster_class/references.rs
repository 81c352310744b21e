//! Checks that each template reference in a ClusterClass names a kind that suits its field.

use capstan_api::names::group;

use super::compatibility;
use crate::admission::field::{Field, quoted};
use crate::admission::findings::Findings;

/// What kind of object a template describes.
#[derive(Clone, Copy, PartialEq)]
enum TemplatePurpose {
    InfrastructureCluster,
    ControlPlane,
    InfrastructureMachine,
    InfrastructurePool,
    Bootstrap,
}

impl TemplatePurpose {
    fn noun(self) -> &'static str {
        match self {
            Self::InfrastructureCluster => "an infrastructure cluster",
            Self::ControlPlane => "a control plane",
            Self::InfrastructureMachine => "an infrastructure machine",
            Self::InfrastructurePool => "an infrastructure machine pool",
            Self::Bootstrap => "a bootstrap config",
        }
    }

    /// The purpose of a kind that Capstan itself defines.
    fn known(api_group: &str, kind: &str) -> Option<Self> {
        match (api_group, kind) {
            (group::BOOTSTRAP, "KubeadmConfigTemplate") => Some(Self::Bootstrap),
            (group::CONTROL_PLANE, "ControlPlaneTemplate" | "KubeadmControlPlaneTemplate") => {
                Some(Self::ControlPlane)
            }
            _ => None,
        }
    }

    /// Guesses the purpose from the kind's name, because a CRD does not state it. Providers usually follow this
    /// convention but need not, so a mismatch is only a warning.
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

pub(super) fn validate(spec: &Field, findings: &mut Findings) {
    validate_one(&spec.at("infrastructure"), TemplatePurpose::InfrastructureCluster, findings);
    validate_one(&spec.at("controlPlane"), TemplatePurpose::ControlPlane, findings);
    validate_one(
        &spec.at("controlPlane.machineInfrastructure"),
        TemplatePurpose::InfrastructureMachine,
        findings,
    );
    for (list, infrastructure) in [
        ("workers.machineDeployments", TemplatePurpose::InfrastructureMachine),
        ("workers.machinePools", TemplatePurpose::InfrastructurePool),
    ] {
        for class in spec.at(list).items() {
            validate_one(&class.at("bootstrap"), TemplatePurpose::Bootstrap, findings);
            validate_one(&class.at("infrastructure"), infrastructure, findings);
        }
    }
}

fn validate_one(parent: &Field, needed: TemplatePurpose, findings: &mut Findings) {
    let field = parent.at("templateRef.kind");
    let Some(kind) = field.text() else { return };
    let api_group = compatibility::group(parent.at("templateRef.apiVersion").text().unwrap_or_default());
    let (name, remedy) = (quoted(kind), format!("name the template of {}", needed.noun()));
    if kind.strip_suffix("Template").is_none_or(str::is_empty) {
        findings.invalid(&field, format!("{name} is not a template: use a kind that ends in Template"));
    } else if let Some(purpose) = TemplatePurpose::known(api_group, kind).filter(|it| *it != needed) {
        findings.invalid(&field, format!("{name} makes {}: {remedy}", purpose.noun()));
    } else if let Some(purpose) = TemplatePurpose::by_convention(kind).filter(|it| *it != needed) {
        findings.warn(&field, format!("{name} seems to make {}: {remedy}", purpose.noun()));
    }
}
