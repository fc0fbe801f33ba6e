//! Fills device memory from pieces, through a small buffer on the host.

use super::view::View;
use crate::Error;
use tilewright_device::{ALIGNMENT, Buffer, Device};

const STAGING_BYTES: usize = 16 << 20;

pub struct Upload {
    buffer: Buffer,
    written: usize,
    staged: Vec<u8>,
    change: Option<Change>,
}

/// Rewrites whole elements on their way to the device.
pub type Change = fn(&mut [u8]);

impl Upload {
    pub fn new(device: &Device, bytes: usize, change: Option<Change>) -> Result<Upload, Error> {
        Ok(Upload { buffer: device.alloc(bytes)?, written: 0, staged: Vec::new(), change })
    }

    pub fn whole(device: &Device, bytes: &[u8]) -> Result<Buffer, Error> {
        let buffer = device.alloc(bytes.len())?;
        buffer.write(bytes)?;
        Ok(buffer)
    }

    pub fn push(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.append(|staged| staged.extend_from_slice(bytes))
    }

    fn append(&mut self, add: impl FnOnce(&mut Vec<u8>)) -> Result<(), Error> {
        add(&mut self.staged);
        if self.staged.len() < STAGING_BYTES { Ok(()) } else { self.flush(self.staged.len() / ALIGNMENT * ALIGNMENT) }
    }

    fn flush(&mut self, count: usize) -> Result<(), Error> {
        self.change.iter().for_each(|change| change(&mut self.staged[..count]));
        self.buffer.slice(self.written, count)?.write(&self.staged[..count])?;
        self.staged.drain(..count);
        self.written += count;
        Ok(())
    }

    pub fn finish(mut self) -> Result<Buffer, Error> {
        self.flush(self.staged.len())?;
        Ok(self.buffer.slice(0, self.written)?)
    }
}

/// Uploads the views' rows, one after another. Each view comes with a number of rows of zeros that follow it.
pub fn copy(device: &Device, views: Vec<(&View, usize)>, change: Option<Change>) -> Result<Buffer, Error> {
    let follows = |pair: &[(&View, usize)]| {
        let [first, next] = [pair[0].0, pair[1].0];
        std::ptr::eq(first.file.bytes(), next.file.bytes()) && first.extent().end == next.extent().start
    };
    let bytes = views.iter().map(|(view, padding)| view.len() / view.rows * (view.rows + padding)).sum();
    if change.is_none()
        && views.iter().all(|(view, padding)| view.is_contiguous() && *padding == 0)
        && views.windows(2).all(follows)
    {
        let start = views[0].0.extent().start;
        return Ok(device.copy_file(&views[0].0.file, start..start + bytes)?);
    }
    let mut upload = Upload::new(device, bytes, change)?;
    for (view, padding) in views {
        (0..view.rows).try_for_each(|row| upload.append(|staged| view.append_row(row, staged)))?;
        upload.push(&vec![0; view.len() / view.rows * padding])?;
        view.release();
    }
    upload.finish()
}
