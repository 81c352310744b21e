//! Parses a template's text into a syntax tree.

mod blocks;
mod lexer;
mod literal;
mod pipelines;

use std::collections::{HashMap, HashSet};

use self::lexer::Token;
pub use self::literal::Number;
use crate::bounds::{check_nesting, check_size};
use crate::functions::Function;
use crate::{Dialect, Result};

/// The name that upstream gives the top-level template. A template can call itself by this name.
pub const MAIN: &[u8] = b"tpl";

/// The body of each named template, including [`MAIN`].
pub type Definitions = HashMap<Vec<u8>, Vec<Node>>;

pub enum Node {
    Text {
        line: usize,
        text: String,
    },
    Action(Pipeline),
    /// An `if`, or a `with` if `sets_dot`. Its `else if` or `else with` branches are kept in a flat list, so that a
    /// long chain does not count as deep nesting.
    Conditional {
        sets_dot: bool,
        branches: Vec<(Pipeline, Vec<Node>)>,
        otherwise: Vec<Node>,
    },
    Range {
        over: Pipeline,
        body: Vec<Node>,
        otherwise: Vec<Node>,
    },
    TemplateCall {
        line: usize,
        name: Vec<u8>,
        dot: Option<Pipeline>,
    },
    Break,
    Continue,
}

/// A variable, identified by a number that stands for its name. A lookup then costs the same however long the name is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Variable(usize);

impl Variable {
    /// `$`.
    pub const ROOT: Self = Self(0);
}

pub struct Pipeline {
    pub line: usize,
    pub variables: Vec<Variable>,
    /// Whether the variables are assigned with `=`, rather than declared with `:=`.
    pub assigns: bool,
    pub commands: Vec<Command>,
}

pub struct Command {
    pub line: usize,
    pub head: Operand,
    pub arguments: Vec<Operand>,
}

/// A term, and the keys or methods that follow it.
pub struct Operand {
    pub term: Term,
    pub fields: Vec<String>,
}

pub enum Term {
    Dot,
    Nil,
    Bool(bool),
    Number(Number),
    String(Vec<u8>),
    Variable(Variable),
    Function(&'static Function),
    Group(Box<Pipeline>),
}

pub fn parse(text: &str, dialect: Dialect) -> Result<Definitions> {
    check_size(text.len())?;
    let mut parser = Parser {
        tokens: lexer::tokens(text)?,
        position: 0,
        dialect,
        definitions: Definitions::new(),
        non_blank_names: HashSet::new(),
        variables: HashMap::from([("$", Variable::ROOT)]),
        scope: vec![Variable::ROOT],
        is_in_range: false,
        depth: 0,
    };
    match parser.main() {
        Ok(()) => Ok(parser.definitions),
        Err(cause) => Err(format!("line {}: {cause}", parser.line())),
    }
}

struct Parser<'a> {
    /// Each token, with its line number.
    tokens: Vec<(Token<'a>, usize)>,
    position: usize,
    dialect: Dialect,
    definitions: Definitions,
    /// The names of the definitions that are not blank.
    non_blank_names: HashSet<Vec<u8>>,
    variables: HashMap<&'a str, Variable>,
    scope: Vec<Variable>,
    is_in_range: bool,
    depth: usize,
}

impl<'a> Parser<'a> {
    fn peek(&self) -> Token<'a> {
        self.tokens.get(self.position).map_or(Token::End, |(token, _)| *token)
    }

    fn next(&mut self) -> Token<'a> {
        let token = self.peek();
        self.position += 1;
        token
    }

    /// Consumes the next token if it is `token`, and returns whether it was.
    fn accept(&mut self, token: Token) -> bool {
        let is_next = self.peek() == token;
        self.position += usize::from(is_next);
        is_next
    }

    fn skip_space(&mut self) -> &mut Self {
        self.accept(Token::Space);
        self
    }

    /// The line number of the token that was read last.
    fn line(&self) -> usize {
        self.tokens.get(self.position.saturating_sub(1)).or(self.tokens.last()).map_or(1, |(_, line)| *line)
    }

    fn nested<T>(&mut self, parse: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.depth += 1;
        check_nesting(self.depth)?;
        let parsed = parse(self);
        self.depth -= 1;
        parsed
    }
}
