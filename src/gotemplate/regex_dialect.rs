//! Translates a Go regular expression into the syntax of the `regex` crate.
//!
//! The two look alike, but in Go `\d`, `\s`, `\w` and `\b` match only ASCII, a `{` that starts no repetition is
//! literal, and classes have no nesting or set operations. Literal characters are written as code points, so that the
//! crate cannot take one for an operator.

/// Returns `None` if Go would refuse the pattern. Some invalid patterns, such as those with unbalanced groups, are
/// translated anyway, because the crate refuses them too.
pub fn translate(pattern: &str) -> Option<String> {
    let mut translator = Translator { rest: pattern, output: String::new() };
    let mut follows_repeat = false;
    while !translator.rest.is_empty() {
        let is_repeat = translator.repeat()?;
        if is_repeat && follows_repeat {
            return None;
        }
        if !is_repeat {
            translator.atom()?;
        }
        follows_repeat = is_repeat;
    }
    Some(translator.output)
}

/// Each method consumes the start of `rest`, and returns `None` if the pattern is invalid.
struct Translator<'a> {
    rest: &'a str,
    output: String,
}

impl<'a> Translator<'a> {
    fn next(&mut self) -> Option<char> {
        let next = self.rest.chars().next()?;
        self.rest = &self.rest[next.len_utf8()..];
        Some(next)
    }

    fn accept(&mut self, text: &str) -> bool {
        let Some(rest) = self.rest.strip_prefix(text) else { return false };
        self.rest = rest;
        true
    }

