//! Limits on the size of a template, and on the work of rendering it.
//!
//! Work is counted in steps and not in time, so that a template succeeds or fails in the same way on every manager.

use std::cell::Cell;

use crate::{Dialect, Result};

/// The longest template, output or intermediate string. A Secret can hold no more.
pub const MAX_BYTES: usize = 1 << 20;
/// The deepest nesting of blocks and parentheses in the text, and of lists and dicts in a value.
pub const MAX_NESTING: usize = 100;
/// How many blocks, parentheses and template calls may be open at once while rendering. That many fit a 2 MiB stack in
/// a debug build.
pub const MAX_RUN_DEPTH: usize = 200;
/// How many variables may be in scope at once.
pub const MAX_VARIABLES: usize = 1000;
pub const MAX_STEPS: usize = 1_000_000;
/// A lower limit for naming templates, which run for every Machine and produce only a few bytes.
const MAX_NAMING_STEPS: usize = 10_000;
/// How many bytes count as one step. This is the size of a list item, so that steps limit memory as well as time.
const BYTES_PER_STEP: usize = 32;

/// Counts the steps of one rendering. They also count towards the limit of the whole reconcile or request.
pub struct Budget {
    spent: Cell<usize>,
    limit: usize,
}

impl Default for Budget {
    fn default() -> Self {
        Self::for_dialect(Dialect::Patch)
    }
}

impl Budget {
    pub fn for_dialect(dialect: Dialect) -> Self {
        Self {
            spent: Cell::new(0),
            limit: if dialect == Dialect::Name { MAX_NAMING_STEPS } else { MAX_STEPS },
        }
    }

    pub fn spend(&self, steps: usize) -> Result<()> {
        let before = self.spent.get();
        self.spent.set(before.saturating_add(steps));
        if self.spent.get() > self.limit {
            return Err(format!("exceeds the limit of {} steps", self.limit));
        }
        Ok(capstan_limits::advance(before, self.spent.get(), BYTES_PER_STEP)?)
    }

    pub fn spend_bytes(&self, bytes: usize) -> Result<()> {
        self.spend(bytes / BYTES_PER_STEP)
    }

    /// Counts one value of a recursive traversal. Values can share their parts, so a value that takes little memory can
    /// still take practically for ever to traverse.
    pub fn visit(&self, depth: usize) -> Result<()> {
        check_nesting(depth)?;
        self.spend(1)
    }
}

pub fn check_size(bytes: usize) -> Result<()> {
    if bytes > MAX_BYTES {
        return Err(format!("text exceeds the limit of {MAX_BYTES} bytes"));
    }
    Ok(())
}

pub fn check_nesting(depth: usize) -> Result<()> {
    if depth > MAX_NESTING {
        return Err(format!("nesting exceeds the limit of {MAX_NESTING} levels"));
    }
    Ok(())
}

/// A byte buffer that returns an error rather than grow beyond [`MAX_BYTES`].
#[derive(Default)]
pub struct Buffer(Vec<u8>);

impl Buffer {
    pub fn push(&mut self, bytes: impl AsRef<[u8]>) -> Result<()> {
        check_size(self.0.len() + bytes.as_ref().len())?;
        self.0.extend_from_slice(bytes.as_ref());
        Ok(())
    }

    pub fn repeat(&mut self, bytes: &[u8], count: usize) -> Result<()> {
        check_size(bytes.len().saturating_mul(count))?;
        self.push(bytes.repeat(count))
    }

    pub fn into_bytes(self) -> Vec<u8> {
        self.0
    }
}

pub fn join<T: AsRef<[u8]>>(parts: impl IntoIterator<Item = T>, separator: &[u8]) -> Result<Vec<u8>> {
    let mut joined = Buffer::default();
    for (position, part) in parts.into_iter().enumerate() {
        if position > 0 {
            joined.push(separator)?;
        }
        joined.push(part)?;
    }
    Ok(joined.into_bytes())
}
