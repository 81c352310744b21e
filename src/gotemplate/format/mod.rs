//! Formats values as Go's `fmt` package does.

pub mod float;
mod printf;
mod scalars;

pub use self::printf::printf;
use crate::Result;
use crate::bounds::{Budget, Buffer};
use crate::value::Value;

/// How an action prints nil or a missing key.
pub const NO_VALUE: &str = "<no value>";

/// Formats one value as `%v` does.
pub fn plain(value: &Value, budget: &Budget) -> Result<Vec<u8>> {
    print(std::slice::from_ref(value), budget)
}

/// Go's `fmt.Sprint`, which puts a space between two values if neither is a string.
pub fn print(values: &[Value], budget: &Budget) -> Result<Vec<u8>> {
    let mut printer = Printer::new(budget);
    let mut follows_string = true;
    for value in values {
        let is_string = matches!(value, Value::String(_));
        if !is_string && !follows_string {
            printer.output.push(" ")?;
        }
        printer.argument(value, 'v')?;
        follows_string = is_string;
    }
    printer.finish()
}

/// The flags, width and precision between a `%` and its verb.
#[derive(Clone, Copy, Default)]
struct Flags {
    plus: bool,
    minus: bool,
    space: bool,
    zero: bool,
    sharp: bool,
    /// Whether the directive is `%#v`.
    go_syntax: bool,
    width: usize,
    precision: Option<usize>,
}

struct Printer<'a> {
    output: Buffer,
    flags: Flags,
    budget: &'a Budget,
}

impl<'a> Printer<'a> {
    fn new(budget: &'a Budget) -> Self {
        Self { output: Buffer::default(), flags: Flags::default(), budget }
    }

    fn finish(self) -> Result<Vec<u8>> {
        let bytes = self.output.into_bytes();
        self.budget.spend_bytes(bytes.len())?;
        Ok(bytes)
    }

    fn argument(&mut self, value: &Value, verb: char) -> Result<()> {
        match (value, verb) {
            (Value::Missing | Value::Nil, 'v' | 'T') => self.pad(b"<nil>"),
            (Value::Missing | Value::Nil, _) => self.output.push(format!("%!{verb}(<nil>)")),
            (_, 'T') => self.string(value.type_name().as_bytes(), 's'),
            (Value::List(_) | Value::Map(_), 'p' | 'w') => Err(unsupported(verb, value)),
            _ => self.value(value, verb, 0),
        }
    }

    /// A verb applies to each item of a list, and to each key and value of a dict.
    fn value(&mut self, value: &Value, verb: char, depth: usize) -> Result<()> {
        self.budget.visit(depth)?;
        match (value, verb) {
            (Value::Missing | Value::Nil, _) if self.flags.go_syntax => self.output.push("interface {}(nil)"),
            (Value::Missing | Value::Nil, _) => self.output.push("<nil>"),
            (Value::Bool(flag), 'v' | 't') => self.pad(flag.to_string().as_bytes()),
            (Value::Int(number, of), 'v' | 'd' | 'b' | 'o' | 'O' | 'x' | 'X' | 'c' | 'q' | 'U') => {
                self.integer(*number, *of, verb)
            }
            (Value::Float(number), 'v' | 'e' | 'E' | 'f' | 'F' | 'g' | 'G' | 'b' | 'x' | 'X') => {
                self.float(*number, verb)
            }
            (Value::String(bytes), 'v' | 's' | 'q' | 'x' | 'X') => self.string(bytes, verb),
            (Value::Version(version), 'v' | 's' | 'q' | 'x' | 'X') if !self.flags.go_syntax => {
                self.string(version.to_string().as_bytes(), verb)
            }
            (Value::Struct(_), 'v' | 's' | 'q' | 'x' | 'X') if !self.flags.go_syntax => self
                .string(&value.as_time().ok_or_else(|| unsupported(verb, value))?.text(self.budget)?, verb),
            (Value::Version(_) | Value::Struct(_), _) => Err(unsupported(verb, value)),
            (Value::List(list), _) => {
                let items = list.items.borrow();
                self.collection(value, list.is_nil, items.iter().map(|item| (None, item)), verb, depth)
            }
            (Value::Map(map), _) => {
                let entries = map.entries.borrow();
                let entries = entries.iter().map(|(key, item)| (Some(Value::String(key.clone())), item));
                self.collection(value, map.is_nil, entries, verb, depth)
            }
            _ => {
                self.output.push(format!("%!{verb}({}=", value.type_name()))?;
                self.value(value, 'v', depth)?;
                self.output.push(")")
            }
        }
    }

    fn collection<'v>(
        &mut self,
        whole: &Value,
        is_nil: bool,
        entries: impl Iterator<Item = (Option<Value>, &'v Value)>,
        verb: char,
        depth: usize,
    ) -> Result<()> {
        let (name, opening, separator, closing) = match whole {
            _ if self.flags.go_syntax && is_nil => (whole.type_name(), "(nil", "", ")"),
            _ if self.flags.go_syntax => (whole.type_name(), "{", ", ", "}"),
            Value::Map(_) => ("map", "[", " ", "]"),
            _ => ("", "[", " ", "]"),
        };
        self.output.push(name)?;
        self.output.push(opening)?;
        for (position, (key, item)) in entries.enumerate() {
            if position > 0 {
                self.output.push(separator)?;
            }
            if let Some(key) = key {
                self.value(&key, verb, depth + 1)?;
                self.output.push(":")?;
            }
            self.value(item, verb, depth + 1)?;
        }
        self.output.push(closing)
    }
}

fn unsupported(verb: char, value: &Value) -> String {
    format!("this use of %{verb} for {} is not supported", value.type_name())
}
