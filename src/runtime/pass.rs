//! One pass over one object: the pause check, the controller's plan, and its writes.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use parking_lot::Mutex;
use serde_json::Value;

use super::backoff::Backoff;
use super::cache::Cache;
use super::conflict::Disputes;
use super::controller::Controller;
use super::events::{self, Subject};
use super::owner::{update_owner_versions, update_provider_versions};
use super::plan::{Event, Hold, Outcome, Plan, WaitingFor};
use super::records;
use super::server::ApiError;
use super::view::View;
use super::worker;
use super::write::{Verb, Write};
use super::writer::{self, WriteError, Written};
use crate::api::conditions::{Stamp, Verdict};
use crate::api::names::{annotation, condition, label};
use crate::api::{Cluster, Key, Kind, Machine, MetaExt, ObjectMeta, Resource, Timestamp};
use crate::telemetry::METRICS;

const UNREADABLE: &str = "ObjectUnreadable";

/// The write whose fate is unknown, because its reply was lost or its pass was cut short.
pub(super) type Unsettled = Mutex<Option<Box<(Kind, Key)>>>;

pub(super) struct Ending {
    pub outcome: Outcome,
    pub wake_at: Option<Timestamp>,
    pub rest: Duration,
    /// Whether something went other than planned, so that no event can be counted on to start the next pass.
    pub needs_retry: bool,
}

impl Ending {
    pub(super) fn cut_short(outcome: Outcome) -> Self {
        Self { needs_retry: true, ..Self::at_once(outcome) }
    }

    pub(super) fn at_once(outcome: Outcome) -> Self {
        Self { outcome, wake_at: None, rest: Duration::ZERO, needs_retry: false }
    }
}

pub(super) struct Pass<'a, C> {
    pub controller: &'a C,
    pub cache: &'a Cache,
    pub view: &'a View,
    pub unsettled: &'a Unsettled,
    pub disputes: &'a Mutex<Disputes>,
    pub field_backoff: Backoff,
    pub watch_filter: Option<&'a str>,
    pub has_written: bool,
    /// The names of the Machines that the pass has deleted, by reason.
    pub disrupted: BTreeMap<&'static str, Vec<String>>,
    /// The longest wait that a server has asked for. The next pass keeps to it. This one does not wait, since that
    /// would part a write from its safety check.
    pub retry_after: Duration,
}

