//! Continuous batching: each step advances every running request, and fills the remaining token budget with prefill.
//!
//! Requests start in arrival order. When the KV cache runs out, the newest request is pre-empted: it frees its pages
//! and waits at the front of the queue. Whatever has left the prefix cache when it resumes is recomputed.
//!
//! A recurrent state cannot forget a token. So it takes in no proposal of a draft in the step that verifies it, and those
//! that were accepted run again in the next step, as more decode rows.

use super::job::{Answer, Job};
use super::masks::Masks;
use super::overlap::Flight;
use crate::batch::{Phase, Sizes};
use crate::cache::Cache;
use crate::draft::Speculation;
use crate::graph::SAMPLED;
use crate::runner::ranks::{self, Followers, Started};
use crate::runner::{Decoder, Kernels, shared};
use crate::{Error, Event, Finish, Health, Limits, Logprobs, MemoryPlan, Meter, Model, Options, Request, Stats};
use rayon::prelude::{IntoParallelIterator, ParallelIterator};
use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};
use tilewright_jit::Jit;
use tilewright_ops::{Fusion, Ready};

pub struct Engine {
    pub(super) decoder: Decoder,
    /// Must be dropped after `decoder`, because dropping that tells the other ranks to stop.
    _followers: Followers,
    started: Started,
    pub(super) speculation: Option<Speculation>,
    batch_invariant: bool,
    pub(super) overlaps: bool,
    pub(super) flight: Option<Flight>,
    pub(super) cache: Cache,
    pub(super) waiting: VecDeque<Job>,
    /// The oldest first.
    pub(super) running: Vec<Job>,
    events: Vec<(Ticket, Event)>,
    admitted: Vec<(Ticket, usize)>,
    tickets: u64,
    pub(super) stats: Stats,
}

/// A request's id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ticket(u64);

impl Engine {
    /// Compiles every kernel that an engine with these options will run. `jit` needs no device.
    pub fn compile(jit: &Jit, model: &Model, options: &Options) -> Result<Vec<Ready>, Error> {
        Ok(Engine::compile_fused(jit, model, options)?.0)
    }

    /// The same, and the kernels that are fused from those.
    pub fn compile_fused(jit: &Jit, model: &Model, options: &Options) -> Result<(Vec<Ready>, Vec<Fusion>), Error> {
        options.check(model)?;
        let graph = model.graph(&jit.hardware().target, 0, options.batch_invariant)?;
        let kernels = Kernels::compile(jit, &graph, options, model)?;
        Ok((kernels.all().cloned().collect(), kernels.fusions().cloned().collect()))
    }

    /// Plans the memory, compiles while it loads the weights, and records the graphs. Nothing is compiled or allocated later. A
    /// tensor-parallel model uses the machine's first GPUs, and `jit` must be on the first of them.
    pub fn new(jit: &Jit, model: &Model, options: &Options) -> Result<Engine, Error> {
        if options.meeting.as_ref().is_some_and(|meeting| meeting.node > 0) {
            return Err(Error::Input("only node 0 takes requests".into()));
        }
        let (leader, _followers) = ranks::start(jit, model, options)?;
        let (decoder, started) = leader.expect("node 0 has rank 0");
        let (waiting, running, events, stats) = Default::default();
        Ok(Engine {
            cache: Cache::new(decoder.limits),
            speculation: model.draft.as_ref().map(|it| Speculation::new(it, it.verification(options.batch_invariant))),
            batch_invariant: options.batch_invariant,
            overlaps: options.overlaps_steps,
            flight: None,
            decoder,
            _followers,
            started,
            waiting,
            running,
            events,
            admitted: Vec::new(),
            tickets: 0,
            stats,
        })
    }

    /// What a node other than 0 does in place of [`Engine::new`]. It calls `ready`, and then runs its ranks until node
    /// 0's engine is dropped, or any rank fails.
    pub fn follow(jit: &Jit, model: &Model, options: &Options, ready: impl FnOnce()) -> Result<(), Error> {
        if options.meeting.as_ref().is_none_or(|meeting| meeting.node == 0) {
            return Err(Error::Input("node 0 leads, and cannot follow".into()));
        }
        let (_, followers) = ranks::start(jit, model, options)?;
        ready();
        followers.wait()
    }

    /// Rank 0's memory plan.
    pub fn plan(&self) -> MemoryPlan {
        self.started.plan
    }

    /// The bytes of weights on each rank, a draft's included.
    pub fn rank_weight_bytes(&self) -> &[usize] {
        &self.started.rank_weight_bytes
    }

