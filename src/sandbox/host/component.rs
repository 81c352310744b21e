//! The components that run on a control-plane host, and their states as the agent observes them.

use std::collections::BTreeMap;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Component {
    Etcd,
    ApiServer,
    ControllerManager,
    Scheduler,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ComponentState {
    Stopped,
    Running { process: i32, is_ready: bool },
}

pub(super) type ComponentStates = BTreeMap<Component, ComponentState>;

impl Component {
    pub const ALL: [Self; 4] = [Self::Etcd, Self::ApiServer, Self::ControllerManager, Self::Scheduler];

    /// The name of its program, its manifest and its container.
    pub fn name(self) -> &'static str {
        match self {
            Self::Etcd => "etcd",
            Self::ApiServer => "kube-apiserver",
            Self::ControllerManager => "kube-controller-manager",
            Self::Scheduler => "kube-scheduler",
        }
    }

    /// The name of its mirror Pod.
    pub fn pod(self, node: &str) -> String {
        format!("{}-{node}", self.name())
    }
}

impl ComponentState {
    pub fn is_ready(self) -> bool {
        matches!(self, Self::Running { is_ready: true, .. })
    }
}
