//! The MachineDeployment kind, with its rolling-update bounds and the test of whether a MachineSet is up to date.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::machine_set;
use crate::conditions::{Conditions, LegacyConditions};
use crate::crd::Crd;
use crate::names::{annotation, condition, group, label, provider};
use crate::schema::{self, is_default};
use crate::topology::{DeploymentRollout, DeploymentStrategyType};
use crate::{
    IntOrPercent, IntOrString, MachineSet, MachineSetSpec, MetaExt, ObjectMeta, Timestamp, Update,
    WorkerCounts, caching, pki, resource,
};

/// Maintains a number of identical Machines, and replaces them when their template changes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct MachineDeployment {
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(with = "schema::ObjectMeta")]
    pub metadata: ObjectMeta,
    pub spec: MachineDeploymentSpec,
    #[serde(skip_serializing_if = "is_default")]
    pub status: MachineDeploymentStatus,
}

/// The deployment as it should be.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct MachineDeploymentSpec {
    #[serde(flatten)]
    pub set: MachineSetSpec,
    #[serde(skip_serializing_if = "is_default")]
    pub rollout: DeploymentRollout,
    #[serde(skip_serializing_if = "is_default")]
    pub remediation: MachineDeploymentRemediation,
    /// Halts rollouts. Scaling goes on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub paused: Option<bool>,
}

/// How unhealthy Machines are replaced.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct MachineDeploymentRemediation {
    /// How many Machines of a set may be replaced at once, as a number or a percentage. The default is all.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "schema::IntOrString")]
    pub max_in_flight: Option<IntOrString>,
}

/// The deployment as it was last seen.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct MachineDeploymentStatus {
    #[serde(skip_serializing_if = "is_default")]
    pub conditions: Conditions,
    #[serde(flatten)]
    pub counts: WorkerCounts,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub phase: Option<MachineDeploymentPhase>,
    /// The generation that this status describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub observed_generation: Option<i64>,
    #[serde(skip_serializing_if = "is_default")]
    pub deprecated: MachineDeploymentDeprecated,
}

/// Status that is kept for clients of older API versions.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct MachineDeploymentDeprecated {
    #[serde(skip_serializing_if = "is_default")]
    pub v1beta1: MachineDeploymentLegacyStatus,
}

/// Status that only v1beta1 has.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct MachineDeploymentLegacyStatus {
    #[serde(skip_serializing_if = "is_default")]
    pub conditions: LegacyConditions,
    /// How many Machines are in the current set.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub updated_replicas: Option<i32>,
    /// How many Machines are Ready.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ready_replicas: Option<i32>,
    /// How many Machines are available.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub available_replicas: Option<i32>,
    /// How many more Machines would have to be available.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unavailable_replicas: Option<i32>,
}

/// The deployment's lifecycle phase, for display. Programs should read the conditions.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum MachineDeploymentPhase {
    #[default]
    ScalingUp,
    ScalingDown,
    Running,
    Failed,
    Unknown,
    /// A value from a newer version of the schema, kept so that the object can still be read.
    #[serde(untagged)]
    #[schemars(skip)]
    Other(String),
}

impl MachineDeploymentPhase {
    pub fn as_str(&self) -> &str {
        match self {
            Self::ScalingUp => "ScalingUp",
            Self::ScalingDown => "ScalingDown",
            Self::Running => "Running",
            Self::Failed => "Failed",
            Self::Unknown => "Unknown",
            Self::Other(name) => name,
        }
    }
}

resource!(
    MachineDeployment,
    group::CORE,
    "v1beta2",
    "machinedeployments",
    caching = caching::MACHINE_DEPLOYMENT
);

/// `maxSurge` and `maxUnavailable`, resolved to numbers of Machines.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RollingUpdateBounds {
    pub surge: usize,
    pub unavailable: usize,
}

