//! Any text, as a Go template, gives a value or an error.
#![no_main]

use capstan_gotemplate::{Dialect, Template};
use serde_json::Value;

const DATA: &str = include_str!("../../src/gotemplate/recorded/data.json");

libfuzzer_sys::fuzz_target!(|text: &str| {
    let data: Value = serde_json::from_str(DATA).unwrap();
    if let Ok(template) = Template::parse(text, Dialect::Patch) {
        _ = template.value(&data);
    }
});
