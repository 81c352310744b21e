//! The old versions of Cluster and ClusterClass.

use serde_json::json;

use super::{AGE, CHECKS, CONDITIONS, FAILURE, MACHINE_SETTINGS, PHASE, STRATEGY, column, v1beta1};
use crate::conversion::OldVersion;
use crate::conversion::difference::Difference::{
    *, {self},
};
use crate::conversion::difference::ZeroValue::{False, Number, Text};
use crate::conversion::representation::Representation::{ByName, ProviderRef, TemplateRef};
use crate::{Cluster, ClusterClass, Resource};

const HEALTH_CHECK: Difference = Within(
    "",
    &[
        Moved("healthCheck.remediation.maxInFlight", "strategy.remediation.maxInFlight"),
        Moved("healthCheck.enabled", "healthCheck.enable"),
        Within("healthCheck", CHECKS),
        Moved("healthCheck", "machineHealthCheck"),
    ],
);

const VALUES: &[Difference] = &[OnlyOld("definitionFrom", || json!({"type": "string", "maxLength": 256}))];

const GROUP: Difference =
    Within("", &[MACHINE_SETTINGS, Each("variables.overrides", VALUES), OldSchemaKeepsBounds("rollout")]);

const TOPOLOGY: &[Difference] = &[
    Moved("classRef.name", "class"),
    WithoutKeywords("class", &["pattern"]),
    Moved("classRef.namespace", "classNamespace"),
    OnlyOld("rolloutAfter", || json!({"type": "string", "format": "date-time"})),
    Each("variables", VALUES),
    Within("controlPlane", &[HEALTH_CHECK, GROUP]),
    Each(
        "workers.machineDeployments",
        &[STRATEGY, HEALTH_CHECK, GROUP, WithoutKeywords("name", &["pattern"])],
    ),
    Each("workers.machinePools", &[GROUP, WithoutKeywords("name", &["pattern"])]),
];

pub(super) const CLUSTER: OldVersion = v1beta1(
    Cluster::KIND,
    &[
        column("ClusterClass", "string", ".spec.topology.class"),
        PHASE,
        AGE,
        column("Version", "string", ".spec.topology.version"),
    ],
    &[
        Optional("spec"),
        OldFormat("spec.infrastructureRef", ProviderRef),
        OldFormat("spec.controlPlaneRef", ProviderRef),
        ZeroIsUnset("spec.paused"),
        WithoutKeywords("spec.controlPlaneEndpoint.host", &["minLength"]),
        AlwaysSet("spec.controlPlaneEndpoint.host", Text),
        AlwaysSet("spec.controlPlaneEndpoint.port", Number),
        Within("spec.topology", TOPOLOGY),
        CONDITIONS,
        FAILURE,
        Moved("status.initialization.infrastructureProvisioned", "status.infrastructureReady"),
        ZeroIsUnset("status.infrastructureReady"),
        AlwaysSet("status.infrastructureReady", False),
        Moved("status.initialization.controlPlaneInitialized", "status.controlPlaneReady"),
        ZeroIsUnset("status.controlPlaneReady"),
        AlwaysSet("status.controlPlaneReady", False),
        OldSchemaKeepsBounds("status.controlPlane"),
        Moved("status.controlPlane", "status.v1beta2.controlPlane"),
        OldSchemaKeepsBounds("status.workers"),
        Moved("status.workers", "status.v1beta2.workers"),
        Each("status.failureDomains", &[ZeroIsUnset("controlPlane")]),
        OldFormat("status.failureDomains", ByName),
    ],
)
.with_conversion_data();

const TEMPLATE: &[Difference] = &[Moved("templateRef", "ref"), OldFormat("ref", TemplateRef)];

const NAMING: Difference = Moved("naming", "namingStrategy");

const WORKER_CLASS: Difference = Within(
    "",
    &[
        Within("bootstrap", TEMPLATE),
        Moved("bootstrap", "template.bootstrap"),
        Within("infrastructure", TEMPLATE),
        Moved("infrastructure", "template.infrastructure"),
        Moved("metadata", "template.metadata"),
        Required("template"),
        NAMING,
        MACHINE_SETTINGS,
    ],
);

const VARIABLE: &[Difference] =
    &[Moved("deprecatedV1Beta1Metadata", "metadata"), Within("schema.openAPIV3Schema", &VARIABLE_SCHEMA)];

static VARIABLE_SCHEMA: [Difference; 12] = [
    ZeroIsUnset("uniqueItems"),
    ZeroIsUnset("exclusiveMaximum"),
    ZeroIsUnset("exclusiveMinimum"),
    ZeroIsUnset("x-kubernetes-preserve-unknown-fields"),
    ZeroIsUnset("x-kubernetes-int-or-string"),
    Each("properties", &VARIABLE_SCHEMA),
    Within("additionalProperties", &VARIABLE_SCHEMA),
    Within("items", &VARIABLE_SCHEMA),
    Each("allOf", &VARIABLE_SCHEMA),
    Each("anyOf", &VARIABLE_SCHEMA),
    Each("oneOf", &VARIABLE_SCHEMA),
    Within("not", &VARIABLE_SCHEMA),
];

const PATCH: &[Difference] = &[
    Moved("external.generatePatchesExtension", "external.generateExtension"),
    Moved("external.validateTopologyExtension", "external.validateExtension"),
    Each(
        "definitions",
        &[
            WithKeywords("selector.apiVersion", || json!({"maxLength": 512, "pattern": null})),
            WithKeywords("selector.kind", || json!({"maxLength": 256, "pattern": null})),
            ZeroIsUnset("selector.matchResources.controlPlane"),
            ZeroIsUnset("selector.matchResources.infrastructureCluster"),
        ],
    ),
];

pub(super) const CLUSTER_CLASS: OldVersion = v1beta1(
    ClusterClass::KIND,
    &[AGE],
    &[
        Optional("spec"),
        Within(
            "spec",
            &[
                Optional("infrastructure"),
                Within("infrastructure", TEMPLATE),
                Moved("infrastructure.naming", "infrastructureNamingStrategy"),
                Optional("controlPlane"),
                Within("controlPlane", TEMPLATE),
                Within("controlPlane.machineInfrastructure", TEMPLATE),
                Within("controlPlane", &[NAMING, MACHINE_SETTINGS, HEALTH_CHECK]),
                Each("workers.machineDeployments", &[STRATEGY, HEALTH_CHECK, WORKER_CLASS]),
                Each("workers.machinePools", &[WORKER_CLASS]),
                Each("variables", VARIABLE),
                Each("patches", PATCH),
                OldSchemaKeepsBounds("kubernetesVersions"),
                OldSchemaKeepsBounds("upgrade"),
            ],
        ),
        CONDITIONS,
        Each(
            "status.variables",
            &[
                ZeroIsUnset("definitionsConflict"),
                AlwaysSet("definitionsConflict", False),
                Each("definitions", VARIABLE),
            ],
        ),
    ],
)
.with_conversion_data();
