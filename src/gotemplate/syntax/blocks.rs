//! Parses actions and the blocks that they open.

use std::mem::replace;

use super::lexer::Token;
use super::{MAIN, Node, Parser, Variable, literal};
use crate::Result;

/// What ended a list of nodes. After `Else`, the rest of the `{{ else` action has not been read yet.
#[derive(PartialEq, Eq)]
enum Terminator {
    Else,
    End,
    EndOfInput,
}

impl Parser<'_> {
    pub(super) fn main(&mut self) -> Result<()> {
        match self.nodes()? {
            (nodes, Terminator::EndOfInput) => self.define(MAIN.to_vec(), nodes),
            (_, Terminator::Else) => Err("\"else\" belongs to no block".into()),
            (_, Terminator::End) => Err("\"end\" belongs to no block".into()),
        }
    }

    fn nodes(&mut self) -> Result<(Vec<Node>, Terminator)> {
        let mut nodes = Vec::new();
        loop {
            match self.next() {
                Token::End => return Ok((nodes, Terminator::EndOfInput)),
                Token::Text(text) => nodes.push(Node::Text { line: self.line(), text: text.to_owned() }),
                _ if self.skip_space().accept(Token::Word("else")) => return Ok((nodes, Terminator::Else)),
                _ if self.accept(Token::Word("end")) => {
                    return self.close().map(|()| (nodes, Terminator::End));
                }
                _ if self.depth == 0 && self.accept(Token::Word("define")) => {
                    let name = self.template_name()?;
                    self.close()?;
                    self.definition(name)?;
                }
                _ => nodes.push(self.action()?),
            }
        }
    }

    fn close(&mut self) -> Result<()> {
        match self.skip_space().next() {
            Token::Close => Ok(()),
            other => Err(format!("unexpected {other}")),
        }
    }

    fn action(&mut self) -> Result<Node> {
        let Token::Word(keyword @ ("if" | "with" | "range" | "template" | "block" | "break" | "continue")) =
            self.peek()
        else {
            return self.pipeline(Token::Close, 1).map(Node::Action);
        };
        self.next();
        match keyword {
            "if" | "with" => self.scoped(|parser| parser.conditional(keyword)),
            "range" => self.scoped(Self::range),
            "template" | "block" => self.template_call(keyword == "block"),
            _ if !self.is_in_range => Err(format!("\"{keyword}\" is outside a range")),
            _ => self.close().map(|()| if keyword == "break" { Node::Break } else { Node::Continue }),
        }
    }

    fn scoped(&mut self, parse: impl FnOnce(&mut Self) -> Result<Node>) -> Result<Node> {
        let outer = self.scope.len();
        let node = self.nested(parse);
        self.scope.truncate(outer);
        node
    }

    /// Parses the body of a block. Returns its nodes, and whether an `else` ended it.
    fn branch(&mut self) -> Result<(Vec<Node>, bool)> {
        match self.nodes()? {
            (_, Terminator::EndOfInput) => Err("a block has no \"end\"".into()),
            (nodes, terminator) => Ok((nodes, terminator == Terminator::Else)),
        }
    }

    fn last_branch(&mut self) -> Result<Vec<Node>> {
        match self.branch()? {
            (_, true) => Err("unexpected \"else\"".into()),
            (nodes, false) => Ok(nodes),
        }
    }

    fn otherwise(&mut self, has_else: bool) -> Result<Vec<Node>> {
        if has_else { self.close().and_then(|()| self.last_branch()) } else { Ok(Vec::new()) }
    }

    fn conditional(&mut self, keyword: &str) -> Result<Node> {
        let mut branches = Vec::new();
        loop {
            let condition = self.pipeline(Token::Close, 1)?;
            let (body, has_else) = self.branch()?;
            branches.push((condition, body));
            if !(has_else && self.skip_space().accept(Token::Word(keyword))) {
                let otherwise = self.otherwise(has_else)?;
                return Ok(Node::Conditional { sets_dot: keyword == "with", branches, otherwise });
            }
        }
    }

    fn range(&mut self) -> Result<Node> {
        let over = self.pipeline(Token::Close, 2)?;
        let was_in_range = replace(&mut self.is_in_range, true);
        let (body, has_else) = self.branch()?;
        self.is_in_range = was_in_range;
        Ok(Node::Range { over, body, otherwise: self.otherwise(has_else)? })
    }

    fn template_call(&mut self, is_block: bool) -> Result<Node> {
        let (line, name) = (self.line(), self.template_name()?);
        let has_dot = is_block || !self.skip_space().accept(Token::Close);
        let dot = has_dot.then(|| self.pipeline(Token::Close, 1)).transpose()?;
        if is_block {
            self.definition(name.clone())?;
        }
        Ok(Node::TemplateCall { line, name, dot })
    }

    fn template_name(&mut self) -> Result<Vec<u8>> {
        match self.skip_space().next() {
            Token::Quoted(quoted) if !quoted.starts_with('\'') => literal::string(quoted),
            _ => Err("a template's name must be a quoted string".into()),
        }
    }

    fn definition(&mut self, name: Vec<u8>) -> Result<()> {
        let outer = (replace(&mut self.scope, vec![Variable::ROOT]), replace(&mut self.is_in_range, false));
        let body = self.nested(Self::last_branch)?;
        (self.scope, self.is_in_range) = outer;
        self.define(name, body)
    }

    /// Records a named template. As in Go, a blank definition may be replaced by another, and never replaces one that
    /// is not blank.
    fn define(&mut self, name: Vec<u8>, body: Vec<Node>) -> Result<()> {
        let is_blank =
            body.iter().all(|node| matches!(node, Node::Text { text, .. } if text.trim().is_empty()));
        if !is_blank && !self.non_blank_names.insert(name.clone()) {
            return Err(format!("template \"{:.64}\" is defined twice", String::from_utf8_lossy(&name)));
        }
        if !is_blank || !self.non_blank_names.contains(&name) {
            self.definitions.insert(name, body);
        }
        Ok(())
    }
}
