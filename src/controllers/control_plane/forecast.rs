//! What would become of a control plane, for `capstan plan` and the check of a take-over.

use std::sync::Arc;

use capstan_api::{Cluster, Machine, MetaExt, Update};
use capstan_runtime::{View, Wait};

use super::certificates::secrets;
use super::kind;
use super::observed::machines;
use super::rollout::up_to_date::{self, Standard};
use crate::shared::replica::Member;

pub struct Forecast {
    pub desired: usize,
    /// The names of the Machines that would be replaced, each with the fields that say so.
    pub outdated: Vec<(String, Vec<&'static str>)>,
}

/// Whose manager is to look after it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Keeper {
    Capstan,
    ClusterApi,
}

/// `None` if the Cluster's control plane is a provider's, or does not exist.
pub async fn forecast(
    view: &View,
    cluster: &Cluster,
    machines: &[Arc<Machine>],
    keeper: Keeper,
) -> Result<Option<Forecast>, Wait> {
    let Some((control_plane, face)) = kind::find(view, cluster).await? else { return Ok(None) };
    let (mut standard, mut outdated) = (Standard::new(&control_plane, &face), Vec::new());
    standard.is_strict = keeper == Keeper::ClusterApi;
    for machine in machines.iter().filter(|machine| machines::belongs(machine, &control_plane, &face)) {
        let member = Member::observe(view, machine.clone(), face.managers).await?;
        if let Update::Replace(fields) = up_to_date::update_for(&standard, &member, view.now()) {
            outdated.push((machine.metadata.name().to_owned(), fields));
        }
    }
    Ok(Some(Forecast { desired: control_plane.desired_replicas().try_into().unwrap_or_default(), outdated }))
}

/// What in the certificates of a Cluster that has control-plane Machines would keep Capstan from making another.
pub async fn certificate_flaw(view: &View, cluster: &Cluster) -> Result<Option<String>, Wait> {
    match kind::find(view, cluster).await? {
        Some((control_plane, _)) => secrets::flaw(view, cluster, &control_plane).await,
        None => Ok(None),
    }
}
