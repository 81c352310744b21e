//! MachineDeployment.

use super::conditions::{Conditions, LegacyConditions};
use super::names::{annotation, condition, group, provider};
use super::schema::{Crd, choice, object};
use super::topology::{DeploymentRollout, DeploymentStrategyType};
use super::{
    IntOrString, MachineSet, MachineSetSpec, MetaExt, ObjectMeta, Share, Timestamp, WorkerCounts,
    machine_set, version,
};
use crate::resource;

object! {
    /// Keeps a number of like Machines, and replaces them when their template changes.
    pub struct MachineDeployment {
        metadata: ObjectMeta,
        required spec: MachineDeploymentSpec,
        status: MachineDeploymentStatus,
    }

    /// The deployment as it should be.
    pub struct MachineDeploymentSpec {
        ..set: MachineSetSpec,
        rollout: DeploymentRollout,
        remediation: MachineDeploymentRemediation,
        /// Halts rollouts. Scaling goes on.
        paused: Option<bool>,
    }

    /// How unhealthy Machines are replaced.
    pub struct MachineDeploymentRemediation [non_empty] {
        /// How many Machines of a set may be replaced at once, as a number or a percentage. The default is all.
        max_in_flight: Option<IntOrString>,
    }

    /// The deployment as it was last seen.
    pub struct MachineDeploymentStatus [non_empty] {
        conditions: Conditions,
        ..counts: WorkerCounts,
        phase: Option<MachineDeploymentPhase>,
        /// The generation that this status describes.
        observed_generation: Option<i64> [min(1)],
        deprecated: MachineDeploymentDeprecated,
    }

    /// Status that is kept for clients of older API versions.
    pub struct MachineDeploymentDeprecated {
        v1beta1: MachineDeploymentLegacyStatus,
    }

    /// Status that only v1beta1 has.
    pub struct MachineDeploymentLegacyStatus {
        conditions: LegacyConditions,
        /// How many Machines are in the current set.
        updated_replicas: Option<i32>,
        /// How many Machines are Ready.
        ready_replicas: Option<i32>,
        /// How many Machines are available.
        available_replicas: Option<i32>,
        /// How many more Machines would have to be available.
        unavailable_replicas: Option<i32>,
    }
}

choice! {
    /// Where the deployment is in its life, in one word. Programs should read the conditions.
    pub enum MachineDeploymentPhase { ScalingUp, ScalingDown, Running, Failed, Unknown }
}

resource!(MachineDeployment, group::CORE, "v1beta2", "machinedeployments");

/// How far a rollout may stray from the desired count, in Machines.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Leeway {
    pub surge: usize,
    pub unavailable: usize,
}

impl MachineDeploymentSpec {
    pub fn is_on_delete(&self) -> bool {
        self.rollout.strategy.as_ref().is_some_and(|found| found.r#type == DeploymentStrategyType::OnDelete)
    }

    /// The error is as for [`MachineSetSpec::problem`].
    pub fn leeway(&self) -> Result<Leeway, (&'static str, String)> {
        const SURGE: &str = "spec.rollout.strategy.rollingUpdate.maxSurge";
        const UNAVAILABLE: &str = "spec.rollout.strategy.rollingUpdate.maxUnavailable";
        if self.is_on_delete() {
            return Ok(Leeway::default());
        }
        let pace =
            self.rollout.strategy.as_ref().map(|found| found.rolling_update.clone()).unwrap_or_default();
        let read = |path: &'static str, value: Option<IntOrString>, default: i32| {
            Share::parse(&value.unwrap_or(IntOrString::Int(default)))
                .map_err(|error| (path, error.to_owned()))
        };
        let (surge, unavailable) =
            (read(SURGE, pace.max_surge, 1)?, read(UNAVAILABLE, pace.max_unavailable, 0)?);
        if surge.is_zero() && unavailable.is_zero() {
            let problem = "must not be 0 while maxSurge is 0, or no Machine could be replaced: raise either";
            return Err((UNAVAILABLE, problem.to_owned()));
        }
        let desired = self.set.desired_replicas();
        let (surge, unavailable) = (surge.rounded_up(desired), unavailable.rounded_down(desired));
        // A percentage can round down to nothing, and a rollout needs room for one.
        let unavailable = if surge == 0 { unavailable.max(1) } else { unavailable };
        Ok(Leeway { surge: if desired == 0 { 0 } else { surge }, unavailable: unavailable.min(desired) })
    }

    /// As [`MachineSetSpec::problem`].
    pub fn problem(&self) -> Option<(&'static str, String)> {
        let in_flight = self.remediation.max_in_flight.as_ref().and_then(|value| Share::parse(value).err());
        (self.set.problem())
            .or_else(|| self.leeway().err())
            .or_else(|| Some(("spec.remediation.maxInFlight", in_flight?.to_owned())))
    }
}

impl MachineDeployment {
    /// That of its current set.
    pub fn revision(&self) -> u64 {
        machine_set::revision(&self.metadata)
    }

    /// `rollout.after`, once it has passed.
    pub fn rollout_due(&self, now: Timestamp) -> Option<Timestamp> {
        self.spec.rollout.after.as_ref().map(|after| after.0).filter(|after| *after <= now)
    }

    /// Why the set's Machines have to be replaced. Empty if they are up to date.
    pub fn outdates(&self, set: &MachineSet, now: Timestamp) -> Vec<&'static str> {
        let (wanted, held) = (&self.spec.set.template.spec, &set.spec.template.spec);
        let meaning =
            |text: &Option<String>| text.as_ref().map(|text| version::normalized(text).ok_or(text.clone()));
        // The API server's clock may be behind ours, so a set also records the time that it was made for.
        let predates = |after: Timestamp| {
            set.metadata.creation_timestamp.as_ref().is_some_and(|created| created.0 < after)
                && set.metadata.annotation(annotation::ROLLOUT_AFTER) != Some(&after.to_string())
        };
        let causes = [
            (meaning(&wanted.version) != meaning(&held.version), "version"),
            (wanted.bootstrap != held.bootstrap, "bootstrap"),
            (wanted.infrastructure_ref != held.infrastructure_ref, "infrastructureRef"),
            (wanted.failure_domain != held.failure_domain, "failureDomain"),
            (self.rollout_due(now).is_some_and(predates), "rollout.after"),
        ];
        causes.into_iter().filter_map(|(applies, cause)| applies.then_some(cause)).collect()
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
