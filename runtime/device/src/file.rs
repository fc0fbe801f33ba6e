//! Files mapped into memory.

use memmap2::{Mmap, UncheckedAdvice};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

/// A whole file, read-only. It must not be changed or cut short while it is mapped.
#[derive(Clone, Debug)]
pub struct MappedFile(Arc<Mmap>);

impl MappedFile {
    pub fn open(path: &Path) -> io::Result<MappedFile> {
        let file = File::open(path)?;
        if file.metadata()?.is_dir() {
            return Err(io::ErrorKind::IsADirectory.into());
        }
        // SAFETY: sound while no process changes the file, which the type asks of its user as every mapping must.
        Ok(MappedFile(Arc::new(unsafe { Mmap::map(&file)? })))
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    /// Stops a range from counting towards the process's memory. It is read from the file again if it is needed.
    pub fn release(&self, range: Range<usize>) {
        if let Some(bytes) = self.0.get(range.clone()).filter(|bytes| !bytes.is_empty()) {
            // SAFETY: the mapping is shared and read-only, so dropping its pages cannot change what it reads as.
            // For the same reason a failure costs nothing but memory.
            let _ = unsafe { self.0.unchecked_advise_range(UncheckedAdvice::DontNeed, range.start, bytes.len()) };
        }
    }
}
