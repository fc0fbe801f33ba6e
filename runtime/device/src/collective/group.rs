//! One rank's membership in a group. The first failure of any rank is broadcast to all, and ends every wait.

use super::link::{Inbox, Link};
use crate::Error;
use crate::error::Result;
use std::net::TcpStream;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

type Reaction = Box<dyn FnOnce(&Error) + Send>;

/// Whether a group has failed, for any thread to ask.
#[derive(Clone, Default)]
pub struct Health(Arc<State>);

#[derive(Default)]
struct State {
    /// The first failure, or `None` if the group was dropped without one.
    end: OnceLock<Option<Error>>,
    reactions: Mutex<Vec<Reaction>>,
    /// When this rank started a graph that is not yet known to be over.
    graph_started: Mutex<Option<Instant>>,
}

impl Health {
    pub fn check(&self) -> Result<()> {
        self.0.end.get().cloned().flatten().map_or(Ok(()), Err)
    }

    pub(super) fn fail(&self, error: Error) {
        self.end(Some(error));
    }

    /// Fails the whole group, for an external reason.
    pub fn give_up(&self, why: &str) {
        self.fail(Error::Failed(why.into()));
    }

    pub(super) fn set_graph_started(&self, time: Option<Instant>) {
        *self.0.graph_started.lock().unwrap_or_else(PoisonError::into_inner) = time;
    }

    /// Fails the group if a graph has run longer than `limit`. A rank whose GPU hangs still sends heartbeats, so the
    /// others would wait in their all-reduces forever.
    pub(super) fn look_for_hang(&self, limit: Duration) {
        let started = *self.0.graph_started.lock().unwrap_or_else(PoisonError::into_inner);
        if started.is_some_and(|started| started.elapsed() > limit) {
            let seconds = limit.as_secs_f64();
            self.give_up(&format!("a rank is dead: its GPU or its link hangs, since a step has taken {seconds} s"));
        }
    }

    /// Ends the group. Only the first call's `failure` is kept.
    fn end(&self, failure: Option<Error>) {
        let first = self.0.end.get_or_init(|| failure);
        let reactions = std::mem::take(&mut *self.0.reactions.lock().unwrap_or_else(PoisonError::into_inner));
        if let Some(error) = first {
            reactions.into_iter().for_each(|react| react(error));
        }
    }

    pub(super) fn on_failure(&self, react: impl FnOnce(&Error) + Send + 'static) {
        self.0.reactions.lock().unwrap_or_else(PoisonError::into_inner).push(Box::new(react));
        self.check().err().into_iter().for_each(|error| self.fail(error));
    }
}

/// Rank 0 is the *leader*. Dropping its group shuts the other ranks down cleanly; dropping any other rank's is a
/// failure.
pub struct Group {
    pub(super) rank: usize,
    pub(super) size: usize,
    /// In the order of their ranks.
    pub(super) links: Vec<(usize, Arc<Link>, Inbox)>,
    health: Health,
}

impl Group {
    pub(super) fn new(rank: usize, size: usize) -> Group {
        Group { rank, size, links: Vec::new(), health: Health::default() }
    }

    pub(super) fn link(&mut self, peer: usize, stream: TcpStream, silence: Duration) -> Result<()> {
        let opened = Link::open(stream, peer, silence, &self.health);
        let (link, inbox) = opened.map_err(|error| Error::Failed(format!("cannot link to rank {peer}: {error}")))?;
        self.links.insert(self.links.partition_point(|other| other.0 < peer), (peer, link, inbox));
        Ok(())
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn health(&self) -> &Health {
        &self.health
    }

    /// Tells all ranks that this one cannot go on, and gives the group's first failure.
    pub fn fail(&self, error: Error) -> Error {
        let text = format!("rank {}: {error}", self.rank);
        self.health.fail(if error.is_bad_input() { Error::Input(text) } else { Error::Failed(text) });
        self.health.check().err().unwrap_or(error)
    }

    /// From the leader to all others, or from another to the leader.
    pub fn send(&self, message: &[u8]) -> Result<()> {
        self.links.iter().for_each(|(_, link, _)| link.send(message));
        self.health.check()
    }

    /// The leader's next message, or `None` once the leader has shut the group down.
    pub fn receive(&self) -> Result<Option<Vec<u8>>> {
        let message = self.links[0].2.recv().ok().flatten();
        self.health.check().map(|()| message)
    }

    /// Waits until all ranks have called it.
    pub fn barrier(&self) -> Result<()> {
        self.agree(Vec::new(), |_| Ok(Vec::new())).map(drop)
    }

    /// The leader calls `decide` on every rank's `own`, in order, and all get the result.
    pub fn agree(&self, own: Vec<u8>, decide: impl FnOnce(Vec<Vec<u8>>) -> Result<Vec<u8>>) -> Result<Vec<u8>> {
        let next = |(peer, _, inbox): &(usize, Arc<Link>, Inbox)| {
            let message = inbox.recv().ok().flatten();
            self.health.check()?;
            message.ok_or_else(|| Error::Failed(format!("rank {peer} has left")))
        };
        if self.rank > 0 {
            self.send(&own)?;
            return next(&self.links[0]);
        }
        let decided = decide([Ok(own)].into_iter().chain(self.links.iter().map(next)).collect::<Result<_>>()?)?;
        self.send(&decided).map(|()| decided)
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        let left = Error::Failed(format!("rank {} has stopped", self.rank));
        if std::thread::panicking() {
            self.health.fail(left.clone());
        }
        // Link errors after this point are expected, and are not reported.
        self.health.end(None);
        let failure = self.health.check().err().or(Some(left).filter(|_| self.rank > 0));
        self.links.iter().for_each(|(_, link, _)| link.close(failure.as_ref()));
    }
}
