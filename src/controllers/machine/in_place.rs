//! Has the UpdateMachine handler carry out an in-place update that the Machine's owner has started, and cleans up
//! afterwards. The owner may be any provider's control plane.
//!
//! The Machine's annotation `update-in-progress` is removed first, and its pending hook last. So a hook without the
//! annotation means that the update is done.

use capstan_api::conditions::ConditionState;
use capstan_api::contract::{ExternalLookup, WholeObject};
use capstan_api::hooks::Hook;
use capstan_api::names::{annotation, condition};
use capstan_api::{Machine, MetaExt, ObjectMeta, Resource};
use capstan_extensions::{Extensions, HookOutcome, HookState};
use capstan_runtime::{Plan, View, Wait, WaitingFor, Write};
use serde_json::{Value, json};

use crate::shared::external;
use crate::shared::in_place::question;

const UPDATING: &str = "InPlaceUpdating";
const FAILED: &str = "InPlaceUpdateFailed";

/// How far an update has got.
pub(super) enum Stage {
    /// The owner has yet to finish marking the Machine and its objects, or the Machine is not running yet.
    Starting(String),
    /// It has the request's fields.
    Running(HookState, Value),
    /// It has the writes that remove the annotation from the Machine's objects.
    CleaningUp(Vec<Write>),
}

fn is_marked(object: &ObjectMeta) -> bool {
    object.annotation(annotation::UPDATE_IN_PROGRESS).is_some()
}

/// `None` unless an update is under way. The update of a Machine that is being deleted is abandoned.
pub(super) async fn observe(
    view: &View,
    extensions: &Extensions,
    machine: &Machine,
) -> Result<Option<Stage>, Wait> {
    let (Machine { metadata, spec, status }, hook) = (machine, Hook::UpdateMachine);
    if !machine.is_updating() || metadata.is_deleting() {
        return Ok(None);
    }
    let starting = |message: &str| Ok(Some(Stage::Starting(message.to_owned())));
    if !hook.is_pending_on(metadata) {
        return starting("Waiting for the Machine's owner to start the update");
    }
    let mut objects = Vec::new();
    for (field, reference) in [
        ("infrastructureMachine", Some(&spec.infrastructure_ref)),
        ("bootstrapConfig", spec.bootstrap.config_ref.as_ref()),
    ] {
        match external::exclusive::<Machine, WholeObject>(view, machine, reference).await? {
            Some(ExternalLookup::Found(found)) => objects.push((field, found)),
            Some(ExternalLookup::Absent(kind, key)) if is_marked(metadata) => {
                return starting(&format!("{} {} does not exist", kind.name, key.name));
            }
            Some(ExternalLookup::Unusable(cause)) => return starting(&cause.message),
            Some(ExternalLookup::Absent(..)) | None => {}
        }
    }
    if !is_marked(metadata) {
        let writes = objects.iter().filter_map(|(_, found)| {
            let mut cleaned = found.metadata.clone();
            cleaned.remove_annotation(annotation::UPDATE_IN_PROGRESS);
            Write::edit_metadata(&found.kind, &found.metadata, &cleaned)
        });
        return Ok(Some(Stage::CleaningUp(writes.collect())));
    }
    if let Some((_, unmarked)) = objects.iter().find(|(_, found)| !is_marked(&found.metadata)) {
        return starting(&format!("Waiting for the Machine's owner to update {}", unmarked.title()));
    } else if status.initialization.infrastructure_provisioned != Some(true) || status.node_ref.is_none() {
        return starting("Waiting for the Machine to have a Node");
    }
    let mut desired = json!({"machine": question::object(&Machine::KIND, metadata, &json!(spec))});
    for (field, found) in &objects {
        desired[field] = question::object(&found.kind, &found.metadata, &found.fields.0["spec"]);
    }
    let failed = |message: String| HookState { hook, outcome: HookOutcome::Failed(message), is_due: false };
    let state = match extensions.only_handler(view, hook, &metadata.key().namespace).await {
        Ok(Some(handler)) => {
            // A reply counts only for the specs that it was given for.
            let specs: Vec<&Value> = objects.iter().map(|(_, found)| &found.fields.0["spec"]).collect();
            extensions.calls(view).state_of(
                view,
                hook,
                vec![handler],
                &(&spec.version, &spec.failure_domain, specs),
            )
        }
        Ok(None) => failed("No extension has an UpdateMachine handler for this namespace".to_owned()),
        Err(wait) => failed(wait.message),
    };
    Ok(Some(Stage::Running(state, json!({"desired": desired}))))
}

/// Returns the Updating condition.
pub(super) fn plan(stage: Option<&Stage>, plan: &mut Plan<Machine>) -> ConditionState {
    let finishing = ConditionState::yes(UPDATING).with_message("The extension has finished");
    match stage {
        None => ConditionState::no("NotUpdating"),
        Some(Stage::Starting(message)) => {
            plan.wait(WaitingFor::Owner, message);
            ConditionState::yes(UPDATING).with_message(message)
        }
        Some(Stage::CleaningUp(writes)) => {
            plan.add_write_chain(writes.clone());
            Hook::UpdateMachine.set_pending_on(&mut plan.object.metadata, false);
            plan.normal_event("SuccessfulInPlaceUpdate", "The Machine has been updated in place");
            finishing
        }
        Some(Stage::Running(state, request)) => {
            let Some(wait) = state.wait() else {
                plan.object.metadata.remove_annotation(annotation::UPDATE_IN_PROGRESS);
                return finishing;
            };
            plan.add_write_chain(state.call(|| request.clone()));
            plan.wait(wait.reason, &wait);
            let stored = plan.object.status.conditions.state(condition::UPDATING);
            match state.outcome {
                _ if state.is_reported_in(&stored.message) => stored,
                HookOutcome::Failed(_) => ConditionState::yes(FAILED).with_message(wait.message),
                _ => ConditionState::yes(UPDATING).with_message(wait.message),
            }
        }
    }
}
