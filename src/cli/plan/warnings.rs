//! Warnings about edits that are valid, but are unlikely to do what their author expects.

use std::collections::BTreeMap;

use anyhow::Result;
use capstan_api::conditions::name_some;
use capstan_api::names::group;
use capstan_api::{Cluster, ClusterClass, MetaExt, Resource};
use capstan_runtime::View;
use serde_json::{Value, json};

use super::edit::Edit;
use super::report::Forecast;

/// What a Go template prints for a variable that has no value.
const NO_VALUE: &str = "<no value>";

/// The paths of the strings in `value` in which a template has printed [`NO_VALUE`].
pub(super) fn paths_with_no_value(path: &str, value: &Value) -> Vec<String> {
    match value {
        Value::String(text) if text.contains(NO_VALUE) => vec![path.to_owned()],
        Value::Object(fields) => fields
            .iter()
            .flat_map(|(name, field)| paths_with_no_value(&format!("{path}.{name}"), field))
            .collect(),
        Value::Array(items) => {
            let items = items.iter().enumerate();
            items.flat_map(|(index, item)| paths_with_no_value(&format!("{path}[{index}]"), item)).collect()
        }
        _ => Vec::new(),
    }
}

/// One warning for each field, however many Clusters have it.
pub(super) fn missing_values(forecasts: &[Forecast]) -> Vec<String> {
    let mut clusters_by_field: BTreeMap<&str, Vec<String>> = BTreeMap::new();
    for forecast in forecasts {
        for field in &forecast.fields_with_no_value {
            clusters_by_field
                .entry(field)
                .or_default()
                .push(format!("{}/{}", forecast.namespace, forecast.name));
        }
    }
    let warning = |(field, clusters): (&str, Vec<String>)| {
        format!(
            "A patch renders {NO_VALUE} into {field} for {}: its template uses a variable that is not set",
            named(&clusters)
        )
    };
    clusters_by_field.into_iter().map(warning).collect()
}

/// A default is copied into a Cluster when that is stored, and looks like the user's own choice from then on. `view`
/// must show the Clusters as they would be after the apply.
pub(super) async fn unreached_defaults(view: &View, edits: &[Edit]) -> Result<Vec<String>> {
    let mut warnings: Vec<String> = Vec::new();
    for edit in edits.iter().filter(|edit| edit.is(group::CORE, &ClusterClass::KIND.name, &edit.key)) {
        let Some(before) = &edit.before else { continue };
        let new_defaults = defaults(&edit.after);
        let mut clusters = view.all::<Cluster>().await?;
        clusters.retain(|cluster| {
            cluster.class_key().as_ref() == Some(&edit.key) && !cluster.metadata.is_deleting()
        });
        for (path, old) in defaults(before) {
            if new_defaults.get(&path).is_none_or(|new| *new == old) {
                continue;
            }
            let keeping = clusters.iter().filter(|cluster| value_at(cluster, &path) == *old);
            let keeping: Vec<String> = keeping.map(|cluster| cluster.metadata.key().to_string()).collect();
            if !keeping.is_empty() {
                warnings.push(format!(
                    "The new default of variable {} in ClusterClass {} does not reach {}: the old default is stored \
                     there, so set the variable in the Cluster",
                    path.join("."),
                    edit.key,
                    named(&keeping)
                ));
            }
        }
    }
    Ok(warnings)
}

fn named(clusters: &[String]) -> String {
    name_some("Cluster", &Vec::from_iter(clusters.iter().map(String::as_str)))
}

/// The defaults of a class's variables, by the variable's name and the path of the field within it.
fn defaults(class: &Value) -> BTreeMap<Vec<&str>, &Value> {
    let variables = class["spec"]["variables"].as_array().into_iter().flatten();
    let mut unvisited: Vec<(Vec<&str>, &Value)> = variables
        .map(|it| (vec![it["name"].as_str().unwrap_or_default()], &it["schema"]["openAPIV3Schema"]))
        .collect();
    let mut defaults = BTreeMap::new();
    while let Some((path, schema)) = unvisited.pop() {
        for (name, field) in schema["properties"].as_object().into_iter().flatten() {
            unvisited.push(([&path[..], &[name]].concat(), field));
        }
        if let Some(default) = schema.get("default") {
            defaults.insert(path, default);
        }
    }
    defaults
}

fn value_at(cluster: &Cluster, path: &[&str]) -> Value {
    let variables = cluster.spec.topology.iter().flat_map(|topology| &topology.variables);
    let by_name: Value = variables.map(|variable| (variable.name.clone(), json!(variable.value))).collect();
    path.iter().fold(&by_name, |value, name| &value[name]).clone()
}
