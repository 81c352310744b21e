//! Go's `fmt.Sprintf`. As in Go, a mistake in the format string is not an error, but is reported in the output.

use super::{Flags, Printer};
use crate::Result;
use crate::bounds::Budget;
use crate::value::Value;

/// Go's own limit on widths and precisions.
const MAX_COUNT: usize = 1_000_000;

pub fn printf(format: &str, arguments: &[Value], budget: &Budget) -> Result<Vec<u8>> {
    let mut printer = Printer::new(budget);
    let mut reader = Reader { rest: format, arguments, next: 0, has_indexes: false, has_bad_index: false };
    while let Some((text, rest)) = reader.rest.split_once('%') {
        budget.spend(1)?;
        printer.output.push(text)?;
        reader.rest = rest;
        reader.directive(&mut printer)?;
    }
    printer.output.push(reader.rest)?;
    if !reader.has_indexes && reader.next < arguments.len() {
        printer.flags = Flags::default();
        for (position, unused) in arguments[reader.next..].iter().enumerate() {
            printer.output.push(if position == 0 { "%!(EXTRA " } else { ", " })?;
            if !unused.is_nil() {
                printer.output.push(format!("{}=", unused.type_name()))?;
            }
            printer.argument(unused, 'v')?;
        }
        printer.output.push(")")?;
    }
    printer.finish()
}

struct Reader<'a> {
    rest: &'a str,
    arguments: &'a [Value],
    /// The position of the next argument to use.
    next: usize,
    /// Whether any directive has picked its argument with `[n]`.
    has_indexes: bool,
    /// Whether the current directive has an invalid `[n]`.
    has_bad_index: bool,
}

impl<'a> Reader<'a> {
    fn accept(&mut self, symbol: char) -> bool {
        let Some(rest) = self.rest.strip_prefix(symbol) else { return false };
        self.rest = rest;
        true
    }

    fn take_while(&mut self, belongs: fn(char) -> bool) -> &'a str {
        let (taken, rest) = self.rest.split_at(self.rest.len() - self.rest.trim_start_matches(belongs).len());
        self.rest = rest;
        taken
    }

    fn argument(&mut self) -> Option<&'a Value> {
        let argument = self.arguments.get(self.next)?;
        self.next += 1;
        Some(argument)
    }

    fn directive(&mut self, printer: &mut Printer) -> Result<()> {
        let mut flags = self.flags(printer)?;
        let mut rest = self.rest.chars();
        let Some(verb) = rest.next() else { return printer.output.push("%!(NOVERB)") };
        self.rest = rest.as_str();
        if verb == '%' {
            return printer.output.push("%");
        }
        if self.has_bad_index {
            return printer.output.push(format!("%!{verb}(BADINDEX)"));
        }
        let Some(argument) = self.argument() else {
            return printer.output.push(format!("%!{verb}(MISSING)"));
        };
        if matches!(verb, 'v' | 'w') {
            flags = Flags { go_syntax: flags.sharp, sharp: false, plus: false, ..flags };
        }
        printer.flags = flags;
        printer.argument(argument, verb)
    }

    fn flags(&mut self, printer: &mut Printer) -> Result<Flags> {
        let symbols = self.take_while(|symbol| "+- 0#".contains(symbol));
        let [plus, minus, space, zero, sharp] = ['+', '-', ' ', '0', '#'].map(|flag| symbols.contains(flag));
        let mut flags = Flags { plus, minus, space, zero, sharp, ..Flags::default() };
        self.has_bad_index = false;
        let mut follows_index = self.index(printer.budget)?;
        if self.accept('*') {
            follows_index = false;
            match self.count_argument() {
                Some(width) => (flags.width, flags.minus) = (width.unsigned_abs(), minus || width < 0),
                None => printer.output.push("%!(BADWIDTH)")?,
            }
        } else if let Some(width) = self.count()? {
            flags.width = width;
            self.has_bad_index |= follows_index;
        }
        if self.rest.len() > 1 && self.accept('.') {
            self.has_bad_index |= follows_index;
            follows_index = self.index(printer.budget)?;
            if self.accept('*') {
                follows_index = false;
                flags.precision = self.count_argument().and_then(|precision| precision.try_into().ok());
                if flags.precision.is_none() {
                    printer.output.push("%!(BADPREC)")?;
                }
            } else {
                flags.precision = Some(self.count()?.unwrap_or(0));
            }
        }
        if !follows_index {
            self.index(printer.budget)?;
        }
        Ok(flags)
    }

    fn count(&mut self) -> Result<Option<usize>> {
        let digits = self.take_while(|digit| digit.is_ascii_digit());
        match digits.parse() {
            _ if digits.is_empty() => Ok(None),
            Ok(count @ ..=MAX_COUNT) => Ok(Some(count)),
            _ => Err(format!("a width or precision exceeds the limit of {MAX_COUNT}")),
        }
    }

    fn count_argument(&mut self) -> Option<isize> {
        match self.argument()? {
            Value::Int(count, _) if count.unsigned_abs() <= MAX_COUNT as u128 => Some(*count as isize),
            _ => None,
        }
    }

    /// Reads an argument index, `[n]`. Returns whether there was one and it contained a number.
    fn index(&mut self, budget: &Budget) -> Result<bool> {
        if !self.accept('[') {
            return Ok(false);
        }
        self.has_indexes = true;
        let Some((digits, rest)) = self.rest.split_once(']').filter(|_| self.rest.len() > 1) else {
            self.has_bad_index = true;
            return budget.spend_bytes(self.rest.len()).map(|()| false);
        };
        self.rest = rest;
        let index: Option<usize> = digits.parse().ok().filter(|_| !digits.starts_with('+'));
        match index {
            Some(index) if (1..=self.arguments.len()).contains(&index) => self.next = index - 1,
            _ => self.has_bad_index = true,
        }
        Ok(index.is_some())
    }
}
