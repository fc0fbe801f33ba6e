//! `tilewright generate`: continues a prompt with a model, and streams the text.

use crate::flags::Global;
use crate::model::{BundleFlag, ModelFlags, NodeFlags, load_sampling, origins};
use crate::outcome::{Error, Outcome, print, say};
use serde_json::json;
use std::hash::{BuildHasher, RandomState};
use std::path::PathBuf;
use std::time::{Duration, Instant};
use tilewright_engine::{
    ChatTemplate, Config, Drafting, Engine, Event, Finish, ModelFiles, Options, Penalties, Proposed, Request, Stats,
    Tokenizer,
};
use tilewright_ir::Elem;
use tilewright_ops::{HostTensor, HostTensors, write_safetensors};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelFlags,
    /// The target, for a device that runs more than one
    #[arg(long)]
    target: Option<String>,
    /// What the user says
    #[arg(long, value_name = "TEXT", required_unless_present = "prompt_ids", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// The prompt as token ids, with no template. No tokenizer is needed, and the output is ids too
    #[arg(long, value_name = "ID,...", conflicts_with = "prompt", value_delimiter = ',', value_parser = token_id)]
    prompt_ids: Vec<u32>,
    /// Skip the chat template
    #[arg(long)]
    raw: bool,
    /// The most tokens to generate
    #[arg(long, value_name = "N", default_value_t = 256, allow_negative_numbers = true)]
    max_tokens: usize,
    /// 0 takes the likeliest token; more samples
    #[arg(long, value_name = "T", default_value_t = 0.0, allow_negative_numbers = true)]
    temperature: f64,
    /// Sample among this many of the likeliest tokens; 0 is all [default: the model's, or 0]
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Of those, sample among the likeliest that make up this share of the probability [default: the model's, or 1]
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    top_p: Option<f64>,
    /// Before both, drop the tokens below this share of the likeliest's probability [default: the model's, or 0]
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    min_p: Option<f64>,
    /// Lower the logits of tokens that have come before by this factor, in place of the model's penalties; 1 is none
    #[arg(long, value_name = "FACTOR", allow_negative_numbers = true)]
    repetition_penalty: Option<f64>,
    /// Makes sampling repeatable [default: a new one each run]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// The most tokens in one step; a longer prompt is read in chunks [default: 8192 on a GPU, 512 on the CPU]
    #[arg(long, value_name = "N")]
    chunk: Option<usize>,
    /// Save the logits of each generated token, and those of a draft network
    #[arg(long, value_name = "FILE.safetensors")]
    logits: Option<PathBuf>,
    /// Count the infinities and NaNs that each op writes, and name the first. Slow
    #[arg(long)]
    meter: bool,
    #[command(flatten)]
    bundle: BundleFlag,
    #[command(flatten)]
    nodes: NodeFlags,
}

fn token_id(text: &str) -> Result<u32, std::num::ParseIntError> {
    text.trim().parse()
}

