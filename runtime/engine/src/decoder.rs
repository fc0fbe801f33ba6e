//! The forward pass: one decoder for every family, with every layer in JIT-compiled kernels.
//!
//! A step's launches depend on its shape alone; tokens, positions and page tables are data on the device. So a decode
//! step is bound once and replayed as a graph.

use crate::activations::{Activations, Cache};
use crate::batch::{Indices, Step, VIEW_STEP};
use crate::step::{Role, step_ops};
use crate::weights::Layout;
use crate::{Config, Error, Limits, Sequence, Weights};
use rayon::prelude::{IntoParallelRefIterator, ParallelIterator};
use std::collections::{BTreeMap, HashMap};
use tilewright_device::{Buffer, Device, Graph, Launch, Tensor};
use tilewright_jit::{Choice, Chosen, Jit};
use tilewright_ops::{Op, Ready};

pub struct Decoder<'a> {
    jit: &'a Jit,
    device: Device,
    config: Config,
    limits: Limits,
    weights: Layout<Tensor>,
    cache: Cache,
    activations: Activations,
    /// Ops run one after another, so they all share it.
    scratch: Buffer,
    decode_steps: HashMap<Step, (Indices, Graph)>,
    /// How many sequences the last step had.
    answers: usize,
    batch_invariant: bool,
}

type Compiled = BTreeMap<Role, (Op, Ready)>;

impl<'a> Decoder<'a> {
    pub fn new(jit: &'a Jit, config: &Config, weights: &Weights, limits: Limits) -> Result<Decoder<'a>, Error> {
        let device = jit.device().ok_or_else(|| Error::Input("running a model needs a device".into()))?.clone();
        Ok(Decoder {
            jit,
            config: config.clone(),
            limits,
            cache: Cache::new(&device, config, weights.elem(), &limits)?,
            activations: Activations::new(&device, config, weights.elem(), &limits)?,
            weights: weights.place(&device)?,
            scratch: device.alloc(0)?,
            decode_steps: HashMap::new(),
            answers: 0,
            batch_invariant: false,
            device,
        })
    }

    /// Whether a token's logits are to have the same bits whatever else is in its step. Set before the first step.
    pub fn with_batch_invariance(mut self, batch_invariant: bool) -> Decoder<'a> {
        self.batch_invariant = batch_invariant;
        self
    }

    /// Compiles, all at once, what steps of these shapes need, and binds those that decode. Gives the kernels of
    /// each distinct op.
    pub(crate) fn prepare(&mut self, steps: &[Step]) -> Result<Vec<Chosen>, Error> {
        let compiled: Vec<Compiled> = steps.par_iter().map(|&step| self.compile(step)).collect::<Result<_, _>>()?;
        let mut rows = Vec::new();
        let mut kernels = Vec::new();
        for (op, ready) in compiled.iter().flat_map(Compiled::values) {
            let row = (op.key(), tilewright_jit::bucket(op.tokens()));
            if !rows.contains(&row) {
                rows.push(row);
                kernels.extend_from_slice(ready.kernels());
            }
        }
        for &step in steps.iter().filter(|step| step.is_decode()) {
            self.capture(step)?;
        }
        Ok(kernels)
    }

    /// Starts one forward pass. It files the batch's keys and values, and gives each sequence's next-token logits.
    pub fn step(&mut self, batch: &[Sequence]) -> Result<(), Error> {
        let step = Step::of(batch, &self.limits, self.config.vocabulary)?;
        self.answers = 0;
        if step.is_decode() {
            let (indices, graph) = self.capture(step)?;
            indices.write(batch)?;
            graph.run()?;
        } else {
            let (indices, launches) = self.bind(step)?;
            indices.write(batch)?;
            self.device.run(&launches)?;
        }
        self.answers = step.sequences;
        Ok(())
    }

    /// The likeliest next token of each sequence of the last step.
    pub fn best_tokens(&self) -> Result<Vec<u32>, Error> {
        let best = self.activations.best.rows(0..self.answers)?.read::<u32>()?;
        let all = self.activations.logits.reshape(&[self.limits.sequences * self.config.vocabulary])?;
        for (sequence, &id) in best.iter().enumerate() {
            // An overflow in any layer spreads to all logits, so one of them tells.
            let at = sequence * self.config.vocabulary + id as usize;
            self.check_finite(&all.rows(at - at % VIEW_STEP..at + 1)?.read()?[at % VIEW_STEP..])?;
        }
        Ok(best)
    }

    /// The next-token logits of the last step, `[sequences, vocabulary]`.
    pub fn logits(&self) -> Result<Vec<f32>, Error> {
        let mut logits = self.activations.logits.rows(0..self.answers)?.read::<f32>()?;
        self.check_finite(&logits)?;
        // The factor is positive, so greedy decoding never needs it.
        logits.iter_mut().for_each(|logit| *logit *= self.config.scales.logits as f32);
        Ok(logits)
    }

    fn check_finite(&self, logits: &[f32]) -> Result<(), Error> {
        match logits.iter().find(|logit| !logit.is_finite()) {
            Some(logit) => Err(Error::Failed(format!(
                "a logit is {logit}: either a weight is not finite, or an activation overflows {}",
                self.weights.elem
            ))),
            None => Ok(()),
        }
    }

