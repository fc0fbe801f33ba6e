//! `gated_delta_*`, `mamba2_*` and `causal_conv_*`, with NaN in every row and every slot that must not be read.

use super::Suite;
use super::case::{Case, change, reference, same_bits, within};
use crate::rig::{Rig, Tried, blame};
use tilewright_jit::Choice;
use tilewright_ops::{HostTensor, HostTensors, Op};
use tilewright_reference::{Rows, ints, shape};

/// The inputs that have a row for each token.
const BY_TOKEN: [&str; 6] = ["qkv", "xbc", "x", "a", "b", "dt"];

#[derive(Clone, Copy)]
struct Layer {
    prefill: &'static str,
    decode: &'static str,
    /// Small sizes, odd ones, and a model's.
    small: &'static str,
    odd: &'static str,
    real: &'static str,
}

const GATED_DELTA: Layer = Layer {
    prefill: "gated_delta_prefill",
    decode: "gated_delta_decode",
    small: "heads=4 key_heads=2 head_dim=32",
    odd: "heads=9 key_heads=3 head_dim=20 value_dim=7 gates=f32 scale=0.5",
    real: "heads=2 key_heads=1 head_dim=128",
};
const MAMBA2: Layer = Layer {
    prefill: "mamba2_prefill",
    decode: "mamba2_decode",
    small: "heads=4 groups=2 head_dim=16 state_dim=32",
    odd: "heads=9 groups=3 head_dim=7 state_dim=20 gates=f32 min_step=0.05",
    real: "heads=2 groups=1 head_dim=80 state_dim=128",
};
const CAUSAL_CONV: Layer = Layer {
    prefill: "causal_conv_prefill",
    decode: "causal_conv_decode",
    small: "channels=64 width=4 bias=true",
    odd: "channels=77 width=2 activation=none",
    real: "channels=1536 width=4",
};

fn for_each_token(inputs: &mut HostTensors, edit: impl Fn(usize, &mut [f32])) {
    let names: Vec<_> = BY_TOKEN.into_iter().filter(|name| inputs.contains_key(*name)).collect();
    names.into_iter().for_each(|name| change(inputs, name, &edit));
}

/// Sequences of `(new tokens, earlier tokens)`. They lie in the rows last to first, each followed by `gap` rows of
/// none. Sequence s has slot 2s + 1.
fn batch(op: &'static str, settings: &str, sizes: &[(i32, i32)], gap: i32) -> Case {
    let (sizes, count) = (sizes.to_vec(), sizes.len());
    let rows = |sizes: &[(i32, i32)]| sizes.iter().map(|(new, _)| new + gap).sum::<i32>();
    let starts: Vec<_> = (0..count).map(|s| rows(&sizes[s + 1..])).collect();
    let extent = format!("tokens={} seqs={count} slots={}", rows(&sizes), 2 * count + 1);
    Case::new(op, settings).with(&extent).edit(move |_, inputs, _| {
        let mut set = |name: &str, value: &dyn Fn(usize) -> i32| {
            inputs.entry(name.into()).and_modify(|tensor| *tensor = ints(&[count], (0..count).map(value)));
        };
        set("slots", &|s| 2 * s as i32 + 1);
        set("lengths", &|s| sizes[s].0 + sizes[s].1);
        set("query_starts", &|s| starts[s]);
        set("query_counts", &|s| sizes[s].0);
        change(inputs, "states", |slot, state| {
            if slot % 2 == 0 || sizes[slot / 2].1 == 0 {
                state.fill(f32::NAN);
            }
        });
        for_each_token(inputs, |row, values| {
            if !(0..count).any(|s| (starts[s]..starts[s] + sizes[s].0).contains(&(row as i32))) {
                values.fill(f32::NAN);
            }
        });
    })
}

impl Layer {
    fn prefill(self, settings: &str, sizes: &[(i32, i32)]) -> Case {
        batch(self.prefill, settings, sizes, 1)
    }

    fn decode(self, settings: &str, earlier: &[i32]) -> Case {
        batch(self.decode, settings, &earlier.iter().map(|&earlier| (1, earlier)).collect::<Vec<_>>(), 0)
    }
}

