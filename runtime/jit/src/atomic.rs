//! Writing a file so that readers, and a crash, find all of the old contents or all of the new.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

/// How the name of a file begins while it is being written.
pub(crate) const UNFINISHED: &str = ".tmp";

/// The contents are on the disk when it returns.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> io::Result<()> {
    // A link is followed, and a device or a pipe is written to, never replaced.
    let path = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    if fs::metadata(&path).is_ok_and(|metadata| !metadata.is_file()) {
        return fs::write(path, bytes);
    }
    replace(&path, |file| {
        // Some file systems have no permissions.
        let _ = fs::metadata(&path).and_then(|old| file.set_permissions(old.permissions()));
        file.write_all(bytes).and_then(|()| file.sync_all())
    })
}

pub(crate) fn replace(path: &Path, write: impl FnOnce(&mut fs::File) -> io::Result<()>) -> io::Result<()> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    // As for any new file, the umask decides who may read it.
    let permissions = fs::Permissions::from_mode(0o666);
    let mut file = tempfile::Builder::new().prefix(UNFINISHED).permissions(permissions).tempfile_in(folder)?;
    write(file.as_file_mut())?;
    file.persist(path).map(drop).map_err(|error| error.error)
}
