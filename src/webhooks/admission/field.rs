//! A place in an object, which need not exist.

use serde_json::Value;

/// A value and the path to it. Whatever is missing or has another type reads as unset, so rules need no error paths.
#[derive(Clone, Debug)]
pub(super) struct Field<'a> {
    pub value: &'a Value,
    steps: Vec<Step<'a>>,
}

#[derive(Clone, Copy, Debug)]
enum Step<'a> {
    Name(&'a str),
    /// Of a map, such as the labels.
    Key(&'a str),
    Index(usize),
}

impl<'a> Field<'a> {
    pub(super) fn root(value: &'a Value) -> Self {
        Self { value, steps: Vec::new() }
    }

    fn step(&self, step: Step<'a>) -> Self {
        let value = match step {
            Step::Name(name) | Step::Key(name) => &self.value[name],
            Step::Index(index) => &self.value[index],
        };
        Self { value, steps: [&self.steps[..], &[step]].concat() }
    }

    /// Follows field names that are joined by dots.
    pub(super) fn at(&self, path: &'a str) -> Self {
        path.split('.').fold(self.clone(), |field, name| field.child(name))
    }

    pub(super) fn child(&self, name: &'a str) -> Self {
        self.step(Step::Name(name))
    }

    pub(super) fn key(&self, key: &'a str) -> Self {
        self.step(Step::Key(key))
    }

    /// The names of an object's fields, or the keys of a map.
    pub(super) fn names(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.value.as_object().into_iter().flat_map(|fields| fields.keys().map(String::as_str))
    }

    pub(super) fn items(&self) -> impl Iterator<Item = Self> + use<'a> {
        let list = self.clone();
        (0..self.value.as_array().map_or(0, Vec::len)).map(move |index| list.step(Step::Index(index)))
    }

    pub(super) fn is_set(&self) -> bool {
        !self.value.is_null()
    }

    pub(super) fn text(&self) -> Option<&'a str> {
        self.value.as_str()
    }

    pub(super) fn integer(&self) -> Option<i64> {
        self.value.as_i64()
    }

    /// As Kubernetes writes it, such as `spec.files[0].path`.
    pub(super) fn path(&self) -> String {
        let steps = self.steps.iter().map(|step| match step {
            Step::Name(name) => format!(".{}", printable(name)),
            Step::Key(key) => format!("[{}]", printable(key)),
            Step::Index(index) => format!("[{index}]"),
        });
        steps.collect::<String>().trim_start_matches('.').to_owned()
    }

    /// The path without its list positions.
    pub(super) fn route(&self) -> Vec<&'a str> {
        let names = self.steps.iter().filter_map(|step| match *step {
            Step::Name(name) | Step::Key(name) => Some(name),
            Step::Index(_) => None,
        });
        names.collect()
    }
}

/// For a value that is no secret.
pub(super) fn quoted(text: &str) -> String {
    format!("\"{}\"", printable(text))
}

/// Users' text, short and on one line.
fn printable(text: &str) -> String {
    const MAX_BYTES: usize = 100;
    let (kept, rest) = text.split_at(text.floor_char_boundary(MAX_BYTES));
    format!("{}{}", kept.escape_debug(), if rest.is_empty() { "" } else { "..." })
}

/// For a message that has users' text in it already.
pub(super) fn clipped(message: &str) -> String {
    const MAX_BYTES: usize = 500;
    let (kept, rest) = message.split_at(message.floor_char_boundary(MAX_BYTES));
    format!("{}{}", kept.replace(char::is_control, " "), if rest.is_empty() { "" } else { "..." })
}