/// Sets some elements of an index tensor.
fn with_entries(case: Case, name: &'static str, entries: &'static [(usize, i32)]) -> Case {
    case.edit(move |_, inputs, _| {
        let mut ids = inputs[name].to_i32();
        entries.iter().for_each(|&(place, id)| ids[place] = id);
        inputs.insert(name.into(), ints(&inputs[name].shape, ids));
    })
}

/// Slots, lengths and counts that are out of range. Each must give NaN in its sequence's rows and state, and in no others.
fn add_strays(suite: &mut Suite, layer: Layer) {
    let prefill = || layer.prefill(layer.small, &[(5, 0), (66, 3), (2, 9), (3, 1), (4, 0), (7, 7)]);
    for case in [prefill(), layer.decode(layer.small, &[0, 3, 9, 1, 0, 7])] {
        suite.case("padding", with_entries(case.clone(), "slots", &[(1, -1), (4, -1)]));
        suite.case("stray-slots", with_entries(case.clone(), "slots", &[(0, -2), (1, 13), (2, (1 << 28) + 1)]));
        suite.case("shared-slot", with_entries(case.clone(), "slots", &[(3, 3), (5, 3)]));
        suite.case("stray-lengths", with_entries(case, "lengths", &[(0, 0), (1, -1), (3, i32::MIN)]));
    }
    suite.case("stray-starts", with_entries(prefill(), "query_starts", &[(5, -1), (0, 89), (2, i32::MAX)]));
    suite.case("stray-counts", with_entries(prefill(), "query_counts", &[(0, i32::MAX), (2, -1), (3, i32::MIN)]));
    // Both sequences write NaN to the rows that they share, which an interpreter reports as a race.
    if !suite.interprets {
        suite.case("shared-rows", with_entries(prefill(), "query_starts", &[(3, 2)]));
    }
}

/// A decode of runs of `(rows, rows that are kept, earlier tokens)`. The run that starts at row r has slot 2r + 1.
fn runs(layer: Layer, settings: &str, sizes: &[(i32, i32, i32)]) -> Case {
    let later = |rows: i32| (1..rows).map(|_| (0, 0, 0));
    let rows: Vec<_> = sizes.iter().flat_map(|&run| [run].into_iter().chain(later(run.0))).collect();
    let earlier: Vec<_> = rows.iter().map(|row| row.2).collect();
    layer.decode(settings, &earlier).with("runs=true").edit(move |_, inputs, _| {
        change(inputs, "runs", |row, run| run.copy_from_slice(&[rows[row].0 as f32, rows[row].1 as f32]));
        change(inputs, "slots", |row, slot| slot[0] = if rows[row].0 == 0 { -1.0 } else { slot[0] });
    })
}

fn add_runs(suite: &mut Suite, layer: Layer) {
    // They start at the rows 0, 4, 5, 11, 13 and 16.
    const SIZES: [(i32, i32, i32); 6] = [(4, 1, 9), (1, 1, 0), (6, 6, 0), (2, 1, 0), (3, 2, 1), (5, 4, 300)];
    let batch = || runs(layer, layer.small, &SIZES);
    suite.both("runs", batch().runs(3));
    suite.case("runs/odd", runs(layer, layer.odd, &SIZES[3..]));
    suite.case("runs/wide", runs(layer, layer.real, &SIZES[3..]));
    suite.case("runs/zero-tokens", runs(layer, layer.small, &[]));
    // Rows that are only proposed leave no trace in a state, whatever they hold.
    let nan = |row: usize, values: &mut [f32]| {
        values.iter_mut().filter(|_| row == 1 || row == 20).for_each(|x| *x = f32::NAN)
    };
    suite.case("runs/nan-proposals", batch().edit(move |_, inputs, _| for_each_token(inputs, nan)));
    suite.case("runs/padding", with_entries(with_entries(batch(), "slots", &[(5, -1)]), "runs", &[(2 * 16, 4)]));
    suite.case("runs/stray-slots", with_entries(batch(), "slots", &[(0, 43), (5, 27), (18, 0)]));
    suite.case(
        "runs/stray-counts",
        with_entries(batch(), "runs", &[(0, 5), (2 * 4, 0), (2 * 11, i32::MIN), (2 * 16, i32::MAX)]),
    );
    suite.case("runs/stray-kept", with_entries(batch(), "runs", &[(1, 0), (2 * 5 + 1, 7), (2 * 13 + 1, i32::MIN)]));
    if !suite.slow {
        suite.case("runs/many", runs(layer, layer.small, &[(7, 3, 2); 43]));
    }
}

