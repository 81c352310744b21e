//! Finds the parts of its data that a template can read. A class may have hundreds of variables, and each of its templates
//! reads only a few.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::syntax::{Definitions, MAIN, Node, Operand, Pipeline, Term, Variable};

/// What lies below this many fields counts as read whole. That bounds the recursion.
const MAX_DEPTH: usize = 8;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Inputs {
    Whole,
    Fields(BTreeMap<String, Inputs>),
}

impl Inputs {
    /// Only the top-level template is given the data. Any other, and the body of a `with` or a `range`, gets a value that has
    /// been read whole.
    pub(crate) fn of(definitions: &Definitions) -> Self {
        let mut inputs = Self::Fields(BTreeMap::new());
        inputs.add_nodes(definitions.get(MAIN).map_or(&[], Vec::as_slice), true);
        inputs
    }

    /// A copy of `data` that has only these parts.
    pub fn pick(&self, data: &Value) -> Value {
        let (Self::Fields(wanted), Value::Object(fields)) = (self, data) else { return data.clone() };
        let picked = wanted.iter().filter_map(|(name, inner)| Some((name, inner.pick(fields.get(name)?))));
        picked.collect()
    }

    /// How many fields are named, at all levels.
    pub fn count(&self) -> usize {
        match self {
            Self::Whole => 0,
            Self::Fields(fields) => fields.values().map(|inner| 1 + inner.count()).sum(),
        }
    }

    fn add_nodes(&mut self, nodes: &[Node], is_dot_root: bool) {
        for node in nodes {
            match node {
                Node::Action(pipeline) | Node::TemplateCall { dot: Some(pipeline), .. } => {
                    self.add_pipeline(pipeline, is_dot_root);
                }
                Node::Conditional { sets_dot, branches, otherwise } => {
                    for (condition, body) in branches {
                        self.add_pipeline(condition, is_dot_root);
                        self.add_nodes(body, is_dot_root && !sets_dot);
                    }
                    self.add_nodes(otherwise, is_dot_root);
                }
                Node::Range { over, body, otherwise } => {
                    self.add_pipeline(over, is_dot_root);
                    self.add_nodes(body, false);
                    self.add_nodes(otherwise, is_dot_root);
                }
                Node::Text { .. } | Node::TemplateCall { dot: None, .. } | Node::Break | Node::Continue => {}
            }
        }
    }

    fn add_pipeline(&mut self, pipeline: &Pipeline, is_dot_root: bool) {
        for command in &pipeline.commands {
            for Operand { term, fields } in [&command.head].into_iter().chain(&command.arguments) {
                match term {
                    Term::Dot if is_dot_root => self.add_path(fields),
                    Term::Variable(Variable::ROOT) => self.add_path(fields),
                    Term::Group(inner) => self.add_pipeline(inner, is_dot_root),
                    _ => {}
                }
            }
        }
    }

    fn add_path(&mut self, path: &[String]) {
        let mut part = self;
        for name in path.iter().take(MAX_DEPTH) {
            let Self::Fields(fields) = part else { return };
            part = fields.entry(name.clone()).or_insert_with(|| Self::Fields(BTreeMap::new()));
        }
        *part = Self::Whole;
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::{Dialect, Template};

    #[test]
    fn a_template_is_given_all_that_it_can_read_and_no_more() {
        let data = json!({"a": {"b": 1, "c": 2}, "d": [{"a": 3}], "e": "text"});
        for (text, expected) in [
            ("text", json!({})),
            ("{{ .a.b }} {{ .a.missing.b }} {{ .missing }}", json!({"a": {"b": 1}})),
            ("{{ .a.b }} {{ len (keys .a) }} {{ .a.c }}", json!({"a": data["a"]})),
            ("{{ .e.length }}", json!({"e": "text"})),
            (
                "{{ range .d }}{{ . }}{{ .a }}{{ else }}{{ .e }}{{ end }}",
                json!({"d": data["d"], "e": "text"}),
            ),
            (
                "{{ with .e }}{{ .d }}{{ $.a.c }}{{ else with .a.b }}{{ end }}",
                json!({"a": data["a"], "e": "text"}),
            ),
            (r#"{{ define "x" }}{{ .b }}{{ $ }}{{ end }}{{ template "x" .a }}"#, json!({"a": data["a"]})),
            ("{{ if .e }}{{ toJson . }}{{ end }}", data.clone()),
            ("{{ range .d }}{{ $all := $ }}{{ end }}", data.clone()),
            (r#"{{ index . "e" }}"#, data.clone()),
        ] {
            let template = Template::parse(text, Dialect::Patch).unwrap();
            assert_eq!(template.inputs().pick(&data), expected, "{text}");
        }
    }
}
