//! Runs a graph's steps on one rank's device.
//!
//! A step's launches depend on its sizes alone; tokens, positions, page tables and sampling parameters are data on the
//! device. So a decode-only step is one copy in, one graph replay, and one copy out. A short step with a prefill
//! replays a graph for each *piece*: a run of calls that depend on its number of tokens alone. Rank 0 receives the batches,
//! and sends each to the other ranks as an [`Order`].

use super::Kernels;
use super::indices::{Indices, Order, Orders, Written};
use super::memory::{Largest, choices_stride};
use super::sums::Sums;
use super::traffic::{StepTraffic, Traffic};
use crate::batch::{Limits, Sequence, Sizes, VIEW_STEP, WORD, tail};
use crate::graph::{ALLOWED, Call, Extent, Field, Graph, LOGITS, Place, SAMPLED, row_bytes, tensor};
use crate::{Config, Error, Meter};
use rayon::prelude::{IntoParallelRefIterator, ParallelIterator};
use std::collections::{BTreeMap, HashMap, VecDeque};
use tilewright_device::{Buffer, Device, Group, Rank, Recording, Staging, Task, Tensor, dense_strides};
use tilewright_ops::{Op, TensorSpec};

/// A step that is not a graph starts this many launches at a time, so that the device works while the rest are bound.
const LAUNCHES_AT_ONCE: usize = 32;

/// A decode step that changes more of the page tables than this waits for those copies.
const PATCH_BYTES: usize = 1 << 16;

/// The upper half of the scratch memory starts on a cache line.
const HALF_ALIGNMENT: usize = 256;

