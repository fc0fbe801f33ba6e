//! `all_reduce/*`: several ranks on the one device. On a GPU each has its own stream, and so few CTAs that all are resident.

use super::Suite;
use super::case::{reference, same_bits, settings, within};
use crate::rig::{POISON, Rig, Stop, Tried};
use rand::RngExt;
use std::time::Duration;
use tilewright_device::{Device, Graph, Kind, Launch, Tensor};
use tilewright_ir::Elem::{self, Bf16, F16, F32};
use tilewright_ops::{AllReduce, FusedNorm, HostTensor, HostTensors, Method, Op, Reduction, Team, TensorSpec};
use tilewright_reference::{Random, Rows, drawn, random_inputs};

/// Ranks that take turns with the host's cores need much longer than a GPU's.
const GPU_PATIENCE: Duration = Duration::from_secs(2);
const HOST_PATIENCE: Duration = Duration::from_secs(120);

/// HIP deals all streams to this many queues, 4 by default, and a kernel waits for those before it in its queue.
const HIP_QUEUES: &str = "GPU_MAX_HW_QUEUES";

const NORM: FusedNorm =
    FusedNorm { weight: Bf16, normalize: true, has_branch: false, has_residual_scale: false, scale: 1.0, eps: 1e-6 };
const FULL_NORM: FusedNorm = FusedNorm { weight: F32, has_branch: true, has_residual_scale: true, scale: 0.25, ..NORM };

pub(super) fn add(suite: &mut Suite) {
    // With programmatic dependent launch, all the launches of a graph may be resident together.
    let (lanes, most_rows, [narrow, wide]) = if suite.slow { (2, 5, [128, 384]) } else { (4, 37, [2048, 7168]) };
    let replays = suite.repeats(20);
    let of = |method, elem, width, norm| Reduction { method, elem, most_rows, width, norm };
    for (name, ranks, reduction) in [
        ("one-shot", 2, of(Method::OneShot, Bf16, wide, Some(NORM))),
        ("one-shot", 4, of(Method::OneShot, F16, narrow, Some(FULL_NORM))),
        ("one-shot-odd", 3, of(Method::OneShot, F32, 7, None)),
        ("two-shot", 2, of(Method::TwoShot, F16, narrow, Some(FusedNorm { normalize: false, ..FULL_NORM }))),
        ("two-shot", 4, of(Method::TwoShot, Bf16, wide, Some(NORM))),
        ("two-shot-odd", 3, of(Method::TwoShot, F32, 75, None)),
        ("int8", 2, of(Method::Int8, F16, narrow, None)),
        ("int8", 4, of(Method::Int8, Bf16, wide, Some(NORM))),
        ("int4", 2, of(Method::Int4, Bf16, wide, None)),
        ("int4", 4, of(Method::Int4, Bf16, narrow, Some(NORM))),
    ] {
        suite.add(format!("all_reduce/{name}/{ranks}-ranks"), move |rig| sums(rig, reduction, [ranks, lanes], replays));
    }
    let reduction = of(Method::TwoShot, Bf16, narrow, Some(NORM));
    suite.add("all_reduce/dead-peer", move |rig| gives_up(rig, reduction, lanes));
}

fn build(rig: &Rig, reduction: Reduction, [ranks, lanes]: [usize; 2]) -> Tried<Vec<AllReduce>> {
    let queues = std::env::var(HIP_QUEUES).ok().and_then(|count| count.parse().ok()).unwrap_or(4);
    if rig.device().info().kind == Kind::Hip && ranks >= queues {
        return Err(Stop::Skipped(format!("two ranks would share a hardware queue; set {HIP_QUEUES}=8")));
    }
    let devices = (0..ranks).map(|_| rig.device().for_peer()).collect::<Result<Vec<_>, _>>()?;
    Ok(Team::new(&devices, lanes)?.build(rig.jit, reduction)?)
}

fn device(end: &AllReduce) -> &Device {
    end.lost.buffer().device()
}

/// One all-reduce, on all ranks.
struct Round {
    parts: Vec<HostTensor>,
    /// The library's norm that is fused, with its inputs.
    norm: Option<(Op, HostTensors)>,
    /// Each rank's tensors.
    tensors: Vec<Vec<(String, Tensor)>>,
}

