//! Table tests of `plan`. Certificates have names, and a CA bundle is written as a list of names.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use capstan_api::pki::KeyPair;
use capstan_api::{Key, Timestamp};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use serde_json::{Value, json};

use super::Timing;
use super::configuration::{KINDS, WebhookConfiguration};
use super::issued::{Certificate, IssuedCertificate, LIFETIME, decode, encode};
use super::plan::{Action, MAX_OLD_AUTHORITIES, Snapshot, next_action};

struct World {
    service: Key,
    now: Timestamp,
    issued: Vec<(&'static str, IssuedCertificate)>,
}

impl World {
    fn new() -> Self {
        let (service, now) = (Key::new("system", "hooks"), Timestamp::from_second(1_800_000_000).unwrap());
        let aged = |percent| IssuedCertificate::generate(&service, now - LIFETIME * percent / 100).unwrap();
        let (new, old) = (aged(0), aged(74));

        // As from cert-manager's self-signed issuer: the certificate is its own CA.
        let key =
            rcgen::KeyPair::generate_rsa_for(&rcgen::PKCS_RSA_SHA256, rcgen::RsaKeySize::_2048).unwrap();
        let mut params = rcgen::CertificateParams::new(["hooks.system.svc".to_owned()]).unwrap();
        params.is_ca = rcgen::IsCa::ExplicitNoCa;
        let certificate = params.self_signed(&key).unwrap().pem();
        let authorities = decode(certificate.as_bytes());

        let issued = vec![
            ("due", aged(76)),
            ("expired", aged(101)),
            ("misnamed", IssuedCertificate::generate(&Key::new("elsewhere", "hooks"), now).unwrap()),
            (
                "wrong-key",
                IssuedCertificate {
                    pair: KeyPair { key: old.pair.key.clone(), ..new.pair.clone() },
                    ..new.clone()
                },
            ),
            ("wrong-ca", IssuedCertificate { authorities: old.authorities.clone(), ..new.clone() }),
            ("no-ca", IssuedCertificate { authorities: Vec::new(), ..new.clone() }),
            (
                "cert-manager",
                IssuedCertificate { pair: KeyPair { certificate, key: key.serialize_pem() }, authorities },
            ),
        ];
        Self { service, now, issued: [vec![("new", new), ("old", old)], issued].concat() }
    }

    fn get(&self, name: &str) -> Option<&IssuedCertificate> {
        (name != "-").then(|| &self.issued.iter().find(|(known, _)| *known == name).unwrap().1)
    }

    fn secret(&self, name: &str) -> Option<Secret> {
        let write = self.get(name)?.write(&self.service, None).unwrap();
        Some(serde_json::from_value(write.body().unwrap().clone()).unwrap())
    }

    fn webhook(&self, bundle: &[Certificate]) -> Value {
        let service = json!({"namespace": self.service.namespace, "name": self.service.name});
        json!({"clientConfig": {"service": service, "caBundle": BASE64_STANDARD.encode(encode(bundle))}})
    }

    /// `;` separates configurations, `,` webhooks and `+` CAs. `-` is an empty bundle.
    fn configurations(&self, text: &str) -> Vec<WebhookConfiguration> {
        let webhook = |bundle: &str| {
            let known = bundle.split('+').filter_map(|name| self.get(name));
            self.webhook(&known.flat_map(|issued| issued.authorities.clone()).collect::<Vec<_>>())
        };
        text.split_terminator(';').map(|each| configuration(each.split(',').map(webhook).collect())).collect()
    }

    fn step(
        &self,
        secret: Option<&Secret>,
        configurations: &[WebhookConfiguration],
        served: &str,
        seconds: u64,
    ) -> Action {
        let (served, unchanged_for) = (self.get(served), Duration::from_secs(seconds));
        let snapshot =
            Snapshot { service: &self.service, configurations, secret, served, unchanged_for, now: self.now };
        next_action(&snapshot, Timing::default())
    }

