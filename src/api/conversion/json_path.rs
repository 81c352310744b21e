//! Reads and edits JSON at dotted paths, such as `spec.template.spec`.

use serde_json::{Map, Value};

pub(super) fn get_mut<'a>(root: &'a mut Value, path: &str) -> Option<&'a mut Value> {
    path.split('.').filter(|name| !name.is_empty()).try_fold(root, |value, name| value.get_mut(name))
}

/// Removes and returns the value at `path`. Also removes the parents that are then empty.
pub(super) fn remove(root: &mut Value, path: &str) -> Option<Value> {
    let fields = root.as_object_mut()?;
    let Some((name, rest)) = path.split_once('.') else { return fields.remove(path) };
    let parent = fields.get_mut(name)?;
    let removed = remove(parent, rest);
    if parent.as_object().is_some_and(Map::is_empty) {
        fields.remove(name);
    }
    removed
}

/// Sets the value at `path`, and creates missing parents. It does nothing if a parent is not an object.
pub(super) fn insert(root: &mut Value, path: &str, value: Value) {
    if root.is_null() {
        *root = Map::new().into();
    }
    let Some(fields) = root.as_object_mut() else { return };
    match path.split_once('.') {
        Some((name, rest)) => insert(fields.entry(name).or_insert(Value::Null), rest, value),
        None => _ = fields.insert(path.to_owned(), value),
    }
}
