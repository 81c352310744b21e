//! Go's `text/template`, with sprig's deterministic functions.
//!
//! Output becomes the spec of a machine template, so one byte of difference from Go replaces Machines. Hence
//! Go's quirks are kept, and what cannot be done exactly is refused. `docs/templates.md` has the list.
//!
//! Errors may quote the template, but never the data, which can be secret.

mod bounds;
mod format;
mod functions;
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

/// The error is a cause. Whoever knows the line adds it.
type Result<T> = std::result::Result<T, String>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// With sprig's functions. A missing key is no error.
    Patch,
    /// With Go's own functions alone. A missing key is an error.
    Name,
    /// With Go's own functions alone. A missing key is no error.
    File,
}

pub struct Template {
    definitions: syntax::Definitions,
    dialect: Dialect,
}

impl Template {
    pub fn parse(text: &str, dialect: Dialect) -> Result<Self> {
        Ok(Self { definitions: syntax::parse(text, dialect)?, dialect })
    }

    /// Every number in `data` reaches the template as a `float64`.
    pub fn render(&self, data: &Value) -> Result<String> {
        spend_on_copy(weight::of_value(data))?;
        let output = run::render(&self.definitions, self.dialect, value::Value::from_json(data)?)?;
        String::from_utf8(output).map_err(|_| "its output is not UTF-8".to_owned())
    }

    /// The output, read as YAML the way Kubernetes reads it.
    pub fn value(&self, data: &Value) -> Result<Value> {
        yaml::read_at_most(&self.render(data)?, weight::MAX_SPEC_BYTES)
            .map_err(|(line, cause)| format!("line {line} of its output: {cause}"))
    }
}
