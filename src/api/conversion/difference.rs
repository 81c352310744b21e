//! The ways in which an old version differs from the current one, and what each does to an object.

use serde_json::Value;

use super::representation::Representation;
use super::{ProviderVersions, json_path};

/// One difference between an old version and the current one. Paths are dotted. They name a field as it is after the
/// earlier differences in the list have been applied.
pub(super) enum Difference {
    /// Differences inside the object at a path. The path may be empty, to group several differences.
    Within(&'static str, &'static [Difference]),
    /// Differences inside each item of a list, or each value of a map.
    Each(&'static str, &'static [Difference]),
    /// A field that has moved: its current path, then its old path.
    Moved(&'static str, &'static str),
    /// The old version represents the value differently.
    OldFormat(&'static str, Representation),
    /// The old version cannot tell false or 0 from no value.
    ZeroIsUnset(&'static str),
    /// The old version always has this field, and has this zero value where the current one is unset.
    AlwaysSet(&'static str, ZeroValue),
    /// A field that the old version lacks.
    OnlyCurrent(&'static str),
    /// A field that only the old version has, with its schema.
    OnlyOld(&'static str, fn() -> Value),
    /// Custom code for each direction, for a difference that no other variant can express. It does not change the
    /// schema.
    Custom { to_old: fn(&mut Value), to_current: fn(&mut Value) },

    // The remaining variants change only the schema.
    /// The old schema keeps the bounds of this field and those below it, which `crd::remove_bounds` would remove.
    OldSchemaKeepsBounds(&'static str),
    /// The old schema lacks these keywords.
    WithoutKeywords(&'static str, &'static [&'static str]),
    /// The old schema has different keywords, given as a JSON merge patch.
    WithKeywords(&'static str, fn() -> Value),
    /// The old schema requires this field.
    Required(&'static str),
    /// The old schema does not require this field.
    Optional(&'static str),
}

/// The zero value of a Go type: `false`, `0` or `""`.
#[derive(Clone, Copy)]
pub(super) enum ZeroValue {
    False,
    Number,
    Text,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Direction {
    ToOld,
    ToCurrent,
}

/// What it takes to write an old reference: the object's namespace, and the API versions of providers' kinds.
pub(super) struct Context<'a> {
    pub namespace: &'a str,
    pub versions: ProviderVersions<'a>,
}

pub(super) fn apply_all(
    differences: &[Difference],
    direction: Direction,
    object: &mut Value,
    context: &Context,
) -> Result<(), String> {
    let apply_one = |difference: &Difference| difference.apply(direction, object, context);
    match direction {
        Direction::ToOld => differences.iter().try_for_each(apply_one),
        Direction::ToCurrent => differences.iter().rev().try_for_each(apply_one),
    }
}

impl Difference {
    fn apply(&self, direction: Direction, object: &mut Value, context: &Context) -> Result<(), String> {
        use Direction::{ToCurrent, ToOld};
        match (self, direction) {
            (Self::Within(path, differences), _) => {
                if let Some(part) = json_path::get_mut(object, path) {
                    apply_all(differences, direction, part, context)
                        .map_err(|error| if path.is_empty() { error } else { format!("{path}.{error}") })?;
                }
            }
            (Self::Each(path, differences), _) => {
                let parts: Vec<&mut Value> = match json_path::get_mut(object, path) {
                    Some(Value::Array(items)) => items.iter_mut().collect(),
                    Some(Value::Object(fields)) => fields.values_mut().collect(),
                    _ => Vec::new(),
                };
                for (index, part) in parts.into_iter().enumerate() {
                    apply_all(differences, direction, part, context)
                        .map_err(|error| format!("{path}[{index}].{error}"))?;
                }
            }
            (Self::Moved(from, to), ToOld) | (Self::Moved(to, from), ToCurrent) => {
                if let Some(value) = json_path::remove(object, from).filter(|value| !value.is_null()) {
                    json_path::insert(object, to, value);
                }
            }
            (Self::OldFormat(path, representation), _) => {
                if let Some(value) = json_path::get_mut(object, path).filter(|value| !value.is_null()) {
                    *value = match direction {
                        ToOld => representation.convert_to_old(value.take(), context),
                        ToCurrent => representation
                            .convert_to_current(value.take())
                            .map_err(|error| format!("{path}: {error}"))?,
                    };
                }
            }
            (Self::ZeroIsUnset(path), _) => {
                let (parent, name) = path.rsplit_once('.').unwrap_or(("", path));
                if let Some(Value::Object(fields)) = json_path::get_mut(object, parent) {
                    fields.retain(|key, value| key != name || !(*value == false || *value == 0));
                }
            }
            (Self::AlwaysSet(path, zero), ToOld) if json_path::get_mut(object, path).is_none() => {
                let value: Value = match zero {
                    ZeroValue::False => false.into(),
                    ZeroValue::Number => 0.into(),
                    ZeroValue::Text => "".into(),
                };
                json_path::insert(object, path, value);
            }
            (Self::OnlyCurrent(path), ToOld) | (Self::OnlyOld(path, _), ToCurrent) => {
                _ = json_path::remove(object, path)
            }
            (Self::Custom { to_old: edit, .. }, ToOld)
            | (Self::Custom { to_current: edit, .. }, ToCurrent) => edit(object),
            _ => {}
        }
        Ok(())
    }
}