    fn until(&mut self, end: &str) -> Option<&'a str> {
        let (before, rest) = self.rest.split_once(end)?;
        self.rest = rest;
        Some(before)
    }

    fn literal(&mut self, code: u32) {
        self.output.push_str(&format!("\\x{{{code:x}}}"));
    }

    /// Translates a repetition operator if one comes next, and returns whether it did.
    fn repeat(&mut self) -> Option<bool> {
        let is_count = |text: &str| {
            !text.is_empty()
                && text.bytes().all(|byte| byte.is_ascii_digit())
                && (text == "0" || !text.starts_with('0'))
        };
        let length = match self.rest.strip_prefix('{').and_then(|rest| rest.split_once('}')) {
            Some((counts, _)) => {
                let (least, most) = counts.split_once(',').unwrap_or((counts, ""));
                let most = if most.is_empty() { least } else { most };
                if !is_count(least) || !is_count(most) {
                    return Some(false);
                }
                counts.len() + "{}".len()
            }
            None if self.rest.starts_with(['*', '+', '?']) => 1,
            None => return Some(false),
        };
        let (repeat, rest) = self.rest.split_at(length + usize::from(self.rest[length..].starts_with('?')));
        self.output.push_str(repeat);
        self.rest = rest;
        Some(true)
    }

    fn atom(&mut self) -> Option<()> {
        for (go, rust) in [(r"\A", r"\A"), (r"\z", r"\z"), (r"\b", r"(?-u:\b)"), (r"\B", r"(?-u:\B)")] {
            if self.accept(go) {
                self.output.push_str(rust);
                return Some(());
            }
        }
        if self.accept(r"\Q") {
            let quoted = self.until(r"\E").unwrap_or_else(|| std::mem::take(&mut self.rest));
            for character in quoted.chars() {
                self.literal(character.into());
            }
        } else if self.accept("(?P<") || self.accept("(?<") {
            let is_name = |name: &&str| {
                name.chars().all(|character| character.is_ascii_alphanumeric() || character == '_')
            };
            let name = self.until(">").filter(is_name).filter(|name| !name.is_empty())?;
            // The crate takes no name that starts with a digit.
            self.output.push_str(&format!("(?<_{name}>"));
        } else if self.accept("(?") {
            let (flags, rest) = self.rest.split_at(self.rest.find([':', ')'])? + 1);
            self.rest = flags.chars().all(|flag| "imsU-:)".contains(flag)).then_some(rest)?;
            self.output.push_str(&format!("(?{flags}"));
        } else if self.accept("[") {
            self.class()?;
        } else if self.rest.starts_with(['(', ')', '|', '^', '$', '.']) {
            let operator = self.next()?;
            self.output.push(operator);
        } else if !self.named_class()? {
            let character = self.character()?;
            self.literal(character);
        }
        Some(())
    }

    fn class(&mut self) -> Option<()> {
        let opening = if self.accept("^") { "[^" } else { "[" };
        self.output.push_str(opening);
        // The first member may be `]`.
        loop {
            self.member()?;
            if self.accept("]") {
                self.output.push(']');
                return Some(());
            }
        }
    }

    fn member(&mut self) -> Option<()> {
        const POSIX: &str =
            "alnum alpha ascii blank cntrl digit graph lower print punct space upper word xdigit";
        if let Some((name, rest)) = self.rest.strip_prefix("[:").and_then(|rest| rest.split_once(":]")) {
            POSIX.split(' ').find(|known| *known == name.strip_prefix('^').unwrap_or(name))?;
            self.output.push_str(&format!("[:{name}:]"));
            self.rest = rest;
        } else if !self.named_class()? {
            let first = self.character()?;
            self.literal(first);
            if !self.rest.starts_with("-]") && self.accept("-") {
                self.output.push('-');
                let last = self.character()?;
                self.literal(last);
            }
        }
        Some(())
    }

    /// Translates a class escape such as `\d` or `\pL` if one comes next, and returns whether it did.
    fn named_class(&mut self) -> Option<bool> {
        let Some(letter) = self.rest.strip_prefix('\\').and_then(|rest| rest.chars().next()) else {
            return Some(false);
        };
        if !"dDsSwWpP".contains(letter) {
            return Some(false);
        }
        self.rest = &self.rest[2..];
        let mut is_negated = letter.is_uppercase();
        let members = match letter.to_ascii_lowercase() {
            'd' => "0-9".to_owned(),
            's' => r"\t\n\f\r ".to_owned(),
            'w' => "0-9A-Za-z_".to_owned(),
            _ => {
                let name = if self.accept("{") {
                    is_negated ^= self.accept("^");
                    self.until("}")?.to_owned()
                } else {
                    self.next()?.to_string()
                };
                // Go has categories and scripts, but none of the crate's other properties.
                let property = if name.len() <= 2 && name != "Yi" || name == "Any" { "gc" } else { "sc" };
                format!(r"\p{{{property}={name}}}")
            }
        };
        self.output.push_str(&format!("[{}{members}]", if is_negated { "^" } else { "" }));
        Some(true)
    }

    /// Reads one literal or escaped character. It returns a code point and not a `char`, because Go accepts surrogates.
    /// The crate then refuses them.
    fn character(&mut self) -> Option<u32> {
        if !self.accept("\\") {
            return self.next().map(u32::from);
        }
        let octal = self.rest.bytes().take(3).take_while(|digit| (b'0'..=b'7').contains(digit)).count();
        // A lone digit would be a backreference.
        if octal > 1 || self.rest.starts_with('0') {
            return self.code(octal, 8);
        }
        match self.next()? {
            'x' if self.accept("{") => self.code(self.rest.find('}')?, 16).filter(|_| self.accept("}")),
            'x' => self.code(2, 16),
            'a' => Some(7),
            'f' => Some(12),
            'n' => Some(10),
            'r' => Some(13),
            't' => Some(9),
            'v' => Some(11),
            other => (other.is_ascii() && !other.is_ascii_alphanumeric()).then_some(other.into()),
        }
    }

    fn code(&mut self, length: usize, radix: u32) -> Option<u32> {
        let (digits, rest) = self.rest.split_at_checked(length).filter(|_| !self.rest.starts_with('+'))?;
        self.rest = rest;
        u32::from_str_radix(digits, radix).ok()
    }
}