impl Round {
    fn new(ends: &[AllReduce], rows: usize, random: &mut Random) -> Tried<Round> {
        let Reduction { elem, width, norm, .. } = ends[0].reduction;
        // Sizes differ so much that the order of an f32 sum shows.
        let draw = |random: &mut Random| random.random_range(-1.0..1.0) * 2f32.powi(random.random_range(-6..3));
        let parts = ends.iter().map(|_| drawn(&TensorSpec::new("part", elem, &[rows, width]), random, draw)).collect();
        let norm = norm.map(|it| library_norm(it, elem, [rows, width])).transpose()?;
        let norm = norm.map(|op| (op.clone(), random_inputs(&op, random.random())));
        let place = |end: &AllReduce| {
            end.tensors(rows).map(|spec| Ok((spec.name, device(end).zeros(spec.elem, &spec.shape)?))).collect()
        };
        Ok(Round { parts, norm, tensors: ends.iter().map(place).collect::<Tried<_>>()? })
    }

    fn bind(&self, rank: usize, end: &AllReduce, patience: Duration) -> Tried<Launch> {
        Ok(end.bind(&Vec::from_iter(self.tensors[rank].iter().map(|(name, it)| (name.as_str(), it))), patience)?)
    }

    /// Writes the inputs, and poisons the outputs.
    fn reset(&self) -> Tried<()> {
        for (part, tensors) in self.parts.iter().zip(&self.tensors) {
            for (name, tensor) in tensors {
                let of_norm = self.norm.as_ref().and_then(|(_, inputs)| inputs.get(name));
                match if name == "part" { Some(part) } else { of_norm } {
                    Some(input) => tensor.write(&input.bytes)?,
                    None => tensor.buffer().fill(POISON)?,
                }
            }
        }
        Ok(())
    }

    fn outputs(&self, rank: usize) -> Tried<HostTensors> {
        let outputs =
            self.tensors[rank].iter().filter(|(name, _)| ["total", "residual", "out"].contains(&name.as_str()));
        outputs.map(|(name, tensor)| Ok((name.clone(), HostTensor::download(tensor)?))).collect()
    }

    /// Gives the share of the tolerance that was used.
    fn judge(&self, method: Method, mut outputs: HostTensors) -> Tried<f64> {
        let total = outputs.remove("total").expect("every all-reduce writes it");
        let share = judge_total(&self.parts, &total, method)?;
        let Some((op, inputs)) = &self.norm else { return Ok(share) };
        let mut inputs = inputs.clone();
        let last = if inputs.contains_key("shared") { "shared" } else { "branch" };
        inputs.insert(last.into(), total);
        Ok(reference(op, &inputs, Rows::All)?.judge(&outputs)?.max(share))
    }
}

fn library_norm(norm: FusedNorm, elem: Elem, [rows, width]: [usize; 2]) -> Tried<Op> {
    let FusedNorm { weight, normalize, has_branch, has_residual_scale, scale, eps } = norm;
    let text = format!(
        "tokens={rows} h={width} format={elem} norm={weight} normalize={normalize} branch=true shared={has_branch} \
         residual_scale={has_residual_scale} scale={scale} eps={eps}"
    );
    Ok(Op::new("rms_norm", &settings(&text)?)?)
}

/// Without a codec, the bits must be those of an f32 sum in the order of the ranks. A codec may be off by half a step of
/// each rank's group, and of the sum's.
fn judge_total(parts: &[HostTensor], total: &HostTensor, method: Method) -> Tried<f64> {
    const GROUP: usize = 32;
    let parts: Vec<_> = parts.iter().map(HostTensor::to_f32).collect();
    let add = |sums: Vec<f32>, part: &Vec<f32>| sums.iter().zip(part).map(|(sum, x)| sum + x).collect();
    let sums = parts[1..].iter().fold(parts[0].clone(), add);
    let half_steps = |numbers: &[f32], levels: u32| -> Vec<f32> {
        numbers
            .chunks(GROUP)
            .map(|group| group.iter().fold(0.0, |top, x| x.abs().max(top)) / (2 * levels) as f32)
            .collect()
    };
    let bounds = method.levels().map(|levels| {
        let sent = parts.iter().fold(vec![0.0; sums.len() / GROUP], |all, part| add(all, &half_steps(part, levels)));
        add(sent.iter().map(|error| error * (1.0 + 0.5 / levels as f32)).collect(), &half_steps(&sums, levels))
    });
    let (rounded, mut worst) = (HostTensor::from_f32(total.elem, &total.shape, &sums).to_f32(), 0f32);
    for (index, (found, expected)) in total.to_f32().into_iter().zip(rounded).enumerate() {
        let bound = bounds.as_ref().map_or(0.0, |all| all[index / GROUP] * 1.01 + expected.abs() / 128.0);
        let error = (found - expected).abs();
        if error.is_nan() || error > bound {
            return Err(Stop::Failed(format!("element {index} of the sum is {found}, not {expected}")));
        }
        worst = worst.max(error / bound);
    }
    Ok(worst.into())
}

