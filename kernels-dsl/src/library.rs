//! The `.tile` files that are part of the binary. Each is parsed when it is first asked for.

use crate::check::{Program, check};
use crate::{Module, parser};
use std::sync::{LazyLock, OnceLock};

/// The functions and constants that every file can use.
pub const PRELUDE: &str = include_str!("../kernels/prelude.tile");

/// The files that `use` can import.
pub(crate) const IMPORTS: [(&str, &str); 8] = [
    ("activations", include_str!("../kernels/activations.tile")),
    ("blocks", include_str!("../kernels/blocks.tile")),
    ("cache", include_str!("../kernels/cache.tile")),
    ("formats", include_str!("../kernels/formats.tile")),
    ("pages", include_str!("../kernels/pages.tile")),
    ("products", include_str!("../kernels/products.tile")),
    ("recurrent", include_str!("../kernels/recurrent.tile")),
    ("sampling", include_str!("../kernels/sampling.tile")),
];

const FILES: [(&str, &str); 17] = [
    ("all_reduce", include_str!("../kernels/all_reduce.tile")),
    ("attention", include_str!("../kernels/attention.tile")),
    ("causal_conv", include_str!("../kernels/causal_conv.tile")),
    ("draft", include_str!("../kernels/draft.tile")),
    ("gated_delta", include_str!("../kernels/gated_delta.tile")),
    ("gates", include_str!("../kernels/gates.tile")),
    ("gemm", include_str!("../kernels/gemm.tile")),
    ("head_gemm", include_str!("../kernels/head_gemm.tile")),
    ("indexer", include_str!("../kernels/indexer.tile")),
    ("layers", include_str!("../kernels/layers.tile")),
    ("mamba2", include_str!("../kernels/mamba2.tile")),
    ("moe", include_str!("../kernels/moe.tile")),
    ("route", include_str!("../kernels/route.tile")),
    ("router", include_str!("../kernels/router.tile")),
    ("sample", include_str!("../kernels/sample.tile")),
    ("sparse", include_str!("../kernels/sparse.tile")),
    ("verify", include_str!("../kernels/verify.tile")),
];

/// The names that [`module`] accepts.
pub fn names() -> impl Iterator<Item = &'static str> {
    FILES.into_iter().map(|(name, _)| name)
}

/// The library file `name.tile`, if there is one.
pub fn module(name: &str) -> Option<&'static Module> {
    static MODULES: [OnceLock<Module>; FILES.len()] = [const { OnceLock::new() }; FILES.len()];
    let index = names().position(|own| own == name)?;
    let parse = || Module::parse(&format!("{name}.tile"), FILES[index].1);
    Some(MODULES[index].get_or_init(|| parse().unwrap_or_else(|error| panic!("the library is broken: {error}"))))
}

pub(crate) fn prelude() -> &'static Program {
    static PROGRAM: LazyLock<Program> = LazyLock::new(|| {
        let program = parser::parse(PRELUDE).and_then(|file| check(file, None));
        program.unwrap_or_else(|error| panic!("the prelude is broken: {error}"))
    });
    &PROGRAM
}
