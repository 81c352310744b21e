//! A change to a topology's version.
//!
//! It is measured from what the control plane runs, not from the stored spec. So a mistyped version can be taken back,
//! and two quick edits cannot skip a minor version between them.

use capstan_api::cluster_class::ClusterClassSpec;
use capstan_api::names::annotation::SKIP_VERSION_CHECK;
use capstan_api::version::{self, Version};

use super::annotation;
use crate::admission::facts::Facts;
use crate::admission::field::Field;
use crate::admission::findings::Findings;

const VERSION: &str = "spec.topology.version";

fn is_changed(cluster: &Field, stored: &Field) -> bool {
    let read = |cluster: &Field| cluster.at(VERSION).text().and_then(version::parse);
    stored.is_set() && read(cluster) != read(stored)
}

pub(super) fn is_judged(cluster: &Field, stored: &Field) -> bool {
    is_changed(cluster, stored) && !annotation(cluster, SKIP_VERSION_CHECK).is_set()
}

pub(super) fn validate(
    cluster: &Field,
    stored: &Field,
    class: Option<&ClusterClassSpec>,
    facts: &Facts,
    found: &mut Findings,
) {
    let field = cluster.at(VERSION);
    let Some(wanted) = release(&field).filter(|_| is_changed(cluster, stored)) else { return };
    if !is_judged(cluster, stored) {
        return found.warn(&field, format!("is not checked, because of the annotation {SKIP_VERSION_CHECK}"));
    }
    let running = running(stored, facts.control_plane.as_ref().map(Field::root));
    let is_chained = class.is_some_and(|class| !class.kubernetes_versions.is_empty());
    if let Some(newest) = running.iter().max().filter(|newest| wanted < **newest) {
        found.invalid(
            &field,
            format!("the control plane has v{newest}, and cannot go back: use that or a later one"),
        );
    } else if let (false, Err(problem)) = (is_chained, version::check_step(&running, &wanted)) {
        found.invalid(&field, problem);
    }
}

/// The versions that members of the control plane have run, or may have.
fn running(stored: &Field, control_plane: Option<Field>) -> Vec<Version> {
    let counted =
        |list: Field| -> Vec<Version> { list.items().filter_map(|it| release(&it.at("version"))).collect() };
    let remembered = counted(stored.at("status.controlPlane.versions"));
    let Some(control_plane) = control_plane else {
        let asked = release(&stored.at(VERSION)).filter(|_| stored.at("spec.controlPlaneRef").is_set());
        return if remembered.is_empty() { asked.into_iter().collect() } else { remembered };
    };
    let status = control_plane.at("status");
    let has_served = [
        stored.at("status.initialization.controlPlaneInitialized"),
        status.at("initialization.controlPlaneInitialized"),
        status.at("initialized"),
    ];
    let reported = counted(status.at("versions"));
    let oldest = release(&status.at("version"));
    // A restored control plane has no status yet, and must not pass for one that has never started.
    let has_looked =
        !reported.is_empty() || status.at("replicas").is_set() || status.at("initialized").is_set();
    if has_looked && !has_served.iter().any(|flag| flag.value == true) {
        Vec::new()
    } else if reported.is_empty() {
        // Such a provider does not say whether a member has reached the version that it was asked for.
        oldest.into_iter().chain(release(&control_plane.at("spec.version"))).chain(remembered).collect()
    } else {
        reported
    }
}

/// The three numbers alone, as distributions add suffixes that are in no order. Hosted providers may give only two.
fn release(field: &Field) -> Option<Version> {
    let numbers = field.text()?.trim_start_matches('v').split(['-', '+']).next()?;
    version::parse(numbers).or_else(|| version::parse(&format!("{numbers}.0")))
}
