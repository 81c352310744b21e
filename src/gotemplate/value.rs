//! The values in a template. Each keeps its Go type, which templates can observe through type errors and `typeOf`.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use crate::Result;
use crate::bounds::{Budget, check_nesting};
use crate::functions::{Time, Version};

/// A Go string is any bytes: `trunc` cuts through characters, and `b64dec` gives binary data.
pub type Bytes = Rc<[u8]>;

#[derive(Clone)]
pub enum Value {
    /// The value of a missing key. Reading a field of it gives `Missing` again, whereas reading a field of nil is an
    /// error. Functions receive it as nil.
    Missing,
    Nil,
    Bool(bool),
    Int(i128, IntType),
    Float(f64),
    String(Bytes),
    List(Rc<List>),
    Map(Rc<Map>),
    Version(Rc<Version>),
    Struct(Rc<Struct>),
}

/// The Go structs that sprig's functions return.
pub enum Struct {
    Time(Time),
    Certificate { certificate: Bytes, key: Bytes },
}

impl Struct {
    pub fn field(&self, name: &str) -> Option<Value> {
        match (self, name) {
            (Self::Certificate { certificate: text, .. }, "Cert")
            | (Self::Certificate { key: text, .. }, "Key") => Some(Value::String(text.clone())),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum IntType {
    Int,
    Int64,
    Uint8,
    Uint32,
    Uint64,
}

/// The Go type of a slice's items.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ListOf {
    Any,
    Strings,
    Ints,
    Lists,
}

/// The Go type of a map's values. Keys are always strings.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MapOf {
    Any,
    Strings,
}

pub struct List {
    pub of: ListOf,
    /// A nil list is empty, but `null` in JSON.
    pub is_nil: bool,
    pub items: RefCell<Vec<Value>>,
}

pub struct Map {
    pub of: MapOf,
    pub is_nil: bool,
    pub entries: RefCell<BTreeMap<Bytes, Value>>,
}

impl Value {
    pub fn from_json(json: &serde_json::Value) -> Result<Self> {
        Self::from_json_at(json, 0)
    }

    fn from_json_at(json: &serde_json::Value, depth: usize) -> Result<Self> {
        use serde_json::Value as Json;
        check_nesting(depth)?;
        let child = |json: &Json| Self::from_json_at(json, depth + 1);
        Ok(match json {
            Json::Null => Self::Nil,
            Json::Bool(flag) => Self::Bool(*flag),
            Json::Number(number) => Self::Float(number.as_f64().unwrap_or_default()),
            Json::String(text) => Self::string(text),
            Json::Array(items) => Self::list(ListOf::Any, items.iter().map(child).collect::<Result<_>>()?),
            Json::Object(fields) => {
                let entries = fields.iter().map(|(key, json)| Ok((key.as_bytes().into(), child(json)?)));
                Self::map(MapOf::Any, entries.collect::<Result<_>>()?)
            }
        })
    }

    pub fn string(bytes: impl AsRef<[u8]>) -> Self {
        Self::String(bytes.as_ref().into())
    }

    pub fn int(number: i64) -> Self {
        Self::Int(number.into(), IntType::Int)
    }

    pub fn int64(number: i64) -> Self {
        Self::Int(number.into(), IntType::Int64)
    }

    pub fn list(of: ListOf, items: Vec<Self>) -> Self {
        Self::List(Rc::new(List { of, is_nil: false, items: items.into() }))
    }

    pub fn nil_list(of: ListOf) -> Self {
        Self::List(Rc::new(List { of, is_nil: true, items: RefCell::default() }))
    }

    pub fn strings<T: AsRef<[u8]>>(items: impl IntoIterator<Item = T>) -> Self {
        Self::list(ListOf::Strings, items.into_iter().map(Self::string).collect())
    }

    pub fn map(of: MapOf, entries: BTreeMap<Bytes, Self>) -> Self {
        Self::Map(Rc::new(Map { of, is_nil: false, entries: entries.into() }))
    }

    pub fn nil_map() -> Self {
        Self::Map(Rc::new(Map { of: MapOf::Any, is_nil: true, entries: RefCell::default() }))
    }

    /// Whether this is the untyped nil, or missing. A nil list or dict does not count.
    pub fn is_nil(&self) -> bool {
        matches!(self, Self::Nil | Self::Missing)
    }

    pub fn is_true(&self) -> bool {
        match self {
            Self::Missing | Self::Nil => false,
            Self::Bool(flag) => *flag,
            Self::Int(number, _) => *number != 0,
            Self::Float(number) => *number != 0.0,
            Self::String(_) | Self::List(_) | Self::Map(_) => self.length() != Some(0),
            Self::Version(_) | Self::Struct(_) => true,
        }
    }

