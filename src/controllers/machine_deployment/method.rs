//! Finds out whether the Machines of an old MachineSet are to be replaced, or updated in place.

use capstan_api::contract::{ExternalLookup, WholeObject};
use capstan_api::hooks::Hook;
use capstan_api::{
    Cluster, MachineDeployment, MachineSet, MachineSpec, MetaExt, ObjectMeta, ObjectRef, Resource, pki,
};
use capstan_extensions::{Extensions, Handler, QueryError};
use capstan_runtime::{View, Wait, WaitingFor};
use serde_json::json;

use crate::shared::ClusterApiView;
use crate::shared::in_place::question::{self, Subject};
use crate::shared::in_place::{self, Method};

/// `current` is the deployment's current set, if that exists yet.
pub async fn method_for(
    view: &View,
    extensions: &Extensions,
    cluster: Option<&Cluster>,
    deployment: &MachineDeployment,
    old: &MachineSet,
    current: Option<&MachineSet>,
) -> Method {
    let refused = match refused_fields(view, extensions, deployment, old, current).await {
        Ok(refused) => refused,
        Err(error) => return Method::Undecided(error),
    };
    let may_be_unavailable = deployment.spec.rolling_update_bounds().unwrap_or_default().unavailable > 0;
    match refused {
        Some(fields) if !fields.is_empty() => Method::refused(&fields, &deployment.metadata, cluster),
        None => Method::refused(
            deployment.update_for(old, view.now()).replaced_fields(),
            &deployment.metadata,
            cluster,
        ),
        // To keep every replica available, the rollout would add one Machine, and delete an old one at its end.
        Some(_)
            if !may_be_unavailable && in_place::is_replacement_forbidden(&deployment.metadata, cluster) =>
        {
            Method::forbidden("an update makes a Machine unavailable: set maxUnavailable to 1 or more")
        }
        Some(_) => Method::InPlace,
    }
}

/// `None` if there is nothing to ask, or nobody.
async fn refused_fields(
    view: &View,
    extensions: &Extensions,
    deployment: &MachineDeployment,
    old: &MachineSet,
    current: Option<&MachineSet>,
) -> Result<Option<Vec<String>>, QueryError> {
    let (from, to) = (&old.spec.template.spec, &deployment.spec.set.template.spec);
    let needs_new_host = |field: &&str| ["rollout.after", pki::CERTIFICATES_FIELD].contains(field);
    if deployment.update_for(old, view.now()).replaced_fields().iter().any(needs_new_host)
        || !have_same_kinds(from, to)
    {
        return Ok(None);
    }
    let namespace = deployment.metadata.key().namespace;
    let Some(handler) = extensions.only_handler(view, Hook::CanUpdateMachineSet, &namespace).await? else {
        return Ok(None);
    };
    let desired_metadata: &ObjectMeta = current.map_or(&deployment.metadata, |set| &set.metadata);
    let mut subjects = vec![Subject {
        field: "machineSet",
        current: question::object(&MachineSet::KIND, &old.metadata, &json!(old.spec)),
        desired: question::object(&MachineSet::KIND, desired_metadata, &json!(deployment.spec.set)),
        compared: &["/spec/template/spec/version", "/spec/template/spec/failureDomain"],
    }];
    let infrastructure =
        ("infrastructureMachineTemplate", (&from.infrastructure_ref, &to.infrastructure_ref));
    let bootstrap = from.bootstrap.config_ref.as_ref().zip(to.bootstrap.config_ref.as_ref());
    for (field, (from, to)) in
        [infrastructure].into_iter().chain(bootstrap.map(|both| ("bootstrapConfigTemplate", both)))
    {
        // Without the old template there is no way to tell what would change.
        let Some(current) = template(view, &handler, &namespace, from).await? else { return Ok(None) };
        let missing =
            || Wait::new(WaitingFor::Infrastructure, format!("{} {} does not exist", to.kind, to.name));
        let desired = template(view, &handler, &namespace, to).await?.ok_or_else(missing)?;
        subjects.push(Subject { field, current, desired, compared: &["/spec/template/spec"] });
    }
    question::refused_fields(view, extensions, &handler, &subjects).await.map(Some)
}

/// An object cannot change its kind, and bootstrap data that the user supplies is read only when a host boots.
fn have_same_kinds(from: &MachineSpec, to: &MachineSpec) -> bool {
    let kind = |reference: &ObjectRef| (reference.api_group.clone(), reference.kind.clone());
    kind(&from.infrastructure_ref) == kind(&to.infrastructure_ref)
        && from.bootstrap.config_ref.as_ref().map(kind) == to.bootstrap.config_ref.as_ref().map(kind)
        && from.bootstrap.data_secret_name == to.bootstrap.data_secret_name
}

async fn template(
    view: &View,
    handler: &Handler,
    namespace: &str,
    reference: &ObjectRef,
) -> Result<Option<serde_json::Value>, Wait> {
    match view.external::<WholeObject>(namespace, reference).await? {
        ExternalLookup::Found(found) => {
            Ok(Some(question::object(&found.kind, &found.metadata, &found.fields.0["spec"])))
        }
        ExternalLookup::Absent(..) => Ok(None),
        ExternalLookup::Unusable(cause) => Err(Wait::new(
            WaitingFor::ReadableObject,
            format!("{} cannot be asked: {}", handler.title(), cause.message),
        )),
    }
}
