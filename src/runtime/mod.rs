//! The indexed cache, the writer and the reconcile loop.

pub struct Manager;