impl<C: Controller> Pass<'_, C> {
    pub(super) async fn run(mut self, key: &Key) -> Ending {
        let planned = self.plan(key).await;
        if !matches!(planned, Ok(None))
            && let Some(ending) = self.repair_records().await
        {
            return ending;
        }
        let ending = match planned {
            _ if self.view.has_met_gap() => {
                Ending::at_once(Outcome::Waiting(Hold::new(WaitingFor::ApiServer, "A watch is interrupted")))
            }
            Ok(Some((live, plan))) => self.carry_out(&live, plan).await,
            Ok(None) => Ending::at_once(Outcome::Done),
            Err(error) => {
                if let Some(refusal) = error.downcast_ref() {
                    self.note_retry_after(refusal);
                }
                Ending::cut_short(error.into())
            }
        };
        Ending { rest: ending.rest.max(self.retry_after), ..ending }
    }

    /// `Some` if the plan has to be dropped: its dry runs may have failed, and its writes would lose their races.
    async fn repair_records(&self) -> Option<Ending> {
        let repairing = || Outcome::Waiting(Hold::new(WaitingFor::FreshCache, "Repairing managedFields"));
        // On the heap, so that no pass holds room for it.
        match Box::pin(records::repair_what_was_read(self.view, self.cache)).await {
            Ok(false) => None,
            Ok(true) => Some(Ending { wake_at: Some(self.view.now()), ..Ending::at_once(repairing()) }),
            Err(_) => Some(Ending::cut_short(repairing())),
        }
    }

    fn note_retry_after(&mut self, error: &ApiError) {
        self.retry_after = self.retry_after.max(error.retry_after().unwrap_or_default());
    }

    async fn plan(&self, key: &Key) -> anyhow::Result<Option<(Arc<C::Object>, Plan<C::Object>)>> {
        // Without this, a create that did go through could be planned again under another name.
        let unsettled = self.unsettled.lock().as_deref().cloned();
        if let Some((kind, key)) = unsettled {
            match self.cache.refresh(&kind, &key).await {
                Err(error) if error.code() != Some(404) => {
                    return Err(error)
                        .with_context(|| format!("checking the last write to {} {key}", kind.name));
                }
                _ => *self.unsettled.lock() = None,
            }
        }

        let Some(live) = self.view.reconciled::<C::Object>(key).await? else { return Ok(None) };
        let stamp = Stamp::new(live.meta(), self.view.now());
        let cluster = match C::cluster_name(&live) {
            Some(name) => match self.view.cluster(&key.sibling(name)).await {
                Ok(cluster) => cluster,
                // Under a watch filter, only the Cluster says whether the object is this manager's.
                Err(hold) if C::IS_PRIMARY && self.watch_filter.is_none() => {
                    return Ok(Some((live.clone(), Self::blocked(&live, hold.into(), stamp)?)));
                }
                Err(hold) => return Err(hold.into()),
            },
            None => None,
        };
        if self.watch_filter.is_some_and(|filter| !is_selected(filter, live.meta(), cluster.as_deref())) {
            return Ok(None);
        }
        let paused = paused(live.meta(), cluster.as_deref());
        let mut plan = if paused.is_true() {
            let mut plan = Plan::new(&*live);
            plan.wait(WaitingFor::Unpause, &paused.message);
            plan
        } else {
            self.reconcile(&live, stamp).await?
        };
        // The controller may have seen a Cluster that came too late for the check of its pause.
        if let (None, Some(name)) = (&cluster, C::cluster_name(&live))
            && self.view.cluster(&key.sibling(name)).await?.is_some()
        {
            return Err(Hold::new(WaitingFor::FreshCache, "The Cluster has just appeared").into());
        }
        let is_disruptive = |write: &Write| write.disruption.is_some_and(|why| why != Write::OWNER_DELETED);
        // The planners heed the hold, but may have seen a later version of the Cluster.
        if cluster.is_some_and(|cluster| cluster.is_held()) && plan.writes.iter().any(is_disruptive) {
            return Err(Hold::new(WaitingFor::FreshCache, "No Machine of a held Cluster is deleted").into());
        }
        // An object that its controller has not taken up yet is left without a status.
        let is_taken_up = !C::conditions(&mut plan.object).is_empty();
        if C::IS_PRIMARY && (paused.is_true() || is_taken_up) {
            C::conditions(&mut plan.object).set(condition::PAUSED, paused, stamp);
        }
        Ok(Some((live, plan)))
    }

    /// When something that the controller needs cannot be read, the object says that its status may be out of date.
    async fn reconcile(&self, live: &Arc<C::Object>, stamp: Stamp) -> anyhow::Result<Plan<C::Object>> {
        let error = match self.controller.reconcile(self.view, live).await {
            result if !C::IS_PRIMARY => return result,
            Ok(mut plan) => {
                // A controller may give reasons of its own, and takes those back itself.
                let conditions = C::conditions(&mut plan.object);
                if conditions.verdict(condition::BLOCKED).reason == UNREADABLE {
                    conditions.remove(condition::BLOCKED);
                }
                if !live.meta().is_deleting() {
                    update_owner_versions(plan.object.meta_mut());
                    update_provider_versions(self.view, plan.object.meta_mut()).await;
                }
                return Ok(plan);
            }
            Err(error) => error,
        };
        Self::blocked(live, error, stamp)
    }

    fn blocked(live: &Arc<C::Object>, error: anyhow::Error, stamp: Stamp) -> anyhow::Result<Plan<C::Object>> {
        let hold = error.downcast_ref::<Hold>().filter(|hold| hold.reason == WaitingFor::ReadableObject);
        let Some(hold) = hold else { return Err(error) };
        let mut plan = Plan::new(&**live);
        let blocked = Verdict::yes(UNREADABLE).saying(&hold.message);
        C::conditions(&mut plan.object).set(condition::BLOCKED, blocked, stamp);
        C::while_blocked(&mut plan.object, stamp);
        plan.wait(hold.reason, hold);
        Ok(plan)
    }

    async fn carry_out(&mut self, live: &C::Object, plan: Plan<C::Object>) -> Ending {
        let mut own = Own { current: live.clone(), is_status_due: true };
        let wrote = self.write_all_but_status(&mut own, &plan).await;
        self.publish(live, &self.disruption_events()).await;
        let mut reported = Ok(());
        let status = match &wrote {
            Err(error) if plan.status_presumes_writes => {
                let mut object = own.current.clone();
                if !error.is::<Hold>() {
                    C::after_failure(
                        &mut object,
                        &format!("{error:#}"),
                        Stamp::new(live.meta(), self.view.now()),
                    );
                }
                Cow::Owned(object)
            }
            _ => Cow::Borrowed(&plan.object),
        };
        if own.is_status_due {
            let write = Write::edit_status(&own.current, &status);
            // No other write waits, since it may rest on a safety check that would grow stale.
            if write.is_some() {
                worker::step_back_in().await;
            }
            reported = self.send(write).await.map(drop);
        }
        let outcome = match (wrote, reported) {
            (Ok(()), Ok(())) => {
                self.publish(live, &plan.events).await;
                let needs_retry = matches!(plan.outcome, Outcome::Failed(_));
                return Ending { outcome: plan.outcome, wake_at: plan.wake_at, rest: plan.rest, needs_retry };
            }
            (wrote, reported) => [wrote.err(), reported.err()]
                .into_iter()
                .flatten()
                .map(Outcome::from)
                .fold(plan.outcome, worse),
        };
        Ending { outcome, wake_at: plan.wake_at, rest: plan.rest, needs_retry: true }
    }

    async fn write_all_but_status(
        &mut self,
        own: &mut Own<C::Object>,
        plan: &Plan<C::Object>,
    ) -> anyhow::Result<()> {
        let held = own.current.meta();
        let conflicts_key = annotation::conflicts_of(C::NAME);
        self.disputes.lock().load(held.annotation(&conflicts_key).unwrap_or_default());
        let mut guarded = own.current.clone();
        for finalizer in plan.object.meta().finalizers.iter().flatten() {
            guarded.meta_mut().add_finalizer(finalizer);
        }
        if !plan.writes.is_empty() && guarded.meta() != held {
            // The rest of the metadata rides along, to save a write.
            let finalizers = guarded.meta_mut().finalizers.take();
            guarded.meta_mut().clone_from(plan.object.meta());
            guarded.meta_mut().finalizers = finalizers;
            self.edit_own(own, guarded).await?;
        }
        let mut setbacks = Vec::new();
        for chain in plan.writes.chunk_by(|_, next| !next.starts_chain) {
            setbacks.extend(self.send_chain(chain).await.err());
            // The next pass has to learn the fate of that write.
            if !setbacks.is_empty() && self.unsettled.lock().is_some() {
                break;
            }
        }
        // A lost race must not hide a refusal.
        let setback = setbacks.into_iter().min_by_key(anyhow::Error::is::<Hold>);
        let mut wanted = if setback.is_some() { own.current.clone() } else { plan.object.clone() };
        match self.disputes.lock().annotation() {
            Some(conflicts) => wanted.meta_mut().set_annotation(&conflicts_key, &conflicts),
            None => wanted.meta_mut().remove_annotation(&conflicts_key),
        }
        let edited = self.edit_own(own, wanted).await;
        setback.map_or(edited, Err)
    }

    async fn send_chain(&mut self, chain: &[Write]) -> anyhow::Result<()> {
        for write in chain {
            match self.send(Some(write.clone())).await {
                Err(error) if write.is_best_effort && is_routine(&error) => {
                    tracing::debug!(cause = format!("{error:#}"), "skipped a write");
                }
                Err(error) if write.is_best_effort => tracing::warn!(error = format!("{error:#}"), "gave up"),
                result => _ = result?,
            }
        }
        Ok(())
    }

    async fn edit_own(&mut self, own: &mut Own<C::Object>, mut wanted: C::Object) -> anyhow::Result<()> {
        wanted.meta_mut().resource_version.clone_from(&own.current.meta().resource_version);
        match self.send(Write::edit(&own.current, &wanted)).await? {
            Written::Skipped | Written::Evicted | Written::Refused => {}
            Written::Gone => own.is_status_due = false,
            Written::Stored { version, generation } => {
                own.is_status_due &= generation == own.current.meta().generation;
                own.current.meta_mut().clone_from(wanted.meta());
                own.current.meta_mut().resource_version = Some(version);
            }
        }
        Ok(())
    }

    async fn send(&mut self, write: Option<Write>) -> anyhow::Result<Written> {
        let Some(write) = write else {
            METRICS.count_write("patch", &C::Object::KIND.name, "skipped");
            return Ok(Written::Skipped);
        };
        if let Verb::Call { action, body } = &write.verb {
            return self.call(&write, action, body).await;
        }
        let deletes_machine = write.kind == Machine::KIND && matches!(write.verb, Verb::Delete { .. });
        anyhow::ensure!(!deletes_machine || write.disruption.is_some(), "{write} gives no reason");
        let result = if write.is_for_workload {
            let workload = self.view.workload.lock().clone();
            let workload = workload.context("the pass has no workload connection")?;
            writer::send_minding(&workload, &write, self.disputes, self.field_backoff).await
        } else if matches!(write.verb, Verb::ConfirmAbsent | Verb::ConfirmNone { .. }) {
            writer::send(self.cache, &write).await
        } else {
            *self.unsettled.lock() = Some(Box::new((write.kind.clone(), write.key.clone())));
            let result = writer::send_minding(self.cache, &write, self.disputes, self.field_backoff).await;
            if !matches!(&result, Err(WriteError::Api(error)) if error.is_inconclusive()) {
                *self.unsettled.lock() = None;
            }
            result
        };
        if let Err(WriteError::Api(error)) = &result {
            self.note_retry_after(error);
        }
        let written = result.map_err(|error| error.into_pass_error(&write))?;
        if matches!(write.verb, Verb::Apply { .. }) {
            METRICS.count_apply(C::NAME, &write.kind.name, written == Written::Skipped);
        }
        if let Some(reason) = write.disruption {
            METRICS.count_disruptions(C::NAME, reason, 1);
            self.disrupted.entry(reason).or_default().push(write.key.name);
        }
        self.has_written |= !matches!(written, Written::Skipped | Written::Refused);
        Ok(written)
    }

    async fn call(&mut self, write: &Write, action: &'static str, body: &Value) -> anyhow::Result<Written> {
        let callee = self.view.callee.lock().clone().context("the pass has nothing to call")?;
        let waiting = worker::wait_for_workload();
        let result = callee.call(action, body).await;
        drop(waiting);
        // One that names nothing only reads.
        if !write.key.name.is_empty() {
            METRICS.count_write(action, &write.kind.name, if result.is_ok() { "sent" } else { "failed" });
            result.iter().for_each(|()| tracing::info!(%write, "wrote"));
            self.has_written |= result.is_ok();
        }
        result.map(|()| Written::Skipped).with_context(|| write.to_string())
    }

    /// Machines share an event, so that deleting a fleet does not take twice the writes.
    fn disruption_events(&self) -> Vec<Event> {
        const NAMES_PER_EVENT: usize = 10;
        let mut events: Vec<Event> = Vec::new();
        for (&reason, names) in &self.disrupted {
            events.extend(names.chunks(NAMES_PER_EVENT).map(|names| {
                let note =
                    format!("Deleted Machine{} {}", if names.len() > 1 { "s" } else { "" }, names.join(", "));
                Event { is_warning: false, reason, note }
            }));
        }
        events
    }

    async fn publish(&self, live: &C::Object, events: &[Event]) {
        let key = live.meta().key();
        let subject =
            Subject { controller: C::NAME, kind: &C::Object::KIND, key: &key, uid: live.meta().uid() };
        for event in events.iter().filter(|_| self.has_written) {
            events::publish(self.cache, &subject, event).await;
        }
    }
}

