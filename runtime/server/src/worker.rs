//! The thread that steps the engine, and its watchdog.
//!
//! A step that fails, panics or times out leaves the device in an unknown state. All current and future requests then
//! fail, and the server exits so that a supervisor can restart it.

use crate::choice::Text;
use crate::error::ApiError;
use axum::http::StatusCode;
use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};
use tilewright_engine::{Engine, Error, Event, Health, Request, Stats};
use tilewright_jit::lock;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot, watch};

pub struct Worker {
    /// The choices of a request go together, so that they start in the same step.
    submissions: mpsc::Sender<Vec<(Request, Client)>>,
    /// One for each request that may be running or waiting.
    places: Arc<Semaphore>,
    pub status: Arc<Status>,
}

#[derive(Default)]
pub struct Status {
    stats: Mutex<Stats>,
    step_started: Mutex<Option<Instant>>,
    failure: watch::Sender<Option<String>>,
    ranks: Option<Health>,
}

struct Client {
    /// Unbounded, so that a slow client blocks nobody. It never holds more than the request's tokens.
    events: UnboundedSender<Event>,
    /// If set, stop strings are matched on this thread, so that the request ends in the step that completes one.
    text: Option<Text>,
    submitted: Instant,
    admission: Option<oneshot::Sender<Admission>>,
    _place: OwnedSemaphorePermit,
}

/// How a request first joined the batch.
pub struct Admission {
    pub waited: Duration,
    pub cached_tokens: usize,
}

/// One request's events. Dropping it cancels the request.
pub struct Events {
    events: UnboundedReceiver<Event>,
    admission: oneshot::Receiver<Admission>,
    failure: watch::Receiver<Option<String>>,
}

fn unavailable(why: &str) -> ApiError {
    ApiError::new(StatusCode::SERVICE_UNAVAILABLE, format!("the engine has stopped: {why}"))
}

impl Worker {
    /// The thread ends when this is dropped and its requests are over.
    pub fn start(engine: Engine, places: usize) -> (Worker, JoinHandle<()>) {
        let ((submissions, received), status) =
            (mpsc::channel(), Arc::new(Status { ranks: engine.health(), ..Status::default() }));
        let own = status.clone();
        let thread = std::thread::spawn(move || {
            // Declared outside `catch_unwind`, so that no client sees its events end before the failure is recorded.
            let mut clients = HashMap::new();
            match catch_unwind(AssertUnwindSafe(|| work(engine, &received, &mut clients, &own))) {
                Ok(Ok(())) => {}
                Ok(Err(error)) => own.fail(error.to_string()),
                Err(_) => own.fail("a bug in Tilewright; please report it".into()),
            }
        });
        (Worker { submissions, places: Arc::new(Semaphore::new(places)), status }, thread)
    }

    /// Takes all of the requests or none.
    pub fn submit(&self, requests: Vec<(Request, Option<Text>)>) -> Result<Vec<Events>, ApiError> {
        self.status.health()?;
        let full = |_| ApiError::new(StatusCode::TOO_MANY_REQUESTS, "the queue is full; try again later");
        let places = requests.iter().map(|_| self.places.clone().try_acquire_owned().map_err(full));
        let places = places.collect::<Result<Vec<_>, _>>()?;
        let client = |((request, text), _place)| {
            let ((sender, events), (admit, admission)) = (unbounded_channel(), oneshot::channel());
            let events = Events { events, admission, failure: self.status.failure.subscribe() };
            (
                (request, Client { events: sender, text, submitted: Instant::now(), admission: Some(admit), _place }),
                events,
            )
        };
        let (submission, events) = requests.into_iter().zip(places).map(client).unzip();
        // If the thread has exited, the event streams report why.
        let _ = self.submissions.send(submission);
        Ok(events)
    }
}

