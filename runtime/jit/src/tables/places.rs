//! Where tables are: in folders laid out as `<arch>/<toolchain>/<device>.toml`, and in the binary.

use super::table::read_table;
use super::{Table, TableId, format};
use crate::error::Result;
use std::fs;
use std::path::{Path, PathBuf};

/// The path of each file under `tuning-tables/`, and its text.
const BUILT_IN: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/tables.rs"));

/// A table's file, as it was read.
#[derive(Clone, Debug)]
pub struct Found {
    /// The path as messages show it.
    pub path: String,
    /// The folder of tables that it is in. A built-in one has none.
    pub folder: Option<PathBuf>,
    /// The device and toolchain that its path names.
    pub place: TableId,
    pub table: Result<Table>,
    /// The line that each row starts on.
    pub lines: Vec<usize>,
}

impl Found {
    /// Every table under a folder.
    pub fn all_in(folder: &Path) -> Vec<Found> {
        File::all_in(folder).iter().map(File::read).collect()
    }

    /// How its contents disagree with its path, if they do.
    pub fn misplaced(&self) -> Option<String> {
        let TableId { arch, toolchain, device } =
            self.table.as_ref().ok().map(|it| &it.id).filter(|id| !id.same(&self.place))?;
        Some(format!("its contents are for {device} with {arch}/{toolchain}, and its path says otherwise"))
    }

    /// Why it does not apply to a device, if it does not.
    pub fn unused(&self, ours: &TableId) -> Option<String> {
        let id = match &self.table {
            Ok(table) => &table.id,
            Err(error) => return Some(error.to_string()),
        };
        let pairs = [("architecture", &id.arch, &ours.arch), ("toolchain", &id.toolchain, &ours.toolchain)];
        let differing = pairs.into_iter().find(|(_, its, ours)| !its.eq_ignore_ascii_case(ours));
        let (what, its, this) = differing.unwrap_or(("device", &id.device, &ours.device));
        self.misplaced().or_else(|| (!id.same(ours)).then(|| format!("it is for the {what} {its}, and this is {this}")))
    }

    /// Whether its path or its contents name that device, with any toolchain.
    pub fn concerns(&self, ours: &TableId) -> bool {
        self.place.same_device(ours) || self.table.as_ref().is_ok_and(|table| table.id.same_device(ours))
    }
}

/// A table that has not been read.
pub(super) struct File {
    pub place: TableId,
    path: PathBuf,
    origin: Origin,
}

enum Origin {
    Folder(PathBuf),
    /// With its text.
    BuiltIn(&'static str),
}

impl File {
    pub fn all_in(folder: &Path) -> Vec<File> {
        let inside = |folder: PathBuf| {
            let entries = fs::read_dir(folder).into_iter().flatten().flatten();
            let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
            paths.sort();
            paths
        };
        let paths = inside(folder.into()).into_iter().flat_map(inside).flat_map(inside);
        paths.filter_map(|path| File::at(path, Origin::Folder(folder.into()))).collect()
    }

    pub fn built_in() -> impl Iterator<Item = File> {
        BUILT_IN
            .iter()
            .filter_map(|&(path, text)| File::at(Path::new("tuning-tables").join(path), Origin::BuiltIn(text)))
    }

    fn at(path: PathBuf, origin: Origin) -> Option<File> {
        let device = path.file_stem()?.to_str().filter(|stem| !stem.starts_with('.'))?.to_owned();
        let mut folders = path.iter().rev().skip(1).map(|part| part.to_string_lossy().into_owned());
        let place = TableId { toolchain: folders.next()?, arch: folders.next()?, device };
        path.extension()?.eq_ignore_ascii_case("toml").then_some(File { place, path, origin })
    }

    pub fn is_built_in(&self) -> bool {
        matches!(self.origin, Origin::BuiltIn(_))
    }

    pub fn read(&self) -> Found {
        let path = format!("{}{}", self.path.display(), if self.is_built_in() { " (built in)" } else { "" });
        let (folder, parsed) = match &self.origin {
            Origin::Folder(folder) => {
                (Some(folder.clone()), read_table(&self.path).and_then(|text| format::parse(&path, &text)))
            }
            Origin::BuiltIn(text) => (None, format::parse(&path, text)),
        };
        let (table, lines) = parsed.map_or_else(|error| (Err(error), Vec::new()), |(table, lines)| (Ok(table), lines));
        Found { path, folder, place: self.place.clone(), table, lines }
    }
}
