//! Leaving a process whose device may hang.

/// Ends the process with no exit handlers: those of a GPU's runtime wait for its work, or crash beside it. Output must
/// have been flushed.
pub fn exit_at_once(status: u8) -> ! {
    // SAFETY: it takes no pointer, and runs nothing of the process.
    unsafe { libc::_exit(status.into()) }
}
