//! Cluster API's own end-to-end suite, unmodified, with Capstan in place of all three of its managers. `make e2e` runs
//! one test for each spec: see docs/contributing/e2e.md.

pub mod dev;
mod local;
mod releases;
mod suite;
mod templates;
