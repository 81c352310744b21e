//! The Go values that a template can meet. Their Go types show, in type errors and in `typeOf`.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use crate::Result;
use crate::bounds::{Budget, check_nesting};
use crate::functions::Version;

/// A Go string is any bytes: `trunc` cuts through characters, and `b64dec` gives binary data.
pub type Bytes = Rc<[u8]>;

#[derive(Clone)]
pub enum Value {
    /// What a missing key gives. Its fields are missing too, whereas those of nil are errors.
    /// Functions receive it as nil.
    Missing,
    Nil,
    Bool(bool),
    Int(i128, IntType),
    Float(f64),
    String(Bytes),
    List(Rc<List>),
    Map(Rc<Map>),
    Version(Rc<Version>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum IntType {
    Int,
    Int64,
    Uint8,
    Uint64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ListOf {
    Any,
    Strings,
    Ints,
    Lists,
}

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

    /// Whether it is nil itself. A nil list or dict is not.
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
            Self::Version(_) => true,
        }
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
        }
    }

    pub fn kind_name(&self) -> &'static str {
        match self {
            Self::Missing | Self::Nil => "invalid",
            Self::List(_) => "slice",
            Self::Map(_) => "map",
            Self::Version(version) if version.is_pointer => "ptr",
            Self::Version(_) => "struct",
            _ => self.type_name(),
        }
    }

    fn holds(&self, map: &Map, budget: &Budget, depth: usize) -> Result<bool> {
        budget.visit(depth)?;
        let children: Vec<Self> = match self {
            Self::Map(own) if std::ptr::eq(&**own, map) => return Ok(true),
            Self::Map(own) => own.entries.borrow().values().cloned().collect(),
            Self::List(list) => list.items.borrow().clone(),
            _ => return Ok(false),
        };
        for child in children {
            if child.holds(map, budget, depth + 1)? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

impl Map {
    /// The price of a new dict: even the smallest takes a whole node of its tree.
    pub const STEPS: usize = 16;

    pub fn get(&self, key: &[u8]) -> Option<Value> {
        self.entries.borrow().get(key).cloned()
    }

    /// The only way to put a value into an older one, and so the only place where a cycle could form.
    pub fn insert(&self, key: Bytes, value: Value, budget: &Budget) -> Result<()> {
        if self.is_nil {
            return Err("the dict is nil".into());
        }
        if value.holds(self, budget, 0)? {
            return Err("a dict may not contain itself".into());
        }
        self.entries.borrow_mut().insert(key, value);
        Ok(())
    }

    /// In key order, and safe to hold while the dict changes.
    pub fn snapshot(&self, budget: &Budget) -> Result<Vec<(Bytes, Value)>> {
        let entries = self.entries.borrow();
        budget.spend(entries.len())?;
        budget.spend_bytes(entries.keys().map(|key| key.len()).sum())?;
        Ok(entries.iter().map(|(key, value)| (key.clone(), value.clone())).collect())
    }
}

impl Drop for List {
    fn drop(&mut self) {
        release(self.items.take());
    }
}

impl Drop for Map {
    fn drop(&mut self) {
        release(self.entries.take().into_values().collect());
    }
}

/// A loop can wrap a value in more lists than the stack has frames to drop them with.
fn release(mut pending: Vec<Value>) {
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
