//! A model's files: from a folder, the Hugging Face cache, or the hub.
//!
//! The `hf-hub` crate would mark a file as absent at any 404, in a cache that engines share, and needs a writable one.

use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use reqwest::blocking::Client;

const MAX_FILE_BYTES: u64 = 256 << 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const DOWNLOAD_TIMEOUT: Duration = Duration::from_secs(300);

/// Why a model's files cannot be had.
#[derive(Clone, Debug, derive_more::Display)]
#[display("{cause}")]
pub struct LoadError {
    cause: String,
    pub(crate) kind: Obstacle,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Obstacle {
    /// The source is unknown, or has no files that can be used.
    Lasting,
    /// The source may be there, but is refused to us.
    Gated,
    /// The hub has not answered, or not well.
    Passing,
}

impl Obstacle {
    pub(crate) fn with(self, cause: impl ToString) -> LoadError {
        LoadError { cause: cause.to_string(), kind: self }
    }
}

pub(crate) enum Files {
    Folder(PathBuf),
    Hub(Repository),
}

impl Files {
    /// A folder, or `OWNER/NAME` with perhaps `@REVISION`.
    pub(crate) fn at(source: &str) -> Result<Self, LoadError> {
        if Path::new(source).is_dir() {
            return Ok(Self::Folder(source.into()));
        }
        let (name, revision) = source.split_once('@').unwrap_or((source, "main"));
        if name.split('/').count() > 2 || !name.split('/').chain([revision]).all(is_plain) {
            return Err(Obstacle::Lasting.with("it is neither a folder nor a Hugging Face name"));
        }
        Ok(Self::Hub(Repository::new(name, revision)))
    }

    /// `None` if the model has no such file.
    pub(crate) fn read(&mut self, file: &str) -> Result<Option<Vec<u8>>, LoadError> {
        let read = match self {
            Self::Folder(folder) => {
                read_if_there(&folder.join(file)).map_err(|error| Obstacle::Lasting.with(error))
            }
            Self::Hub(repository) => repository.read(file),
        };
        read.map_err(|error| error.kind.with(format!("cannot get {file}: {error}")))
    }

