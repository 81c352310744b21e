//! Computes the value of a pipeline.

use super::Executor;
use crate::functions::{self, Body, Function, Parameter};
use crate::syntax::{Number, Operand, Pipeline, Term};
use crate::value::{IntType, Value};
use crate::{Dialect, Result};

/// The arguments of a command: those written after its first operand, then the value piped into it.
#[derive(Default)]
struct Arguments<'a> {
    written: &'a [Operand],
    piped: Option<Value>,
}

impl Arguments<'_> {
    fn count(&self) -> usize {
        self.written.len() + usize::from(self.piped.is_some())
    }
}

impl Executor<'_> {
    pub(super) fn pipeline(&mut self, pipeline: &Pipeline, dot: &Value) -> Result<Value> {
        let mut piped = None;
        for command in &pipeline.commands {
            self.line = command.line;
            let value = self.operand(&command.head, dot, Arguments { written: &command.arguments, piped })?;
            // As in Go, a command's nil result becomes a missing value. So `(.null).key` is not an error, although
            // `.null.key` is.
            piped = Some(if value.is_nil() { Value::Missing } else { value });
        }
        self.line = pipeline.line;
        let value = piped.unwrap_or(Value::Missing);
        for variable in &pipeline.variables {
            if pipeline.assigns {
                *self.variable(*variable)? = value.clone();
            } else {
                self.variables.push((*variable, value.clone()));
            }
        }
        Ok(value)
    }

    fn operand(&mut self, operand: &Operand, dot: &Value, arguments: Arguments) -> Result<Value> {
        self.context.budget.spend(1)?;
        let Some((last, path)) = operand.fields.split_last() else {
            return self.term(&operand.term, dot, arguments);
        };
        let mut receiver = self.term(&operand.term, dot, Arguments::default())?;
        for field in path {
            receiver = self.field(receiver, field, dot, Arguments::default())?;
        }
        self.field(receiver, last, dot, arguments)
    }

    fn term(&mut self, term: &Term, dot: &Value, arguments: Arguments) -> Result<Value> {
        match term {
            Term::Function(function) => self.call(function, None, dot, arguments),
            _ if arguments.count() > 0 => Err("only a function takes arguments".into()),
            Term::Nil => Err("nil is not a command".into()),
            Term::Dot => Ok(dot.clone()),
            Term::Bool(flag) => Ok(Value::Bool(*flag)),
            Term::Number(Number { looks_like_float: true, float, .. }) => Ok(Value::Float(*float)),
            Term::Number(number) => number.int.map(Value::int).ok_or_else(|| "a number overflows int".into()),
            Term::String(bytes) => {
                self.context.budget.spend_bytes(bytes.len()).map(|()| Value::string(bytes))
            }
            Term::Variable(variable) => self.variable(*variable).cloned(),
            Term::Group(pipeline) => self.nested(|executor| executor.pipeline(pipeline, dot)),
        }
    }

    fn field(&mut self, receiver: Value, name: &str, dot: &Value, arguments: Arguments) -> Result<Value> {
        self.context.budget.spend(1)?;
        self.context.budget.spend_bytes(name.len())?;
        let found = match &receiver {
            Value::Missing => None,
            Value::Map(_) if arguments.count() > 0 => {
                return Err(format!("key \"{name:.64}\" is not a function, but has arguments"));
            }
            Value::Map(map) => map.get(name.as_bytes()),
            Value::Struct(record) if arguments.count() == 0 && record.field(name).is_some() => {
                record.field(name)
            }
            _ => {
                return match functions::method(&receiver, name) {
                    Some(method) => self.call(method, Some(receiver), dot, arguments),
                    None => Err(format!("cannot read field \"{name:.64}\" of {}", receiver.type_name())),
                };
            }
        };
        match found {
            None if self.dialect == Dialect::Name => Err(format!("key \"{name:.64}\" is missing")),
            found => Ok(found.unwrap_or(Value::Missing)),
        }
    }

    /// A method gets its receiver as the first argument.
    fn call(
        &mut self,
        function: &Function,
        receiver: Option<Value>,
        dot: &Value,
        mut arguments: Arguments,
    ) -> Result<Value> {
        function.check_count(arguments.count())?;
        let line = self.line;
        let mut values: Vec<Value> = receiver.into_iter().collect();
        for position in 0..arguments.count() {
            let value = match arguments.written.get(position) {
                Some(operand) => self.argument(operand, function.parameter(position), dot)?,
                None => arguments.piped.take().unwrap_or(Value::Missing),
            };
            self.line = line;
            let value = function.check_argument(position, value)?;
            // `and` returns its first false argument, and `or` its first true one, without evaluating the rest.
            if matches!(function.body, Body::ShortCircuit(truth) if value.is_true() == truth) {
                return Ok(value);
            }
            values.push(value);
        }
        function.run(values, &self.context)
    }

    /// As in Go, a number literal takes the type of the parameter that it is passed to.
    fn argument(&mut self, operand: &Operand, parameter: Parameter, dot: &Value) -> Result<Value> {
        self.context.budget.spend(1)?;
        match (&operand.term, parameter) {
            (Term::Nil, _) => Ok(Value::Missing),
            (Term::Number(Number { int: Some(int), .. }), Parameter::Int) => Ok(Value::int(*int)),
            (Term::Number(Number { int: Some(int @ 0..), .. }), Parameter::Uint32) => {
                Ok(Value::Int((*int as u32).into(), IntType::Uint32))
            }
            (Term::Number(number), Parameter::Float) => Ok(Value::Float(number.float)),
            _ => self.operand(operand, dot, Arguments::default()),
        }
    }
}
