//! A capture's earlier parts, which lie beside it as `NAME.part000001` and so on.

use std::io;
use std::path::{Path, PathBuf};

/// What a part's name may have gained since it was written.
const COMPRESSED: [&str; 2] = ["gz", "zst"];

pub(crate) fn name(capture: &Path, number: u64) -> PathBuf {
    capture.with_added_extension(format!("part{number:06}"))
}

/// Oldest first, with their numbers.
pub(crate) fn list(capture: &Path) -> io::Result<Vec<(u64, PathBuf)>> {
    let folder = capture.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let mut parts = Vec::new();
    for entry in folder.read_dir()? {
        let path = capture.with_file_name(entry?.file_name());
        let is_compressed = path.extension().is_some_and(|it| COMPRESSED.iter().any(|&known| it == known));
        let plain = if is_compressed { path.with_extension("") } else { path.clone() };
        let number = plain.extension().and_then(|it| it.to_str()?.strip_prefix("part")?.parse().ok());
        parts.extend(number.filter(|&number| name(capture, number) == plain).map(|number| (number, path)));
    }
    // A part that is being compressed is there twice, and the plain one is whole.
    parts.sort();
    parts.dedup_by_key(|(number, _)| *number);
    Ok(parts)
}
