//! The parsers, compiled from the main package's source without the rest of the manager.
// Only the manager uses some of what they hold.
#![allow(dead_code)]

#[path = "../../src/api/mod.rs"]
pub mod api;
#[path = "../../src/limits/mod.rs"]
pub mod limits;

#[path = "../../src/topology"]
pub mod topology {
    mod regex_dialect;
    pub mod template;
}
