//! Builds the units of MachineDeployments and MachinePools. A Cluster's settings take precedence over its class's.

use std::collections::BTreeMap;

use capstan_api::cluster_class::{DeploymentClass, PoolClass, WorkerClass};
use capstan_api::names::{annotation, label};
use capstan_api::topology::{DeploymentRollout, DeploymentTopology, PoolTopology, WorkerGroup};
use capstan_api::{
    Bootstrap, LabelSelector, MachineDeletion, MachineDeployment, MachineDeploymentRemediation,
    MachineDeploymentSpec, MachinePool, MachinePoolSpec, MachineSetDeletion, MachineSetSpec, MachineSpec,
    MachineTemplate, MetaExt, Resource, TemplateMeta,
};
use serde_json::{Value, json};

use crate::draft::Draft;
use crate::health_check::HealthCheckSettings;
use crate::names::UnitNames;
use crate::objects::{self, ObjectBuilder, merged};
use crate::unit::{ClusterBlueprint, DesiredObject, RefField, Unit, UnitRole};

pub(super) fn deployment(
    blueprint: &ClusterBlueprint<'_>,
    entry: &DeploymentTopology,
    class: &DeploymentClass,
    mut draft: Draft<'_>,
) -> Result<Unit, String> {
    let role = UnitRole::Deployment(entry, class);
    let (mut template, referenced) = common(blueprint, (&entry.group, &class.worker), &mut draft)?;
    let names = &draft.names;
    template.spec.failure_domain = entry.failure_domain.clone().or_else(|| class.failure_domain.clone());
    template.spec.readiness_gates = from_cluster_or_class(&entry.readiness_gates, &class.readiness_gates);
    template.spec.deletion = deletion(&entry.deletion.timeouts, &class.deletion.timeouts);
    let (own, inherited) = (&entry.health_check, &class.health_check);
    let mut main = objects::empty_object(
        blueprint.cluster,
        &MachineDeployment::KIND,
        &names.main,
        &template.metadata,
        false,
    );
    main.intent["spec"] = json!(MachineDeploymentSpec {
        set: MachineSetSpec {
            cluster_name: template.spec.cluster_name.clone(),
            replicas: entry.group.part.replicas,
            selector: LabelSelector {
                match_labels: objects::ownership_labels(blueprint, role).labels,
                ..LabelSelector::default()
            },
            deletion: MachineSetDeletion {
                order: entry.deletion.order.clone().or_else(|| class.deletion.order.clone())
            },
            template,
            ..MachineSetSpec::default()
        },
        rollout: DeploymentRollout {
            after: entry.rollout.after.clone(),
            strategy: entry.rollout.strategy.clone().or_else(|| class.rollout.strategy.clone()),
        },
        remediation: MachineDeploymentRemediation {
            max_in_flight: own
                .remediation
                .max_in_flight
                .clone()
                .or_else(|| inherited.remediation.max_in_flight.clone()),
        },
        paused: None,
    });
    let settings = HealthCheckSettings::from_cluster_or_class(
        own.enabled,
        (&own.checks, &own.remediation.remediation),
        (&inherited.checks, &inherited.remediation.remediation),
    );
    let selected = (label::TOPOLOGY_DEPLOYMENT, entry.group.name.as_str());
    Ok(Unit { referenced, main, health_check: settings.map(|it| it.build(blueprint, &names.main, selected)) })
}

pub(super) fn pool(
    blueprint: &ClusterBlueprint<'_>,
    entry: &PoolTopology,
    class: &PoolClass,
    mut draft: Draft<'_>,
) -> Result<Unit, String> {
    let (mut template, referenced) = common(blueprint, (&entry.group, &class.worker), &mut draft)?;
    let names = &draft.names;
    template.spec.deletion = deletion(&entry.deletion, &class.deletion);
    let mut main =
        objects::empty_object(blueprint.cluster, &MachinePool::KIND, &names.main, &template.metadata, false);
    main.intent["spec"] = json!(MachinePoolSpec {
        cluster_name: template.spec.cluster_name.clone(),
        replicas: entry.group.part.replicas,
        failure_domains: from_cluster_or_class(&entry.failure_domains, &class.failure_domains),
        template,
        provider_id_list: Vec::new(),
    });
    Ok(Unit { referenced, main, health_check: None })
}

