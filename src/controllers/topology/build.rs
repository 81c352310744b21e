//! Builds the desired objects of a topology's units. It makes the requests that `capstan_topology` cannot: dry runs, and
//! calls to Runtime Extensions.

use capstan_api::MetaExt;
use capstan_api::cluster_class::ExternalPatch;
use capstan_api::hooks::Hook;
use capstan_extensions::{Extensions, Handler};
use capstan_limits::weight;
use capstan_topology::{
    BuildError, ClusterBlueprint, Comparison, Draft, ExistingUnit, GeneratedPatches, NAMING_ROUNDS, Unit,
    UnitNames, UnitRole,
};
use serde::de::IgnoredAny;
use serde_json::Value;

use super::comparison;
use super::error::TopologyError;
use super::reader::Reader;

pub(super) struct UnitToBuild<'a> {
    pub role: UnitRole<'a>,
    pub existing: &'a ExistingUnit,
    pub version: &'a str,
    /// Whether the unit is waiting for its turn in an upgrade, in which case no template is replaced.
    pub is_waiting: bool,
}

pub(super) struct Builder<'a> {
    pub reader: &'a Reader<'a>,
    pub blueprint: &'a ClusterBlueprint<'a>,
    pub extensions: &'a Extensions,
}

impl<'a> Builder<'a> {
    /// Returns the units in the same order.
    pub(super) async fn build(&self, units: &[UnitToBuild<'a>]) -> Result<Vec<Unit>, TopologyError> {
        if self.blueprint.class.spec.external_patches().next().is_some() {
            return self.build_together(units).await;
        }
        let mut built = Vec::new();
        for unit in units {
            let build = |comparisons: &[Comparison]| {
                self.blueprint.build(unit.role, unit.version, unit.existing, comparisons)
            };
            let finished = self.with_comparisons(unit, &mut Vec::new(), build).await?;
            capstan_limits::reserve(finished.weight()).await?;
            built.push(finished);
        }
        Ok(built)
    }

    /// Repeats `attempt`, with a dry run for each template that it needs to have compared.
    async fn with_comparisons<T>(
        &self,
        unit: &UnitToBuild<'_>,
        comparisons: &mut Vec<Comparison>,
        mut attempt: impl FnMut(&[Comparison]) -> Result<T, BuildError>,
    ) -> Result<T, TopologyError> {
        loop {
            // A patch's Go template can run for a long time before it reaches its limit, and must not delay the
            // reconciles of other Clusters.
            let has_patches = !self.blueprint.class.spec.patches.is_empty();
            match if has_patches {
                capstan_limits::blocking(|| attempt(comparisons))
            } else {
                attempt(comparisons)
            } {
                Ok(result) => return Ok(result),
                Err(BuildError::Invalid(message)) => return Err(message.into()),
                Err(BuildError::NeedsComparison(desired)) => {
                    let live =
                        self.reader.change((*desired).clone()).await?.live.filter(|_| !unit.is_waiting);
                    comparisons.push(comparison::compare(self.reader.view, *desired, live.as_ref()).await?);
                }
            }
        }
    }

    /// An extension is sent the templates of all units at once. So here all units go through each round of
    /// [`ClusterBlueprint::build`] together.
    async fn build_together(&self, units: &[UnitToBuild<'a>]) -> Result<Vec<Unit>, TopologyError> {
        let blueprint = self.blueprint;
        let names = units.iter().map(|unit| UnitNames::of(blueprint, unit.role, unit.existing));
        let mut names: Vec<UnitNames> = names.collect::<Result<_, _>>()?;
        let mut comparisons: Vec<Vec<Comparison>> = vec![Vec::new(); units.len()];
        let mut reserved: Vec<usize> = vec![0; units.len()];
        for _ in 0..NAMING_ROUNDS {
            let mut drafts: Vec<Draft<'a>> = Vec::new();
            for (index, unit) in units.iter().enumerate() {
                let draft = blueprint.draft(unit.role, unit.version, &names[index])?;
                reserve_for(&draft, &mut reserved[index]).await?;
                drafts.push(draft);
            }
            self.patch(&mut drafts, &mut reserved).await?;
            let validations = self.validations(&mut drafts).await?;
            let (mut built, mut is_settled) = (Vec::new(), true);
            for (index, (unit, draft)) in units.iter().zip(drafts).enumerate() {
                let (mut rendered, names) = (blueprint.render(draft, unit.existing)?, &mut names[index]);
                let settle = |known: &[Comparison]| {
                    blueprint.settle_names(unit.role, &mut rendered, names, unit.existing, known)
                };
                is_settled &= self.with_comparisons(unit, &mut comparisons[index], settle).await?;
                built.push(rendered);
            }
            if is_settled {
                for (handler, request) in validations {
                    self.extensions.ask::<IgnoredAny>(self.reader.view, &handler, &request).await?;
                }
                return Ok(built);
            }
        }
        Err("The patches make a template depend on its own name, or differ at each call".to_owned().into())
    }

    /// Applies the inline and the external patches, in the class's order.
    async fn patch(&self, drafts: &mut [Draft<'a>], reserved: &mut [usize]) -> Result<(), TopologyError> {
        let all = &self.blueprint.class.spec.patches;
        for patches in all.chunk_by(|a, b| a.external.is_none() && b.external.is_none()) {
            let Some(external) = &patches[0].external else {
                for (draft, reserved) in drafts.iter_mut().zip(&mut *reserved) {
                    capstan_limits::blocking(|| self.blueprint.patch_inline(draft, patches))?;
                    reserve_for(draft, reserved).await?;
                }
                continue;
            };
            let Some(name) = &external.generate_patches_extension else { continue };
            let handler = self.handler(Hook::GeneratePatches, name, external).await?;
            let request = self.blueprint.patches_request(&patches[0].name, drafts)?;
            let answered =
                self.extensions.ask::<GeneratedPatches>(self.reader.view, &handler, &request).await?;
            capstan_limits::blocking(|| answered.reply.apply_to(drafts))
                .map_err(|problem| answered.reject(&problem))?;
            for (draft, reserved) in drafts.iter().zip(&mut *reserved) {
                reserve_for(draft, reserved).await?;
            }
        }
        Ok(())
    }

    /// The class's ValidateTopology handlers, each with its request.
    async fn validations(&self, drafts: &mut [Draft<'a>]) -> Result<Vec<(Handler, Value)>, TopologyError> {
        let mut validations = Vec::new();
        for (patch, external) in self.blueprint.class.spec.external_patches() {
            if let Some(name) = &external.validate_topology_extension {
                let request = self.blueprint.validation_request(patch, drafts)?;
                capstan_limits::reserve(weight::of_value(&request)).await?;
                validations.push((self.handler(Hook::ValidateTopology, name, external).await?, request));
            }
        }
        Ok(validations)
    }

    async fn handler(&self, hook: Hook, name: &str, patch: &ExternalPatch) -> Result<Handler, TopologyError> {
        let namespace = self.blueprint.cluster.metadata.key().namespace;
        Ok(self
            .extensions
            .named_handler(self.reader.view, hook, name, &namespace)
            .await?
            .with_settings(&patch.settings))
    }
}

/// Counts a draft, and its copy in a request, towards the reconcile's memory. `reserved` is how much has been
/// counted already.
async fn reserve_for(draft: &Draft<'_>, reserved: &mut usize) -> Result<(), TopologyError> {
    let needed = 2 * draft.weight();
    capstan_limits::reserve(needed.saturating_sub(*reserved)).await?;
    *reserved = needed.max(*reserved);
    Ok(())
}
