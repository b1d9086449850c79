//! The file that a report is written to, whole or not at all.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

pub(in crate::simulate) struct Destination(PathBuf);

impl Destination {
    /// Fails before the simulation if the report could not be written after it.
    pub(in crate::simulate) fn check(path: &Path, trace: Option<&Path>) -> Result<Self> {
        let real = path.canonicalize().ok();
        ensure!(
            real.is_none() || real != trace.and_then(|it| it.canonicalize().ok()),
            "{path:?} is the trace"
        );
        // The report is renamed into place, which would replace a device, or a link that leads to no file.
        let is_new = path.symlink_metadata().is_err();
        ensure!(is_new || real.as_ref().is_some_and(|real| real.is_file()), "{path:?} is not a file");
        let destination = Self(real.unwrap_or_else(|| path.into()));
        destination.draft().map(|_| destination)
    }

    fn draft(&self) -> Result<NamedTempFile> {
        let folder = self.0.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."));
        ensure!(folder.is_dir(), "there is no folder {folder:?}");
        let draft =
            tempfile::Builder::new().permissions(PermissionsExt::from_mode(0o666)).tempfile_in(folder);
        draft.map_err(|error| std::io::Error::from(error.kind())).with_context(|| format!("{:?}", self.0))
    }

    pub(in crate::simulate) fn write(&self, page: &str) -> Result<()> {
        let mut draft = self.draft()?;
        draft.write_all(page.as_bytes())?;
        Ok(draft.persist(&self.0).map(drop)?)
    }
}
