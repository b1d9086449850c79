//! A capture's earlier parts, which lie beside it as `NAME.000001` and so on.

use std::io;
use std::path::{Path, PathBuf};

const DIGITS: usize = 6;

pub(crate) fn name(capture: &Path, number: u64) -> PathBuf {
    capture.with_added_extension(format!("{number:0DIGITS$}"))
}

/// Oldest first, with their numbers.
pub(crate) fn list(capture: &Path) -> io::Result<Vec<(u64, PathBuf)>> {
    let folder = capture.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let mut parts = Vec::new();
    for entry in folder.read_dir()? {
        let file = entry?.file_name();
        let number = Path::new(&file).extension().and_then(|digits| digits.to_str()?.parse().ok());
        let part = number.map(|number| (number, name(capture, number)));
        parts.extend(part.filter(|(_, path)| path.file_name() == Some(&file)));
    }
    parts.sort();
    Ok(parts)
}
