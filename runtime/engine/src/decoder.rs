//! Runs a program's steps on a device.
//!
//! A step's launches depend on its sizes alone; tokens, positions, page tables and what sampling needs are data on the
//! device. So a step of decoders is one copy in, one graph, and one copy out.

use crate::batch::{Indices, Limits, Sequence, Sizes, VIEW_STEP, WORD, tail};
use crate::kernels::Kernels;
use crate::memory::{Largest, choices_stride, tensor};
use crate::program::{Call, LOGITS, Place, Program, SAMPLED};
use crate::traffic::{StepTraffic, Traffic};
use crate::weights::Wanted;
use crate::{Config, Error, Meter, Model};
use std::collections::HashMap;
use tilewright_device::{Buffer, Device, Graph, Launch, Tensor};
use tilewright_ops::Op;

/// A step that is not a graph starts this many launches at a time, so that the device works while the rest are bound.
const LAUNCHES_AT_ONCE: usize = 32;

/// A call, with its op at a step's sizes and its tensors.
type Bound<'a> = (&'a Call, &'a Op, &'a [(&'a str, Tensor)]);

pub(crate) struct Decoder {
    device: Device,
    pub config: Config,
    pub limits: Limits,
    pub kernels: Kernels,
    pub meter: Option<Meter>,
    program: Program,
    memory: HashMap<Place, Buffer>,
    indices: Indices,
    choices: Buffer,
    /// Ops run one after another, so they all share it.
    scratch: Buffer,
    /// By their number of rows.
    graphs: HashMap<usize, Graph>,
    traffic: Traffic,
}

impl Decoder {
    /// Loads the weights and allocates all else.
    pub fn load(
        device: &Device,
        model: &Model,
        program: Program,
        kernels: Kernels,
        limits: Limits,
    ) -> Result<Decoder, Error> {
        let largest = Largest::new(&program, limits)?;
        let (mut memory, mut weights) = (HashMap::new(), Wanted::new());
        for (place, (op, spec)) in largest.places() {
            let floats = |numbers: Vec<f32>| -> Result<_, Error> {
                Ok(device.upload(spec.elem, &spec.shape, bytemuck::cast_slice(&numbers))?.buffer().clone())
            };
            let buffer = match place {
                Place::Work(_) | Place::Cache(..) => device.alloc(spec.bytes())?,
                Place::Ones => floats(vec![1.0; spec.elements()])?,
                Place::Rotation(index) => floats(program.rotaries[*index].table(limits.context))?,
                Place::Weight(name) => {
                    weights.insert(name, (op, spec));
                    continue;
                }
                Place::Index(_) | Place::DecoderPages | Place::ReaderPages | Place::Choices(_) => continue,
            };
            memory.insert(place.clone(), buffer);
        }
        let config = model.config.clone();
        let traffic = Traffic::new(&config, &weights);
        memory.extend(model.weights.place(device, &weights)?.into_iter().map(|(name, it)| (Place::Weight(name), it)));
        Ok(Decoder {
            device: device.clone(),
            indices: Indices::new(device, limits)?,
            choices: device.alloc(config.layers.len() * choices_stride(&config, &limits.largest()) * WORD)?,
            scratch: device.alloc(kernels.scratch_bytes())?,
            graphs: HashMap::new(),
            config,
            limits,
            kernels,
            meter: None,
            program,
            memory,
            traffic,
        })
    }

    /// Loads every kernel on the device, and records the graph of every step of decoders.
    pub fn prepare(&mut self) -> Result<(), Error> {
        self.kernels.all().flat_map(|ready| ready.kernels()).try_for_each(|kernel| kernel.built.program().map(drop))?;
        for sizes in (1..=self.limits.sequences).map(|count| self.limits.decoding(count)) {
            if !self.graphs.contains_key(&sizes.tokens) {
                let launches = self.bind(&sizes, |_, _| Ok(()))?;
                self.graphs.insert(sizes.tokens, self.device.graph(launches)?);
            }
        }
        Ok(())
    }

    /// Files a batch's keys and values, and draws a token for each answer: `None` if its logits are not finite. The
    /// batch must be within the limits, and have its decoders first.
    pub fn step(&mut self, batch: &[Sequence]) -> Result<Vec<Option<u32>>, Error> {
        let sizes = Sizes::of(batch, self.limits);
        self.indices.write(batch, &sizes)?;
        if let Some(mut meter) = self.meter.take() {
            self.bind(&sizes, |launches, (call, op, views)| {
                self.device.run(&std::mem::take(launches))?;
                meter.read((call, self.program.templates[call.template].extent), op, views, batch)
            })?;
            self.meter = Some(meter);
        } else if sizes.readers == 0 {
            self.graphs[&sizes.tokens].run()?;
        } else {
            let rest = self.bind(&sizes, |launches, _| match launches.len() {
                LAUNCHES_AT_ONCE.. => Ok(self.device.run(&std::mem::take(launches))?),
                _ => Ok(()),
            })?;
            self.device.run(&rest)?;
        }
        let answers = batch.iter().map(|sequence| sequence.answers).sum();
        Ok(words(&self.memory[&SAMPLED], answers)?.into_iter().map(|id| (id != u32::MAX).then_some(id)).collect())
    }

    /// Of one of the last step's answers.
    pub fn logits(&self, answer: usize) -> Result<Vec<f32>, Error> {
        let start = answer * self.config.vocabulary;
        let early = start % VIEW_STEP;
        let row = words(&tail(&self.memory[&LOGITS], start - early)?, early + self.config.vocabulary)?;
        Ok(row[early..].iter().map(|&bits| f32::from_bits(bits) * self.config.scales.logits as f32).collect())
    }

    /// What the last step had to read, if it was this batch of decoders.
    pub fn traffic(&self, batch: &[Sequence]) -> Result<StepTraffic, Error> {
        let stride = choices_stride(&self.config, &Sizes::of(batch, self.limits));
        let choices = words(&self.choices, self.config.layers.len() * stride)?;
        Ok(self.traffic.of(&self.config, batch, |layer| &choices[layer * stride..]))
    }

    fn buffer(&self, place: &Place, sizes: &Sizes) -> Result<Buffer, Error> {
        match place {
            Place::Index(name) => self.indices.field(name, sizes),
            Place::DecoderPages => self.indices.tables(0),
            Place::ReaderPages => self.indices.tables(sizes.decoders),
            Place::Choices(layer) => tail(&self.choices, layer * choices_stride(&self.config, sizes)),
            _ => Ok(self.memory[place].clone()),
        }
    }

    /// A step's launches, less those that `take` takes as they come. An op sees the front of each place, in the type
    /// and shape that it declares.
    fn bind(
        &self,
        sizes: &Sizes,
        mut take: impl FnMut(&mut Vec<Launch>, Bound) -> Result<(), Error>,
    ) -> Result<Vec<Launch>, Error> {
        let (ops, mut launches) = (self.kernels.at(&self.program, sizes)?, Vec::new());
        for call in &self.program.calls {
            let Some(ready) = &ops[call.template] else { continue };
            let mut views = Vec::new();
            for (name, place) in &call.tensors {
                let spec = tensor(ready.op(), name);
                views.push((name.as_str(), self.buffer(place, sizes)?.tensor(spec.elem, &spec.shape)?));
            }
            launches.extend(
                ready.bind(&views.iter().map(|(name, view)| (*name, view)).collect::<Vec<_>>(), &self.scratch)?,
            );
            take(&mut launches, (call, ready.op(), &views))?;
        }
        Ok(launches)
    }
}

fn words(buffer: &Buffer, count: usize) -> Result<Vec<u32>, Error> {
    Ok(buffer.tensor(tilewright_ir::Elem::I32, &[count])?.read()?)
}
