//! Defaults and checks a Cluster's variables against their definitions, as the API server does for a custom resource.
//!
//! Schemas are read as plain JSON, because the ClusterClass CRD gives types only to their top level.

mod budget;
mod cel;
mod compile_cache;
mod defaults;
mod definitions;
mod formats;
mod keywords;
mod pattern;
mod report;
mod rules;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap, HashSet};

use capstan_api::cluster_class::ClusterClassSpec;
use capstan_api::topology::{Topology, Variable, WorkerGroup};
use capstan_api::variable::{RefusalReason, VariableDefinition};
use serde_json::{Value, json};

pub use self::definitions::check_definitions;
use self::report::Report;
pub use self::report::VariableFinding;

/// How deeply a value or a schema may be nested.
const MAX_DEPTH: usize = 32;

/// A problem with one field.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{path}: {message}")]
pub struct Fault {
    /// The path from the root of the object, such as `spec.topology.variables[proxy].value.port`.
    pub path: String,
    pub message: String,
}

/// Returns the topology with its variables' defaults, if the variables are valid. `previous` is the topology before an
/// update, for rules that use `oldSelf`.
pub fn resolve(
    class: &ClusterClassSpec,
    topology: &Topology,
    previous: Option<&Topology>,
) -> Result<Topology, Vec<Fault>> {
    let (resolved, findings) = resolve_with_findings(class, topology, previous);
    if findings.is_empty() {
        return Ok(resolved);
    }
    Err(findings.into_iter().map(|finding| finding.fault).collect())
}

/// Like [`resolve`], but with the details about each fault that the admission webhook needs.
pub fn resolve_with_findings(
    class: &ClusterClassSpec,
    topology: &Topology,
    previous: Option<&Topology>,
) -> (Topology, Vec<VariableFinding>) {
    let schemas = Schemas::of(&class.variables);
    // The previous topology gets the defaults too. Otherwise a default that was added to the class since then would
    // look like a change to a rule that uses `oldSelf`.
    let mut previous = previous.filter(|_| schemas.have_rules()).map(|it| with_defaults(class, it));
    let previous: HashMap<String, &mut Vec<Variable>> = previous.iter_mut().flat_map(scopes).collect();
    rules::with_large_stack(schemas.have_rules(), || {
        let (mut resolved, mut report) = (topology.clone(), Report::default());
        schemas.fill(&mut resolved, &mut report);
        require(&class.variables, &resolved.variables, &mut report);
        for (path, variables) in scopes(&mut resolved) {
            let before = previous.get(&path).map_or(&[][..], |before| before.as_slice());
            report.at(&path, |report| schemas.check(variables, before, report));
        }
        (resolved, report.finish())
    })
}

/// Fills in the defaults and checks nothing. Returns the topology unchanged if the defaults exceed the step budget.
pub fn with_defaults(class: &ClusterClassSpec, topology: &Topology) -> Topology {
    let (mut resolved, mut report) = (topology.clone(), Report::default());
    Schemas::of(&class.variables).fill(&mut resolved, &mut report);
    if report.budget.is_spent() { topology.clone() } else { resolved }
}

/// The Cluster's variables and each list of overrides, with their paths.
fn scopes(topology: &mut Topology) -> Vec<(String, &mut Vec<Variable>)> {
    fn overrides<'a>(list: &str, group: &'a mut WorkerGroup) -> (String, &'a mut Vec<Variable>) {
        let path = format!("spec.topology.workers.{list}[{}].variables.overrides", group.name);
        (path, &mut group.part.variables.overrides)
    }
    let Topology { variables, control_plane, workers, .. } = topology;
    let mut all = vec![
        ("spec.topology.variables".to_owned(), variables),
        (
            "spec.topology.controlPlane.variables.overrides".to_owned(),
            &mut control_plane.part.variables.overrides,
        ),
    ];
    all.extend(
        workers.machine_deployments.iter_mut().map(|it| overrides("machineDeployments", &mut it.group)),
    );
    all.extend(workers.machine_pools.iter_mut().map(|it| overrides("machinePools", &mut it.group)));
    all
}

