//! Defaults and checks a Cluster's variables against their definitions, as the API server does for a custom resource.
//!
//! Schemas are walked as JSON, since the class's own schema types only their top level.

mod budget;
mod cel;
mod defaults;
mod definitions;
mod formats;
mod keywords;
mod memo;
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
pub use self::report::Objection;
use self::report::Report;

/// Of a value, and of a schema.
const MAX_DEPTH: usize = 32;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{path}: {message}")]
pub struct Fault {
    /// From the root of the object, such as `spec.topology.variables[proxy].value.port`.
    pub path: String,
    pub message: String,
}

/// The topology with its variables' defaults. `previous` is the one that it is to replace.
pub fn resolve(
    class: &ClusterClassSpec,
    topology: &Topology,
    previous: Option<&Topology>,
) -> Result<Topology, Vec<Fault>> {
    let (resolved, objections) = judge(class, topology, previous);
    if objections.is_empty() {
        return Ok(resolved);
    }
    Err(objections.into_iter().map(|objection| objection.fault).collect())
}

/// [`resolve`], with all that admission needs to know about each fault.
pub fn judge(
    class: &ClusterClassSpec,
    topology: &Topology,
    previous: Option<&Topology>,
) -> (Topology, Vec<Objection>) {
    let schemas = Schemas::of(&class.variables);
    // A default that the class has gained since is no change, whatever a rule on `oldSelf` forbids.
    let mut previous = previous.filter(|_| schemas.have_rules()).map(|it| with_defaults(class, it));
    let previous: HashMap<String, &mut Vec<Variable>> = previous.iter_mut().flat_map(scopes).collect();
    rules::with_room(schemas.have_rules(), || {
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

/// The defaults alone, which runs no rule. If they are over the budget there are none.
pub fn with_defaults(class: &ClusterClassSpec, topology: &Topology) -> Topology {
    let (mut resolved, mut report) = (topology.clone(), Report::default());
    Schemas::of(&class.variables).fill(&mut resolved, &mut report);
    if report.budget.is_spent() { topology.clone() } else { resolved }
}

/// Each list of variables, with its path.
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
            report.object(RefusalReason::FieldValueRequired, &Value::Null, "is required: give it a value");
        });
    }
}

/// By the variable's name. That is also the order in which defaults are added.
struct Schemas<'a>(BTreeMap<&'a str, Value>);

impl<'a> Schemas<'a> {
    fn of(definitions: &'a [VariableDefinition]) -> Self {
        Self(definitions.iter().map(|it| (it.name.as_str(), json!(it.terms.schema.open_api))).collect())
    }

    fn have_rules(&self) -> bool {
        self.0.values().any(rules::are_in)
    }

    fn fill(&self, topology: &mut Topology, report: &mut Report) {
        report.pay_for_copies(self.0.values());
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
                report.at(&format!("{path}[{name}].value"), |report| report.mind_budget(value));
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
                    report.object(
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
    // Rules count on the types and bounds that the schema promises.
    if report.passes(|report| keywords::check(value, schema, keywords::UnknownFields::Refused, report)) {
        rules::check(value, previous, schema, report);
    }
    report.mind_budget(value);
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

/// Nothing, unless it is a list.
fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}
