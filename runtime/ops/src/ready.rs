//! A compiled op: its scratch memory, and its launches on given tensors.

use crate::recipe::whole;
use crate::values::Values;
use crate::{Error, Fusion, HostTensor, HostTensors, Op, Result, TensorSpec};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use tilewright_device::{Buffer, Device, Launch, Tensor};
use tilewright_dsl::Signature;
use tilewright_ir::Scalar;
use tilewright_jit::{Chosen, Jit, OpKey, Report, Stage};

/// Scratch tensors start on whole cache lines of any device.
const SCRATCH_ALIGNMENT: usize = 256;

/// What compiling an op decides.
#[derive(Clone, Debug)]
pub(crate) struct Kernels {
    pub key: OpKey,
    pub chosen: Vec<Chosen>,
    pub signatures: Vec<Signature>,
    /// Pairs of a kernel's tensor and the tensor that it is a view of.
    pub views: Vec<(&'static str, &'static str)>,
    /// The bucketed values that the kernels were chosen for.
    pub arranged: Values,
    /// The values of the tuning parameters that the kernels share.
    pub shared: Vec<u32>,
    pub fusions: Vec<Fusion>,
}

#[derive(Clone, Debug)]
pub struct Ready {
    op: Op,
    kernels: Arc<Kernels>,
    /// For each kernel, its tensors as it declares them, each with the name of the tensor that it is a view of.
    views: Vec<Vec<(TensorSpec, String)>>,
    scalars: BTreeMap<String, Scalar>,
    scratch: Vec<TensorSpec>,
    /// The first token of each round, or one `None` for an op that takes all its tokens at once.
    rounds: Vec<Option<i32>>,
}

impl Ready {
    pub(crate) fn new(op: &Op, kernels: Arc<Kernels>, values: &Values) -> Result<Ready> {
        let (mut views, mut scratch) = (Vec::new(), Vec::<TensorSpec>::new());
        for (kernel, signature) in kernels.chosen.iter().zip(&kernels.signatures) {
            let mut own = Vec::new();
            // The device supplies the log of a kernel that prints, which is in no signature.
            let names = kernel.built.plan().tensors.iter().map(|tensor| tensor.name.as_str());
            for name in names.filter(|name| signature.tensor(name).is_some()) {
                let (elem, shape) = signature.tensor_type(&values.0, name)?;
                let spec = TensorSpec::new(name, elem, &shape).checked()?;
                let whole = whole(&kernels.views, name);
                if op.tensors().chain(&scratch).all(|known| known.name != whole) {
                    scratch.push(spec.clone());
                }
                own.push((spec, whole.to_owned()));
            }
            views.push(own);
        }
        let rounds = match op.recipe().runs_in_rounds {
            true => (0..op.tokens().max(1) as i32).step_by(values.size("ROUND") as usize).map(Some).collect(),
            false => vec![None],
        };
        Ok(Ready { op: op.clone(), kernels, views, scalars: values.0.args.clone(), scratch, rounds })
    }

    pub fn op(&self) -> &Op {
        &self.op
    }

    /// In the order that they run.
    pub fn kernels(&self) -> &[Chosen] {
        &self.kernels.chosen
    }

    /// The kernels of a user's file that run as one launch.
    pub fn fusions(&self) -> &[Fusion] {
        &self.kernels.fusions
    }

    pub(crate) fn views(&self) -> &[Vec<(TensorSpec, String)>] {
        &self.views
    }

    pub(crate) fn shared(&self) -> &Arc<Kernels> {
        &self.kernels
    }

    pub fn reports(&self) -> Vec<Report> {
        self.kernels().iter().map(|kernel| kernel.report.clone()).collect()
    }

    /// One stage of the compiler for each kernel, as text. `jit` is the one that compiled it.
    pub fn emit(&self, jit: &Jit, stage: Stage) -> Result<Vec<String>> {
        let specs = self.op.work(jit).kernels;
        specs.iter().zip(self.kernels()).map(|(spec, kernel)| jit.emit(spec, &kernel.report.schedule, stage)).collect()
    }

