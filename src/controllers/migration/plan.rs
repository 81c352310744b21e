//! Decides which phases of the migration a CRD needs, and what to record in the CRD afterwards.

use capstan_api::names::annotation;
use capstan_api::{CustomResourceDefinition, Kind, MetaExt, Resource};
use capstan_runtime::Write;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
#[value(rename_all = "verbatim")]
pub(super) enum Phase {
    StorageVersionMigration,
    CleanupManagedFields,
    All,
    /// The value that an empty list or a trailing comma gives.
    #[value(name = "", hide = true)]
    Nothing,
}

/// The phases that a CRD still needs, and that the user has not skipped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct PendingPhases {
    /// Every object has to be stored again.
    pub migrate_storage: bool,
    /// The versions that are not served have to be removed from the objects' `managedFields`.
    pub clean_managed_fields: bool,
}

impl PendingPhases {
    /// `None` if no phase is needed. A CRD whose storage version is not the one that Capstan uses is left alone.
    pub(super) fn of(definition: &CustomResourceDefinition, kind: &Kind, skipped: &[Phase]) -> Option<Self> {
        if definition.storage_version() != Some(&kind.version) || definition.metadata.is_deleting() {
            return None;
        }
        let runs = |phase| !skipped.contains(&phase) && !skipped.contains(&Phase::All);
        let is_recorded =
            definition.metadata.annotation(annotation::MIGRATED_GENERATION) == Some(&generation(definition));
        let migrate_storage = runs(Phase::StorageVersionMigration) && !stores_only(definition, kind);
        let clean_managed_fields = runs(Phase::CleanupManagedFields) && !is_recorded;
        (migrate_storage || clean_managed_fields).then_some(Self { migrate_storage, clean_managed_fields })
    }
}

fn generation(definition: &CustomResourceDefinition) -> String {
    definition.metadata.generation.unwrap_or_default().to_string()
}

fn stores_only(definition: &CustomResourceDefinition, kind: &Kind) -> bool {
    definition.stored_versions() == [&*kind.version]
}

/// The next write to the CRD, once `phases` have finished. `before` is the CRD as it was when they started, and nothing
/// is recorded if it has since been replaced or its spec has changed.
///
/// Cluster API skips both of its phases for a CRD that has the annotation, so the annotation is set only when nothing
/// is left to do.
pub(super) fn record_completion(
    before: &CustomResourceDefinition,
    latest: &CustomResourceDefinition,
    kind: &Kind,
    phases: PendingPhases,
) -> Option<Write> {
    if (latest.metadata.uid(), latest.metadata.generation)
        != (before.metadata.uid(), before.metadata.generation)
    {
        return None;
    }
    if !stores_only(latest, kind) {
        return Write::edit_status(latest, &latest.storing_only(&kind.version))
            .filter(|_| phases.migrate_storage);
    }
    let mut desired = latest.metadata.clone();
    desired.set_annotation(annotation::MIGRATED_GENERATION, &generation(latest));
    Write::edit_metadata(&CustomResourceDefinition::KIND, &latest.metadata, &desired)
        .filter(|_| phases.clean_managed_fields)
}

#[cfg(test)]
mod tests {
    use capstan_api::Machine;
    use serde_json::{Value, json};

    use super::*;

    const BOTH: PendingPhases = PendingPhases { migrate_storage: true, clean_managed_fields: true };
    const CLEANING: PendingPhases = PendingPhases { migrate_storage: false, clean_managed_fields: true };
    const REWRITING: PendingPhases = PendingPhases { migrate_storage: true, clean_managed_fields: false };

    /// A CRD at generation 2, with objects stored in both versions.
    fn definition(edit: Value) -> CustomResourceDefinition {
        let mut crd = json!({
            "metadata": {"name": "machines.cluster.x-k8s.io", "uid": "a", "generation": 2},
            "spec": {"versions": [{"name": "v1beta2", "served": true, "storage": true}]},
            "status": {"storedVersions": ["v1beta1", "v1beta2"]},
        });
        json_patch::merge(&mut crd, &edit);
        serde_json::from_value(crd).unwrap()
    }

    fn trimmed(recorded: &str) -> Value {
        let annotations = json!({annotation::MIGRATED_GENERATION: recorded});
        json!({"metadata": {"annotations": annotations}, "status": {"storedVersions": ["v1beta2"]}})
    }

    #[test]
    fn each_phase_runs_while_it_is_needed_and_not_skipped() {
        let old_storage =
            json!({"spec": {"versions": [{"name": "v1beta1", "served": true, "storage": true}]}});
        let recorded = json!({"metadata": trimmed("2")["metadata"]});
        for (edit, skipped, phases) in [
            (json!({}), vec![Phase::Nothing], Some(BOTH)),
            (json!({}), vec![Phase::StorageVersionMigration], Some(CLEANING)),
            (json!({}), vec![Phase::CleanupManagedFields], Some(REWRITING)),
            (json!({}), vec![Phase::All], None),
            (recorded, vec![], Some(REWRITING)),
            (trimmed("1"), vec![], Some(CLEANING)),
            (trimmed("2"), vec![], None),
            (old_storage, vec![], None),
        ] {
            assert_eq!(
                PendingPhases::of(&definition(edit.clone()), &Machine::KIND, &skipped),
                phases,
                "{edit}"
            );
        }
    }

    #[test]
    fn only_what_was_done_for_this_generation_is_recorded() {
        for (latest, phases, patch) in [
            (json!({}), BOTH, Some(json!({"status": {"storedVersions": ["v1beta2"]}}))),
            (json!({}), CLEANING, None),
            (json!({"metadata": {"generation": 3}}), BOTH, None),
            (json!({"metadata": {"uid": "b"}}), BOTH, None),
            (trimmed("1"), CLEANING, Some(json!({"metadata": trimmed("2")["metadata"]}))),
            (trimmed("1"), REWRITING, None),
        ] {
            let write = record_completion(
                &definition(json!({})),
                &definition(latest.clone()),
                &Machine::KIND,
                phases,
            );
            assert_eq!(write.and_then(|it| it.body().cloned()), patch, "{latest}");
        }
    }
}
