//! `embedding/*`, `rms_norm/*`, `rope/*`, `mean_squares/*`, `gather_rows/*` and `argmax/*`.

use super::Suite;
use super::attention::with_entries;
use super::case::{Case, change};
use super::route::hostile;
use crate::rig::{Rig, Stop, Tried, blame};
use tilewright_device::Tensor;
use tilewright_ir::Elem;
use tilewright_jit::Choice;

/// Makes the first entries of an index tensor the ends of its range `0..limit`, and numbers outside it.
pub(super) fn straying(case: Case, name: &'static str, limit: f32) -> Case {
    let entries = [-1.0, limit, limit - 1.0, 0.0, i32::MIN as f32, i32::MAX as f32];
    case.edit(move |_, inputs, _| change(inputs, name, |i, entry| entry[0] = *entries.get(i).unwrap_or(&entry[0])))
}

pub(super) fn add(suite: &mut Suite) {
    let embedding = |settings| Case::new("embedding", settings).with("vocab=99 scale=12");
    suite.both("wide", straying(embedding("tokens=9 h=1160"), "ids", 99.0));
    suite.case("unaligned", straying(embedding("tokens=33 h=13"), "ids", 99.0));
    suite.case("zero-tokens", embedding("tokens=0 h=13"));

    suite.both("unaligned", straying(Case::new("gather_rows", "tokens=40 picks=9 h=1027"), "rows", 40.0));
    suite.case("zero-tokens", Case::new("gather_rows", "tokens=0 picks=9 h=1027"));
    suite.add("gather_rows/large-offsets", large_offsets);

    let norm = |settings| Case::new("rms_norm", settings).with("scale=0.22 eps=1e-6");
    suite.both("plain", norm("tokens=5 h=1024"));
    suite.both("branch", norm("tokens=7 h=2880 branch=true"));
    suite.case("unaligned", norm("tokens=35 h=77 branch=true"));
    suite.case("shared", norm("tokens=3 h=520 branch=true shared=true"));
    suite.case("long-rows", norm("tokens=2 h=17001 branch=true"));
    suite.both("f32-weights", norm("tokens=5 h=520 norm=f32"));
    for (label, sizes) in [("short", "tokens=5 h=77"), ("long", "tokens=2 h=8200")] {
        let scaled = norm(sizes).with("branch=true shared=true residual_scale=true");
        suite.case(&format!("residual-scale/{label}"), scaled);
        suite.case(&format!("no-norm/{label}"), norm(sizes).with("branch=true normalize=false"));
    }
    suite.case("zero-tokens", norm("tokens=0 h=1024"));
    // The rows range from zeros, through values where `eps` dominates the mean, to squares that overflow `f16`.
    let sizes = [0.0, 1e-4, 1e-3, 1e4, 1e15];
    let scaled = norm("tokens=5 h=1024 format=f16")
        .edit(move |_, inputs, _| change(inputs, "residual", |i, row| row.iter_mut().for_each(|x| *x *= sizes[i])));
    suite.case("sizes", scaled);
    suite.add("rms_norm/nan-token", move |rig| norm("tokens=5 h=1024").check_isolation(rig, "residual", 3));

    let rope = |settings| Case::new("rope", settings).with("slots=48 positions=100");
    let unfiled = |case: Case| {
        case.edit(|_, inputs, _| change(inputs, "slots", |i, slot| slot[0] = *[-1.0, 48.0].get(i).unwrap_or(&slot[0])))
    };
    suite.both("grouped", unfiled(rope("tokens=19 heads=16 kv_heads=8 d=64")));
    suite.case("unaligned", unfiled(rope("tokens=5 heads=9 kv_heads=3 d=10")));
    suite.case("stray-positions", straying(rope("tokens=9 heads=3 kv_heads=1 d=16"), "positions", 100.0));
    suite.case("head-norm", rope("tokens=5 heads=8 kv_heads=2 d=128 gain=true eps=0.1 projected=f32"));
    suite.case("token-norm", rope("tokens=5 heads=6 kv_heads=2 d=32 rotary_dim=16 gain=true norm_over=token"));
    suite.case("narrow-values", unfiled(rope("tokens=5 heads=4 kv_heads=2 d=48 rotary_dim=16 value_dim=32")));
    suite.case("given-squares", rope("tokens=5 heads=3 kv_heads=1 d=32 gain=true norm_over=token squares=true"));
    suite.case("no-queries", rope("tokens=5 heads=0 kv_heads=2 d=32 gain=true"));
    suite.case("no-keys", rope("tokens=5 heads=3 kv_heads=0 d=32 rotary_dim=16 gain=true"));
    suite.both("f32-gain", rope("tokens=5 heads=4 kv_heads=2 d=32 gain=true norm=f32"));
    suite.case("spare", rope("tokens=5 heads=4 kv_heads=2 d=32 spare=7"));
    suite.both("normed-values", rope("tokens=5 heads=4 kv_heads=3 d=32 value_dim=24 norm_values=true eps=0.1"));
    let placed = || rope("tokens=5 heads=3 kv_heads=2 d=48 rotary_dim=32 value_dim=32 starts=true spare=21");
    suite.both("starts", unfiled(placed()));
    suite.case("starts/norms", placed().with("gain=true norm_over=token norm_values=true projected=f32"));
    suite.case("starts/no-keys", rope("tokens=5 heads=3 kv_heads=0 d=32 starts=true spare=96"));
    for format in ["fp8", "nvfp4"] {
        let settings = format!("kv_format={format} gain=true norm_values=true k_scale=true v_scale=true");
        suite.case(&format!("starts/{format}"), placed().with(&settings));
    }
    // The projection has 325 columns. The heads 3 and 4 are keys, and 5 and 6 values.
    suite.case("starts/shared", with_entries(placed(), "starts", &[(3, 0), (4, 277), (5, 0), (6, 293)]));
    for (label, entry) in
        [("query", &[(0, -1)]), ("key", &[(4, 278)]), ("value", &[(6, 294)]), ("huge", &[(1, i32::MAX)])]
    {
        suite.case(&format!("stray-starts/{label}"), with_entries(placed(), "starts", entry));
    }
    suite.case("unaligned", Case::new("mean_squares", "tokens=5 n=1200 queries=1100 keys=50 scale=0.25"));
    suite.case("zero-tokens", rope("tokens=0 heads=16 kv_heads=8 d=64"));

    for (label, vocabulary) in [("vocabulary", 49155), ("short", 37), ("one-id", 1)] {
        suite.case(label, hostile(Case::new("argmax", &format!("tokens=17 vocab={vocabulary}"))));
    }
    suite.case("zero-tokens", Case::new("argmax", "tokens=0 vocab=37"));
}