    fn describe(&self, step: Action) -> String {
        let name = |ca: &Certificate| {
            self.issued.iter().find(|(_, known)| known.authorities.contains(ca)).unwrap().0
        };
        let bundles = |webhooks: Value| {
            let names = |bundle: Vec<Certificate>| bundle.iter().map(name).collect::<Vec<_>>().join("+");
            configuration(webhooks).bundles(&self.service).map(names).collect::<Vec<_>>().join(",")
        };
        match step {
            Action::Issue => "issue".to_owned(),
            Action::Wait => "rest".to_owned(),
            Action::Serve(issued) => format!("serve {}", name(&issued.authorities[0])),
            Action::Publish(writes) => {
                let each = writes.iter().map(|write| bundles(write.body().unwrap()["webhooks"].clone()));
                format!("publish {}", each.collect::<Vec<_>>().join(";"))
            }
        }
    }
}

fn configuration(webhooks: Value) -> WebhookConfiguration {
    let [kind, _] = KINDS;
    WebhookConfiguration::parse(kind, &json!({"metadata": {"name": "a"}, "webhooks": webhooks}).to_string())
        .unwrap()
}

#[test]
fn each_state_has_its_next_step() {
    let world = World::new();
    // The Secret, the bundles, what is served, seconds without change, and the step.
    for (case, secret, bundles, served, seconds, expected) in [
        ("first start", "-", "-;-", "-", 0, "issue"),
        ("injection precedes serving", "new", "-,-;-", "-", 0, "publish new,new;new"),
        ("one injection is not enough", "new", "new;-", "-", 0, "publish new"),
        ("injected", "new", "new;new", "-", 0, "serve new"),
        ("no configuration yet", "new", "", "-", 0, "serve new"),
        ("converged", "new", "new;new", "new", 9999, "rest"),
        ("not yet due", "old", "old;old", "old", 9999, "rest"),
        ("due", "due", "due;due", "due", 0, "issue"),
        ("both CAs come first", "new", "due;due", "due", 9999, "publish new+due;new+due"),
        ("API servers get time", "new", "new+due;new+due", "due", 29, "rest"),
        ("then the switch", "new", "new+due;new+due", "due", 30, "serve new"),
        ("no drop before the switch", "new", "new+due;new+due", "due", 9999, "serve new"),
        ("other replicas get time", "new", "new+due;new+due", "new", 599, "rest"),
        ("the old CA goes last", "new", "new+due;new+due", "new", 600, "publish new;new"),
        ("a new replica keeps the others trusted", "new", "old;old", "-", 0, "publish new+old;new+old"),
        ("a new replica in mid-rotation", "new", "new+old;new+old", "-", 0, "serve new"),
        ("a replica that was left behind", "new", "new+old;new", "old", 0, "serve new"),
        ("an expired CA is not kept", "new", "expired;expired", "expired", 0, "publish new;new"),
        ("an expired certificate goes at once", "new", "new+expired", "expired", 0, "serve new"),
        ("recreated configuration", "new", "new;-", "new", 0, "publish new"),
        ("recreated in mid-rotation", "new", "new+old;-", "old", 0, "publish new+old"),
        ("added webhook", "new", "new,-;new", "new", 0, "publish new,new"),
        ("deleted Secret", "-", "old;old", "old", 0, "issue"),
        ("expired", "expired", "expired", "-", 0, "issue"),
        ("for another Service", "misnamed", "misnamed", "-", 0, "issue"),
        ("damaged key", "wrong-key", "new", "new", 0, "issue"),
        ("damaged CA", "wrong-ca", "new", "new", 0, "issue"),
        ("missing CA", "no-ca", "new", "new", 0, "issue"),
        ("cert-manager's is taken over", "cert-manager", "cert-manager", "-", 0, "serve cert-manager"),
        ("and injected", "cert-manager", "-", "-", 0, "publish cert-manager"),
    ] {
        let step = world.step(world.secret(secret).as_ref(), &world.configurations(bundles), served, seconds);
        assert_eq!(world.describe(step), expected, "{case}");
    }
}

#[test]
fn a_secret_with_any_field_cut_short_or_missing_is_replaced_and_one_from_windows_is_not() {
    let world = World::new();
    for field in ["tls.crt", "tls.key", "ca.crt"] {
        let whole = String::from_utf8(world.secret("new").unwrap().data.unwrap()[field].0.clone()).unwrap();
        for (text, expected) in [
            (None, "issue"),
            (Some(whole[..whole.len() / 2].to_owned()), "issue"),
            (Some(format!("\u{feff}{}", whole.replace('\n', "\r\n"))), "rest"),
        ] {
            let mut secret = world.secret("new").unwrap();
            let data = secret.data.as_mut().unwrap();
            data.remove(field);
            data.extend(text.map(|text| (field.to_owned(), ByteString(text.into_bytes()))));
            let step = world.step(Some(&secret), &world.configurations("new"), "new", 0);
            assert_eq!(world.describe(step), expected, "{field}");
        }
    }
}

#[test]
fn injection_changes_only_the_bundles_of_our_service_and_bounds_them() {
    let world = World::new();
    let many =
        (0..20).flat_map(|_| IssuedCertificate::generate(&world.service, world.now).unwrap().authorities);
    let mut ours = world.webhook(&many.collect::<Vec<_>>());
    ours["fieldFromTheFuture"] = true.into();
    let others = [
        json!({"clientConfig": {"url": "https://example.com"}}),
        json!({"clientConfig": {"service": {"namespace": "elsewhere", "name": "hooks"}}}),
    ];
    let live = configuration(json!([ours, others[0], others[1]]));
    let Action::Publish(writes) = world.step(world.secret("new").as_ref(), &[live], "-", 0) else { panic!() };
    let sent = &writes[0].body().unwrap()["webhooks"];
    assert_eq!((&sent[0]["fieldFromTheFuture"], [&sent[1], &sent[2]]), (&json!(true), others.each_ref()));
    let bundle = configuration(sent.clone()).bundles(&world.service).next().unwrap();
    assert_eq!(bundle.len(), 1 + MAX_OLD_AUTHORITIES);
}
