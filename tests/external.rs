//! The suites that need other people's programs, root or an earlier release. CI only lints them: the Makefile runs them.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "test helpers fail by panicking")]

mod bench;
mod e2e;
mod interop;
mod nodes;
mod providers;
mod released;
#[allow(dead_code, unused_imports, reason = "each of the two test binaries uses a part of it")]
mod simulator;
#[allow(dead_code, unused_imports, reason = "each of the two test binaries uses a part of it")]
mod support;