/// Rows past 2³¹ elements, and so past 2³² bytes. On the CPU, the untouched rows take no physical memory.
fn large_offsets(rig: &Rig) -> Tried<String> {
    const ROWS: usize = (1 << 21) + 3;
    const WIDTH: usize = 1024;
    let op = Case::new("gather_rows", &format!("tokens={ROWS} picks=3 h={WIDTH}")).op()?;
    let ready = op.compile(rig.jit, &Choice::Best)?;
    let device = rig.device();
    let x = device.zeros(Elem::Bf16, &[ROWS, WIDTH]).map_err(|error| Stop::Skipped(error.to_string()))?;
    let (rows, out) = (device.zeros(Elem::I32, &[3])?, device.zeros(Elem::Bf16, &[3, WIDTH])?);
    let picks = [ROWS - 1, 2, ROWS / 2 + 1];
    let expected: Vec<u16> = (1..=3 * WIDTH as u16).map(|i| 0x3000 + i).collect();
    for (&row, values) in picks.iter().zip(expected.chunks(WIDTH)) {
        x.rows(row..row + 1)?.write(values)?;
    }
    rows.write(&picks.map(|row| row as i32))?;
    blame(&op, &ready, || {
        let tensors: [(&str, &Tensor); 3] = [("x", &x), ("rows", &rows), ("out", &out)];
        device.run(&ready.bind(&tensors, &device.alloc(0)?)?)?;
        let wrong = out.read::<u16>()?.iter().zip(&expected).position(|(found, expected)| found != expected);
        wrong.map_or(Ok("exact".into()), |place| Err(Stop::Failed(format!("row {} is misread", picks[place / WIDTH]))))
    })
}
