use super::*;
use tilewright_jit::{Choice, Jit, Options, Source};
use tilewright_ops::Settings;

const HEADS: &str = "kv_heads=2 group=2 head_dim=16";

fn op(name: &str, settings: &str) -> Op {
    let settings = Settings::parse(&Vec::from_iter(settings.split(' '))).unwrap();
    Op::new(name, &settings.with("tokens", 8)).unwrap_or_else(|error| panic!("{name}: {error}"))
}

fn verdict(op: &Op) -> Result<(), String> {
    let device = Device::cpu();
    let ready =
        op.compile(&Jit::new(&device, Options { isolated: true, ..Options::default() }), &Choice::Model).unwrap();
    Probe::all(&device, op, &mut Weights::default()).unwrap().iter().try_for_each(|probe| probe.run(&ready).unwrap())
}

#[test]
fn the_librarys_own_kernels_pass() {
    let (index, sparse) = ("heads=2 head_dim=16 top_k=2 context=600", format!("{HEADS} top_k=2 context=600"));
    let (layer, windowed) = ("experts=4 top_k=2 hidden=128 intermediate=128", format!("{HEADS} window=20 soft_cap=50"));
    let cases = [
        ("gemm", "n=128 k=128 format=fp8_block"),
        ("head_gemm", "heads=2 n=16 k=16"),
        ("moe", &format!("{layer} format=fp8_block")),
        ("moe", &format!("{layer} format=f16 activation=relu2")),
        ("moe", &format!("{layer} format=mxfp4 activation=swiglu_oai")),
        ("router", "experts=4 hidden=32"),
        ("route", "experts=4 top_k=2"),
        ("embedding", "vocab=9 hidden=16"),
        ("rms_norm", "hidden=32 branch=true shared=true format=f16"),
        ("gated_norm", "groups=2 group_size=16 gate=true weight=true norm=after format=f16"),
        ("rope", "heads=2 kv_heads=1 head_dim=16 gain=true squares=true norm_over=token"),
        ("rope", "heads=2 kv_heads=1 head_dim=32 gain=true kv_format=nvfp4"),
        ("mla_rope", "heads=2 gain=true query_dim=32 head_dim=48 rotary_dim=16"),
        ("index_rope", "heads=2 head_dim=16"),
        ("attention_prefill", &windowed),
        ("attention_decode", &format!("{windowed} kv_format=fp8")),
        ("mla_prefill", "heads=2 head_dim=48 value_dim=32"),
        ("mla_decode", "heads=2 head_dim=48 value_dim=32"),
        ("index_prefill", index),
        ("index_decode", index),
        ("sparse_prefill", &sparse),
        ("sparse_decode", &sparse),
        ("causal_conv_prefill", "channels=16 width=4"),
        ("causal_conv_decode", "channels=16 width=4"),
        ("gated_delta_prefill", "heads=2 key_heads=1 value_dim=16 head_dim=16"),
        ("gated_delta_decode", "heads=2 key_heads=1 value_dim=16 head_dim=16"),
        ("mamba2_prefill", "heads=2 groups=1 head_dim=16 state_dim=16"),
        ("mamba2_decode", "heads=2 groups=1 head_dim=16 state_dim=16"),
        ("gather_rows", "hidden=16"),
        ("gather_pages", "max_pages=4"),
        ("mean_squares", "queries=16 keys=16 n=48"),
        ("soft_cap", "vocab=9"),
        ("mask_logits", "vocab=9"),
        ("argmax", "vocab=9"),
        ("sample", "vocab=9"),
        ("verify", "vocab=9"),
        ("tap", "h=16 taps=2 index=1"),
        ("markov", "block=2 vocab=9 rank=16"),
        ("confidence", "block=2 vocab=9 rank=16 h=16"),
    ];
    for (name, settings) in cases {
        let op = op(name, settings);
        assert_eq!(verdict(&op), Ok(()), "{name} {settings}");
    }
    assert_eq!(Op::NAMES.iter().find(|&name| cases.iter().all(|(own, _)| own != name)), None);
}

#[test]
fn settings_show_that_typical_inputs_would_hide() {
    for (name, shared, setting) in [
        ("attention_prefill", HEADS, "window=300"),
        ("attention_decode", HEADS, "soft_cap=200"),
        ("rope", "heads=2 kv_heads=1 head_dim=16 gain=true", "eps=1e-5"),
    ] {
        let (plain, device) = (op(name, shared), Device::cpu());
        let jit = Jit::new(&device, Options { isolated: true, ..Options::default() });
        let ready = plain.compile(&jit, &Choice::Model).unwrap();
        let passes = |probe: Probe| {
            let sizes = probe.op.arguments().into_iter().filter(|(name, _)| name != "eps");
            let op = sizes.fold(plain.with_tokens(probe.op.tokens()).unwrap(), |op, (name, size)| {
                op.with_argument(&name, size.parse().unwrap()).unwrap()
            });
            Probe { op, ..probe }.run(&ready).unwrap().is_ok()
        };
        let passes_as =
            |meant: &Op| Probe::all(&device, meant, &mut Weights::default()).unwrap().into_iter().all(passes);
        assert!(passes_as(&plain) && !passes_as(&op(name, &format!("{shared} {setting}"))), "{name} {setting}");
    }
}

#[test]
fn a_probe_has_the_strides_of_the_op() {
    let text = "dyn M
        kernel cap(logits: mut [M, N] f32, cap: f32) { for m in tiles(M) { logits[m, :] = cap * tanh(logits[m, :] / cap) } }";
    let wide = op("soft_cap", "vocab=8").with_storage("logits", Storage { strides: vec![20, 1], starts_aligned: true });
    let own = |text: &str| wide.clone().unwrap().replaced_by(&Source::parse("own.tile", text).unwrap()).unwrap();
    let probes = Probe::all(&Device::cpu(), &own(text), &mut Weights::default()).unwrap();
    let layouts = probes.iter().map(|it| (it.op.tokens(), it.tensors["logits"].strides()));
    assert_eq!(Vec::from_iter(layouts), [(8, vec![20, 1]), (7, vec![20, 1])]);
    assert_eq!(verdict(&own(text)), Ok(()));
    assert!(verdict(&own(&text.replace("/ cap", "/ 31"))).unwrap_err().contains("of `logits`"));
}

#[test]
fn a_row_that_pads_a_recurrent_decode_must_leave_every_state_alone() {
    let text = "dyn SEQS, SLOTS
        kernel conv(
            x: [SEQS, C] bf16, weight: [C, 2] bf16, slots: [SEQS] i32, lengths: [SEQS] i32,
            out: mut [SEQS, C] bf16, states: mut [SLOTS, 1, C] f32,
        ) {
            for s in tiles(SEQS) {
                let before = states[where(lengths[s] > 1, slots[s], -1), 0, :]
                out[s, :] = bf16(where(slots[s] >= 0, silu(before * weight[:, 0] + x[s, :] * weight[:, 1]), 0))
                states[slots[s], 0, :] = x[s, :]
            }
        }";
    let library = op("causal_conv_decode", "channels=64 width=2");
    let own = |text: &str| library.replaced_by(&Source::parse("own.tile", text).unwrap()).unwrap();
    assert_eq!(verdict(&own(text)), Ok(()));
    for slot in ["maximum(slots[s], 0)", "slots[s] % SLOTS"] {
        let why = verdict(&own(&text.replace("states[slots[s]", &format!("states[{slot}")))).unwrap_err();
        assert!(why.contains("the slot -1") && why.contains("`states`"), "{why}");
    }
}
