//! Sharing a GPU with another library in the process, which has streams of its own and may be capturing them.

use super::context::Scratch;
use super::graph::instantiate;
use super::{Call, Context, Driver, Handle, Parameter, Stream};
use crate::error::Result;
use std::sync::Arc;

/// The relaxed capture mode, in which a thread may allocate and load modules while a stream is being captured.
const RELAXED: u32 = 2;
/// A stream's capture status.
const NOT_CAPTURED: u32 = 0;

/// Runs `work` without invalidating any stream capture, and restores the thread's current GPU afterwards.
pub fn as_guest<T>(driver: &dyn Driver, work: impl FnOnce() -> T) -> Result<T> {
    let (current, mut mode) = (driver.current()?, RELAXED);
    driver.make_current()?;
    // SAFETY: the pointer is to a live local.
    let mut exchange = || unsafe { driver.api().exchange_capture_mode(&mut mode) };
    let result = exchange().map(|()| work()).and_then(|result| exchange().map(|()| result));
    driver.restore(current).and(result)
}

impl Context {
    /// Starts calls on another library's stream, with the `workspace` at that address or else the stream's. To be called [`as_guest`].
    ///
    /// # Safety
    /// The stream is null or a live one of this GPU, and all that the calls refer to outlives their runs.
    pub unsafe fn start_on<'a>(
        &self,
        handle: Handle,
        workspace: Option<u64>,
        calls: impl Iterator<Item = &'a Call>,
    ) -> Result<()> {
        let stream = Stream { handle, api: self.api, _held: None };
        for call in calls {
            // SAFETY: the caller vouches for the stream.
            self.driver.start(&stream, unsafe { self.moved_to(handle, workspace, call) }?.as_ref().unwrap_or(call))?;
        }
        Ok(())
    }

    /// The id of the capture that a stream is part of, if any.
    ///
    /// # Safety
    /// The stream is null or a live one of this GPU.
    pub unsafe fn capture_of(&self, stream: Handle) -> Result<Option<u64>> {
        let (mut status, mut capture) = (NOT_CAPTURED, 0);
        // The default stream cannot be captured, and HIP returns an error if it is queried.
        if !stream.0.is_null() {
            // SAFETY: the stream is live, and the pointers are to live locals.
            unsafe { self.api.capture_info(stream, &mut status, &mut capture) }?;
        }
        Ok((status != NOT_CAPTURED).then_some(capture))
    }

    /// For a call with counters, a copy that has those of another stream, and another workspace.
    unsafe fn moved_to(&self, stream: Handle, workspace: Option<u64>, call: &Call) -> Result<Option<Call>> {
        let Some(counters) = call.counters else { return Ok(None) };
        let mut moved = call.duplicate();
        let mut point = |place: usize, address: u64| moved.parameters[place] = Parameter::new(&address.to_le_bytes());
        // SAFETY: the caller vouches for the stream.
        unsafe {
            point(counters, self.scratch_of(stream, Scratch::Counters { capture: self.capture_of(stream)? })?);
            if let Some((place, bytes)) = call.workspace {
                point(place, workspace.map_or_else(|| self.scratch_of(stream, Scratch::workspace(bytes)), Ok)?);
            }
        }
        Ok(Some(moved))
    }
}

/// A graph for one of another library's streams. It uses that stream's counters and workspace.
pub struct GuestGraph {
    context: Arc<Context>,
    executable: Handle,
    stream: Handle,
}

impl GuestGraph {
    /// To be called [`as_guest`].
    ///
    /// # Safety
    /// The stream is null or a live one of this GPU, and is not being captured.
    pub unsafe fn new<'a>(
        context: &Arc<Context>,
        stream: Handle,
        calls: impl Iterator<Item = &'a Call>,
    ) -> Result<GuestGraph> {
        // SAFETY: the caller vouches for the stream.
        let calls = calls
            .map(|call| Ok((unsafe { context.moved_to(stream, None, call) }?, call)))
            .collect::<Result<Vec<_>>>()?;
        let start = |own: &Stream| {
            calls.iter().try_for_each(|(moved, call)| context.driver.start(own, moved.as_ref().unwrap_or(call)))
        };
        let executable = instantiate(context, context.stream()?, start)?;
        Ok(GuestGraph { context: context.clone(), executable, stream })
    }

    pub fn is_for(&self, stream: Handle) -> bool {
        self.stream.0 == stream.0
    }

    /// # Safety
    /// As for [`Context::start_on`].
    pub unsafe fn start(&self) -> Result<()> {
        // SAFETY: the graph is live, and the caller vouches for the rest.
        unsafe { self.context.api.replay(self.executable, self.stream) }
    }
}

impl Drop for GuestGraph {
    fn drop(&mut self) {
        // SAFETY: the graph is this one's. If it is running, CUDA frees it afterwards.
        let _ = as_guest(&*self.context.driver, || unsafe { self.context.api.destroy_executable(self.executable) });
    }
}
