//! Splits a template into tokens. Comments, and the white space that `{{-` and `-}}` trim, produce no token.

use std::fmt;

use crate::Result;
use crate::text::is_letter_or_digit;

const SPACE: [char; 4] = [' ', '\t', '\r', '\n'];
/// Only the template of a bootstrap file, which may come from a Secret, can be long enough to exceed this.
const MAX_TOKENS: usize = 100_000;
/// The estimated memory of a token, including its share of the syntax tree.
const BYTES_PER_TOKEN: usize = 256;
const STEPS_PER_TOKEN: usize = 2;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Token<'a> {
    Text(&'a str),
    Open,
    Close,
    Space,
    /// A keyword or the name of a function.
    Word(&'a str),
    /// A field's name, with its leading dot.
    Field(&'a str),
    Variable(&'a str),
    Number(&'a str),
    /// A string or a character, with its quotes.
    Quoted(&'a str),
    Symbol(&'a str),
    End,
}

impl fmt::Display for Token<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Word(text) | Self::Field(text) | Self::Variable(text) | Self::Symbol(text) => {
                write!(formatter, "\"{text:.64}\"")
            }
            Self::Text(_) | Self::Quoted(_) => formatter.write_str("text"),
            Self::Number(_) => formatter.write_str("number"),
            Self::Open => formatter.write_str("\"{{\""),
            Self::Close => formatter.write_str("\"}}\""),
            Self::Space => formatter.write_str("space"),
            Self::End => formatter.write_str("end of the template"),
        }
    }
}

/// Each token of `text`, with its line number.
pub fn tokens(text: &str) -> Result<Vec<(Token<'_>, usize)>> {
    let mut lexer = Lexer { rest: text, line: 1, tokens: Vec::new() };
    while !lexer.rest.is_empty() {
        lexer.text_and_action().map_err(|cause| format!("line {}: {cause}", lexer.line))?;
    }
    capstan_limits::spend(lexer.tokens.len() * STEPS_PER_TOKEN + text.len() / 32)?;
    capstan_limits::require(lexer.tokens.len() * BYTES_PER_TOKEN)?;
    Ok(lexer.tokens)
}

struct Lexer<'a> {
    rest: &'a str,
    line: usize,
    tokens: Vec<(Token<'a>, usize)>,
}

impl<'a> Lexer<'a> {
    fn take(&mut self, length: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(length);
        self.line += taken.matches('\n').count();
        self.rest = rest;
        taken
    }

    fn take_space(&mut self) {
        self.take(self.rest.len() - self.rest.trim_start_matches(SPACE).len());
    }

    fn text_and_action(&mut self) -> Result<()> {
        let line = self.line;
        let text = self.take(self.rest.find("{{").unwrap_or(self.rest.len()));
        let trims = self.rest.strip_prefix("{{-").is_some_and(|rest| rest.starts_with(SPACE));
        let text = if trims { text.trim_end_matches(SPACE) } else { text };
        if !text.is_empty() {
            self.tokens.push((Token::Text(text), line));
        }
        if self.rest.is_empty() {
            return Ok(());
        }
        self.take(if trims { "{{- ".len() } else { "{{".len() });
        if let Some(comment) = self.rest.strip_prefix("/*") {
            self.take(comment.find("*/").ok_or("a comment is not closed")? + "/**/".len());
            return if self.close() { Ok(()) } else { Err("a comment must end its action".into()) };
        }
        self.tokens.push((Token::Open, self.line));
        loop {
            if self.tokens.len() >= MAX_TOKENS {
                return Err(format!("the template exceeds the limit of {MAX_TOKENS} tokens"));
            }
            let line = self.line;
            let token = if self.close() { Token::Close } else { self.token()? };
            self.tokens.push((token, line));
            if token == Token::Close {
                return Ok(());
            }
        }
    }

    /// Consumes `}}` or ` -}}` if it comes next, and returns whether it did.
    fn close(&mut self) -> bool {
        if self.rest.starts_with("}}") {
            self.take("}}".len());
            return true;
        }
        let trims = self.rest.starts_with(SPACE) && self.rest.trim_start_matches(SPACE).starts_with("-}}");
        if trims {
            self.take_space();
            self.take("-}}".len());
            self.take_space();
        }
        trims
    }

    fn token(&mut self) -> Result<Token<'a>> {
        let mut ahead = self.rest.chars();
        Ok(match (ahead.next().ok_or("an action is not closed")?, ahead.next()) {
            (space, _) if SPACE.contains(&space) => {
                self.take_space();
                Token::Space
            }
            (':', Some('=')) => Token::Symbol(self.take(2)),
            ('=' | '|' | ',' | '(' | ')', _) => Token::Symbol(self.take(1)),
            (mark @ ('"' | '\'' | '`'), _) => Token::Quoted(self.quoted(mark)?),
            ('+' | '-' | '0'..='9', _) | ('.', Some('0'..='9')) => Token::Number(self.number()),
            ('$', _) => Token::Variable(self.name(1)?),
            ('.', _) => match self.name(1)? {
                "." => Token::Symbol("."),
                field => Token::Field(field),
            },
            (first, _) if is_in_name(first) => Token::Word(self.name(0)?),
            (other, _) => return Err(format!("unexpected {other:?}")),
        })
    }

    fn name(&mut self, sigil_length: usize) -> Result<&'a str> {
        let after = self.rest[sigil_length..].trim_start_matches(is_in_name);
        match after.chars().next() {
            Some(next) if !SPACE.contains(&next) && !".,|:()".contains(next) && !after.starts_with("}}") => {
                Err(format!("unexpected {next:?} after a name"))
            }
            _ => Ok(self.take(self.rest.len() - after.len())),
        }
    }

    /// Consumes every character that could be part of a number. The parser decides whether they form one.
    fn number(&mut self) -> &'a str {
        let after = self.rest.trim_start_matches(|next: char| is_in_name(next) || "+-.".contains(next));
        self.take(self.rest.len() - after.len())
    }

    fn quoted(&mut self, mark: char) -> Result<&'a str> {
        let mut is_escaped = false;
        for (position, character) in self.rest.char_indices().skip(1) {
            if character == mark && !is_escaped {
                return Ok(self.take(position + 1));
            }
            if character == '\n' && mark != '`' {
                break;
            }
            is_escaped = character == '\\' && mark != '`' && !is_escaped;
        }
        Err("a quote is not closed".into())
    }
}

fn is_in_name(character: char) -> bool {
    character == '_' || is_letter_or_digit(character)
}
