//! `tilewright generate`: continues a prompt with a model, and streams the text.

use crate::flags::{Global, say_notes};
use crate::outcome::{Error, Outcome, print, say};
use serde_json::json;
use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::path::PathBuf;
use std::time::{Duration, Instant};
use tilewright_engine::{ChatTemplate, Config, Finish, Generation, Hub, Message, ModelFiles, Request, Tokenizer};
use tilewright_ir::Elem;
use tilewright_jit::Chosen;
use tilewright_ops::{HostTensor, write_safetensors};

#[derive(clap::Args)]
pub struct Args {
    /// A Hugging Face id or a folder
    #[arg(long)]
    model: String,
    /// What the user says
    #[arg(long, value_name = "TEXT", required_unless_present = "prompt_ids", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// The prompt as token ids, with no template. No tokenizer is loaded, and the output is ids too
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
    /// Makes sampling repeatable [default: a new one each run]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Give a position the same logits, bit for bit, however it is batched. Slower
    #[arg(long)]
    batch_invariant: bool,
    /// Save the logits of each generated token
    #[arg(long, value_name = "FILE.safetensors")]
    logits: Option<PathBuf>,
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
    let (device, jit) = global.open(None)?;
    let files = ModelFiles::locate(&args.model, Hub::from_env())?;
    let config = Config::load(&files)?;
    let (tokenizer, prompt) = read_prompt(args, &files)?;
    // Of 32 bits, so that any reader of the JSON keeps it exactly.
    let seed = args.seed.unwrap_or_else(|| RandomState::new().hash_one(()) >> 32);
    let request = Request {
        prompt: prompt.clone(),
        max_tokens: args.max_tokens,
        temperature: args.temperature,
        seed,
        batch_invariant: args.batch_invariant,
    };
    let mut generation = Generation::new(&jit, &files, &config, request)?;
    let load_seconds = start.elapsed().as_secs_f64();
    say_notes(&jit);
    say(format!("ready on {} in {load_seconds:.1} s; {}", device.info().name, origins(generation.kernels())));

    let mut stream = tokenizer.as_ref().map(Tokenizer::stream);
    let (mut ids, mut text, mut logits, mut times) = (Vec::new(), String::new(), Vec::new(), Vec::new());
    let mut show = |piece: String| {
        text += &piece;
        if global.json { Ok(()) } else { print(&piece) }
    };
    loop {
        let asked = Instant::now();
        let Some(id) = generation.next_token()? else { break };
        times.push(asked.elapsed());
        if args.logits.is_some() {
            logits.extend(generation.logits()?);
        }
        show(match &mut stream {
            Some(_) if generation.finish() == Some(Finish::Stop) => String::new(),
            Some(stream) => stream.push(id)?,
            None => format!("{}{id}", if ids.is_empty() { "" } else { "," }),
        })?;
        ids.push(id);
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
    if generation.finish() == Some(Finish::Context) {
        say(format!("note: the text ends here because the model's context of {} tokens is full", config.context));
    }
    if let Some(path) = &args.logits {
        let tensor = HostTensor::from_f32(Elem::F32, &[ids.len(), config.vocabulary], &logits);
        write_safetensors(path, &[("logits".to_owned(), tensor)].into())?;
    }
    let report = json!({
        "prompt_ids": prompt,
        "token_ids": ids,
        "text": tokenizer.is_some().then_some(text),
        "finish_reason": generation.finish(),
        "seed": (args.temperature > 0.0).then_some(seed),
        "device": device.info().kind.to_string(),
        "timings": {
            "load_seconds": load_seconds,
            "prefill_seconds": prefill_seconds,
            "decode_seconds": decode_seconds,
            "decode_tokens_per_second": speed,
        },
        "kernels": generation.kernels().iter().map(|kernel| &kernel.report).collect::<Vec<_>>(),
    });
    Ok(Outcome::new(report, String::new()))
}

fn read_prompt(args: &Args, files: &ModelFiles) -> Result<(Option<Tokenizer>, Vec<u32>), Error> {
    let Some(text) = &args.prompt else { return Ok((None, args.prompt_ids.clone())) };
    let tokenizer = Tokenizer::load(files)?;
    let ids = if args.raw {
        tokenizer.encode(text)?
    } else {
        let none = || Error::Input(format!("{} has no chat template; pass --raw to continue the text", args.model));
        let message = Message { role: "user".into(), content: text.clone() };
        tokenizer.encode_rendered(&ChatTemplate::load(files)?.ok_or_else(none)?.render(&[message])?)?
    };
    Ok((Some(tokenizer), ids))
}

/// How many schedules came from each table, and from the cost model.
fn origins(kernels: &[Chosen]) -> String {
    let mut counts = BTreeMap::new();
    for kernel in kernels {
        let origin = kernel.table.as_ref().map_or("the cost model".into(), |table| format!("the table {table}"));
        *counts.entry(origin).or_insert(0) += 1;
    }
    let parts: Vec<_> = counts.iter().map(|(origin, count)| format!("{count} from {origin}")).collect();
    format!("schedules: {}", parts.join(", "))
}
