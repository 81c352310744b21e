//! Cluster and ClusterClass.

use serde_json::json;

use super::{AGE, CHECKS, CONDITIONS, FAILURE, MACHINE_SETTINGS, PHASE, STRATEGY, v1beta1};
use crate::conversion::OldVersion;
use crate::conversion::form::Form::{ByName, ProviderRef, TemplateRef};
use crate::conversion::step::Step::{self, *};
use crate::conversion::step::Zero::{False, Number, Text};
use crate::{Cluster, ClusterClass, Resource};

const HEALTH_CHECK: Step = Within(
    "",
    &[
        Moved("healthCheck.remediation.maxInFlight", "strategy.remediation.maxInFlight"),
        Moved("healthCheck.enabled", "healthCheck.enable"),
        Within("healthCheck", CHECKS),
        Moved("healthCheck", "machineHealthCheck"),
    ],
);

const VALUES: &[Step] = &[OnlyOld("definitionFrom", || json!({"type": "string", "maxLength": 256}))];

const GROUP: Step = Within("", &[MACHINE_SETTINGS, Each("variables.overrides", VALUES), Strict("rollout")]);

const TOPOLOGY: &[Step] = &[
    Moved("classRef.name", "class"),
    Without("class", &["pattern"]),
    Moved("classRef.namespace", "classNamespace"),
    OnlyOld("rolloutAfter", || json!({"type": "string", "format": "date-time"})),
    Each("variables", VALUES),
    Within("controlPlane", &[HEALTH_CHECK, GROUP]),
    Each("workers.machineDeployments", &[STRATEGY, HEALTH_CHECK, GROUP, Without("name", &["pattern"])]),
    Each("workers.machinePools", &[GROUP, Without("name", &["pattern"])]),
];

pub(super) const CLUSTER: OldVersion = v1beta1(
    Cluster::KIND,
    &[
        ["ClusterClass", "string", ".spec.topology.class"],
        PHASE,
        AGE,
        ["Version", "string", ".spec.topology.version"],
    ],
    &[
        Optional("spec"),
        Recast("spec.infrastructureRef", ProviderRef),
        Recast("spec.controlPlaneRef", ProviderRef),
        ZeroIsUnset("spec.paused"),
        Without("spec.controlPlaneEndpoint.host", &["minLength"]),
        Always("spec.controlPlaneEndpoint.host", Text),
        Always("spec.controlPlaneEndpoint.port", Number),
        Within("spec.topology", TOPOLOGY),
        CONDITIONS,
        FAILURE,
        Moved("status.initialization.infrastructureProvisioned", "status.infrastructureReady"),
        ZeroIsUnset("status.infrastructureReady"),
        Always("status.infrastructureReady", False),
        Moved("status.initialization.controlPlaneInitialized", "status.controlPlaneReady"),
        ZeroIsUnset("status.controlPlaneReady"),
        Always("status.controlPlaneReady", False),
        Strict("status.controlPlane"),
        Moved("status.controlPlane", "status.v1beta2.controlPlane"),
        Strict("status.workers"),
        Moved("status.workers", "status.v1beta2.workers"),
        Each("status.failureDomains", &[ZeroIsUnset("controlPlane")]),
        Recast("status.failureDomains", ByName),
    ],
)
.stashing();

const TEMPLATE: &[Step] = &[Moved("templateRef", "ref"), Recast("ref", TemplateRef)];

const NAMING: Step = Moved("naming", "namingStrategy");

const WORKER_CLASS: Step = Within(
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

const VARIABLE: &[Step] =
    &[Moved("deprecatedV1Beta1Metadata", "metadata"), Within("schema.openAPIV3Schema", &VARIABLE_SCHEMA)];

static VARIABLE_SCHEMA: [Step; 12] = [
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

const PATCH: &[Step] = &[
    Moved("external.generatePatchesExtension", "external.generateExtension"),
    Moved("external.validateTopologyExtension", "external.validateExtension"),
    Each(
        "definitions",
        &[
            With("selector.apiVersion", || json!({"maxLength": 512, "pattern": null})),
            With("selector.kind", || json!({"maxLength": 256, "pattern": null})),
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
                Strict("kubernetesVersions"),
                Strict("upgrade"),
            ],
        ),
        CONDITIONS,
        Each(
            "status.variables",
            &[
                ZeroIsUnset("definitionsConflict"),
                Always("definitionsConflict", False),
                Each("definitions", VARIABLE),
            ],
        ),
    ],
)
.stashing();
