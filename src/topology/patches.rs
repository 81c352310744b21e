//! Applies a class's inline patches to one template.

use capstan_api::TemplateRef;
use capstan_api::cluster_class::{JsonPatch, Patch, PatchOperation, PatchValue, TemplatePurpose};
use capstan_limits::weight;
use serde_json::{Value, json};

use crate::ClusterBlueprint;

/// What happens when a JSON patch adds to or replaces a list that the template does not have.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MissingLists {
    /// An empty list is created first.
    Create,
    /// The patch fails, as it does in Cluster API.
    Fail,
}

/// Applies to `document` the patches that select this template. No error quotes a value, because values may be secret.
pub(super) fn apply(
    blueprint: &ClusterBlueprint<'_>,
    patches: &[Patch],
    purpose: TemplatePurpose<'_>,
    reference: &TemplateRef,
    variables: &Value,
    document: &mut Value,
) -> Result<(), String> {
    // An estimate of the document's size in memory. What a patch removes or replaces is not subtracted, so the limit on
    // the size also limits the work.
    let mut total = weight::of_value(document);
    if total > weight::MAX_SPEC_BYTES {
        return Err(format!(
            "{} {} {}",
            reference.kind,
            reference.name,
            weight::excess(total, weight::MAX_SPEC_BYTES)
        ));
    }
    capstan_limits::spend_on_copy(total)?;
    for patch in patches {
        capstan_limits::spend(patch.definitions.len())?;
        let selected =
            patch.definitions.iter().filter(|definition| definition.selector.selects(purpose, reference));
        let steps: Vec<&JsonPatch> = selected.flat_map(|definition| &definition.json_patches).collect();
        let failed = |place: &str, problem: String| {
            format!(
                "Patch {:?} fails on {} {}, at {place}: {problem}",
                patch.name, reference.kind, reference.name
            )
        };
        if steps.is_empty()
            || !is_enabled(blueprint, patch, variables).map_err(|problem| failed("enabledIf", problem))?
        {
            continue;
        }
        for step in steps {
            total += apply_step(blueprint, step, variables, document)
                .map_err(|problem| failed(&step.path, problem))?;
            if total > weight::MAX_SPEC_BYTES {
                let problem =
                    format!("the patched template {}", weight::excess(total, weight::MAX_SPEC_BYTES));
                return Err(failed(&step.path, problem));
            }
            capstan_limits::require(total)?;
        }
    }
    Ok(())
}

fn is_enabled(blueprint: &ClusterBlueprint<'_>, patch: &Patch, variables: &Value) -> Result<bool, String> {
    patch
        .enabled_if
        .as_deref()
        .map_or(Ok(true), |text| Ok(blueprint.renderings.value(text, variables)? == true))
}

/// Applies one JSON patch. Returns the estimated number of bytes that it adds in memory.
fn apply_step(
    blueprint: &ClusterBlueprint<'_>,
    step: &JsonPatch,
    variables: &Value,
    document: &mut Value,
) -> Result<usize, String> {
    let value = match (&step.value, &step.value_from) {
        _ if step.op == PatchOperation::Remove => Value::Null,
        (Some(value), None) => value.clone(),
        (None, Some(PatchValue { variable: Some(path), template: None })) => {
            look_up(variables, path).cloned().ok_or_else(|| format!("variable {path} is not set"))?
        }
        (None, Some(PatchValue { variable: None, template: Some(text) })) => {
            blueprint.renderings.value(text, variables)?
        }
        _ => {
            return Err(
                "exactly one of value, valueFrom.variable and valueFrom.template must be set".to_owned()
            );
        }
    };
    let made = if blueprint.missing_lists == MissingLists::Create {
        create_missing_list(step, &value, document)
    } else {
        0
    };
    let size = made + weight::ENTRY + weight::of_text(&step.path) + weight::of_value(&value);
    capstan_limits::spend_on_copy(weight::MAP + size)?;
    let operation = serde_json::from_value(json!({"op": step.op, "path": step.path, "value": value}));
    let operation: json_patch::PatchOperation =
        operation.map_err(|_| "it is not a JSON pointer".to_owned())?;
    match json_patch::patch_unsafe(document, &[operation]) {
        Ok(()) => Ok(size),
        Err(_) if step.op == PatchOperation::Add => {
            Err("the template has no such parent: add that first".to_owned())
        }
        Err(_) => Err("the template has no such field".to_owned()),
    }
}

/// Creates the list that a JSON patch adds to or replaces, if the template lacks it. A template cannot be relied on to
/// have an empty list: schemas refuse one, and conversion drops it along with any parent that has no other field.
/// Returns the estimated number of bytes that it adds in memory.
fn create_missing_list(step: &JsonPatch, value: &Value, document: &mut Value) -> usize {
    let list = match step.op {
        PatchOperation::Add => step.path.strip_suffix("/-").or_else(|| step.path.strip_suffix("/0")),
        PatchOperation::Replace if value.is_array() => Some(step.path.as_str()),
        _ => None,
    };
    // This list is never created: kubeadm sets its default taint if the list is missing, but not if the list is empty.
    let Some(list) = list.filter(|list| !list.ends_with("/nodeRegistration/taints")) else { return 0 };
    // Go up to the nearest parent that exists, and collect the missing field names, innermost first.
    let (mut parent, mut names) = (list, Vec::new());
    while document.pointer(parent).is_none() {
        match parent.rsplit_once('/') {
            Some((rest, name)) if name != "-" && name.parse::<usize>().is_err() => {
                names.push(name.replace("~1", "/").replace("~0", "~"));
                parent = rest;
            }
            _ => return 0,
        }
    }
    let (Some(Value::Object(fields)), Some(outermost)) = (document.pointer_mut(parent), names.pop()) else {
        return 0;
    };
    let made = names.into_iter().fold(json!([]), |inner, name| json!({name: inner}));
    let size = weight::ENTRY + weight::of_value(&made);
    fields.insert(outermost, made);
    size
}

/// Follows a path such as `proxy.hosts[0].name`.
fn look_up<'a>(variables: &'a Value, path: &str) -> Option<&'a Value> {
    path.split('.').try_fold(variables, |parent, step| match step.split_once('[') {
        Some((name, index)) => parent.get(name)?.get(index.strip_suffix(']')?.parse::<usize>().ok()?),
        None => parent.get(step),
    })
}
