//! Memory that several ranks share, and the check that signals and waits order their accesses to it.
//!
//! Each rank is interpreted on a thread of its own. The check uses vector clocks, so it finds a missing signal or wait
//! however the threads happen to interleave.

use crate::fault::{Checked, require};
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::Range;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

/// How many of a flag's latest signals are remembered.
const HISTORY: usize = 16;

/// The order of what the ranks of one group have done so far. It outlives their launches.
#[derive(Debug, Default)]
pub struct Peers {
    state: Mutex<State>,
    signalled: Condvar,
}

/// Elements are known by their addresses.
#[derive(Debug, Default)]
struct State {
    /// For each rank, all that precedes its next launch.
    ranks: BTreeMap<u32, Clock>,
    elements: HashMap<usize, Accesses>,
    /// The values that each flag has had, oldest first, with what each signal released.
    flags: HashMap<usize, VecDeque<(i32, Clock)>>,
}

/// A tile, or at the scheduled level a block, of one launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Agent {
    rank: u32,
    launch: u64,
    unit: u32,
}

/// An access: who made it, and after how many signals.
type Stamp = (Agent, u32);

/// An element's last write, and the reads since.
#[derive(Debug, Default)]
struct Accesses {
    write: Option<Stamp>,
    reads: Vec<Stamp>,
}

/// A set of accesses that are known to be over.
#[derive(Clone, Debug, Default)]
struct Clock {
    /// For each rank, all of this many launches.
    launches: BTreeMap<u32, u64>,
    /// For agents of later launches, what came before this many signals.
    signals: BTreeMap<Agent, u32>,
}

impl Clock {
    fn launches_of(&self, rank: u32) -> u64 {
        self.launches.get(&rank).copied().unwrap_or(0)
    }

    fn has(&self, (agent, signals): Stamp) -> bool {
        agent.launch < self.launches_of(agent.rank) || self.signals.get(&agent).is_some_and(|&known| signals < known)
    }

    fn join(&mut self, other: &Clock) {
        for (&rank, &count) in &other.launches {
            self.launches.insert(rank, count.max(self.launches_of(rank)));
        }
        for (&agent, &count) in &other.signals {
            self.signals.entry(agent).and_modify(|own| *own = count.max(*own)).or_insert(count);
        }
        let launches = &self.launches;
        self.signals.retain(|agent, _| launches.get(&agent.rank).is_none_or(|&over| agent.launch >= over));
    }
}

impl Peers {
    /// Drops the records of a range of addresses, which has been allocated anew.
    pub fn forget(&self, addresses: Range<usize>) {
        let mut state = self.lock();
        state.elements.retain(|address, _| !addresses.contains(address));
        state.flags.retain(|address, _| !addresses.contains(address));
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// One launch of one rank. Dropping it ends the launch.
pub(super) struct Visit<'a> {
    peers: &'a Peers,
    rank: u32,
    before: Clock,
    units: HashMap<u32, Unit>,
}

struct Unit {
    agent: Agent,
    signals: u32,
    clock: Clock,
}

impl Unit {
    fn record(&self, accesses: &mut Accesses, writes: bool) -> Checked {
        let reads = accesses.reads.iter().filter(|_| writes).map(|stamp| (stamp, "read"));
        for (&(other, signals), verb) in accesses.write.iter().map(|stamp| (stamp, "written")).chain(reads) {
            require!(
                other == self.agent || self.clock.has((other, signals)),
                "rank {} has {verb} it, and no signal and wait order that before rank {} {} it",
                other.rank,
                self.agent.rank,
                if writes { "writes" } else { "reads" }
            );
        }
        accesses.reads.retain(|&stamp| !writes && stamp.0 != self.agent && !self.clock.has(stamp));
        let stamp = (self.agent, self.signals);
        if writes {
            accesses.write = Some(stamp);
        } else {
            accesses.reads.push(stamp);
        }
        Ok(())
    }
}

pub(super) fn read(element: &[AtomicU8]) -> u64 {
    element.iter().rev().fold(0, |bits, byte| bits << 8 | u64::from(byte.load(Relaxed)))
}

pub(super) fn write(element: &[AtomicU8], bits: u64) {
    element.iter().zip(bits.to_le_bytes()).for_each(|(byte, new)| byte.store(new, Relaxed));
}

/// Flags count upwards and may wrap around.
pub(super) fn has_reached(flag: i32, wanted: i32) -> bool {
    flag.wrapping_sub(wanted) >= 0
}

impl<'a> Visit<'a> {
    pub fn new(peers: &'a Peers, rank: u32) -> Visit<'a> {
        let before = peers.lock().ranks.entry(rank).or_default().clone();
        Visit { peers, rank, before, units: HashMap::new() }
    }

    fn unit(&mut self, unit: u32) -> &mut Unit {
        let agent = Agent { rank: self.rank, launch: self.before.launches_of(self.rank), unit };
        self.units.entry(unit).or_insert_with(|| Unit { agent, signals: 0, clock: self.before.clone() })
    }

    /// Records a load or a store of one element.
    pub fn access(&mut self, unit: u32, element: &[AtomicU8], writes: bool) -> Checked {
        let (mut state, address) = (self.peers.lock(), element.as_ptr().addr());
        if writes {
            state.flags.remove(&address);
        }
        self.unit(unit).record(state.elements.entry(address).or_default(), writes)
    }

    pub fn signal(&mut self, unit: u32, flag: &[AtomicU8], value: i32) -> Checked {
        let peers = self.peers;
        let (mut state, address, unit) = (peers.lock(), flag.as_ptr().addr(), self.unit(unit));
        unit.record(state.elements.entry(address).or_default(), true)?;
        unit.signals += 1;
        unit.clock.signals.insert(unit.agent, unit.signals);
        let history = state.flags.entry(address).or_insert_with(|| [(read(flag) as i32, Clock::default())].into());
        history.drain(..history.len().saturating_sub(HISTORY));
        history.push_back((value, unit.clock.clone()));
        write(flag, value.cast_unsigned().into());
        peers.signalled.notify_all();
        Ok(())
    }

    /// Returns whether the flag reached `wanted` in time. The unit learns only what the first sufficient signal released,
    /// since a device's wait might have ended there.
    pub fn wait(&mut self, unit: u32, flag: &[AtomicU8], wanted: i32, deadline: Instant) -> bool {
        let (peers, patience) = (self.peers, deadline.saturating_duration_since(Instant::now()));
        let is_early = |_: &mut State| !has_reached(read(flag) as i32, wanted);
        let waited = peers.signalled.wait_timeout_while(peers.lock(), patience, is_early);
        let (state, outcome) = waited.unwrap_or_else(PoisonError::into_inner);
        let latest = state.flags.get(&flag.as_ptr().addr()).into_iter().flat_map(|history| history.iter().rev());
        if let Some((_, released)) = latest.take_while(|(value, _)| has_reached(*value, wanted)).last() {
            self.unit(unit).clock.join(released);
        }
        !outcome.timed_out()
    }
}

impl Drop for Visit<'_> {
    fn drop(&mut self) {
        let mut after = self.before.clone();
        after.launches.insert(self.rank, after.launches_of(self.rank) + 1);
        self.units.values().for_each(|unit| after.join(&unit.clock));
        self.peers.lock().ranks.insert(self.rank, after);
    }
}