impl MachineDeploymentSpec {
    pub fn is_on_delete(&self) -> bool {
        self.rollout.strategy.as_ref().is_some_and(|found| found.r#type == DeploymentStrategyType::OnDelete)
    }

    /// Both bounds are 0 with the OnDelete strategy. The error has the invalid field's path, and what is wrong with it.
    pub fn rolling_update_bounds(&self) -> Result<RollingUpdateBounds, (&'static str, String)> {
        const SURGE: &str = "spec.rollout.strategy.rollingUpdate.maxSurge";
        const UNAVAILABLE: &str = "spec.rollout.strategy.rollingUpdate.maxUnavailable";
        if self.is_on_delete() {
            return Ok(RollingUpdateBounds::default());
        }
        let rolling_update =
            self.rollout.strategy.as_ref().map(|found| found.rolling_update.clone()).unwrap_or_default();
        let read = |path: &'static str, value: Option<IntOrString>, default: i32| {
            IntOrPercent::parse(&value.unwrap_or(IntOrString::Int(default)))
                .map_err(|error| (path, error.to_owned()))
        };
        let (surge, unavailable) = (
            read(SURGE, rolling_update.max_surge, 1)?,
            read(UNAVAILABLE, rolling_update.max_unavailable, 0)?,
        );
        if surge.is_zero() && unavailable.is_zero() {
            let problem = "must not be 0 while maxSurge is 0, or no Machine could be replaced: raise either";
            return Err((UNAVAILABLE, problem.to_owned()));
        }
        let desired = self.set.desired_replicas();
        let (surge, unavailable) = (surge.rounded_up(desired), unavailable.rounded_down(desired));
        // A percentage can round down to 0, but a rollout must be able to add or remove at least one Machine.
        let unavailable = if surge == 0 { unavailable.max(1) } else { unavailable };
        Ok(RollingUpdateBounds {
            surge: if desired == 0 { 0 } else { surge },
            unavailable: unavailable.min(desired),
        })
    }

    /// Like [`MachineSetSpec::problem`], and also checks the rollout and remediation settings.
    pub fn problem(&self) -> Option<(&'static str, String)> {
        if let Some(problem) = self.set.problem().or_else(|| self.rolling_update_bounds().err()) {
            return Some(problem);
        }
        let problem = IntOrPercent::parse(self.remediation.max_in_flight.as_ref()?).err()?;
        Some(("spec.remediation.maxInFlight", problem.to_owned()))
    }
}

impl MachineDeployment {
    /// The revision of the deployment's current MachineSet.
    pub fn revision(&self) -> u64 {
        machine_set::revision(&self.metadata)
    }

    /// `rollout.after`, once it has passed.
    pub fn rollout_due(&self, now: Timestamp) -> Option<Timestamp> {
        self.spec.rollout.after.as_ref().map(|after| after.0).filter(|after| *after <= now)
    }

    /// How the Machines of `set`, one of this deployment's MachineSets, would have to be updated.
    pub fn update_for(&self, set: &MachineSet, now: Timestamp) -> Update {
        // The API server's clock may be behind the manager's, so a new set could look older than `rollout.after`. A set
        // therefore also records, in an annotation, the `rollout.after` that it was created for.
        let predates = |after: Timestamp| {
            set.metadata.creation_timestamp.as_ref().is_some_and(|created| created.0 < after)
                && set.metadata.annotation(annotation::ROLLOUT_AFTER) != Some(&after.to_string())
        };
        let mut current = set.spec.template.clone();
        // Only a set's template has this label.
        current.metadata.labels.remove(label::TEMPLATE_HASH);
        let mut update = Update::between(&current, &self.spec.set.template);
        if self
            .metadata
            .annotation(annotation::CERTIFICATES)
            .is_some_and(|mark| pki::lacks_certificates(mark, &set.metadata))
        {
            update = update.replacing(pki::CERTIFICATES_FIELD);
        }
        if self.rollout_due(now).is_some_and(predates) { update.replacing("rollout.after") } else { update }
    }
}

pub(super) fn crd() -> serde_json::Value {
    Crd::of::<MachineDeployment>(provider::CORE)
        .short_name("md")
        .scalable()
        .column("Cluster", "string", ".spec.clusterName")
        .condition_column("Available", condition::AVAILABLE)
        .replica_columns()
        .paused_column()
        .column("Phase", "string", ".status.phase")
        .age_column()
        .column("Version", "string", ".spec.template.spec.version")
        .build()
}
