//! Runs a kernel as machine code and in the interpreter, on the same inputs.

use crate::llvm::{Llvm, Output};
use crate::{CpuArguments, CpuKernel, cpu};
use rand::rngs::Xoshiro256PlusPlus as Random;
use rand::{RngExt, SeedableRng};
use tilewright_dsl::{Call, Module};
use tilewright_ir::{Bytes, Elem, Kernel, Scalar, Trial, interpret};
use tilewright_passes::{Cpu, Schedule};

/// The size of the guard bands around each tensor, whose 0xff bytes read as NaNs. Tensors start 4 bytes past a multiple
/// of 16.
const GUARD: usize = 260;

/// The host processor, and each older x86-64 level that it can run.
pub fn processors() -> Vec<Cpu> {
    let lesser = |model: &str, features: &str, vector_bits| Cpu {
        model: model.to_owned(),
        features: features.to_owned(),
        vector_bits,
        vector_registers: 16,
    };
    let all = [lesser("x86-64-v3", "+avx2,+f16c,+fma,+sse4.1", 256), lesser("x86-64", "", 128)];
    let runnable = all.into_iter().filter(|other| other.vector_bits <= cpu::HOST.vector_bits);
    [cpu::HOST.clone()].into_iter().chain(runnable).collect()
}

/// Compiles a kernel as it is, with no pass before the back end.
pub fn load(kernel: &Kernel, processor: &Cpu, schedule: &Schedule) -> CpuKernel {
    let llvm = Llvm::new("x86_64-unknown-linux-gnu", &processor.model, &processor.features, cpu::PIPELINE).unwrap();
    let module = llvm.builder();
    let launch = cpu::emit(&module, kernel, processor, schedule.band).unwrap();
    let object = llvm.compile(module, Output::Object).unwrap();
    for library in ["memset", "memcpy", "fmaf", "floorf", "roundeven", "fmaxf", "fminf", "__trunc", "__extend"] {
        assert!(!object.windows(library.len()).any(|name| name == library.as_bytes()), "it calls {library}");
    }
    CpuKernel::load(&object, &launch).unwrap()
}

/// A kernel with the contents of its tensors, and its scalar arguments.
pub struct Case {
    pub kernel: Kernel,
    pub tensors: Vec<Vec<Scalar>>,
    pub args: Vec<Scalar>,
}

/// A schedule with these fields, given as `BM=4 band=2`.
pub fn schedule(fields: &str) -> Schedule {
    let mut schedule = Schedule::default();
    for (name, value) in pairs(fields) {
        if schedule.set(name, value.parse().unwrap()).is_err() {
            schedule.params.insert(name.to_owned(), value.parse().unwrap());
        }
    }
    schedule
}

fn pairs(text: &str) -> impl Iterator<Item = (&str, &str)> {
    text.split_whitespace().filter_map(|pair| pair.split_once('='))
}

impl Case {
    /// One kernel of a file, with `settings` such as `M=3 T=f16 bias`. Floats are random in -1..1, integers in -1..4.
    pub fn new(module: &Module, name: &str, settings: &str, schedule: &Schedule) -> Case {
        let (signature, mut call) = (module.signature(name).unwrap(), Call::default());
        pairs(settings).for_each(|(name, value)| signature.set(&mut call, name, value).unwrap());
        call.bindings.present.extend(settings.split_whitespace().filter(|word| !word.contains('=')).map(str::to_owned));
        let kernel = module.specialize(name, &call.bindings, &schedule.params).unwrap();
        let mut random = Random::seed_from_u64(1);
        let tensors = kernel.tensors.values().map(|tensor| {
            let (elem, shape) = signature.tensor_type(&call, &tensor.name).unwrap();
            let draw = |_| match elem.is_float() {
                true => Scalar::from(random.random_range(-1f32..1.0)).cast(elem),
                false => Scalar::from(random.random_range(-1..4)).cast(elem),
            };
            (0..shape.iter().product::<usize>()).map(draw).collect()
        });
        let (tensors, args) = (tensors.collect(), kernel.args.values().map(|arg| call.args[&arg.name]).collect());
        Case { kernel, tensors, args }
    }

