//! The table in `verdicts.yaml`, sent through the API server to each side's webhooks.

use serde::Deserialize;
use serde_json::{Value, json};

use super::site::Site;
use super::{differences, text};

#[derive(Deserialize)]
struct Table {
    /// Exist before any case is tried.
    given: Vec<Value>,
    kinds: Vec<Cases>,
}

#[derive(Deserialize)]
struct Cases {
    base: Value,
    cases: Vec<Case>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Case {
    /// A merge patch of the base, which is then stored. With it the case is an update.
    from: Option<Value>,
    /// One of these is the merge patch that is tried.
    valid: Option<Value>,
    invalid: Option<Value>,
    /// Where docs/reference/differences.md says that upstream decides the other way.
    #[serde(default)]
    differs: bool,
}

/// What would be stored, or the refusal.
type ConditionState = Result<Value, String>;

fn patched(base: &Value, patch: &Value) -> Value {
    let mut object = base.clone();
    json_patch::merge(&mut object, patch);
    object
}

fn collection(object: &Value) -> String {
    let kind = text(&object["kind"]).to_lowercase();
    let scope = if kind == "extensionconfig" { "" } else { "/namespaces/default" };
    format!(
        "/apis/{}{scope}/{kind}{}",
        text(&object["apiVersion"]),
        if kind.ends_with("ss") { "es" } else { "s" }
    )
}

fn judge(site: &Site, table: &Table) -> Vec<ConditionState> {
    let send = |method, path: &str, object: &Value| {
        let r#type = if method == "POST" { "application/json" } else { "application/merge-patch+json" };
        let stored = site.cluster.request(method, path, r#type, object).map_err(|(_, message)| message)?;
        Ok(json!({"labels": stored["metadata"]["labels"], "spec": stored["spec"]}))
    };
    for object in &table.given {
        send("POST", &collection(object), object).unwrap();
    }
    // Upstream's webhooks read a class's variables from its status.
    site.kubectl("wait clusterclass/class --for=condition=VariablesReady");
    let cases = table.kinds.iter().flat_map(|kind| kind.cases.iter().map(|case| (&kind.base, case)));
    let verdicts = cases.enumerate().map(|(number, (base, case))| {
        let (name, path) = (format!("case-{number}"), collection(base));
        let base = patched(base, &json!({"metadata": {"name": name}}));
        let patch = case.valid.as_ref().or(case.invalid.as_ref()).unwrap();
        match &case.from {
            None => {
                send("POST", &format!("{path}?dryRun=All&fieldValidation=Strict"), &patched(&base, patch))
            }
            Some(from) => {
                send("POST", &path, &patched(&base, from)).unwrap();
                send("PATCH", &format!("{path}/{name}?dryRun=All&fieldValidation=Strict"), patch)
            }
        }
    });
    verdicts.collect()
}

#[test]
#[ignore = "needs Cluster API's programs"]
fn both_accept_refuse_and_default_alike() {
    let table: Table = serde_saphyr::from_str(include_str!("verdicts.yaml")).unwrap();
    let theirs = {
        let site = Site::start_with_extension_gates();
        let _upstream = site.install_upstream();
        judge(&site, &table)
    };
    let ours = {
        let site = Site::start();
        let _capstan = site.install_capstan_and_provider("");
        judge(&site, &table)
    };

    let mut found = Vec::new();
    let cases = table.kinds.iter().flat_map(|kind| kind.cases.iter().map(|case| (&kind.base["kind"], case)));
    for ((kind, case), (ours, theirs)) in cases.zip(ours.iter().zip(&theirs)) {
        let (is_valid, name) =
            (case.valid.is_some(), format!("{kind} {}", json!([case.from, case.valid, case.invalid])));
        if ours.is_ok() != is_valid || theirs.is_ok() != (is_valid != case.differs) {
            found.push(format!(
                "{name}\n  ours:   {:?}\n  theirs: {:?}",
                ours.as_ref().err(),
                theirs.as_ref().err()
            ));
        } else if let (Ok(ours), Ok(theirs)) = (ours, theirs) {
            found.extend(differences(&name, ours, theirs));
        }
    }
    println!("{} verdicts compared", ours.len());
    assert!(found.is_empty(), "{}", found.join("\n"));
}