    /// Whether the weights come in Mistral's own form. On the hub, a small file that goes with them tells.
    pub(crate) fn has_mistral_weights(&mut self) -> Result<bool, LoadError> {
        let Self::Folder(folder) = self else { return Ok(self.read("params.json")?.is_some()) };
        let mut entries = folder.read_dir().into_iter().flatten().flatten();
        Ok(entries.any(|entry| entry.file_name().as_encoded_bytes().starts_with(b"consolidated")))
    }
}

/// Safe as a part of a path and of a URL.
fn is_plain(part: &str) -> bool {
    !part.is_empty()
        && !part.starts_with('.')
        && part.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_.".contains(&it))
}

fn read_if_there(path: &Path) -> io::Result<Option<Vec<u8>>> {
    match path.metadata() {
        Ok(it) if it.is_file() && it.len() <= MAX_FILE_BYTES => std::fs::read(path).map(Some),
        Ok(_) => Err(io::Error::other(format!("it is not a file of at most {MAX_FILE_BYTES} bytes"))),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_on(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}

fn home() -> PathBuf {
    let user_cache = || {
        variable("XDG_CACHE_HOME")
            .map_or(std::env::home_dir().unwrap_or_default().join(".cache"), PathBuf::from)
    };
    variable("HF_HOME").map_or_else(|| user_cache().join("huggingface"), PathBuf::from)
}

fn token() -> Option<String> {
    let file = || {
        std::fs::read_to_string(variable("HF_TOKEN_PATH").map_or(home().join("token"), PathBuf::from)).ok()
    };
    let token = variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN")).or_else(file)?;
    Some(token.trim().to_owned()).filter(|token| !token.is_empty() && !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN"))
}

pub(crate) struct Repository {
    name: String,
    revision: String,
    /// Laid out as `huggingface_hub` does it.
    cache: PathBuf,
    /// All files come from one. The cache's has precedence, since an engine that shares it uses that.
    commit: Option<String>,
}

impl Repository {
    fn new(name: &str, revision: &str) -> Self {
        let caches = variable("HF_HUB_CACHE").or_else(|| variable("HUGGINGFACE_HUB_CACHE"));
        let cache = caches
            .map_or(home().join("hub"), PathBuf::from)
            .join(format!("models--{}", name.replace('/', "--")));
        let noted =
            std::fs::read_to_string(cache.join("refs").join(revision)).unwrap_or_else(|_| revision.into());
        Self { name: name.into(), revision: revision.into(), cache, commit: as_commit(noted.trim()) }
    }

    fn place(&self, kind: &str, file: &str) -> Option<PathBuf> {
        Some(self.cache.join(kind).join(self.commit.as_ref()?).join(file))
    }

    fn read(&mut self, file: &str) -> Result<Option<Vec<u8>>, LoadError> {
        let cached = self.place("snapshots", file).and_then(|path| read_if_there(&path).ok()?);
        if cached.is_some() || self.place(".no_exist", file).is_some_and(|mark| mark.exists()) {
            return Ok(cached);
        }
        if is_on("HF_HUB_OFFLINE") || is_on("TRANSFORMERS_OFFLINE") {
            return self
                .commit
                .as_ref()
                .map(|_| None)
                .ok_or_else(|| Obstacle::Lasting.with("it is not cached, and HF_HUB_OFFLINE is set"));
        }
        self.download(file)
    }

    fn download(&mut self, file: &str) -> Result<Option<Vec<u8>>, LoadError> {
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let revision = self.commit.as_ref().unwrap_or(&self.revision);
        let url = format!("{}/{}/resolve/{revision}/{file}", endpoint.trim_end_matches('/'), self.name);
        let client = Client::builder().connect_timeout(CONNECT_TIMEOUT).build().map_err(broken)?;
        let request = client.get(url).timeout(DOWNLOAD_TIMEOUT);
        let request = token().into_iter().fold(request, |request, token| request.bearer_auth(token));
        let response = request.send().map_err(broken)?;
        let header = |name| response.headers().get(name).and_then(|value| value.to_str().ok());
        let is_there = match (response.status().as_u16(), header("x-error-code")) {
            (200, _) => true,
            // This commit has no such file. Engines that share the cache believe that for good.
            (404, Some("EntryNotFound")) => false,
            // A mirror gives no reason, so this holds only for this load.
            (404, None) => return Ok(None),
            (_, Some("GatedRepo")) => {
                return Err(Obstacle::Gated.with("the model is gated, and needs HF_TOKEN"));
            }
            // A mirror or a firewall says nothing of the model by that.
            (403, None) => {
                return Err(Obstacle::Gated.with("the hub answers 403; the model may need HF_TOKEN"));
            }
            (status @ (401 | 403 | 404), _) => {
                return Err(Obstacle::Lasting.with(format!(
                    "the hub answers {status}; the model or its revision is unknown there, or needs HF_TOKEN"
                )));
            }
            (status, _) => return Err(Obstacle::Passing.with(format!("the hub answers {status}"))),
        };
        self.commit = self.commit.take().or(header("x-repo-commit").and_then(as_commit));
        let mut content = Vec::new();
        if is_there
            && response.take(MAX_FILE_BYTES + 1).read_to_end(&mut content).map_err(broken)? as u64
                > MAX_FILE_BYTES
        {
            return Err(Obstacle::Lasting.with(format!("it is longer than {MAX_FILE_BYTES} bytes")));
        }
        // A cache that cannot be written only costs another download at the next start.
        self.keep(if is_there { "snapshots" } else { ".no_exist" }, file, &content).unwrap_or_default();
        Ok(is_there.then_some(content))
    }

    fn keep(&self, kind: &str, file: &str, content: &[u8]) -> io::Result<()> {
        let Some((path, commit)) = self.place(kind, file).zip(self.commit.as_ref()) else { return Ok(()) };
        write_new(&path, content)?;
        if *commit != self.revision {
            write_new(&self.cache.join("refs").join(&self.revision), commit.as_bytes())?;
        }
        Ok(())
    }
}

fn broken(error: impl Into<anyhow::Error>) -> LoadError {
    Obstacle::Passing.with(error.into().root_cause())
}

fn as_commit(text: &str) -> Option<String> {
    (text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())).then(|| text.into())
}

/// Whole or not at all, and never over what another program has put there.
fn write_new(path: &Path, content: &[u8]) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    std::fs::create_dir_all(folder)?;
    let mut draft =
        tempfile::Builder::new().permissions(PermissionsExt::from_mode(0o666)).tempfile_in(folder)?;
    draft.write_all(content)?;
    Ok(draft.persist_noclobber(path).map(drop)?)
}
