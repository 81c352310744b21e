//! Groups equal changes, so that an edit which reaches a whole fleet is shown once.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::report::{Change, Forecast};

/// The files' changes that differ only in the object that they are made to.
pub(super) fn equal_changes(changes: &[Change]) -> Vec<Vec<&Change>> {
    group_by(changes, |change| json!([change.action, change.kind, change.fields]).to_string())
}

/// The Clusters whose topologies change in the same way. Within each group, those whose Machines also fare alike are
/// grouped again.
pub(super) fn equal_forecasts(forecasts: &[Forecast]) -> Vec<Vec<Vec<&Forecast>>> {
    let outcome = |forecast: &Forecast| {
        let rollouts =
            forecast.rollouts.iter().map(|it| json!([it.kind, it.effect, it.count, it.reasons, it.versions]));
        json!([Vec::from_iter(rollouts), forecast.notes, forecast.error]).to_string()
    };
    group_by(forecasts, changes_without_names).into_iter().map(|group| group_by(group, outcome)).collect()
}

/// Each Cluster's objects have their own generated names. So a name, and a reference to it, is replaced by the position
/// of that object's change.
fn changes_without_names(forecast: &Forecast) -> String {
    let mut positions: HashMap<&str, String> = HashMap::new();
    for (position, change) in forecast.changes.iter().enumerate() {
        positions.insert(&change.name, format!("object {position}"));
        positions.extend(change.replaces.as_deref().map(|old| (old, format!("old object {position}"))));
    }
    let without_name = |path: &str, value: &Value| {
        let position =
            value.as_str().filter(|_| path.ends_with("Ref.name")).and_then(|name| positions.get(name));
        position.map_or_else(|| value.clone(), |position| json!(position))
    };
    let changes = forecast.changes.iter().map(|change| {
        let fields = change.fields.iter();
        let fields = fields.map(|it| {
            json!([it.path, without_name(&it.path, &it.before), without_name(&it.path, &it.after)])
        });
        json!([change.action, change.kind, Vec::from_iter(fields)])
    });
    Value::from_iter(changes).to_string()
}

/// The groups, and the items in each, keep the order of `items`.
fn group_by<'a, T>(items: impl IntoIterator<Item = &'a T>, key: impl Fn(&T) -> String) -> Vec<Vec<&'a T>> {
    let (mut groups, mut positions): (Vec<Vec<&T>>, HashMap<String, usize>) = Default::default();
    for item in items {
        let position = *positions.entry(key(item)).or_insert(groups.len());
        match groups.get_mut(position) {
            Some(group) => group.push(item),
            None => groups.push(vec![item]),
        }
    }
    groups
}