    /// With tensor parallelism, a handle that tells any thread when a rank has died, also between steps.
    pub fn health(&self) -> Option<Health> {
        self.decoder.rank.group().map(|group| group.health().clone())
    }

    pub fn limits(&self) -> Limits {
        self.decoder.limits
    }

    /// The tokens with which the model ends an answer.
    pub fn stop_tokens(&self) -> &[u32] {
        &self.decoder.config.stop_tokens
    }

    /// How long the weights took to load.
    pub fn loading(&self) -> Duration {
        self.started.loading
    }

    /// The compiled ops, one for each tuning table row that the engine would use.
    pub fn ops(&self) -> Vec<Ready> {
        self.decoder.kernels.distinct()
    }

    pub fn stats(&self) -> Stats {
        let pages_used = self.cache.pages_used();
        Stats { running: self.running.len(), waiting: self.waiting.len(), pages_used, ..self.stats }
    }

    /// Meters every step from now on, which is slow. An idle engine clears its prefix cache, so that no token is
    /// skipped.
    pub fn start_meter(&mut self) {
        if self.is_idle() {
            self.cache = Cache::new(self.limits());
        }
        self.decoder.meter = Some(Meter::default());
    }

    pub fn stop_meter(&mut self) -> Option<Meter> {
        self.decoder.meter.take()
    }

    /// While set, the accept length depends only on the draft and the texts, and not on measured step times.
    pub fn verify_every_proposal(&mut self, is_set: bool) {
        self.speculation.iter_mut().for_each(|speculation| speculation.is_on_trial = is_set);
    }

    /// The requests that joined the batch in the last step, each with its tokens that the prefix cache had. One that
    /// was pre-empted joins again.
    pub fn admitted(&self) -> &[(Ticket, usize)] {
        &self.admitted
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty() && self.events.is_empty()
    }

    pub fn add(&mut self, request: Request) -> Result<Ticket, Error> {
        self.add_together(vec![request]).map(|tickets| tickets[0])
    }

    /// Adds all of the requests or none. Repeatable ones are reproducible as a group, and share pages with each other.
    pub fn add_together(&mut self, requests: Vec<Request>) -> Result<Vec<Ticket>, Error> {
        requests.iter().try_for_each(|request| request.check(self.decoder.config.vocabulary, self.limits().context))?;
        let first = Ticket(self.tickets + 1);
        let add = |request: Request| {
            self.tickets += 1;
            let ticket = Ticket(self.tickets);
            if request.max_tokens == 0 && !request.score_prompt {
                self.events.push((ticket, Event::Finished(Finish::Length)));
            } else {
                self.waiting.push_back(Job::new(ticket, first, request, self.batch_invariant));
            }
            ticket
        };
        Ok(requests.into_iter().map(add).collect())
    }

    /// Ends a request with no further events.
    pub fn cancel(&mut self, ticket: Ticket) {
        self.waiting.retain(|job| job.ticket != ticket);
        self.events.retain(|(own, _)| *own != ticket);
        if let Some(index) = self.running.iter().position(|job| job.ticket == ticket) {
            self.cache.release(self.running.remove(index).table);
        }
    }

    /// Runs one step. After an error the device cannot be trusted.
    pub fn step(&mut self) -> Result<Vec<(Ticket, Event)>, Error> {
        self.admitted.clear();
        if self.flight.is_none() && self.make_room() {
            self.admit();
        }
        if self.flight.is_some() || !self.running.is_empty() && self.can_overlap() {
            self.advance_overlapped()?;
        } else if !self.running.is_empty() {
            let stepped = self.speculate().and_then(|()| self.advance());
            stepped.map_err(|error| shared(self.decoder.rank.group(), error))?;
        }
        Ok(std::mem::take(&mut self.events))
    }

