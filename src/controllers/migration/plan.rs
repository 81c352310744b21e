//! What a CRD needs, and what is recorded in it afterwards.

use capstan_api::names::annotation;
use capstan_api::{CustomResourceDefinition, Kind, MetaExt, Resource};
use capstan_runtime::Write;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
#[value(rename_all = "verbatim")]
pub(super) enum Phase {
    StorageVersionMigration,
    CleanupManagedFields,
    All,
    /// What an empty list, or a trailing comma, leaves.
    #[value(name = "", hide = true)]
    Nothing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Work {
    /// Every object has to be stored anew.
    pub rewrites: bool,
    pub cleans: bool,
}

impl Work {
    /// `None` if there is none. A CRD that stores another version than Capstan's is not Capstan's to migrate.
    pub(super) fn of(definition: &CustomResourceDefinition, kind: &Kind, skipped: &[Phase]) -> Option<Self> {
        if definition.storage_version() != Some(&kind.version) || definition.metadata.is_deleting() {
            return None;
        }
        let runs = |phase| !skipped.contains(&phase) && !skipped.contains(&Phase::All);
        let is_recorded =
            definition.metadata.annotation(annotation::MIGRATED_GENERATION) == Some(&generation(definition));
        let rewrites = runs(Phase::StorageVersionMigration) && !stores_only(definition, kind);
        let cleans = runs(Phase::CleanupManagedFields) && !is_recorded;
        (rewrites || cleans).then_some(Self { rewrites, cleans })
    }
}

fn generation(definition: &CustomResourceDefinition) -> String {
    definition.metadata.generation.unwrap_or_default().to_string()
}

fn stores_only(definition: &CustomResourceDefinition, kind: &Kind) -> bool {
    definition.stored_versions() == [&*kind.version]
}

/// The next write to the CRD, once `work` has been done for its state `before`. Cluster API skips both of its phases
/// for a CRD that has the annotation, so that is set only when nothing is left.
pub(super) fn record(
    before: &CustomResourceDefinition,
    now: &CustomResourceDefinition,
    kind: &Kind,
    work: Work,
) -> Option<Write> {
    if (now.metadata.uid(), now.metadata.generation) != (before.metadata.uid(), before.metadata.generation) {
        return None;
    }
    if !stores_only(now, kind) {
        return Write::edit_status(now, &now.storing_only(&kind.version)).filter(|_| work.rewrites);
    }
    let mut wanted = now.metadata.clone();
    wanted.set_annotation(annotation::MIGRATED_GENERATION, &generation(now));
    Write::edit_metadata(&CustomResourceDefinition::KIND, &now.metadata, &wanted).filter(|_| work.cleans)
}

#[cfg(test)]
mod tests {
    use capstan_api::Machine;
    use serde_json::{Value, json};

    use super::*;

    const BOTH: Work = Work { rewrites: true, cleans: true };
    const CLEANING: Work = Work { rewrites: false, cleans: true };
    const REWRITING: Work = Work { rewrites: true, cleans: false };

    /// At generation 2, with objects in both versions.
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
        for (edit, skipped, work) in [
            (json!({}), vec![Phase::Nothing], Some(BOTH)),
            (json!({}), vec![Phase::StorageVersionMigration], Some(CLEANING)),
            (json!({}), vec![Phase::CleanupManagedFields], Some(REWRITING)),
            (json!({}), vec![Phase::All], None),
            (recorded, vec![], Some(REWRITING)),
            (trimmed("1"), vec![], Some(CLEANING)),
            (trimmed("2"), vec![], None),
            (old_storage, vec![], None),
        ] {
            assert_eq!(Work::of(&definition(edit.clone()), &Machine::KIND, &skipped), work, "{edit}");
        }
    }

    #[test]
    fn only_what_was_done_for_this_generation_is_recorded() {
        for (now, work, patch) in [
            (json!({}), BOTH, Some(json!({"status": {"storedVersions": ["v1beta2"]}}))),
            (json!({}), CLEANING, None),
            (json!({"metadata": {"generation": 3}}), BOTH, None),
            (json!({"metadata": {"uid": "b"}}), BOTH, None),
            (trimmed("1"), CLEANING, Some(json!({"metadata": trimmed("2")["metadata"]}))),
            (trimmed("1"), REWRITING, None),
        ] {
            let write = record(&definition(json!({})), &definition(now.clone()), &Machine::KIND, work);
            assert_eq!(write.and_then(|it| it.body().cloned()), patch, "{now}");
        }
    }
}
