//! What a class owes to the Clusters that are built from it.

use capstan_api::cluster_class::ClusterClassSpec;
use capstan_api::conditions::name_some;
use capstan_api::{Key, MetaExt, ObjectMeta};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::admission::facts::{Facts, Needs, User};
use crate::admission::field::Field;
use crate::admission::findings::Findings;
use crate::admission::topology::fit;

/// All that [`fit`] reads of a class.
const RELIED_ON: [&str; 3] = ["spec.controlPlane", "spec.workers", "spec.kubernetesVersions"];

/// On deletion, `class` is unset.
pub(in crate::admission) fn needs(class: &Field, stored: &Field) -> Needs {
    let matters =
        !class.is_set() || RELIED_ON.iter().any(|path| class.at(path).value != stored.at(path).value);
    let key: Option<Key> = ObjectMeta::deserialize(stored.at("metadata").value).ok().map(|it| it.key());
    Needs { users_of: key.filter(|_| matters), ..Needs::default() }
}

pub(in crate::admission) fn validate_for_users(
    class: &Field,
    stored: &Field,
    facts: &Facts,
    found: &mut Findings,
) {
    if facts.users.is_empty() {
        return;
    }
    if !class.is_set() {
        let keys: Vec<String> = facts.users.iter().map(|user| user.key.to_string()).collect();
        let users = name_some("Cluster", &keys.iter().map(String::as_str).collect::<Vec<_>>());
        let message =
            format!("cannot be deleted while it is used by {users}: delete or rebase its Clusters first");
        return found.forbidden(&class.at("metadata.name"), message);
    }
    let read = |class: &Field| ClusterClassSpec::deserialize(class.at("spec").value);
    let Ok(wanted) = read(class) else { return };
    let former = read(stored).ok();
    for user in &facts.users {
        let mut harm = misfits(user, &wanted);
        if let Some(former) = former.as_ref().filter(|_| !harm.is_empty()) {
            harm.forgive(&misfits(user, former));
        }
        for line in harm.lines() {
            found.forbidden(
                &class.at("spec"),
                format!("this would break Cluster {}, so change that first: {line}", user.key),
            );
        }
    }
}

fn misfits(user: &User, class: &ClusterClassSpec) -> Findings {
    let topology: Value = serde_json::from_str(&user.topology).unwrap_or_default();
    let (cluster, mut found) = (json!({"spec": {"topology": topology}}), Findings::default());
    let topology = Field::root(&cluster).at("spec.topology");
    fit::validate_version(&topology, class, &mut found);
    fit::validate_parts(&topology, class, &mut found);
    found
}
