//! Reads the whole snapshot in the background, before any host is touched.

use std::sync::Arc;
use std::time::Duration;

use capstan_api::MetaExt;
use capstan_api::fleet::{EtcdRestore, EtcdSnapshotPolicy};
use capstan_bootstrap::restore::Source;
use capstan_fleet::snapshots;
use capstan_runtime::{Background, ReconcileError, View};
use capstan_snapshots::{Bucket, Details, Failure, Reason, SnapshotName};
use k8s_openapi::api::core::v1::Secret;

use crate::etcd_snapshot::Limits;

/// How long the old hosts may take to be destroyed, and the new one to boot.
const URL_LIFETIME: Duration = Duration::from_hours(24);

pub(super) struct Verified {
    pub details: Details,
    /// The cluster's CAs and its ServiceAccount key, as they were then.
    pub keys: Vec<Secret>,
    pub source: Source,
}

/// Starts the verification if that is still to do. Its end triggers a reconcile.
pub(super) async fn observe(
    view: &View,
    request: &EtcdRestore,
    limits: &Arc<Limits>,
) -> Result<Option<Arc<Result<Verified, Failure>>>, ReconcileError> {
    let task = view.memo::<Background<Result<Verified, Failure>>>(&request.metadata.uid());
    task.subscribe(view);
    if task.progress().is_due() {
        let (inputs, limits) = (Inputs::read(view, request).await?, limits.clone());
        let namespace = request.metadata.key().namespace;
        task.start(async move {
            let _slot = limits.acquire(&namespace).await;
            Ok((limits.in_time(async { inputs?.verify().await }).await, URL_LIFETIME))
        });
    }
    Ok(task.progress().last.clone().transpose()?)
}

struct Inputs {
    name: SnapshotName,
    bucket: Bucket,
    /// The same bucket, at the endpoint that the new host is to use.
    bucket_for_host: Bucket,
    store_ca: String,
}

impl Inputs {
    async fn read(view: &View, request: &EtcdRestore) -> Result<Result<Self, Failure>, ReconcileError> {
        let key = request.metadata.key();
        let missing = |kind: &str, name: &str| Ok(Err(invalid(format!("{kind} {name} does not exist"))));
        let Some(policy) = view.get::<EtcdSnapshotPolicy>(&key.sibling(&request.spec.policy_name)).await?
        else {
            return missing("EtcdSnapshotPolicy", &request.spec.policy_name);
        };
        let mut secrets: Vec<Secret> = Vec::new();
        for name in [&policy.spec.store.credentials_secret_name, &policy.spec.encryption_secret_name] {
            // A failure is final, so it must not rest on a cache that has yet to see a correction.
            let Some(secret) = view.live(&key.sibling(name)).await? else { return missing("Secret", name) };
            secrets.push(secret);
        }
        Ok(Self::new(request, &policy, &secrets[0], &secrets[1]))
    }

    fn new(
        request: &EtcdRestore,
        policy: &EtcdSnapshotPolicy,
        credentials: &Secret,
        key: &Secret,
    ) -> Result<Self, Failure> {
        let cluster = request.metadata.key().sibling(&request.spec.cluster_name);
        let open = |endpoint: &str| {
            let mut spec = policy.spec.clone();
            endpoint.clone_into(&mut spec.store.endpoint);
            match snapshots::parse(&spec).err().iter().flatten().next() {
                Some(problem) => {
                    Err(invalid(format!("The policy or spec.hostEndpoint is invalid: {problem}")))
                }
                None => Bucket::open(&spec.store, &cluster, credentials, key),
            }
        };
        let endpoint = &policy.spec.store.endpoint;
        Ok(Self {
            name: request
                .spec
                .snapshot
                .parse()
                .map_err(|problem| Failure::new(Reason::Unreadable, format!("spec.snapshot: {problem}")))?,
            bucket: open(endpoint)?,
            bucket_for_host: open(request.spec.host_endpoint.as_ref().unwrap_or(endpoint))?,
            store_ca: Bucket::authorities(credentials).unwrap_or_default(),
        })
    }

    async fn verify(self) -> Result<Verified, Failure> {
        let manifest = self.bucket.manifest(self.name).await?;
        self.bucket.verify(&manifest).await?;
        let source = Source {
            url: self.bucket_for_host.presign(self.name, URL_LIFETIME).await?,
            sha256: manifest.details.stored_sha256.clone(),
            key: manifest.data_key().to_owned(),
            store_ca: self.store_ca,
            revision: manifest.details.revision,
            has_new_endpoint: false,
        };
        Ok(Verified { keys: manifest.secrets().to_vec(), details: manifest.details, source })
    }
}

fn invalid(message: String) -> Failure {
    Failure::new(Reason::InvalidPolicy, message)
}
