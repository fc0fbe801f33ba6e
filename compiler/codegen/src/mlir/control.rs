//! Functions, structured control flow, intrinsics and inline assembly.

use super::{Attributes, Builder, Guard, Predicate, Type, Value};
use std::fmt::Write;

/// `text` as a string attribute.
pub(super) fn quoted(text: &str) -> String {
    let mut quoted = String::from('"');
    for byte in text.bytes() {
        if byte == b'"' || byte == b'\\' || !(b' '..=b'~').contains(&byte) {
            write!(quoted, "\\{byte:02X}").expect("writing to a string");
        } else {
            quoted.push(byte.into());
        }
    }
    quoted + "\""
}

fn types(values: &[Value]) -> Vec<Type> {
    values.iter().map(|value| value.ty).collect()
}

impl Builder {
    /// Defines an exported function, which returns what `body` does. Each parameter comes with the text of its
    /// attributes, such as `llvm.noalias, llvm.align = 16`.
    pub fn function(
        &self,
        name: &str,
        params: &[(Type, &str)],
        attributes: Attributes,
        body: impl FnOnce(&[Value]) -> Option<Value>,
    ) {
        let param_types: Vec<_> = params.iter().map(|&(ty, _)| ty).collect();
        let (region, result) = self.region(&param_types, |params| {
            self.start_function();
            let result = body(params);
            self.op("llvm.return", result.as_slice(), &[], &[]);
            result.map_or("void".to_owned(), |value| value.ty.to_string())
        });
        let list = |each: &dyn Fn(&(Type, &str)) -> String| params.iter().map(each).collect::<Vec<_>>().join(", ");
        let signature = format!("!llvm.func<{result} ({})>", list(&|(ty, _)| ty.to_string()));
        let param_attributes = format!("[{}]", list(&|(_, text)| format!("{{{text}}}")));
        let own = [("sym_name", &*quoted(name)), ("function_type", &signature), ("arg_attrs", &param_attributes)];
        self.op_with_regions("llvm.func", &[], &[], &[&own, attributes].concat(), vec![region]);
    }

    /// Runs `body(i, carried)` for `i` from `start` while `i < end`, signed, in positive steps. The body returns
    /// the next carried values, and the loop the last.
    pub fn for_loop(
        &self,
        start: Value,
        end: Value,
        step: Value,
        carried: &[Value],
        body: impl FnOnce(Value, &[Value]) -> Vec<Value>,
    ) -> Vec<Value> {
        let results = types(carried);
        let (region, _) = self.region(&[&[start.ty], &results[..]].concat(), |arguments| {
            self.op("scf.yield", &body(arguments[0], &arguments[1..]), &[], &[])
        });
        self.op_with_regions("scf.for", &[&[start, end, step], carried].concat(), &results, &[], vec![region])
    }

    /// As [`Builder::for_loop`] from 0 in steps of 1, but the body also says whether its step is the last.
    pub fn breaking_loop(
        &self,
        end: Value,
        carried: &[Value],
        body: impl FnOnce(Value, &[Value]) -> (Vec<Value>, Value),
    ) -> Vec<Value> {
        let step = |all: &[Value]| {
            let (next, is_last) = body(all[0], &all[1..]);
            [vec![self.select(is_last, end, self.add_const(all[0], 1))], next].concat()
        };
        let first = [&[self.zero(end.ty)], carried].concat();
        self.while_loop(&first, |all| self.compare(Predicate::Lt, all[0], end), step).split_off(1)
    }

    /// Runs `body` while `holds` is true of the carried values, and returns their final values.
    pub fn while_loop(
        &self,
        carried: &[Value],
        holds: impl FnOnce(&[Value]) -> Value,
        body: impl FnOnce(&[Value]) -> Vec<Value>,
    ) -> Vec<Value> {
        let types = types(carried);
        let (test, _) =
            self.region(&types, |values| self.op("scf.condition", &[&[holds(values)], values].concat(), &[], &[]));
        let (step, _) = self.region(&types, |values| self.op("scf.yield", &body(values), &[], &[]));
        self.op_with_regions("scf.while", carried, &types, &[], vec![test, step])
    }

    /// Gives what the chosen branch returns. `then` is built first.
    pub fn if_else(
        &self,
        condition: Value,
        results: &[Type],
        then: impl FnOnce() -> Vec<Value>,
        otherwise: impl FnOnce() -> Vec<Value>,
    ) -> Vec<Value> {
        let (then, _) = self.region(&[], |_| self.op("scf.yield", &then(), &[], &[]));
        let (otherwise, _) = self.region(&[], |_| self.op("scf.yield", &otherwise(), &[], &[]));
        self.op_with_regions("scf.if", &[condition], results, &[], vec![then, otherwise])
    }

    pub fn when(&self, condition: Value, then: impl FnOnce()) {
        let then = || {
            then();
            Vec::new()
        };
        self.if_else(condition, &[], then, Vec::new);
    }

    pub fn guarded(&self, guard: Guard, then: impl FnOnce()) {
        match guard {
            Some(guard) => self.when(guard, then),
            None => then(),
        }
    }

    /// Calls an LLVM intrinsic by its name without type suffixes, such as `llvm.fshl`.
    pub fn intrinsic(&self, name: &str, operands: &[Value], results: &[Type]) -> Vec<Value> {
        let segments = format!("array<i32: {}, 0>", operands.len());
        let attributes =
            [("intrin", &*quoted(name)), ("operandSegmentSizes", &segments), ("op_bundle_sizes", "array<i32>")];
        self.op_packed("llvm.call_intrinsic", operands, results, &attributes)
    }

    /// Inline assembly that stays in place and in order. To order it against loads and stores too, end the
    /// constraints with `~{memory}`.
    pub fn asm(&self, text: &str, constraints: &str, operands: &[Value], results: &[Type]) -> Vec<Value> {
        let attributes =
            [("asm_string", &*quoted(text)), ("constraints", &quoted(constraints)), ("has_side_effects", "unit")];
        self.op_packed("llvm.inline_asm", operands, results, &attributes)
    }

    /// Inline assembly whose results depend on its operands alone.
    pub fn pure_asm(&self, text: &str, constraints: &str, operands: &[Value], results: &[Type]) -> Vec<Value> {
        let attributes = [("asm_string", &*quoted(text)), ("constraints", &quoted(constraints))];
        self.op_packed("llvm.inline_asm", operands, results, &attributes)
    }
}
