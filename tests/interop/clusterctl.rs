//! The real clusterctl, with a Capstan that Helm installed or that it installs itself.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use capstan_api::names::annotation::MIGRATED_GENERATION;
use serde_json::Value;

use super::checks::changes;
use super::fleet::{Census, Fleet, NAMESPACE};
use super::site::{CRDS, REPLACED, Site};
use super::{differences, items, repository, text};
use crate::support::eventually;

const WITH_SCRIPTED: [&str; 4] = [REPLACED[0], REPLACED[1], REPLACED[2], "infrastructure-scripted"];

/// The resource version of each object that Helm installed.
fn installed(site: &Site) -> String {
    for kind in capstan_api::conversion::kinds() {
        let crd = format!("crd/{}.{}", kind.plural, kind.group);
        let generation = site.kubectl(&format!("get {crd} -o jsonpath={{.metadata.generation}}"));
        let recorded = MIGRATED_GENERATION.replace('.', "\\.");
        site.kubectl(&format!("wait {crd} --for=jsonpath={{.metadata.annotations.{recorded}}}={generation}"));
    }
    let kinds = "crd,deployment,service,serviceaccount,clusterrolebinding,mutatingwebhookconfiguration,validatingwebhookconfiguration";
    let columns = "custom-columns=:kind,:metadata.name,:metadata.resourceVersion";
    site.kubectl(&format!("get {kinds} -A -l cluster.x-k8s.io/provider=cluster-api -o {columns}"))
}

/// Nothing may be lost, added or changed on the way, apart from UIDs.
fn assert_moves(from: (&Site, &Fleet), to: (&Site, &Fleet)) {
    let anonymous = |mut census: Census| {
        census.values_mut().for_each(|object| object["metadata"]["uid"] = Value::Null);
        census
    };
    let (before, earlier) = (anonymous(from.1.census()), to.1.writes.list().len());
    let target = to.0.cluster.kubeconfig.display();
    from.0.clusterctl(&format!("move --namespace {NAMESPACE} --to-kubeconfig {target}"));
    assert_eq!(from.1.test.names("Machine"), [""; 0]);
    to.1.converge();
    let changes = changes(&before, &anonymous(to.1.census()));
    assert!(changes.is_empty(), "{}", changes.join("\n"));
    to.1.assert_no_birth_or_death(earlier);
    println!("moved {} objects", before.len());
}

#[test]
#[ignore = "needs upstream's programs"]
fn it_adds_a_provider_to_capstan_moves_a_fleet_there_reads_it_and_moves_it_back() {
    // Its configuration names upstream's files for the core provider, as the default one does.
    let target = Site::start_with_lasting_tokens();
    let capstan = target.install_capstan("");
    target.await_inventory(&REPLACED);
    let before = installed(&target);
    target.clusterctl("init --infrastructure scripted");
    target.await_inventory(&WITH_SCRIPTED);
    assert_eq!(installed(&target), before);

    let source = Site::start_with_lasting_tokens();
    let upstream = source.install_upstream();
    let (here, there) = (Fleet::build(&source), Fleet::at(&target, &source));
    // clusterctl leaves behind what names a deleted owner, and the garbage collector takes 30 s to notice a new kind.
    eventually(|| {
        let has_shim = |object: &Value| object["metadata"]["ownerReferences"].to_string().contains("-shim");
        let lagging = here.census().into_iter().find(|(_, object)| has_shim(object));
        lagging.map_or(Ok(()), |(title, _)| Err(format!("{title} to lose its temporary owner")))
    });
    assert_moves((&source, &here), (&target, &there));

    for cluster in ["plain", "classy"] {
        let tree = target.clusterctl(&format!("describe cluster {cluster} -n {NAMESPACE} --grouping=false"));
        println!("{tree}");
        for kind in ["Cluster", "MachineDeployment", "Machine"] {
            let mut members = there.test.list(kind);
            members.retain(|it| text(&it["metadata"]["name"]).starts_with(cluster));
            assert!(!members.is_empty(), "{cluster} has no {kind}");
            for member in members {
                let title = format!("{kind} {NAMESPACE}/{} ", text(&member["metadata"]["name"]));
                let is_shown = |line: &str| line.replace(',', " ").contains(&title) && line.contains("True");
                assert!(tree.lines().any(is_shown), "{title}");
            }
        }
        let secret = there.test.get(&format!("Secret/{cluster}-kubeconfig"));
        let printed = target.clusterctl(&format!("get kubeconfig {cluster} -n {NAMESPACE}"));
        assert_eq!(
            printed.trim().as_bytes(),
            BASE64_STANDARD.decode(text(&secret["data"]["value"])).unwrap()
        );
    }

    there.assert_scales(&["classy"], 3);
    assert_moves((&target, &there), (&source, &here));
    capstan.stop();
    upstream.stop();
}

#[test]
#[ignore = "needs upstream's programs"]
fn it_installs_and_upgrades_capstan_from_our_release_files() {
    let mut site = Site::start_with_lasting_tokens();
    site.configuration = repository::capstan(&site.cluster);
    site.clusterctl("init --infrastructure scripted");
    let schemas = |crd: &Value| {
        Value::from_iter(items(&crd["spec"]["versions"]).iter().map(|version| version["schema"].clone()))
    };
    for file in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/crds")).unwrap() {
        let ours: Value = serde_saphyr::from_str(&fs::read_to_string(file.unwrap().path()).unwrap()).unwrap();
        let name = text(&ours["metadata"]["name"]);
        let installed = site.cluster.get(&format!("{CRDS}/{name}")).unwrap();
        assert_eq!(differences(name, &schemas(&ours), &schemas(&installed)), [""; 0]);
    }
    let capstan = site.run_capstan();
    let fleet = Fleet::build(&site);
    site.await_inventory(&WITH_SCRIPTED);
    let plan = site.clusterctl("upgrade plan");
    assert_eq!(plan.matches("Already up to date").count(), WITH_SCRIPTED.len(), "{plan}");

    let capstan = fleet.assert_harmless("upgrade", || {
        let home = site.namespace("capi-system");
        let uid = || home.get("Deployment/capi-controller-manager")["metadata"]["uid"].take();
        let old = uid();
        capstan.stop();
        site.clusterctl(&format!("upgrade apply --core cluster-api:{}", repository::VERSION));
        assert_ne!(uid(), old);
        site.run_capstan()
    });
    site.await_inventory(&WITH_SCRIPTED);
    capstan.stop();
}