pub fn run(args: &Args, global: &Global) -> Result<Outcome, Error> {
    let start = Instant::now();
    if let Some(path) = &args.logits
        && (path.is_dir() || path.parent().is_some_and(|folder| !folder.join(".").is_dir()))
    {
        return Err(Error::Input(format!("--logits {} should be a file in a folder that exists", path.display())));
    }
    let (device, jit) = global.open(args.target.as_deref())?;
    let jit = args.bundle.apply(jit)?;
    let files = args.model.files()?;
    // First, so that an unsupported model is refused before anything large is downloaded.
    Config::load(&files)?;
    let (tokenizer, prompt) = read_prompt(args, &files)?;
    let model = args.model.open(&files)?;
    let config = &model.config;
    // Use 32 bits, so that any JSON parser keeps the seed exactly.
    let seed = args.seed.unwrap_or_else(|| RandomState::new().hash_one(()) >> 32);
    let usual = load_sampling(&files)?;
    let penalty = |repetition| Penalties { repetition, ..Penalties::default() };
    let request = Request {
        temperature: args.temperature,
        top_k: args.top_k.unwrap_or(usual.top_k),
        top_p: args.top_p.unwrap_or(usual.top_p),
        min_p: args.min_p.unwrap_or(usual.min_p),
        penalties: args.repetition_penalty.map_or(usual.penalties, penalty),
        seed,
        // A random seed is reported too, so it must also reproduce the text.
        repeatable: args.seed.is_some() || args.temperature > 0.0,
        logits: args.logits.is_some(),
        proposals: args.logits.is_some(),
        ..Request::greedy(prompt.clone(), args.max_tokens)
    };
    request.check(config.vocabulary, config.context)?;
    // Leave room for a draft's last proposals, which reach past the text's end.
    let more =
        args.max_tokens.max(1).saturating_add(args.model.draft.draft.as_ref().map_or(0, |_| Drafting::MOST_ROWS));
    let usual = Options::for_target(device.target());
    let options = Options {
        max_batch: 1,
        chunk: args.chunk.unwrap_or(usual.chunk),
        context: Some(prompt.len().saturating_add(more).min(config.context)),
        batch_invariant: args.model.batch_invariant,
        // A bundle holds a server's kernels, not those for one prompt length.
        only_prompt: args.bundle.bundle.is_none().then_some(prompt.len()),
        meeting: args.nodes.meeting(),
        all_reduce: args.model.all_reduce.unwrap_or_default(),
        ..usual
    };
    args.model.check_kernels(&jit, &model, &options)?;
    if args.nodes.follows() {
        return args.nodes.follow(&jit, &model, options, || {});
    }
    let mut engine = Engine::new(&jit, &model, &options)?;
    let load_seconds = start.elapsed().as_secs_f64();
    say(format!("ready on {} in {load_seconds:.1} s; {}", device.info().name, origins(&jit, &engine)));

    let mut stream = tokenizer.as_ref().map(|it| it.stream(if args.raw { &prompt } else { &[] }, true));
    let (mut ids, mut text, mut logits, mut times) = (Vec::new(), String::new(), Vec::new(), Vec::new());
    let mut show = |piece: String| {
        text += &piece;
        if global.json { Ok(()) } else { print(&piece) }
    };
    let (mut finish, mut passes, mut asked) = (None, Vec::new(), Instant::now());
    if args.meter {
        engine.start_meter();
    }
    engine.add(request)?;
    while !engine.is_idle() {
        for (_, event) in engine.step()? {
            match event {
                Event::Token { id, is_stop, logits: row, .. } => {
                    times.push(asked.elapsed());
                    logits.extend(row.unwrap_or_default());
                    show(match &mut stream {
                        Some(_) if is_stop => String::new(),
                        Some(stream) => stream.push(id)?,
                        None => format!("{}{id}", if ids.is_empty() { "" } else { "," }),
                    })?;
                    ids.push(id);
                    asked = Instant::now();
                }
                Event::Proposed(pass) => passes.push(pass),
                Event::Finished(reason) => finish = Some(reason),
                Event::Failed(why) => {
                    let more = engine.stop_meter().map_or("`--meter` finds where".into(), |meter| meter.to_string());
                    return Err(Error::Failed(format!("{why}; {more}")));
                }
                Event::Scored(_) => {}
            }
        }
    }
    show(stream.map(|stream| stream.finish()).transpose()?.unwrap_or_default())?;
    if !global.json {
        print("\n")?;
    }

    let (prefill, decode) = times.split_at(times.len().min(1));
    let [prefill_seconds, decode_seconds] = [prefill, decode].map(|steps| steps.iter().sum::<Duration>().as_secs_f64());
    let speed = (!decode.is_empty()).then(|| decode.len() as f64 / decode_seconds);
    let pace = speed.map(|speed| format!(" at {speed:.1} tokens/s")).unwrap_or_default();
    say(format!("{} prompt tokens in {prefill_seconds:.2} s; {} generated{pace}", prompt.len(), ids.len()));
    if finish == Some(Finish::Context) {
        say(format!("note: the text ends here because the model's context of {} tokens is full", config.context));
    }
    if let Some(path) = &args.logits {
        let mut tensors = draft_tensors(&passes, config.vocabulary);
        tensors.insert("logits".into(), HostTensor::from_f32(Elem::F32, &[ids.len(), config.vocabulary], &logits));
        write_safetensors(path, &tensors)?;
    }
    let mut report = json!({
        "prompt_ids": prompt,
        "token_ids": ids,
        "text": tokenizer.is_some().then_some(text),
        "finish_reason": finish,
        "seed": (args.temperature > 0.0).then_some(seed),
        "device": device.info().kind.to_string(),
        "timings": {
            "load_seconds": load_seconds,
            "prefill_seconds": prefill_seconds,
            "decode_seconds": decode_seconds,
            "decode_tokens_per_second": speed,
        },
        "kernels": engine.ops().iter().flat_map(|ready| ready.kernels()).map(|kernel| &kernel.report).collect::<Vec<_>>(),
    });
    if args.model.draft.draft.is_some() {
        let stats @ Stats { drafts, proposed_tokens, accepted_tokens, .. } = engine.stats();
        let length = stats.accept_length();
        say(format!(
            "draft: {accepted_tokens} of {proposed_tokens} accepted in {drafts} steps; accept length {length:.2}"
        ));
        report["accept_length"] = json!(length);
        report["draft"] = json!({ "steps": drafts, "proposed": proposed_tokens, "accepted": accepted_tokens });
    }
    if args.model.tp.is_some() {
        report["rank_weight_bytes"] = json!(engine.rank_weight_bytes());
    }
    let meter = engine.stop_meter();
    if let Some(meter) = &meter {
        say(format!("meter: {meter}"));
        report["meter"] = json!(meter);
    }
    Ok(Outcome { json: report, text: String::new(), passed: meter.is_none_or(|it| it.first_bad.is_none()) })
}

