//! Partially evaluates a checked kernel at compile time, and emits tile-level IR for what is only known at run time.
//!
//! Types and shapes are checked here, because they depend on the bindings. Calls are inlined, `unroll` is expanded,
//! branches on constants are resolved, and variables become SSA values. The output passes the IR's verifier.

mod arithmetic;
mod branch;
mod call;
mod combine;
mod counts;
mod dot;
mod expr;
mod marks;
mod messages;
mod parts;
mod shape;
mod slices;
mod stmt;
mod value;
mod view;

use crate::ast::Function;
use crate::check::Program;
use crate::diagnostic::{Loc, Result};
use crate::{Bindings, Call, Diagnostic, Signature, TensorParam};
use std::collections::BTreeMap;
use tilewright_ir::{Arg, ArgData, Builder, Dim, Elem, Facts, Kernel, Line, Op, Region, Tensor, TensorData};
use value::{Num, Val};

/// Inlining and unrolling can grow a short source without bound. These limits stop that quickly.
const MAX_INSTRUCTIONS: usize = 1 << 16;
const MAX_STEPS: usize = 1 << 20;

struct Lowering<'a> {
    program: &'a Program,
    file: &'a str,
    signature: &'a Signature,
    bindings: &'a Bindings,
    params: &'a Params,
    /// For each tensor of the signature, unless it is absent.
    tensors: Vec<Option<Tensor>>,
    kernel: Kernel,
    /// The insertion region, its nesting depth, and the source line for new instructions.
    region: Region,
    region_depth: u32,
    line: Line,
    /// The locals of the function that is being inlined.
    locals: Vec<Val<'a>>,
    /// What that function returns, where it has done so.
    returned: Val<'a>,
    /// The name and the first position of each index of `tiles`.
    tile: Vec<(String, Num)>,
    /// For an editor, what the names and calls that the user can see have turned out to be.
    notes: Option<Vec<(Loc, String)>>,
    in_prelude: bool,
    /// Whether that function is from the prelude or from a `use`, where the user cannot see it.
    in_library: bool,
    steps: usize,
    /// Range and divisibility facts for the results of the first `learnt` instructions.
    facts: Facts,
    learnt: usize,
}

type Params = BTreeMap<String, u32>;

/// The program comes with the name of its file.
pub fn lower(source: (&Program, &str), index: usize, bindings: &Bindings, params: &Params) -> Result<Kernel> {
    let mut kernel = run(source, index, bindings, params, &mut None)?;
    for tensor in kernel.tensors.keys() {
        bindings.placements.get(&kernel.tensors[tensor].name).inspect(|placement| placement.apply(&mut kernel, tensor));
    }
    Ok(kernel)
}

/// Lowers a kernel as far as it can, and says what its names and calls are.
pub fn survey(
    program: &Program,
    index: usize,
    bindings: &Bindings,
    params: &Params,
) -> (Result<Kernel>, Vec<(Loc, String)>) {
    let mut notes = Some(Vec::new());
    (run((program, ""), index, bindings, params, &mut notes), notes.unwrap_or_default())
}

fn run(
    (program, file): (&Program, &str),
    index: usize,
    bindings: &Bindings,
    params: &Params,
    notes: &mut Option<Vec<(Loc, String)>>,
) -> Result<Kernel> {
    let (function, signature) = (&program.kernels[index], &program.signatures[index]);
    let kernel = Kernel::new(&signature.name);
    let mut lowering = Lowering {
        program,
        file,
        signature,
        bindings: &signature.resolve(bindings)?,
        params,
        tensors: Vec::new(),
        region: kernel.body,
        region_depth: 0,
        line: Line(function.name.loc.line),
        kernel,
        locals: vec![Val::Nothing; function.locals],
        returned: Val::Nothing,
        tile: Vec::new(),
        notes: notes.take(),
        in_prelude: false,
        in_library: false,
        steps: 0,
        facts: Facts::default(),
        learnt: 0,
    };
    lowering.raise(function.flags);
    let outcome = lowering.parameters(function).and_then(|()| lowering.body(function));
    *notes = lowering.notes;
    outcome.map(|()| lowering.kernel)
}

