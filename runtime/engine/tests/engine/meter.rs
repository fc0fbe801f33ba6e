//! The meter of infinities and NaNs.

use crate::running::{JIT, Output, alone, run, tokens};
use crate::tiny::{HEAD_DIM, HEADS, KV_HEADS, Tiny, VOCABULARY};
use tilewright_engine::{Engine, Meter, Request};
use tilewright_ir::Elem;
use tilewright_ops::HostTensor;

fn generate(model: &Tiny, meter: bool) -> (Output, Option<Meter>) {
    let mut engine = Engine::new(&JIT, &model.save().open(), &alone(18)).unwrap();
    if meter {
        engine.start_meter();
    }
    let request = Request { logits: true, ..Request::greedy(tokens(18, 3), 4) };
    (run(&mut engine, &[request]).unwrap().remove(0), engine.stop_meter())
}

#[test]
fn it_reads_each_value_once_and_changes_none() {
    let model = Tiny::new(Elem::F16, true);
    let ((plain, none), (metered, meter)) = (generate(&model, false), generate(&model, true));
    let meter = meter.unwrap();
    assert!(none.is_none() && meter.first_bad.is_none(), "{meter}");
    assert_eq!(plain, metered);
    let reading = |layer, op: &str, tensor: &str| {
        meter.readings.iter().find(|it| (it.layer, &*it.op, &*it.tensor) == (layer, op, tensor)).unwrap()
    };
    assert_eq!(reading(Some(1), "rope", "keys").values as usize, 21 * KV_HEADS * HEAD_DIM);
    assert_eq!(reading(Some(1), "attention", "out").values as usize, 21 * HEADS * HEAD_DIM);
    assert_eq!(reading(None, "head", "out").values as usize, 4 * VOCABULARY);
    let largest = plain.logits.concat().into_iter().map(f32::abs).fold(0.0, f32::max);
    assert_eq!(reading(None, "head", "out").largest, largest / 2.0);
}

#[test]
fn it_names_the_op_that_overflows_and_not_those_that_inherit() {
    for (weight, op, tensor) in
        [("self_attn.v_proj", "rope", "values"), ("block_sparse_moe.input_linear", "experts", "out")]
    {
        let mut model = Tiny::new(Elem::F16, true);
        let weight = model.tensors.get_mut(&format!("model.layers.1.{weight}.weight")).unwrap();
        let huge: Vec<_> = weight.to_f32().iter().map(|value| 6e4 * value.signum()).collect();
        *weight = HostTensor::from_f32(Elem::F16, &weight.shape, &huge);
        let meter = generate(&model, true).1.unwrap();
        let first = meter.first_bad.as_ref().unwrap();
        assert_eq!((first.layer, &*first.op, &*first.tensor), (Some(1), op, tensor), "{meter}");
        assert!(meter.readings.iter().filter(|it| it.is_bad()).count() > 2, "{meter}");
    }
}
