//! Starts the server, and stops it.

use crate::connections::serve;
use crate::intake::Intake;
use crate::metrics::Metrics;
use crate::routes::{loading, router};
use crate::worker::{Status, Worker};
use crate::{Parsers, RequestLog};
use axum::Router;
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, SystemTime};
use tilewright_engine::{ChatTemplate, Engine, Error, Grammars, Limits, Sampling, Stats, Tokenizer};
use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{oneshot, watch};

/// Threads for connections, and as many for parsing and tokenising, which bounds the memory that those take.
const THREADS: usize = 4;

/// Longer than the minute for which proxies commonly keep an idle connection, so that they are the ones to close it.
const HEADER_TIMEOUT: Duration = Duration::from_secs(75);

/// How often the engine's health is polled, and how long clients then get to receive the error if it has stopped.
const HEALTH_PERIOD: Duration = Duration::from_millis(100);
const LAST_WORDS: Duration = Duration::from_secs(2);

pub struct Settings {
    /// What clients call the model.
    pub name: String,
    pub vocabulary: usize,
    /// Without one, prompts and texts are token ids.
    pub tokenizer: Option<Tokenizer>,
    pub template: Option<ChatTemplate>,
    /// For the settings that a request leaves out.
    pub sampling: Sampling,
    pub parsers: Parsers,
    pub api_key: Option<String>,
    pub request_log: Option<RequestLog>,
    /// How many sequences may wait beyond a full batch.
    pub max_queue: usize,
    pub step_timeout: Duration,
}

impl Settings {
    /// For a server that a command runs for itself. It has no text, and none of the model's sampling defaults.
    pub fn private(name: String, vocabulary: usize, step_timeout: Duration) -> Settings {
        let (tokenizer, template, sampling, parsers, api_key, request_log) = Default::default();
        let max_queue = 512;
        Settings {
            name,
            vocabulary,
            tokenizer,
            template,
            sampling,
            parsers,
            api_key,
            request_log,
            max_queue,
            step_timeout,
        }
    }
}

pub(crate) struct App {
    pub settings: Settings,
    pub limits: Limits,
    pub worker: Worker,
    pub intake: Intake,
    pub metrics: Metrics,
    pub started: u64,
    /// Each reply holds a clone until all of it is written.
    pub replies: Arc<()>,
    stop_tokens: Vec<u32>,
    grammars: OnceLock<Result<Grammars, Error>>,
}

impl App {
    /// The first call indexes the vocabulary.
    pub fn grammars(&self) -> Result<&Grammars, &Error> {
        let Settings { tokenizer, vocabulary, .. } = &self.settings;
        let index = || {
            let tokenizer = tokenizer.as_ref().ok_or_else(|| Error::Input("the model has no tokenizer".into()))?;
            Grammars::new(tokenizer, *vocabulary, &self.stop_tokens)
        };
        self.grammars.get_or_init(index).as_ref()
    }

    /// How many sequences may be running or waiting.
    pub fn places(&self) -> usize {
        self.limits.sequences + self.settings.max_queue
    }
}

/// Seconds since 1970.
pub(crate) fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

/// A port that answers every request with 503, until it is given an engine.
pub struct Port {
    runtime: Runtime,
    address: SocketAddr,
    routers: watch::Sender<Router>,
    serving: tokio::task::JoinHandle<()>,
    drain: oneshot::Sender<()>,
    log: fn(&str),
}

