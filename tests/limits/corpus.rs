//! The limits, against what real classes need.

mod conformance {
    use std::fs;
    use std::time::Duration;

    use capstan_api::contract::{Contract, ProviderKind, Template};
    use capstan_api::{Cluster, ClusterClass, Kind, TemplateRef, conversion};
    use capstan_limits::{Budget, weight};
    use capstan_topology::{
        ClassTemplate, ClusterBlueprint, ExistingUnit, MissingLists, UnitRole, variables,
    };
    use serde_json::Value;

    use crate::support::corpus::corpus;

    /// The steps and the bytes that one reconcile takes to build the Cluster's objects.
    fn cost(objects: &[Value], class: &ClusterClass, cluster: &Cluster) -> Option<(usize, usize)> {
        let provider = |name: &str| ProviderKind {
            kind: Kind { name: name.to_owned().into(), ..Kind::new("example.com", "v1", "", "") },
            contract: Contract::V1Beta2,
        };
        let read = |(_, reference): (_, &TemplateRef)| {
            let is_named =
                |it: &&Value| it["kind"] == *reference.kind && it["metadata"]["name"] == *reference.name;
            Some(ClassTemplate {
                reference: reference.clone(),
                object: provider(&reference.kind).read(objects.iter().find(is_named)?).unwrap(),
                instance: Some(provider(Template::instance_kind(&reference.kind))),
            })
        };
        let templates: Vec<ClassTemplate> = class.spec.templates().into_iter().filter_map(read).collect();
        let budget = Budget::for_reconcile("corpus", Duration::MAX);
        let bytes = budget.sync_scope(|| {
            let topology = variables::resolve(&class.spec, cluster.spec.topology.as_ref()?, None).ok()?;
            let blueprint = ClusterBlueprint {
                cluster,
                topology: &topology,
                class,
                templates: &templates,
                missing_lists: MissingLists::Create,
                renderings: Default::default(),
            };
            let build = |role| blueprint.build(role, &topology.version, &ExistingUnit::default(), &[]).ok();
            let units =
                UnitRole::all(class, &topology).ok()?.into_iter().map(|role| Some(build(role)?.weight()));
            units.sum::<Option<usize>>()
        });
        assert_eq!(budget.exceeded(), None);
        // Each object is also read as it is stored.
        let read: usize = templates.iter().map(|it| weight::of_value(&it.object.fields.0)).sum();
        Some((budget.used().0, 2 * bytes? + read))
    }

    #[tokio::test(flavor = "multi_thread")]
    #[ignore = "needs the corpus"]
    async fn real_classes_need_a_small_part_of_each_limit() {
        let entries = |folder| fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
        let (mut built, mut spec, mut checks, mut steps, mut bytes) = (0, 0, 0, 0, 0);
        for file in entries(corpus("templates")).flat_map(entries) {
            let objects: Vec<Value> =
                serde_saphyr::from_multiple(&fs::read_to_string(&file).unwrap()).unwrap();
            let current = |kind: &'static str| {
                let of_kind = objects.iter().filter(move |it| it["kind"] == kind);
                of_kind.filter_map(|it| {
                    conversion::convert(it.clone(), "cluster.x-k8s.io/v1beta2", &|_, _| String::new()).ok()
                })
            };
            for json in current("ClusterClass") {
                spec = spec.max(weight::of_value(&json["spec"]));
                let class: ClusterClass = serde_json::from_value(json.clone()).unwrap();
                let budget = Budget::for_reconcile("corpus", Duration::MAX);
                budget.sync_scope(|| variables::check_definitions(&class.spec.variables));
                checks = checks.max(budget.used().0);
                drop(budget);
                for cluster in current("Cluster").map(|it| serde_json::from_value(it.clone()).unwrap()) {
                    let Some(cost) = cost(&objects, &class, &cluster) else { continue };
                    (built, steps, bytes) = (built + 1, steps.max(cost.0), bytes.max(cost.1));
                }
            }
        }
        println!("{built} topologies: at most {steps} steps and {} KiB", bytes >> 10);
        println!("classes: a spec of at most {} KiB, and {checks} steps to check its variables", spec >> 10);
        assert!(built >= 20);
        assert!(10 * spec < weight::MAX_SPEC_BYTES && 100 * steps.max(checks) < capstan_limits::MAX_STEPS);
        assert!(50 * bytes < capstan_limits::MAX_BYTES);
    }
}