fn work(
    mut engine: Engine,
    submissions: &mpsc::Receiver<Vec<(Request, Client)>>,
    clients: &mut HashMap<tilewright_engine::Ticket, Client>,
    status: &Status,
) -> Result<(), Error> {
    while status.health().is_ok() {
        let first = match engine.is_idle().then(|| submissions.recv()) {
            Some(Err(mpsc::RecvError)) => break,
            first => first.and_then(Result::ok),
        };
        for submission in first.into_iter().chain(submissions.try_iter()) {
            let (requests, own): (_, Vec<_>) = submission.into_iter().unzip();
            match engine.add_together(requests) {
                Ok(tickets) => clients.extend(tickets.into_iter().zip(own)),
                Err(error) => own.iter().for_each(|client| drop(client.events.send(Event::Failed(error.to_string())))),
            }
        }
        clients.extract_if(|_, client| client.events.is_closed()).for_each(|(ticket, _)| engine.cancel(ticket));

        let start = Instant::now();
        *lock(&status.step_started) = Some(start);
        let events = engine.step()?;
        *lock(&status.step_started) = None;
        *lock(&status.stats) = engine.stats();
        for &(ticket, cached_tokens) in engine.admitted() {
            if let Some(client) = clients.get_mut(&ticket)
                && let Some(admission) = client.admission.take()
            {
                let _ = admission.send(Admission { waited: start - client.submitted, cached_tokens });
            }
        }
        for (ticket, event) in events {
            let Some(client) = clients.get_mut(&ticket) else { continue };
            let (events, is_stopped) = (client.events.clone(), client.is_stopped_by(&event));
            if is_stopped {
                engine.cancel(ticket);
                *lock(&status.stats) = engine.stats();
            }
            // Free its queue slot first, so that the client can send its next request at once.
            if is_stopped || matches!(event, Event::Finished(_) | Event::Failed(_)) {
                clients.remove(&ticket);
            }
            let _ = events.send(event);
        }
    }
    Ok(())
}

impl Client {
    fn is_stopped_by(&mut self, event: &Event) -> bool {
        let (Some(text), &Event::Token { id, is_stop: false, .. }) = (&mut self.text, event) else { return false };
        text.push(id).is_ok_and(|(_, is_stopped)| is_stopped)
    }
}

impl Status {
    pub fn stats(&self) -> Stats {
        *lock(&self.stats)
    }

    fn failure(&self) -> Option<String> {
        self.failure.borrow().clone()
    }

    pub fn health(&self) -> Result<(), ApiError> {
        self.failure().map_or(Ok(()), |why| Err(unavailable(&why)))
    }

    /// Why the engine can take no more steps, if it cannot.
    pub fn stopped(&self) -> Option<String> {
        self.failure().or_else(|| self.dead_rank())
    }

    fn dead_rank(&self) -> Option<String> {
        self.ranks.as_ref()?.check().err().map(|error| error.to_string())
    }

    /// Records a failure and stops the other ranks, which would otherwise block their GPUs in an all-reduce for ever.
    fn fail(&self, why: String) {
        self.ranks.iter().for_each(|ranks| ranks.give_up(&why));
        self.failure.send_modify(|failure| _ = failure.get_or_insert(why));
    }

    /// Waits for a failure, and returns it. A step that takes longer than `limit` is a failure, and so is a dead rank.
    pub async fn watch(&self, limit: Duration) -> String {
        loop {
            self.dead_rank().into_iter().for_each(|why| self.fail(why));
            if lock(&self.step_started).is_some_and(|start| start.elapsed() > limit) {
                self.fail(format!("a step took longer than --step-timeout ({} s)", limit.as_secs_f64()));
            }
            if let Some(why) = self.failure() {
                return why;
            }
            tokio::time::sleep((limit / 4).min(Duration::from_millis(100))).await;
        }
    }
}

impl Events {
    /// It is there once, and no later than the first token.
    pub fn take_admission(&mut self) -> Option<Admission> {
        self.admission.try_recv().ok()
    }

    pub async fn next(&mut self) -> Result<Event, ApiError> {
        tokio::select! {
            biased;
            Some(event) = self.events.recv() => Ok(event),
            failure = self.failure.wait_for(Option::is_some) => {
                Err(unavailable(failure.as_ref().ok().and_then(|why| why.as_deref()).unwrap_or("it was shut down")))
            }
        }
    }
}