    pub fn as_time(&self) -> Option<&Time> {
        let Self::Struct(record) = self else { return None };
        if let Struct::Time(time) = &**record { Some(time) } else { None }
    }

    pub fn length(&self) -> Option<usize> {
        match self {
            Self::String(bytes) => Some(bytes.len()),
            Self::List(list) => Some(list.items.borrow().len()),
            Self::Map(map) => Some(map.entries.borrow().len()),
            _ => None,
        }
    }

    pub fn type_name(&self) -> &'static str {
        match self {
            Self::Missing | Self::Nil => "<nil>",
            Self::Bool(_) => "bool",
            Self::Int(_, IntType::Int) => "int",
            Self::Int(_, IntType::Int64) => "int64",
            Self::Int(_, IntType::Uint8) => "uint8",
            Self::Int(_, IntType::Uint32) => "uint32",
            Self::Int(_, IntType::Uint64) => "uint64",
            Self::Float(_) => "float64",
            Self::String(_) => "string",
            Self::List(list) => match list.of {
                ListOf::Any => "[]interface {}",
                ListOf::Strings => "[]string",
                ListOf::Ints => "[]int",
                ListOf::Lists => "[][]interface {}",
            },
            Self::Map(map) if map.of == MapOf::Any => "map[string]interface {}",
            Self::Map(_) => "map[string]string",
            Self::Version(version) if version.is_pointer => "*semver.Version",
            Self::Version(_) => "semver.Version",
            Self::Struct(_) if self.as_time().is_some() => "time.Time",
            Self::Struct(_) => "sprig.certificate",
        }
    }

    pub fn kind_name(&self) -> &'static str {
        match self {
            Self::Missing | Self::Nil => "invalid",
            Self::List(_) => "slice",
            Self::Map(_) => "map",
            Self::Version(version) if version.is_pointer => "ptr",
            Self::Version(_) | Self::Struct(_) => "struct",
            _ => self.type_name(),
        }
    }

    /// Whether this value is `map`, or contains it at any depth.
    fn contains_map(&self, map: &Map, budget: &Budget, depth: usize) -> Result<bool> {
        budget.visit(depth)?;
        let children: Vec<Self> = match self {
            Self::Map(inner) if std::ptr::eq(&**inner, map) => return Ok(true),
            Self::Map(inner) => inner.entries.borrow().values().cloned().collect(),
            Self::List(list) => list.items.borrow().clone(),
            _ => return Ok(false),
        };
        for child in children {
            if child.contains_map(map, budget, depth + 1)? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

impl Map {
    /// The steps that a new dict costs. Even the smallest allocates a whole B-tree node.
    pub const STEPS: usize = 16;

    pub fn get(&self, key: &[u8]) -> Option<Value> {
        self.entries.borrow().get(key).cloned()
    }

    /// This is the only way to put a value into one that already exists, so it is the only place that must refuse a
    /// cycle.
    pub fn insert(&self, key: Bytes, value: Value, budget: &Budget) -> Result<()> {
        if self.is_nil {
            return Err("the dict is nil".into());
        }
        if value.contains_map(self, budget, 0)? {
            return Err("a dict may not contain itself".into());
        }
        self.entries.borrow_mut().insert(key, value);
        Ok(())
    }

    /// A copy of the entries in key order, so that the caller can iterate while the dict changes.
    pub fn snapshot(&self, budget: &Budget) -> Result<Vec<(Bytes, Value)>> {
        let entries = self.entries.borrow();
        budget.spend(entries.len())?;
        budget.spend_bytes(entries.keys().map(|key| key.len()).sum())?;
        Ok(entries.iter().map(|(key, value)| (key.clone(), value.clone())).collect())
    }
}

impl Drop for List {
    fn drop(&mut self) {
        drop_iteratively(self.items.take());
    }
}

impl Drop for Map {
    fn drop(&mut self) {
        drop_iteratively(self.entries.take().into_values().collect());
    }
}

/// Drops nested values without recursion. A template's loop can nest lists so deeply that a recursive drop would
/// overflow the stack.
fn drop_iteratively(mut pending: Vec<Value>) {
    while let Some(value) = pending.pop() {
        match value {
            Value::List(list) if Rc::strong_count(&list) == 1 => pending.extend(list.items.take()),
            Value::Map(map) if Rc::strong_count(&map) == 1 => {
                pending.extend(map.entries.take().into_values())
            }
            _ => {}
        }
    }
}
