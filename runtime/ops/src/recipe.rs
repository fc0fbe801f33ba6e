//! A recipe holds everything that distinguishes a library op from a user's file, which uses [`Recipe::FILE`].

use crate::library::invariance::Pins;
use crate::values::Values;
use crate::{HostTensors, Result, Settings, TensorSpec};
use tilewright_dsl::Signature;
use tilewright_ir::Elem;
use tilewright_jit::{Hardware, Hints};
use tilewright_passes::Gpu;

pub struct Recipe {
    pub name: &'static str,
    /// The name of its file in the kernel library.
    pub file: &'static str,
    /// Its kernels, in launch order. If it is empty, all of the file's kernels run.
    pub kernels: &'static [&'static str],
    /// The tuning parameters that its kernels must agree on.
    pub shared: &'static [&'static str],
    /// Keys of `--set`, each with its name in the source. Any other name is its own key.
    pub keys: &'static [(&'static str, &'static str)],
    /// Values for names that neither a setting nor a tensor gives.
    pub defaults: &'static [(&'static str, &'static str)],
    /// Dimensions that default to another dimension. When they are equal, a table's key omits them.
    pub alike: &'static [(&'static str, &'static str)],
    /// Type parameters that only say how a small input is stored, each with its types. A table's key omits them.
    pub input_types: &'static [(&'static str, &'static [Elem])],
    /// Outputs that are updated in place, and so must be given instead of starting as zeros.
    pub updated: &'static [&'static str],
    /// Tensors of which only a part is touched.
    pub sparse: &'static [&'static str],
    /// Whether its kernels are launched again for each `ROUND` tokens, with the first of them as `first_token`.
    pub runs_in_rounds: bool,
    /// Whether its tiles cut its tokens as they come, as a file's are taken to, so that their exact number decides how the last wave is filled.
    pub tiles_tokens: bool,
    /// Turns the union of the kernels' signatures into what the op itself takes.
    pub interface: fn(&mut Signature, &Request) -> Result<()>,
    /// Infers dimensions from the tensors where they are not the length of any axis.
    pub deduce: fn(&Request) -> Vec<(&'static str, usize)>,
    /// Checks the values, and fills in the defaults that depend on others.
    pub complete: fn(&mut Values) -> Result<()>,
    /// Checks the values against the inputs' contents, for a caller that has those on the host.
    pub admit: fn(&Values, &HostTensors) -> Result<()>,
    /// Decides what to compile, from bucketed values and the hardware.
    pub arrange: fn(&mut Values, &Hardware) -> Arrangement,
    /// The schedule fields that batch invariance pins, for a GPU or for the CPU (`None`).
    pub pins: fn(&Values, Option<&Gpu>) -> Pins,
    /// Adds the values that only the kernels have, given the arranged values and the shared tuning parameters.
    pub finish: fn(&mut Values, &Values, &[u32]) -> Result<()>,
    /// Floating-point operations, and the bytes that are touched of the `sparse` tensors.
    pub cost: fn(&Values) -> (f64, f64),
}

/// What a caller gives.
pub struct Request<'a> {
    pub settings: &'a Settings,
    pub tensors: Option<&'a [TensorSpec]>,
    /// Whether `tensors` has every input. If not, the settings give the sizes and types of the others.
    pub has_all_inputs: bool,
}

impl Request<'_> {
    pub fn tensor(&self, name: &str) -> Option<&TensorSpec> {
        self.tensors?.iter().find(|tensor| tensor.name == name)
    }
}

pub struct Arrangement {
    /// Kernels that are not needed at these sizes.
    pub skipped: Vec<&'static str>,
    /// Pairs of a kernel's tensor and the tensor that it is a view of. Any other tensor is the op's tensor of the same
    /// name, or scratch if there is none.
    pub views: Vec<(&'static str, &'static str)>,
    pub hints: Hints,
    /// The schedule fields that the kernels are arranged for.
    pub pins: Pins,
}

impl Arrangement {
    pub fn new(hints: Hints) -> Arrangement {
        Arrangement { skipped: Vec::new(), views: Vec::new(), hints, pins: Vec::new() }
    }
}

/// The name of the tensor that a kernel's tensor is a view of.
pub fn whole<'a>(views: &[(&str, &'a str)], name: &'a str) -> &'a str {
    views.iter().find(|(view, _)| *view == name).map_or(name, |(_, whole)| whole)
}

impl Recipe {
    pub const FILE: Recipe = Recipe {
        name: "",
        file: "",
        kernels: &[],
        shared: &[],
        keys: &[],
        defaults: &[],
        alike: &[],
        input_types: &[],
        updated: &[],
        sparse: &[],
        runs_in_rounds: false,
        tiles_tokens: false,
        interface: |_, _| Ok(()),
        deduce: |_| Vec::new(),
        complete: |_| Ok(()),
        admit: |_, _| Ok(()),
        arrange: |values, _| Arrangement::new(values.hints()),
        pins: |_, _| Vec::new(),
        finish: |_, _, _| Ok(()),
        cost: |_| (0.0, 0.0),
    };

    pub fn is_library(&self) -> bool {
        !self.file.is_empty()
    }
}
