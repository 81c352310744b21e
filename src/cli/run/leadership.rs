//! The flags of leader election.

use std::collections::HashSet;
use std::time::Duration;

use capstan_api::Key;
use capstan_runtime::{LeaseTiming, parse_duration};

#[derive(clap::Args)]
pub(super) struct Leadership {
    /// Run each group of controllers only while holding its Lease.
    #[arg(long, num_args = 0..=1, require_equals = true, default_value = "false", default_missing_value = "true")]
    #[arg(action = clap::ArgAction::Set, value_name = "BOOL")]
    leader_elect: bool,
    /// How long other replicas wait before they take the Lease of a leader that has stopped renewing it.
    #[arg(long, default_value = "15s", value_parser = parse_duration, value_name = "DURATION")]
    leader_elect_lease_duration: Duration,
    /// How long a leader that cannot renew goes on writing, before it exits.
    #[arg(long, default_value = "10s", value_parser = parse_duration, value_name = "DURATION")]
    leader_elect_renew_deadline: Duration,
    /// The time between attempts to take or renew a Lease. It must be below the renew deadline, and that below the lease
    /// duration, which is at most 24h.
    #[arg(long, default_value = "2s", value_parser = parse_duration, value_name = "DURATION")]
    leader_elect_retry_period: Duration,
    /// The Lease for all controllers except kubeadmconfig and kubeadmcontrolplane. The manager takes a Lease of this
    /// name in its own namespace, and also in the namespace named here whenever that exists. A Lease is
    /// written NAMESPACE/NAME, and the names of the three Leases must differ.
    #[arg(long, value_parser = parse_lease, value_name = "NAMESPACE/NAME")]
    #[arg(default_value = "capi-system/controller-leader-election-capi")]
    core_lease: Key,
    /// The Lease for the kubeadmconfig controller. It is taken in the same way as --core-lease.
    #[arg(long, value_parser = parse_lease, value_name = "NAMESPACE/NAME")]
    #[arg(default_value = "capi-kubeadm-bootstrap-system/kubeadm-bootstrap-manager-leader-election-capi")]
    kubeadm_bootstrap_lease: Key,
    /// The Lease for the kubeadmcontrolplane controller. It is taken in the same way as --core-lease.
    #[arg(long, value_parser = parse_lease, value_name = "NAMESPACE/NAME")]
    #[arg(
        default_value = "capi-kubeadm-control-plane-system/kubeadm-control-plane-manager-leader-election-capi"
    )]
    kubeadm_control_plane_lease: Key,
}

fn parse_lease(text: &str) -> Result<Key, &'static str> {
    let is_name = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric())
            && part.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.'))
    };
    let parts = text.split_once('/').filter(|(namespace, name)| is_name(namespace) && is_name(name));
    parts.map(|(namespace, name)| Key::new(namespace, name)).ok_or("expected NAMESPACE/NAME, in lower case")
}

impl Leadership {
    /// The Leases of the core, kubeadm bootstrap and kubeadm control-plane controllers, in that order.
    pub(super) fn leases(&self) -> [&Key; 3] {
        [&self.core_lease, &self.kubeadm_bootstrap_lease, &self.kubeadm_control_plane_lease]
    }

    /// Validates the flags, and returns the Lease timing. It is `None` without `--leader-elect`.
    pub(super) fn lease_timing(&self) -> anyhow::Result<Option<LeaseTiming>> {
        let lease_timing = LeaseTiming {
            lease_duration: self.leader_elect_lease_duration,
            renew_deadline: self.leader_elect_renew_deadline,
            retry_period: self.leader_elect_retry_period,
        };
        anyhow::ensure!(
            lease_timing.retry_period < lease_timing.renew_deadline
                && lease_timing.renew_deadline < lease_timing.lease_duration
                && lease_timing.lease_duration <= Duration::from_hours(24),
            "--leader-elect-retry-period, -renew-deadline and -lease-duration must rise in that order, up to 24h"
        );
        anyhow::ensure!(
            HashSet::from(self.leases().map(|lease| &lease.name)).len() == self.leases().len(),
            "--core-lease, --kubeadm-bootstrap-lease and --kubeadm-control-plane-lease need different names"
        );
        Ok(self.leader_elect.then_some(lease_timing))
    }
}
