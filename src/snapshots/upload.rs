//! Writes a snapshot to the bucket as it comes from etcd. One part is in memory at a time.

use std::io::Write;

use aws_lc_rs::digest::{self, SHA256};
use capstan_api::Time;
use capstan_runtime::LeaseFence;
use capstan_workload::etcd::SnapshotSource;
use data_encoding::HEXLOWER;
use flate2::Compression;
use flate2::write::GzEncoder;
use futures::{Stream, TryStreamExt};
use k8s_openapi::api::core::v1::Secret;
use object_store::{MultipartUpload, ObjectStoreExt};

use crate::manifest::{DataKey, Private};
use crate::{Bucket, Details, Failure, Manifest, Reason, SnapshotName};

/// The smallest that S3 allows.
const PART_BYTES: usize = 5 << 20;
/// Room for what the compressor adds after a part is full, so that the buffer is not doubled for it.
const OVERFLOW_BYTES: usize = 256 << 10;

impl Bucket {
    /// `chunks` must fail, and not end, unless it has given a whole snapshot. `secrets` are stored with it.
    pub async fn upload(
        &self,
        name: SnapshotName,
        source: SnapshotSource,
        chunks: impl Stream<Item = anyhow::Result<Vec<u8>>>,
        secrets: Vec<Secret>,
        fence: &LeaseFence,
    ) -> Result<Details, Failure> {
        let result = self.write(name, source, chunks, secrets, fence).await;
        // Every attempt that fails at its end would otherwise leave a whole copy. The first failure is the one to report.
        if result.as_ref().is_err_and(|failure| failure.reason != Reason::StoreUnreachable) {
            _ = self.delete(name, fence).await;
        }
        result
    }

    async fn write(
        &self,
        name: SnapshotName,
        source: SnapshotSource,
        chunks: impl Stream<Item = anyhow::Result<Vec<u8>>>,
        secrets: Vec<Secret>,
        fence: &LeaseFence,
    ) -> Result<Details, Failure> {
        let upload = self.explain(self.objects.put_multipart(&self.data_path(name)).await)?;
        let mut data = Data {
            bucket: self,
            upload: Some(upload),
            key: DataKey::generate(),
            digest: digest::Context::new(&SHA256),
            size: 0,
        };
        let mut compressor =
            GzEncoder::new(Vec::with_capacity(PART_BYTES + OVERFLOW_BYTES), Compression::fast());
        let mut chunks = std::pin::pin!(chunks);
        while let Some(chunk) = chunks.try_next().await.map_err(Failure::of_etcd)? {
            compressor.write_all(&chunk).map_err(internal)?;
            while compressor.get_ref().len() >= PART_BYTES {
                let overflow = compressor.get_mut().split_off(PART_BYTES);
                data.add(std::mem::replace(compressor.get_mut(), overflow)).await?;
                compressor.get_mut().reserve_exact(PART_BYTES + OVERFLOW_BYTES);
            }
            // A fast etcd never makes this task wait, and reconciles run on the same threads.
            tokio::task::yield_now().await;
        }
        // Some stores want every part but the last to have the same size, and the last to be no larger.
        let mut rest = compressor.finish().map_err(internal)?;
        while !rest.is_empty() {
            let overflow = rest.split_off(PART_BYTES.min(rest.len()));
            data.add(std::mem::replace(&mut rest, overflow)).await?;
        }
        data.complete().await?;
        if self.explain(self.objects.head(&self.data_path(name)).await)?.size != data.size {
            return Err(Failure::new(
                Reason::StoreRefused,
                "The store has not kept all that was written to it",
            ));
        }

        let SnapshotSource {
            cluster_id,
            kubernetes_version,
            etcd_version,
            revision,
            size,
            is_full,
            endpoint,
        } = source;
        let details = Details {
            name: name.to_string(),
            cluster: self.cluster.to_string(),
            cluster_id,
            taken_at: Time(name.taken_at),
            kubernetes_version,
            etcd_version,
            revision,
            size,
            is_full,
            endpoint,
            stored_size: data.size,
            stored_sha256: HEXLOWER.encode(data.digest.clone().finish().as_ref()),
        };
        let manifest = Manifest { details, private: Private { data_key: data.key.clone(), secrets } };
        let sealed = manifest.seal(&self.keys).map_err(internal)?;
        fence.check().map_err(|wait| internal(wait.message))?;
        self.explain(self.objects.put(&self.manifest_path(name), sealed.into()).await)?;
        // To read it back shows that the credentials and the key would do for a restore.
        Ok(self.manifest(name).await?.details)
    }
}

fn internal(cause: impl std::fmt::Display) -> Failure {
    Failure::new(Reason::Unreadable, format!("The snapshot cannot be written: {cause}"))
}

/// The data object while it is being written. Each request is signed with its hash, which the store checks.
struct Data<'a> {
    bucket: &'a Bucket,
    /// `None` once it is complete.
    upload: Option<Box<dyn MultipartUpload>>,
    key: DataKey,
    digest: digest::Context,
    size: u64,
}

impl Data<'_> {
    async fn add(&mut self, mut part: Vec<u8>) -> Result<(), Failure> {
        let Some(upload) = &mut self.upload else { return Ok(()) };
        self.key.apply(self.size, &mut part).map_err(internal)?;
        self.digest.update(&part);
        self.size += part.len() as u64;
        self.bucket.explain(upload.put_part(part.into()).await)
    }

    async fn complete(&mut self) -> Result<(), Failure> {
        if let Some(upload) = &mut self.upload {
            self.bucket.explain(upload.complete().await)?;
        }
        self.upload = None;
        Ok(())
    }
}

impl Drop for Data<'_> {
    /// The store would otherwise keep the parts of an upload that has failed or been cancelled, and charge for them.
    fn drop(&mut self) {
        if let (Some(mut upload), Ok(runtime)) = (self.upload.take(), tokio::runtime::Handle::try_current()) {
            runtime.spawn(async move { upload.abort().await });
        }
    }
}
