//! Finds what a topology is built from: its ClusterClass as it is now, or what a RolloutPlan has admitted it to.

use std::borrow::Cow;
use std::sync::Arc;

use capstan_api::cluster_class::ClusterClassSpec;
use capstan_api::conditions::ObservedAt;
use capstan_api::fleet::{Admission, ClassRevision, ClusterRecord};
use capstan_api::topology::Topology;
use capstan_api::{ClusterClass, Key, MetaExt, Timestamp};
use capstan_fleet::admitted;
use capstan_fleet::waves::{PlanState, Settings};
use capstan_runtime::{Wait, WaitingFor, Write};
use capstan_topology::variables;

use super::error::TopologyError;
use super::state::{Admitted, Inputs, Lookahead};
use super::status::{CLASS_MISSING, NOT_ADMITTED, REVISION_MISSING, UNREADABLE};
use crate::cluster_class;
use crate::shared::class_revision;

pub(super) struct Source {
    /// If the class has variables from a Runtime Extension, its status lists them for its present spec.
    pub class: Arc<ClusterClass>,
    /// Has the templates, unless they are read from the API server.
    pub revision: Option<Arc<ClassRevision>>,
    /// The topology to build, with the defaults of its variables.
    pub topology: Topology,
    /// The Cluster's `spec.topology` as it should be stored. It differs from the declared one only by defaults.
    pub declared: Topology,
    pub admitted: Option<Admitted>,
}

pub(super) async fn read(inputs: &Inputs<'_>, declared: &Topology) -> Result<Source, TopologyError> {
    let Inputs { cluster, restrictions, .. } = *inputs;
    let key = cluster.class_key().unwrap_or_else(|| Key::new("", ""));
    // To fall back on the class itself would give the Cluster a change ahead of its wave.
    if let Some(wait) = &restrictions.unreadable {
        return Err(TopologyError::new(UNREADABLE, wait.clone()));
    }
    if let Some((record, admission)) = restrictions.record.as_ref().zip(restrictions.admission(cluster)) {
        return from_admission(inputs, &key, declared, record, admission).await;
    }
    // An inherited Cluster is admitted after its take-over check, which has to compare it with something.
    if restrictions.leftover_record.is_some()
        || (restrictions.is_plan_in_force() && !cluster.is_take_over_held())
    {
        let wait = Wait::new(
            WaitingFor::Permission,
            "Waiting for the RolloutPlan to choose a revision of the class",
        );
        return Err(TopologyError { is_pending: true, ..TopologyError::new(NOT_ADMITTED, wait) });
    }
    let class = read_class(inputs, &key).await?;
    let topology = resolve(with_definitions(&class)?.as_ref(), declared)?;
    Ok(Source { class, revision: None, declared: topology.clone(), topology, admitted: None })
}

