//! The kernels that ship in the binary.

use std::collections::BTreeMap;
use tilewright_dsl::{Bindings, library};

#[test]
fn every_kernel_compiles() {
    for module in library::names().filter_map(library::module) {
        for signature in module.kernels() {
            let mut bindings = signature.static_dims.iter().fold(Bindings::default(), |all, dim| all.with(dim, 8));
            for param in signature.consts.iter().filter(|param| param.default.is_none()) {
                bindings = bindings.with(&param.name, 8);
            }
            let params = BTreeMap::from(["BM", "BN", "BK"].map(|name| (name.to_owned(), 16)));
            module.specialize(&signature.name, &bindings, &params).unwrap();
            bindings.present.extend(signature.tensors.iter().map(|tensor| tensor.name.clone()));
            module.specialize(&signature.name, &bindings, &params).unwrap();
        }
    }
}
