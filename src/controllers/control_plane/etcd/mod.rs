//! Keeps the members of a stacked etcd in step with the Machines, without ever losing quorum.

mod joining;
pub(super) mod late_join;
pub(super) mod member_removal;
pub(super) mod membership;
pub(super) mod restore;
mod safety;