/// A call, with its op at a step's sizes and its tensors.
type Bound<'a> = (&'a Call, &'a Op, &'a [(&'a str, Tensor)]);

pub(crate) struct Decoder {
    /// The steps that the device has recorded as its own graphs, keyed by row count and draft block count.
    recordings: HashMap<[usize; 2], Recording>,
    /// The sampling under masks that may follow a decode step, by its row count.
    masked: HashMap<usize, Recording>,
    /// For each padded number of tokens, the recorded pieces by the index of their first call.
    pieces: HashMap<usize, BTreeMap<usize, Recording>>,
    /// For the copies of the decode steps in flight, the oldest first, and for those to come.
    in_flight: VecDeque<Staging>,
    spare: Vec<Staging>,
    pub rank: Rank,
    pub sums: Sums,
    pub config: Config,
    pub limits: Limits,
    pub kernels: Kernels,
    pub meter: Option<Meter>,
    graph: Graph,
    memory: HashMap<Place, Buffer>,
    orders: Orders,
    indices: Indices,
    choices: Buffer,
    /// Ops run one after another, so they all share one scratch buffer.
    scratch: Buffer,
    traffic: Traffic,
}

/// Reports an error to the other ranks, if there are any, and returns the first error that any rank had.
pub(crate) fn shared(group: Option<&Group>, error: Error) -> Error {
    let Some(group) = group else { return error };
    let kind = if error.is_bad_input() { tilewright_device::Error::Input } else { tilewright_device::Error::Failed };
    group.fail(kind(error.to_string())).into()
}

impl Decoder {
    /// Allocates all buffers but the weights.
    pub fn new(
        device: &Device,
        config: &Config,
        (graph, kernels, limits): (Graph, Kernels, Limits),
        weights: HashMap<String, Buffer>,
    ) -> Result<Decoder, Error> {
        let largest = Largest::new(&graph, limits)?;
        let mut memory: HashMap<_, _> = weights.into_iter().map(|(name, it)| (Place::Weight(name), it)).collect();
        for (place, (spec, bytes)) in largest.places() {
            let floats = |numbers: Vec<f32>| -> Result<_, Error> {
                Ok(device.upload(spec.elem, &spec.shape, bytemuck::cast_slice(&numbers))?.buffer().clone())
            };
            let buffer = match place {
                Place::Work(_) | Place::Private(_) | Place::Zeros | Place::RowPages(_) => device.alloc(bytes)?,
                Place::Cache { .. } | Place::State(_) => device.alloc(bytes)?,
                Place::Ones => floats(vec![1.0; spec.elements()])?,
                Place::Rotation(index) => floats(graph.rotaries[*index].table(limits.context))?,
                _ => continue,
            };
            memory.insert(place.clone(), buffer);
        }
        let traffic = Traffic::new(&graph, &largest);
        let choices = graph.routings.len() * choices_stride(&graph, &limits.decoding(limits.rows));
        let staged = 2 * (Indices::bytes(limits)[0] + PATCH_BYTES + (limits.rows + choices) * WORD);
        Ok(Decoder {
            pieces: HashMap::new(),
            in_flight: VecDeque::new(),
            spare: vec![Staging::new(device, staged)?, Staging::new(device, staged)?],
            rank: Rank::alone(device),
            sums: Sums::default(),
            orders: Orders::new(limits),
            indices: Indices::new(device, limits)?,
            choices: device.alloc(graph.routings.len() * choices_stride(&graph, &limits.largest()) * WORD)?,
            scratch: device.alloc(kernels.scratch_bytes(&graph, limits)?)?,
            recordings: HashMap::new(),
            masked: HashMap::new(),
            config: config.clone(),
            limits,
            kernels,
            meter: None,
            graph,
            memory,
            traffic,
        })
    }

    /// Loads every kernel on the device, and records a graph for every size of decode step, draft pass and piece.
    pub fn prepare(&mut self) -> Result<(), Error> {
        // Load in parallel, because a driver that is given PTX assembles it at this point.
        let fused = self.kernels.fusions().map(|fusion| &fusion.chosen);
        let kernels: Vec<_> = self.kernels.all().flat_map(|ready| ready.kernels()).chain(fused).collect();
        kernels.par_iter().try_for_each(|kernel| kernel.built.program().map(drop))?;
        let limits = self.limits;
        let steps = (1..=limits.rows).map(|rows| limits.decoding(rows));
        for sizes in steps.chain((1..=limits.blocks()).map(|blocks| limits.drafting(blocks))) {
            if !self.recordings.contains_key(&[sizes.tokens, sizes.blocks]) {
                self.recordings.insert([sizes.tokens, sizes.blocks], self.rank.record(self.bind_fused(&sizes)?)?);
            }
        }
        let has_masks = !self.graph.mask_calls.is_empty();
        for sizes in (1..=limits.rows).map(|rows| limits.decoding(rows)).filter(|_| has_masks) {
            if !self.masked.contains_key(&sizes.tokens) {
                self.masked.insert(sizes.tokens, self.rank.record(self.bind_masked(&sizes)?)?);
            }
        }
        for tokens in (1..=limits.pieced).filter(|&tokens| limits.piece_size(tokens) == Some(tokens)) {
            self.pieces.insert(tokens, self.record_pieces(&Sizes { tokens, ..limits.decoding(1) })?);
        }
        Ok(())
    }

    /// A whole step, with its kernels fused if it has a rewrite.
    fn bind_fused(&self, sizes: &Sizes) -> Result<Vec<Task>, Error> {
        let Some(rewrite) = self.kernels.rewrites.get(&sizes.tokens).filter(|_| sizes.blocks == 0) else {
            return self.bind(sizes, |_, _| Ok(true), |_, _| Ok(()));
        };
        let mut calls = Vec::new();
        let mut take = |next: usize, tasks: &mut Vec<Task>| calls.push((next.saturating_sub(1), std::mem::take(tasks)));
        let wants = |index: usize, tasks: &mut Vec<Task>| {
            take(index, tasks);
            Ok(true)
        };
        let mut last = self.bind(sizes, wants, |_, _| Ok(()))?;
        take(self.graph.calls.len(), &mut last);
        rewrite.apply(calls)
    }

    fn is_in_piece(&self, call: &Call) -> bool {
        let is_fixed = |place: &Place| match place.whole() {
            Place::Index(field) => matches!(field, Field::Ids | Field::Positions | Field::Slots(_)),
            other => !matches!(other, Place::PrefillPages(_)),
        };
        self.graph.templates[call.template].extent == Extent::Tokens && call.tensors.iter().all(|(_, it)| is_fixed(it))
    }

    fn record_pieces(&self, sizes: &Sizes) -> Result<BTreeMap<usize, Recording>, Error> {
        let (mut pieces, mut first) = (Vec::new(), 0);
        let cut = |index: usize, tasks: &mut Vec<Task>| {
            let is_inside = self.is_in_piece(&self.graph.calls[index]);
            if !is_inside {
                pieces.push((std::mem::replace(&mut first, index + 1), std::mem::take(tasks)));
            }
            Ok(is_inside)
        };
        let last = self.bind(sizes, cut, |_, _| Ok(()))?;
        let pieces = pieces.into_iter().chain([(first, last)]).filter(|(_, tasks)| !tasks.is_empty());
        pieces.map(|(first, tasks)| Ok((first, self.rank.record(tasks)?))).collect()
    }

    /// Queues a decode step on a lone rank. Two can be in flight. If it `is_fed`, its tokens are those that the step before
    /// it samples.
    pub fn start_decoding(&mut self, batch: &[Sequence], copies: Vec<[u32; 2]>, is_fed: bool) -> Result<(), Error> {
        let (order, mut staging) = (self.orders.next(batch, copies), self.spare.pop().ok_or_else(out_of_step)?);
        self.set_up(&order, |to, bytes| staging.write(to, bytes))?;
        if is_fed {
            let sampled = self.memory[&SAMPLED].slice(0, batch.len() * WORD)?;
            self.indices.field(Field::Ids, &order.sizes)?.copy_from(&sampled)?;
        }
        self.launch(&order)?;
        self.in_flight.push_back(staging);
        Ok(())
    }

    /// Queues the end of the newest such step, which has this many rows: the sampling under any `masks`, and the read of
    /// its ids. That must come before the next step is started.
    pub fn close_decoding(&mut self, rows: usize, masks: Option<Vec<u32>>, counts_experts: bool) -> Result<(), Error> {
        let (sizes, mut staging) = (self.limits.decoding(rows), self.in_flight.pop_back().ok_or_else(out_of_step)?);
        if let Some(masks) = masks {
            self.sample_masked(&sizes, &masks)?;
        }
        staging.read(&self.memory[&SAMPLED].slice(0, rows * WORD)?)?;
        if counts_experts {
            let words = self.graph.routings.len() * choices_stride(&self.graph, &sizes);
            staging.read(&self.choices.slice(0, words * WORD)?)?;
        }
        self.in_flight.push_back(staging);
        Ok(())
    }

    /// Waits for the oldest such step. Returns its ids, and its choices of experts if they were asked for.
    pub fn finish_decoding(&mut self) -> Result<(Vec<u32>, Option<Vec<u32>>), Error> {
        let mut staging = self.in_flight.pop_front().ok_or_else(out_of_step)?;
        let mut read = staging.finish()?.into_iter().map(|bytes| to_words(&bytes));
        self.spare.push(staging);
        Ok((read.next().unwrap_or_default(), read.next()))
    }

    /// Starts a step on all ranks. The batch must be within the limits, with its prefill sequences last.
    /// First the states `copies` are each copied from one slot to another.
    pub fn step(&mut self, batch: &[Sequence], copies: Vec<[u32; 2]>) -> Result<(), Error> {
        let mut order = self.orders.next(batch, copies);
        order.is_graph &= self.meter.is_none();
        self.rank.group().into_iter().try_for_each(|group| group.send(&order.to_bytes()))?;
        let Some(mut meter) = self.meter.take_if(|_| order.sizes.blocks == 0) else { return self.run(&order) };
        self.set_up(&order, Buffer::write)?;
        self.bind(
            &order.sizes,
            |_, _| Ok(true),
            |tasks, (call, op, views)| {
                self.rank.run(&std::mem::take(tasks))?;
                meter.read((call, self.graph.templates[call.template].extent), op, views, (batch, self.limits))
            },
        )?;
        self.meter = Some(meter);
        Ok(())
    }

    /// Queues a second sampling behind the last step, which had these sizes. `masks` has a row of bits for each of its
    /// rows of logits, and the logits of the tokens whose bits are clear become minus infinity.
    pub fn sample_masked(&self, sizes: &Sizes, masks: &[u32]) -> Result<(), Error> {
        // The step does not touch the masks, and the host has had the ids that the last ones gave.
        self.memory[&ALLOWED].write_out_of_turn(bytemuck::cast_slice(masks))?;
        match self.masked.get(&sizes.tokens).filter(|_| *sizes == self.limits.decoding(sizes.tokens)) {
            Some(recording) => Ok(self.rank.replay(recording)?),
            None => Ok(self.rank.run(&self.bind_masked(sizes)?)?),
        }
    }

    fn bind_masked(&self, sizes: &Sizes) -> Result<Vec<Task>, Error> {
        self.bind_calls(&self.graph.mask_calls, sizes, |_, _| Ok(true), |_, _| Ok(()))
    }

    /// Carries out rank 0's orders, until it has no more.
    pub fn follow(&self, device: &Device) -> Result<(), Error> {
        while let Some(bytes) = self.rank.group().map(Group::receive).transpose()?.flatten() {
            self.run(&Order::from_bytes(&bytes, self.limits).ok_or_else(out_of_step)?)?;
            // Synchronise now. Otherwise a fault would only show at the next order, which rank 0 would never send.
            device.synchronize()?;
            self.rank.settle()?;
        }
        Ok(())
    }

    fn set_up(&self, order: &Order, write: impl FnMut(&Buffer, &[u8]) -> Written) -> Result<(), Error> {
        for &[from, to] in &order.copies {
            for (_, states) in self.memory.iter().filter(|(place, _)| matches!(place, Place::State(_))) {
                let bytes = states.len() / self.limits.states;
                states.copy_within(from as usize * bytes, to as usize * bytes, bytes)?;
            }
        }
        self.indices.write(order, write)
    }

    fn run(&self, order: &Order) -> Result<(), Error> {
        self.set_up(order, Buffer::write)?;
        self.launch(order)
    }

    fn launch(&self, order: &Order) -> Result<(), Error> {
        let sizes = &order.sizes;
        if order.is_graph && sizes.prefill_seqs == 0 {
            return Ok(self
                .rank
                .replay(self.recordings.get(&[sizes.tokens, sizes.blocks]).ok_or_else(out_of_step)?)?);
        }
        let pieces = order.is_graph.then(|| self.pieces.get(&sizes.tokens).ok_or_else(out_of_step)).transpose()?;
        let replay = |index: usize, tasks: &mut Vec<Task>| {
            if let Some(piece) = pieces.and_then(|pieces| pieces.get(&index)) {
                self.rank.run(&std::mem::take(tasks))?;
                self.rank.replay(piece)?;
            }
            Ok(pieces.is_none() || !self.is_in_piece(&self.graph.calls[index]))
        };
        let rest = self.bind(sizes, replay, |tasks, _| match tasks.len() {
            LAUNCHES_AT_ONCE.. => Ok(self.rank.run(&std::mem::take(tasks))?),
            _ => Ok(()),
        })?;
        Ok(self.rank.run(&rest)?)
    }

    /// Waits for the last step, and reads the first `count` 32-bit words of a buffer.
    pub fn read(&self, place: &Place, count: usize) -> Result<Vec<u32>, Error> {
        let words = words(&self.memory[place], count)?;
        self.rank.settle()?;
        Ok(words)
    }

    /// Returns a function that reads one row of the last step's logits, from any thread.
    pub fn logits(&self) -> impl Fn(usize) -> Result<Vec<f32>, Error> + Sync {
        let (all, &Config { vocabulary, scales, .. }) = (&self.memory[&LOGITS], &self.config);
        move |answer| Ok(floats(all, answer, vocabulary)?.into_iter().map(|it| it * scales.logits as f32).collect())
    }

    /// Reads one row of a buffer whose width is the vocabulary size.
    pub fn row(&self, place: &Place, row: usize) -> Result<Vec<f32>, Error> {
        floats(&self.memory[place], row, self.config.vocabulary)
    }

    /// The memory traffic of the last step, which must have been this decode-only batch.
    pub fn traffic(&self, batch: &[Sequence]) -> Result<StepTraffic, Error> {
        let stride = choices_stride(&self.graph, &Sizes::of(batch, self.limits));
        Ok(self.traffic_of(batch, &words(&self.choices, self.graph.routings.len() * stride)?))
    }

    pub fn traffic_of(&self, batch: &[Sequence], choices: &[u32]) -> StepTraffic {
        let stride = choices_stride(&self.graph, &Sizes::of(batch, self.limits));
        self.traffic.of(&self.graph, batch, |routing| &choices[routing * stride..])
    }

    /// A view of a place, in the type and shape that the op declares.
    fn view(&self, place: &Place, spec: &TensorSpec, sizes: &Sizes) -> Result<Tensor, Error> {
        let whole = match *place.whole() {
            Place::Index(field) => self.indices.field(field, sizes)?,
            Place::DecodePages(pool) => self.indices.tables(pool, 0)?,
            Place::PrefillPages(pool) => self.indices.tables(pool, sizes.decode_rows)?,
            Place::Choices(routing) => tail(&self.choices, routing * choices_stride(&self.graph, sizes))?,
            _ => self.memory[place.whole()].clone(),
        };
        let from = |offset: usize| whole.slice(offset, whole.len().saturating_sub(offset));
        Ok(match *place {
            Place::Columns { first, pitch, .. } => {
                let strides = [&[pitch], &dense_strides(&spec.shape)[1..]].concat();
                from(first * spec.elem.bytes() as usize)?.strided(spec.elem, &spec.shape, &strides)?
            }
            Place::Slab(_, index) => {
                from(index * self.limits.slab() * row_bytes(spec))?.tensor(spec.elem, &spec.shape)?
            }
            _ => whole.tensor(spec.elem, &spec.shape)?,
        })
    }

    /// Binds a step's launches, for the calls whose index `wants` accepts. That before each call, and `take` after it, may remove
    /// the tasks so far. The rest are returned.
    fn bind(
        &self,
        sizes: &Sizes,
        wants: impl FnMut(usize, &mut Vec<Task>) -> Result<bool, Error>,
        take: impl FnMut(&mut Vec<Task>, Bound) -> Result<(), Error>,
    ) -> Result<Vec<Task>, Error> {
        self.bind_calls(if sizes.blocks > 0 { &self.graph.draft_calls } else { &self.graph.calls }, sizes, wants, take)
    }

    fn bind_calls(
        &self,
        calls: &[Call],
        sizes: &Sizes,
        mut wants: impl FnMut(usize, &mut Vec<Task>) -> Result<bool, Error>,
        mut take: impl FnMut(&mut Vec<Task>, Bound) -> Result<(), Error>,
    ) -> Result<Vec<Task>, Error> {
        let (mut ops, mut tasks) = (vec![None; self.graph.templates.len()], Vec::new());
        // Whether the last all-reduce has done this call's work too.
        let mut is_fused = false;
        // Ops take turns with the halves of the scratch memory, so that one's last kernel can be fused with the next one's first.
        let mut takes_upper = false;
        for (index, call) in calls.iter().enumerate() {
            if !wants(index, &mut tasks)? {
                assert!(!is_fused, "an all-reduce and its norm are bound together");
                continue;
            }
            let op = &mut ops[call.template];
            if op.is_none() {
                *op = self.kernels.at(&self.graph, call.template, sizes)?;
            }
            let Some(ready) = op else { continue };
            let mut views = Vec::new();
            for (name, place) in &call.tensors {
                views.push((name.as_str(), self.view(place, tensor(ready.op(), name), sizes)?));
            }
            let named: Vec<_> = views.iter().map(|(name, view)| (*name, view)).collect();
            if !std::mem::take(&mut is_fused) {
                let (bytes, half) = (ready.scratch_bytes(), self.scratch.len() / 2 / HALF_ALIGNMENT * HALF_ALIGNMENT);
                takes_upper ^= bytes > 0;
                let scratch = self.scratch.slice(if takes_upper && bytes <= half { half } else { 0 }, bytes)?;
                tasks.extend(ready.bind(&named, &scratch)?.into_iter().map(Task::Launch));
            }
            // The meter then reads the all-reduced result, which includes every rank's part.
            if let Some((place, (_, out))) = call.sum.as_ref().zip(views.iter_mut().find(|(name, _)| *name == "out")) {
                let sum = self.view(place, tensor(ready.op(), "out"), sizes)?;
                let (ends, site) = ([std::mem::replace(out, sum.clone()), sum], (&self.graph, &calls[index..]));
                let (task, does_next) = self.sums.task(site, ends, |place, spec| self.view(place, spec, sizes))?;
                tasks.push(task);
                is_fused = does_next;
            }
            take(&mut tasks, (call, ready.op(), &views))?;
        }
        Ok(tasks)
    }
}

fn out_of_step() -> Error {
    Error::Failed("rank 0 sent an order that this rank is not built for".into())
}

fn floats(buffer: &Buffer, row: usize, width: usize) -> Result<Vec<f32>, Error> {
    let early = row * width % VIEW_STEP;
    let words = words(&tail(buffer, row * width - early)?, early + width)?;
    Ok(words[early..].iter().copied().map(f32::from_bits).collect())
}

fn words(buffer: &Buffer, count: usize) -> Result<Vec<u32>, Error> {
    Ok(buffer.tensor(tilewright_ir::Elem::I32, &[count])?.read()?)
}

fn to_words(bytes: &[u8]) -> Vec<u32> {
    bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect()
}
