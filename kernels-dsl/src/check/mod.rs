//! The checks that need no sizes or types: names, argument counts, the form of a kernel, and recursion. They cover
//! every branch, taken or not, and resolve each name in the tree.

mod body;
mod calls;
mod exits;
mod globals;
mod signature;

use crate::Signature;
use crate::ast::{File, Function};
use crate::diagnostic::{Loc, Result};
use globals::Globals;

pub struct Program {
    pub functions: Vec<Function>,
    pub kernels: Vec<Function>,
    /// One for each kernel.
    pub signatures: Vec<Signature>,
    pub imports: Vec<&'static str>,
    /// The `const`s that are bit patterns.
    pub patterns: Vec<String>,
    /// Each use of a name that the file declares, and that declaration.
    pub declarations: Vec<[Loc; 2]>,
    globals: Globals,
}

/// `prelude` is `None` for the prelude itself.
pub fn check(mut file: File, prelude: Option<&Program>) -> Result<Program> {
    let globals = Globals::collect(&file, prelude.map(|prelude| &prelude.globals))?;
    let functions = file.functions.iter_mut().map(|function| body::check_function(function, &globals));
    let function_uses = functions.collect::<Result<Vec<_>>>()?;
    let mut graph = calls::Graph::new(&file.functions, &function_uses)?;
    let own = file.functions.iter().zip(&function_uses).filter(|(function, _)| !function.imported);
    let mut declarations: Vec<_> = own.flat_map(|(_, uses)| uses.declarations.clone()).collect();
    let (mut kernels, mut signatures) = (Vec::new(), Vec::new());
    for (mut kernel, types) in std::mem::take(&mut file.kernels) {
        let signature = signature::parameters(&kernel, &types, &globals)?;
        let uses = body::check_kernel(&mut kernel, &globals)?;
        declarations.extend(&uses.declarations);
        let used = graph.globals_used(&kernel, &uses)?;
        signatures.push(signature::complete(signature, &kernel, used, &file, &globals)?);
        kernels.push(kernel);
    }
    Ok(Program {
        functions: file.functions,
        kernels,
        signatures,
        imports: file.imports,
        patterns: file.patterns,
        declarations,
        globals,
    })
}
