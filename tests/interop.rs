//! Capstan beside Cluster API's own programs. `make interop` runs these, one at a time: see docs/contributing/interop.md.
//!
//! ```text
//! let site = Site::start();
//! let upstream = site.install_upstream();      // or `install_capstan()`; dropping the result ends its processes
//! let test = site.namespace("demo");           // reads, writes and waits, as in other tests
//! let answer = upstream.core.post("/convert", &review);
//! ```

mod bootstrap;
pub mod cert_manager;
mod checks;
mod classes;
mod clusterctl;
mod control_plane;
mod conversions;
mod extensions;
mod fleet;
pub mod pod;
pub mod repository;
pub mod site;
mod take_over;
pub mod test_extension;
mod verdicts;
mod writes;

use std::collections::BTreeSet;
use std::path::PathBuf;

use serde_json::Value;

use crate::support::output;

/// The path in one of the Makefile's variables.
pub fn given(variable: &str) -> PathBuf {
    let path = PathBuf::from(std::env::var_os(variable).unwrap_or_else(|| panic!("set {variable}")));
    assert!(path.exists(), "{variable} is {}, which does not exist", path.display());
    path
}

#[track_caller]
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not text"))
}

pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// A line for each field that differs, as `path: left, right`.
fn differences(path: &str, left: &Value, right: &Value) -> Vec<String> {
    match (left, right) {
        (Value::Object(these), Value::Object(those)) => {
            let keys: BTreeSet<&String> = these.keys().chain(those.keys()).collect();
            keys.iter()
                .flat_map(|&key| differences(&format!("{path}.{key}"), &left[key], &right[key]))
                .collect()
        }
        (Value::Array(these), Value::Array(those)) if these.len() == those.len() => {
            let pairs = these.iter().zip(those).enumerate();
            pairs
                .flat_map(|(index, (this, that))| differences(&format!("{path}[{index}]"), this, that))
                .collect()
        }
        _ if left == right => Vec::new(),
        _ => vec![format!("{path}: {left}, {right}")],
    }
}
