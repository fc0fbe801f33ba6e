//! The checks that need a model. It is loaded once: first they step its engine, and then a server does.

use super::accuracy::{self, Questions};
use super::{draft, fidelity};
use crate::client::Client;
use crate::gate::{Finding, Gate, Stop, Subject};
use serde_json::json;
use std::net::{Ipv4Addr, TcpListener};
use std::time::Duration;
use tilewright_engine::{ChatTemplate, Config, Engine, Event, Request, Tokenizer};
use tilewright_jit::Error;
use tilewright_server::{Port, Settings};

const OF_THE_ENGINE: [&str; 3] = ["fidelity", "meter", "draft"];
/// The built-in prompts, separated by empty lines.
const PROMPTS: &str = include_str!("prompts.txt");
/// The tokens that follow each prompt.
pub const STEPS: usize = 32;
const METERED_PROMPTS: usize = 4;
const METERED_STEPS: usize = 4;
/// Loading reports no progress, so it gets this many times the usual timeout.
const LOADING_TIMEOUTS: u32 = 10;

fn names(gate: &Gate) -> Vec<&'static str> {
    let has_draft = gate.plan.model.as_ref().is_some_and(|model| model.has_draft);
    let of_the_engine = OF_THE_ENGINE.into_iter().filter(|&name| name != "draft" || has_draft);
    of_the_engine.chain(if gate.plan.server.is_some() { Vec::new() } else { accuracy::names(gate) }).collect()
}

pub fn inspect(gate: &Gate) -> Result<(), Error> {
    let needed = gate.plan.model.as_ref().filter(|_| names(gate).iter().any(|name| gate.will_run(name)));
    needed.map_or(Ok(()), |model| (model.inspect)())
}

pub fn check(gate: &Gate, questions: Questions) {
    let names = names(gate);
    let loaded = match &gate.plan.model {
        None => Err(Stop::Excused("no --model was given".into())),
        Some(_) if !names.iter().any(|name| gate.will_run(name)) => Err(Stop::Excused(String::new())),
        Some(model) => {
            let first = names.iter().find(|name| gate.will_run(name));
            first.into_iter().for_each(|name| gate.watch_for(name, LOADING_TIMEOUTS * gate.patience()));
            Loaded::new(model).map_err(|error| Stop::Failed(format!("the model did not load: {error}")))
        }
    };
    gate.look_away();
    match loaded {
        Err(stop) => names.iter().for_each(|name| gate.tell(name, Err(stop.clone()))),
        Ok(mut loaded) => {
            gate.check("fidelity", || fidelity::check(gate, &mut loaded));
            gate.check("meter", || loaded.meter(gate));
            if loaded.model.has_draft {
                gate.check("draft", || draft::check(gate, &mut loaded));
            }
            if gate.plan.server.is_none() {
                loaded.serve(gate, &questions);
            }
        }
    }
    if let Some(remote) = &gate.plan.server {
        let name = gate.plan.model.as_ref().map(|model| model.name.as_str());
        accuracy::check(gate, &|| Client::find(remote, name, gate.patience()), &questions);
    }
}

pub struct Loaded<'a> {
    pub model: &'a Subject<'a>,
    pub engine: Engine,
    pub vocabulary: usize,
    tokenizer: Option<Tokenizer>,
    template: Option<ChatTemplate>,
}

