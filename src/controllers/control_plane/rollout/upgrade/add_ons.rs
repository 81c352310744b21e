//! Updates the images of kube-proxy and CoreDNS.

use capstan_api::bootstrap::ClusterConfiguration;
use capstan_api::names::annotation;
use capstan_api::version::{self, Version};
use capstan_api::{Key, Kind, MetaExt, ObjectMeta};
use capstan_runtime::{Wait, WaitingFor, Write};
use capstan_workload::SYSTEM_NAMESPACE;
use serde::Serialize;
use serde_json::Value;

use super::{edit, find};
use crate::control_plane::observed::FetchedObjects;

/// Each add-on's container has the same name as its DaemonSet or Deployment.
const ADD_ONS: [(Kind, &str); 2] = [
    (Kind::new("apps", "v1", "DaemonSet", "daemonsets"), "kube-proxy"),
    (Kind::new("apps", "v1", "Deployment", "deployments"), "coredns"),
];
/// The Kubernetes project's own repositories, in which CoreDNS's image is under the path `coredns/`.
const DEFAULT_REPOSITORIES: [&str; 2] = ["registry.k8s.io", "k8s.gcr.io"];

/// No CoreDNS release since this one has removed a setting that kubeadm's Corefile uses.
const OLDEST_COREDNS_WITHOUT_MIGRATION: Version = Version::new(1, 8, 0);

/// In the order of [`ADD_ONS`]. The JSON of this type is the input of a stored digest, so its shape must not change.
#[derive(Serialize)]
pub(super) struct Images([Image; 2]);

/// A field that is `None` keeps the value that the running image has.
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
        // An image tag cannot contain the plus sign that starts a version's build metadata.
        let proxy = Image { repository: shared.clone(), tag: Some(version.replace('+', "_")) };
        let repository = trimmed(&dns.image_repository).or(shared).map(|given| {
            if DEFAULT_REPOSITORIES.contains(&&*given) { format!("{given}/coredns") } else { given }
        });
        let dns = Image { repository, tag: dns.image_tag.clone() };
        Self([(annotation::SKIP_KUBE_PROXY, proxy), (annotation::SKIP_COREDNS, dns)].map(|(skip, image)| {
            if control_plane.annotation(skip).is_some() { Image::default() } else { image }
        }))
    }

    /// An add-on that the cluster lacks was left out on purpose, and is not installed. If CoreDNS's image is refused,
    /// `writes` still has the update of kube-proxy.
    pub(super) fn update(&self, fetched: &FetchedObjects, writes: &mut Vec<Write>) -> Result<(), Wait> {
        for ((kind, name), image) in ADD_ONS.iter().zip(&self.0) {
            let Some(live) = find(fetched, kind, name) else { continue };
            let mut desired = live.clone();
            let containers =
                desired.pointer_mut("/spec/template/spec/containers").and_then(Value::as_array_mut);
            let Some(container) = containers.into_iter().flatten().find(|it| it["name"] == *name) else {
                continue;
            };
            let Some(current) = container["image"].as_str() else { continue };
            if *name == "coredns" {
                image.check_corefile(current)?;
            }
            container["image"] = image.applied_to(current).into();
            writes.extend(edit(kind, live, &desired));
        }
        Ok(())
    }
}

impl Image {
    /// Refuses a change of version that could need a migration of the Corefile. CoreDNS does not start with a setting
    /// that it does not know, and then no name in the cluster resolves.
    fn check_corefile(&self, current: &str) -> Result<(), Wait> {
        let release = |tag: &str| version::parse(tag.split(['-', '_', '@']).next()?);
        let running = current.rsplit('/').next().and_then(|last| release(last.split_once(':')?.1));
        let Some((running, desired)) = running.zip(self.tag.as_deref().and_then(release)) else {
            return Ok(());
        };
        let oldest = OLDEST_COREDNS_WITHOUT_MIGRATION;
        if running == desired || (running >= oldest && desired >= oldest) {
            return Ok(());
        }
        let message = format!(
            "dns.imageTag: CoreDNS stays at {running} and does not move to {desired}, because Capstan does not migrate \
             the Corefile to or from a release before {oldest}. Correct the tag, or edit the Corefile and the \
             Deployment's image yourself"
        );
        Err(Wait::new(WaitingFor::ValidSpec, message))
    }

    /// The image `current`, with this repository and tag. A digest would override a new tag, so it is kept only if the
    /// tag stays the same.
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
