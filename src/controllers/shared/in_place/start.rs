//! Hands a Machine that has the annotation `update-in-progress` to the Machine controller.

use capstan_api::contract::{ExternalLookup, ExternalObject};
use capstan_api::hooks::Hook;
use capstan_api::names::annotation;
use capstan_api::{Machine, MetaExt};
use capstan_runtime::{Wait, WaitingFor, Write};

use crate::shared::replica::{MachineFactory, ObservedMachine, ResolvedTemplate};

/// One chain, which gives the Machine's two objects their new specs, and then gives the Machine `desired` and makes
/// UpdateMachine pending. Until that last write the update counts as not started, so after a crash the chain is simply
/// planned again.
pub(crate) fn writes<R>(
    factory: &MachineFactory<'_>,
    observed: &ObservedMachine<R>,
    mut desired: Machine,
) -> Result<Vec<Write>, Wait> {
    let (machine, mut chain) = (&*observed.machine, Vec::new());
    for (lookup, template) in [
        (&observed.infrastructure, Some(&factory.infrastructure)),
        (&observed.bootstrap, factory.bootstrap.as_ref()),
    ] {
        let Some(template) = template else { continue };
        let live = lookup
            .as_ref()
            .and_then(ExternalLookup::found)
            .filter(|live| live.kind.name == template.kind.name);
        let missing =
            || format!("Machine {} has no {} to update", machine.metadata.name(), template.kind.name);
        chain.extend(update_object(
            factory,
            template,
            machine,
            live.ok_or_else(|| Wait::new(WaitingFor::Machines, missing()))?,
        ));
    }
    desired.metadata.remove_annotation(annotation::PENDING_ACKNOWLEDGE_MOVE);
    Hook::UpdateMachine.set_pending_on(&mut desired.metadata, true);
    chain.extend(Write::edit(machine, &desired));
    Ok(chain)
}

/// An object that was made from this very template keeps its spec. The extension was shown no change to it, and applying
/// it again could undo what its provider has filled in.
fn update_object<R>(
    factory: &MachineFactory<'_>,
    template: &ResolvedTemplate,
    machine: &Machine,
    live: &ExternalObject<R>,
) -> Option<Write> {
    if template.is_origin_of(&live.metadata) {
        let mut marked = live.metadata.clone();
        marked.set_annotation(annotation::UPDATE_IN_PROGRESS, "");
        return Write::edit_metadata(&live.kind, &live.metadata, &marked);
    }
    let mut intent = factory.intent_for(template, machine, &live.metadata.key());
    intent["metadata"]["annotations"][annotation::UPDATE_IN_PROGRESS] = "".into();
    // The host keeps its certificates.
    if let Some(mark) = live.metadata.annotation(annotation::CERTIFICATES) {
        intent["metadata"]["annotations"][annotation::CERTIFICATES] = mark.into();
    }
    Some(Write::apply_to(factory.desired_machine.managers.main, &template.kind, &live.metadata, intent))
}
