//! Reads YAML as Kubernetes' `sigs.k8s.io/yaml` does.

mod dialect;
pub mod manifests;
mod scalar;

use std::collections::HashMap;

use capstan_limits::weight;
use serde_json::{Map, Value};
use serde_saphyr::granit_parser::{self, ErrorKind, Event, Marker, Parser, Span, StrInput, StructureStyle};

use self::scalar::Scalar;
use crate::Result;
use crate::bounds::{Budget, check_nesting};

/// Parses the first document in `text`. The error has a line number and a message.
pub fn read(text: &str) -> std::result::Result<Value, (usize, String)> {
    read_at_most(text, weight::MAX_OBJECT_BYTES)
}

/// Like [`read`], with `max_bytes` as the limit on the memory that the document takes.
pub fn read_at_most(text: &str, max_bytes: usize) -> std::result::Result<Value, (usize, String)> {
    let options = granit_parser::options! {
        block_scalar_eof_without_line_feed: true,
        bom_inside_document_as_content: true,
        emit_anchor_events: true,
        emit_comments: false,
    };
    let mut reader = Reader {
        events: Parser::new_from_str_with_options(text, options),
        dialect: dialect::Checker::new(text),
        anchors: HashMap::new(),
        budget: Budget::default(),
        line: 1,
        weight: 0,
        max_bytes,
    };
    reader.document().map_err(|cause| (reader.line, cause))
}

const INVALID: &str = "invalid YAML";
/// The steps for copying one node. Each byte of a copied string costs one more.
const STEPS_PER_COPY: usize = 10;
/// Parsing counts as one step for each this many bytes of the result.
const BYTES_PER_STEP: usize = 32;

#[derive(Clone)]
enum Node {
    /// A scalar is not converted to JSON until its use is known, because keys and values are converted differently.
    Scalar(Scalar),
    Collection(Value),
}

impl Node {
    fn weight(&self) -> usize {
        match self {
            Self::Scalar(Scalar::String(text)) => weight::ENTRY + weight::of_text(text),
            Self::Scalar(_) => weight::ENTRY,
            Self::Collection(json) => weight::ENTRY + weight::of_value(json),
        }
    }

    fn into_json(self) -> Result<Value> {
        match self {
            Self::Scalar(scalar) => scalar.into_json(),
            Self::Collection(json) => Ok(json),
        }
    }
}

struct Reader<'a> {
    events: Parser<'a, StrInput<'a>>,
    dialect: dialect::Checker<'a>,
    anchors: HashMap<usize, Node>,
    /// Limits the copying that anchors and aliases cause.
    budget: Budget,
    line: usize,
    /// The estimated memory of everything that has been read or copied so far.
    weight: usize,
    max_bytes: usize,
}

