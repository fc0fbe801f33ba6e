//! A connection between two ranks, which notices when the other end has gone.
//!
//! One thread reads all incoming frames and another sends heartbeats, so a silent peer is dead and not just busy.

use super::Health;
use crate::Error;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

/// A rank is considered dead if it has been silent for this long, or if one of its graphs has run for this long.
pub const SILENCE: Duration = Duration::from_secs(15);
const BEATS_IN_A_SILENCE: u32 = 8;

/// Frame kinds. A frame is one of these bytes, the body's length in 8 bytes, and the body.
const BEAT: u8 = 0;
const MESSAGE: u8 = 1;
const GOODBYE: u8 = 2;
const FAILED: u8 = 3;
const BAD_INPUT: u8 = 4;

/// Incoming messages. `None` marks the end.
pub type Inbox = Receiver<Option<Vec<u8>>>;

pub struct Link {
    stream: TcpStream,
    writing: Mutex<()>,
    arrivals: Sender<Option<Vec<u8>>>,
}

impl Link {
    /// `peer` is the rank at the other end. Whatever goes wrong with the link fails `health`.
    pub fn open(stream: TcpStream, peer: usize, silence: Duration, health: &Health) -> io::Result<(Arc<Link>, Inbox)> {
        stream.set_read_timeout(Some(silence))?;
        stream.set_write_timeout(Some(silence))?;
        let (arrivals, inbox) = channel();
        let link = Arc::new(Link { stream, writing: Mutex::new(()), arrivals });
        let (listener, beater, ender, watched) = (link.clone(), link.clone(), link.clone(), health.clone());
        let thread = |job: &str| std::thread::Builder::new().name(format!("{job}-{peer}"));
        thread("listen").spawn(move || {
            let failure = listener.listen(peer, silence);
            // Shut down first, so that no writer is left waiting for this peer.
            let _ = listener.stream.shutdown(Shutdown::Both);
            failure.into_iter().for_each(|error| watched.fail(error));
            let _ = listener.arrivals.send(None);
        })?;
        let own = health.clone();
        thread("beat").spawn(move || {
            while beater.write(BEAT, &[]).is_ok() {
                own.look_for_hang(silence);
                std::thread::sleep(silence / BEATS_IN_A_SILENCE);
            }
        })?;
        health.on_failure(move |error| {
            let _ = ender.arrivals.send(None);
            ender.close(Some(error));
        });
        Ok((link, inbox))
    }

    /// On failure this shuts the stream down, and the listener thread reports the error.
    pub fn send(&self, message: &[u8]) {
        if self.write(MESSAGE, message).is_err() {
            let _ = self.stream.shutdown(Shutdown::Both);
        }
    }

    /// Sends the failure to the peer, or a goodbye if there is none, and closes the link.
    pub fn close(&self, failure: Option<&Error>) {
        let kind = failure.map_or(GOODBYE, |error| if error.is_bad_input() { BAD_INPUT } else { FAILED });
        let _ = self.write(kind, failure.map(Error::to_string).unwrap_or_default().as_bytes());
        let _ = self.stream.shutdown(Shutdown::Write);
    }

    fn write(&self, kind: u8, body: &[u8]) -> io::Result<()> {
        let frame = [&[kind][..], &(body.len() as u64).to_le_bytes(), body].concat();
        let _turn = self.writing.lock().unwrap_or_else(PoisonError::into_inner);
        (&self.stream).write_all(&frame)
    }

    fn read(&self) -> io::Result<(u8, Vec<u8>)> {
        let mut head = [0; 9];
        (&self.stream).read_exact(&mut head)?;
        let [kind, length @ ..] = head;
        // The buffer grows as bytes arrive, so a bogus length cannot force a large allocation.
        let (length, mut body) = (u64::from_le_bytes(length), Vec::new());
        if (&self.stream).take(length).read_to_end(&mut body)? as u64 != length {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        Ok((kind, body))
    }

    /// Reads frames until the link ends. Returns the failure, unless it ended cleanly.
    fn listen(&self, peer: usize, silence: Duration) -> Option<Error> {
        let why = loop {
            match self.read() {
                Ok((BEAT, _)) => {}
                Ok((MESSAGE, body)) => drop(self.arrivals.send(Some(body))),
                Ok((GOODBYE, _)) => return None,
                Ok((BAD_INPUT, text)) => return Some(Error::Input(String::from_utf8_lossy(&text).into())),
                Ok((FAILED, text)) => return Some(Error::Failed(String::from_utf8_lossy(&text).into())),
                Ok(_) => break "it sent something that is not of the protocol".into(),
                Err(error) => match error.kind() {
                    ErrorKind::WouldBlock | ErrorKind::TimedOut => {
                        break format!("it has been silent for {} s", silence.as_secs_f64());
                    }
                    ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset => break "its connection closed".into(),
                    _ => break error.to_string(),
                },
            }
        };
        Some(Error::Failed(format!("rank {peer} is dead: {why}")))
    }
}
