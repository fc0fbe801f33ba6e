use tilewright_codegen::*;
use tilewright_dsl::*;
use tilewright_passes::Schedule;
fn main() {
    let a: Vec<String> = std::env::args().collect();
    let m = Module::parse("x", &std::fs::read_to_string(&a[1]).unwrap()).unwrap();
    let mut b = Bindings::default();
    for f in a[3].split(',') {
        match f.split_once('=') {
            Some((k, v)) => b = b.with(k, v.parse::<i32>().unwrap()),
            None => b = b.with_tensor(f),
        }
    }
    let mut s = Schedule::default();
    for (k, v) in a[4].split(',').filter_map(|f| f.split_once('=')) {
        let v = v.parse().unwrap();
        if s.set(k, v).is_err() {
            s.params.insert(k.into(), v);
        }
    }
    let k = m.specialize(&a[2], &b, &s.params).unwrap_or_else(|e| panic!("{e}"));
    let t = std::time::Instant::now();
    match emit(k, &target_named("sm_90a").unwrap(), &s, if a.len() > 5 { Stage::Scheduled } else { Stage::Asm }) {
        Ok(x) => print!("{x}"),
        Err(e) => eprintln!("ERR {e}"),
    }
    eprintln!("{:?}", t.elapsed());
}