    fn compile(&self, step: Step) -> Result<Compiled, Error> {
        let ops = step_ops(&self.config, self.weights.elem.name(), &self.limits, step, self.batch_invariant)?;
        let jit = self.jit;
        ops.par_iter().map(|(role, op)| Ok((*role, (op.clone(), op.compile(jit, &Choice::Best)?)))).collect()
    }

    fn capture(&mut self, step: Step) -> Result<&(Indices, Graph), Error> {
        if !self.decode_steps.contains_key(&step) {
            let (indices, launches) = self.bind(step)?;
            self.decode_steps.insert(step, (indices, self.device.graph(launches)?));
        }
        Ok(&self.decode_steps[&step])
    }

    fn bind(&mut self, step: Step) -> Result<(Indices, Vec<Launch>), Error> {
        let ops = self.compile(step)?;
        let scratch = ops.values().map(|(_, ready)| ready.scratch_bytes()).max().unwrap_or(0);
        if scratch > self.scratch.len() {
            // A graph that was bound before keeps the buffer that it has.
            self.scratch = self.device.alloc(scratch)?;
        }
        let indices = Indices::new(&self.device, &self.limits, step)?;
        let mut recorder = Recorder { ops: &ops, scratch: &self.scratch, launches: Vec::new() };
        self.forward(step, &indices, &mut recorder)?;
        Ok((indices, recorder.launches))
    }

    fn forward(&self, step: Step, indices: &Indices, recorder: &mut Recorder) -> Result<(), Error> {
        let Activations { residual, normed, qkv, queries, attended, branch, last, logits, best, .. } =
            &self.activations;
        let Activations { router_logits, topk_ids, topk_weights, .. } = &self.activations;
        let (weights, rotation) = (&self.weights, &self.cache.rotation);
        let mut run = |role, tensors: &[(&str, &Tensor)]| recorder.record(role, tensors);
        let gemm = |a, w, out| [("a", a), ("w", w), ("out", out)];
        let add_norm = |weight| [("residual", residual), ("weight", weight), ("out", normed), ("branch", branch)];

        run(Role::Embedding, &[("ids", &indices.ids), ("table", &weights.embedding), ("out", residual)])?;
        for (index, (layer, [keys, values])) in weights.layers.iter().zip(&self.cache.layers).enumerate() {
            match index {
                0 => run(Role::Norm, &add_norm(&layer.attention_norm)[..3])?,
                _ => run(Role::AddNorm, &add_norm(&layer.attention_norm))?,
            }
            run(Role::Qkv, &gemm(normed, &layer.qkv, qkv))?;
            let heads = [("q", queries), ("keys", keys), ("values", values)];
            let places = [("positions", &indices.positions), ("slots", &indices.slots)];
            run(Role::Rope, &[&heads[..], &places, &[("qkv", qkv), ("rotation", rotation)]].concat())?;
            let paged = [("pages", &indices.pages), ("lengths", &indices.lengths), ("out", attended)];
            let rows = [("query_starts", &indices.query_starts), ("query_counts", &indices.query_counts)];
            run(Role::Attention, &[&heads[..], &paged, if step.is_decode() { &[] } else { &rows }].concat())?;
            run(Role::AttentionOut, &gemm(attended, &layer.attention_out, branch))?;

            run(Role::AddNorm, &add_norm(&layer.moe_norm))?;
            run(Role::Router, &gemm(normed, &layer.router, router_logits))?;
            let choice = [("topk_ids", topk_ids), ("topk_weights", topk_weights)];
            run(Role::Route, &[&choice[..], &[("logits", router_logits)]].concat())?;
            let experts = [("x", normed), ("w13", &layer.gate_up), ("w2", &layer.down), ("out", branch)];
            run(Role::Moe, &[&choice[..], &experts].concat())?;
        }
        run(Role::AddNorm, &add_norm(&weights.final_norm))?;
        let last = if step.is_decode() {
            normed
        } else {
            run(Role::LastRows, &[("x", normed), ("rows", &indices.last_rows), ("out", last)])?;
            last
        };
        run(Role::Head, &gemm(last, weights.head.as_ref().unwrap_or(&weights.embedding), logits))?;
        run(Role::Argmax, &[("logits", logits), ("ids", best)])
    }
}

struct Recorder<'a> {
    ops: &'a Compiled,
    scratch: &'a Buffer,
    launches: Vec<Launch>,
}

impl Recorder<'_> {
    /// An op sees the front of each tensor, in the shape that it declares: activations are sized for the largest
    /// step, and one op's `[tokens, heads * head_dim]` is the next one's `[tokens, heads, head_dim]`.
    fn record(&mut self, role: Role, tensors: &[(&str, &Tensor)]) -> Result<(), Error> {
        let (op, ready) = &self.ops[&role];
        let mut views = Vec::new();
        for &(name, tensor) in tensors {
            let spec = op.inputs().iter().chain(op.outputs()).find(|spec| spec.name == name);
            let spec = spec.ok_or_else(|| Error::Failed(format!("{} has no tensor {name}", op.name())))?;
            views.push((name, tensor.buffer().tensor(tensor.elem(), &spec.shape)?));
        }
        let views: Vec<_> = views.iter().map(|(name, view)| (*name, view)).collect();
        self.launches.extend(ready.bind(&views, self.scratch)?);
        Ok(())
    }
}
