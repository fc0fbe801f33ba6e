//! Receives the bodies of requests, within a limit for each and a limit for all that are in memory at once.

use crate::error::ApiError;
use axum::body::{Body, BodyDataStream, HttpBody};
use axum::http::StatusCode;
use futures_util::StreamExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

const LARGEST_BODY: usize = 16 << 20;
/// A body up to this size is *small*. Some memory and threads are always reserved for small bodies.
const SMALL_BODY: usize = 256 << 10;
/// The limits on the total size of all bodies, for accepting a large body and a small one.
const MOST_HELD: [usize; 2] = [128 << 20, 192 << 20];
const BODY_TIMEOUT: Duration = Duration::from_secs(60);

/// Up to this much of a refused body is still read, because a client that is cut off while it writes sees no response.
const MOST_DISCARDED: usize = 4 * LARGEST_BODY;
/// Reading a refused body also stops once the client has paused for this long.
const DISCARD_PAUSE: Duration = Duration::from_secs(2);

pub struct Intake {
    /// Bytes count as they arrive, so that a client cannot hold memory just by announcing them.
    held: Arc<AtomicUsize>,
    large_turns: Arc<Semaphore>,
}

/// A body, which counts as held until it is dropped.
pub struct Received {
    bytes: Vec<u8>,
    held: Arc<AtomicUsize>,
    turn: Option<OwnedSemaphorePermit>,
}

impl Received {
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    async fn fill(&mut self, chunks: &mut BodyDataStream) -> Result<(), ApiError> {
        let announced = usize::try_from(HttpBody::size_hint(chunks).lower()).unwrap_or(usize::MAX);
        check_length(announced)?;
        while let Some(chunk) = chunks.next().await {
            let unreadable = |error| ApiError::new(StatusCode::BAD_REQUEST, format!("cannot read the body: {error}"));
            let chunk = chunk.map_err(unreadable)?;
            let length = announced.max(self.bytes.len() + chunk.len());
            check_length(length)?;
            let most = MOST_HELD[usize::from(length <= SMALL_BODY)];
            let more = |held: usize| Some(held + chunk.len()).filter(|&held| held <= most);
            if self.held.try_update(Relaxed, Relaxed, more).is_err() {
                let message = format!("the server holds {} MiB of request bodies; try again later", most >> 20);
                return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, message));
            }
            self.bytes.extend_from_slice(&chunk);
        }
        Ok(())
    }
}

impl Drop for Received {
    fn drop(&mut self) {
        self.held.fetch_sub(self.bytes.len(), Relaxed);
    }
}

impl Intake {
    /// At most `large_turns` large bodies are handed out at once.
    pub fn new(large_turns: usize) -> Intake {
        Intake { held: Arc::default(), large_turns: Arc::new(Semaphore::new(large_turns)) }
    }

    pub fn held_bytes(&self) -> usize {
        self.held.load(Relaxed)
    }

    pub async fn receive(&self, body: Body) -> Result<Received, ApiError> {
        let mut chunks = body.into_data_stream();
        let mut received = Received { bytes: Vec::new(), held: self.held.clone(), turn: None };
        let late =
            |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, format!("the body took over {} s", BODY_TIMEOUT.as_secs()));
        if let Err(refusal) = timeout(BODY_TIMEOUT, received.fill(&mut chunks)).await.map_err(late)? {
            discard(chunks);
            return Err(refusal);
        }
        if received.bytes.len() > SMALL_BODY {
            received.turn = self.large_turns.clone().acquire_owned().await.ok();
        }
        Ok(received)
    }
}

fn check_length(length: usize) -> Result<(), ApiError> {
    let message = || format!("the body is past the limit of {} MiB", LARGEST_BODY >> 20);
    if length > LARGEST_BODY { Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message())) } else { Ok(()) }
}

/// Reads the rest of a refused body in the background, and keeps none of it.
pub fn discard(mut chunks: BodyDataStream) {
    tokio::spawn(timeout(BODY_TIMEOUT, async move {
        let mut length = 0;
        while length <= MOST_DISCARDED
            && let Ok(Some(Ok(chunk))) = timeout(DISCARD_PAUSE, chunks.next()).await
        {
            length += chunk.len();
        }
    }));
}
