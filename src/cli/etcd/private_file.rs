//! A new file that only its owner can read, and that gets its name only once it is complete.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use tempfile::NamedTempFile;

pub(super) struct PrivateFile {
    path: PathBuf,
    partial: NamedTempFile,
    progress: ProgressBar,
}

impl PrivateFile {
    /// An existing file is never replaced, since it may be the last good snapshot.
    pub(super) fn create(path: &Path) -> Result<Self> {
        ensure!(path.symlink_metadata().is_err(), "{} exists already", path.display());
        let path = std::path::absolute(path)?;
        let partial = NamedTempFile::with_prefix_in(".partial-", path.parent().unwrap_or(&path));
        let partial = partial.with_context(|| format!("creating {}", path.display()))?;
        Ok(Self { path, partial, progress: ProgressBar::hidden() })
    }

    /// The bar is shown only on a terminal.
    pub(super) fn show_progress(&mut self, size: u64) {
        let style =
            ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} at {bytes_per_sec}, {eta} left");
        self.progress =
            ProgressBar::new(size).with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
    }

    pub(super) fn finish(self) -> Result<()> {
        self.progress.finish_and_clear();
        self.partial.as_file().sync_all()?;
        self.partial
            .persist_noclobber(&self.path)
            .with_context(|| format!("creating {}", self.path.display()))?;
        Ok(())
    }
}

impl Write for PrivateFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.partial.write(bytes).inspect(|count| self.progress.inc(*count as u64))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.partial.flush()
    }
}
