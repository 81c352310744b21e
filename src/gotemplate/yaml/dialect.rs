//! Refuses YAML that Capstan's YAML 1.2 parser accepts, but that Go's YAML 1.1 parser refuses or reads differently.

use serde_saphyr::granit_parser::{Event, ScalarStyle, Span, StructureStyle};

use crate::Result;

pub const TAB: &str = "a tab is used as indentation";

pub struct Checker<'a> {
    text: &'a str,
    /// Where the last scalar ended, or how far beyond it the text has been checked.
    checked: usize,
    /// For each open collection, whether it is written in brackets.
    open_collections: Vec<bool>,
    has_begun: bool,
}

impl<'a> Checker<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text, checked: 0, open_collections: Vec::new(), has_begun: false }
    }

    /// Checks the whole text for characters that must be escaped. The error has the line number and a message.
    pub fn check_characters(&self) -> std::result::Result<(), (usize, &'static str)> {
        for (position, line) in self.text.split('\n').enumerate() {
            // YAML 1.1 reads the first three of these characters as line breaks.
            let is_refused = |character: char| {
                matches!(character, '\u{85}' | '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}')
                    || character.is_control() && !matches!(character, '\t' | '\r')
            };
            let line = if position == 0 { line.strip_prefix('\u{feff}').unwrap_or(line) } else { line };
            if line.contains(is_refused) {
                return Err((position + 1, "a control character or Unicode line break must be escaped"));
            }
        }
        Ok(())
    }

    pub fn check(&mut self, event: &Event, span: Span) -> Result<()> {
        let range = span.byte_range().unwrap_or_default();
        let open_collections = self.open_collections.last() == Some(&true);
        if !open_collections && let Some(gap) = self.text.get(self.checked..range.start) {
            check_tabs(gap, self.checked == 0 || self.text[..self.checked].ends_with(['\n', '\r']))?;
            if !self.has_begun && gap.lines().any(|line| line.starts_with("...")) {
                return Err("a document ends before it begins".into());
            }
        }
        self.checked = self.checked.max(range.start);
        self.has_begun |= matches!(event, Event::DocumentStart(..));
        match event {
            Event::Anchor(_, name)
                if !name
                    .chars()
                    .all(|character| character.is_ascii_alphanumeric() || "-_".contains(character)) =>
            {
                return Err("an anchor's name may have only letters, digits, \"-\" and \"_\"".into());
            }
            Event::DocumentStart(_, Some(version)) if (version.major, version.minor) != (1, 1) => {
                return Err("only YAML 1.1 may be declared".into());
            }
            Event::SequenceStart(style, ..) | Event::MappingStart(style, ..) => {
                self.open_collections.push(open_collections || *style == StructureStyle::Flow);
            }
            Event::SequenceEnd | Event::MappingEnd => drop(self.open_collections.pop()),
            Event::Scalar(text, style, ..) => {
                let source = self.text.get(range.clone()).unwrap_or_default();
                let after = self.text.get(range.end..).unwrap_or_default();
                match style {
                    ScalarStyle::Plain if open_collections => check_plain_in_flow(source, after)?,
                    ScalarStyle::Literal | ScalarStyle::Folded => self.check_block(text, span)?,
                    ScalarStyle::DoubleQuoted => check_escapes(source)?,
                    _ => {}
                }
                self.checked = self.checked.max(range.end);
            }
            _ => {}
        }
        Ok(())
    }

    /// The line and column, counted from 1, of the first tab that is used as indentation in the lines not yet checked.
    pub fn next_tab(&self) -> Option<(usize, usize)> {
        let lines_passed = self.text.get(..self.checked)?.matches('\n').count();
        self.text.split('\n').enumerate().skip(lines_passed).find_map(|(index, line)| {
            let content = line.trim_start_matches([' ', '-', '?']);
            content.starts_with('\t').then_some((index + 1, line.len() - content.len() + 1))
        })
    }

    fn check_block(&self, content: &str, span: Span) -> Result<()> {
        let content = content.trim_start_matches('\n');
        if span.start.col() == 0 && self.open_collections.is_empty() && !content.is_empty() {
            return Err("the lines after \"|\" or \">\" must be indented".into());
        }
        // A header such as `|2-` gives the indentation, so a leading tab is content.
        let header =
            self.text.get(..self.checked).unwrap_or_default().trim_end().trim_end_matches(['+', '-']);
        let has_indentation_indicator = header.ends_with(|last: char| last.is_ascii_digit());
        if content.starts_with('\t') && !has_indentation_indicator { Err(TAB.into()) } else { Ok(()) }
    }
}

/// Between scalars, a tab may not come before the content of its line.
fn check_tabs(gap: &str, starts_line: bool) -> Result<()> {
    let mut lines = gap.split(['\n', '\r']).skip(usize::from(!starts_line));
    if lines.any(|line| line.trim_start_matches([' ', '-', '?']).starts_with('\t')) {
        return Err(TAB.into());
    }
    Ok(())
}

fn check_plain_in_flow(source: &str, after: &str) -> Result<()> {
    let ends_with_colon =
        after.strip_prefix(':').is_some_and(|rest| rest.starts_with([',', '[', ']', '{', '}']));
    if source.contains('?') || source.starts_with(':') || ends_with_colon {
        return Err(
            "within brackets, text that has \"?\", or starts or ends with \":\", must be quoted".into()
        );
    }
    Ok(())
}

/// Refuses `\/`, and a `\u` escape of a surrogate.
fn check_escapes(mut source: &str) -> Result<()> {
    while let Some((_, escape)) = source.split_once('\\') {
        let code = escape.strip_prefix('u').and_then(|rest| u32::from_str_radix(rest.get(..4)?, 16).ok());
        if escape.starts_with('/') || code.is_some_and(|code| char::from_u32(code).is_none()) {
            return Err("an escape is not YAML 1.1".into());
        }
        source = escape.strip_prefix('\\').unwrap_or(escape);
    }
    Ok(())
}
