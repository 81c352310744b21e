//! Reads a snapshot back, to check it or to make the file that etcd restores.

use std::io::Write;

use aws_lc_rs::digest::{self, SHA256};
use data_encoding::HEXLOWER;
use flate2::write::GzDecoder;
use object_store::ObjectStoreExt;

use crate::bucket::unreadable;
use crate::transport::MAX_REPLY_BYTES;
use crate::{Bucket, Failure, Manifest, Reason, SnapshotName};

impl Bucket {
    /// What was written to `file` is known to be the snapshot only if this succeeds.
    pub async fn download(&self, manifest: &Manifest, file: impl Write) -> anyhow::Result<()> {
        let (mut decompressor, mut written) = (GzDecoder::new(file), anyhow::Ok(()));
        let write = |offset: u64, mut bytes: Vec<u8>| {
            if written.is_ok() {
                let decrypted = manifest.private.data_key.apply(offset, &mut bytes);
                written = decrypted.and_then(|()| Ok(decompressor.write_all(&bytes)?));
            }
        };
        // A write fails both for a full disk and for corrupted data, and only the hash tells the two apart.
        self.read_data(manifest, write).await?;
        written?;
        Ok(decompressor.finish()?.flush()?)
    }

    /// Reads all of the data, and checks that it is as it was when the snapshot was taken.
    pub async fn verify(&self, manifest: &Manifest) -> Result<(), Failure> {
        self.read_data(manifest, |_, _| ()).await
    }

    /// `take` gets each piece with its offset.
    async fn read_data(
        &self,
        manifest: &Manifest,
        mut take: impl FnMut(u64, Vec<u8>),
    ) -> Result<(), Failure> {
        let details = &manifest.details;
        let name: SnapshotName =
            details.name.parse().map_err(|problem| Failure::new(Reason::Unreadable, problem))?;
        let path = self.data_path(name);
        let size = match self.objects.head(&path).await {
            Err(object_store::Error::NotFound { .. }) => return Err(unreadable(name, "has lost its data")),
            found => self.explain(found)?.size,
        };
        if size != details.stored_size {
            return Err(unreadable(
                name,
                &format!("is corrupted: it has {size} bytes of {}", details.stored_size),
            ));
        }
        let mut digest = digest::Context::new(&SHA256);
        for offset in (0..size).step_by(MAX_REPLY_BYTES) {
            let range = offset..size.min(offset + MAX_REPLY_BYTES as u64);
            let bytes = Vec::from(self.explain(self.objects.get_range(&path, range).await)?);
            digest.update(&bytes);
            take(offset, bytes);
        }
        if HEXLOWER.encode(digest.finish().as_ref()) != details.stored_sha256 {
            return Err(unreadable(name, "is corrupted: its data does not match its hash"));
        }
        Ok(())
    }
}
