//! Regular expressions, read as Go reads them.

use std::sync::Arc;

use regex::{Regex, RegexBuilder};

use super::memo::Memo;
use crate::topology::regex_dialect::translate;

const MAX_COMPILED_BYTES: usize = 2 << 20;

pub(super) fn compile(pattern: &str) -> Result<Arc<Regex>, String> {
    static COMPILED: Memo<Regex> = Memo::new();
    COMPILED.get(pattern, || {
        let translated = translate(pattern).ok_or("Go's syntax does not allow it")?;
        let built = RegexBuilder::new(&translated).size_limit(MAX_COMPILED_BYTES).build();
        // The lines before the last one draw the translated pattern.
        built.map_err(|error| {
            error.to_string().lines().last().unwrap_or_default().trim_start_matches("error: ").to_owned()
        })
    })
}
