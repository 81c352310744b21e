//! Remembers what each Go template of a class last gave.
//!
//! Every patch is applied to every group of workers, and again whenever a template's name changes. Most templates read
//! nothing that differs between those runs.

use std::collections::HashMap;

use capstan_gotemplate::{Dialect, Inputs, Template};
use capstan_limits::weight;
use parking_lot::Mutex;
use serde_json::Value;

/// Beyond this, a template is rendered each time.
const MAX_BYTES: usize = 2 << 20;

/// It lasts for one reconcile, so the steps that a topology takes do not depend on earlier ones.
#[derive(Default)]
pub struct Renderings(Mutex<Kept>);

#[derive(Default)]
struct Kept {
    by_text: HashMap<String, Rendering>,
    bytes: usize,
}

struct Rendering {
    inputs: Inputs,
    /// Those parts of the variables.
    given: Value,
    output: Value,
    bytes: usize,
}

impl Renderings {
    /// Renders a template, and reads its output as YAML.
    pub(super) fn value(&self, text: &str, variables: &Value) -> Result<Value, String> {
        let mut kept = self.0.lock();
        if let Some(last) = kept.by_text.get(text) {
            let given = last.inputs.pick(variables);
            capstan_limits::spend_on_copy(text.len() + weight::of_value(&given))?;
            if given == last.given {
                return Ok(last.output.clone());
            }
        }
        let template = Template::parse(text, Dialect::Patch)?;
        let (output, inputs) = (template.value(variables)?, template.inputs());
        let given = inputs.pick(variables);
        let bytes = 2 * text.len()
            + inputs.count() * weight::MAP
            + weight::of_value(&given)
            + weight::of_value(&output);
        kept.bytes -= kept.by_text.remove(text).map_or(0, |last| last.bytes);
        if kept.bytes + bytes <= MAX_BYTES {
            kept.bytes += bytes;
            let rendering = Rendering { inputs: inputs.clone(), given, output: output.clone(), bytes };
            kept.by_text.insert(text.to_owned(), rendering);
        }
        Ok(output)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_template_is_rendered_again_when_what_it_reads_has_changed() {
        let renderings = Renderings::default();
        for (variables, expected) in [
            (json!({"a": {"b": 1}}), json!([1])),
            (json!({"a": {"b": 1, "c": 2}}), json!([1])),
            (json!({"a": {"b": "x"}}), json!(["x"])),
            (json!({"a": {}}), json!(["<no value>"])),
            (json!({"a": {"b": 1}}), json!([1])),
        ] {
            assert_eq!(renderings.value("[{{ .a.b }}]", &variables), Ok(expected));
        }
        assert!(renderings.value("[{{ .a.b }}]", &json!({"a": "text"})).is_err());
    }
}
