//! `tilewright bench-serve`: starts a server on the loopback interface, and measures it under load.

use crate::flags::Global;
use crate::model::{EngineFlags, ModelFlags};
use crate::outcome::{Error, Outcome, columns};
use serde_json::json;
use std::net::{Ipv4Addr, TcpListener};
use std::time::{Duration, Instant};
use tilewright_engine::{Config, Request};
use tilewright_jit::{Choice, Jit};
use tilewright_server::{Load, Measured, Settings};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelFlags,
    /// The target, for a device that runs more than one
    #[arg(long)]
    target: Option<String>,
    /// The numbers of concurrent requests to measure
    #[arg(long, value_name = "N,...", value_delimiter = ',', default_value = "1,64", value_parser = clap::value_parser!(u16).range(1..=512))]
    streams: Vec<u16>,
    /// The number of tokens in each request's prompt
    #[arg(long, value_name = "N", default_value_t = 1024, value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    prompt_tokens: u32,
    /// The number of tokens to generate for each request
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    output_tokens: u32,
    /// The sampling temperature of every request. 0 is greedy decoding, which is faster than sampling
    #[arg(long, value_name = "T", default_value_t = 0.0)]
    temperature: f64,
    /// The top-p (nucleus sampling) threshold of every request
    #[arg(long, value_name = "P", default_value_t = 1.0)]
    top_p: f64,
    /// The device's memory bandwidth, for the "% of floor" column [default: measured, as by
    /// `bench --only read-bandwidth`]
    #[arg(long, value_name = "GB/S", value_parser = clap::value_parser!(u32).range(1..))]
    bandwidth: Option<u32>,
    #[command(flatten)]
    engine: EngineFlags,
}

/// The device's read bandwidth, in bytes per second.
fn measure_bandwidth(jit: &Jit) -> Result<f64, Error> {
    let mut result = Err(Error::Failed("the benchmark has no case `read-bandwidth`".into()));
    tilewright_tuner::bench(
        jit,
        &tilewright_tuner::cases(|name| name == "read-bandwidth", false)?,
        &Choice::Best,
        |_, measured| {
            result = measured.map(|measured| measured.bytes / measured.us * 1e6).map_err(Error::from);
        },
    );
    result
}

pub fn run(args: &Args, global: &Global) -> Result<Outcome, Error> {
    let (device, jit) = global.open_for_timing(args.target.as_deref())?;
    let files = args.model.files()?;
    if args.engine.nodes.follows() {
        return args.engine.follow(jit, &args.model, &files, || {});
    }
    let vocabulary = Config::load(&files)?.vocabulary;
    let &Args { temperature, top_p, .. } = args;
    Request { temperature, top_p, ..Request::greedy(vec![0], 1) }.check(vocabulary, usize::MAX)?;
    let bandwidth = args.bandwidth.map_or_else(|| measure_bandwidth(&jit), |given| Ok(f64::from(given) * 1e9))?;
    let start = Instant::now();
    let engine = args.engine.start(jit, &args.model, &files)?;
    let (plan, context, loading) = (engine.plan(), engine.limits().context, engine.loading());
    let ready_seconds = (start.elapsed() - loading).as_secs_f64();
    let (prompt_tokens, output_tokens) = (args.prompt_tokens as usize, args.output_tokens as usize);
    if prompt_tokens + output_tokens > context {
        return Err(Error::Input(format!(
            "--prompt-tokens and --output-tokens together pass the context of {context}"
        )));
    }

    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))
        .map_err(|error| Error::Failed(format!("cannot listen: {error}")))?;
    let (name, step_timeout) = (args.model.model.clone(), Duration::from_secs(600));
    // Not the model's sampling defaults: the flags alone say what is measured.
    let settings = Settings::private(name, vocabulary, step_timeout);
    let server = crate::serve::open(listener)?.serve(engine, settings);
    // Warm up with one short request, so that no measurement includes first-use costs.
    let load = Load { streams: 1, prompt_tokens, output_tokens, temperature, top_p };
    Load { output_tokens: output_tokens.min(2), ..load }.run(&server, vocabulary, 0)?;
    let measure =
        |(seed, &streams): (u64, &u16)| Load { streams: streams.into(), ..load }.run(&server, vocabulary, seed);
    let loads = (1..).zip(&args.streams).map(measure).collect::<Result<Vec<_>, _>>()?;
    let accept_length = args.model.draft.draft.as_ref().map(|_| server.stats().accept_length());
    server.drain(step_timeout)?;

    let floor_share = |it: &Measured| Some(it.step_bytes? / bandwidth / it.step_seconds?);
    let heading = [
        "streams",
        "first token ms",
        "prefill tok/s",
        "tok/s a stream",
        "tok/s in all",
        "step ms",
        "experts",
        "% of floor",
    ];
    let row = |it: &Measured| {
        let figures = [
            Some(1e3 * it.first_token_seconds),
            Some(it.prefill_tokens_per_second),
            it.stream_tokens_per_second,
            Some(it.output_tokens_per_second),
            it.step_seconds.map(|seconds| 1e3 * seconds),
            it.step_experts,
            floor_share(it).map(|share| 100.0 * share),
        ];
        let cells = figures.map(|figure| figure.map_or("-".into(), |figure| format!("{figure:.2}")));
        [it.load.streams.to_string()].into_iter().chain(cells).collect()
    };
    let rows: Vec<Vec<_>> = [heading.map(String::from).to_vec()].into_iter().chain(loads.iter().map(row)).collect();
    let loads = loads.iter().map(|load| {
        let mut object = json!(load);
        object["floor_share"] = json!(floor_share(load));
        object
    });
    let report = json!({
        "device": device.info(), "bandwidth": bandwidth, "memory": plan, "load_seconds": loading.as_secs_f64(),
        "ready_seconds": ready_seconds, "loads": loads.collect::<Vec<_>>(), "accept_length": accept_length,
    });
    Ok(Outcome::new(report, format!("{}the floor is at {:.0} GB/s\n", columns(&rows), bandwidth / 1e9)))
}
