//! Forms a group: of threads within a process, and over TCP between machines.

use super::Group;
use super::link::SILENCE;
use crate::Error;
use crate::error::Result;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream, ToSocketAddrs};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

/// A rank's first line is this, its number and the number of ranks. The last word is the protocol's version.
const GREETING: &str = "tilewright ranks 1";
const GREETING_BYTES: u64 = 64;
const GREETING_TIME: Duration = Duration::from_secs(2);

/// How long nodes wait for each other, and how often they poll.
const PATIENCE: Duration = Duration::from_secs(600);
const PAUSE: Duration = Duration::from_millis(50);

/// The rendezvous of several nodes. Each has an equal, contiguous range of the ranks.
#[derive(Clone, Debug)]
pub struct Meeting {
    /// `HOST:PORT`, on which machine 0 listens.
    pub address: String,
    pub nodes: usize,
    pub node: usize,
}

impl Meeting {
    /// Which of `size` ranks are on this machine.
    pub fn ranks(meeting: Option<&Meeting>, size: usize) -> Result<Range<usize>> {
        let (nodes, node) = meeting.map_or((1, 0), |it| (it.nodes, it.node));
        if nodes == 0 || !size.is_multiple_of(nodes) {
            return Err(Error::Input(format!("{size} ranks cannot be shared equally among {nodes} nodes")));
        }
        if node >= nodes {
            return Err(Error::Input(format!("there is no node {node}; the last of {nodes} is {}", nodes - 1)));
        }
        Ok(node * (size / nodes)..(node + 1) * (size / nodes))
    }

    fn bad_address(&self, why: impl std::fmt::Display) -> Error {
        Error::Input(format!("cannot meet the other nodes at `{}`: {why}", self.address))
    }

    fn call(&self, rank: usize, size: usize, deadline: Instant) -> Result<TcpStream> {
        let addresses: Vec<_> = self.address.to_socket_addrs().map_err(|error| self.bad_address(error))?.collect();
        let greet = |address| -> io::Result<TcpStream> {
            let mut stream = TcpStream::connect_timeout(address, SILENCE)?;
            stream.set_nodelay(true)?;
            stream.write_all(format!("{GREETING} {rank} {size}\n").as_bytes()).map(|()| stream)
        };
        loop {
            if let Some(stream) = addresses.iter().find_map(|address| greet(address).ok()) {
                return Ok(stream);
            }
            if Instant::now() > deadline {
                let (address, seconds) = (&self.address, PATIENCE.as_secs());
                return Err(Error::Failed(format!("node 0 has not answered at {address} in {seconds} s")));
            }
            std::thread::sleep(PAUSE);
        }
    }

    fn host(&self, leader: &mut Group, silence: Duration, deadline: Instant) -> Result<()> {
        let listener = TcpListener::bind(&self.address).and_then(|it| it.set_nonblocking(true).map(|()| it));
        let (listener, size) = (listener.map_err(|error| self.bad_address(error))?, leader.size);
        while let Some(missing) = (1..size).find(|&rank| leader.links.iter().all(|link| link.0 != rank)) {
            leader.health().check()?;
            if Instant::now() > deadline {
                return Err(Error::Failed(format!("rank {missing} has not come in {} s", PATIENCE.as_secs())));
            }
            let Some((stream, [rank, theirs])) = listener.accept().ok().and_then(|(stream, _)| greeted(stream)) else {
                std::thread::sleep(PAUSE);
                continue;
            };
            let is_taken = rank == 0 || leader.links.iter().any(|link| link.0 == rank);
            // Link before validating, so that a refused rank is told why.
            leader.link(rank, stream, silence)?;
            if theirs != size {
                return Err(Error::Input(format!("a node has come for {theirs} ranks, and node 0 has {size}")));
            }
            if is_taken || rank >= size {
                return Err(Error::Input(format!("two nodes say that they have rank {rank}")));
            }
        }
        Ok(())
    }
}

/// Reads a peer's greeting: its rank and the number of ranks. `None` if the peer does not speak this protocol.
fn greeted(stream: TcpStream) -> Option<(TcpStream, [usize; 2])> {
    stream
        .set_nonblocking(false)
        .and(stream.set_nodelay(true))
        .and(stream.set_read_timeout(Some(GREETING_TIME)))
        .ok()?;
    let mut line = String::new();
    // A byte at a time, since frames follow.
    BufReader::with_capacity(1, (&stream).take(GREETING_BYTES)).read_line(&mut line).ok()?;
    let (rank, size) = line.strip_prefix(GREETING)?.strip_prefix(' ')?.trim_end().split_once(' ')?;
    let numbers = [rank.parse().ok()?, size.parse().ok()?];
    Some((stream, numbers))
}

impl Group {
    /// Waits until all `size` ranks have joined, and returns the groups of this node's ranks.
    pub fn form(size: usize, meeting: Option<&Meeting>) -> Result<Vec<Group>> {
        Group::form_with(size, meeting, SILENCE)
    }

    pub(super) fn form_with(size: usize, meeting: Option<&Meeting>, silence: Duration) -> Result<Vec<Group>> {
        let mut groups: Vec<_> = Meeting::ranks(meeting, size)?.map(|rank| Group::new(rank, size)).collect();
        let deadline = Instant::now() + PATIENCE;
        if let Some(meeting) = meeting.filter(|it| it.node > 0) {
            for group in &mut groups {
                group.link(0, meeting.call(group.rank, size, deadline)?, silence)?;
            }
        } else if let Some((leader, others)) = groups.split_first_mut() {
            for other in others {
                let (near, far) = UnixStream::pair().map_err(|error| Error::Failed(format!("no socket: {error}")))?;
                // A link uses only operations that all stream sockets have, so a Unix socket can stand in for a TCP
                // one.
                let [near, far] = [near, far].map(|end| TcpStream::from(OwnedFd::from(end)));
                leader.link(other.rank, near, silence)?;
                other.link(0, far, silence)?;
            }
            if let Some(meeting) = meeting {
                meeting.host(leader, silence, deadline).map_err(|error| leader.fail(error))?;
            }
        }
        Ok(groups)
    }
}