    /// With these bits in the first elements of a tensor.
    pub fn with(mut self, name: &str, bits: impl IntoIterator<Item = u32>) -> Case {
        let tensor = self.kernel.tensors.values().position(|tensor| tensor.name == name).unwrap();
        self.tensors[tensor].iter_mut().zip(bits).for_each(|(element, bits)| element.bits = bits.into());
        self
    }

    /// The tensors after `run`, which must leave the bytes around them alone.
    fn after(&self, run: impl FnOnce(Vec<&mut [u8]>)) -> Vec<Vec<Scalar>> {
        let encode = |tensor: &Vec<Scalar>| {
            let mut bytes = vec![0xff; GUARD];
            tensor.iter().for_each(|x| bytes.extend_from_slice(&x.bits.to_le_bytes()[..x.elem.bytes() as usize]));
            bytes.extend_from_slice(&[0xff; GUARD]);
            bytes
        };
        let mut memory: Vec<_> = self.tensors.iter().map(encode).collect();
        run(memory.iter_mut().map(|bytes| bytes[GUARD..].split_last_chunk_mut::<GUARD>().unwrap().0).collect());
        let decode = |(bytes, elem): (&Vec<u8>, Elem)| {
            let (inside, behind) = bytes[GUARD..].split_last_chunk::<GUARD>().unwrap();
            assert!(bytes[..GUARD] == [0xff; GUARD] && *behind == [0xff; GUARD], "a guard band was written");
            inside.chunks(elem.bytes() as usize).map(|bytes| Scalar::from_bytes(elem, bytes)).collect()
        };
        memory.iter().zip(self.kernel.tensors.values().map(|tensor| tensor.elem)).map(decode).collect()
    }

    /// Interprets `kernel`, which is this case's kernel at either level.
    pub fn interpreted_as(&self, kernel: &Kernel) -> Vec<Vec<Scalar>> {
        self.after(|tensors| {
            let mut tensors: Vec<_> = tensors.into_iter().map(Bytes::Write).collect();
            interpret(kernel, &mut tensors, &self.args, &Trial::default()).unwrap();
        })
    }

    pub fn interpreted(&self) -> Vec<Vec<Scalar>> {
        self.interpreted_as(&self.kernel)
    }

    /// Runs the later half of the tiles first.
    pub fn executed(&self, code: &CpuKernel) -> Vec<Vec<Scalar>> {
        self.after(|tensors| {
            let arguments = CpuArguments::new(tensors.into_iter().map(<[u8]>::as_mut_ptr), &self.args);
            // SAFETY: the interpreter accepts the same tensors and arguments.
            unsafe {
                let count = code.count(&arguments).unwrap();
                code.run(&arguments, count / 2..count).unwrap();
                code.run(&arguments, 0..count / 2).unwrap();
            }
        })
    }

    /// Asserts that every element equals the interpreter's, or that both are NaN, or that `close(got, wanted)`.
    pub fn check(&self, code: &CpuKernel, label: &str, close: impl Fn(f32, f32) -> bool) {
        let (wanted, got) = (self.interpreted(), self.executed(code));
        for (tensor, (got, wanted)) in self.kernel.tensors.values().zip(got.iter().zip(&wanted)) {
            for (i, (got, wanted)) in got.iter().zip(wanted).enumerate() {
                let (x, y) = (got.to_f32(), wanted.to_f32());
                let same = got == wanted || got.elem.is_float() && (x.is_nan() && y.is_nan() || close(x, y));
                assert!(same, "{label}: {}[{i}] is {got}, not {wanted}, in\n{}", tensor.name, self.kernel);
            }
        }
    }
}

pub fn exactly(_: f32, _: f32) -> bool {
    false
}
