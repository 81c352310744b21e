//! Executes a template's syntax tree. This file has the control structures, and `pipelines.rs` has the expressions.

mod pipelines;

use std::mem::replace;

use crate::bounds::{Budget, Buffer, MAX_RUN_DEPTH};
use crate::functions::Context;
use crate::syntax::{Definitions, MAIN, Node, Pipeline, Variable};
use crate::value::Value;
use crate::{Dialect, Result, format};

pub fn render(definitions: &Definitions, dialect: Dialect, data: Value) -> Result<Vec<u8>> {
    let mut executor = Executor {
        definitions,
        dialect,
        context: Context::new(Budget::for_dialect(dialect)),
        output: Buffer::default(),
        variables: Vec::new(),
        line: 1,
        depth: 0,
    };
    match executor.call_template(MAIN, if data.is_nil() { Value::nil_map() } else { data }) {
        Ok(()) => Ok(executor.output.into_bytes()),
        Err(cause) => Err(format!("line {}: {cause}", executor.line)),
    }
}

struct Executor<'a> {
    definitions: &'a Definitions,
    dialect: Dialect,
    context: Context,
    output: Buffer,
    /// The variables in scope, innermost last.
    variables: Vec<(Variable, Value)>,
    line: usize,
    depth: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Flow {
    Normal,
    Break,
    Continue,
}

impl Executor<'_> {
    fn nested<T>(&mut self, run: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.depth == MAX_RUN_DEPTH {
            return Err(format!("blocks and template calls exceed the limit of {MAX_RUN_DEPTH} levels"));
        }
        self.depth += 1;
        let result = run(self);
        self.depth -= 1;
        result
    }

    fn scoped(&mut self, run: impl FnOnce(&mut Self) -> Result<Flow>) -> Result<Flow> {
        let outer = self.variables.len();
        let flow = run(self);
        self.variables.truncate(outer);
        flow
    }

    fn nodes(&mut self, nodes: &[Node], dot: &Value) -> Result<Flow> {
        self.nested(|executor| {
            for node in nodes {
                let flow = executor.node(node, dot)?;
                if flow != Flow::Normal {
                    return Ok(flow);
                }
            }
            Ok(Flow::Normal)
        })
    }

    fn node(&mut self, node: &Node, dot: &Value) -> Result<Flow> {
        self.context.budget.spend(1)?;
        match node {
            Node::Text { line, text } => {
                self.line = *line;
                self.output.push(text)?;
            }
            Node::Action(pipeline) => self.action(pipeline, dot)?,
            Node::Conditional { sets_dot, branches, otherwise } => {
                return self.scoped(|executor| {
                    for (condition, body) in branches {
                        let value = executor.pipeline(condition, dot)?;
                        if value.is_true() {
                            return executor.nodes(body, if *sets_dot { &value } else { dot });
                        }
                    }
                    executor.nodes(otherwise, dot)
                });
            }
            Node::Range { over, body, otherwise } => {
                return self.scoped(|executor| executor.range(over, body, otherwise, dot));
            }
            Node::TemplateCall { line, name, dot: argument } => {
                let inner =
                    argument.as_ref().map_or(Ok(Value::Missing), |value| self.pipeline(value, dot))?;
                self.line = *line;
                self.call_template(name, inner)?;
            }
            Node::Break => return Ok(Flow::Break),
            Node::Continue => return Ok(Flow::Continue),
        }
        Ok(Flow::Normal)
    }

    fn action(&mut self, pipeline: &Pipeline, dot: &Value) -> Result<()> {
        match self.pipeline(pipeline, dot)? {
            _ if !pipeline.variables.is_empty() => Ok(()),
            Value::Missing => self.output.push(format::NO_VALUE),
            value => self.output.push(format::plain(&value, &self.context.budget)?),
        }
    }

    fn call_template(&mut self, name: &[u8], dot: Value) -> Result<()> {
        self.context.budget.spend_bytes(name.len())?;
        let Some(body) = self.definitions.get(name) else {
            return Err(format!("template \"{:.64}\" is not defined", String::from_utf8_lossy(name)));
        };
        let outer = replace(&mut self.variables, vec![(Variable::ROOT, dot.clone())]);
        self.nodes(body, &dot)?;
        self.variables = outer;
        Ok(())
    }

    fn range(&mut self, over: &Pipeline, body: &[Node], otherwise: &[Node], dot: &Value) -> Result<Flow> {
        let collection = self.pipeline(over, dot)?;
        let iterations: Box<dyn Iterator<Item = (Value, Value)>> = match &collection {
            Value::Missing => Box::new(std::iter::empty()),
            Value::List(list) => Box::new((0..).map_while(|position: usize| {
                Some((Value::int(position as i64), list.items.borrow().get(position)?.clone()))
            })),
            Value::Map(map) => {
                let entries = map.snapshot(&self.context.budget)?;
                Box::new(entries.into_iter().map(|(key, value)| (Value::String(key), value)))
            }
            Value::Int(..) if over.variables.len() > 1 => {
                return Err("a range over an integer has only one variable".into());
            }
            Value::Int(count, of) => Box::new((0..*count).map(|index| (Value::Nil, Value::Int(index, *of)))),
            other => return Err(format!("cannot range over {}", other.type_name())),
        };
        let mut iterations = iterations.peekable();
        if iterations.peek().is_none() {
            // In Go, a `break` in the `else` branch ends this range, but a `continue` there applies to the enclosing
            // range.
            let flow = self.nodes(otherwise, dot)?;
            return Ok(if flow == Flow::Break { Flow::Normal } else { flow });
        }
        for (key, item) in iterations {
            self.context.budget.spend(1)?;
            self.bind_variables(over, [key, item.clone()])?;
            if self.scoped(|executor| executor.nodes(body, &item))? == Flow::Break {
                break;
            }
        }
        Ok(Flow::Normal)
    }

    /// Sets the range's variables for one iteration. If there is only one variable, it gets the item and not the key.
    fn bind_variables(&mut self, over: &Pipeline, key_and_item: [Value; 2]) -> Result<()> {
        let values = key_and_item.into_iter().skip(2 - over.variables.len());
        for (variable, value) in over.variables.iter().zip(values) {
            *self.variable(*variable)? = value;
        }
        Ok(())
    }

    fn variable(&mut self, wanted: Variable) -> Result<&mut Value> {
        self.context.budget.spend_bytes(self.variables.len())?;
        let found = self.variables.iter_mut().rev().find(|(variable, _)| *variable == wanted);
        found.map(|(_, value)| value).ok_or_else(|| "a variable is used before it is declared".into())
    }
}
