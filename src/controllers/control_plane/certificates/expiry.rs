//! Tracks when the certificates expire. A Machine's date is read from its API server in a TLS handshake, and stored in
//! an annotation on its bootstrap object.

use capstan_api::conditions::{ConditionStatus, name_some};
use capstan_api::contract::ExternalLookup;
use capstan_api::names::annotation;
use capstan_api::pki::{self, SecretPurpose};
use capstan_api::{CertificateExpiries, ControlPlane, Machine, MetaExt, SignedDuration, Time};
use capstan_runtime::{Plan, Write};
use capstan_workload::{Component, Pod};

use crate::control_plane::condition_types;
use crate::control_plane::observed::{Observed, WorkloadState, machines};
use crate::shared::kubeconfig;

/// No event says that a failed handshake would now succeed, so it is retried on a timer.
const RETRY: SignedDuration = SignedDuration::from_secs(60);

/// The Machines whose date is not stored yet and whose API server is Ready, each with that API server's Pod.
pub(crate) fn machines_to_read<'a>(
    observed: &'a Observed,
    workload: &'a WorkloadState,
) -> impl Iterator<Item = (&'a Machine, &'a Pod)> {
    observed.owned_machines.iter().filter_map(|owned| {
        let (machine, config) = (&*owned.machine, owned.bootstrap.as_ref()?.found()?);
        let is_known = config.metadata.annotation(annotation::CERTIFICATES_EXPIRY).is_some();
        let pod = workload.pod(Component::ApiServer, machines::node_name(machine)?)?;
        (pod.is_ready() && !is_known && !machine.metadata.is_deleting()).then_some((machine, pod))
    })
}

/// One chain of writes for each date that this reconcile has read.
pub(crate) fn record(observed: &Observed, plan: &mut Plan<ControlPlane>) -> Vec<Vec<Write>> {
    let Ok(workload) = &observed.workload else { return Vec::new() };
    if machines_to_read(observed, workload).count() > workload.expiries.len() {
        plan.requeue_at(observed.now + RETRY);
    }
    let writes = observed.owned_machines.iter().filter_map(|owned| {
        let expiry = workload.expiries.get(owned.machine.metadata.name())?;
        let config = owned.bootstrap.as_ref().and_then(ExternalLookup::found)?;
        let mut desired = config.metadata.clone();
        desired.set_annotation(annotation::CERTIFICATES_EXPIRY, &expiry.to_string());
        Write::edit_metadata(&config.kind, &config.metadata, &desired)
    });
    writes.map(|write| vec![write]).collect()
}

/// Names the Machines whose API server has long been healthy, and whose date is still not known.
pub(crate) fn warning(observed: &Observed) -> Option<String> {
    let is_overdue = |machine: &&Machine| {
        let healthy = machine
            .status
            .conditions
            .get(condition_types::API_SERVER)
            .filter(|it| it.status == ConditionStatus::True);
        machine.status.certificates_expiry_date.is_none()
            && healthy.is_some_and(|since| since.last_transition_time.0 + RETRY <= observed.now)
    };
    let names: Vec<&str> = observed.machines().filter(is_overdue).map(|it| it.metadata.name()).collect();
    let machines = (!names.is_empty()).then(|| name_some("Machine", &names))?;
    Some(format!(
        "No port-forward reaches the API server of {machines}, so the certificates' expiry is not known"
    ))
}

pub(crate) fn status(observed: &Observed) -> CertificateExpiries {
    let authorities =
        [SecretPurpose::ClusterCa, SecretPurpose::EtcdCa, SecretPurpose::FrontProxyCa].into_iter();
    let authorities =
        authorities.filter_map(|purpose| pki::validity(&observed.key_pair(purpose).ok()?.certificate).ok());
    let kubeconfig = observed.kubeconfig_secret().and_then(kubeconfig::validity);
    CertificateExpiries {
        authorities: authorities.map(|validity| Time(validity.not_after)).min(),
        kubeconfig: kubeconfig.map(|validity| Time(validity.not_after)),
        machines: observed.machines().filter_map(|it| it.status.certificates_expiry_date.clone()).min(),
    }
}
