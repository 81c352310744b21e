//! Collects a ClusterClass's variables, from its own spec and from Runtime Extensions, and reports them in its status.

use std::collections::BTreeMap;

use capstan_api::conditions::{ConditionState, ObservedAt, Severity, name_some};
use capstan_api::hooks::Hook;
use capstan_api::names::condition::VARIABLES_READY;
use capstan_api::variable::{INLINE, VariableDefinition, VariableSource, VariableStatus, VariableTerms};
use capstan_api::{ClusterClass, MetaExt, Timestamp};
use capstan_extensions::{Extensions, QueryError};
use capstan_runtime::View;
use capstan_topology::variables;
use serde::Deserialize;
use serde_json::{Value, json};

const FAILED: &str = "VariableDiscoveryFailed";

/// The variables that each external patch defines, with the patch's name.
pub(super) type Discovered = Vec<(String, Vec<VariableDefinition>)>;

#[derive(Deserialize)]
struct Reply {
    variables: Option<Vec<VariableDefinition>>,
}

pub(super) async fn discover(
    view: &View,
    extensions: &Extensions,
    class: &ClusterClass,
) -> Result<Discovered, QueryError> {
    let mut discovered = Vec::new();
    for (patch, external) in class.spec.external_patches() {
        let Some(name) = &external.discover_variables_extension else { continue };
        let handler = extensions
            .named_handler(view, Hook::DiscoverVariables, name, &class.metadata.key().namespace)
            .await?;
        let handler = handler.with_settings(&external.settings);
        let mut answered = extensions.ask::<Reply>(view, &handler, &json!({})).await?;
        let definitions = answered.reply.variables.take().unwrap_or_default();
        if let Some(fault) = faults(&definitions).first() {
            return Err(answered.reject(fault.trim_start_matches("spec.")));
        }
        discovered.push((patch.to_owned(), definitions));
    }
    Ok(discovered)
}

/// A copy of the class with the variables that its controller would report.
pub async fn with_discovered_variables(
    view: &View,
    extensions: &Extensions,
    class: &ClusterClass,
) -> Result<ClusterClass, QueryError> {
    let mut class = class.clone();
    let discovered = discover(view, extensions, &class).await?;
    report(&mut class, Ok(&discovered), view.now());
    Ok(class)
}

/// Sets `status.variables`, and returns the VariablesReady condition. After a failed discovery the earlier list stays.
pub(super) fn report(
    class: &mut ClusterClass,
    discovered: Result<&Discovered, &str>,
    now: Timestamp,
) -> ConditionState {
    let problems: Vec<String> = match discovered {
        Ok(discovered) => {
            class.status.variables = merge(&class.spec.variables, discovered);
            // The admission webhook refuses these faults, but a class may have been created before it was installed.
            faults(&class.spec.variables).into_iter().chain(conflict(&class.status.variables)).collect()
        }
        Err(message) => vec![message.to_owned()],
    };
    let ready = match super::bullets(problems.into_iter()) {
        Some(message) => ConditionState::no(FAILED).with_message(message),
        None => ConditionState::yes(VARIABLES_READY),
    };
    let (status, observed_at) = (&mut class.status, ObservedAt::new(&class.metadata, now));
    status.observed_generation = observed_at.generation;
    status.deprecated.v1beta1.conditions.set(
        "VariablesReconciled",
        ready.clone(),
        Severity::Error,
        observed_at,
    );
    status.conditions.set(VARIABLES_READY, ready.clone(), observed_at);
    ready
}

fn faults(definitions: &[VariableDefinition]) -> Vec<String> {
    let findings = capstan_limits::blocking(|| variables::check_definitions(definitions));
    findings.into_iter().filter(|it| it.reason.is_some()).map(|it| it.fault.to_string()).collect()
}

/// In order of name.
fn merge(inline: &[VariableDefinition], discovered: &Discovered) -> Vec<VariableStatus> {
    let mut by_name: BTreeMap<&str, Vec<VariableSource>> = BTreeMap::new();
    let sources = discovered.iter().map(|(patch, definitions)| (patch.as_str(), definitions.as_slice()));
    for (from, definitions) in [(INLINE, inline)].into_iter().chain(sources) {
        for VariableDefinition { name, terms } in definitions {
            by_name
                .entry(name)
                .or_default()
                .push(VariableSource { from: from.to_owned(), terms: terms.clone() });
        }
    }
    let status = |(name, definitions): (&str, Vec<VariableSource>)| VariableStatus {
        name: name.to_owned(),
        definitions_conflict: Some(
            definitions.windows(2).any(|pair| comparable(&pair[0].terms) != comparable(&pair[1].terms)),
        ),
        definitions,
    };
    by_name.into_iter().map(status).collect()
}

/// Leaves out a schema's switches that are off, since that is also their default.
fn comparable(terms: &VariableTerms) -> Value {
    fn strip(schema: &mut Value) {
        let Value::Object(keywords) = schema else { return };
        keywords
            .retain(|keyword, value| *value != false || ["default", "example"].contains(&keyword.as_str()));
        for (keyword, value) in keywords {
            match (keyword.as_str(), value) {
                ("properties", Value::Object(schemas)) => schemas.values_mut().for_each(strip),
                ("allOf" | "anyOf" | "oneOf", Value::Array(schemas)) => schemas.iter_mut().for_each(strip),
                ("items" | "additionalProperties" | "not", schema) => strip(schema),
                _ => {}
            }
        }
    }
    let mut terms = json!(terms);
    strip(&mut terms["schema"]["openAPIV3Schema"]);
    terms
}

fn conflict(variables: &[VariableStatus]) -> Option<String> {
    let names: Vec<&str> = variables
        .iter()
        .filter(|it| it.definitions_conflict == Some(true))
        .map(|it| it.name.as_str())
        .collect();
    (!names.is_empty())
        .then(|| format!("The definitions of {} differ: see status.variables", name_some("variable", &names)))
}
