//! The MachineSet preflight checks, which tell whether a new worker Machine could join the cluster now.

use capstan_api::bootstrap::KubeadmConfigTemplate;
use capstan_api::conditions::ConditionState;
use capstan_api::contract::{ControlPlane, ExternalLookup, ExternalObject};
use capstan_api::names::{annotation, condition};
use capstan_api::version::{self, MAX_KUBELET_LAG, parse_tolerant};
use capstan_api::{Cluster, MachineSpec, MetaExt, ObjectMeta, Resource};
use capstan_runtime::{Wait, WaitingFor};

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The checks that must pass before a MachineSet adds or replaces a Machine: All, or some of ControlPlaneIsStable,
    /// KubernetesVersionSkew, KubeadmVersionSkew and ControlPlaneVersionSkew.
    #[arg(long, default_value = "All", value_delimiter = ',', value_parser = Check::parse, value_name = "LIST")]
    machineset_preflight_checks: Vec<&'static [Check]>,
}

impl Options {
    /// The checks to run. There are none if the MachineSetPreflightChecks feature gate is off.
    pub fn checks(&self, is_feature_enabled: bool) -> Vec<Check> {
        if is_feature_enabled { self.machineset_preflight_checks.concat() } else { Vec::new() }
    }
}

/// A Machine that a MachineSet or a MachineDeployment would create, with what the checks need to know about it.
pub(crate) struct ProposedMachine<'a> {
    pub spec: &'a MachineSpec,
    /// The metadata of the MachineSet or MachineDeployment.
    pub parent: &'a ObjectMeta,
    pub bootstrap_template: Option<&'a ObjectMeta>,
    pub cluster: Option<&'a Cluster>,
    /// If this is `None`, every check passes.
    pub control_plane: Option<&'a ExternalLookup<ControlPlane>>,
    /// The checks that the manager's flags enable.
    pub checks: &'a [Check],
}

/// Users write the names of these variants in a flag and in an annotation, so the names must not change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Check {
    ControlPlaneIsStable,
    KubernetesVersionSkew,
    KubeadmVersionSkew,
    ControlPlaneVersionSkew,
}

impl Check {
    pub(crate) const ALL: &[Self] = &[
        Self::ControlPlaneIsStable,
        Self::KubernetesVersionSkew,
        Self::KubeadmVersionSkew,
        Self::ControlPlaneVersionSkew,
    ];

    /// The checks that one entry of a comma-separated list stands for.
    pub(crate) fn parse(text: &str) -> Result<&'static [Self], &'static str> {
        match text.trim() {
            "" => Ok(&[]),
            "All" => Ok(Self::ALL),
            name => (Self::ALL.iter().find(|check| format!("{check:?}") == name))
                .map(std::slice::from_ref)
                .ok_or("no preflight check has this name"),
        }
    }
}

pub(crate) fn check(proposed: &ProposedMachine<'_>) -> Result<(), Wait> {
    let checks: Vec<Check> = enabled(proposed).collect();
    if checks.is_empty() {
        return Ok(());
    }
    let mut failures: Vec<String> = Vec::new();
    match proposed.control_plane {
        None => {}
        Some(ExternalLookup::Absent(kind, key)) => {
            failures.push(format!("{} {} does not exist", kind.name, key.name))
        }
        Some(ExternalLookup::Unusable(cause)) => failures.push(cause.message.clone()),
        Some(ExternalLookup::Found(control_plane)) => {
            for check in checks {
                if let Err(problem) = run(check, proposed, control_plane) {
                    failures.push(format!("{problem} (\"{check:?}\" preflight check failed)"));
                }
            }
        }
    }
    if failures.is_empty() { Ok(()) } else { Err(Wait::new(WaitingFor::ControlPlane, failures.join("; "))) }
}

