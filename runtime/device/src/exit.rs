//! Exiting a process whose device may hang.

/// Ends the process without running exit handlers: those of a GPU runtime wait for its work, or crash while it runs.
/// The caller must flush output first.
pub fn exit_at_once(status: u8) -> ! {
    // SAFETY: it takes no pointer, and runs nothing of the process.
    unsafe { libc::_exit(status.into()) }
}
