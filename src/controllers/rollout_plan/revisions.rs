//! Stores a revision once an edit of the class has settled, and deletes those that are no longer needed.

use capstan_api::fleet::{ClassRevision, RolloutPlan, Settling};
use capstan_api::{Index, MetaExt, ObjectMeta, Resource, Time, Timestamp};
use capstan_fleet::waves::{PlanState, Settings};
use capstan_fleet::{Delay, reason};
use capstan_runtime::{Plan, View, Wait, Write};

use super::members::Members;
use crate::shared::class_revision;

/// How many revisions are kept besides those in use. A restore may bring back a Cluster that needs one.
const SPARE_REVISIONS: usize = 3;

pub(super) struct Revisions {
    /// The class as it is now. An error says why it cannot become a revision.
    present: Result<ClassRevision, Wait>,
    is_present_stored: bool,
    /// The class's stored revisions.
    stored: Vec<ObjectMeta>,
}

impl Revisions {
    pub(super) async fn read(view: &View, plan: &RolloutPlan) -> Result<Self, Wait> {
        let present = class_revision::of_class(view, &plan.class_key()).await;
        let mut revisions = Self { present, is_present_stored: false, stored: Vec::new() };
        if let Ok(present) = &revisions.present {
            revisions.is_present_stored = view.get::<ClassRevision>(&present.metadata.key()).await?.is_some();
            for class in present.metadata.owners() {
                let keep = |it: &ClassRevision| revisions.stored.push(it.metadata.clone());
                view.for_each(Index::owner(class.uid.clone()), keep).await?;
            }
        }
        Ok(revisions)
    }

    /// Returns the plan's state with the revision that its Clusters are to get, and a delay while the class differs from
    /// that. Fails if the plan has no revision yet.
    pub(super) fn plan(
        &self,
        settings: &Settings<'_>,
        members: &Members,
        now: Timestamp,
        plan: &mut Plan<RolloutPlan>,
    ) -> Result<(PlanState, Option<Delay>), Wait> {
        let (stored_state, seen) = (PlanState::of(&plan.object.metadata), plan.object.status.settling.take());
        let present = match (&self.present, &stored_state) {
            (Ok(present), _) => present,
            (Err(wait), Some(state)) => {
                return Ok((state.clone(), Some(Delay::new(reason::SETTLING, &wait.message))));
            }
            (Err(wait), None) => return Err(wait.clone()),
        };
        let name = present.metadata.name();
        // The Clusters of a new plan are following the class anyway, so its first revision need not settle.
        let mut state =
            stored_state.unwrap_or_else(|| PlanState::starting_at(name, members.admitted_revisions()));
        if state.revision != name {
            let since = seen
                .filter(|seen| seen.revision == name && seen.since.0 <= now)
                .map_or(now, |seen| seen.since.0);
            let settled_at = since.checked_add(settings.settle).unwrap_or(Timestamp::MAX);
            if now < settled_at {
                plan.object.status.settling =
                    Some(Settling { revision: name.to_owned(), since: Time(since) });
                plan.requeue_at(settled_at);
                let message = format!("An edit of the class must stay unchanged until {settled_at}");
                return Ok((state, Some(Delay::new(reason::SETTLING, message))));
            }
            state.set_revision(name);
            plan.normal_event("NewRevision", format!("Rolling out ClassRevision {name}"));
            self.prune(&state, members, plan);
        }
        if !self.is_present_stored {
            plan.add_write_chain([Write::create(present)]);
            plan.status_depends_on_writes = true;
        }
        Ok((state, None))
    }

    fn prune(&self, state: &PlanState, members: &Members, plan: &mut Plan<RolloutPlan>) {
        let mut in_use = Vec::from_iter(members.admitted_revisions());
        in_use
            .extend([&state.revision, &state.stable_revision, &state.previous_revision].map(String::as_str));
        let mut unused = Vec::from_iter(self.stored.iter().filter(|it| !in_use.contains(&it.name())));
        unused.sort_by_key(|it| &it.creation_timestamp);
        for revision in unused.into_iter().rev().skip(SPARE_REVISIONS) {
            plan.add_write_chain(Write::delete(&ClassRevision::KIND, revision).map(Write::best_effort));
        }
    }
}