/// Every 64th token forgets all, by a factor near e^-30000, and the others keep nearly all. In the first head every token
/// forgets all.
fn strong_decay(case: Case) -> Case {
    case.edit(|_, inputs, _| {
        change(inputs, "a_log", |_, rate| rate.fill(4.6));
        change(inputs, "dt_bias", |_, bias| bias.fill(-8.0));
        let name = if inputs.contains_key("a") { "a" } else { "dt" };
        change(inputs, name, |row, steps| {
            steps.iter_mut().take(if row % 64 == 3 { 99 } else { 1 }).for_each(|x| *x = 300.0)
        });
    })
}

/// Queries and keys that differ from one vector by `spread`, written at nearly full strength, with no decay.
fn alike_keys(case: Case, spread: f32) -> Case {
    case.edit(move |op, inputs, _| {
        let &[_, heads, values, keys] = shape(op, "states") else { panic!("a scan's states have four axes") };
        change(inputs, "qkv", |_, row| {
            let vectors = row.len() - heads * values;
            row[..vectors].iter_mut().enumerate().for_each(|(i, x)| *x = *x * spread + ((i % keys) as f32).sin());
        });
        change(inputs, "b", |_, row| row.iter_mut().zip([0.0, 9.0].iter().cycle()).for_each(|(b, more)| *b += more));
        change(inputs, "a_log", |_, rate| rate.fill(-20.0));
    })
}

fn rows_of(tensor: &HostTensor, first: usize, count: usize) -> HostTensor {
    let size = tensor.bytes.len() / tensor.shape[0];
    let shape = [&[count], &tensor.shape[1..]].concat();
    HostTensor { elem: tensor.elem, shape, bytes: tensor.bytes[first * size..][..count * size].to_vec() }
}

/// Runs a batch, and then its first sequence alone, in `pieces` of these many tokens. The bits must be the same.
fn check_invariance(rig: &Rig, case: &Case, alone: &Case, pieces: &[usize]) -> Tried<String> {
    let compile = |case: Case| {
        let op = case.with("batch_invariant=true").op()?;
        Ok((op.compile(rig.jit, &Choice::Best)?, op))
    };
    let (ready, op): (_, Op) = compile(case.clone())?;
    let each = pieces.iter().map(|count| compile(alone.clone().with(&format!("tokens={count}"))));
    let (each, inputs) = (each.collect::<Tried<Vec<_>>>()?, case.inputs(&op, &mut rig.random()));
    let all = blame(&op, &ready, || rig.run(&op, &ready, &inputs))?;
    let share = blame(&op, &ready, || Ok(reference(&op, &inputs, Rows::All)?.judge(&all)?))?;

    let first = |name: &str| inputs.get(name).map_or(0, |tensor| tensor.to_i32()[0] as usize);
    let (mut row, mut state) = (first("query_starts"), rows_of(&inputs["states"], first("slots"), 1));
    for ((ready, op), &count) in each.iter().zip(pieces) {
        let own = op.inputs().iter().map(|spec| {
            let tensor = match spec.name.as_str() {
                "slots" | "query_starts" => ints(&[1], [0]),
                "query_counts" => ints(&[1], [count as i32]),
                "lengths" => ints(&[1], [count as i32 + 1]),
                name if BY_TOKEN.contains(&name) => rows_of(&inputs[name], row, count),
                name => inputs[name].clone(),
            };
            (spec.name.clone(), tensor)
        });
        let mut found = rig.run(op, ready, &own.chain([("states".into(), state)]).collect())?;
        state = found.remove("states").expect("it is an output");
        blame(op, ready, || same_bits(&[("out".into(), rows_of(&all["out"], row, count))].into(), &found, "alone"))?;
        row += count;
    }
    let [wanted, found] = [rows_of(&all["states"], first("slots"), 1), state].map(|it| [("states".into(), it)].into());
    same_bits(&wanted, &found, "alone")?;
    Ok(format!("{}, the same bits alone", within(share)))
}

