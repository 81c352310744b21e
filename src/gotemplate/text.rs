//! Characters, as Go classifies and maps them.

use unicode_general_category::{GeneralCategory as Category, get_general_category};

/// Each character with its bytes. Each byte that is not valid UTF-8 is a separate item, with `None` as its character.
pub fn characters(bytes: &[u8]) -> impl Iterator<Item = (Option<char>, &[u8])> {
    bytes.utf8_chunks().flat_map(|chunk| {
        let text = chunk.valid();
        let valid = text.char_indices().map(move |(start, character)| {
            (Some(character), &text.as_bytes()[start..start + character.len_utf8()])
        });
        valid.chain(chunk.invalid().chunks(1).map(|byte| (None, byte)))
    })
}

/// Splits bytes into at most `max_parts` parts. The bytes are read as Latin-1 so that `str`'s search can be used, which
/// takes linear time for any input.
pub fn split<'a>(bytes: &'a [u8], separator: &[u8], max_parts: usize) -> Vec<&'a [u8]> {
    let latin1 = |bytes: &[u8]| -> String { bytes.iter().copied().map(char::from).collect() };
    let mut start = 0;
    let original = |part: &str| {
        let end = start + part.chars().count();
        let part = &bytes[start..end];
        start = end + separator.len();
        part
    };
    latin1(bytes).splitn(max_parts, &latin1(separator)).map(original).collect()
}

pub fn is_letter_or_digit(character: char) -> bool {
    matches!(
        get_general_category(character),
        Category::UppercaseLetter
            | Category::LowercaseLetter
            | Category::TitlecaseLetter
            | Category::ModifierLetter
            | Category::OtherLetter
            | Category::DecimalNumber
    )
}

pub fn is_printable(character: char) -> bool {
    let is_hidden = matches!(
        get_general_category(character),
        Category::Control
            | Category::Format
            | Category::PrivateUse
            | Category::Unassigned
            | Category::SpaceSeparator
            | Category::LineSeparator
            | Category::ParagraphSeparator
    );
    character == ' ' || !is_hidden
}

/// Go maps one character to one, so `ß` stays as it is.
pub fn to_upper(character: char) -> char {
    let further = |distance: u32| char::from_u32(u32::from(character) + distance);
    let mut upper = character.to_uppercase();
    let mapped = match character {
        'ᾀ'..='ᾇ' | 'ᾐ'..='ᾗ' | 'ᾠ'..='ᾧ' => further(8),
        'ᾳ' | 'ῃ' | 'ῳ' => further(9),
        _ if upper.len() == 1 => upper.next(),
        _ => None,
    };
    mapped.unwrap_or(character)
}

pub fn to_lower(character: char) -> char {
    character.to_lowercase().next().unwrap_or(character)
}

pub fn to_title(character: char) -> char {
    match character {
        'Ǆ'..='ǆ' => 'ǅ',
        'Ǉ'..='ǉ' => 'ǈ',
        'Ǌ'..='ǌ' => 'ǋ',
        'Ǳ'..='ǳ' => 'ǲ',
        // Georgian has capitals, but does not start words with them.
        '\u{10d0}'..='\u{10ff}' => character,
        _ => to_upper(character),
    }
}

/// Writes the bytes as a Go literal, with `mark` as the quotation mark.
pub fn quote(bytes: &[u8], mark: char, ascii_only: bool) -> String {
    let mut quoted = String::from(mark);
    for (character, bytes) in characters(bytes) {
        match character {
            Some(special) if special == mark || special == '\\' => quoted.extend(['\\', special]),
            Some(plain) if is_printable(plain) && (plain.is_ascii() || !ascii_only) => quoted.push(plain),
            Some('\x07') => quoted.push_str("\\a"),
            Some('\x08') => quoted.push_str("\\b"),
            Some('\x0b') => quoted.push_str("\\v"),
            Some('\x0c') => quoted.push_str("\\f"),
            Some(space @ ('\n' | '\r' | '\t')) => quoted.extend(space.escape_default()),
            Some(wide @ '\u{80}'..='\u{ffff}') => quoted.push_str(&format!("\\u{:04x}", u32::from(wide))),
            Some(wide @ '\u{10000}'..) => quoted.push_str(&format!("\\U{:08x}", u32::from(wide))),
            _ => quoted.push_str(&format!("\\x{}", hex(bytes))),
        }
    }
    quoted.push(mark);
    quoted
}

pub fn hex(bytes: &[u8]) -> String {
    let halves = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]);
    halves.filter_map(|half| char::from_digit(half.into(), 16)).collect()
}
