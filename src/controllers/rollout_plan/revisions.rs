//! Stores a revision once an edit of the class has settled, adopts restored ones, and deletes those that are no longer needed.

use capstan_api::fleet::{ClassRevision, RolloutPlan, Settling};
use capstan_api::{ClusterClass, MetaExt, ObjectMeta, Owner, Resource, Time, Timestamp, caching};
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
    /// The class's stored revisions.
    stored: Vec<ObjectMeta>,
    is_present_stored: bool,
    /// The class, unless it is being deleted.
    owner: Option<Owner>,
}

impl Revisions {
    pub(super) async fn read(view: &View, plan: &RolloutPlan) -> Result<Self, Wait> {
        let present = class_revision::of_class(view, &plan.class_key()).await;
        let mut revisions = Self { present, stored: Vec::new(), is_present_stored: false, owner: None };
        if let Ok(present) = &revisions.present {
            let class = view.get::<ClusterClass>(&plan.class_key()).await?;
            revisions.owner = class.filter(|it| !it.metadata.is_deleting()).map(|it| Owner::of(&*it));
            revisions.is_present_stored = view.get::<ClassRevision>(&present.metadata.key()).await?.is_some();
            // They are found by name, because a restored revision has no owner. Long names can share a prefix.
            let keep = |it: &ClassRevision| {
                if it.metadata.owners().iter().all(|owner| owner.name == plan.spec.class_name) {
                    revisions.stored.push(it.metadata.clone());
                }
            };
            view.for_each(caching::revisions_named(class_revision::name_prefix(&plan.class_key())), keep)
                .await?;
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
                self.adopt(plan);
                let message = format!("An edit of the class must stay unchanged until {settled_at}");
                return Ok((state, Some(Delay::new(reason::SETTLING, message))));
            }
            state.set_revision(name);
            plan.normal_event("NewRevision", format!("Rolling out ClassRevision {name}"));
            self.prune(&state, members, plan);
        } else {
            self.adopt(plan);
        }
        if !self.is_present_stored {
            plan.add_write_chain([Write::create(present)]);
            plan.status_depends_on_writes = true;
        }
        Ok((state, None))
    }

    /// Without its owner, a revision would outlive its class, and `clusterctl move` would leave it behind.
    fn adopt(&self, plan: &mut Plan<RolloutPlan>) {
        let Some(owner) = &self.owner else { return };
        for revision in &self.stored {
            let mut owned = revision.clone();
            owner.add_to(&mut owned);
            plan.add_write_chain(
                Write::edit_metadata(&ClassRevision::KIND, revision, &owned).map(Write::best_effort),
            );
        }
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
