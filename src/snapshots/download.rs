//! Reads a snapshot back into the file that etcd restores.

use std::io::Write;

use aws_lc_rs::digest::{self, SHA256};
use data_encoding::HEXLOWER;
use flate2::write::GzDecoder;
use object_store::ObjectStoreExt;

use crate::bucket::unreadable;
use crate::transport::MAX_REPLY_BYTES;
use crate::{Bucket, Manifest, SnapshotName};

impl Bucket {
    /// What was written to `file` is known to be the snapshot only if this succeeds.
    pub async fn download(&self, manifest: &Manifest, file: impl Write) -> anyhow::Result<()> {
        let (details, key) = (&manifest.details, &manifest.private.data_key);
        let name: SnapshotName = details.name.parse().map_err(anyhow::Error::msg)?;
        let (path, corrupted) =
            (self.data_path(name), || unreadable(name, "is corrupted: its data does not match its hash"));
        let size = match self.objects.head(&path).await {
            Err(object_store::Error::NotFound { .. }) => {
                return Err(unreadable(name, "has lost its data").into());
            }
            found => self.explain(found)?.size,
        };
        if size != details.stored_size {
            return Err(unreadable(
                name,
                &format!("is corrupted: it has {size} bytes of {}", details.stored_size),
            )
            .into());
        }
        let (mut decompressor, mut digest) = (GzDecoder::new(file), digest::Context::new(&SHA256));
        let mut written: std::io::Result<()> = Ok(());
        for offset in (0..size).step_by(MAX_REPLY_BYTES) {
            let range = offset..size.min(offset + MAX_REPLY_BYTES as u64);
            let mut bytes = Vec::from(self.explain(self.objects.get_range(&path, range).await)?);
            digest.update(&bytes);
            key.apply(offset, &mut bytes)?;
            written = written.and_then(|()| decompressor.write_all(&bytes));
        }
        // A write fails both for a full disk and for corrupted data, and only the hash tells the two apart.
        if HEXLOWER.encode(digest.finish().as_ref()) != details.stored_sha256 {
            return Err(corrupted().into());
        }
        written?;
        Ok(decompressor.finish()?.flush()?)
    }
}