/// Each rank replays one graph of several all-reduces, with nothing between them that would keep the ranks in step.
fn sums(rig: &Rig, reduction: Reduction, sizes: [usize; 2], replays: usize) -> Tried<String> {
    let (ends, mut random, most) = (build(rig, reduction, sizes)?, rig.random(), reduction.most_rows);
    let is_gpu = rig.device().target().gpu().is_some() && !rig.device().interprets();
    let patience = if is_gpu { GPU_PATIENCE } else { HOST_PATIENCE };
    let rounds = [most, 1, most, 3, most - 1].map(|rows| Round::new(&ends, rows, &mut random));
    let rounds = rounds.into_iter().collect::<Tried<Vec<_>>>()?;
    let record = |(rank, end)| {
        Ok(device(end).graph(rounds.iter().map(|round| round.bind(rank, end, patience)).collect::<Tried<_>>()?)?)
    };
    let graphs = ends.iter().enumerate().map(record).collect::<Tried<Vec<_>>>()?;
    let (mut firsts, mut worst) = (Vec::new(), 0f64);
    for replay in 0..replays {
        rounds.iter().try_for_each(Round::reset)?;
        run_together(&ends, &graphs)?;
        for (number, round) in rounds.iter().enumerate() {
            if replay == 0 {
                firsts.push(round.outputs(0)?);
                worst = worst.max(round.judge(reduction.method, firsts[number].clone())?);
            }
            for rank in 0..ends.len() {
                same_bits(&firsts[number], &round.outputs(rank)?, &format!("on rank {rank} in replay {replay}"))?;
            }
        }
    }
    Ok(format!("{}, the same bits on every rank {replays} times", within(worst)))
}

fn run_together(ends: &[AllReduce], graphs: &[Graph]) -> Tried<()> {
    std::thread::scope(|scope| {
        let start =
            |(end, graph): (_, _)| scope.spawn(move || Graph::run(graph).and_then(|()| device(end).synchronize()));
        let threads: Vec<_> = ends.iter().zip(graphs).map(start).collect();
        threads.into_iter().try_for_each(|it| it.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })?;
    for (rank, end) in ends.iter().enumerate() {
        if end.lost.read::<i32>()?.contains(&1) {
            return Err(Stop::Failed(format!("rank {rank} waited in vain for a peer")));
        }
    }
    Ok(())
}

/// A rank whose peer never starts must say so and give NaN. Its next launch must not wait again.
fn gives_up(rig: &Rig, reduction: Reduction, lanes: usize) -> Tried<String> {
    const BRIEF: Duration = Duration::from_millis(200);
    const LONG: Duration = Duration::from_secs(10);
    let ends = build(rig, reduction, [2, lanes])?;
    let (round, end) = (Round::new(&ends, reduction.most_rows, &mut rig.random())?, &ends[0]);
    let mut times = Vec::new();
    for patience in [BRIEF, LONG] {
        round.tensors[0].iter().try_for_each(|(_, tensor)| tensor.buffer().fill(0))?;
        let launch = round.bind(0, end, patience)?;
        times.push(device(end).time(|| device(end).run(&[launch]))?);
        let outputs = round.outputs(0)?;
        let is_nan = |name: &str| outputs[name].to_f32().iter().all(|x| x.is_nan());
        if end.lost.read::<i32>()?.contains(&0) || !is_nan("total") || !is_nan("out") {
            return Err(Stop::Failed("a rank whose peer never came did not report that, or gave numbers".into()));
        }
    }
    if times[0] < BRIEF.mul_f64(0.9) {
        return Err(Stop::Failed(format!("a wait of {BRIEF:?} ended after {:?}", times[0])));
    } else if let Some(time) = times.iter().find(|&&time| time > LONG.mul_f64(0.9)) {
        return Err(Stop::Failed(format!("a launch with a dead peer took {time:?}")));
    }
    Ok("it gave up in time, and did not wait again".into())
}
