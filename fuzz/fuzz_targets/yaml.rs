//! Any text, as a file of manifests, gives objects or an error.
#![no_main]

use capstan_gotemplate::yaml::{self, manifests};
use capstan_limits::weight;

libfuzzer_sys::fuzz_target!(|text: &str| {
    _ = weight::of_json(text);
    if let Ok(value) = yaml::read(text) {
        assert!(weight::of_json(&value.to_string()) >= weight::of_value(&value));
    }
    _ = manifests::each_document(text, |document| manifests::objects_in(document).map(drop));
});
