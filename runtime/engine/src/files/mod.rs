//! The files of a model, in a folder or on the hub.
//!
//! A model that is in the cache needs no network. That is why an optional file is never asked for on its own: it is
//! a *companion* of a required file, and is downloaded just before it.

mod hub;
mod retry;

use crate::Error;
pub use hub::Hub;
use serde_json::{Map, Value};
use std::path::{Path, PathBuf};

/// What PEFT saves.
const ADAPTER: [&str; 3] = ["adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"];
/// The optional files that change what a model computes. Nothing is downloaded until the hub has said whether they
/// exist.
const DECIDING: [&str; 3] = [ADAPTER[0], "generation_config.json", "hf_quant_config.json"];

#[derive(Clone)]
pub enum ModelFiles {
    Folder(PathBuf),
    Hub(Hub, String),
    /// A folder of a model on the hub.
    HubFolder(Hub, String, &'static str),
}

impl ModelFiles {
    /// A folder if there is one of that name, and otherwise a hub id. Touches no network.
    pub fn locate(model: &str, hub: Hub) -> Result<ModelFiles, Error> {
        let path = Path::new(model);
        if path.is_dir() {
            Ok(ModelFiles::Folder(path.into()))
        } else if path.exists() {
            Err(Error::Input(format!("{model} is a file; expected the folder that holds config.json")))
        } else if model.split('/').count() <= 2 && model.split('/').all(is_plain_name) && !model.contains("--") {
            Ok(ModelFiles::Hub(hub, model.into()))
        } else {
            Err(Error::Input(format!("the model `{model}` is neither a folder nor a Hugging Face id (owner/name)")))
        }
    }

    /// The first of the model's `folders` that has a `config.json`.
    pub(crate) fn within(&self, folders: &[&'static str]) -> Result<ModelFiles, Error> {
        let configs: Vec<_> = folders.iter().map(|folder| format!("{folder}/config.json")).collect();
        let found = self.require(&configs.iter().map(String::as_str).collect::<Vec<_>>(), &[])?;
        let folder = folders[configs.iter().position(|config| found.ends_with(config)).unwrap_or(0)];
        Ok(match self {
            ModelFiles::Folder(root) => ModelFiles::Folder(root.join(folder)),
            ModelFiles::Hub(hub, id) | ModelFiles::HubFolder(hub, id, _) => {
                ModelFiles::HubFolder(hub.clone(), id.clone(), folder)
            }
        })
    }

    /// Whether the two are one model.
    pub(crate) fn is(&self, other: &ModelFiles) -> bool {
        let [a, b] = [self, other].map(|files| files.present("config.json")?.parent()?.canonicalize().ok());
        a.is_some() && a == b
    }

    /// The path of a file that is on this machine already. A dangling symlink counts, so that reading it fails with its
    /// name.
    pub(crate) fn present(&self, name: &str) -> Option<PathBuf> {
        let in_cache = |hub: &Hub, id, prefix: String| {
            let beside_config = || Some(hub.cached(id, &format!("{prefix}config.json"))?.parent()?.join(name));
            hub.cached(id, &format!("{prefix}{name}")).or_else(beside_config)
        };
        let path = match self {
            ModelFiles::Folder(folder) => Some(folder.join(name)),
            ModelFiles::Hub(hub, id) => in_cache(hub, id, String::new()),
            ModelFiles::HubFolder(hub, id, folder) => in_cache(hub, id, format!("{folder}/")),
        };
        path.filter(|path| path.is_symlink() || path.exists())
    }

    /// Refuses a model with an adapter beside its weights. transformers would apply it, so ignoring it would run
    /// another model.
    pub(crate) fn refuse_adapter(&self) -> Result<(), Error> {
        if let ModelFiles::Hub(..) = self {
            self.require(&["config.json"], &ADAPTER[..1])?;
        }
        self.refuse_present_adapter()
    }

    fn refuse_present_adapter(&self) -> Result<(), Error> {
        let why = "adapters such as LoRA are not supported: merge this one into the weights, or move it away";
        ADAPTER.iter().find_map(|name| self.present(name)).map_or(Ok(()), |path| Err(bad_file(&path, why)))
    }

    /// The first of `names` that the model has.
    pub(crate) fn require(&self, names: &[&str], companions: &[&str]) -> Result<PathBuf, Error> {
        // A download repairs a broken link in the cache.
        let is_final = |path: &PathBuf| path.exists() || matches!(self, ModelFiles::Folder(_));
        if let Some(path) = names.iter().find_map(|name| self.present(name).filter(is_final)) {
            path.metadata().map_err(|error| unreadable(&path, error))?;
            if let ModelFiles::Hub(hub, id) = self {
                companions.iter().for_each(|name| hub.try_to_complete(id, name));
            }
            return Ok(path);
        }
        let wanted = names.join(" or ");
        Err(Error::Input(match self {
            ModelFiles::Folder(folder) => {
                self.refuse_adapter()?;
                format!("{} has no {wanted}", folder.display())
            }
            ModelFiles::HubFolder(hub, id, folder) => {
                let names: Vec<_> = names.iter().map(|name| format!("{folder}/{name}")).collect();
                let names: Vec<_> = names.iter().map(String::as_str).collect();
                return ModelFiles::Hub(hub.clone(), id.clone()).require(&names, &[]);
            }
            ModelFiles::Hub(hub, id) if hub.offline => {
                format!(
                    "{id} is not a folder, its {wanted} is not in {}, and HF_HUB_OFFLINE is set",
                    hub.cache.display()
                )
            }
            ModelFiles::Hub(hub, id) => {
                let deciding = DECIDING.iter().filter(|_| !names.iter().any(|name| name.contains('/')));
                deciding.chain(companions).try_for_each(|name| hub.complete(id, name))?;
                self.refuse_present_adapter()?;
                for name in names {
                    if let Some(path) = hub.download(id, name)? {
                        return Ok(path);
                    }
                }
                format!("{id} is not a folder, and {} has no {wanted} for it", hub.endpoint)
            }
        }))
    }
}

/// Whether a name can be one segment of a URL or of a path, as it is.
pub(crate) fn is_plain_name(name: &str) -> bool {
    !name.is_empty() && !name.starts_with('.') && name.bytes().all(|c| c.is_ascii_alphanumeric() || b"-_.".contains(&c))
}

/// Reads a text file, dropping any byte order mark.
pub(crate) fn read_text(path: &Path) -> Result<String, Error> {
    let text = std::fs::read_to_string(path).map_err(|error| unreadable(path, error))?;
    Ok(text.strip_prefix('\u{feff}').map(str::to_owned).unwrap_or(text))
}

pub(crate) fn read_object(path: &Path) -> Result<Map<String, Value>, Error> {
    parse_object(path, &read_text(path)?)
}

pub(crate) fn parse_object(path: &Path, text: &str) -> Result<Map<String, Value>, Error> {
    serde_json::from_str(text).map_err(|error| bad_file(path, format!("not a JSON object: {error}")))
}

fn unreadable(path: &Path, error: std::io::Error) -> Error {
    match path.read_link() {
        Ok(target) => bad_file(path, format!("a link to {}, which cannot be read: {error}", target.display())),
        Err(_) => bad_file(path, error),
    }
}

pub(crate) fn bad_file(path: &Path, why: impl std::fmt::Display) -> Error {
    Error::Input(format!("{}: {why}", path.display()))
}
