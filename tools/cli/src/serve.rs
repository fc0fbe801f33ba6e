//! `tilewright serve`: an OpenAI-compatible server.

use crate::flags::Global;
use crate::model::{EngineFlags, ModelFlags, load_sampling};
use crate::outcome::{Error, Outcome, finish, say};
use serde_json::json;
use std::fs::File;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tilewright_engine::{ChatTemplate, Config, Penalties, Sampling, Tokenizer};
use tilewright_server::{Parsers, Port, RequestLog, Settings, outlast_signal};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelFlags,
    /// The target, for a device that runs more than one
    #[arg(long)]
    target: Option<String>,
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// 0 takes any free port
    #[arg(long, default_value_t = 8000)]
    port: u16,
    /// The bearer token that all requests but /health and /metrics must have
    #[arg(long, value_name = "KEY", env = "TILEWRIGHT_API_KEY", hide_env_values = true, value_parser = key)]
    api_key: Option<String>,
    /// What clients call the model [default: --model]
    #[arg(long, value_name = "NAME")]
    served_name: Option<String>,
    /// How many sequences may wait beyond a full batch; more get status 429
    #[arg(long, value_name = "N", default_value_t = 1024)]
    max_queue: u16,
    /// If one engine step takes longer than this, fail all requests in flight and exit with status 1
    #[arg(long, value_name = "SECONDS", default_value = "120", value_parser = seconds)]
    step_timeout: Duration,
    /// How long requests have to finish after SIGTERM
    #[arg(long, value_name = "SECONDS", default_value = "120", value_parser = seconds)]
    drain_timeout: Duration,
    /// The format of the model's tool calls; `auto` takes it from the chat template
    #[arg(long, value_name = "NAME", default_value = "auto", value_parser = Parsers::tool_names())]
    tool_parser: String,
    /// The format of the model's reasoning; `none` leaves it in the content
    #[arg(long, value_name = "NAME", default_value = "auto", value_parser = Parsers::reasoning_names())]
    reasoning_parser: String,
    /// Append a line of JSON for each request, with no prompt or answer in it; `-` is standard error
    #[arg(long, value_name = "FILE")]
    request_log: Option<PathBuf>,
    #[command(flatten)]
    engine: EngineFlags,
}

fn key(text: &str) -> Result<String, &'static str> {
    let is_sendable = !text.trim().is_empty() && text.trim().bytes().all(|byte| byte.is_ascii_graphic());
    is_sendable.then(|| text.trim().to_owned()).ok_or("expected printable ASCII with no spaces")
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.trim().parse().ok().filter(|seconds| (1e-3..=1e6).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected a number from 0.001 to 1000000")
}

fn open_log(path: &Path) -> Result<RequestLog, Error> {
    if path == "-" {
        return Ok(Arc::new(Mutex::new(std::io::stderr())));
    }
    let file = File::options().create(true).append(true).open(path);
    Ok(Arc::new(Mutex::new(file.map_err(|error| Error::Input(format!("cannot open {}: {error}", path.display())))?)))
}

pub fn open(listener: TcpListener) -> Result<Port, Error> {
    Port::open(listener, |line| say(line)).map_err(|error| Error::Failed(format!("cannot serve: {error}")))
}

pub fn run(args: &Args, global: &Global) -> Result<Outcome, Error> {
    if args.engine.nodes.follows() {
        return follow(args, global);
    }
    let request_log = args.request_log.as_deref().map(open_log).transpose()?;
    // Bind first, so that a port in use is reported before minutes of loading.
    let listener = TcpListener::bind((args.host.trim(), args.port))
        .map_err(|error| Error::Input(format!("cannot listen on {} port {}: {error}", args.host, args.port)))?;
    let port = open(listener)?;
    say(format!("answering 503 on {} while the model loads", port.address()));
    let files = args.model.files()?;
    let vocabulary = Config::load(&files)?.vocabulary;
    let tokenizer = Tokenizer::find(&files)?;
    if tokenizer.is_none() {
        say("note: the model has no tokenizer.json, so prompts and texts are token ids");
    }
    let template = ChatTemplate::load(&files, tokenizer.as_ref())?;
    let parsers = Parsers::choose(template.as_ref(), &args.tool_parser, &args.reasoning_parser);
    if template.is_some() {
        let [tools, reasoning] = parsers.names();
        say(format!("the tool parser is {tools}, and the reasoning parser is {reasoning}"));
    }
    // Report a bad file before minutes of loading. It is read again below, because the hub sends it only with the
    // weights.
    Sampling::load(&files)?;
    let (_, jit) = global.open(args.target.as_deref())?;
    let engine = args.engine.start(jit, &args.model, &files)?;
    let sampling = load_sampling(&files)?;
    if sampling != Sampling::default() {
        let Sampling { temperature, top_k, top_p, min_p, penalties, max_tokens, .. } = &sampling;
        let Penalties { repetition, frequency, presence } = penalties;
        let limit = max_tokens.map(|most| format!(" max_tokens={most}")).unwrap_or_default();
        say(format!(
            "the model's defaults: temperature={temperature} top_k={top_k} top_p={top_p} min_p={min_p} \
             repetition_penalty={repetition} frequency_penalty={frequency} presence_penalty={presence}{limit}"
        ));
    }
    let settings = Settings {
        name: args.served_name.clone().unwrap_or_else(|| args.model.model.clone()),
        vocabulary,
        template,
        tokenizer,
        sampling,
        parsers,
        request_log,
        api_key: args.api_key.clone(),
        max_queue: args.max_queue.into(),
        step_timeout: args.step_timeout,
    };
    let mut server = port.serve(engine, settings);
    let address = server.address();
    let waited = server.wait_for_signal(|| say(format!("ready at http://{address}")));
    if waited.map_err(|error| Error::Failed(format!("cannot wait for signals: {error}")))? {
        say("draining: no new requests are taken; another signal stops at once");
    }
    if let Err(error) = server.drain(args.drain_timeout) {
        // A step may still be running, and a GPU's runtime would wait for it at an ordinary exit.
        tilewright_device::exit_at_once(finish(Err(error.into()), global.json));
    }
    Ok(Outcome::new(json!({ "address": address.to_string() }), String::new()))
}

fn follow(args: &Args, global: &Global) -> Result<Outcome, Error> {
    let first = || say("draining: following until node 0 ends; another signal stops at once");
    let end = || {
        say("error: stopped before node 0 had ended");
        tilewright_device::exit_at_once(1)
    };
    let ready = || {
        if let Err(error) = outlast_signal(args.drain_timeout, first, end) {
            say(format!("note: a signal will end this node at once: {error}"));
        }
    };
    args.engine.follow(global.open(args.target.as_deref())?.1, &args.model, &args.model.files()?, ready)
}
