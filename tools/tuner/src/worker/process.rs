//! The tuner's end of a worker: starting it, asking it with a deadline, and replacing it when it is lost.

use super::{Request, Setback};
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::collections::HashMap;
use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};
use tilewright_jit::{Error, lock};

/// How long a killed process may take to release its device. One that is stuck in the driver is abandoned.
const DYING: Duration = Duration::from_secs(10);

pub type Answer = Result<Value, Setback>;

/// The callers that wait for a response, by request number. `None` once the socket has closed.
type Waiting = Mutex<Option<HashMap<u64, Sender<Answer>>>>;

pub struct Worker {
    command: Vec<OsString>,
    /// The end of the budget.
    deadline: Mutex<Option<Instant>>,
    process: Mutex<Option<Arc<Process>>>,
    /// Numbers both requests and processes.
    counter: AtomicU64,
}

struct Process {
    number: u64,
    child: Mutex<Child>,
    socket: Mutex<UnixStream>,
    waiting: Arc<Waiting>,
}

impl Worker {
    pub fn new(command: &[OsString], deadline: Option<Instant>) -> Worker {
        Worker {
            command: command.to_vec(),
            deadline: deadline.into(),
            process: Mutex::default(),
            counter: AtomicU64::new(0),
        }
    }

    /// The id of the running process, which differs from those of its predecessors.
    pub fn life(&self) -> Option<u64> {
        lock(&self.process).as_ref().filter(|process| process.is_alive()).map(|process| process.number)
    }

    /// Any number of threads may ask at once. A process that takes longer than `patience` is killed.
    pub fn ask<T: DeserializeOwned>(&self, request: &Request, patience: Duration) -> Result<T, Setback> {
        let left = self.time_left();
        if left.is_zero() {
            return Err(Setback::OutOfTime);
        }
        let broken = |error: &dyn std::fmt::Display| Error::Failed(format!("cannot use a worker process: {error}"));
        let (process, number) = (self.process().map_err(|error| broken(&error))?, self.next());
        let line = serde_json::to_string(&(number, request)).map_err(|error| broken(&error))? + "\n";
        let (sender, receiver) = mpsc::channel();
        // If the socket has closed, the sender is dropped here and the receiver sees a disconnect. A failed write ends
        // the same way.
        lock(&process.waiting).as_mut().map(|waiting| waiting.insert(number, sender));
        let _ = lock(&process.socket).write_all(line.as_bytes());
        match receiver.recv_timeout(patience.min(left)) {
            Ok(answer) => Ok(serde_json::from_value(answer?).map_err(|error| broken(&error))?),
            Err(_) if self.time_left().is_zero() => Err(Setback::OutOfTime),
            Err(RecvTimeoutError::Disconnected) => Err(Setback::Crash(process.end())),
            Err(RecvTimeoutError::Timeout) => {
                process.end();
                Err(Setback::Hang(patience))
            }
        }
    }

    /// Kills the process. The next request starts a new one.
    pub fn dismiss(&self) {
        lock(&self.process).take().map(|process| process.end());
    }

    /// Ends the process for good. Later requests fail with `OutOfTime`.
    pub fn retire(&self) {
        *lock(&self.deadline) = Some(Instant::now());
        self.dismiss();
    }

    fn time_left(&self) -> Duration {
        lock(&self.deadline).map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(Instant::now()))
    }

    fn next(&self) -> u64 {
        self.counter.fetch_add(1, Ordering::Relaxed)
    }

    fn process(&self) -> io::Result<Arc<Process>> {
        let mut current = lock(&self.process);
        if let Some(process) = current.as_ref().filter(|process| process.is_alive()) {
            return Ok(process.clone());
        }
        let (ours, theirs) = UnixStream::pair()?;
        // The worker inherits this process's environment. What a driver prints must stay out of standard output.
        let child = Command::new(&self.command[0])
            .args(&self.command[1..])
            .stdin(OwnedFd::from(theirs))
            .stdout(io::stderr())
            .spawn()?;
        let waiting = Arc::new(Mutex::new(Some(HashMap::new())));
        let (answers, listeners) = (ours.try_clone()?, waiting.clone());
        thread::spawn(move || deliver(answers, &listeners));
        let process = Process { number: self.next(), child: child.into(), socket: ours.into(), waiting };
        Ok(current.insert(Arc::new(process)).clone())
    }
}

fn deliver(socket: UnixStream, waiting: &Waiting) {
    let lines = BufReader::new(socket).lines().map_while(Result::ok);
    for (number, answer) in lines.map_while(|line| serde_json::from_str::<(u64, Answer)>(&line).ok()) {
        if let Some(sender) = lock(waiting).as_mut().and_then(|waiting| waiting.remove(&number)) {
            let _ = sender.send(answer);
        }
    }
    *lock(waiting) = None;
}

impl Process {
    fn is_alive(&self) -> bool {
        lock(&self.waiting).is_some()
    }

    /// Kills it unless it is dead, and says how it ended.
    fn end(&self) -> String {
        *lock(&self.waiting) = None;
        let (mut child, start) = (lock(&self.child), Instant::now());
        let _ = child.kill();
        while start.elapsed() < DYING {
            match child.try_wait() {
                Ok(Some(status)) => return format!("the worker ended with {status}"),
                Ok(None) => thread::sleep(Duration::from_millis(2)),
                Err(_) => break,
            }
        }
        "the worker stopped answering".into()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.end();
    }
}
