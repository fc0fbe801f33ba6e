//! Continuous batching: each step advances every running request, and fills what room is left with prompts.
//!
//! Requests start in the order they came. When the KV cache runs out, the youngest gives up its pages and waits at the
//! front of the queue; what is no longer filed by then is computed again.

use crate::batch::PAGE;
use crate::decoder::Decoder;
use crate::job::Job;
use crate::kernels::Kernels;
use crate::pages::Pages;
use crate::program::Program;
use crate::{Error, Event, Finish, Limits, MemoryPlan, Meter, Model, Options, Request, Stats, memory};
use std::collections::VecDeque;
use std::time::{Duration, Instant};
use tilewright_jit::Jit;
use tilewright_ops::Ready;

pub struct Engine {
    decoder: Decoder,
    plan: MemoryPlan,
    loading: Duration,
    pages: Pages,
    waiting: VecDeque<Job>,
    /// The oldest first.
    running: Vec<Job>,
    events: Vec<(Ticket, Event)>,
    tickets: u64,
    stats: Stats,
}

/// Names a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ticket(u64);

impl Engine {
    /// Compiles every kernel that an engine with these options will run. `jit` needs no device.
    pub fn compile(jit: &Jit, model: &Model, options: &Options) -> Result<Vec<Ready>, Error> {
        options.check(model.config.context)?;
        let program = Program::new(&model.config, options.batch_invariant)?;
        Ok(Kernels::compile(jit, &program, &options.ladder(), options.max_batch)?.all().cloned().collect())
    }

    /// Plans the memory, compiles, loads the weights and records the graphs. Nothing is compiled or allocated later.
    pub fn new(jit: &Jit, model: &Model, options: &Options) -> Result<Engine, Error> {
        let device = jit.device().ok_or_else(|| Error::Input("running a model needs a device".into()))?;
        options.check(model.config.context)?;
        let program = Program::new(&model.config, options.batch_invariant)?;
        let plan = |scratch| memory::plan(device.info(), &model.config, &program, options, scratch);
        // What cannot fit at all is refused before the wait for the compiler.
        plan(0)?;
        let kernels = Kernels::compile(jit, &program, &options.ladder(), options.max_batch)?;
        let (plan, limits) = plan(kernels.scratch_bytes())?;
        let start = Instant::now();
        let mut decoder = Decoder::load(device, model, program, kernels, limits)?;
        let loading = start.elapsed();
        decoder.prepare()?;
        let (waiting, running, events, stats) = Default::default();
        Ok(Engine {
            decoder,
            plan,
            loading,
            pages: Pages::new(limits.pages),
            waiting,
            running,
            events,
            tickets: 0,
            stats,
        })
    }

    pub fn plan(&self) -> MemoryPlan {
        self.plan
    }

    pub fn limits(&self) -> Limits {
        self.decoder.limits
    }

    /// How long the weights took to load.
    pub fn loading(&self) -> Duration {
        self.loading
    }

    /// One for each row of a tuning table that it would use.
    pub fn ops(&self) -> Vec<Ready> {
        self.decoder.kernels.distinct()
    }

    pub fn stats(&self) -> Stats {
        let pages_used = self.limits().pages - self.pages.available();
        Stats { running: self.running.len(), waiting: self.waiting.len(), pages_used, ..self.stats }
    }

    /// Meters every step from now on, which is slow. An idle engine forgets its prefixes, so that none is passed over.
    pub fn start_meter(&mut self) {
        if self.is_idle() {
            self.pages = Pages::new(self.limits().pages);
        }
        self.decoder.meter = Some(Meter::default());
    }

    pub fn stop_meter(&mut self) -> Option<Meter> {
        self.decoder.meter.take()
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty() && self.events.is_empty()
    }

    pub fn add(&mut self, request: Request) -> Result<Ticket, Error> {
        request.check(self.decoder.config.vocabulary, self.limits().context)?;
        self.tickets += 1;
        let ticket = Ticket(self.tickets);
        if request.max_tokens == 0 && !request.score_prompt {
            self.events.push((ticket, Event::Finished(Finish::Length)));
            return Ok(ticket);
        }
        self.waiting.push_back(Job::new(ticket, request));
        Ok(ticket)
    }

