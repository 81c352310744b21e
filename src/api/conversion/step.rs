//! The ways in which an old version differs from the current one, and what each does to an object.

use serde_json::Value;

use super::form::Form;
use super::{ProviderVersions, tree};

/// One difference. Its paths are dotted, and name fields as the steps before it have left them.
pub(super) enum Step {
    /// Steps for the object at a path, which may be empty.
    Within(&'static str, &'static [Step]),
    /// Steps for each item of a list, or each value of a map.
    Each(&'static str, &'static [Step]),
    /// From the current place to the old one.
    Moved(&'static str, &'static str),
    /// The old version writes the value in another way.
    Recast(&'static str, Form),
    /// The old version cannot tell false or 0 from no value.
    ZeroIsUnset(&'static str),
    /// Old clients get this value in place of none.
    Always(&'static str, Zero),
    /// A field that the old version lacks.
    OnlyCurrent(&'static str),
    /// A field that is gone, with its schema.
    OnlyOld(&'static str, fn() -> Value),
    /// What no other step can say. The schemas do not differ.
    Special {
        down: fn(&mut Value),
        up: fn(&mut Value),
    },

    // The rest are about the schema alone.
    /// Keeps the bounds that `definition::loosen` would take from this field and those below it.
    Strict(&'static str),
    /// The old schema lacks these keywords.
    Without(&'static str, &'static [&'static str]),
    /// The old schema has these keywords instead.
    With(&'static str, fn() -> Value),
    Required(&'static str),
    Optional(&'static str),
}

#[derive(Clone, Copy)]
pub(super) enum Zero {
    False,
    Number,
    Text,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Direction {
    /// To the old version.
    Down,
    Up,
}

pub(super) struct Context<'a> {
    pub namespace: &'a str,
    pub versions: ProviderVersions<'a>,
}

pub(super) fn take(
    steps: &[Step],
    direction: Direction,
    object: &mut Value,
    context: &Context,
) -> Result<(), String> {
    let take_one = |step: &Step| step.take(direction, object, context);
    match direction {
        Direction::Down => steps.iter().try_for_each(take_one),
        Direction::Up => steps.iter().rev().try_for_each(take_one),
    }
}

impl Step {
    fn take(&self, direction: Direction, object: &mut Value, context: &Context) -> Result<(), String> {
        use Direction::{Down, Up};
        match (self, direction) {
            (Self::Within(path, steps), _) => {
                if let Some(part) = tree::get_mut(object, path) {
                    take(steps, direction, part, context)
                        .map_err(|error| if path.is_empty() { error } else { format!("{path}.{error}") })?;
                }
            }
            (Self::Each(path, steps), _) => {
                let parts: Vec<&mut Value> = match tree::get_mut(object, path) {
                    Some(Value::Array(items)) => items.iter_mut().collect(),
                    Some(Value::Object(fields)) => fields.values_mut().collect(),
                    _ => Vec::new(),
                };
                for (index, part) in parts.into_iter().enumerate() {
                    take(steps, direction, part, context)
                        .map_err(|error| format!("{path}[{index}].{error}"))?;
                }
            }
            (Self::Moved(from, to), Down) | (Self::Moved(to, from), Up) => {
                if let Some(value) = tree::remove(object, from).filter(|value| !value.is_null()) {
                    tree::insert(object, to, value);
                }
            }
            (Self::Recast(path, form), _) => {
                if let Some(value) = tree::get_mut(object, path).filter(|value| !value.is_null()) {
                    *value = match direction {
                        Down => form.lower(value.take(), context),
                        Up => form.raise(value.take()).map_err(|error| format!("{path}: {error}"))?,
                    };
                }
            }
            (Self::ZeroIsUnset(path), _) => {
                let (parent, name) = path.rsplit_once('.').unwrap_or(("", path));
                if let Some(Value::Object(fields)) = tree::get_mut(object, parent) {
                    fields.retain(|key, value| key != name || !(*value == false || *value == 0));
                }
            }
            (Self::Always(path, zero), Down) if tree::get_mut(object, path).is_none() => {
                let value: Value = match zero {
                    Zero::False => false.into(),
                    Zero::Number => 0.into(),
                    Zero::Text => "".into(),
                };
                tree::insert(object, path, value);
            }
            (Self::OnlyCurrent(path), Down) | (Self::OnlyOld(path, _), Up) => _ = tree::remove(object, path),
            (Self::Special { down: edit, .. }, Down) | (Self::Special { up: edit, .. }, Up) => edit(object),
            _ => {}
        }
        Ok(())
    }
}