    /// Each kernel's plan, and then its remarks.
    pub fn explain(&self, jit: &Jit) -> Result<Vec<String>> {
        let (specs, mut paragraphs) = (self.op.work(jit).kernels, Vec::new());
        for ((spec, Chosen { report, .. }), plan) in
            specs.iter().zip(self.kernels()).zip(self.emit(jit, Stage::Explanation)?)
        {
            paragraphs.push(format!("the plan of `{}`, with {}:\n{}", report.name, report.schedule, plan.trim_end()));
            paragraphs.extend(report.remarks.iter().map(|remark| format!("remark: {}", spec.remarked(remark))));
        }
        for Fusion { members, work, chosen } in self.fusions() {
            let names: Vec<_> = members.iter().map(|&member| format!("`{}`", specs[member].name)).collect();
            let (schedule, names) = (&chosen.report.schedule, names.join(" and "));
            let plan = jit.emit(&work.kernels[0], schedule, Stage::Explanation)?;
            paragraphs.push(format!("{names} run as one launch, with {schedule}:\n{}", plan.trim_end()));
        }
        Ok(paragraphs)
    }

    /// For a user's file, the outputs that are sure to be written whole before anything reads them, so that their first contents
    /// do not matter.
    pub fn overwritten(&self, jit: &Jit) -> Result<BTreeSet<String>> {
        let (mut seen, mut overwritten) = (BTreeSet::new(), BTreeSet::new());
        for (spec, chosen) in self.op.work(jit).kernels.iter().zip(self.kernels()) {
            let kernel = spec.specialize(&chosen.report.schedule.params)?;
            let whole = tilewright_passes::overwritten(&kernel, |name| self.scalars.get(name).copied());
            let first = kernel.tensors.iter().filter(|(_, data)| seen.insert(data.name.clone()));
            overwritten.extend(first.filter(|(tensor, _)| whole.contains(tensor)).map(|(_, data)| data.name.clone()));
        }
        Ok(overwritten)
    }

    /// The tensors that its kernels pass to each other.
    pub fn scratch(&self) -> &[TensorSpec] {
        &self.scratch
    }

    pub fn scratch_bytes(&self) -> usize {
        self.scratch.iter().map(padded).sum()
    }

    /// Binds inputs and outputs by name. Scratch tensors may be given too; the others are allocated from `scratch`. No
    /// result depends on the contents of scratch memory, and other ops may use it between runs.
    pub fn bind(&self, tensors: &[(&str, &Tensor)], scratch: &Buffer) -> Result<Vec<Launch>> {
        let tensors = self.gather(tensors, scratch).map_err(|error| error.within(format!("`{}`", self.op.name())))?;
        let kernels = || self.kernels().iter().zip(&self.views);
        let turns = self.rounds.iter().flat_map(|&first_token| kernels().map(move |kernel| (first_token, kernel)));
        let launches = turns.map(|(first_token, (kernel, views))| {
            let first_token = first_token.map(Scalar::from);
            let scalar = |name: &str| first_token.filter(|_| name == "first_token").or(self.scalars.get(name).copied());
            let viewed = views.iter().map(|(spec, whole)| tensors[whole.as_str()].reshape(&spec.shape));
            let viewed = viewed.collect::<std::result::Result<Vec<_>, _>>()?;
            let named: Vec<_> = views.iter().map(|(spec, _)| spec.name.as_str()).zip(&viewed).collect();
            // Strides, and sizes that are expressions, come from the tensors.
            let args = kernel.built.plan().args.iter().filter(|arg| !arg.is_dim || scalar(&arg.name).is_some());
            let scalars = args.map(|arg| match scalar(&arg.name) {
                Some(scalar) => Ok((arg.name.as_str(), scalar)),
                None => {
                    let (op, name) = (self.op.name(), &arg.name);
                    Err(Error::Input(format!("`{op}` needs a value for `{name}`, as in --set {name}=1")))
                }
            });
            Ok(kernel.built.program()?.bind(&named, &scalars.collect::<Result<Vec<_>>>()?)?)
        });
        let mut launches = launches.map(|launch| launch.map(Some)).collect::<Result<Vec<_>>>()?;
        self.fusions().iter().try_for_each(|fusion| fusion.apply(&mut launches))?;
        Ok(launches.into_iter().flatten().collect())
    }

