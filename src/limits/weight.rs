//! Estimates the weight of JSON: the bytes that it takes in memory once it is parsed. That can be over a hundred times
//! its length.

use serde_json::Value;

/// The limit for any object that is parsed as a whole.
pub const MAX_OBJECT_BYTES: usize = 16 << 20;
/// The limit for the `spec` of an object that passes admission. Rules and controllers make several copies of it.
pub const MAX_SPEC_BYTES: usize = 4 << 20;

/// Even a map of one field takes a whole node of a B-tree.
pub const MAP: usize = 640;
/// A list starts with room for four items.
pub const LIST: usize = 128;
/// The cost of each key, and of each value after the first, including the spare capacity of its map or list.
pub const ENTRY: usize = 48;
const STRING: usize = 16;

pub fn of_text(text: &str) -> usize {
    STRING + text.len()
}

pub fn of_value(value: &Value) -> usize {
    match value {
        Value::String(text) => of_text(text),
        Value::Array(items) if !items.is_empty() => {
            LIST + ENTRY * (items.len() - 1) + items.iter().map(of_value).sum::<usize>()
        }
        Value::Object(fields) if !fields.is_empty() => {
            let contents = fields.iter().map(|(name, field)| of_text(name) + of_value(field));
            MAP + ENTRY * (2 * fields.len() - 1) + contents.sum::<usize>()
        }
        _ => 0,
    }
}

/// Returns what [`of_value`] would, without parsing or allocating. An escape sequence counts at its written length.
pub fn of_json(json: &str) -> usize {
    let (mut bytes, mut weight, mut previous) = (json.bytes(), 0, 0);
    while let Some(byte) = bytes.next() {
        match (previous, byte) {
            (_, b' ' | b'\t' | b'\r' | b'\n') => continue,
            (b'{', b'}') => weight -= MAP,
            (b'[', b']') => weight -= LIST,
            (_, b'{') => weight += MAP,
            (_, b'[') => weight += LIST,
            (_, b',' | b':') => weight += ENTRY,
            (_, b'"') => {
                weight += STRING;
                while let Some(byte) = bytes.next().filter(|byte| *byte != b'"') {
                    weight += 1 + usize::from(byte == b'\\' && bytes.next().is_some());
                }
            }
            _ => {}
        }
        previous = byte;
    }
    weight
}

/// The end of a sentence whose subject is too large: "takes 17 MiB in memory, and the limit is 16 MiB".
pub fn excess(weight: usize, limit: usize) -> String {
    format!("takes {} MiB in memory, and the limit is {} MiB", weight.div_ceil(1 << 20), limit >> 20)
}
