//! Decides what a KubeadmConfig needs next: its first bootstrap data, or the renewal of its token.

use capstan_api::MetaExt;
use capstan_api::bootstrap::KubeadmConfig;
use capstan_api::conditions::ObservedAt;
use capstan_runtime::{Plan, WaitingFor};

use super::error::BootstrapDataError;
use super::observed::Observed;
use super::{data, generate, lock, status, token};

pub fn plan(observed: &Observed) -> Plan<KubeadmConfig> {
    let mut plan = Plan::new(&*observed.config);
    if observed.is_deleting() {
        return plan;
    }
    let name = observed.config.metadata.name();
    let result = match observed.published_secret() {
        None => plan_first_data(observed, &mut plan).map(|()| name),
        Some(published_secret) => {
            let has_new_data = observed.manages_token() && keep_token_valid(observed, &mut plan);
            if published_secret == name && !has_new_data {
                plan.write(data::adopt(observed));
            }
            plan.add_write_chain(lock::update_owner_reference_versions(observed));
            Ok(published_secret)
        }
    };
    if let Err(error) = &result {
        plan.wait(error.waiting_for(), error);
    }
    status::report(
        &mut plan.object.status,
        &result,
        ObservedAt::new(&observed.config.metadata, observed.now),
    );
    plan
}

fn plan_first_data(observed: &Observed, plan: &mut Plan<KubeadmConfig>) -> Result<(), BootstrapDataError> {
    capstan_bootstrap::check_format(&observed.config.spec)?;
    if observed.cluster.status.initialization.infrastructure_provisioned != Some(true) {
        return Err(BootstrapDataError::Infrastructure);
    }
    if let Some(request) = observed.restore() {
        generate::restore(observed, request, plan)?;
    } else if observed.is_cluster_initialized() {
        generate::join(observed, observed.manages_token(), plan)?;
        plan.write(lock::release(observed));
    } else if observed.config_owner.is_control_plane {
        generate::init(observed, plan)?;
    } else {
        return Err(BootstrapDataError::ControlPlane(
            "Waiting for the control plane to be initialized".to_owned(),
        ));
    }
    Ok(())
}

/// Extends the token while hosts may be using it, and otherwise replaces a MachinePool's token. Returns whether it has
/// planned new bootstrap data.
fn keep_token_valid(observed: &Observed, plan: &mut Plan<KubeadmConfig>) -> bool {
    let Observed { config_owner, lifetime, now, .. } = observed;
    let live = match &observed.token_secret {
        Ok(live) => live.as_ref(),
        Err(outage) => {
            plan.wait(outage.reason, outage);
            return false;
        }
    };
    let expiry = live.and_then(token::expiry);

    if config_owner.is_pool {
        let replace_at =
            expiry.filter(|_| !config_owner.awaits_nodes).map(|expiry| lifetime.replace_at(expiry));
        let needs_token = live.is_none() || replace_at.is_some_and(|due| due <= *now);
        let has_token = observed.token().is_some_and(|token| data::contains(observed, &token.text().0));
        // Ignition escapes the colon.
        let has_hashes = generate::pool_ca_hashes(observed)
            .iter()
            .all(|hash| data::contains(observed, hash.trim_start_matches("sha256:")));
        if needs_token || !has_token || !has_hashes || observed.is_edited() {
            match generate::join(observed, needs_token, plan) {
                Ok(()) => return true,
                // The old data's token is extended below, so that the pool can still grow.
                Err(error) => {
                    plan.wait(error.waiting_for(), &error);
                    plan.warning_event("DataNotRenewed", error.to_string());
                }
            }
        } else if let Some(due) = replace_at {
            plan.requeue_at(due);
            return false;
        }
    }

    match (live, expiry) {
        // Creating the token again would undo a revocation, and would revive every old token after a restore.
        (None, _) => {
            plan.wait(WaitingFor::Node, "The bootstrap token no longer exists, so it cannot be extended")
        }
        // The token never expires.
        (Some(_), None) => {}
        (Some(_), Some(expiry)) if *now < lifetime.extend_at(expiry) => {
            plan.requeue_at(lifetime.extend_at(expiry))
        }
        (Some(live), Some(_)) => {
            let expiry = lifetime.expiry(*now);
            plan.write(token::extend(live, expiry));
            plan.requeue_at(lifetime.extend_at(expiry));
        }
    }
    false
}

#[cfg(test)]
mod tests;