/// Whether a write only lost a race, or was held back in a field conflict.
fn is_routine(error: &anyhow::Error) -> bool {
    let reason = error.downcast_ref::<Hold>().map(|hold| hold.reason);
    matches!(reason, Some(WaitingFor::FreshCache | WaitingFor::FieldConflict))
}

pub(super) fn is_selected(watch_filter: &str, metadata: &ObjectMeta, cluster: Option<&Cluster>) -> bool {
    let own = metadata.label(label::WATCH_FILTER);
    own.or_else(|| cluster?.metadata.label(label::WATCH_FILTER)) == Some(watch_filter)
}

fn paused(metadata: &ObjectMeta, cluster: Option<&Cluster>) -> Verdict {
    if cluster.is_some_and(|cluster| cluster.spec.paused == Some(true)) {
        Verdict::yes("Paused").saying("The Cluster has spec.paused set")
    } else if metadata.annotation(annotation::PAUSED).is_some() {
        Verdict::yes("Paused").saying(format!("Annotation {} is set", annotation::PAUSED))
    } else {
        Verdict::no("NotPaused")
    }
}

/// The reconciled object in the course of a pass: its metadata as last written, and the rest as read.
struct Own<K> {
    current: K,
    is_status_due: bool,
}

/// No failure hides another, and a setback says more than the wait that was planned.
fn worse(earlier: Outcome, later: Outcome) -> Outcome {
    match (earlier, later) {
        (Outcome::Failed(first), Outcome::Failed(second)) => {
            Outcome::Failed(format!("{first}; then {second}"))
        }
        (failed @ Outcome::Failed(_), _) => failed,
        (_, later) => later,
    }
}
