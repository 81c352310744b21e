use crate::runtime::Manager;
use crate::workload::Workloads;

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {}

impl Options {
    pub fn register(&self, _manager: &mut Manager, _workloads: &Workloads) {}
}
pub mod render;