    /// Ends a request with no further events.
    pub fn cancel(&mut self, ticket: Ticket) {
        self.waiting.retain(|job| job.ticket != ticket);
        self.events.retain(|(own, _)| *own != ticket);
        if let Some(index) = self.running.iter().position(|job| job.ticket == ticket) {
            self.pages.release(self.running.remove(index).table);
        }
    }

    /// Runs one step. After an error the device cannot be trusted.
    pub fn step(&mut self) -> Result<Vec<(Ticket, Event)>, Error> {
        if self.make_room() {
            self.admit();
        }
        if !self.running.is_empty() {
            self.advance()?;
        }
        Ok(std::mem::take(&mut self.events))
    }

    /// Gives each running job pages for all its tokens. False if that took a pre-emption.
    fn make_room(&mut self) -> bool {
        let (count, mut index) = (self.running.len(), 0);
        while let Some(job) = self.running.get_mut(index) {
            if self.pages.extend(&mut job.table, job.tokens.len(), 0) {
                index += 1;
            } else if let Some(mut youngest) = self.running.pop() {
                self.pages.release(std::mem::take(&mut youngest.table));
                self.waiting.push_front(youngest);
                self.stats.preemptions += 1;
            }
        }
        self.running.len() == count
    }

    fn admit(&mut self) {
        let Limits { tokens, sequences, .. } = self.limits();
        let mut pending: usize = self.running.iter().map(Job::pending).sum();
        while self.running.len() < sequences
            && pending < tokens
            && let Some(mut job) = self.waiting.pop_front()
        {
            let mut table = self.pages.share(&job.tokens[..job.unanswered]);
            job.past = table.pages.len() * PAGE;
            // With a page to spare for each of the others, it will not be pre-empted at once.
            if !self.pages.extend(&mut table, job.tokens.len(), self.running.len()) {
                self.pages.release(table);
                self.waiting.push_front(job);
                return;
            }
            self.stats.cached_tokens += job.past as u64;
            pending += job.pending();
            job.table = table;
            self.running.push(job);
        }
    }

    /// How many tokens each running job has in the next step, with its index: first those that have one.
    fn shares(&self) -> Vec<(usize, usize)> {
        let (limits, count) = (self.limits(), self.running.len());
        // Each has a token and a row of logits. The oldest take what is left of both.
        let (mut tokens, mut answers) = (limits.tokens - count, limits.sequences - count);
        let share = |(index, job): (usize, &Job)| {
            let silent = job.unanswered - job.past;
            let more = (job.pending() - 1).min(tokens).min(silent + answers);
            (tokens, answers) = (tokens - more, answers - more.saturating_sub(silent));
            (index, 1 + more)
        };
        let mut shares: Vec<_> = self.running.iter().enumerate().map(share).collect();
        shares.sort_by_key(|&(_, tokens)| tokens > 1);
        shares
    }

    fn advance(&mut self) -> Result<(), Error> {
        let (shares, start) = (self.shares(), Instant::now());
        let scale = self.decoder.config.scales.logits;
        let batch: Vec<_> = shares.iter().map(|&(index, count)| self.running[index].sequence(count, scale)).collect();
        let drawn = self.decoder.step(&batch)?;
        self.stats.record(&self.decoder, &batch, start.elapsed())?;

        let (mut answers, mut ended) = (drawn.into_iter().enumerate(), Vec::new());
        for (index, count) in shares {
            let job = &mut self.running[index];
            self.stats.prefill_tokens += count.min(job.prompt_length.saturating_sub(job.past)) as u64;
            job.past += count;
            self.pages.file(&mut job.table, &job.tokens[..job.past]);
            let mut end = None;
            for (row, id) in answers.by_ref().take(job.past.saturating_sub(job.unanswered)) {
                if end.is_none() {
                    let before = job.tokens.len();
                    end = job.answer(&self.decoder, row, id, &mut self.events)?;
                    self.stats.generated_tokens += (job.tokens.len() - before) as u64;
                }
            }
            ended.extend(end.map(|event| (job.ticket, event)));
        }
        for job in self.running.extract_if(.., |job| ended.iter().any(|(ticket, _)| *ticket == job.ticket)) {
            self.pages.release(job.table);
        }
        self.events.extend(ended);
        Ok(())
    }
}