/// The labels and annotations of the group and of its Machines.
fn metadata(blueprint: &ClusterBlueprint<'_>, role: UnitRole<'_>) -> TemplateMeta {
    let own = role.workers().map(|(group, class)| merged(&group.part.metadata, &class.part.metadata));
    let mut metadata = merged(&objects::ownership_labels(blueprint, role), &own.unwrap_or_default());
    metadata
        .annotations
        .retain(|key, _| key != annotation::DEFER_UPGRADE && key != annotation::HOLD_UPGRADE_SEQUENCE);
    metadata
}

/// The value of `builtin.machineDeployment` or `builtin.machinePool`.
pub(super) fn builtin(
    blueprint: &ClusterBlueprint<'_>,
    role: UnitRole<'_>,
    version: &str,
    names: &UnitNames,
) -> Value {
    let Some((group, _)) = role.workers() else { return Value::Null };
    json!({
        "name": names.main,
        "topologyName": group.name,
        "class": group.class,
        "version": version,
        "replicas": group.part.replicas,
        "metadata": metadata(blueprint, role),
        "bootstrap": {"configRef": {"name": names.of_field(RefField::Bootstrap)}},
        "infrastructureRef": {"name": names.of_field(RefField::Infrastructure)},
    })
}

/// Builds what both kinds have: the Machine template, and the infrastructure and bootstrap objects that it refers to.
fn common(
    blueprint: &ClusterBlueprint<'_>,
    (group, class): (&WorkerGroup, &WorkerClass),
    draft: &mut Draft<'_>,
) -> Result<(MachineTemplate, BTreeMap<RefField, DesiredObject>), String> {
    let (role, version) = (draft.role, draft.version);
    let (builder, metadata) = (ObjectBuilder { blueprint, role }, metadata(blueprint, role));
    let mut make = |field: RefField, reference| {
        let document = draft.take(Some(field));
        if role.has_templates() {
            builder.copy(reference, draft.names.of_field(field), document)
        } else {
            builder.instance(reference, draft.names.of_field(field), document)
        }
    };
    let infrastructure = make(RefField::Infrastructure, &class.infrastructure.template_ref)?;
    let bootstrap = make(RefField::Bootstrap, &class.bootstrap.template_ref)?;
    let spec = MachineSpec {
        cluster_name: blueprint.cluster.metadata.name().to_owned(),
        version: Some(version.to_owned()),
        bootstrap: Bootstrap { config_ref: Some(bootstrap.reference()), data_secret_name: None },
        infrastructure_ref: infrastructure.reference(),
        min_ready_seconds: group.min_ready_seconds.or(class.min_ready_seconds),
        taints: from_cluster_or_class(&group.part.taints, &class.part.taints),
        ..MachineSpec::default()
    };
    Ok((
        MachineTemplate { metadata, spec },
        [(RefField::Infrastructure, infrastructure), (RefField::Bootstrap, bootstrap)].into(),
    ))
}

/// The Cluster's list, or the class's if the Cluster's is empty.
pub(super) fn from_cluster_or_class<T: Clone>(of_cluster: &[T], of_class: &[T]) -> Vec<T> {
    if of_cluster.is_empty() { of_class } else { of_cluster }.to_vec()
}

/// Takes each timeout from the Cluster if it is set there, and otherwise from the class.
pub(super) fn deletion(own: &MachineDeletion, of_class: &MachineDeletion) -> MachineDeletion {
    MachineDeletion {
        node_drain_timeout_seconds: own.node_drain_timeout_seconds.or(of_class.node_drain_timeout_seconds),
        node_volume_detach_timeout_seconds: (own.node_volume_detach_timeout_seconds)
            .or(of_class.node_volume_detach_timeout_seconds),
        node_deletion_timeout_seconds: own
            .node_deletion_timeout_seconds
            .or(of_class.node_deletion_timeout_seconds),
    }
}
