//! Predicts what the controller would do to a control plane, for `capstan plan` and the take-over check.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use capstan_api::{Cluster, Machine, MetaExt, Update};
use capstan_extensions::Extensions;
use capstan_runtime::{ReconcileError, View, Wait};

use super::certificates::secrets;
use super::observed::{GracePeriods, machines};
use super::rollout::up_to_date::{self, DesiredSpec};
use super::rollout::{method, scale};
use super::{kind, observe};
use crate::shared::in_place::{self, Method};
use crate::shared::replica::ObservedMachine;

pub struct Forecast {
    /// The desired number of replicas.
    pub desired: usize,
    /// The names of the Machines that would be replaced, each with the fields that differ.
    pub outdated: Vec<(String, Vec<&'static str>)>,
}

pub struct UpdateMethods {
    /// By the Machine's name. A Machine that is not listed is replaced, if it is outdated.
    pub by_machine: BTreeMap<String, Method>,
    /// Whether an in-place rollout adds a Machine at its start, and deletes an old one at its end.
    pub replaces_one: bool,
}

/// Which manager will reconcile the control plane. Cluster API's replaces some Machines that Capstan's keeps.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ReconciledBy {
    Capstan,
    ClusterApi,
}

/// `None` if the Cluster's control plane is a provider's, or does not exist.
pub async fn forecast(
    view: &View,
    cluster: &Cluster,
    machines: &[Arc<Machine>],
    reconciled_by: ReconciledBy,
) -> Result<Option<Forecast>, Wait> {
    let Some((control_plane, kind)) = kind::find(view, cluster).await? else { return Ok(None) };
    let (mut desired, mut outdated) = (DesiredSpec::new(&control_plane, &kind), Vec::new());
    desired.is_strict = reconciled_by == ReconciledBy::ClusterApi;
    for machine in machines.iter().filter(|machine| machines::belongs_to(machine, &control_plane, &kind)) {
        let owned = ObservedMachine::observe(view, machine.clone(), kind.managers).await?;
        if let Update::Replace(fields) = up_to_date::update_for(&desired, &owned, view.now()) {
            outdated.push((machine.metadata.name().to_owned(), fields));
        }
    }
    Ok(Some(Forecast { desired: control_plane.desired_replicas().try_into().unwrap_or_default(), outdated }))
}

/// For a Cluster that has control-plane Machines: the problem with its certificates, if any, that would keep Capstan
/// from creating another.
pub async fn certificate_problem(view: &View, cluster: &Cluster) -> Result<Option<String>, Wait> {
    match kind::find(view, cluster).await? {
        Some((control_plane, _)) => secrets::find_problem(view, cluster, &control_plane).await,
        None => Ok(None),
    }
}

/// How each of the control plane's outdated Machines would be brought up to date. `None` unless it is of one of Capstan's
/// kinds. This asks the extensions, so it is apart from [`forecast`].
pub async fn update_methods(
    view: &View,
    extensions: &Extensions,
    cluster: &Cluster,
) -> Result<Option<UpdateMethods>, ReconcileError> {
    let Some((control_plane, kind)) = kind::find(view, cluster).await? else { return Ok(None) };
    let grace = GracePeriods { availability: Duration::ZERO, machines: Duration::ZERO };
    let observed = observe::read_management_cluster(view, control_plane, kind, grace).await?;
    let is_forbidden = in_place::is_replacement_forbidden(&observed.control_plane.metadata, Some(cluster));
    Ok(Some(UpdateMethods {
        by_machine: method::observe(view, extensions, &observed, cluster).await,
        replaces_one: !is_forbidden && scale::adds_before_updating(&observed.control_plane),
    }))
}
