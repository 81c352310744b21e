//! Estimates the memory that JSON takes once it is decoded, without decoding it.
//!
//! The length of the text is a poor guide: `{"a":1}` has 7 bytes, and takes 700 as a `serde_json::Value`.

/// The manager does not decode an object that would take more.
pub const MAX_OBJECT_BYTES: usize = 16 << 20;

/// A map allocates room for eleven entries with its first.
const MAP_BYTES: usize = 640;
/// A list allocates room for four items with its first.
const LIST_BYTES: usize = 128;
/// Each further item or entry, with the spare room of a growing collection.
const ITEM_BYTES: usize = 64;
/// The allocator rounds up.
const STRING_BYTES: usize = 16;

/// The bytes that `json` would take as a `serde_json::Value`. A Rust type usually takes fewer.
pub fn of_json(json: &[u8]) -> usize {
    let mut total = 0;
    let mut bytes = json.iter().copied();
    let mut previous = b' ';
    while let Some(byte) = bytes.next() {
        match (previous, byte) {
            (_, b' ' | b'\n' | b'\r' | b'\t') => continue,
            (b'{', b'}') | (b'[', b']') => {}
            (b'{', _) => total += MAP_BYTES,
            (b'[', _) => total += LIST_BYTES,
            (b',', _) => total += ITEM_BYTES,
            _ => {}
        }
        if byte == b'"' {
            total += STRING_BYTES + skip_string(&mut bytes);
        }
        previous = byte;
    }
    total
}

/// Takes the rest of a string and its closing quote, and returns its length.
fn skip_string(bytes: &mut impl Iterator<Item = u8>) -> usize {
    let mut length = 0;
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => break,
            b'\\' => _ = bytes.next(),
            _ => {}
        }
        length += 1;
    }
    length
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn collections_count_only_outside_strings_and_only_if_they_hold_something() {
        for (json, expected) in [
            ("{ }", 0),
            ("[1, [], {}]", LIST_BYTES + 2 * ITEM_BYTES),
            (r#"{"a": 1}"#, MAP_BYTES + STRING_BYTES + 1),
            (r#""\"{[1,2\\""#, STRING_BYTES + 7),
        ] {
            assert_eq!(of_json(json.as_bytes()), expected, "{json}");
        }
    }
}
