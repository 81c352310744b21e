//! Go templates.

use gtmpl_ng::Context;
use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// With sprig's functions. A missing key is no error.
    Patch,
    /// With Go's own functions alone. A missing key is an error.
    Name,
}

pub struct Template(gtmpl_ng::Template);

impl Template {
    pub fn parse(text: &str, _dialect: Dialect) -> Result<Self, String> {
        let mut template = gtmpl_ng::Template::default();
        template.parse(text).map_err(|error| error.to_string())?;
        Ok(Self(template))
    }

    pub fn render(&self, data: &Value) -> Result<String, String> {
        self.0.render(&Context::from(convert(data))).map_err(|error| error.to_string())
    }

    /// The output, read as YAML.
    pub fn value(&self, data: &Value) -> Result<Value, String> {
        serde_saphyr::from_str(&self.render(data)?).map_err(|_| "its output is not YAML".to_owned())
    }
}

fn convert(value: &Value) -> gtmpl_ng::Value {
    match value {
        Value::Null => gtmpl_ng::Value::Nil,
        Value::Bool(flag) => (*flag).into(),
        Value::Number(number) => number.as_f64().unwrap_or_default().into(),
        Value::String(text) => text.as_str().into(),
        Value::Array(items) => items.iter().map(convert).collect::<Vec<_>>().into(),
        Value::Object(fields) => {
            let fields = fields.iter().map(|(name, value)| (name.clone(), convert(value)));
            fields.collect::<std::collections::HashMap<_, _>>().into()
        }
    }
}