impl Port {
    /// Raises the process's soft limit of open files to its hard one, since each connection is a file. `log` takes the
    /// lines that are meant for the operator.
    pub fn open(listener: TcpListener, log: fn(&str)) -> io::Result<Port> {
        if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
            log(&format!("warning: cannot raise the limit of open files: {error}"));
        }
        let runtime =
            Builder::new_multi_thread().worker_threads(THREADS).max_blocking_threads(THREADS).enable_all().build()?;
        let address = listener.local_addr()?;
        listener.set_nonblocking(true)?;
        let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener) })?;
        let ((routers, routed), (drain, draining)) = (watch::channel(loading()), oneshot::channel());
        let serving = runtime.spawn(serve(listener, routed, HEADER_TIMEOUT, draining, log));
        Ok(Port { runtime, address, routers, serving, drain, log })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn serve(self, engine: Engine, settings: Settings) -> Server {
        let Port { runtime, address, routers, serving, drain, log } = self;
        let (limits, step_timeout) = (engine.limits(), settings.step_timeout);
        let (stop_tokens, grammars) = (engine.stop_tokens().to_vec(), OnceLock::new());
        let (worker, engine) = Worker::start(engine, limits.sequences + settings.max_queue);
        let (status, watched) = (worker.status.clone(), worker.status.clone());
        runtime.spawn(async move { log(&format!("the engine has stopped: {}", watched.watch(step_timeout).await)) });

        let (intake, metrics) = (Intake::new(THREADS / 2), Metrics::default());
        let app = App {
            settings,
            limits,
            worker,
            intake,
            metrics,
            started: now(),
            replies: Arc::default(),
            stop_tokens,
            grammars,
        };
        let replies = Arc::downgrade(&app.replies);
        drop(routers.send_replace(router(Arc::new(app))));
        Server { runtime, address, status, engine, serving, drain, replies, signals: None }
    }
}

/// A port with its engine.
pub struct Server {
    runtime: Runtime,
    address: SocketAddr,
    status: Arc<Status>,
    engine: std::thread::JoinHandle<()>,
    serving: tokio::task::JoinHandle<()>,
    drain: oneshot::Sender<()>,
    replies: Weak<()>,
    signals: Option<[Signal; 2]>,
}

impl Server {
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn stats(&self) -> Stats {
        self.status.stats()
    }

    /// Calls `ready` once SIGTERM and SIGINT no longer end the process, and waits for either, or for the engine to
    /// stop. True for a signal.
    pub fn wait_for_signal(&mut self, ready: impl FnOnce()) -> io::Result<bool> {
        let (signals, status) = (&mut self.signals, &self.status);
        self.runtime.block_on(async {
            *signals = Some(catch_signals()?);
            ready();
            while status.stopped().is_none() {
                if tokio::time::timeout(HEALTH_PERIOD, next_signal(signals)).await.is_ok() {
                    return Ok(true);
                }
            }
            Ok(false)
        })
    }

    /// Stops accepting connections, and lets the requests in flight finish: for at most `limit`, or until another
    /// signal.
    pub fn drain(self, limit: Duration) -> Result<(), Error> {
        let Server { runtime, status, engine, serving, drain, replies, mut signals, .. } = self;
        drop(drain);
        let last_words = async {
            while status.stopped().is_none() {
                tokio::time::sleep(HEALTH_PERIOD).await;
            }
            tokio::time::sleep(LAST_WORDS).await;
        };
        let is_drained = runtime.block_on(async {
            tokio::select! {
                _ = serving => true,
                () = tokio::time::sleep(limit) => false,
                () = last_words => false,
                () = next_signal(&mut signals) => false,
            }
        });
        if let Some(why) = status.stopped() {
            return Err(Error::Failed(format!("the engine had stopped: {why}")));
        }
        let Stats { running, waiting, .. } = status.stats();
        if !is_drained && running + waiting > 0 {
            return Err(Error::Failed(format!("stopped with {} sequences unfinished", running + waiting)));
        }
        // One reference belongs to the app itself.
        if !is_drained && replies.strong_count() > 1 {
            return Err(Error::Failed(format!("stopped with {} replies not fully sent", replies.strong_count() - 1)));
        }
        drop(runtime);
        engine.join().map_err(|_| Error::Failed("the engine's thread panicked".into()))
    }
}

/// Delays the exit of a follower node. A cluster manager signals it together with node 0, which still needs it to
/// drain. From now on, `end` is called `limit` after the first SIGTERM or SIGINT, or at the second.
pub fn outlast_signal(limit: Duration, first: fn(), end: fn()) -> io::Result<()> {
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let mut signals = Some(runtime.block_on(async { catch_signals() })?);
    let wait = async move {
        next_signal(&mut signals).await;
        first();
        let _ = tokio::time::timeout(limit, next_signal(&mut signals)).await;
        end();
    };
    std::thread::Builder::new().spawn(move || runtime.block_on(wait)).map(drop)
}

fn catch_signals() -> io::Result<[Signal; 2]> {
    Ok([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?])
}

async fn next_signal(signals: &mut Option<[Signal; 2]>) {
    let Some([terminate, interrupt]) = signals else { return std::future::pending().await };
    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
}
