//! Downloads from the Hugging Face hub, into the cache that its Python client uses.
//!
//! A file appears in the cache only when it is whole. All files of a model come from one commit. An interrupted
//! download resumes, and two processes that want one file take turns. The crate `hf-hub` names the cache's paths, but
//! its downloads do not verify a checksum.

use super::retry::{RETRIES, Setback, retry, served};
use crate::Error;
use hf_hub::{Cache, Repo};
use indicatif::{ProgressBar, ProgressStyle};
use sha2::{Digest, Sha256};
use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;
use tilewright_jit::write_atomically;
use ureq::config::RedirectAuthHeaders;
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, RequestBuilder};

/// Where models come from, and where they are kept.
#[derive(Clone)]
pub struct Hub {
    pub endpoint: String,
    pub cache: PathBuf,
    pub token: Option<String>,
    pub offline: bool,
}

/// What the hub says of one file.
struct Remote {
    commit: String,
    /// The name of its blob: for a large file, the SHA-256 of its bytes.
    etag: String,
    size: Option<u64>,
}

impl Hub {
    /// Reads the variables that the Python client reads.
    pub fn from_env() -> Hub {
        let var = |name| std::env::var(name).ok().filter(|value| !value.trim().is_empty());
        let user = dirs::home_dir().unwrap_or_default();
        let path = |name| var(name).map(|path| path.strip_prefix("~/").map_or(path.clone().into(), |p| user.join(p)));
        let caches = path("XDG_CACHE_HOME").unwrap_or_else(|| user.join(".cache"));
        let default = path("HF_HOME").unwrap_or_else(|| caches.join("huggingface")).join("hub");
        Hub {
            endpoint: var("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into()),
            token: var("HF_TOKEN").or_else(|| Cache::new(default.clone()).token()),
            cache: path("HF_HUB_CACHE").unwrap_or(default),
            offline: var("HF_HUB_OFFLINE").is_some_and(|on| ["1", "on", "yes", "true"].contains(&&*on.to_lowercase())),
        }
    }

    pub(crate) fn cached(&self, id: &str, name: &str) -> Option<PathBuf> {
        Cache::new(self.cache.clone()).repo(repo(id)).get(name)
    }

    /// A file of a data set, which is downloaded unless it is in the cache.
    pub fn dataset_file(&self, id: &str, name: &str) -> Result<PathBuf, Error> {
        let id = format!("datasets/{id}");
        match self.cached(&id, name) {
            Some(path) => Ok(path),
            None if self.offline => Err(Error::Input(format!("{id} is not in the cache, and HF_HUB_OFFLINE is set"))),
            None => self.download(&id, name)?.ok_or_else(|| Error::Failed(format!("the hub has no {name} of {id}"))),
        }
    }

    /// Fetches an optional file that is missing from the cache, which another program may have filled. As in the Python
    /// client, a marker file records that the hub has no such file.
    pub(crate) fn complete(&self, id: &str, name: &str) -> Result<(), Error> {
        self.complete_with(id, name, RETRIES)
    }

    /// The same for a cached model, which must start even if the hub is down. After one failure, the process does not
    /// ask about that model again.
    pub(crate) fn try_to_complete(&self, id: &str, name: &str) {
        static FAILED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
        let (mut failed, model) = (FAILED.lock().unwrap_or_else(PoisonError::into_inner), self.url(id, "", ""));
        if !failed.contains(&model) && self.complete_with(id, name, 0).is_err() {
            failed.insert(model);
            let note =
                format!("{} did not say whether {id} has {name}, so only its cached files are used", self.endpoint);
            let _ = writeln!(io::stderr(), "warning: {note}");
        }
    }

    fn complete_with(&self, id: &str, name: &str, retries: u32) -> Result<(), Error> {
        let mark = self.pinned(id).map(|commit| self.mark(id, &commit, name));
        if self.offline || self.cached(id, name).is_some() || mark.is_some_and(|mark| mark.exists()) {
            return Ok(());
        }
        self.download_with(id, name, retries).map(drop)
    }

    /// Puts a file in the cache. `None` if the hub has no such file.
    pub(crate) fn download(&self, id: &str, name: &str) -> Result<Option<PathBuf>, Error> {
        self.download_with(id, name, RETRIES)
    }

    fn download_with(&self, id: &str, name: &str, retries: u32) -> Result<Option<PathBuf>, Error> {
        let folder = repo(id).folder_name();
        let root = self.cache.join(&folder);
        let pinned = self.pinned(id);
        let Some(remote) = self.describe(id, pinned.as_deref(), name, retries)? else { return Ok(None) };

        let publish = || -> io::Result<PathBuf> {
            let (locks, snapshot) =
                (self.cache.join(".locks").join(&folder), root.join("snapshots").join(&remote.commit));
            let link = snapshot.join(name);
            for directory in [&locks, link.parent().unwrap_or(&snapshot), &root.join("blobs"), &root.join("refs")] {
                fs::create_dir_all(directory)?;
            }
            let lock = File::create(locks.join(format!("{}.lock", remote.etag)))?;
            lock.lock()?;
            let blob = root.join("blobs").join(&remote.etag);
            if !blob.exists() {
                self.transfer(&self.url(id, &remote.commit, name), name, &remote, &blob)?;
            }
            let blobs = "../".repeat(1 + name.split('/').count()) + "blobs";
            match std::os::unix::fs::symlink(Path::new(&blobs).join(&remote.etag), &link) {
                Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
                _ => {}
            }
            if pinned.is_none() {
                // hf-hub's `create_ref` empties the file first, which another process would read as no commit.
                write_atomically(&root.join("refs/main"), remote.commit.as_bytes())?;
            }
            Ok(link)
        };
        publish().map(Some).map_err(|error| {
            Error::Failed(format!("cannot download {name} of {id} into {}: {error}", self.cache.display()))
        })
    }

    /// The commit that the cache holds of a repository.
    fn pinned(&self, id: &str) -> Option<String> {
        let path = self.cache.join(repo(id).folder_name()).join("refs/main");
        fs::read_to_string(path).ok().filter(|commit| is_hash(commit))
    }

    /// The path of the empty marker file that tells every client of the cache, permanently, that a commit has no file
    /// `name`.
    fn mark(&self, id: &str, commit: &str, name: &str) -> PathBuf {
        self.cache.join(repo(id).folder_name()).join(".no_exist").join(commit).join(name)
    }

    fn url(&self, id: &str, revision: &str, name: &str) -> String {
        format!("{}/{id}/resolve/{revision}/{name}", self.endpoint.trim_end_matches('/'))
    }

    /// Asks the hub for a file's metadata. Returns `None` if there is no such file, and writes a marker if the hub says
    /// that the commit lacks it.
    fn describe(&self, id: &str, pinned: Option<&str>, name: &str, retries: u32) -> Result<Option<Remote>, Error> {
        let failed = |why: String| Error::Failed(format!("cannot get {name} of {id} from {}: {why}", self.endpoint));
        let revision = pinned.unwrap_or("main");
        let mut url = self.url(id, revision, name);
        // The headers are on the hub's own response, not on that of the storage server that it redirects to. So only
        // the redirect of a renamed model is followed here.
        for _ in 0..4 {
            let response =
                retry(name, retries, || self.send(agent(0).head(&url))).map_err(|error| failed(error.to_string()))?;
            let header = |name: &str| response.headers().get(name).and_then(|value| value.to_str().ok());
            let status = response.status();
            match status.as_u16() {
                404 => {
                    let lacking = match header("x-error-code") {
                        Some("EntryNotFound") => {
                            if let Some(commit) = header("x-repo-commit").filter(|it| is_hash(it)).or(pinned) {
                                // Errors are ignored: without the marker, the hub is just asked again.
                                let mark = self.mark(id, commit, name);
                                let _ = mark.parent().map(fs::create_dir_all);
                                let _ = File::create(mark);
                            }
                            return Ok(None);
                        }
                        Some("RepoNotFound") => "no such repository".into(),
                        Some("RevisionNotFound") => format!("no revision {revision} of it"),
                        // A mirror or a proxy may not say what it lacks.
                        _ => return Ok(None),
                    };
                    return Err(Error::Input(format!("{id} is not a folder, and {} has {lacking}", self.endpoint)));
                }
                401 | 403 => {
                    return Err(Error::Input(format!(
                        "{id} is not a folder, and {} answers {status} for it: check the name, or set HF_TOKEN \
                         if the model is private or gated",
                        self.endpoint
                    )));
                }
                200..=399 => {}
                _ => return Err(failed(format!("it answers {status}"))),
            }
            if let (None, Some(moved)) = (header("x-repo-commit"), header("location").filter(|to| to.starts_with('/')))
            {
                url = self.endpoint.splitn(4, '/').take(3).collect::<Vec<_>>().join("/") + moved;
                continue;
            }
            let etag =
                header("x-linked-etag").or(header("etag")).map(|tag| tag.trim_start_matches("W/").trim_matches('"'));
            let size = header("x-linked-size").or(header("content-length").filter(|_| status.is_success()));
            // Both are used as file names, so they are validated.
            return match (header("x-repo-commit"), etag) {
                (Some(commit), Some(etag)) if is_hash(commit) && is_hash(etag) => Ok(Some(Remote {
                    commit: commit.into(),
                    etag: etag.into(),
                    size: size.and_then(|n| n.parse().ok()),
                })),
                _ => Err(failed("its answer has no commit or no ETag, so it is not a model hub".into())),
            };
        }
        Err(failed("too many redirects".into()))
    }

    /// Downloads a blob. The caller must hold the blob's lock.
    fn transfer(&self, url: &str, name: &str, remote: &Remote, blob: &Path) -> io::Result<()> {
        let partial = blob.with_extension("incomplete");
        let mut file = File::options().create(true).append(true).open(&partial)?;
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}");
        let style = style.map_err(io::Error::other)?;
        let append_the_rest = || {
            let have = file.metadata()?.len();
            let mut request = agent(10).get(url);
            if have > 0 && remote.size.is_some_and(|size| have < size) {
                request = request.header("Range", format!("bytes={have}-"));
            }
            let response = self.send(request)?;
            match response.status().as_u16() {
                206 => {}
                200 => file.set_len(0)?,
                _ => return Err(io::Error::other(format!("the hub answers {}", response.status())).into()),
            }
            let bar = ProgressBar::new(remote.size.unwrap_or(0)).with_style(style.clone());
            let bar = bar.with_message(name.to_owned()).with_position(file.metadata()?.len());
            let copied = io::copy(&mut bar.wrap_read(response.into_body().into_reader()), &mut file);
            bar.finish_and_clear();
            Ok(copied?)
        };
        retry(name, RETRIES, append_the_rest)
            .map_err(|error| io::Error::other(format!("{error}; run the command again to resume")))?;
        file.sync_all()?;

        let length = file.metadata()?.len();
        if remote.size.is_some_and(|size| size != length)
            || (remote.etag.len() == 64 && sha256(&partial)? != remote.etag)
        {
            fs::remove_file(&partial)?;
            return Err(io::Error::other("what arrived does not have the size and checksum that the hub lists"));
        }
        fs::rename(partial, blob)
    }