impl<'a> Lowering<'a> {
    fn parameters(&mut self, function: &Function) -> Result<()> {
        let signature = self.signature;
        let local = |name: &str| function.params.iter().take_while(|param| param.text != name).count();
        for (index, param) in signature.tensors.iter().enumerate() {
            let local = local(&param.name);
            let present = !param.optional || self.bindings.present.contains(&param.name);
            let tensor = present.then(|| self.declare_tensor(param)).transpose();
            self.tensors.push(tensor.map_err(|error| error.moved_to(function.params[local].loc))?);
            self.locals[local] = Val::Tensor(index);
        }
        for param in &signature.scalars {
            let arg = self.kernel.args.push(ArgData {
                name: param.name.clone(),
                elem: param.elem,
                is_dim: false,
                multiple: 1,
            });
            self.locals[local(&param.name)] = Num::Value(self.emit().arg(arg)).into();
        }
        Ok(())
    }

    fn declare_tensor(&mut self, param: &TensorParam) -> Result<Tensor> {
        let known = Call { bindings: self.bindings.clone(), ..Call::default() };
        let dims = param.dims.iter().map(|size| match size.dynamic_dims()[..] {
            [] => self.signature.size(&known, size).map(Dim::Static),
            _ => Ok(Dim::Dynamic(self.dynamic_dim(&size.to_string()))),
        });
        let dims = dims.collect::<Result<_>>()?;
        let elem = self.signature.elem(self.bindings, &param.elem)?;
        Ok(self.kernel.tensors.push(TensorData::dense(param.name.clone(), elem.stored(), dims, param.mutable)))
    }

    /// A dimension becomes an argument when it is first needed.
    fn dynamic_dim(&mut self, name: &str) -> Arg {
        let args = &mut self.kernel.args;
        let known = args.iter().find(|(_, arg)| arg.name == name).map(|(arg, _)| arg);
        known
            .unwrap_or_else(|| args.push(ArgData { name: name.to_owned(), elem: Elem::I32, is_dim: true, multiple: 1 }))
    }

    fn body(&mut self, function: &'a Function) -> Result<()> {
        if function.body.has_tiles() {
            return self.block(&function.body).map(drop);
        }
        let (loc, counts) = (function.name.loc, vec![self.emit().constant(1)]);
        let body = self.kernel.new_region(&[tilewright_ir::Type::scalar(Elem::I32)]);
        self.inside(body, loc, |this| this.block(&function.body))?;
        self.at(loc).effect(Op::Tiles { counts, body });
        Ok(())
    }

    fn emit(&mut self) -> Builder<'_> {
        Builder { kernel: &mut self.kernel, region: self.region, line: self.line }
    }

    /// Sets the source location of the following instructions. Library code keeps the line of its caller.
    fn at(&mut self, loc: Loc) -> Builder<'_> {
        if !self.in_library {
            self.line = Line(loc.line);
        }
        self.emit()
    }

    fn inside<T>(&mut self, region: Region, loc: Loc, fill: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.region_depth == crate::MAX_NESTING {
            let message = format!("more than {} levels of nesting, counting each `else if`", crate::MAX_NESTING);
            return Err(Diagnostic::at(loc, message));
        }
        let outer = std::mem::replace(&mut self.region, region);
        self.region_depth += 1;
        let result = fill(self);
        self.region_depth -= 1;
        self.region = outer;
        result
    }

    /// Records what the source at `loc` is, if an editor has asked.
    fn note(&mut self, loc: Loc, val: &Val) {
        let text = (self.notes.is_some() && !self.in_library).then(|| self.annotation(val));
        self.notes.iter_mut().zip(text).for_each(|(notes, text)| notes.push((loc, text)));
    }

    /// Charges compile-time work against the limits.
    fn spend(&mut self, steps: usize, loc: Loc) -> Result<()> {
        self.steps += steps;
        let limit = if self.kernel.insts.len() > MAX_INSTRUCTIONS {
            format!("has more than {MAX_INSTRUCTIONS} instructions")
        } else if self.steps > MAX_STEPS {
            format!("takes more than {MAX_STEPS} steps to expand")
        } else {
            return Ok(());
        };
        let error = Diagnostic::at(loc, format!("with calls inlined and loops unrolled, the kernel {limit}"));
        Err(error.help("a `range` loop is compiled once, however long it runs"))
    }
}
