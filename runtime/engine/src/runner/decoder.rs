//! Runs a graph's steps on one rank's device.
//!
//! A step's launches depend on its sizes alone; tokens, positions, page tables and sampling parameters are data on the
//! device. So a decode-only step is one copy in, one graph replay, and one copy out. Rank 0 receives the batches, and
//! sends each to the other ranks as an [`Order`].

use super::Kernels;
use super::indices::{Indices, Order, Orders};
use super::memory::{Largest, choices_stride};
use super::traffic::{StepTraffic, Traffic};
use crate::batch::{Limits, Sequence, Sizes, VIEW_STEP, WORD, tail};
use crate::graph::{ALLOWED, Call, Graph, LOGITS, Place, row_bytes, tensor};
use crate::{Config, Error, Meter};
use rayon::prelude::{IntoParallelRefIterator, ParallelIterator};
use std::collections::HashMap;
use tilewright_device::{Buffer, Device, Group, Rank, Recording, Task, Tensor, dense_strides};
use tilewright_ops::{Op, TensorSpec};

/// A step that is not a graph starts this many launches at a time, so that the device works while the rest are bound.
const LAUNCHES_AT_ONCE: usize = 32;

/// A call, with its op at a step's sizes and its tensors.
type Bound<'a> = (&'a Call, &'a Op, &'a [(&'a str, Tensor)]);

pub(crate) struct Decoder {
    /// The steps that the device has recorded as its own graphs, keyed by row count and draft block count.
    recordings: HashMap<[usize; 2], Recording>,
    pub rank: Rank,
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
        Ok(Decoder {
            rank: Rank::alone(device),
            orders: Orders::new(limits),
            indices: Indices::new(device, limits)?,
            choices: device.alloc(graph.routings.len() * choices_stride(&graph, &limits.largest()) * WORD)?,
            scratch: device.alloc(kernels.scratch_bytes(&graph, limits)?)?,
            recordings: HashMap::new(),
            config: config.clone(),
            limits,
            kernels,
            meter: None,
            graph,
            memory,
            traffic,
        })
    }

    /// Loads every kernel on the device, and records a graph for every size of decode step and of draft pass.
    pub fn prepare(&mut self) -> Result<(), Error> {
        // Load in parallel, because a driver that is given PTX assembles it at this point.
        let kernels: Vec<_> = self.kernels.all().flat_map(|ready| ready.kernels()).collect();
        kernels.par_iter().try_for_each(|kernel| kernel.built.program().map(drop))?;
        let limits = self.limits;
        let steps = (1..=limits.rows).map(|rows| limits.decoding(rows));
        for sizes in steps.chain((1..=limits.blocks()).map(|blocks| limits.drafting(blocks))) {
            if !self.recordings.contains_key(&[sizes.tokens, sizes.blocks]) {
                let tasks = self.bind(&sizes, |_, _| Ok(()))?;
                self.recordings.insert([sizes.tokens, sizes.blocks], self.rank.record(tasks)?);
            }
        }
        Ok(())
    }

    /// Starts a step on all ranks. The batch must be within the limits, with its prefill sequences last.
    /// First the states `copies` are each copied from one slot to another.
    pub fn step(&mut self, batch: &[Sequence], copies: Vec<[u32; 2]>) -> Result<(), Error> {
        let mut order = self.orders.next(batch, copies);
        order.is_graph &= self.meter.is_none();
        self.rank.group().into_iter().try_for_each(|group| group.send(&order.to_bytes()))?;
        let Some(mut meter) = self.meter.take_if(|_| order.sizes.blocks == 0) else { return self.run(&order) };
        self.set_up(&order)?;
        self.bind(&order.sizes, |tasks, (call, op, views)| {
            self.rank.run(&std::mem::take(tasks))?;
            meter.read((call, self.graph.templates[call.template].extent), op, views, (batch, self.limits))
        })?;
        self.meter = Some(meter);
        Ok(())
    }

    /// Queues a second sampling behind the last step, which must have been this batch. `fill` gets a mask for each row
    /// of logits that allows every token. The logits of the tokens whose bits it clears become minus infinity.
    pub fn sample_masked(&self, batch: &[Sequence], fill: impl FnOnce(&mut [&mut [u32]])) -> Result<(), Error> {
        let (sizes, width) = (Sizes::of(batch, self.limits), self.config.vocabulary.div_ceil(32));
        let mut masks = vec![u32::MAX; sizes.answers * width];
        fill(&mut Vec::from_iter(masks.chunks_mut(width)));
        // The copy may wait for the step, so all other work comes first.
        let tasks = self.bind_calls(&self.graph.mask_calls, &sizes, |_, _| Ok(()))?;
        self.memory[&ALLOWED].write(bytemuck::cast_slice(&masks))?;
        Ok(self.rank.run(&tasks)?)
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

    fn set_up(&self, order: &Order) -> Result<(), Error> {
        for &[from, to] in &order.copies {
            for (_, states) in self.memory.iter().filter(|(place, _)| matches!(place, Place::State(_))) {
                let bytes = states.len() / self.limits.states;
                states.copy_within(from as usize * bytes, to as usize * bytes, bytes)?;
            }
        }
        self.indices.write(order)
    }

    fn run(&self, order: &Order) -> Result<(), Error> {
        self.set_up(order)?;
        let sizes = &order.sizes;
        if order.is_graph {
            return Ok(self
                .rank
                .replay(self.recordings.get(&[sizes.tokens, sizes.blocks]).ok_or_else(out_of_step)?)?);
        }
        let rest = self.bind(sizes, |tasks, _| match tasks.len() {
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
        let choices = words(&self.choices, self.graph.routings.len() * stride)?;
        Ok(self.traffic.of(&self.graph, batch, |routing| &choices[routing * stride..]))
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

    /// Binds a step's launches. After each call, `take` may remove the tasks so far; the rest are returned.
    fn bind(
        &self,
        sizes: &Sizes,
        take: impl FnMut(&mut Vec<Task>, Bound) -> Result<(), Error>,
    ) -> Result<Vec<Task>, Error> {
        self.bind_calls(if sizes.blocks > 0 { &self.graph.draft_calls } else { &self.graph.calls }, sizes, take)
    }

    fn bind_calls(
        &self,
        calls: &[Call],
        sizes: &Sizes,
        mut take: impl FnMut(&mut Vec<Task>, Bound) -> Result<(), Error>,
    ) -> Result<Vec<Task>, Error> {
        let (mut ops, mut tasks) = (vec![None; self.graph.templates.len()], Vec::new());
        for call in calls {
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
            tasks.extend(ready.bind(&named, &self.scratch)?.into_iter().map(Task::Launch));
            // The meter then reads the all-reduced result, which includes every rank's part.
            if let Some((place, (_, out))) = call.sum.as_ref().zip(views.iter_mut().find(|(name, _)| *name == "out")) {
                let sum = self.view(place, tensor(ready.op(), "out"), sizes)?;
                tasks.push(Task::Sum(std::mem::replace(out, sum.clone()), sum));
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