fn add_invariance(suite: &mut Suite, layer: Layer) {
    let (settings, others) = if suite.slow { (layer.small, 4) } else { (layer.real, 200) };
    let sizes: Vec<_> = [(150, 5)].into_iter().chain((0..others).map(|s| (s % 7, s % 2))).collect();
    let (case, alone) = (layer.prefill(settings, &sizes), Case::new(layer.prefill, settings));
    suite.add(format!("invariant/{}", layer.prefill), move |rig| check_invariance(rig, &case, &alone, &[64, 86]));
    let (case, alone) = (layer.decode(settings, &vec![5; others as usize]), Case::new(layer.decode, settings));
    suite.add(format!("invariant/{}", layer.decode), move |rig| check_invariance(rig, &case, &alone, &[1]));
}

pub(super) fn add(suite: &mut Suite) {
    const SIZES: [(i32, i32); 7] = [(70, 0), (1, 0), (0, 9), (129, 40), (64, 1), (2, 5), (2, 0)];
    const EARLIER: [i32; 4] = [0, 1, 300, 0];
    for layer in [GATED_DELTA, MAMBA2, CAUSAL_CONV] {
        for case in [layer.prefill(layer.small, &SIZES), layer.decode(layer.small, &EARLIER)] {
            suite.both("batch", case.clone());
            suite.case("repeatable", case.clone().runs(suite.repeats(30)));
            // The first two rows are whole sequences.
            let nan =
                |row: usize, values: &mut [f32]| values.iter_mut().filter(|_| row < 2).for_each(|x| *x = f32::NAN);
            suite.case("nan-sequence", case.clone().edit(move |_, inputs, _| for_each_token(inputs, nan)));
            if layer.prefill != CAUSAL_CONV.prefill {
                suite.case("strong-decay", strong_decay(case));
            }
        }
        for (label, settings) in [("odd", layer.odd), ("wide", layer.real)] {
            suite.case(label, layer.prefill(settings, &[(67, 2), (3, 0)]));
            suite.case(label, layer.decode(settings, &EARLIER));
        }
        suite.case("zero-tokens", batch(layer.prefill, layer.small, &[(0, 4)], 0));
        suite.case("no-sequences", layer.prefill(layer.small, &[]));
        suite.case("zero-tokens", layer.decode(layer.small, &[]));
        add_strays(suite, layer);
        add_runs(suite, layer);
        add_invariance(suite, layer);
        if !suite.slow {
            suite.case("long", batch(layer.prefill, layer.real, &[(4099, 0), (1000, 7)], 0).sample(24));
            let many: Vec<_> = (0..300).map(|s| (s % 5, s % 3)).collect();
            suite.case("many-sequences", with_entries(layer.prefill(layer.small, &many), "slots", &[(299, 3)]));
            suite.case("many-sequences", with_entries(layer.decode(layer.small, &[2; 300]), "slots", &[(299, 3)]));
        }
    }
    for (label, spread) in [("equal-keys", 0.0), ("alike-keys", 0.1)] {
        suite.both(label, alike_keys(GATED_DELTA.prefill(GATED_DELTA.small, &[(200, 0), (64, 1)]), spread));
    }
    // The norms must bring any lengths to 1, and a vector of zeros must stay one.
    let scaled = GATED_DELTA.prefill(GATED_DELTA.small, &[(70, 1)]).edit(|_, inputs, _| {
        change(inputs, "qkv", |row, values| {
            values[..128].iter_mut().for_each(|x| *x *= [0.0, 1e-4, 1.0, 1e6][row % 4])
        });
    });
    suite.case("key-lengths", scaled);
}
