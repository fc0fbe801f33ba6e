//! Graphs and timing: the two uses of a stream besides running things.

use super::context::{Context, Handle, check};
use super::module::Call;
use crate::error::Result;
use cudarc::driver::sys;
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

/// Valid while the modules and tensors of its calls live.
pub struct Graph {
    context: Arc<Context>,
    executable: Handle<sys::CUgraphExec_st>,
}

impl Graph {
    /// Capture turns a dependent launch into a programmatic edge, so kernels overlap in a graph as in the stream.
    pub fn capture<'a>(context: &Arc<Context>, mut calls: impl Iterator<Item = &'a Call>) -> Result<Graph> {
        let stream = context.stream()?;
        let (mut graph, mut executable) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the context is current and its stream is held throughout. The capture is ended on every path, and
        // the captured graph is destroyed once, after its last use.
        unsafe {
            let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
            check("cuStreamBeginCapture", sys::cuStreamBeginCapture_v2(stream.raw(), mode))?;
            let started = calls.try_for_each(|call| call.start(&stream));
            let ended = check("cuStreamEndCapture", sys::cuStreamEndCapture(stream.raw(), &mut graph));
            let made = started.and(ended).and_then(|()| {
                check("cuGraphInstantiate", sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0))
            });
            if !graph.is_null() {
                sys::cuGraphDestroy(graph);
            }
            made?;
        }
        Ok(Graph { context: context.clone(), executable: Handle(executable) })
    }

    pub fn start(&self) -> Result<()> {
        let stream = self.context.stream()?;
        // SAFETY: the graph and all that it refers to are live, and are freed only once the stream has drained.
        check("cuGraphLaunch", unsafe { sys::cuGraphLaunch(self.executable.0, stream.raw()) })
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the graph is this one's, and is not running.
        self.context.retire(|| unsafe { sys::cuGraphExecDestroy(self.executable.0) });
    }
}

/// The GPU's time from before the first thing that `work` starts to the end of the last.
pub fn time(context: &Context, work: impl FnOnce() -> Result<()>) -> Result<Duration> {
    let (start, end) = (Event::new(context)?, Event::new(context)?);
    start.record()?;
    work()?;
    end.record()?;
    context.stream()?.synchronize()?;
    let mut milliseconds = 0.0;
    // SAFETY: the context is current, both events are complete, and the pointer is to a live local.
    check("cuEventElapsedTime", unsafe { sys::cuEventElapsedTime(&mut milliseconds, start.event, end.event) })?;
    Ok(Duration::from_secs_f64(f64::from(milliseconds.max(0.0)) / 1e3))
}

struct Event<'a> {
    context: &'a Context,
    event: sys::CUevent,
}

impl Event<'_> {
    fn new(context: &Context) -> Result<Event<'_>> {
        context.make_current()?;
        let mut event = ptr::null_mut();
        // SAFETY: the context is current, and the pointer is to a live local.
        check("cuEventCreate", unsafe { sys::cuEventCreate(&mut event, 0) })?;
        Ok(Event { context, event })
    }

    fn record(&self) -> Result<()> {
        let stream = self.context.stream()?;
        // SAFETY: the event and the stream are live, and belong to the current context.
        check("cuEventRecord", unsafe { sys::cuEventRecord(self.event, stream.raw()) })
    }
}

impl Drop for Event<'_> {
    fn drop(&mut self) {
        // SAFETY: the event is this one's.
        self.context.retire(|| unsafe { sys::cuEventDestroy_v2(self.event) });
    }
}
