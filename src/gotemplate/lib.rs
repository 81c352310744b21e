//! An implementation of Go's `text/template`, with the deterministic functions of the sprig library.
//!
//! A template's output becomes the spec of a machine template, so output that differs from Go's by one byte would cause
//! Machines to be replaced. Go's quirks are therefore kept, and whatever cannot be reproduced exactly is an error.
//! `docs/reference/templates.md` lists those cases.
//!
//! Errors may quote the template, but never the data, which can be secret.

mod bounds;
mod format;
mod functions;
mod inputs;
mod number;
pub mod regex_dialect;
mod run;
mod syntax;
#[cfg(test)]
mod tests;
mod text;
mod value;
pub mod yaml;

use capstan_limits::{spend_on_copy, weight};
use serde_json::Value;

pub use self::inputs::Inputs;

/// An error is a message without a line number. The caller that knows the line adds it.
type Result<T> = std::result::Result<T, String>;

/// What a template is used for. Cluster API sets up Go's engine differently for each use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// A ClusterClass patch. It has sprig's functions, and a missing key is not an error.
    Patch,
    /// A naming template. It has only Go's built-in functions, and a missing key is an error.
    Name,
    /// The content of a bootstrap file. It has only Go's built-in functions, and a missing key is not an error.
    File,
}

pub struct Template {
    definitions: syntax::Definitions,
    dialect: Dialect,
    inputs: Inputs,
}

impl Template {
    pub fn parse(text: &str, dialect: Dialect) -> Result<Self> {
        let definitions = syntax::parse(text, dialect)?;
        Ok(Self { inputs: Inputs::of(&definitions), definitions, dialect })
    }

    /// The fields of the data that this template can read. No other field affects its output.
    pub fn inputs(&self) -> &Inputs {
        &self.inputs
    }

    /// Every number in `data` reaches the template as a `float64`.
    pub fn render(&self, data: &Value) -> Result<String> {
        let data = self.inputs.pick(data);
        // The copy counts against the limits on work and memory, because a Cluster's variables can be large.
        spend_on_copy(weight::of_value(&data))?;
        let output = run::render(&self.definitions, self.dialect, value::Value::from_json(&data)?)?;
        String::from_utf8(output).map_err(|_| "its output is not UTF-8".to_owned())
    }

    /// Renders the template, and parses the output as YAML the way Kubernetes does.
    pub fn value(&self, data: &Value) -> Result<Value> {
        yaml::read_at_most(&self.render(data)?, weight::MAX_SPEC_BYTES)
            .map_err(|(line, cause)| format!("line {line} of its output: {cause}"))
    }
}
