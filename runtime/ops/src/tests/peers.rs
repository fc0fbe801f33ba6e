//! Kernels on tensors that ranks share, and what the interpreter finds when they are not ordered.

use super::{jit, refused, settings};
use crate::{Choice, Elem, Method, Op, Peers, Reduction, Result, Source, Storage, Team, Tensor};
use std::time::Duration;
use tilewright_device::Device;
use tilewright_passes::Target;

const RANKS: usize = 3;
const N: usize = 300;

const SIGNAL: &str = "signal(flags[next, 0], turn)";
const WAIT: &str = "wait(flags[rank, 0], turn, 5000)";

fn ring() -> &'static str {
    let mut blocks = include_str!("../../../../docs/language.md").split("```tile\n");
    blocks.find(|block| block.contains("kernel pass_on")).unwrap().split("```").next().unwrap()
}

/// Runs the manual's kernel on every rank, `turns` times, and gives the first number that each received last.
fn run(device: &Device, text: &str, turns: i32) -> Result<Vec<f32>> {
    let (jit, peers) = (jit(device), Peers::new(&vec![device.clone(); RANKS])?);
    let (inbox, flags) = (peers.zeros(Elem::F32, &[N])?, peers.zeros(Elem::I32, &[2])?);
    let op = Op::from_source(&Source::parse("ring.tile", text)?, &settings(&format!("ranks={RANKS} n={N}")), &[])?;
    let op = op.with_storage("inbox", Storage::of(&inbox[0]))?.with_storage("flags", Storage::of(&flags[0]))?;
    let program = op.compile(&jit, &Choice::Model)?.kernels()[0].built.program()?;
    let work = |rank: usize| -> Result<f32> {
        let [x, out] = [device.zeros(Elem::F32, &[N])?, device.zeros(Elem::F32, &[N])?];
        let tensors = [("x", &x), ("out", &out), ("inbox", &inbox[rank]), ("flags", &flags[rank])];
        for turn in 1..=turns {
            x.write(&[(10 * turn + rank as i32) as f32; N])?;
            device.run(&[program.bind(&tensors, &[("rank", (rank as i32).into()), ("turn", turn.into())])?])?;
        }
        Ok(out.read::<f32>()?[0])
    };
    let all = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..RANKS).map(|rank| scope.spawn(move || work(rank))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect::<Vec<_>>()
    });
    all.into_iter().collect()
}

fn interpreters() -> [Device; 2] {
    [Device::interpreter(), Device::simulator(Target::sm_90a(), 2, 0)]
}

#[test]
fn the_manuals_ring_passes_each_row_on() {
    for device in interpreters().into_iter().chain([Device::cpu()]) {
        assert_eq!(run(&device, ring(), 4), Ok(vec![42.0, 40.0, 41.0]), "{device:?}");
    }
}

#[test]
fn the_interpreter_finds_each_missing_signal_or_wait() {
    let store = "inbox[next, :] = x[:]";
    let free = "wait(flags[rank, 1], turn - 1, 5000)";
    for (fault, text, turns) in [
        ("no wait", ring().replace(WAIT, "true"), 1),
        ("a wait for an earlier turn", ring().replace(WAIT, &WAIT.replace("turn", "turn - 1")), 1),
        ("a signal before the store", ring().replace(SIGNAL, "").replace(store, &format!("{SIGNAL}; {store}")), 1),
        ("a store in place of the signal", ring().replace(SIGNAL, "flags[next, 0] = turn").replace("5000", "2000"), 1),
        ("an inbox that is not yet free", ring().replace(free, "true"), 2),
    ] {
        assert_ne!(text, ring());
        for device in interpreters() {
            let error = run(&device, &text, turns).expect_err(fault).to_string();
            assert!(
                error.contains("a race on `inbox[") && error.contains("no signal and wait order"),
                "{fault}: {error}"
            );
        }
    }
}

#[test]
fn misuse_is_refused() {
    let device = Device::cpu();
    refused(run(&device, &ring().replace(SIGNAL, &format!("{SIGNAL}; print(turn)")), 1), "cannot print or assert");
    refused(run(&device, &ring().replace(SIGNAL, "signal(inbox[next, 0], 1)"), 1), "`signal` takes `i32`, not `f32`");
    refused(run(&device, &ring().replace(SIGNAL, WAIT), 1), "this value is not used");
    assert!(Peers::new(&[device.clone(), Device::interpreter()]).is_err());
    let shared = Peers::new(std::slice::from_ref(&device)).unwrap().zeros(Elem::I32, &[4]).unwrap();
    assert!(shared[0].read::<i32>().unwrap_err().to_string().contains("only kernels can touch it"));

    let team = Team::new(&[device.clone(), device.clone()], 1).unwrap();
    let reduction = Reduction { method: Method::OneShot, elem: Elem::F32, most_rows: 2, width: 5, norm: None };
    let odd = team.build(&jit(&device), Reduction { method: Method::TwoShot, ..reduction });
    refused(odd.map(drop), "cannot sum rows of 5 over 2 ranks");
    let [part, total]: [Tensor; 2] = [(); 2].map(|()| device.zeros(Elem::F32, &[3, 5]).unwrap());
    let ends = team.build(&jit(&device), reduction).unwrap();
    refused(ends[0].bind(&[("part", &part), ("total", &total)], Duration::ZERO), "room for 2 rows, not 3");
}
