//! What one template may cost. Limits count work and not time, so that every manager gives the same verdict.

use std::cell::Cell;

use crate::{Dialect, Result};

/// For the template, its output and every string between. No Secret holds more.
pub const MAX_BYTES: usize = 1 << 20;
/// For blocks and parentheses as written, and for lists and dicts.
pub const MAX_NESTING: usize = 100;
/// For blocks, parentheses and template calls that are open at once. Sized for a 2 MiB stack in a debug build.
pub const MAX_RUN_DEPTH: usize = 200;
pub const MAX_VARIABLES: usize = 1000;
pub const MAX_STEPS: usize = 1_000_000;
/// A naming template runs for every Machine, and gives a few bytes.
const MAX_NAMING_STEPS: usize = 10_000;
/// The size of a list item, so that steps bound memory as well as time.
const BYTES_PER_STEP: usize = 32;

/// What it spends also counts for the whole reconcile or request.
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

    /// For each value that a recursive walk meets. Values share parts, so a small one can be endless to walk.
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

/// Bytes that cannot outgrow the limit.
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
