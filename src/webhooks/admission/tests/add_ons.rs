//! ClusterResourceSets and their Bindings, IPAM's kinds, and ExtensionConfigs.

use capstan_api::Key;

use super::*;

const SET: &str = "ClusterResourceSet";
const ADDRESS: &str = "IPAddress";
const EXTENSION: &str = "ExtensionConfig";

#[test]
fn a_set_applies_once_by_default_and_keeps_its_selector_and_strategy() {
    for (edit, strategy) in
        [("", "ApplyOnce"), ("spec.strategy: ''", "ApplyOnce"), ("spec.strategy: Reconcile", "Reconcile")]
    {
        assert_eq!(defaulted(SET, &edited(&valid(SET), edit), &Value::Null)["spec"]["strategy"], strategy);
    }
    assert_creations(
        SET,
        &[
            ("", &[]),
            ("spec.clusterSelector: {}", &["spec.clusterSelector: must not be empty"]),
            ("spec.clusterSelector: {matchLabels: {}}", &["spec.clusterSelector: must not be empty"]),
            ("spec.clusterSelector: {matchExpressions: [{key: a, operator: Exists}]}", &[]),
            (
                "spec.clusterSelector: {matchExpressions: [{key: a, operator: In}]}",
                &["spec.clusterSelector: is not valid"],
            ),
            (
                "spec.clusterSelector.matchLabels.cni: 'a b'",
                &["spec.clusterSelector.matchLabels[cni]: is not a label value"],
            ),
        ],
    );
    assert_updates(
        SET,
        &[
            ("", "spec.resources: [{kind: Secret, name: b}]", &[]),
            ("", "spec.strategy: Reconcile", &[]),
            ("spec.strategy: ApplyOnce", "spec.strategy: Reconcile", &["spec.strategy: cannot be changed"]),
            ("spec.strategy: Reconcile", "spec.strategy: null", &["spec.strategy: cannot be changed"]),
            ("", "spec.clusterSelector.matchLabels.cni: b", &["spec.clusterSelector: cannot be changed"]),
        ],
    );
    assert_updates(
        "ClusterResourceSetBinding",
        &[
            ("", "spec.bindings: [{clusterResourceSetName: a}]", &[]),
            ("", "spec.clusterName: other", &["spec.clusterName: cannot be changed"]),
        ],
    );
}

#[test]
fn an_address_is_well_formed_and_never_changes() {
    let (bad_address, bad_prefix) =
        (&["spec.address: is not an IP"][..], &["spec.prefix: must be from 0 to"][..]);
    assert_creations(
        ADDRESS,
        &[
            ("spec.prefix: 32, spec.gateway: 192.0.2.254", &[]),
            ("spec.prefix: 33", bad_prefix),
            ("spec.prefix: -1", bad_prefix),
            ("spec.address: '2001:db8::1', spec.prefix: 128", &[]),
            ("spec.address: '::ffff:192.0.2.1', spec.prefix: 120", &[]),
            ("spec.address: '2001:db8::1', spec.gateway: 'fe80::1%eth0'", &[]),
            ("spec.address: 'fe80::1%'", bad_address),
            ("spec.address: '192.0.2.1%eth0'", bad_address),
            ("spec.address: 192.0.2.1/24", bad_address),
            ("spec.address: 192.0.2.01", bad_address),
            ("spec.gateway: router", &["spec.gateway: is not an IP"]),
        ],
    );
    let fixed = &["spec: cannot be changed"][..];
    assert_updates(ADDRESS, &[("", "metadata.labels.a: b", &[]), ("", "spec.prefix: 25", fixed)]);
    assert_updates(
        "IPAddressClaim",
        &[("", "metadata.labels.a: b", &[]), ("", "spec.poolRef.name: b", fixed)],
    );
}

#[test]
fn a_new_address_comes_from_the_pool_that_its_claim_names() {
    let address = edited(&valid(ADDRESS), "metadata.namespace: home");
    assert_eq!(needed(ADDRESS, &address, &Value::Null).claim, Some(Key::new("home", "demo")));
    assert_eq!(needed(ADDRESS, &address, &address), ObjectsToRead::default());
    let differs = &["spec.poolRef: differs from the poolRef of the claim"][..];
    for (edit, expected) in
        [("", &[][..]), ("spec.poolRef.name: b", differs), ("spec.poolRef.kind: B", differs)]
    {
        let related = Ok(RelatedObjects {
            claim: Some(edited(&valid("IPAddressClaim"), edit)),
            ..RelatedObjects::default()
        });
        assert_problems(&problems_given(ADDRESS, &address, &Value::Null, &related), expected, edit);
    }
}

#[test]
fn an_extension_is_defaulted_and_checked() {
    let spec = &defaulted(EXTENSION, &valid(EXTENSION), &Value::Null)["spec"];
    assert_eq!(
        (&spec["namespaceSelector"], &spec["clientConfig"]["service"]["port"]),
        (&json!({}), &json!(443))
    );
    let bad_url = Some("spec.clientConfig.url: is not an https URL");
    for (edit, fault) in [
        ("", None),
        ("metadata.name: a.b", Some("metadata.name: is not a DNS label")),
        ("spec.clientConfig: {caBundle: YQ==}", Some("spec.clientConfig: set url or service")),
        ("spec.clientConfig.url: 'https://example.com'", Some("spec.clientConfig: has both")),
        ("spec.clientConfig: {url: 'HTTPS://a:SECRET@[2001:db8::1]:8443/a%20b?c=%'}", None),
        ("spec.clientConfig: {url: 'http://a:SECRET@example.com'}", bad_url),
        ("spec.clientConfig: {url: 'example.com'}", bad_url),
        ("spec.clientConfig: {url: 'https://example.com:port'}", bad_url),
        ("spec.clientConfig: {url: 'https://exa mple.com'}", bad_url),
        ("spec.clientConfig.service.name: 1a", Some("spec.clientConfig.service.name: is not a Service's")),
        ("spec.clientConfig.service.namespace: A", Some("spec.clientConfig.service.namespace: is not a DNS")),
        ("spec.clientConfig.service.path: /hooks", None),
        ("spec.clientConfig.service.path: hooks", Some("spec.clientConfig.service.path: is not")),
        ("spec.clientConfig.service.path: '/%zz'", Some("spec.clientConfig.service.path: is not")),
        ("spec.clientConfig.service.port: 0", Some("spec.clientConfig.service.port: must be from 1")),
        (
            "spec.namespaceSelector.matchExpressions: [{key: a, operator: Is}]",
            Some("spec.namespaceSelector: is not"),
        ),
    ] {
        assert_creations(EXTENSION, &[(edit, fault.as_slice())]);
    }
}
