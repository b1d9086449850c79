//! The file that a recorder appends to, and its rotation.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, Read, Write};
use std::num::NonZeroUsize;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use crate::chunks::{MAGIC, SectionWriter};
use crate::parts;

const PRIVATE: u32 = 0o600;

#[derive(Clone, Copy, Debug)]
pub struct Rotation {
    /// A file that has reached this size is moved aside.
    pub bytes: u64,
    /// How many of those stay. By default all do.
    pub keep: Option<NonZeroUsize>,
}

pub(crate) struct Output {
    path: PathBuf,
    rotation: Rotation,
    /// `None` after a rotation that failed halfway.
    file: Option<File>,
    section: Option<SectionWriter>,
}

impl Output {
    pub(crate) fn open(path: &Path, rotation: Rotation) -> io::Result<Self> {
        Ok(Self { path: path.to_owned(), rotation, file: Some(open(path)?), section: None })
    }

    pub(crate) fn is_full(&self) -> bool {
        let metadata = self.file.as_ref().and_then(|file| file.metadata().ok());
        metadata.is_some_and(|it| it.is_file() && it.len() >= self.rotation.bytes)
    }

    /// Appends whole records, as the start of a section if they `begin` one.
    pub(crate) fn write(&mut self, records: &[u8], begin: bool) -> io::Result<()> {
        let mut bytes = Vec::new();
        let mut section = match self.section.take().filter(|_| !begin) {
            Some(section) => section,
            None if begin => {
                if self.is_full() {
                    self.rotate()?;
                }
                SectionWriter::begin(&mut bytes)?
            }
            None => return Err(io::Error::other("the records before these were lost")),
        };
        section.chunk(records, &mut bytes)?;
        let file = match &mut self.file {
            Some(file) => file,
            closed => closed.insert(open(&self.path)?),
        };
        let before = file.metadata()?.len();
        // On a full disk each try would otherwise leave another stump.
        file.write_all(&bytes).inspect_err(|_| file.set_len(before).unwrap_or_default())?;
        self.section = Some(section);
        Ok(())
    }

    pub(crate) fn sync(&self) -> io::Result<()> {
        match &self.file {
            Some(file) if file.metadata()?.is_file() => file.sync_data(),
            _ => Ok(()),
        }
    }

    fn rotate(&mut self) -> io::Result<()> {
        let earlier = parts::list(&self.path)?;
        let number = earlier.last().map_or(1, |(number, _)| number.saturating_add(1));
        fs::rename(&self.path, parts::name(&self.path, number))?;
        self.file = None;
        let surplus = self.rotation.keep.map_or(0, |keep| (earlier.len() + 1).saturating_sub(keep.get()));
        earlier[..surplus].iter().try_for_each(|(_, part)| fs::remove_file(part))
    }
}

fn open(path: &Path) -> io::Result<File> {
    let is_pipe_or_device = path.metadata().is_ok_and(|it| !it.is_file());
    let file = File::options().read(!is_pipe_or_device).append(true).create(true).mode(PRIVATE).open(path)?;
    if is_pipe_or_device {
        return Ok(file);
    }
    if let Err(TryLockError::WouldBlock) = file.try_lock() {
        return Err(io::Error::other("another process is recording to it"));
    }
    let mut start = Vec::new();
    (&file).take(MAGIC.len() as u64).read_to_end(&mut start)?;
    if !MAGIC.starts_with(&start) {
        return Err(io::Error::other("it exists and is not a capture, so it is left as it is"));
    }
    // Such a stump would hide that the file is a capture, and holds nothing.
    if start.len() < MAGIC.len() {
        file.set_len(0)?;
    }
    if file.metadata()?.permissions().mode() & 0o077 != 0 {
        file.set_permissions(Permissions::from_mode(PRIVATE))?;
    }
    Ok(file)
}
