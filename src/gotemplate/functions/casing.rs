//! Sprig's functions that change the case of letters, such as `upper` and `snakecase`.

use super::call::Parameter::Text;
use super::call::{Call, Function, fixed};
use crate::Result;
use crate::text::{is_letter_or_digit, to_lower, to_title, to_upper};
use crate::value::Value;

pub const FUNCTIONS: &[Function] = &[
    fixed("upper", &[Text], |call| map(call.text(0)?, |_, current| to_upper(current))),
    fixed("lower", &[Text], |call| map(call.text(0)?, |_, current| to_lower(current))),
    fixed("title", &[Text], |call| {
        map(call.text(0)?, |previous, current| {
            let ends_word = previous.is_whitespace() || previous.is_ascii() && !is_letter_or_digit(previous);
            if ends_word && previous != '_' { to_title(current) } else { current }
        })
    }),
    fixed("untitle", &[Text], |call| {
        map(
            call.text(0)?,
            |previous, current| if previous.is_whitespace() { to_lower(current) } else { current },
        )
    }),
    fixed("swapcase", &[Text], |call| {
        map(
            ascii(call)?,
            |_, current| if current.is_uppercase() { to_lower(current) } else { to_upper(current) },
        )
    }),
    fixed("camelcase", &[Text], |call| Ok(Value::string(camel_case(ascii(call)?)))),
    fixed("snakecase", &[Text], |call| Ok(Value::string(join_words(ascii(call)?, '_')))),
    fixed("kebabcase", &[Text], |call| Ok(Value::string(join_words(ascii(call)?, '-')))),
];

/// Maps each character. `change` gets the previous character, which is a space at the start, and then the current one.
fn map(text: &str, change: fn(char, char) -> char) -> Result<Value> {
    let pairs = std::iter::once(' ').chain(text.chars()).zip(text.chars());
    Ok(Value::string(pairs.map(|(previous, current)| change(previous, current)).collect::<String>()))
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
    let (mut starts_word, mut is_all_capitals) = (true, false);
    while let Some(current) = rest.next() {
        if is_connector(current) {
            camel.extend(rest.peek().is_none_or(|next| is_connector(*next)).then_some(current));
        } else if starts_word {
            is_all_capitals = current.is_uppercase();
            camel.push(to_upper(current));
        } else {
            is_all_capitals &= current.is_uppercase();
            camel.push(if is_all_capitals { to_lower(current) } else { current });
        }
        starts_word = is_connector(current);
    }
    camel
}

/// The class of a run of characters, from which `snakecase` and `kebabcase` decide where words start.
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

/// Lower-cases the words of `text`, and joins them with `connector`. Digits belong to the word before them
/// (`ipv4_pool`), unless lower-case letters follow them (`node_2nd`).
fn join_words(text: &str, connector: char) -> String {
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
        connected.extend(
            text.chars().map(|current| if piece == Connectors { connector } else { to_lower(current) }),
        );
        previous = piece;
    }
    connected
}
