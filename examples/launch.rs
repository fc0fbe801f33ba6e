//! Compiles a kernel for the best device here, and launches it twice: `cargo run --example launch`.

use tilewright_ops::{Choice, Device, Elem, Error, HostTensor, Jit, Op, Options, Settings, Source};

const AXPY: &str = "
dyn N
tune CHUNK in [256, 1024]

kernel axpy(alpha: f32, x: [N] f32, y: mut [N] f32) {
    for i in tiles(N by CHUNK) {
        y[i] = alpha * x[i] + y[i]
    }
}";

fn main() -> Result<(), Error> {
    let device = Device::best()?;
    let jit = Jit::new(&device, Options::default());

    let settings = Settings::default().with("n", 1000).with("alpha", 0.5);
    let op = Op::from_source(&Source::parse("axpy.tile", AXPY)?, &settings, &[])?;
    let ready = op.compile(&jit, &Choice::Best)?;

    let values: Vec<f32> = (0..1000u16).map(f32::from).collect();
    let x = HostTensor::from_f32(Elem::F32, &[1000], &values).upload(&device)?;
    let y = device.zeros(Elem::F32, &[1000])?;
    let launches = ready.bind(&[("x", &x), ("y", &y)], &device.alloc(ready.scratch_bytes())?)?;
    device.run(&launches)?;
    device.run(&launches)?;

    assert_eq!(HostTensor::download(&y)?.to_f32(), values);
    println!("two halves of x make x, on {}", device.info().name);
    Ok(())
}
