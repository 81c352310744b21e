//! The images of kube-proxy and CoreDNS.

use capstan_api::bootstrap::ClusterConfiguration;
use capstan_api::names::annotation;
use capstan_api::version::{self, Version};
use capstan_api::{Key, Kind, MetaExt, ObjectMeta};
use capstan_runtime::{Wait, WaitingFor, Write};
use capstan_workload::SYSTEM_NAMESPACE;
use serde::Serialize;
use serde_json::Value;

use super::{edit, find};
use crate::control_plane::observed::Stored;

/// Each has a container of its own name.
const ADD_ONS: [(Kind, &str); 2] = [
    (Kind::new("apps", "v1", "DaemonSet", "daemonsets"), "kube-proxy"),
    (Kind::new("apps", "v1", "Deployment", "deployments"), "coredns"),
];
/// Kubernetes' own, where CoreDNS has a folder.
const DEFAULT_REPOSITORIES: [&str; 2] = ["registry.k8s.io", "k8s.gcr.io"];

/// No release since this one has removed a setting of kubeadm's Corefile.
const OLDEST_COREDNS_WITHOUT_MIGRATION: Version = Version::new(1, 8, 0);

/// In the order of [`ADD_ONS`].
#[derive(Serialize)]
pub(super) struct Images([Image; 2]);

/// What is unset stays as it is.
#[derive(Default, Serialize)]
struct Image {
    repository: Option<String>,
    tag: Option<String>,
}

pub(super) fn reads() -> [(Kind, Key); 2] {
    ADD_ONS.map(|(kind, name)| (kind, Key::new(SYSTEM_NAMESPACE, name)))
}

impl Images {
    pub(super) fn of(
        configuration: &ClusterConfiguration,
        version: &str,
        control_plane: &ObjectMeta,
    ) -> Self {
        let trimmed = |given: &Option<String>| Some(given.as_ref()?.trim_end_matches('/').to_owned());
        let (shared, dns) = (trimmed(&configuration.image_repository), &configuration.dns);
        // A tag cannot hold the plus sign of a version's build.
        let proxy = Image { repository: shared.clone(), tag: Some(version.replace('+', "_")) };
        let repository = trimmed(&dns.image_repository).or(shared).map(|given| {
            match DEFAULT_REPOSITORIES.contains(&&*given) {
                true => format!("{given}/coredns"),
                false => given,
            }
        });
        let dns = Image { repository, tag: dns.image_tag.clone() };
        Self([(annotation::SKIP_KUBE_PROXY, proxy), (annotation::SKIP_COREDNS, dns)].map(|(skip, image)| {
            if control_plane.annotation(skip).is_some() { Image::default() } else { image }
        }))
    }

    /// An add-on that the cluster lacks was left out on purpose. If CoreDNS's image is refused, `writes` still has
    /// kube-proxy's.
    pub(super) fn update(&self, stored: &Stored, writes: &mut Vec<Write>) -> Result<(), Wait> {
        for ((kind, name), image) in ADD_ONS.iter().zip(&self.0) {
            let Some(live) = find(stored, kind, name) else { continue };
            let mut wanted = live.clone();
            let containers =
                wanted.pointer_mut("/spec/template/spec/containers").and_then(Value::as_array_mut);
            let Some(container) = containers.into_iter().flatten().find(|it| it["name"] == *name) else {
                continue;
            };
            let Some(current) = container["image"].as_str() else { continue };
            if *name == "coredns" {
                image.check_corefile(current)?;
            }
            container["image"] = image.applied_to(current).into();
            writes.extend(edit(kind, live, &wanted));
        }
        Ok(())
    }
}

impl Image {
    /// CoreDNS does not start with a setting that it does not know, and then no name resolves.
    fn check_corefile(&self, current: &str) -> Result<(), Wait> {
        let release = |tag: &str| version::parse(tag.split(['-', '_', '@']).next()?);
        let running = current.rsplit('/').next().and_then(|last| release(last.split_once(':')?.1));
        let Some((running, wanted)) = running.zip(self.tag.as_deref().and_then(release)) else {
            return Ok(());
        };
        let oldest = OLDEST_COREDNS_WITHOUT_MIGRATION;
        if running == wanted || (running >= oldest && wanted >= oldest) {
            return Ok(());
        }
        let message = format!(
            "dns.imageTag: CoreDNS stays at {running} and does not move to {wanted}, because Capstan does not migrate \
             the Corefile to or from a release before {oldest}. Correct the tag, or edit the Corefile and the \
             Deployment's image yourself"
        );
        Err(Wait::new(WaitingFor::ValidSpec, message))
    }

    /// A digest would override a new tag, so it stays only beside the old one.
    fn applied_to(&self, current: &str) -> String {
        let (named, digest) = current.split_at(current.find('@').unwrap_or(current.len()));
        let (repository, last) =
            named.rsplit_once('/').map_or((None, named), |(head, last)| (Some(head), last));
        let (name, tag) = last.split_once(':').map_or((last, None), |(name, tag)| (name, Some(tag)));
        let digest = if self.tag.is_none() || self.tag.as_deref() == tag { digest } else { "" };
        let repository = self.repository.as_deref().or(repository).map(|given| format!("{given}/"));
        let tag = self.tag.as_deref().or(tag).map(|tag| format!(":{tag}"));
        format!("{}{name}{}{digest}", repository.unwrap_or_default(), tag.unwrap_or_default())
    }
}
