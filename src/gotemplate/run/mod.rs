//! Runs a template's blocks.

mod pipelines;

use std::mem::replace;

use crate::bounds::{Budget, Buffer, MAX_RUN_DEPTH};
use crate::functions::Context;
use crate::syntax::{Definitions, MAIN, Node, Pipeline, Variable};
use crate::value::Value;
use crate::{Dialect, Result, format};

pub fn render(definitions: &Definitions, dialect: Dialect, data: Value) -> Result<Vec<u8>> {
    let mut run = Run {
        definitions,
        dialect,
        context: Context::new(Budget::for_dialect(dialect)),
        output: Buffer::default(),
        variables: Vec::new(),
        line: 1,
        depth: 0,
    };
    match run.include(MAIN, if data.is_nil() { Value::nil_map() } else { data }) {
        Ok(()) => Ok(run.output.into_bytes()),
        Err(cause) => Err(format!("line {}: {cause}", run.line)),
    }
}

struct Run<'a> {
    definitions: &'a Definitions,
    dialect: Dialect,
    context: Context,
    output: Buffer,
    /// The innermost is last.
    variables: Vec<(Variable, Value)>,
    line: usize,
    depth: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Flow {
    Onward,
    Break,
    Continue,
}

impl Run<'_> {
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
        self.nested(|run| {
            for node in nodes {
                let flow = run.node(node, dot)?;
                if flow != Flow::Onward {
                    return Ok(flow);
                }
            }
            Ok(Flow::Onward)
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
            Node::Choice { sets_dot, branches, otherwise } => {
                return self.scoped(|run| {
                    for (condition, body) in branches {
                        let value = run.pipeline(condition, dot)?;
                        if value.is_true() {
                            return run.nodes(body, if *sets_dot { &value } else { dot });
                        }
                    }
                    run.nodes(otherwise, dot)
                });
            }
            Node::Range { over, body, otherwise } => {
                return self.scoped(|run| run.range(over, body, otherwise, dot));
            }
            Node::Include { line, name, dot: argument } => {
                let inner =
                    argument.as_ref().map_or(Ok(Value::Missing), |value| self.pipeline(value, dot))?;
                self.line = *line;
                self.include(name, inner)?;
            }
            Node::Break => return Ok(Flow::Break),
            Node::Continue => return Ok(Flow::Continue),
        }
        Ok(Flow::Onward)
    }

    fn action(&mut self, pipeline: &Pipeline, dot: &Value) -> Result<()> {
        match self.pipeline(pipeline, dot)? {
            _ if !pipeline.variables.is_empty() => Ok(()),
            Value::Missing => self.output.push(format::NO_VALUE),
            value => self.output.push(format::plain(&value, &self.context.budget)?),
        }
    }

    fn include(&mut self, name: &[u8], dot: Value) -> Result<()> {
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
        let rounds: Box<dyn Iterator<Item = (Value, Value)>> = match &collection {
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
            Value::Int(count, of) => Box::new((0..*count).map(|round| (Value::Nil, Value::Int(round, *of)))),
            other => return Err(format!("cannot range over {}", other.type_name())),
        };
        let mut rounds = rounds.peekable();
        if rounds.peek().is_none() {
            // In Go a `break` here ends this range, although a `continue` goes to the one around it.
            let flow = self.nodes(otherwise, dot)?;
            return Ok(if flow == Flow::Break { Flow::Onward } else { flow });
        }
        for (key, item) in rounds {
            self.context.budget.spend(1)?;
            self.bind_round(over, [key, item.clone()])?;
            if self.scoped(|run| run.nodes(body, &item))? == Flow::Break {
                break;
            }
        }
        Ok(Flow::Onward)
    }

    /// A lone variable gets the item.
    fn bind_round(&mut self, over: &Pipeline, key_and_item: [Value; 2]) -> Result<()> {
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