/// Leaves out the checks that the skip annotation lists. The parent's annotation takes precedence over the bootstrap
/// template's.
fn enabled(proposed: &ProposedMachine<'_>) -> impl Iterator<Item = Check> {
    let mut lists = [proposed.parent].into_iter().chain(proposed.bootstrap_template);
    let list = lists.find_map(|metadata| {
        metadata.annotation(annotation::SKIP_PREFLIGHT_CHECKS).filter(|list| !list.is_empty())
    });
    let skipped: Vec<&Check> = list.unwrap_or_default().split(',').flat_map(Check::parse).flatten().collect();
    Check::ALL
        .iter()
        .filter(move |check| proposed.checks.contains(check) && !skipped.contains(check))
        .copied()
}

fn run(
    check: Check,
    proposed: &ProposedMachine<'_>,
    control_plane: &ExternalObject<ControlPlane>,
) -> Result<(), String> {
    // A hosted control plane may have no version to compare with.
    let Some(declared) = &control_plane.fields.desired_version else { return Ok(()) };
    let (title, template) = (control_plane.title(), proposed.spec);
    let waiting_at = version_while_waiting(control_plane, template);
    let desired = waiting_at.unwrap_or(declared);
    let cluster = proposed.cluster;
    let topology = cluster.and_then(|cluster| cluster.spec.topology.as_ref());
    if check == Check::ControlPlaneIsStable {
        if waiting_at.is_some() {
            return Ok(());
        }
        // An upgrade over several minor versions takes the control plane through intermediate versions.
        let upgrade_step = cluster.and_then(|cluster| cluster.metadata.annotation(annotation::UPGRADE_STEP));
        return match topology.filter(|topology| topology.version != *desired && upgrade_step != Some(desired))
        {
            Some(topology) => Err(format!("{title} is yet to be upgraded to {}", topology.version)),
            None => check_stable(control_plane, desired),
        };
    }
    let Some(machine_version) = &template.version else { return Ok(()) };
    let (kubelet, api_server) = (parse_tolerant(machine_version)?, parse_tolerant(desired)?);
    // `None` if the Machine's minor version is the newer one, or if the major versions differ.
    let minors_behind =
        api_server.minor.checked_sub(kubelet.minor).filter(|_| kubelet.major == api_server.major);
    let is_kubeadm = template.bootstrap.config_ref.as_ref().is_some_and(|reference| {
        reference.api_group == KubeadmConfigTemplate::KIND.group
            && reference.kind == KubeadmConfigTemplate::KIND.name
    });
    let rule = match check {
        Check::KubernetesVersionSkew if minors_behind.is_none() => {
            "a kubelet must not be newer than its API server"
        }
        Check::KubernetesVersionSkew if minors_behind > Some(MAX_KUBELET_LAG) => {
            "a kubelet may be 3 minor versions behind at most"
        }
        Check::KubeadmVersionSkew if is_kubeadm && minors_behind != Some(0) => {
            "kubeadm joins only at the same minor version"
        }
        Check::ControlPlaneVersionSkew if topology.is_some() && machine_version != desired => {
            "in a managed topology, the versions must be equal"
        }
        _ => return Ok(()),
    };
    Err(format!("{machine_version} cannot join {title} at {desired}: {rule}"))
}

/// The version that a control plane runs while its rollout is waiting to start. Workers must be able to join it, since that
/// can last for days.
fn version_while_waiting<'a>(
    control_plane: &'a ExternalObject<ControlPlane>,
    template: &'a MachineSpec,
) -> Option<&'a String> {
    control_plane.condition(condition::ROLLOUT_WAITING).filter(ConditionState::is_true)?;
    let [running] = &control_plane.fields.versions[..] else { return None };
    // A kubelet may add its vendor's suffix.
    let same = template.version.as_ref().filter(|own| version::reported_matches(&running.version, own));
    Some(same.unwrap_or(&running.version))
}

/// Fails while the control plane is being provisioned or upgraded.
fn check_stable(control_plane: &ExternalObject<ControlPlane>, desired: &str) -> Result<(), String> {
    let (title, running) = (control_plane.title(), &control_plane.fields.versions);
    if running.is_empty() {
        return Err(format!("{title} is being provisioned"));
    }
    for count in running {
        if version::reported_is_behind(&count.version, desired)? {
            return Err(format!("{title} is being upgraded"));
        }
    }
    Ok(())
}
