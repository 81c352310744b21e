//! Translates a user's Container Linux Config to Ignition, by the table in `grammar.rs`.

use capstan_gotemplate::yaml;
use serde_json::{Map, Value};

use super::grammar::{CONFIG, Fields, Shape};

pub struct Translation {
    pub config: Value,
    /// The paths of the keys that the grammar does not know. They are left out of `config`.
    pub unknown_keys: Vec<String>,
}

/// The error names a key or a line, but quotes no value.
pub fn translate(text: &str) -> Result<Translation, String> {
    let mut unknown_keys = Vec::new();
    let config = convert(&only_document(text)?, &CONFIG, "", &mut unknown_keys)?;
    Ok(Translation { config, unknown_keys })
}

/// Parses the text's one YAML document. Empty documents are ignored, and a second one that is not empty is an error.
fn only_document(text: &str) -> Result<Value, String> {
    let mut parts = vec![(0, String::new())];
    for (position, line) in text.trim_start_matches('\u{feff}').split_inclusive('\n').enumerate() {
        let starts_document = line.starts_with('-') && line.split_whitespace().next() == Some("---");
        match parts.last_mut() {
            Some((_, part)) if !starts_document => part.push_str(line),
            _ => parts.push((position, line.to_owned())),
        }
    }
    let mut documents = Vec::new();
    for (offset, part) in parts {
        let document =
            yaml::read(&part).map_err(|(line, cause)| format!("line {}: {cause}", offset + line))?;
        if !document.is_null() {
            documents.push(document);
        }
    }
    if documents.len() > 1 {
        return Err("has several YAML documents: join them".to_owned());
    }
    Ok(documents.pop().unwrap_or_else(|| Map::new().into()))
}

fn convert(value: &Value, shape: &Shape, path: &str, unknown: &mut Vec<String>) -> Result<Value, String> {
    let at = |problem: &str| format!("{path} {problem}").trim_start().to_owned();
    match (shape, value) {
        (Shape::Required(shape), _) => convert(value, shape, path, unknown),
        (Shape::Refused(remedy), _) => Err(at(&format!("is not supported: {remedy}"))),
        (Shape::Flag, Value::Bool(_)) | (Shape::Text, Value::String(_)) => Ok(value.clone()),
        (Shape::Flag, _) => Err(at("must be true or false")),
        (Shape::Number(max), _) if value.as_u64().is_some_and(|number| number <= u64::from(*max)) => {
            Ok(value.clone())
        }
        (Shape::Number(max), _) => Err(at(&format!("must be a whole number from 0 to {max}"))),
        (Shape::Checked(check), Value::String(text)) => check(text).map(|()| value.clone()).map_err(at),
        (Shape::Parsed(parse), Value::String(text)) => parse(text).map_err(at),
        // Users often leave `size: 0` and a RAID's `level: 1` unquoted. So 0 to 7, which are the same in octal and
        // decimal, are accepted as text. So is 10, for RAID 10.
        (Shape::Parsed(parse), _) if value.as_u64().is_some_and(|number| number < 8 || number == 10) => {
            parse(&value.to_string()).map_err(at)
        }
        (Shape::Text | Shape::Checked(_) | Shape::Parsed(_), _) => {
            Err(at("must be a string: put it in quotes"))
        }
        (Shape::List(shape), Value::Array(items)) => {
            let item = |(position, item)| convert(item, shape, &format!("{path}[{position}]"), unknown);
            items.iter().enumerate().map(item).collect()
        }
        (Shape::List(_), _) => Err(at("must be a list")),
        (Shape::Record(keys, finish), Value::Object(given)) => {
            let mut fields = record(given, keys, path, unknown)?;
            finish(&mut fields).map_err(at)?;
            Ok(fields.into())
        }
        (Shape::Record(..), _) => Err(at("must be a mapping")),
    }
}

fn record(
    given: &Fields,
    keys: &[(&str, Shape)],
    path: &str,
    unknown: &mut Vec<String>,
) -> Result<Fields, String> {
    const MAX_NAME_CHARS: usize = 60;
    let within = |name: &str| if path.is_empty() { name.to_owned() } else { format!("{path}.{name}") };
    for name in given.keys().filter(|name| keys.iter().all(|(known, _)| known != name)) {
        unknown.push(within(&name.escape_debug().take(MAX_NAME_CHARS).collect::<String>()));
    }
    let mut fields = Fields::new();
    for (name, shape) in keys {
        let is_unset = |value: &Value| value.is_null() || value == "" && !matches!(shape, Shape::Text);
        match given.get(*name).filter(|value| !is_unset(value)) {
            Some(value) => {
                fields.insert(camel_case(name), convert(value, shape, &within(name), unknown)?);
            }
            None if matches!(shape, Shape::Required(_)) => {
                return Err(format!("{} is required", within(name)));
            }
            None => {}
        }
    }
    Ok(fields)
}

fn camel_case(name: &str) -> String {
    let mut words = name.split('_');
    let first = words.next().unwrap_or_default().to_owned();
    words.fold(first, |done, word| done + &word[..1].to_uppercase() + &word[1..])
}