impl<'a> Reader<'a> {
    fn next(&mut self) -> Result<Event<'a>> {
        let parsed = self.events.next_event().ok_or(INVALID)?;
        let (event, span): (Event, Span) =
            parsed.map_err(|error| self.invalid_at(*error.marker(), &cause_of(error.kind())))?;
        self.line = span.start.line();
        self.dialect.check(&event, span).map_err(|cause| self.invalid_at(span.start, &cause))?;
        if matches!(event, Event::Anchor(..)) { self.next() } else { Ok(event) }
    }

    fn invalid_at(&mut self, marker: Marker, cause: &str) -> String {
        // The parser reports a tab at the value before or after it, which may be on another line. So look for the tab
        // itself.
        let tab = if cause == dialect::TAB { self.dialect.next_tab() } else { None };
        let (line, column) = tab.unwrap_or((marker.line(), marker.col() + 1));
        self.line = line;
        format!("{INVALID} at column {column}: {cause}")
    }

    fn document(&mut self) -> Result<Value> {
        self.dialect.check_characters().map_err(|(line, cause)| {
            self.line = line;
            cause
        })?;
        loop {
            match self.next()? {
                Event::StreamStart | Event::DocumentStart(..) => {}
                Event::StreamEnd => return Ok(Value::Null),
                event => return self.top_node(event),
            }
        }
    }

    /// Reads the root node. After a root collection in block style, nothing more is read, because Go silently ignores
    /// the text from the first line that is indented less than the collection.
    fn top_node(&mut self, event: Event) -> Result<Value> {
        let is_indented = matches!(
            event,
            Event::MappingStart(StructureStyle::Block, ..) | Event::SequenceStart(StructureStyle::Block, ..)
        );
        let json = self.node(event, 0)?.into_json()?;
        if !is_indented {
            self.next()?;
        }
        Ok(json)
    }

    fn node(&mut self, event: Event, depth: usize) -> Result<Node> {
        check_nesting(depth)?;
        let anchor = event.anchor_id();
        let node = match event {
            Event::Scalar(text, style, _, tag) => {
                self.grow(weight::ENTRY + weight::of_text(&text))?;
                Node::Scalar(Scalar::read(&text, style, tag.as_deref())?)
            }
            Event::SequenceStart(..) => {
                self.grow(weight::LIST)?;
                Node::Collection(self.sequence(depth)?)
            }
            Event::MappingStart(..) => {
                self.grow(weight::MAP)?;
                Node::Collection(self.mapping(depth)?)
            }
            Event::Alias(anchor) => {
                let original = self.anchors.get(&anchor).ok_or("an anchor contains itself")?;
                self.pay_for_copy(original, depth)?;
                self.grow(original.weight())?;
                return self.anchors.get(&anchor).cloned().ok_or_else(|| INVALID.into());
            }
            _ => return Err(INVALID.into()),
        };
        if let Some(anchor) = anchor {
            self.pay_for_copy(&node, depth)?;
            self.grow(node.weight())?;
            self.anchors.insert(anchor, node.clone());
        }
        Ok(node)
    }

    /// Adds `bytes` to the document's estimated memory, and fails if that is over the limit.
    fn grow(&mut self, bytes: usize) -> Result<()> {
        let before = self.weight;
        self.weight += bytes;
        if self.weight > self.max_bytes {
            return Err(format!("the document exceeds the limit of {} MiB in memory", self.max_bytes >> 20));
        }
        Ok(capstan_limits::advance(before / BYTES_PER_STEP, self.weight / BYTES_PER_STEP, BYTES_PER_STEP)?)
    }

    fn pay_for_copy(&self, node: &Node, depth: usize) -> Result<()> {
        match node {
            Node::Scalar(Scalar::String(text)) => self.pay(text.len(), depth),
            Node::Scalar(_) => self.pay(0, depth),
            Node::Collection(json) => self.pay_for_all(json, depth),
        }
    }

    fn pay(&self, bytes: usize, depth: usize) -> Result<()> {
        check_nesting(depth)?;
        self.budget.spend(STEPS_PER_COPY + bytes).map_err(|_| "anchors and aliases exceed the limit".into())
    }

    fn pay_for_all(&self, json: &Value, depth: usize) -> Result<()> {
        self.pay(json.as_str().map_or(0, str::len), depth)?;
        match json {
            Value::Array(items) => items.iter().try_for_each(|item| self.pay_for_all(item, depth + 1)),
            Value::Object(fields) => fields.iter().try_for_each(|(key, value)| {
                self.pay(key.len(), depth)?;
                self.pay_for_all(value, depth + 1)
            }),
            _ => Ok(()),
        }
    }

    fn sequence(&mut self, depth: usize) -> Result<Value> {
        let mut items = Vec::new();
        loop {
            match self.next()? {
                Event::SequenceEnd => return Ok(Value::Array(items)),
                event => items.push(self.node(event, depth + 1)?.into_json()?),
            }
        }
    }

    /// The last of two equal keys wins, and `<<` overwrites the keys before it.
    fn mapping(&mut self, depth: usize) -> Result<Value> {
        let mut fields = Map::new();
        loop {
            let event = self.next()?;
            if event == Event::MappingEnd {
                return Ok(Value::Object(fields));
            }
            let is_merge = scalar::is_merge(&event);
            let Node::Scalar(key) = self.node(event, depth + 1)? else {
                return Err("a key must be a scalar".into());
            };
            let event = self.next()?;
            let is_alias = event.is_alias();
            match self.node(event, depth + 1)?.into_json()? {
                value if !is_merge => drop(fields.insert(key.into_key()?, value)),
                Value::Array(sources) if !is_alias => {
                    sources.into_iter().rev().try_for_each(|source| merge(&mut fields, source))?;
                }
                source => merge(&mut fields, source)?,
            }
        }
    }
}

/// The message for a parser error. It never quotes the text, which may come from a Secret.
fn cause_of(error: &ErrorKind) -> String {
    match error {
        ErrorKind::TabNotAllowed
        | ErrorKind::TabInBlockIndentation
        | ErrorKind::TabAtBlockScalarStart
        | ErrorKind::TabInIndentation
        | ErrorKind::TabInPlainScalar => dialect::TAB.to_owned(),
        ErrorKind::UnexpectedCharacter { .. } => {
            "a value that starts with this character needs quotes".to_owned()
        }
        other => other.to_string(),
    }
}

fn merge(fields: &mut Map<String, Value>, source: Value) -> Result<()> {
    let Value::Object(source) = source else { return Err("\"<<\" takes a mapping or a list of them".into()) };
    fields.extend(source);
    Ok(())
}
