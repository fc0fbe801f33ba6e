//! Decode steps whose kernels are fused, in the interpreter.

use crate::running::{alone, relative_error, run, tokens};
use crate::tiny::Tiny;
use tilewright_device::Device;
use tilewright_engine::{Engine, Request};
use tilewright_ir::Elem;
use tilewright_jit::{Jit, Options};
use tilewright_passes::Target;

#[test]
fn a_fused_step_gives_the_logits_of_separate_kernels_and_the_meter_still_names_each_op() {
    let device = Device::simulator(Target::sm_90a(), 4, 0);
    let jit = Jit::new(&device, Options { isolated: true, ..Options::default() });
    let (saved, options) = (Tiny::new(Elem::F16, true).save(), alone(3));
    let (_, fusions) = Engine::compile_fused(&jit, &saved.open(), &options).unwrap();
    let names: Vec<_> = fusions.iter().map(|it| it.name()).collect();
    assert!(names.iter().any(|name| name.starts_with("moe_combine_rms_norm")), "{names:?}");

    let mut engine = Engine::new(&jit, &saved.open(), &options).unwrap();
    let request = [Request { logits: true, ..Request::greedy(tokens(3, 3), 3) }];
    let fused = run(&mut engine, &request).unwrap().remove(0);
    // A metered step runs each op's own kernels.
    engine.start_meter();
    let apart = run(&mut engine, &request).unwrap().remove(0);
    assert_eq!(fused.tokens, apart.tokens);
    assert!(relative_error(&fused.logits.concat(), &apart.logits.concat()) < 1e-3);
    assert!(engine.stop_meter().unwrap().readings.iter().any(|it| it.op == "experts"));
}
