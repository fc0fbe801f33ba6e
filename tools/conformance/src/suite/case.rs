//! The common form of a check: one op at one shape, on random inputs that may be edited, against its reference.

use crate::rig::{POISON, Rig, Stop, Tried, blame};
use rand::RngExt;
use std::sync::Arc;
use tilewright_jit::Choice;
use tilewright_ops::{HostTensor, HostTensors, Op, Ready, Settings};
use tilewright_reference::{Random, Reference, Rows, random_inputs};

type Edit = dyn Fn(&Op, &mut HostTensors, &mut Random) + Send + Sync;

/// The successive fills of scratch memory: NaN and -1, zeros that are valid indices, and huge finite numbers.
const DIRT: [u8; 3] = [POISON, 0, 0x7b];

#[derive(Clone)]
pub(super) struct Case {
    pub op: &'static str,
    /// As `m=1 n=2`.
    settings: String,
    /// As `--schedule` takes it.
    schedule: Option<String>,
    edits: Vec<Arc<Edit>>,
    rows: Rows,
    runs: usize,
}

pub(super) fn settings(text: &str) -> Tried<Settings> {
    Ok(Settings::parse(&text.split_whitespace().collect::<Vec<_>>())?)
}

pub(super) fn reference(op: &Op, inputs: &HostTensors, rows: Rows) -> Tried<Reference> {
    Reference::new(op, inputs, rows).ok_or_else(|| Stop::Failed(format!("there is no reference for {}", op.key())))
}

/// Changes a tensor's elements, given as rows of its first axis.
pub(crate) fn change(inputs: &mut HostTensors, name: &str, mut row: impl FnMut(usize, &mut [f32])) {
    let Some(tensor) = inputs.get_mut(name) else { panic!("there is no input `{name}`") };
    let mut values = tensor.to_f32();
    let width = tensor.shape[1..].iter().product::<usize>().max(1);
    values.chunks_mut(width).enumerate().for_each(|(number, values)| row(number, values));
    *tensor = HostTensor::from_f32(tensor.elem, &tensor.shape, &values);
}

/// Fails, with the elements that differ, unless two runs gave the same bits.
pub(super) fn same_bits(first: &HostTensors, other: &HostTensors, when: &str) -> Tried<()> {
    if first == other {
        return Ok(());
    }
    let how =
        Reference::like(first, 0.0).judge(other).map_or_else(|why| why.to_string(), |_| "in a zero or a NaN".into());
    Err(Stop::Failed(format!("the bits differ {when}: {how}")))
}

impl Case {
    pub fn new(op: &'static str, settings: &str) -> Case {
        Case { op, settings: settings.into(), schedule: None, edits: Vec::new(), rows: Rows::All, runs: 1 }
    }

    pub fn with(self, settings: &str) -> Case {
        Case { settings: format!("{} {settings}", self.settings), ..self }
    }

    pub fn schedule(self, fields: &str) -> Case {
        Case { schedule: Some(fields.into()), ..self }
    }

    /// Changes the inputs, after the edits so far.
    pub fn edit(mut self, edit: impl Fn(&Op, &mut HostTensors, &mut Random) + Send + Sync + 'static) -> Case {
        self.edits.push(Arc::new(edit));
        self
    }

    /// Checks this many rows, and that the others were written.
    pub fn sample(self, rows: usize) -> Case {
        Case { rows: Rows::Sample(rows), ..self }
    }

    /// Runs this many times, each with different garbage in the scratch memory. All runs must give the same bits.
    pub fn runs(self, runs: usize) -> Case {
        Case { runs, ..self }
    }

    pub fn op(&self) -> Tried<Op> {
        Ok(Op::new(self.op, &settings(&self.settings)?)?)
    }

    pub fn inputs(&self, op: &Op, random: &mut Random) -> HostTensors {
        let mut inputs = random_inputs(op, random.random());
        self.edits.iter().for_each(|edit| edit(op, &mut inputs, random));
        inputs
    }

    pub fn check(&self, rig: &Rig) -> Tried<String> {
        let op = self.op()?;
        let choice = self.schedule.as_deref().map_or(Ok(Choice::Best), Choice::parse)?;
        self.check_compiled(rig, &op, &op.compile(rig.jit, &choice)?)
    }

    pub fn check_compiled(&self, rig: &Rig, op: &Op, ready: &Ready) -> Tried<String> {
        let inputs = self.inputs(op, &mut rig.random());
        let reference = reference(op, &inputs, self.rows)?;
        blame(op, ready, || {
            let placed = rig.place(op, ready, &inputs)?;
            let outputs = placed.run()?;
            let share = reference.judge(&outputs)?;
            for run in 1..self.runs {
                same_bits(&outputs, &placed.rerun(DIRT[run % DIRT.len()])?, &format!("in run {}", run + 1))?;
            }
            placed.inspect()?;
            let runs = if self.runs > 1 { format!(", the same bits {} times", self.runs) } else { String::new() };
            Ok(format!("{}{runs}", within(share)))
        })
    }

    /// Checks that NaN in one token's row of `input` changes no bit of the others' results.
    pub fn check_isolation(&self, rig: &Rig, input: &str, token: usize) -> Tried<String> {
        let op = self.op()?;
        let (ready, clean) = (op.compile(rig.jit, &Choice::Best)?, self.inputs(&op, &mut rig.random()));
        let mut spoilt = clean.clone();
        change(&mut spoilt, input, |row, values| {
            values.iter_mut().filter(|_| row == token).for_each(|x| *x = f32::NAN)
        });
        let reference = reference(&op, &spoilt, Rows::All)?;
        blame(&op, &ready, || {
            let mut outputs = [rig.run(&op, &ready, &clean)?, rig.run(&op, &ready, &spoilt)?];
            let share = reference.judge(&outputs[1])?;
            for tensor in outputs.iter_mut().flat_map(HostTensors::values_mut) {
                let size = tensor.bytes.len() / tensor.shape[0];
                tensor.bytes[token * size..][..size].fill(0);
            }
            same_bits(&outputs[0], &outputs[1], "beside a NaN token").map(|()| within(share))
        })
    }
}

pub(super) fn within(share: f64) -> String {
    if share == 0.0 { "exact".into() } else { format!("within {:.0}% of the tolerance", (share * 100.0).ceil()) }
}
