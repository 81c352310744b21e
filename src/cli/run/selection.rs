//! `--controllers` and `--feature-gates`: which controllers run.

use clap::ValueEnum;

#[derive(clap::Args)]
pub(super) struct Selection {
    /// The controllers to run: `*` for all, `name` to add one, `-name` to leave one out. The names are cluster,
    /// clusterclass, topology, machine, machineset, machinedeployment, machinepool, machinehealthcheck,
    /// clusterresourceset, extensionconfig, controlplane, kubeadmcontrolplane and kubeadmconfig.
    #[arg(long, value_delimiter = ',', default_value = "*", allow_hyphen_values = true, value_name = "LIST")]
    controllers: Vec<Choice>,
    /// Cluster API's feature gates, as NAME=true or NAME=false.
    #[arg(long, value_delimiter = ',', value_parser = parse_gate, value_name = "LIST")]
    feature_gates: Vec<Option<(&'static str, bool)>>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "lower")]
pub(super) enum Name {
    Cluster,
    ClusterClass,
    Topology,
    Machine,
    MachineSet,
    MachineDeployment,
    MachinePool,
    MachineHealthCheck,
    ClusterResourceSet,
    ExtensionConfig,
    ControlPlane,
    KubeadmControlPlane,
    KubeadmConfig,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Choice {
    All,
    With(Name),
    Without(Name),
}

impl std::str::FromStr for Choice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let name = |text: &str| Name::from_str(text, false).map_err(|_| "no controller has this name");
        match text.strip_prefix('-') {
            Some(rest) => name(rest).map(Self::Without),
            None if text == "*" => Ok(Self::All),
            None => name(text).map(Self::With),
        }
    }
}

const MACHINE_POOL: &str = "MachinePool";
const TOPOLOGY: &str = "ClusterTopology";
const PREFLIGHT_CHECKS: &str = "MachineSetPreflightChecks";

/// Upstream's gates, each with the setting that Capstan behaves as.
const GATES: [(&str, bool); 12] = [
    (MACHINE_POOL, true),
    (PREFLIGHT_CHECKS, true),
    ("MachineTaintPropagation", true),
    ("AllAlpha", false),
    ("AllBeta", false),
    (TOPOLOGY, true),
    ("InPlaceUpdates", false),
    ("KubeadmBootstrapFormatIgnition", true),
    ("MachineWaitForVolumeDetachConsiderVolumeAttachments", true),
    ("PriorityQueue", false),
    ("ReconcilerRateLimiting", false),
    ("RuntimeSDK", false),
];

/// An empty entry, as a trailing comma leaves, gives `None`.
fn parse_gate(text: &str) -> Result<Option<(&'static str, bool)>, &'static str> {
    if text.trim().is_empty() {
        return Ok(None);
    }
    let (name, value) = text.split_once('=').ok_or("expected NAME=true or NAME=false")?;
    let (name, _) =
        GATES.iter().find(|(known, _)| *known == name.trim()).ok_or("no feature gate has this name")?;
    Ok(Some((name, value.trim().to_lowercase().parse().map_err(|_| "expected true or false")?)))
}

impl Selection {
    pub(super) fn chosen(&self) -> anyhow::Result<Vec<Name>> {
        let has = |choice| self.controllers.contains(&choice);
        let mut chosen = Name::value_variants().to_vec();
        chosen.retain(|&name| !has(Choice::Without(name)) && (has(Choice::All) || has(Choice::With(name))));
        chosen.retain(|&name| name != Name::MachinePool || self.is_on(MACHINE_POOL));
        chosen.retain(|&name| ![Name::ClusterClass, Name::Topology].contains(&name) || self.is_on(TOPOLOGY));
        anyhow::ensure!(!chosen.is_empty(), "--controllers selects none: to leave one out, write '*,-name'");
        Ok(chosen)
    }

    pub(super) fn has_preflight_checks(&self) -> bool {
        self.is_on(PREFLIGHT_CHECKS)
    }

    fn is_on(&self, gate: &str) -> bool {
        self.feature_gates.iter().flatten().rfind(|(name, _)| *name == gate).is_none_or(|(_, is_on)| *is_on)
    }

    /// The gates that ask for what Capstan does not do.
    pub(super) fn unheeded_gates(&self) -> impl Iterator<Item = String> {
        let gates = self.feature_gates.iter().flatten();
        let unheeded = gates.filter(|gate| {
            ![MACHINE_POOL, PREFLIGHT_CHECKS, TOPOLOGY].contains(&gate.0) && !GATES.contains(gate)
        });
        unheeded.map(|(name, value)| format!("--feature-gates={name}={value}"))
    }
}
