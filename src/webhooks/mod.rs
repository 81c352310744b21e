//! The admission webhooks.

pub mod admission;
