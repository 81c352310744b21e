//! Sprig's changes of case.

use super::call::Parameter::Text;
use super::call::{Call, Function, fixed};
use crate::Result;
use crate::text::{is_letter_or_digit, to_lower, to_title, to_upper};
use crate::value::Value;

pub const FUNCTIONS: &[Function] = &[
    fixed("upper", &[Text], |call| map(call.text(0)?, |_, own| to_upper(own))),
    fixed("lower", &[Text], |call| map(call.text(0)?, |_, own| to_lower(own))),
    fixed("title", &[Text], |call| {
        map(call.text(0)?, |previous, own| {
            let ends_word = previous.is_whitespace() || previous.is_ascii() && !is_letter_or_digit(previous);
            if ends_word && previous != '_' { to_title(own) } else { own }
        })
    }),
    fixed("untitle", &[Text], |call| {
        map(call.text(0)?, |previous, own| if previous.is_whitespace() { to_lower(own) } else { own })
    }),
    fixed("swapcase", &[Text], |call| {
        map(ascii(call)?, |_, own| if own.is_uppercase() { to_lower(own) } else { to_upper(own) })
    }),
    fixed("camelcase", &[Text], |call| Ok(Value::string(camel_case(ascii(call)?)))),
    fixed("snakecase", &[Text], |call| Ok(Value::string(connect(ascii(call)?, '_')))),
    fixed("kebabcase", &[Text], |call| Ok(Value::string(connect(ascii(call)?, '-')))),
];

/// `change` gets each character after the one before it.
fn map(text: &str, change: fn(char, char) -> char) -> Result<Value> {
    let pairs = std::iter::once(' ').chain(text.chars()).zip(text.chars());
    Ok(Value::string(pairs.map(|(previous, own)| change(previous, own)).collect::<String>()))
}

fn ascii<'a>(call: &'a Call) -> Result<&'a str> {
    Some(call.text(0)?).filter(|text| text.is_ascii()).ok_or_else(|| "only ASCII is supported".into())
}

fn is_connector(character: char) -> bool {
    character == '-' || character == '_' || character.is_whitespace()
}

fn camel_case(text: &str) -> String {
    let words = text.trim_start_matches(is_connector);
    let mut camel = text[..text.len() - words.len()].to_owned();
    if words.is_empty() {
        // Sprig doubles the last character of such text.
        camel.extend(text.chars().last());
    }
    let mut rest = words.chars().peekable();
    let (mut starts_word, mut is_shouting) = (true, false);
    while let Some(own) = rest.next() {
        if is_connector(own) {
            camel.extend(rest.peek().is_none_or(|next| is_connector(*next)).then_some(own));
        } else if starts_word {
            is_shouting = own.is_uppercase();
            camel.push(to_upper(own));
        } else {
            is_shouting &= own.is_uppercase();
            camel.push(if is_shouting { to_lower(own) } else { own });
        }
        starts_word = is_connector(own);
    }
    camel
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Piece {
    Capitalised,
    Lower,
    Digits,
    Connectors,
    Punctuation,
    Symbols,
}

fn piece_of(character: char) -> Piece {
    match character {
        'A'..='Z' => Piece::Capitalised,
        'a'..='z' => Piece::Lower,
        '0'..='9' => Piece::Digits,
        _ if is_connector(character) => Piece::Connectors,
        _ if "!\"#%&'()*,./:;?@[\\]{}".contains(character) => Piece::Punctuation,
        _ => Piece::Symbols,
    }
}

fn pieces(mut rest: &str) -> Vec<(Piece, &str)> {
    let run = |text: &str, piece: Piece| {
        let belongs =
            |next: char| piece_of(next) == piece || piece == Piece::Punctuation && "-_".contains(next);
        text.len() - text.trim_start_matches(belongs).len()
    };
    let mut pieces = Vec::new();
    while let Some(piece) = rest.chars().next().map(piece_of) {
        let mut length = run(rest, piece);
        if piece == Piece::Capitalised {
            // The last capital of `APIServer` starts the next word.
            match run(&rest[length..], Piece::Lower) {
                lower if length == 1 => length += lower,
                0 => {}
                _ => length -= 1,
            }
        }
        pieces.push((piece, &rest[..length]));
        rest = &rest[length..];
    }
    pieces
}

/// Digits end the word before them (`ipv4_pool`), unless small letters follow them (`node_2nd`).
fn connect(text: &str, connector: char) -> String {
    use Piece::{Connectors, Digits, Lower, Punctuation};
    let pieces = pieces(text);
    let mut connected = String::new();
    let mut previous = Connectors;
    let mut word_began_with_digits = false;
    for (position, (piece, text)) in pieces.iter().copied().enumerate() {
        let precedes_lower = matches!(pieces.get(position + 1), Some((Lower, _)));
        let (starts_word, needs_connector) = match (previous, piece) {
            (Connectors | Punctuation, _) | (_, Connectors | Punctuation) => (true, false),
            (_, Digits | Lower) if word_began_with_digits => (false, false),
            (_, Digits) => (precedes_lower, precedes_lower),
            _ => (true, true),
        };
        if starts_word {
            word_began_with_digits = piece == Digits;
        }
        connected.extend(needs_connector.then_some(connector));
        connected.extend(text.chars().map(|own| if piece == Connectors { connector } else { to_lower(own) }));
        previous = piece;
    }
    connected
}
