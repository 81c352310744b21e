//! Sprig's path functions. Those that start with `os` behave as they do on Linux.

use super::call::Parameter::Text;
use super::call::{Call, Function, fixed};
use crate::Result;
use crate::value::Value;

pub const FUNCTIONS: &[Function] = &[
    fixed("base", &[Text], base),
    fixed("osBase", &[Text], base),
    fixed("dir", &[Text], directory),
    fixed("osDir", &[Text], directory),
    fixed("ext", &[Text], extension),
    fixed("osExt", &[Text], extension),
    fixed("isAbs", &[Text], is_absolute),
    fixed("osIsAbs", &[Text], is_absolute),
    fixed("clean", &[Text], |call| Ok(clean(call.text(0)?))),
    fixed("osClean", &[Text], |call| Ok(clean(call.text(0)?))),
];

fn base(call: &Call) -> Result<Value> {
    let path = call.text(0)?;
    let name = path.rsplit('/').find(|name| !name.is_empty());
    Ok(Value::string(name.unwrap_or(if path.is_empty() { "." } else { "/" })))
}

fn directory(call: &Call) -> Result<Value> {
    Ok(clean(call.text(0)?.trim_end_matches(|character| character != '/')))
}

fn extension(call: &Call) -> Result<Value> {
    let name = call.text(0)?.rsplit('/').next().unwrap_or_default();
    Ok(Value::string(name.rfind('.').map_or("", |dot| &name[dot..])))
}

fn is_absolute(call: &Call) -> Result<Value> {
    Ok(Value::Bool(call.bytes(0)?.starts_with(b"/")))
}

fn clean(path: &str) -> Value {
    let is_absolute = path.starts_with('/');
    let mut names: Vec<&str> = Vec::new();
    for name in path.split('/') {
        match name {
            "" | "." => {}
            ".." if is_absolute || names.last().is_some_and(|last| *last != "..") => drop(names.pop()),
            _ => names.push(name),
        }
    }
    Value::string(match names.join("/") {
        joined if is_absolute => format!("/{joined}"),
        joined if joined.is_empty() => ".".to_owned(),
        joined => joined,
    })
}