    /// Every tensor that a kernel needs, checked against the op's own sizes.
    fn gather(&self, given: &[(&str, &Tensor)], scratch: &Buffer) -> Result<BTreeMap<&str, Tensor>> {
        let bad = |message: String| Err(Error::Input(message));
        let mut tensors = BTreeMap::new();
        for &(name, tensor) in given {
            let Some(spec) = self.op.tensors().chain(&self.scratch).find(|spec| spec.name == name) else {
                return bad(format!("there is no tensor `{name}`"));
            };
            if (tensor.elem(), tensor.shape()) != (spec.elem, &spec.shape) {
                return bad(format!("tensor `{name}` is {:?} {}, but should be {spec}", tensor.shape(), tensor.elem()));
            }
            if tensors.insert(spec.name.as_str(), tensor.clone()).is_some() {
                return bad(format!("tensor `{name}` is given twice"));
            }
        }
        if let Some(spec) = self.op.tensors().find(|spec| !tensors.contains_key(spec.name.as_str())) {
            return bad(format!("tensor `{}` is missing; it should be {spec}", spec.name));
        }
        let unnamed: Vec<_> = self.scratch.iter().filter(|spec| !tensors.contains_key(spec.name.as_str())).collect();
        let (needed, mut offset) = (unnamed.iter().copied().map(padded).sum::<usize>(), 0);
        if needed > scratch.len() {
            return bad(format!("it needs {needed} bytes of scratch memory, and was given {}", scratch.len()));
        }
        // Each launch checks its own tensors for overlap, but one kernel's scratch could overlap another's input.
        let used = scratch.slice(0, needed)?;
        if let Some((name, _)) = given.iter().find(|(_, tensor)| tensor.buffer().overlaps(&used)) {
            return bad(format!("tensor `{name}` overlaps the scratch memory"));
        }
        for spec in unnamed {
            tensors.insert(&spec.name, used.slice(offset, spec.bytes())?.tensor(spec.elem, &spec.shape)?);
            offset += padded(spec);
        }
        Ok(tensors)
    }

    /// Runs it once, and gives its outputs. They start as zeros unless `inputs` has them.
    pub fn run(&self, device: &Device, inputs: &HostTensors) -> Result<HostTensors> {
        let uploads = inputs.iter().map(|(name, tensor)| Ok((name.as_str(), tensor.upload(device)?)));
        let mut tensors = uploads.collect::<Result<BTreeMap<_, _>>>()?;
        for spec in self.op.outputs().iter().filter(|spec| !inputs.contains_key(&spec.name)) {
            tensors.insert(&spec.name, device.zeros(spec.elem, &spec.shape)?);
        }
        let named: Vec<_> = tensors.iter().map(|(&name, tensor)| (name, tensor)).collect();
        let scratch = device.alloc(self.scratch_bytes())?;
        let launches = self.bind(&named, &scratch)?;
        self.op.admit(inputs)?;
        device.run(&launches)?;
        let download = |spec: &TensorSpec| Ok((spec.name.clone(), HostTensor::download(&tensors[spec.name.as_str()])?));
        self.op.outputs().iter().map(download).collect()
    }
}

fn padded(spec: &TensorSpec) -> usize {
    spec.bytes().next_multiple_of(SCRATCH_ALIGNMENT)
}
