//! Folds, shares and hoists, in one walk in program order.
//!
//! Every pure operation is made again through [`Simplifier::make`], which tries the rules, then looks for the same
//! operation in scope. A scalar goes to the outermost region that has its operands; that is always safe, because no
//! operation traps. A tile stays where the author put it, since holding one costs registers.

mod rules;

use crate::canonicalize::dead_code::remove_dead_code;
use crate::edit::{Renames, written_tensors};
use cranelift_entity::SecondaryMap;
use rustc_hash::{FxHashMap, FxHashSet};
use tilewright_ir::{Dim, Facts, Index, Inst, Kernel, Line, Op, Region, Tensor, Type, Value, View};

pub fn simplify(kernel: &mut Kernel) {
    let (body, written) = (kernel.body, written_tensors(kernel));
    let mut simplifier = Simplifier {
        kernel,
        written,
        facts: Facts::default(),
        renames: Renames::default(),
        scopes: Vec::new(),
        depth: SecondaryMap::new(),
        line: Line::default(),
    };
    simplifier.region(body);
    remove_dead_code(kernel, body, Op::has_effect);
}

struct Scope {
    region: Region,
    known: FxHashMap<(Op, Type), Value>,
}

struct Simplifier<'k> {
    kernel: &'k mut Kernel,
    written: FxHashSet<Tensor>,
    facts: Facts,
    renames: Renames,
    scopes: Vec<Scope>,
    /// The scope that defines each value.
    depth: SecondaryMap<Value, usize>,
    line: Line,
}

impl Simplifier<'_> {
    fn region(&mut self, region: Region) {
        for &param in &self.kernel.regions[region].params {
            self.depth[param] = self.scopes.len();
        }
        self.scopes.push(Scope { region, known: FxHashMap::default() });
        self.insts_of(region);
        self.scopes.pop();
    }

    /// Moves a region's instructions to the current scope.
    fn insts_of(&mut self, region: Region) {
        for inst in std::mem::take(&mut self.kernel.regions[region].insts) {
            self.inst(inst);
        }
        self.renames.apply(&mut self.kernel.regions[region].yields);
    }

    fn inst(&mut self, inst: Inst) {
        let mut data = self.kernel.insts[inst].clone();
        self.line = data.line;
        self.renames.apply(data.op.operands_mut());
        if let Some(view) = data.op.view_mut() {
            self.drop_redundant_ends(view);
        }
        if self.is_pure(&data.op) {
            let value = self.make(data.op, self.kernel.ty(data.results[0]).clone());
            return self.renames.add(data.results[0], value);
        }
        match data.op {
            Op::If { condition, then, otherwise } if let Some(known) = self.kernel.constant(condition) => {
                let taken = if known.to_bool() { then } else { otherwise };
                self.insts_of(taken);
                self.renames.add_all(&data.results, &self.kernel.regions[taken].yields);
            }
            Op::CheckCount(condition) if self.kernel.constant(condition) == Some(true.into()) => {}
            Op::For { count, ref init, .. } if self.facts.get(count).max <= 0 => {
                self.renames.add_all(&data.results, init);
            }
            op => {
                self.facts.learn(self.kernel, &op, &data.results);
                for region in op.regions() {
                    self.region(region);
                }
                self.kernel.insts[inst].op = op;
                self.place(inst, self.scopes.len() - 1);
            }
        }
    }

    fn is_pure(&self, op: &Op) -> bool {
        let reads_written = op.view().is_some_and(|view| self.written.contains(&view.tensor));
        !op.has_effect() && !reads_written && op.regions().is_empty()
    }

    fn place(&mut self, inst: Inst, depth: usize) {
        self.kernel.regions[self.scopes[depth].region].insts.push(inst);
        for &result in &self.kernel.insts[inst].results {
            self.depth[result] = depth;
        }
    }

    /// The simplest value in scope that equals a pure operation's result.
    fn make(&mut self, op: Op, ty: Type) -> Value {
        if let Some(value) = self.apply_rules(&op, &ty) {
            return value;
        }
        let key = (op, ty);
        if let Some(&value) = self.scopes.iter().find_map(|scope| scope.known.get(&key)) {
            return value;
        }
        let (op, ty) = &key;
        let operands = op.operands();
        let all_scalars = ty.is_scalar() && operands.iter().all(|&value| self.kernel.ty(value).is_scalar());
        let earliest = operands.iter().map(|&value| self.depth[value]).max().unwrap_or(0);
        let depth = if all_scalars { earliest } else { self.scopes.len() - 1 };
        let inst = self.kernel.new_inst(op.clone(), std::slice::from_ref(ty), self.line);
        let result = self.kernel.insts[inst].results[0];
        self.place(inst, depth);
        self.facts.learn(self.kernel, op, &[result]);
        let value = match self.facts.get(result).known() {
            Some(known) if self.kernel.constant(result).is_none() => self.splat((known as i32).into(), &ty.shape),
            _ => result,
        };
        self.scopes[depth].known.insert(key, value);
        value
    }

    /// A span's end says nothing where the tensor ends no later, or where the span cannot reach it.
    /// Nor does a condition that always holds.
    fn drop_redundant_ends(&self, view: &mut View) {
        view.only_if = view.only_if.filter(|&condition| self.kernel.constant(condition) != Some(true.into()));
        for (index, &dim) in view.index.iter_mut().zip(&self.kernel.tensors[view.tensor].dims) {
            let Index::Span { start, len, end: Some(end) } = *index else { continue };
            let earliest = self.facts.get(end).min;
            let tensor_ends_first = match dim {
                Dim::Static(size) => earliest >= size.into(),
                Dim::Dynamic(arg) => self.kernel.op_of(end) == Some(&Op::Arg(arg)),
            };
            if tensor_ends_first || self.facts.get(start).max + i64::from(len) <= earliest {
                *index = Index::Span { start, len, end: None };
            }
        }
    }
}
