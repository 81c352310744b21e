//! Parses pipelines: the variable declarations and commands inside an action.

use super::lexer::Token;
use super::{Command, Operand, Parser, Pipeline, Term, Variable, literal};
use crate::bounds::MAX_VARIABLES;
use crate::{Result, functions};

impl<'a> Parser<'a> {
    pub(super) fn pipeline(&mut self, closing: Token, max_variables: usize) -> Result<Pipeline> {
        let mut pipeline =
            Pipeline { line: self.line(), variables: Vec::new(), assigns: false, commands: Vec::new() };
        self.declarations(&mut pipeline, max_variables)?;
        while !self.skip_space().accept(closing) {
            let command = self.command()?;
            let can_be_called = match command.head.term {
                Term::Variable(_) | Term::Function(_) | Term::Group(_) => true,
                _ => !command.head.fields.is_empty(),
            };
            if !pipeline.commands.is_empty() && !can_be_called {
                return Err("\"|\" must be followed by a function".into());
            }
            pipeline.commands.push(command);
        }
        if pipeline.commands.is_empty() {
            return Err("a value is missing".into());
        }
        Ok(pipeline)
    }

    fn declarations(&mut self, pipeline: &mut Pipeline, max_variables: usize) -> Result<()> {
        loop {
            let start = self.skip_space().position;
            let (Token::Variable(name), Token::Symbol(symbol @ (":=" | "=" | ","))) =
                (self.next(), self.skip_space().next())
            else {
                self.position = start;
                return Ok(());
            };
            pipeline.variables.push(self.declare(name)?);
            if symbol != "," {
                pipeline.assigns = symbol == "=";
                return Ok(());
            }
            if pipeline.variables.len() == max_variables
                || !matches!(self.skip_space().peek(), Token::Variable(_))
            {
                return Err("unexpected \",\"".into());
            }
        }
    }

    fn declare(&mut self, name: &'a str) -> Result<Variable> {
        let unused = Variable(self.variables.len());
        let variable = *self.variables.entry(name).or_insert(unused);
        if !self.scope.contains(&variable) {
            self.scope.push(variable);
        }
        if self.scope.len() > MAX_VARIABLES {
            return Err(format!("exceeds the limit of {MAX_VARIABLES} variables in scope"));
        }
        Ok(variable)
    }

    fn command(&mut self) -> Result<Command> {
        let head = self.operand()?;
        let mut command = Command { line: self.line(), head, arguments: Vec::new() };
        loop {
            let has_space = self.accept(Token::Space);
            if matches!(self.peek(), Token::Close | Token::Symbol(")")) || self.accept(Token::Symbol("|")) {
                return Ok(command);
            }
            if !has_space {
                return Err(format!("unexpected {}", self.next()));
            }
            command.arguments.push(self.operand()?);
        }
    }

    fn operand(&mut self) -> Result<Operand> {
        let starts_with_field = matches!(self.peek(), Token::Field(_));
        let term = if starts_with_field { Term::Dot } else { self.term()? };
        let mut fields = Vec::new();
        if starts_with_field || matches!(term, Term::Variable(_) | Term::Function(_) | Term::Group(_)) {
            while let Token::Field(field) = self.peek() {
                fields.push(field[1..].to_owned());
                self.next();
            }
        }
        Ok(Operand { term, fields })
    }

    fn term(&mut self) -> Result<Term> {
        let token = self.next();
        Ok(match token {
            Token::Symbol(".") => Term::Dot,
            Token::Symbol("(") => {
                Term::Group(Box::new(self.nested(|parser| parser.pipeline(Token::Symbol(")"), 1))?))
            }
            Token::Word("nil") => Term::Nil,
            Token::Word(word @ ("true" | "false")) => Term::Bool(word == "true"),
            Token::Word(
                "if" | "else" | "end" | "with" | "range" | "break" | "continue" | "define" | "template"
                | "block",
            ) => return Err(format!("unexpected {token}")),
            Token::Word(name) => Term::Function(functions::find(name, self.dialect)?),
            Token::Number(text) => Term::Number(literal::number(text)?),
            Token::Quoted(quoted) if quoted.starts_with('\'') => Term::Number(literal::character(quoted)?),
            Token::Quoted(quoted) => Term::String(literal::string(quoted)?),
            Token::Variable(name) => match self.variables.get(name) {
                Some(variable) if self.scope.contains(variable) => Term::Variable(*variable),
                _ => return Err(format!("variable {token} is not defined")),
            },
            _ => return Err(format!("unexpected {token}")),
        })
    }
}