    /// Gives each running job pages for its tokens. Returns false if that needed a pre-emption.
    fn make_room(&mut self) -> bool {
        let (count, chunk, mut index) = (self.running.len(), self.limits().tokens, 0);
        while let Some(job) = self.running.get_mut(index) {
            if extend(&mut self.cache, job, chunk, 0) {
                index += 1;
            } else if let Some(mut youngest) = self.running.pop() {
                self.cache.release(std::mem::take(&mut youngest.table));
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
            let found;
            (job.table, found) = self.cache.share(job.scope, &job.tokens[..job.unanswered]);
            job.resume(found, self.cache.keeps_snapshots());
            // The choices of one prompt arrive together. All but the first wait, and then find it in the prefix cache.
            let is_early = self.running.iter().any(|other| other.will_file_for(&job));
            // Leave a free page for each running job, so that this one is not pre-empted at once.
            if is_early || !extend(&mut self.cache, &mut job, tokens, self.running.len()) {
                self.cache.release(std::mem::take(&mut job.table));
                self.waiting.push_front(job);
                return;
            }
            self.stats.cached_tokens += job.past as u64;
            self.admitted.push((job.ticket, job.past));
            pending += job.pending();
            self.running.push(job);
        }
    }

    /// Whether the next step can take every pending token as a decode row.
    fn is_decoding(&self) -> bool {
        let rows: usize = self.running.iter().map(Job::pending).sum();
        rows <= self.limits().rows && self.running.iter().all(|job| job.pending() == 1 || job.is_behind)
    }

    /// Runs the drafter, unless the step has a prefill, where extra rows are not cheap. It never pre-empts a job for
    /// pages.
    fn speculate(&mut self) -> Result<(), Error> {
        let (limits, others, is_decoding) = (self.limits(), self.running.len() - 1, self.is_decoding());
        let Some(speculation) = self.speculation.as_mut().filter(|_| is_decoding) else { return Ok(()) };
        for job in &mut self.running {
            let positions = limits.context.min(job.tokens.len() + speculation.reach(limits));
            self.cache.extend(&mut job.table, [positions; 2], others);
        }
        speculation.propose(&mut self.decoder, &mut self.running)
    }

    /// Each running job's index and its number of tokens in the next step. Beside a prefill, jobs with one token come
    /// first.
    fn shares(&self) -> Vec<(usize, usize)> {
        if self.is_decoding() {
            return self.running.iter().map(Job::pending).enumerate().collect();
        }
        let (limits, count) = (self.limits(), self.running.len());
        // Each job gets one token and one row of logits. The rest of both budgets goes to the oldest jobs first.
        let (mut tokens, mut answers) = (limits.tokens - count, limits.rows - count);
        let share = |(index, job): (usize, &Job)| {
            let silent = job.unanswered - job.past;
            let more = (job.stride() - 1).min(tokens).min(silent + answers);
            (tokens, answers) = (tokens - more, answers - more.saturating_sub(silent));
            (index, 1 + more)
        };
        let mut shares: Vec<_> = self.running.iter().enumerate().map(share).collect();
        shares.sort_by_key(|&(_, tokens)| tokens > 1);
        shares
    }

    fn advance(&mut self) -> Result<(), Error> {
        let (shares, start) = (self.shares(), Instant::now());
        let (scale, is_decoding) = (self.decoder.config.scales.logits, self.is_decoding());
        let phase = |count| if count == 1 || is_decoding { Phase::Decode } else { Phase::Prefill };
        let sequence = |&(index, count): &(usize, usize)| self.running[index].sequence(count, phase(count), scale);
        let batch: Vec<_> = shares.iter().map(sequence).collect();
        let answers: Vec<_> = batch.iter().map(|sequence| sequence.draws.len()).collect();
        let sizes = Sizes::of(&batch, self.limits());
        let rows = shares.iter().zip(&answers).map(|(&(index, _), &rows)| (Some(&self.running[index]), rows));
        let masks = Masks::of(rows, &sizes, &self.decoder.config);
        let (masks, started) =
            Masks::beside(masks, || self.decoder.step(&batch, std::mem::take(&mut self.cache.copies)));
        started?;
        if let Some(masks) = masks {
            self.decoder.sample_masked(&sizes, &masks)?;
        }
        let (mut drawn, time) = (self.decoder.read(&SAMPLED, answers.iter().sum())?, start.elapsed());
        self.stats.record(&self.decoder, &batch, time)?;
        if let Some(speculation) = &mut self.speculation
            && batch.iter().all(|sequence| sequence.phase == Phase::Decode)
        {
            speculation.time(batch.iter().map(|sequence| sequence.tokens.len()).sum(), self.decoder.limits, time);
        }
        if self.running.iter().any(|job| job.draws_on_host) {
            self.redraw(&shares, &answers, &mut drawn)?;
        }

        let (mut first, mut given, mut wanted) = (0, Vec::new(), Vec::new());
        for (&(index, _), answers) in shares.iter().zip(answers) {
            let job = &self.running[index];
            let (accepted, ids) = job.proposal.outcome(&drawn[first..][..answers]);
            let wants = |(ahead, &id): (usize, &u32)| Some((first + ahead, job.wants_logprobs(ahead, id)?));
            wanted.extend(ids.iter().enumerate().filter_map(wants));
            given.push((accepted, first, ids));
            first += answers;
        }
        let (mut logprobs, mut ended) = (self.logprobs(wanted)?, Vec::new());
        for ((index, count), (accepted, first, ids)) in shares.into_iter().zip(given) {
            let answers = (first..).zip(ids).map(|(row, id)| Answer { row, id, logprobs: logprobs.remove(&row) });
            let end = self.settle(index, count, accepted, answers)?;
            ended.extend(end.map(|event| (self.running[index].ticket, event)));
        }
        self.retire(ended);
        Ok(())
    }

    /// Frees the jobs that have ended, given their final events.
    pub(super) fn retire(&mut self, ended: Vec<(Ticket, Event)>) {
        for job in self.running.extract_if(.., |job| ended.iter().any(|(ticket, _)| *ticket == job.ticket)) {
            self.cache.release(job.table);
        }
        self.events.extend(ended);
    }

    /// Samples again on the host, on all cores, for the jobs that need it. `answers` has each job's number of logit
    /// rows.
    fn redraw(&self, shares: &[(usize, usize)], answers: &[usize], mut drawn: &mut [u32]) -> Result<(), Error> {
        let (logits, config) = (self.decoder.logits(), &self.decoder.config);
        let (mut first, mut jobs) = (0, Vec::new());
        for (&(index, _), &rows) in shares.iter().zip(answers) {
            let (job, ids);
            (job, (ids, drawn)) = (&self.running[index], drawn.split_at_mut(rows));
            jobs.extend(job.draws_on_host.then_some((job, first, ids)));
            first += rows;
        }
        jobs.into_par_iter().try_for_each(|(job, first, ids)| job.redraw(ids, config, |row| logits(first + row)))
    }

    /// Computes log-probabilities, keyed by row. Each row takes about a millisecond and stalls every stream, so they
    /// run on all cores.
    fn logprobs(&self, wanted: Vec<(usize, (u32, usize))>) -> Result<HashMap<usize, Logprobs>, Error> {
        if wanted.is_empty() {
            return Ok(HashMap::new());
        }
        let (logits, vocabulary) = (self.decoder.logits(), self.decoder.config.vocabulary);
        let sound = wanted.into_par_iter().filter(|(_, (id, _))| (*id as usize) < vocabulary);
        sound.map(|(row, (id, count))| Ok((row, Logprobs::new(&logits(row)?, id, count)))).collect()
    }

    /// Advances a job by `count` tokens and its `accepted` proposals. Returns its final event, if one of the answers
    /// ends it.
    pub(super) fn settle(
        &mut self,
        index: usize,
        count: usize,
        accepted: usize,
        answers: impl Iterator<Item = Answer>,
    ) -> Result<Option<Event>, Error> {
        let job = &mut self.running[index];
        let (mut proposal, before) = (std::mem::take(&mut job.proposal), job.tokens.len());
        self.events.extend(proposal.report.take().map(|report| (job.ticket, Event::Proposed(report))));
        let mut end = None;
        for answer in answers {
            if end.is_none() {
                end = job.answer(&self.decoder, answer, &mut self.events)?;
            }
        }
        self.stats.prefill_tokens += count.min(job.prompt_length.saturating_sub(job.past)) as u64;
        self.stats.generated_tokens += (job.tokens.len() - before) as u64;
        self.stats.drafts += u64::from(proposal.depth > 0);
        self.stats.proposed_tokens += proposal.depth as u64;
        self.stats.accepted_tokens += accepted as u64;
        job.is_behind = accepted > 0 && job.table.state.is_some();
        job.past = (job.past + count + if job.is_behind { 0 } else { accepted }).min(job.tokens.len());
        self.cache.advance(&mut job.table, &job.tokens[..job.past]);
        if job.stops.contains(&job.past) {
            self.cache.snapshot(&job.table);
        }
        self.speculation.iter_mut().for_each(|speculation| speculation.learn(&proposal, &job.tokens[before..]));
        Ok(end)
    }
}

/// Gives a job pages for all its tokens, except that windows get only those of its next `chunk`.
fn extend(cache: &mut Cache, job: &mut Job, chunk: usize, spare: usize) -> bool {
    cache.extend(&mut job.table, [job.tokens.len(), job.tokens.len().min(job.past + chunk)], spare)
}
