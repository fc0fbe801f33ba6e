//! Graph capture and replay, and timing with events.

use super::{Call, Context, Handle, Stream, overlap};
use crate::error::Result;
use std::sync::Arc;
use std::time::Duration;

/// The thread-local capture mode, in which other threads may go on allocating.
const THREAD_LOCAL: u32 = 1;

/// Valid while the modules and tensors of its calls live.
pub struct Graph {
    context: Arc<Context>,
    executable: Handle,
}

impl Graph {
    /// Capture turns a programmatic dependent launch into a programmatic edge, so kernels overlap in a graph as they do
    /// in a stream.
    pub fn capture<'a>(context: &Arc<Context>, calls: impl Iterator<Item = &'a Call>) -> Result<Graph> {
        let mut calls: Vec<_> = calls.map(Call::duplicate).collect();
        overlap(&mut calls, false);
        Graph::record(context, |stream| calls.iter().try_for_each(|call| context.driver.start(stream, call)))
    }

    /// Captures whatever `start` submits to the stream.
    pub fn record(context: &Arc<Context>, start: impl FnOnce(&Stream) -> Result<()>) -> Result<Graph> {
        Ok(Graph { context: context.clone(), executable: instantiate(context, context.stream()?, start)? })
    }

    pub fn start(&self) -> Result<()> {
        let stream = self.context.stream()?;
        // SAFETY: the graph and all that it refers to are live, and are freed only once the stream has drained.
        unsafe { self.context.api.replay(self.executable, stream.raw()) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the graph is this one's, and is not running.
        self.context.retire(|api| unsafe { api.destroy_executable(self.executable) });
    }
}

/// Makes an executable graph of whatever `start` puts in the context's own `stream`.
pub(super) fn instantiate(
    context: &Context,
    stream: Stream,
    start: impl FnOnce(&Stream) -> Result<()>,
) -> Result<Handle> {
    let api = context.api;
    let (mut graph, mut executable) = (Handle::NULL, Handle::NULL);
    // SAFETY: the context is current and its stream is held throughout. The capture is ended on every path, and
    // the captured graph is destroyed once, after its last use.
    unsafe {
        api.begin_capture(stream.raw(), THREAD_LOCAL)?;
        let started = start(&stream);
        let ended = api.end_capture(stream.raw(), &mut graph);
        let made = started.and(ended).and_then(|()| api.instantiate(&mut executable, graph, 0));
        if !graph.0.is_null() {
            let _ = api.destroy_graph(graph);
        }
        made?;
    }
    Ok(executable)
}

/// The GPU's time from before the first thing that `work` starts to the end of the last.
pub fn time(context: &Arc<Context>, work: impl FnOnce() -> Result<()>) -> Result<Duration> {
    let (start, end) = (Event::new(context)?, Event::new(context)?);
    start.record()?;
    work()?;
    end.record()?;
    context.stream()?.synchronize()?;
    let mut milliseconds = 0f32;
    // SAFETY: the context is current, both events are complete, and the pointer is to a live local.
    unsafe { context.api.elapsed(&mut milliseconds, start.event, end.event) }?;
    Ok(Duration::from_secs_f64(f64::from(milliseconds.max(0.0)) / 1e3))
}

pub(super) struct Event {
    context: Arc<Context>,
    event: Handle,
}

impl Event {
    pub fn new(context: &Arc<Context>) -> Result<Event> {
        context.driver.make_current()?;
        let mut event = Handle::NULL;
        // SAFETY: the context is current, and the pointer is to a live local.
        unsafe { context.api.create_event(&mut event, 0) }?;
        Ok(Event { context: context.clone(), event })
    }

    pub fn wait(&self) -> Result<()> {
        self.context.driver.make_current()?;
        // SAFETY: the event is live, and belongs to the current context.
        unsafe { self.context.api.wait_for_event(self.event) }
    }

    pub fn record(&self) -> Result<()> {
        let stream = self.context.stream()?;
        // SAFETY: the event and the stream are live, and belong to the current context.
        unsafe { self.context.api.record(self.event, stream.raw()) }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is this one's.
        self.context.retire(|api| unsafe { api.destroy_event(self.event) });
    }
}
