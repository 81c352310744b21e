//! Whether a new Machine could join the cluster now.

use capstan_api::bootstrap::KubeadmConfigTemplate;
use capstan_api::contract::{ControlPlane, ExternalLookup, ExternalObject};
use capstan_api::names::annotation;
use capstan_api::version::{self, MAX_KUBELET_LAG, read};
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
    pub fn checks(&self, is_gate_on: bool) -> Vec<Check> {
        if is_gate_on { self.machineset_preflight_checks.concat() } else { Vec::new() }
    }
}

/// A Machine that a set or a deployment would make.
pub(crate) struct Candidate<'a> {
    pub spec: &'a MachineSpec,
    pub parent: &'a ObjectMeta,
    pub bootstrap_template: Option<&'a ObjectMeta>,
    pub cluster: Option<&'a Cluster>,
    pub control_plane: Option<&'a ExternalLookup<ControlPlane>>,
    pub checks: &'a [Check],
}

/// Users write these names.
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

    /// The checks that one entry of a list stands for.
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

pub(crate) fn check(candidate: &Candidate<'_>) -> Result<(), Wait> {
    let checks: Vec<Check> = enabled(candidate).collect();
    let failures: Vec<String> = match candidate.control_plane.filter(|_| !checks.is_empty()) {
        None => Vec::new(),
        Some(ExternalLookup::Absent(kind, key)) => vec![format!("{} {} does not exist", kind.name, key.name)],
        Some(ExternalLookup::Unusable(cause)) => vec![cause.message.clone()],
        Some(ExternalLookup::Found(found)) => (checks.iter())
            .filter_map(|check| {
                Some(format!("{} (preflight check {check:?})", run(*check, candidate, found).err()?))
            })
            .collect(),
    };
    if failures.is_empty() { Ok(()) } else { Err(Wait::new(WaitingFor::ControlPlane, failures.join("; "))) }
}

fn enabled(candidate: &Candidate<'_>) -> impl Iterator<Item = Check> {
    let mut lists = [candidate.parent].into_iter().chain(candidate.bootstrap_template);
    let list = lists.find_map(|metadata| {
        metadata.annotation(annotation::SKIP_PREFLIGHT_CHECKS).filter(|list| !list.is_empty())
    });
    let skipped: Vec<&Check> = list.unwrap_or_default().split(',').flat_map(Check::parse).flatten().collect();
    Check::ALL
        .iter()
        .filter(move |check| candidate.checks.contains(check) && !skipped.contains(check))
        .copied()
}

fn run(
    check: Check,
    candidate: &Candidate<'_>,
    control_plane: &ExternalObject<ControlPlane>,
) -> Result<(), String> {
    // A hosted control plane may have no version to compare with.
    let Some(desired) = &control_plane.fields.desired_version else { return Ok(()) };
    let (title, template) = (control_plane.title(), candidate.spec);
    let cluster = candidate.cluster;
    let topology = cluster.and_then(|cluster| cluster.spec.topology.as_ref());
    if check == Check::ControlPlaneIsStable {
        let step = cluster.and_then(|cluster| cluster.metadata.annotation(annotation::UPGRADE_STEP));
        return match topology.filter(|topology| topology.version != *desired && step != Some(desired)) {
            Some(topology) => Err(format!("{title} is yet to be upgraded to {}", topology.version)),
            None => stability(control_plane, desired),
        };
    }
    let Some(own) = &template.version else { return Ok(()) };
    let (ours, theirs) = (read(own)?, read(desired)?);
    let lag = theirs.minor.checked_sub(ours.minor).filter(|_| ours.major == theirs.major);
    let is_kubeadm = template.bootstrap.config_ref.as_ref().is_some_and(|reference| {
        reference.api_group == KubeadmConfigTemplate::KIND.group
            && reference.kind == KubeadmConfigTemplate::KIND.name
    });
    let rule = match check {
        Check::KubernetesVersionSkew if lag.is_none() => "a kubelet must not be newer than its API server",
        Check::KubernetesVersionSkew if lag > Some(MAX_KUBELET_LAG) => {
            "a kubelet may be 3 minor versions behind at most"
        }
        Check::KubeadmVersionSkew if is_kubeadm && lag != Some(0) => {
            "kubeadm joins only at the same minor version"
        }
        Check::ControlPlaneVersionSkew if topology.is_some() && own != desired => {
            "a topology's versions must be equal"
        }
        _ => return Ok(()),
    };
    Err(format!("{own} cannot join {title} at {desired}: {rule}"))
}

fn stability(control_plane: &ExternalObject<ControlPlane>, desired: &str) -> Result<(), String> {
    let (title, running) = (control_plane.title(), &control_plane.fields.versions);
    if running.is_empty() {
        return Err(format!("{title} is being provisioned"));
    }
    for count in running {
        if version::lags(&count.version, desired)? {
            return Err(format!("{title} is being upgraded"));
        }
    }
    Ok(())
}
