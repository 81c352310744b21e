//! The signatures of template functions, and typed access to the arguments of a call.

use std::rc::Rc;

use super::regexes::Patterns;
use crate::bounds::{Budget, check_size};
use crate::value::{Bytes, IntType, Map, MapOf, Value};
use crate::{Result, format};

/// What the calls of one rendering share.
pub struct Context {
    pub budget: Budget,
    patterns: Patterns,
}

impl Context {
    pub fn new(budget: Budget) -> Self {
        Self { budget, patterns: Patterns::default() }
    }
}

/// The type of a parameter. Go converts no argument, so neither a `float64` from the data nor an `int64` from `add` is
/// accepted as an `int`.
#[derive(Clone, Copy)]
pub enum Parameter {
    Any,
    Bool,
    Int,
    /// Only a number that is written in the template can be one.
    Uint32,
    Float,
    Text,
    Dict,
    Semver,
    Time,
}

pub enum Body {
    Eager(fn(&Call) -> Result<Value>),
    /// For `and` and `or`. The result is the first argument with this truth value, and later arguments are not
    /// evaluated. If no argument has it, the result is the last argument.
    ShortCircuit(bool),
}

pub struct Function {
    pub name: &'static str,
    parameters: &'static [Parameter],
    /// The last parameter takes any number of arguments, or none.
    is_variadic: bool,
    pub body: Body,
}

pub const fn fixed(
    name: &'static str,
    parameters: &'static [Parameter],
    run: fn(&Call) -> Result<Value>,
) -> Function {
    Function { name, parameters, is_variadic: false, body: Body::Eager(run) }
}

pub const fn variadic(
    name: &'static str,
    parameters: &'static [Parameter],
    run: fn(&Call) -> Result<Value>,
) -> Function {
    Function { name, parameters, is_variadic: true, body: Body::Eager(run) }
}

pub const fn short_circuit(name: &'static str, truth: bool) -> Function {
    Function { name, parameters: &[Parameter::Any; 2], is_variadic: true, body: Body::ShortCircuit(truth) }
}

impl Function {
    pub fn check_count(&self, given: usize) -> Result<()> {
        let expected = self.parameters.len() - usize::from(self.is_variadic);
        if given == expected || given > expected && self.is_variadic {
            return Ok(());
        }
        let at_least = if self.is_variadic { "at least " } else { "" };
        Err(format!("{}: wrong number of arguments: wants {at_least}{expected}, got {given}", self.name))
    }

    pub fn parameter(&self, position: usize) -> Parameter {
        self.parameters.get(position).or(self.parameters.last()).copied().unwrap_or(Parameter::Any)
    }

    /// Checks the type of the argument at `position`. Where the parameter allows nil, a missing value becomes nil.
    pub fn check_argument(&self, position: usize, value: Value) -> Result<Value> {
        let expected = match (self.parameter(position), &value) {
            (Parameter::Any | Parameter::Semver, Value::Missing) => return Ok(Value::Nil),
            (Parameter::Dict, Value::Missing) => return Ok(Value::nil_map()),
            (Parameter::Any, _) => return Ok(value),
            (Parameter::Bool, _) => "bool",
            (Parameter::Int, _) => "int",
            (Parameter::Uint32, _) => "uint32",
            (Parameter::Time, _) => "time.Time",
            (Parameter::Float, _) => "float64",
            (Parameter::Text, _) => "string",
            (Parameter::Dict, _) => "map[string]interface {}",
            (Parameter::Semver, _) => "*semver.Version",
        };
        if value.type_name() == expected {
            return Ok(value);
        }
        Err(format!("{}: argument {} must be {expected}, not {}", self.name, position + 1, value.type_name()))
    }

    pub fn run(&self, mut arguments: Vec<Value>, context: &Context) -> Result<Value> {
        let Body::Eager(run) = self.body else { return Ok(arguments.pop().unwrap_or(Value::Nil)) };
        let call = Call { arguments, budget: &context.budget, patterns: &context.patterns };
        let result = run(&call).and_then(|value| call.pay_for(&value).map(|()| value));
        result.map_err(|cause| format!("{}: {cause}", self.name))
    }
}

/// The arguments of one call. Reading an argument through these methods charges the budget for one traversal of it. A
/// function that does more work must charge for that itself.
pub struct Call<'a> {
    pub arguments: Vec<Value>,
    pub budget: &'a Budget,
    pub patterns: &'a Patterns,
}

impl Call<'_> {
    /// Charges the budget for the result if the call allocated it, which is the case if nothing else refers to it.
    fn pay_for(&self, result: &Value) -> Result<()> {
        let length = result.length().unwrap_or(0);
        match result {
            Value::String(bytes) if Rc::strong_count(bytes) == 1 => {
                check_size(length).and_then(|()| self.budget.spend_bytes(length))
            }
            Value::List(list) if Rc::strong_count(list) == 1 => self.budget.spend(length),
            Value::Map(map) if Rc::strong_count(map) == 1 => self.budget.spend(2 * length + Map::STEPS),
            _ => Ok(()),
        }
    }

    /// The argument at `position`, of any type. It is nil if there is none.
    pub fn any(&self, position: usize) -> &Value {
        self.arguments.get(position).unwrap_or(&Value::Nil)
    }

    /// The arguments from `start` on.
    pub fn rest(&self, start: usize) -> &[Value] {
        self.arguments.get(start..).unwrap_or_default()
    }

    fn mismatch(&self, position: usize, expected: &str) -> String {
        format!("argument {} must be {expected}, not {}", position + 1, self.any(position).type_name())
    }

    pub fn int(&self, position: usize) -> Result<i64> {
        match self.any(position) {
            Value::Int(number, IntType::Int) => Ok(*number as i64),
            _ => Err(self.mismatch(position, "int")),
        }
    }

    pub fn bytes(&self, position: usize) -> Result<&Bytes> {
        match self.any(position) {
            Value::String(bytes) => self.budget.spend_bytes(bytes.len()).map(|()| bytes),
            _ => Err(self.mismatch(position, "string")),
        }
    }

    /// A string argument, for functions that work on characters. Invalid UTF-8 is refused, because each Go function
    /// handles it in a different way.
    pub fn text(&self, position: usize) -> Result<&str> {
        str::from_utf8(self.bytes(position)?).map_err(|_| format!("argument {} is not UTF-8", position + 1))
    }

    pub fn items(&self, position: usize) -> Result<Vec<Value>> {
        match self.any(position) {
            Value::List(list) => {
                let items = list.items.borrow();
                self.budget.spend(items.len()).map(|()| items.clone())
            }
            _ => Err(self.mismatch(position, "a list")),
        }
    }

    pub fn dict(&self, position: usize) -> Result<&Map> {
        match self.any(position) {
            Value::Map(map) if map.of == MapOf::Any => Ok(map),
            _ => Err(self.mismatch(position, "a dict")),
        }
    }

    /// Formats a value as `%v` does.
    pub fn plain(&self, value: &Value) -> Result<Vec<u8>> {
        format::plain(value, self.budget)
    }

    /// Formats each value that is not nil, as `%v` does.
    pub fn plain_each(&self, values: &[Value]) -> Result<Vec<Vec<u8>>> {
        values.iter().filter(|value| !value.is_nil()).map(|value| self.plain(value)).collect()
    }
}
