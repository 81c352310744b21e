//! Takes a rotation through its stages. Each reconcile does the first of the stage's steps that is not done, so any crash resumes.

use capstan_api::conditions::{ConditionState, ObservedAt};
use capstan_api::fleet::{CertificateRotation, LastStage, RotationStage};
use capstan_api::names::{annotation, condition, secret};
use capstan_api::pki::SecretPurpose;
use capstan_api::{Kind, MachineDeployment, MetaExt, ObjectMeta, Owner, Resource, SignedDuration};
use capstan_runtime::{Plan, Precondition, Wait, WaitingFor, Write};
use k8s_openapi::api::core::v1::Secret;

use super::start::{self, wait_for_secret};
use super::state::State;
use super::{Observed, Subject, Workload, machines};
use crate::shared::{kubeconfig, metadata};

/// The workload cluster's ConfigMaps are not watched, so a read that failed is retried on a timer.
const RETRY: SignedDuration = SignedDuration::from_secs(30);
const MAX_BLOCKERS: usize = 10;

// The reasons of the condition Completed while it is False.
const BLOCKED: &str = "Blocked";
const CONTROL_PLANE: &str = "WaitingForControlPlane";
const WORKERS: &str = "WaitingForWorkers";
const STOPPED: &str = "Stopped";

pub(super) fn plan(observed: &Observed) -> Plan<CertificateRotation> {
    let mut plan = Plan::new(&*observed.request);
    let state = next_step(observed, &mut plan).unwrap_or_else(|wait| {
        if wait.reason == WaitingFor::WorkloadCluster {
            plan.requeue_at(observed.now + RETRY);
        }
        ConditionState::no(BLOCKED).with_message(wait.message)
    });
    if !state.is_true() {
        plan.wait(WaitingFor::Machines, &state.message);
    }
    let observed_at = ObservedAt::new(&observed.request.metadata, observed.now);
    plan.object.status.conditions.set(condition::COMPLETED, state, observed_at);
    plan
}

fn waiting(reason: &str, message: impl Into<String>) -> Result<ConditionState, Wait> {
    Ok(ConditionState::no(reason).with_message(message))
}

/// Returns the condition Completed.
fn next_step(observed: &Observed, plan: &mut Plan<CertificateRotation>) -> Result<ConditionState, Wait> {
    let (request, subject) = (&*observed.request, observed.subject.as_ref().map_err(Wait::clone)?);
    plan.debounce_for(subject.machines.len());
    Owner::of(&*subject.cluster).add_to(&mut plan.object.metadata);
    let Some(stored) = observed.stored.as_deref() else {
        let metadata = metadata::in_cluster(&subject.cluster, &State::key(request).name, &Owner::of(request));
        let mut stored = Secret { metadata, ..Secret::default() };
        start::first_state(observed, subject)?.store_in(&mut stored);
        plan.write(Write::create(&stored));
        return waiting(CONTROL_PLANE, "Starting");
    };
    let name = stored.metadata.name();
    if stored.metadata.owners().iter().any(|owner| owner.uid != request.metadata.uid()) {
        return Err(wait_for_secret(format!(
            "Waiting for Secret {name} of an earlier rotation to be deleted"
        )));
    }
    let state = State::of(stored)
        .ok_or_else(|| wait_for_secret(format!("Secret {name} is damaged: delete it to start again")))?;
    // Only a request that has been reconciled before has an owner. A new one must not take an earlier one's result for its own.
    if state.stage.is_final() && stored.metadata.owners().is_empty() && request.metadata.owners().is_empty() {
        plan.write(Write::delete_unchanged(&Secret::KIND, &stored.metadata));
        return waiting(CONTROL_PLANE, "Starting");
    }
    plan.object.status.stage = Some(state.stage);
    // A backup brings the Secret back without its owner.
    if stored.metadata.owners().is_empty() {
        plan.write(store(observed, stored, &state));
        plan.status_depends_on_writes = true;
    }
    if state.stage.is_final() {
        plan.write_all(mark_control_plane(subject, None).into_iter().chain(mark_deployments(subject, None)));
        plan.status_depends_on_writes = true;
        return Ok(ConditionState::yes(format!("{:?}", state.stage)));
    }
    Rotation { observed, subject, stored, state }.plan(plan)
}

