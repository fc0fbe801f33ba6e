//! All that tells a library op from a user's file. [`Recipe::FILE`] is the file's.

use crate::library::invariance::Pins;
use crate::values::Values;
use crate::{HostTensors, Result, Settings, TensorSpec};
use tilewright_dsl::Signature;
use tilewright_jit::{Hardware, Hints};
use tilewright_passes::Gpu;

pub struct Recipe {
    pub name: &'static str,
    /// In the kernel library.
    pub file: &'static str,
    /// In the order that they run; if empty, all of the file's.
    pub kernels: &'static [&'static str],
    /// The tuning parameters that its kernels must agree on.
    pub shared: &'static [&'static str],
    /// Keys of `--set`, each with its name in the source. Any other name is its own key.
    pub keys: &'static [(&'static str, &'static str)],
    /// Values for names that neither a setting nor a tensor gives.
    pub defaults: &'static [(&'static str, &'static str)],
    /// Dimensions that are as long as another unless they are given, and then go without saying in a table's key.
    pub alike: &'static [(&'static str, &'static str)],
    /// Outputs that are inputs too, so that zeros cannot stand for them.
    pub updated: &'static [&'static str],
    /// Tensors of which only a part is touched.
    pub sparse: &'static [&'static str],
    /// Turns the union of the kernels' signatures into what the op itself takes.
    pub interface: fn(&mut Signature, &Request) -> Result<()>,
    /// A dimension that tensors give, though it is the length of no axis.
    pub deduce: fn(&Request) -> Option<(&'static str, usize)>,
    /// Checks the values, and fills in the defaults that depend on others.
    pub complete: fn(&mut Values) -> Result<()>,
    /// Checks the values against the inputs' contents, for a caller that has those on the host.
    pub admit: fn(&Values, &HostTensors) -> Result<()>,
    /// From bucketed values and the hardware: what to compile.
    pub arrange: fn(&mut Values, &Hardware) -> Arrangement,
    /// The fields of schedules that batch invariance fixes, on a GPU or not.
    pub pins: fn(&Values, Option<&Gpu>) -> Pins,
    /// Adds the values that only kernels have, from the arranged ones and the tuning parameters that are shared.
    pub finish: fn(&mut Values, &Values, &[u32]) -> Result<()>,
    /// Floating-point operations, and the bytes that are touched of the `sparse` tensors.
    pub cost: fn(&Values) -> (f64, f64),
}

/// What a caller gives.
pub struct Request<'a> {
    pub settings: &'a Settings,
    pub tensors: Option<&'a [TensorSpec]>,
}

impl Request<'_> {
    pub fn tensor(&self, name: &str) -> Option<&TensorSpec> {
        self.tensors?.iter().find(|tensor| tensor.name == name)
    }
}

pub struct Arrangement {
    /// Kernels that these sizes do without.
    pub skipped: Vec<&'static str>,
    /// Tensors of kernels, each with the tensor that it is a view of. Any other is the op's tensor of the same name,
    /// or if there is none is scratch.
    pub views: Vec<(&'static str, &'static str)>,
    pub hints: Hints,
}

impl Arrangement {
    pub fn new(hints: Hints) -> Arrangement {
        Arrangement { skipped: Vec::new(), views: Vec::new(), hints }
    }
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
        updated: &[],
        sparse: &[],
        interface: |_, _| Ok(()),
        deduce: |_| None,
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
