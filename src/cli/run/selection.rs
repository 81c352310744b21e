//! `--controllers` and `--feature-gates`: which controllers run.

use capstan_extensions::Gates;
use clap::ValueEnum;

#[derive(clap::Args)]
pub(super) struct Selection {
    /// The controllers to run: `*` for all, `name` to add one, `-name` to leave one out. The names are cluster,
    /// clusterclass, topology, rolloutplan, machine, machineset, machinedeployment, machinepool, machinehealthcheck,
    /// clusterresourceset, extensionconfig, etcdsnapshot, etcdrestore, certificaterotation, controlplane,
    /// kubeadmcontrolplane and kubeadmconfig.
    #[arg(long, value_delimiter = ',', default_value = "*", allow_hyphen_values = true, value_name = "LIST")]
    controllers: Vec<Choice>,
    /// Cluster API's feature gates, as NAME=true or NAME=false.
    ///
    /// MachinePool=false turns off that controller, ClusterTopology=false clusterclass, topology and rolloutplan, and
    /// MachineSetPreflightChecks=false those checks. With RuntimeSDK=false no extension is called, and with
    /// InPlaceUpdates=false no hook for updates in place. Cluster API's other gates are accepted, with a warning where
    /// Capstan behaves otherwise. An unknown gate is an error.
    #[arg(long, value_delimiter = ',', value_parser = parse_gate, value_name = "LIST")]
    feature_gates: Vec<Option<(&'static str, bool)>>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "lower")]
pub(super) enum ControllerName {
    Cluster,
    ClusterClass,
    Topology,
    RolloutPlan,
    Machine,
    MachineSet,
    MachineDeployment,
    MachinePool,
    MachineHealthCheck,
    ClusterResourceSet,
    ExtensionConfig,
    EtcdSnapshot,
    EtcdRestore,
    CertificateRotation,
    ControlPlane,
    KubeadmControlPlane,
    KubeadmConfig,
}

/// One entry of `--controllers`.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Choice {
    All,
    With(ControllerName),
    Without(ControllerName),
}

impl std::str::FromStr for Choice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let name =
            |text: &str| ControllerName::from_str(text, false).map_err(|_| "no controller has this name");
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
const RUNTIME_SDK: &str = "RuntimeSDK";
const IN_PLACE_UPDATES: &str = "InPlaceUpdates";

/// Upstream's feature gates, each with the value that matches Capstan's default behaviour.
const GATES: [(&str, bool); 12] = [
    (MACHINE_POOL, true),
    (PREFLIGHT_CHECKS, true),
    ("MachineTaintPropagation", true),
    ("AllAlpha", false),
    ("AllBeta", false),
    (TOPOLOGY, true),
    (IN_PLACE_UPDATES, true),
    ("KubeadmBootstrapFormatIgnition", true),
    ("MachineWaitForVolumeDetachConsiderVolumeAttachments", true),
    ("PriorityQueue", false),
    ("ReconcilerRateLimiting", false),
    (RUNTIME_SDK, true),
];

/// Parses NAME=BOOL. An empty entry, such as a trailing comma leaves, gives `None`.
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
    pub(super) fn chosen(&self) -> anyhow::Result<Vec<ControllerName>> {
        let has = |choice| self.controllers.contains(&choice);
        let mut chosen = ControllerName::value_variants().to_vec();
        chosen.retain(|&name| !has(Choice::Without(name)) && (has(Choice::All) || has(Choice::With(name))));
        chosen.retain(|&name| name != ControllerName::MachinePool || self.is_on(MACHINE_POOL));
        chosen.retain(|&name| {
            ![ControllerName::ClusterClass, ControllerName::Topology, ControllerName::RolloutPlan]
                .contains(&name)
                || self.is_on(TOPOLOGY)
        });
        chosen.retain(|&name| name != ControllerName::ExtensionConfig || self.is_on(RUNTIME_SDK));
        anyhow::ensure!(!chosen.is_empty(), "--controllers selects none: to leave one out, write '*,-name'");
        Ok(chosen)
    }

    pub(super) fn has_preflight_checks(&self) -> bool {
        self.is_on(PREFLIGHT_CHECKS)
    }

    pub(super) fn extension_gates(&self) -> Gates {
        Gates { runtime_sdk: self.is_on(RUNTIME_SDK), in_place_updates: self.is_on(IN_PLACE_UPDATES) }
    }

    /// Whether a gate that is on by default is still on. The last setting wins.
    fn is_on(&self, gate: &str) -> bool {
        self.feature_gates.iter().flatten().rfind(|(name, _)| *name == gate).is_none_or(|(_, is_on)| *is_on)
    }

    /// The feature gate settings that ask for behaviour that Capstan does not have, formatted as flags.
    pub(super) fn ignored_gates(&self) -> impl Iterator<Item = String> {
        let gates = self.feature_gates.iter().flatten();
        let ignored = gates.filter(|gate| {
            ![MACHINE_POOL, PREFLIGHT_CHECKS, TOPOLOGY, RUNTIME_SDK, IN_PLACE_UPDATES].contains(&gate.0)
                && !GATES.contains(gate)
        });
        ignored.map(|(name, value)| format!("--feature-gates={name}={value}"))
    }
}