impl<'a> Loaded<'a> {
    fn new(model: &'a Subject) -> Result<Loaded<'a>, Error> {
        let (vocabulary, tokenizer) = (Config::load(model.files)?.vocabulary, Tokenizer::find(model.files)?);
        Ok(Loaded {
            model,
            vocabulary,
            template: ChatTemplate::load(model.files, tokenizer.as_ref())?,
            tokenizer,
            engine: (model.start)()?,
        })
    }

    /// The built-in prompts: prose, code, arithmetic and several languages, so that most experts are used. The last is
    /// all of them joined, which fills many pages. Each leaves room for [`STEPS`] tokens, if the context allows.
    pub fn prompts(&self) -> Result<Vec<Vec<u32>>, Error> {
        let room = self.engine.limits().context.saturating_sub(STEPS + 1).max(1);
        let texts = PROMPTS.trim_end().split("\n\n").chain([PROMPTS]);
        texts.map(|text| Ok(self.encode(text)?.into_iter().take(room).collect())).collect()
    }

    pub fn own_prompts(&self, gate: &Gate) -> Result<Vec<Vec<u32>>, Error> {
        gate.plan.profile.prompt.iter().map(|prompt| self.encode(&prompt.text)).collect()
    }

    fn encode(&self, text: &str) -> Result<Vec<u32>, Error> {
        match (&self.tokenizer, &self.template) {
            (Some(tokenizer), Some(template)) => {
                let message = json!({ "role": "user", "content": text });
                tokenizer.encode_chat(&template.render(&[message], &Default::default())?)
            }
            (Some(tokenizer), None) => tokenizer.encode(text),
            // Without a tokenizer any ids will do, as long as they vary.
            (None, _) => {
                let id =
                    |bytes: &[u8]| bytes.iter().fold(0, |id, &byte| (id * 257 + usize::from(byte)) % self.vocabulary);
                Ok(text.as_bytes().chunks(4).map(|bytes| id(bytes) as u32).collect())
            }
        }
    }

    /// Runs requests to their ends. Gives the first failure, if there is one.
    pub fn finish(&mut self, gate: &Gate, requests: impl Iterator<Item = Request>) -> Result<Option<String>, Error> {
        let mut failure = None;
        for request in requests {
            self.engine.add(request)?;
        }
        while !self.engine.is_idle() {
            for (_, event) in self.engine.step()? {
                if let Event::Failed(why) = event {
                    failure.get_or_insert(why);
                }
            }
            gate.tick();
        }
        Ok(failure)
    }

    /// Runs the meter on some of the built-in prompts, and on all of the user's.
    fn meter(&mut self, gate: &Gate) -> Finding {
        let mut prompts = self.prompts()?;
        prompts.truncate(METERED_PROMPTS);
        prompts.extend(self.own_prompts(gate)?);
        self.engine.start_meter();
        let failure = self.finish(gate, prompts.into_iter().map(|prompt| Request::greedy(prompt, METERED_STEPS)));
        let meter = self.engine.stop_meter().unwrap_or_default();
        match failure? {
            _ if meter.first_bad.is_some() || meter.readings.is_empty() => Err(Stop::Failed(meter.to_string())),
            Some(why) => Err(Stop::Failed(why)),
            None => Ok(meter.to_string()),
        }
    }

    fn serve(self, gate: &Gate, questions: &Questions) {
        let Loaded { model, engine, vocabulary, tokenizer, template } = self;
        let (is_chat, has_text) = (template.is_some(), tokenizer.is_some());
        let (name, step_timeout) = (model.name.clone(), gate.patience());
        // Not the model's sampling defaults: the profile alone says how the questions are answered.
        let parsers = tilewright_server::Parsers::choose(template.as_ref(), "auto", "auto");
        let settings = Settings { tokenizer, template, parsers, ..Settings::private(name, vocabulary, step_timeout) };
        let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|listener| Port::open(listener, |_| {}));
        let server = port.map(|port| port.serve(engine, settings));
        let client = || match &server {
            _ if !has_text => Err(Stop::Skipped("the model has no tokenizer".into())),
            Ok(server) => {
                Ok(Client::new(&format!("http://{}", server.address()), &model.name, is_chat, gate.patience()))
            }
            Err(error) => Err(Stop::Failed(format!("the server did not start: {error}"))),
        };
        let is_sound = accuracy::check(gate, &client, questions);
        match server {
            Ok(server) if is_sound => drop(server.drain(Duration::from_secs(1))),
            // Leak the server, because stopping it would wait for a step that may never end.
            server => std::mem::forget(server),
        }
    }
}
