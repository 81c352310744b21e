//! Validates a change to a topology's version.
//!
//! The new version is compared with what the control plane runs, not with the stored spec. So a mistyped version can be
//! reverted, and two quick edits cannot together skip a minor version.

use capstan_api::cluster_class::ClusterClassSpec;
use capstan_api::hooks::Hook;
use capstan_api::names::annotation::{PENDING_HOOKS, SKIP_VERSION_CHECK};
use capstan_api::version::{self, Version};

use super::annotation;
use crate::admission::field::Field;
use crate::admission::findings::Findings;
use crate::admission::related::RelatedObjects;

const VERSION: &str = "spec.topology.version";

fn is_changed(cluster: &Field, stored: &Field) -> bool {
    let read = |cluster: &Field| cluster.at(VERSION).text().and_then(version::parse);
    stored.is_set() && read(cluster) != read(stored)
}

/// Whether the version changes, and no annotation turns the check off.
pub(super) fn is_checked(cluster: &Field, stored: &Field) -> bool {
    is_changed(cluster, stored) && !annotation(cluster, SKIP_VERSION_CHECK).is_set()
}

pub(super) fn validate(
    cluster: &Field,
    stored: &Field,
    class: Option<&ClusterClassSpec>,
    related: &RelatedObjects,
    findings: &mut Findings,
) {
    let field = cluster.at(VERSION);
    let Some(desired) = release(&field).filter(|_| is_changed(cluster, stored)) else { return };
    if !is_checked(cluster, stored) {
        return findings
            .warn(&field, format!("is not checked, because of the annotation {SKIP_VERSION_CHECK}"));
    }
    // A higher version would become part of the upgrade under way, and so would never be shown to BeforeClusterUpgrade. A
    // lower one is allowed, because it may correct a typing error.
    let pending = annotation(stored, PENDING_HOOKS).text().unwrap_or_default();
    let is_upgrading = pending.split(',').any(|hook| hook.trim() == Hook::AfterClusterUpgrade.to_string());
    if is_upgrading && release(&stored.at(VERSION)).is_some_and(|present| desired > present) {
        let cause = "the last upgrade is not over, or its \"AfterClusterUpgrade\" hook is still blocking";
        return findings.invalid(&field, format!("cannot be raised yet, because {cause}"));
    }
    let running = running(stored, related.control_plane.as_ref().map(Field::root));
    // If the class lists versions or has an extension plan them, the topology controller upgrades through those, so the
    // target may skip minor versions.
    let has_version_list = class.is_some_and(|class| {
        !class.kubernetes_versions.is_empty()
            || class.upgrade.external.generate_upgrade_plan_extension.is_some()
    });
    if let Some(newest) = running.iter().max().filter(|newest| desired < **newest) {
        findings.invalid(
            &field,
            format!("the control plane has v{newest}, and cannot go back: use that or a later one"),
        );
    } else if !has_version_list && let Err(problem) = version::check_upgrade(&running, &desired) {
        findings.invalid(&field, problem);
    }
}

/// The versions that members of the control plane have run, or may have.
fn running(stored: &Field, control_plane: Option<Field>) -> Vec<Version> {
    let counted =
        |list: Field| -> Vec<Version> { list.items().filter_map(|it| release(&it.at("version"))).collect() };
    let in_cluster_status = counted(stored.at("status.controlPlane.versions"));
    let Some(control_plane) = control_plane else {
        let asked = release(&stored.at(VERSION)).filter(|_| stored.at("spec.controlPlaneRef").is_set());
        return if in_cluster_status.is_empty() { asked.into_iter().collect() } else { in_cluster_status };
    };
    let status = control_plane.at("status");
    let initialized_flags = [
        stored.at("status.initialization.controlPlaneInitialized"),
        status.at("initialization.controlPlaneInitialized"),
        status.at("initialized"),
    ];
    let reported = counted(status.at("versions"));
    let oldest = release(&status.at("version"));
    // A control plane that was restored from a backup has no status yet. It must not be mistaken for one that has never
    // started.
    let has_status =
        !reported.is_empty() || status.at("replicas").is_set() || status.at("initialized").is_set();
    if has_status && !initialized_flags.iter().any(|flag| flag.value == true) {
        Vec::new()
    } else if reported.is_empty() {
        // Without `status.versions`, the provider does not say whether a member has reached `spec.version`.
        oldest
            .into_iter()
            .chain(release(&control_plane.at("spec.version")))
            .chain(in_cluster_status)
            .collect()
    } else {
        reported
    }
}

/// Parses only major, minor and patch, because the suffixes that distributions add have no order. Hosted providers may
/// leave out the patch number.
fn release(field: &Field) -> Option<Version> {
    let numbers = field.text()?.trim_start_matches('v').split(['-', '+']).next()?;
    version::parse(numbers).or_else(|| version::parse(&format!("{numbers}.0")))
}