async fn from_admission(
    inputs: &Inputs<'_>,
    key: &Key,
    declared: &Topology,
    record: &ClusterRecord,
    admission: &Admission,
) -> Result<Source, TopologyError> {
    let name = &admission.revision;
    let revision = inputs.view.get::<ClassRevision>(&key.sibling(name)).await;
    let revision = revision.map_err(|wait| TopologyError::new(UNREADABLE, wait))?.ok_or_else(|| {
        let message = format!(
            "ClassRevision {name} does not exist: restore it, or delete ClusterRecord {} to take the present class",
            record.metadata.name()
        );
        TopologyError::new(REVISION_MISSING, Wait::new(WaitingFor::ValidSpec, message))
    })?;
    let class = Arc::new(class_revision::class(&revision, key));
    let definitions = with_definitions(&class)?;
    let present = class_revision::of_class(inputs.view, key).await;
    let is_version_waiting = declared.version != admission.topology.version;
    let is_change_waiting =
        is_version_waiting || !present.is_ok_and(|present| present.metadata.name() == name);
    let (plan, now) = (inputs.restrictions.plan.as_deref(), inputs.view.now());
    let known = |topology: Topology| admitted::with_variables_of(&definitions.variables, topology);
    let frozen =
        |declared: &Topology| known(admitted::while_waiting(declared, &admission.topology, &class.spec));

    // A commit may edit the class and the variables together, and its writes arrive in any order.
    let is_edited = variables::with_defaults(&definitions, &frozen(declared))
        != variables::with_defaults(&definitions, &known(declared.clone()));
    let settling = plan.filter(|_| is_edited && !is_change_waiting).and_then(|plan| {
        let seen = admission.variables_edited_at.clone().filter(|seen| seen.0 <= now);
        let since = seen.unwrap_or_else(|| ObservedAt::new(&record.metadata, now).time());
        let until = since.0.checked_add(Settings::of(&plan.spec).settle).unwrap_or(Timestamp::MAX);
        (now < until).then_some((since, until))
    });
    let is_waiting = is_change_waiting || settling.is_some();

    // The defaults of a revision that may yet be reverted must not stay behind in the Cluster.
    let is_stable =
        plan.and_then(|it| PlanState::of(&it.metadata)).is_none_or(|it| it.stable_revision == *name);
    let stored = if is_stable && !is_waiting {
        variables::with_defaults(&definitions, declared)
    } else {
        declared.clone()
    };
    let mut given = if is_waiting { frozen(declared) } else { known(stored.clone()) };
    // A new group may have overrides that only a later revision accepts. It must not stop the other groups.
    if is_waiting && resolve(&definitions, &given).is_err() {
        given = frozen(&admitted::without_new_groups(declared, &admission.topology));
    }
    let topology = resolve(&definitions, &given)?;

    // The admission follows what is built, for the next change that has to wait. Without a plan there will be none.
    let (variables_edited_at, settles_at) = settling.unzip();
    let mut updated = record.clone();
    updated.spec.admission = (plan.is_some() || is_waiting).then(|| Admission {
        topology: admitted::to_store(&given),
        variables_edited_at,
        ..admission.clone()
    });
    let admitted = Admitted {
        built_from: class_revision::built_from(name, &topology.version),
        is_waiting,
        is_version_waiting,
        settles_at,
        record_update: Write::edit(record, &updated),
    };
    Ok(Source { class, revision: Some(revision), topology, declared: stored, admitted: Some(admitted) })
}

async fn read_class(inputs: &Inputs<'_>, key: &Key) -> Result<Arc<ClusterClass>, TopologyError> {
    let unusable = |reason: WaitingFor, problem: &str| {
        TopologyError::new(CLASS_MISSING, Wait::new(reason, format!("ClusterClass {key} {problem}")))
    };
    let class = inputs.view.get::<ClusterClass>(key).await?;
    let mut class = class.ok_or_else(|| unusable(WaitingFor::ValidSpec, "does not exist"))?;
    if !class.spec.discovers_variables() {
        return Ok(class);
    }
    // The class may be one that `capstan plan` has edited, and that no controller has seen.
    if inputs.lookahead == Lookahead::FinalState {
        class =
            Arc::new(cluster_class::with_discovered_variables(inputs.view, inputs.extensions, &class).await?);
    }
    let is_pending = class.status.observed_generation != class.metadata.generation;
    class
        .variable_definitions()
        .map_err(|problem| TopologyError { is_pending, ..unusable(WaitingFor::Extension, &problem) })?;
    Ok(class)
}

/// A spec whose variables include those that Runtime Extensions define.
fn with_definitions(class: &ClusterClass) -> Result<Cow<'_, ClusterClassSpec>, String> {
    if !class.spec.discovers_variables() {
        return Ok(Cow::Borrowed(&class.spec));
    }
    Ok(Cow::Owned(ClusterClassSpec {
        variables: class.variable_definitions()?,
        ..ClusterClassSpec::default()
    }))
}

fn resolve(class: &ClusterClassSpec, topology: &Topology) -> Result<Topology, String> {
    variables::resolve(class, topology, None)
        .map_err(|errors| errors.iter().take(5).map(ToString::to_string).collect::<Vec<String>>().join("; "))
}
