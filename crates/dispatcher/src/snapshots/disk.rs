//! The folder that `--state-dir` names.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, BufReader, BufWriter, Seek};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use kvatlas_fleet::SnapshotError;
use parking_lot::Mutex;
use tracing::warn;

use crate::registry::Registry;

const SNAPSHOT: &str = "snapshot.kvatlas";
const UNFINISHED: &str = "snapshot.unfinished";
const LOCK: &str = "lock";

#[derive(Debug)]
pub(crate) struct StateDir {
    path: PathBuf,
    /// Keeps other processes out while it is open, and other threads while it is held.
    lock: Mutex<File>,
}

impl StateDir {
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        let lock = create_private(&path.join(LOCK))?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { path: path.to_owned(), lock: Mutex::new(lock) }),
            Err(TryLockError::WouldBlock) => Err(io::Error::other("another kvatlas is using it")),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }

    /// Gives the snapshot to `restore` if there is one and all of it is sound. Any other file is
    /// set aside, so that the next save does not destroy it.
    pub(crate) fn load<T>(
        &self,
        restore: impl FnOnce(BufReader<File>) -> Result<T, SnapshotError>,
    ) -> Option<T> {
        let path = self.path.join(SNAPSHOT);
        let outcome = match File::open(&path).map(BufReader::new) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return None,
            Err(error) => Err(error.into()),
            Ok(mut file) => {
                super::verify(&mut file).and_then(|()| Ok(file.rewind()?)).and_then(|()| restore(file))
            }
        };
        let cause = match outcome {
            Ok(restored) => return Some(restored),
            Err(error) => error.to_string(),
        };
        let stamp = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis();
        let aside = self.path.join(format!("snapshot.rejected-{stamp}"));
        match fs::rename(&path, &aside) {
            Ok(()) => warn!(?path, cause, ?aside, "cannot use the snapshot; set it aside and starting cold"),
            Err(error) => warn!(?path, cause, %error, "can neither use the snapshot nor set it aside"),
        }
        None
    }

    /// Replaces the snapshot in one step. After a failure the last one is still there.
    pub(crate) fn save(&self, registry: &Registry) -> io::Result<()> {
        let _only_writer = self.lock.lock();
        let unfinished = self.path.join(UNFINISHED);
        let write = || {
            let output = super::save(registry, BufWriter::new(create_private(&unfinished)?))?;
            output.into_inner()?.sync_all()?;
            fs::rename(&unfinished, self.path.join(SNAPSHOT))?;
            File::open(&self.path)?.sync_all()
        };
        write().map_err(|error| {
            fs::remove_file(&unfinished).unwrap_or_default();
            io::Error::new(
                error.kind(),
                format!("cannot save a snapshot in {}: {error}", self.path.display()),
            )
        })
    }
}

fn create_private(path: &Path) -> io::Result<File> {
    File::options().write(true).create(true).truncate(true).mode(0o600).open(path)
}
