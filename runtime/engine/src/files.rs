//! The files of a model, in a folder or on the hub.
//!
//! A model that is in the cache needs no network. That is why an optional file is never asked for on its own: it is
//! a *companion* of a required file, and is downloaded just before it.

use crate::{Error, Hub};
use serde_json::{Map, Value};
use std::path::{Path, PathBuf};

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

    /// A file that is on this machine already.
    pub(crate) fn present(&self, name: &str) -> Option<PathBuf> {
        match self {
            ModelFiles::Folder(folder) => Some(folder.join(name)).filter(|path| path.exists()),
            ModelFiles::Hub(hub, id) => hub.cached(id, name),
            ModelFiles::HubFolder(hub, id, folder) => hub.cached(id, &format!("{folder}/{name}")),
        }
    }

    /// The first of `names` that the model has.
    pub(crate) fn require(&self, names: &[&str], companions: &[&str]) -> Result<PathBuf, Error> {
        if let Some(path) = names.iter().find_map(|name| self.present(name)) {
            if let ModelFiles::Hub(hub, id) = self {
                // A cached model needs no network.
                let _ = companions.iter().try_for_each(|name| hub.complete(id, name));
            }
            return Ok(path);
        }
        let wanted = names.join(" or ");
        Err(Error::Input(match self {
            ModelFiles::Folder(folder) => format!("{} has no {wanted}", folder.display()),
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
                companions.iter().try_for_each(|name| hub.complete(id, name))?;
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

/// Without its byte order mark, if an editor gave it one.
pub(crate) fn read_text(path: &Path) -> Result<String, Error> {
    let text = std::fs::read_to_string(path).map_err(|error| bad_file(path, error))?;
    Ok(text.strip_prefix('\u{feff}').map(str::to_owned).unwrap_or(text))
}

pub(crate) fn read_object(path: &Path) -> Result<Map<String, Value>, Error> {
    serde_json::from_str(&read_text(path)?).map_err(|error| bad_file(path, format!("not a JSON object: {error}")))
}

pub(crate) fn bad_file(path: &Path, why: impl std::fmt::Display) -> Error {
    Error::Input(format!("{}: {why}", path.display()))
}