/// The draft's tensors for `--logits`, with a row for each token that a draft network proposed.
fn draft_tensors(passes: &[Proposed], vocabulary: usize) -> HostTensors {
    let rows = passes.iter().map(|pass| pass.tokens.len()).sum();
    let ints = |of: fn(&Proposed, u32) -> i32| {
        let each = passes.iter().flat_map(|pass| pass.tokens.iter().map(move |&token| of(pass, token)));
        HostTensor::from_i32(&[rows], &each.collect::<Vec<_>>())
    };
    let logits: Vec<_> = passes.iter().flat_map(|pass| pass.logits.concat()).collect();
    let confidence: Vec<_> = passes.iter().flat_map(|pass| pass.confidence.iter().flatten().copied()).collect();
    let tensors = [
        ("draft_anchors", ints(|pass, _| pass.anchor as i32)),
        ("draft_ids", ints(|_, token| token as i32)),
        ("draft_logits", HostTensor::from_f32(Elem::F32, &[rows, vocabulary], &logits)),
        ("draft_confidence", HostTensor::from_f32(Elem::F32, &[confidence.len()], &confidence)),
    ];
    tensors.into_iter().filter(|(_, tensor)| !tensor.bytes.is_empty()).map(|(name, it)| (name.into(), it)).collect()
}

fn read_prompt(args: &Args, files: &ModelFiles) -> Result<(Option<Tokenizer>, Vec<u32>), Error> {
    let Some(text) = &args.prompt else { return Ok((None, args.prompt_ids.clone())) };
    let tokenizer = Tokenizer::load(files)?;
    let ids = if args.raw {
        tokenizer.encode(text)?
    } else {
        let none =
            || Error::Input(format!("{} has no chat template; pass --raw to continue the text", args.model.model));
        let message = json!({ "role": "user", "content": text });
        let template = ChatTemplate::load(files, Some(&tokenizer))?.ok_or_else(none)?;
        tokenizer.encode_chat(&template.render(&[message], &Default::default())?)?
    };
    Ok((Some(tokenizer), ids))
}
