//! A temporary home and working folder for the binary, and tensors to feed it.

use half::{bf16, f16};
use safetensors::tensor::{Dtype, SafeTensors, TensorView};
use serde_json::Value;
use std::fs;
use std::path::PathBuf;
use std::process::Command;
use tempfile::TempDir;

pub struct Sandbox(TempDir);

pub struct Ran {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Sandbox {
    /// It starts with the test's kernels in it.
    pub fn new() -> Sandbox {
        let sandbox = Sandbox(TempDir::new().unwrap());
        sandbox.write("scaled.tile", include_str!("kernels/scaled.tile"));
        sandbox.write("hasty.tile", include_str!("kernels/hasty.tile"));
        sandbox.write("lookup.tile", include_str!("kernels/lookup.tile"));
        sandbox
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// The names in a folder, sorted.
    pub fn list(&self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(folder)).unwrap();
        let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// The words of `line` are the arguments. No GPU is visible.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tilewright"));
        command.args(line.split_whitespace()).current_dir(self.0.path()).env("HOME", self.path("home"));
        for name in ["XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME"] {
            command.env_remove(name);
        }
        command.env("CUDA_VISIBLE_DEVICES", "").env("HIP_VISIBLE_DEVICES", "-1");
        command
    }

    pub fn run(&self, line: &str) -> Ran {
        Ran::of(&mut self.command(line))
    }

    #[track_caller]
    pub fn ok(&self, line: &str) -> Ran {
        let ran = self.run(line);
        assert_eq!(ran.status, Some(0), "{line}\n{}", ran.stderr);
        ran
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        self.ok(&format!("{line} --json")).json()
    }

    /// Expects exit status 2, and a message with each of `causes`.
    #[track_caller]
    pub fn refuses(&self, line: &str, causes: &[&str]) {
        let Ran { status, stdout, stderr } = self.run(line);
        assert_eq!((status, stdout.as_str()), (Some(2), ""), "{line}\n{stderr}");
        for cause in causes {
            assert!(stderr.contains(cause), "{line}\nthe message does not name {cause:?}:\n{stderr}");
        }
    }

    pub fn save(&self, name: &str, tensors: &[(&str, &Tensor)]) {
        let bytes: Vec<_> = tensors.iter().map(|(_, tensor)| tensor.bytes()).collect();
        let views = tensors.iter().zip(&bytes).map(|((name, tensor), bytes)| {
            (*name, TensorView::new(tensor.dtype, tensor.shape.clone(), bytes).unwrap())
        });
        self.write(name, safetensors::serialize(views, None).unwrap());
    }

    pub fn load(&self, name: &str, tensor: &str) -> Tensor {
        let bytes = fs::read(self.path(name)).unwrap();
        let view = SafeTensors::deserialize(&bytes).unwrap().tensor(tensor).unwrap();
        let (halves, words) = (view.data().as_chunks().0.iter(), view.data().as_chunks().0.iter());
        let values = match view.dtype() {
            Dtype::BF16 => halves.map(|&bytes| bf16::from_le_bytes(bytes).to_f32()).collect(),
            Dtype::F16 => halves.map(|&bytes| f16::from_le_bytes(bytes).to_f32()).collect(),
            Dtype::I32 => words.map(|&bytes| i32::from_le_bytes(bytes) as f32).collect(),
            _ => words.map(|&bytes| f32::from_le_bytes(bytes)).collect(),
        };
        Tensor { dtype: view.dtype(), shape: view.shape().to_vec(), values }
    }

    /// Changes the values of one tensor in a file.
    pub fn edit(&self, name: &str, tensor: &str, change: impl Fn(usize, f32) -> f32) {
        let bytes = fs::read(self.path(name)).unwrap();
        let file = SafeTensors::deserialize(&bytes).unwrap();
        let mut all: Vec<_> = file.names().into_iter().map(|each| (each, self.load(name, each))).collect();
        let values = &mut all.iter_mut().find(|(each, _)| *each == tensor).unwrap().1.values;
        values.iter_mut().enumerate().for_each(|(at, value)| *value = change(at, *value));
        self.save(name, &Vec::from_iter(all.iter().map(|(each, tensor)| (*each, tensor))));
    }

    /// Saves `a` and `w` as `in.st`, and gives `a @ w.T` in `dtype`. With K up to 64 it is exact in every type.
    pub fn product(&self, dtype: Dtype, [m, n, k]: [usize; 3]) -> Tensor {
        let (a, w) = (Tensor::small(dtype, &[m, k]), Tensor::small(dtype, &[n, k]));
        self.save("in.st", &[("a", &a), ("w", &w)]);
        let element = |at: usize| (0..k).map(|i| a.values[at / n * k + i] * w.values[at % n * k + i]).sum();
        Tensor { dtype, shape: vec![m, n], values: (0..m * n).map(element).collect() }
    }
}

impl Ran {
    pub fn of(command: &mut Command) -> Ran {
        let output = command.output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(!stderr.contains("internal error"), "{command:?}\n{stderr}");
        Ran { status: output.status.code(), stdout, stderr }
    }

    /// All of standard output, which must be one object.
    #[track_caller]
    pub fn json(&self) -> Value {
        Value::Object(serde_json::from_str(&self.stdout).unwrap())
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub values: Vec<f32>,
}

impl Tensor {
    pub fn new(dtype: Dtype, shape: &[usize], values: &[f32]) -> Tensor {
        Tensor { dtype, shape: shape.to_vec(), values: values.to_vec() }
    }

    /// Integers from -2 to 2, in no short cycle.
    pub fn small(dtype: Dtype, shape: &[usize]) -> Tensor {
        let count: usize = shape.iter().product();
        let values: Vec<_> = (0..count).map(|i| ((i + count) * (i + 7) % 1009 % 5) as f32 - 2.0).collect();
        Tensor::new(dtype, shape, &values)
    }

    fn bytes(&self) -> Vec<u8> {
        let encode = |&value: &f32| match self.dtype {
            Dtype::BF16 => bf16::from_f32(value).to_le_bytes().to_vec(),
            Dtype::F16 => f16::from_f32(value).to_le_bytes().to_vec(),
            Dtype::I32 => (value as i32).to_le_bytes().to_vec(),
            Dtype::F64 => f64::from(value).to_le_bytes().to_vec(),
            _ => value.to_le_bytes().to_vec(),
        };
        self.values.iter().flat_map(encode).collect()
    }
}
