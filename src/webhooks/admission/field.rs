//! A field of a JSON object together with its path. The field need not exist.

use serde_json::Value;

/// A field that is missing or has another type reads as unset, so rules need no error handling.
#[derive(Clone, Debug)]
pub(super) struct Field<'a> {
    pub value: &'a Value,
    segments: Vec<PathSegment<'a>>,
}

#[derive(Clone, Copy, Debug)]
enum PathSegment<'a> {
    Name(&'a str),
    /// A key of a map, such as a label's key.
    Key(&'a str),
    Index(usize),
}

impl<'a> Field<'a> {
    pub(super) fn root(value: &'a Value) -> Self {
        Self { value, segments: Vec::new() }
    }

    fn segment(&self, segment: PathSegment<'a>) -> Self {
        let value = match segment {
            PathSegment::Name(name) | PathSegment::Key(name) => &self.value[name],
            PathSegment::Index(index) => &self.value[index],
        };
        Self { value, segments: [&self.segments[..], &[segment]].concat() }
    }

    /// Follows field names that are joined by dots.
    pub(super) fn at(&self, path: &'a str) -> Self {
        path.split('.').fold(self.clone(), |field, name| field.child(name))
    }

    pub(super) fn child(&self, name: &'a str) -> Self {
        self.segment(PathSegment::Name(name))
    }

    pub(super) fn key(&self, key: &'a str) -> Self {
        self.segment(PathSegment::Key(key))
    }

    /// The names of an object's fields, or the keys of a map.
    pub(super) fn names(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.value.as_object().into_iter().flat_map(|fields| fields.keys().map(String::as_str))
    }

    pub(super) fn items(&self) -> impl Iterator<Item = Self> + use<'a> {
        let list = self.clone();
        (0..self.value.as_array().map_or(0, Vec::len))
            .map(move |index| list.segment(PathSegment::Index(index)))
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

    /// The path as Kubernetes writes it, such as `spec.files[0].path`.
    pub(super) fn path(&self) -> String {
        let segments = self.segments.iter().map(|segment| match segment {
            PathSegment::Name(name) => format!(".{}", printable(name)),
            PathSegment::Key(key) => format!("[{}]", printable(key)),
            PathSegment::Index(index) => format!("[{index}]"),
        });
        segments.collect::<String>().trim_start_matches('.').to_owned()
    }

    /// The field names and map keys in the path, without its list indexes.
    pub(super) fn path_names(&self) -> Vec<&'a str> {
        let names = self.segments.iter().filter_map(|segment| match *segment {
            PathSegment::Name(name) | PathSegment::Key(name) => Some(name),
            PathSegment::Index(_) => None,
        });
        names.collect()
    }
}

/// Quotes a user's text for a message. Never use it for a value that could be a secret.
pub(super) fn quoted(text: &str) -> String {
    format!("\"{}\"", printable(text))
}

/// Shortens a user's text, and escapes it so that it stays on one line.
fn printable(text: &str) -> String {
    const MAX_BYTES: usize = 100;
    let (kept, rest) = text.split_at(text.floor_char_boundary(MAX_BYTES));
    format!("{}{}", kept.escape_debug(), if rest.is_empty() { "" } else { "..." })
}

/// Shortens a message that already contains a user's text, and puts it on one line.
pub(super) fn clipped(message: &str) -> String {
    const MAX_BYTES: usize = 500;
    let (kept, rest) = message.split_at(message.floor_char_boundary(MAX_BYTES));
    format!("{}{}", kept.replace(char::is_control, " "), if rest.is_empty() { "" } else { "..." })
}