fn require(definitions: &[VariableDefinition], given: &[Variable], report: &mut Report) {
    let given: HashSet<&str> = given.iter().map(|variable| variable.name.as_str()).collect();
    for missing in definitions.iter().filter(|it| it.terms.required && !given.contains(it.name.as_str())) {
        report.at(&format!("spec.topology.variables[{}]", missing.name), |report| {
            report.reject(RefusalReason::FieldValueRequired, &Value::Null, "is required: give it a value");
        });
    }
}

/// The variables' schemas, sorted by name. Defaulted variables are added in this order.
struct Schemas<'a>(BTreeMap<&'a str, Value>);

impl<'a> Schemas<'a> {
    fn of(definitions: &'a [VariableDefinition]) -> Self {
        Self(definitions.iter().map(|it| (it.name.as_str(), json!(it.terms.schema.open_api))).collect())
    }

    fn have_rules(&self) -> bool {
        self.0.values().any(rules::has_cel_rules)
    }

    fn fill(&self, topology: &mut Topology, report: &mut Report) {
        report.charge_for_copies(self.0.values());
        let given: HashSet<&str> = topology.variables.iter().map(|it| it.name.as_str()).collect();
        let lacking =
            self.0.iter().filter(|(name, schema)| !given.contains(*name) && !schema["default"].is_null());
        let added: Vec<Variable> =
            lacking.map(|(name, _)| Variable { name: (*name).to_owned(), value: Value::Null }).collect();
        topology.variables.extend(added);
        for (path, variables) in scopes(topology) {
            for Variable { name, value } in variables {
                let Some(schema) = self.0.get(name.as_str()) else { continue };
                defaults::fill(value, schema, &report.budget);
                report.at(&format!("{path}[{name}].value"), |report| report.report_spent_budget(value));
            }
        }
    }

    fn check(&self, variables: &[Variable], previous: &[Variable], report: &mut Report) {
        let previous: HashMap<&str, &Value> =
            previous.iter().map(|it| (it.name.as_str(), &it.value)).collect();
        let mut seen = HashSet::new();
        for Variable { name, value } in variables {
            report.at_key(name, |report| match self.0.get(name.as_str()) {
                _ if !seen.insert(name) => {
                    report.reject(
                        RefusalReason::FieldValueDuplicate,
                        &Value::Null,
                        "is given twice: keep one",
                    );
                }
                None => report
                    .invalid(&Value::Null, "is not a variable of the class: correct its name, or remove it"),
                Some(schema) => report.at(".value", |report| {
                    check_value(value, previous.get(name.as_str()).copied(), schema, report);
                }),
            });
        }
    }
}

fn check_value(value: &Value, previous: Option<&Value>, schema: &Value, report: &mut Report) {
    if is_deeper_than(MAX_DEPTH, value) {
        return report.invalid(value, format!("is nested more than {MAX_DEPTH} levels deep: flatten it"));
    }
    // CEL rules assume the schema's types and bounds, so they run only on a value that satisfies them.
    if report.passes(|report| keywords::check(value, schema, keywords::UnknownFields::Refused, report)) {
        rules::check(value, previous, schema, report);
    }
    report.report_spent_budget(value);
}

fn is_deeper_than(levels: usize, value: &Value) -> bool {
    let is_too_deep = |inner: &Value| levels == 0 || is_deeper_than(levels - 1, inner);
    match value {
        Value::Array(items) => items.iter().any(is_too_deep),
        Value::Object(fields) => fields.values().any(is_too_deep),
        _ => false,
    }
}

/// The schema of an object's field or of a map's entry.
fn field_schema<'a>(schema: &'a Value, name: &str) -> Option<&'a Value> {
    [&schema["properties"][name], &schema["additionalProperties"]].into_iter().find(|it| it.is_object())
}

/// The items of a list. Any other value has none.
fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}
