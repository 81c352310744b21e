//! The path of a field, in the notation of `managedFields`.

use std::fmt;

use serde_json::Value;

/// `f:NAME` steps into an object. `k:` and `v:` step into a list: see [`selects`].
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Path(Vec<String>);

impl Path {
    pub fn of(names: &[impl AsRef<str>]) -> Self {
        Self(names.iter().map(|name| format!("f:{}", name.as_ref())).collect())
    }

    /// The fields in a `fieldsV1` that are owned as a whole: scalars, and atomic or empty lists and maps.
    pub fn in_field_set(set: &Value) -> Vec<Self> {
        Self::leaves(set, |step| (step != ".").then(|| step.to_owned()))
    }

    /// The fields that a merge patch sets or removes.
    pub fn in_patch(patch: &Value) -> Vec<Self> {
        Self::leaves(patch, |name| Some(format!("f:{name}")))
    }

    fn leaves(tree: &Value, step_for: fn(&str) -> Option<String>) -> Vec<Self> {
        let mut leaves: Vec<Self> = Vec::new();
        for (name, child) in tree.as_object().into_iter().flatten() {
            let Some(step) = step_for(name) else { continue };
            let mut below = Self::leaves(child, step_for);
            if below.is_empty() {
                below.push(Self::default());
            }
            below.iter_mut().for_each(|path| path.0.insert(0, step.clone()));
            leaves.append(&mut below);
        }
        leaves
    }

    /// `None` if the path leads through a list.
    pub fn names(&self) -> Option<Vec<&str>> {
        self.0.iter().map(|step| step.strip_prefix("f:")).collect()
    }

    pub fn starts_with(&self, ancestor: &Self) -> bool {
        self.0.starts_with(&ancestor.0)
    }

    pub fn is_within(&self, names: &[&str]) -> bool {
        self.starts_with(&Self::of(names))
    }

    /// The field's value, or null if there is no such field.
    pub fn get<'a>(&self, object: &'a Value) -> &'a Value {
        self.0.iter().try_fold(object, |value, step| child(value, step)).unwrap_or(&Value::Null)
    }

    /// The path as far as the first step that `object` lacks. A list item that was removed is one change, not one for
    /// each of its fields.
    pub fn up_to_first_missing(&self, object: &Value) -> Self {
        let mut value: Option<&Value> = Some(object);
        let steps = self.0.iter().map_while(|step| {
            value = child(value?, step);
            Some(step.clone())
        });
        Self(steps.collect())
    }

    /// Sets the field, or removes it if `new` is null. Parents are neither created nor removed.
    pub fn put(&self, object: &mut Value, new: Value) {
        let Some((last, parents)) = self.0.split_last() else { return };
        let parent = parents.iter().try_fold(object, |value, step| child_mut(value, step));
        match (parent, last.strip_prefix("f:"), new) {
            (Some(Value::Object(fields)), Some(name), Value::Null) => _ = fields.remove(name),
            (Some(Value::Object(fields)), Some(name), new) => _ = fields.insert(name.to_owned(), new),
            (Some(Value::Array(items)), None, new) => match (position(items, last), new) {
                (Some(index), Value::Null) => _ = items.remove(index),
                (Some(index), new) => items[index] = new,
                (None, Value::Null) => {}
                (None, new) => items.push(new),
            },
            _ => {}
        }
    }
}

/// `spec.ports[*].name` or `metadata.labels["a/b"]`. What selects a list item is a value, so it is not shown.
impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_plain = |name: &str| !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric());
        for (position, step) in self.0.iter().enumerate() {
            match step.strip_prefix("f:") {
                Some(name) if is_plain(name) => write!(f, "{}{name}", if position == 0 { "" } else { "." })?,
                Some(name) => write!(f, "[{name:?}]")?,
                None => f.write_str("[*]")?,
            }
        }
        Ok(())
    }
}

/// `k:` selects a list item by its key fields, and `v:` by its whole value.
pub fn selects(step: &str, item: &Value) -> bool {
    matches_with(step, item, |found, key| found == key)
}

fn matches_with(step: &str, item: &Value, fits: fn(&Value, &Value) -> bool) -> bool {
    match step.split_once(':').map(|(tag, json)| (tag, serde_json::from_str::<Value>(json))) {
        Some(("k", Ok(Value::Object(keys)))) => keys.iter().all(|(name, value)| fits(&item[name], value)),
        Some(("v", Ok(value))) => *item == value,
        _ => false,
    }
}

/// An intent may leave out a key field that has a default, such as a port's protocol.
fn position(items: &[Value], step: &str) -> Option<usize> {
    let by_default = |item: &Value| matches_with(step, item, |found, key| found == key || found.is_null());
    items.iter().position(|item| selects(step, item)).or_else(|| items.iter().position(by_default))
}

fn child<'a>(value: &'a Value, step: &str) -> Option<&'a Value> {
    match step.strip_prefix("f:") {
        Some(name) => value.get(name),
        None => value.get(position(value.as_array()?, step)?),
    }
}

fn child_mut<'a>(value: &'a mut Value, step: &str) -> Option<&'a mut Value> {
    match step.strip_prefix("f:") {
        Some(name) => value.get_mut(name),
        None => {
            let index = position(value.as_array()?, step)?;
            value.get_mut(index)
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn port_name() -> Path {
        let item = json!({r#"k:{"port":80,"protocol":"TCP"}"#: {".": {}, "f:name": {}}});
        Path::in_field_set(&json!({"f:spec": {"f:ports": item}})).remove(0)
    }

    #[test]
    fn a_path_shows_no_value_and_no_control_character() {
        assert_eq!(port_name().to_string(), "spec.ports[*].name");
        assert_eq!(Path::of(&["metadata", "labels", "a/b\n"]).to_string(), r#"metadata.labels["a/b\n"]"#);
    }

    #[test]
    fn a_list_item_is_found_although_its_key_is_left_to_a_default() {
        let mut intent =
            json!({"spec": {"ports": [{"port": 443, "name": "tls"}, {"port": 80, "name": "web"}]}});
        assert_eq!(port_name().get(&intent), "web");
        port_name().put(&mut intent, Value::Null);
        assert_eq!(intent, json!({"spec": {"ports": [{"port": 443, "name": "tls"}, {"port": 80}]}}));
    }

    #[test]
    fn a_missing_item_is_addressed_as_a_whole() {
        let live = json!({"spec": {"ports": [{"port": 443}]}});
        assert_eq!(port_name().up_to_first_missing(&live).to_string(), "spec.ports[*]");
        assert_eq!(port_name().up_to_first_missing(&json!({"spec": {}})).to_string(), "spec.ports");
    }
}