fn store(observed: &Observed, stored: &Secret, state: &State) -> Option<Write> {
    let mut desired = stored.clone();
    Owner::of(&*observed.request).add_to(&mut desired.metadata);
    state.store_in(&mut desired);
    Write::edit(stored, &desired)
}

fn set_mark(kind: &Kind, live: &ObjectMeta, mark: Option<&str>) -> Option<Write> {
    let mut desired = live.clone();
    match mark {
        Some(mark) => desired.set_annotation(annotation::CERTIFICATES, mark),
        None => desired.remove_annotation(annotation::CERTIFICATES),
    }
    Write::edit_metadata(kind, live, &desired)
}

fn mark_control_plane(subject: &Subject, mark: Option<&str>) -> Option<Write> {
    set_mark(&subject.control_plane.kind, &subject.control_plane.control_plane.metadata, mark)
}

fn mark_deployments(subject: &Subject, mark: Option<&str>) -> Vec<Write> {
    subject
        .deployments
        .iter()
        .filter_map(|it| set_mark(&MachineDeployment::KIND, &it.metadata, mark))
        .collect()
}

/// A rotation that is under way.
struct Rotation<'a> {
    observed: &'a Observed,
    subject: &'a Subject,
    stored: &'a Secret,
    state: State,
}

impl Rotation<'_> {
    fn plan(&self, plan: &mut Plan<CertificateRotation>) -> Result<ConditionState, Wait> {
        let (Self { observed, subject, state, .. }, mark) = (self, self.state.mark());
        // Every host accepts both the certificates of this stage and those of the one before, so a revert need not wait.
        match state.stage {
            RotationStage::Trust if observed.request.spec.revert => {
                return self.begin(RotationStage::UndoTrust, plan);
            }
            RotationStage::Sign if observed.request.spec.revert => {
                return self.begin(RotationStage::UndoSign, plan);
            }
            _ => {}
        }
        let updates = self.secret_updates()?;
        if !updates.is_empty() {
            plan.write_all(Write::all_requiring([Precondition::unchanged(self.stored)], updates));
            return waiting(CONTROL_PLANE, "Updating the cluster's Secrets");
        }
        let workload = subject.workload.as_ref().map_err(Wait::clone)?;
        plan.write(
            self.bundle(SecretPurpose::ClusterCa).and_then(|bundle| workload.trust.publish_to_hosts(&bundle)),
        );
        plan.write(mark_control_plane(subject, Some(&state.control_plane_mark())));
        // A revert stops the workers' rollout at once, because it would have to replace each new Machine again.
        if state.workers_since.is_some() || state.stage == RotationStage::UndoTrust {
            plan.write_all(mark_deployments(subject, Some(&mark)));
        }
        if let Some(blocker) = machines::control_plane_blocker(subject, state) {
            return waiting(CONTROL_PLANE, blocker);
        }
        // The new hosts' kubelets may have got their certificates from an old host's controller manager.
        if state.changes_signer() && !state.is_second_pass && subject.control_plane.verifies_other_kubelets()
        {
            plan.write(store(observed, self.stored, &State { is_second_pass: true, ..state.clone() }));
            return waiting(
                CONTROL_PLANE,
                "Replacing the control plane again, for its kubelets' certificates",
            );
        }
        let Some(since) = state.workers_since else { return self.begin_workers(workload, plan) };
        let mut blockers = machines::worker_blockers(subject, workload, state, since);
        blockers.extend(machines::token_blocker(workload, state, since));
        if !blockers.is_empty() {
            blockers.truncate(MAX_BLOCKERS);
            return waiting(WORKERS, blockers.join("\n"));
        }
        let next = match (state.stage, observed.request.spec.until) {
            (RotationStage::Trust, LastStage::Trust)
            | (RotationStage::Sign, LastStage::Trust | LastStage::Sign) => {
                return waiting(
                    STOPPED,
                    format!(
                        "Every Machine has finished the stage {:?}. To go on, change spec.until",
                        state.stage
                    ),
                );
            }
            (RotationStage::Trust, _) => RotationStage::Sign,
            (RotationStage::Sign, _) => RotationStage::Drop,
            (RotationStage::Drop | RotationStage::Completed, _) => RotationStage::Completed,
            (RotationStage::UndoSign, _) => RotationStage::UndoTrust,
            (RotationStage::UndoTrust | RotationStage::Reverted, _) => RotationStage::Reverted,
        };
        self.begin(next, plan)
    }

    fn begin(
        &self,
        stage: RotationStage,
        plan: &mut Plan<CertificateRotation>,
    ) -> Result<ConditionState, Wait> {
        // The user may just have asked for a revert, or for a stop.
        let write = store(self.observed, self.stored, &self.state.at(stage, self.observed.now));
        plan.write_all(Write::all_requiring([Precondition::unchanged(&*self.observed.request)], write));
        plan.normal_event("StageReached", format!("The rotation has reached the stage {stage:?}"));
        waiting(CONTROL_PLANE, format!("Going on to the stage {stage:?}"))
    }

    /// The aggregated API servers lose the CAs that are no longer trusted now, when no API server is left to add them again. The
    /// workers' rollout then restarts them.
    fn begin_workers(
        &self,
        workload: &Workload,
        plan: &mut Plan<CertificateRotation>,
    ) -> Result<ConditionState, Wait> {
        let bundles = self.bundle(SecretPurpose::ClusterCa).zip(self.bundle(SecretPurpose::FrontProxyCa));
        if let Some((cluster_ca, front_proxy_ca)) = bundles
            && matches!(self.state.stage, RotationStage::Drop | RotationStage::UndoTrust)
        {
            plan.write(workload.trust.publish_to_extensions(&cluster_ca, &front_proxy_ca));
        }
        // Creation times have whole seconds.
        let now = ObservedAt::new(&self.stored.metadata, self.observed.now).time().0;
        plan.write(store(
            self.observed,
            self.stored,
            &State { workers_since: Some(now), ..self.state.clone() },
        ));
        waiting(WORKERS, "The control plane has finished the stage")
    }

    fn bundle(&self, purpose: SecretPurpose) -> Option<String> {
        Some(self.state.pair(purpose)?.certificate)
    }

    /// The writes that bring the cluster's Secrets to this stage. The kubeconfig comes after the CA that it is issued by.
    fn secret_updates(&self) -> Result<Vec<Write>, Wait> {
        let (Self { subject, state, .. }, mut writes) = (self, Vec::new());
        let cluster = subject.cluster.metadata.name();
        for (purpose, keys) in &state.keys {
            let live = subject.secret(&purpose.secret_name(cluster))?;
            let key = purpose.read(live).map_err(wait_for_secret)?.key_fingerprint();
            if ![&keys.old, &keys.new].iter().any(|known| known.key_fingerprint() == key) {
                let name = live.metadata.name();
                return Err(wait_for_secret(format!(
                    "Secret {name} has neither the old key nor the new one: put it back"
                )));
            }
            let mut desired = live.clone();
            state.pair(*purpose).inspect(|pair| pair.store_in(&mut desired));
            writes.extend(Write::edit(live, &desired));
        }
        let live = subject.secret(&secret::kubeconfig(cluster))?;
        let ca = state.pair(SecretPurpose::ClusterCa);
        if let Some(ca) = ca.filter(|ca| kubeconfig::authorities(live).as_ref() != Some(&ca.certificate)) {
            let reissued = kubeconfig::reissue(
                live,
                &subject.cluster,
                &ca,
                subject.settings().algorithm,
                self.observed.now,
            );
            writes.extend(
                reissued.map_err(|error| wait_for_secret(format!("No kubeconfig can be made: {error:#}")))?,
            );
        }
        Ok(writes)
    }
}