    fn send(&self, request: RequestBuilder<ureq::typestate::WithoutBody>) -> Result<Response<Body>, Setback> {
        served(match &self.token {
            Some(token) => request.header("Authorization", format!("Bearer {}", token.trim())).call(),
            None => request.call(),
        })
    }
}

/// An id is as the hub's URLs have it: `owner/name` for a model, with `datasets/` before that for a data set.
fn repo(id: &str) -> Repo {
    let dataset = id.strip_prefix("datasets/").filter(|rest| rest.contains('/'));
    dataset.map_or_else(|| Repo::model(id.into()), |id| Repo::dataset(id.into()))
}

fn agent(redirects: u32) -> Agent {
    Agent::config_builder()
        // The system's certificates, so that a company's proxy or mirror works.
        .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
        .user_agent(concat!("tilewright/", env!("CARGO_PKG_VERSION")))
        .http_status_as_error(false)
        .max_redirects(redirects)
        .redirect_auth_headers(RedirectAuthHeaders::SameHost)
        .timeout_connect(Some(Duration::from_secs(20)))
        // A mirror may be silent while it fetches a large file for the first time.
        .timeout_per_read(Some(Duration::from_secs(300)))
        .build()
        .new_agent()
}

fn is_hash(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
}

fn sha256(path: &Path) -> io::Result<String> {
    let (mut file, mut hash, mut block) = (File::open(path)?, Sha256::new(), vec![0; 1 << 20]);
    loop {
        match file.read(&mut block)? {
            0 => return Ok(hash.finalize().iter().map(|byte| format!("{byte:02x}")).collect()),
            length => hash.update(&block[..length]),
        }
    }
}
