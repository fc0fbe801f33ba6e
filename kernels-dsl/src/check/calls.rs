//! The call graph. Functions are inlined, so it must have no cycle, and nesting adds up along it.

use super::body::Uses;
use crate::ast::Function;
use crate::diagnostic::Result;
use crate::{Diagnostic, MAX_NESTING};
use std::collections::BTreeSet;

#[derive(Clone, Copy)]
enum State {
    Unvisited,
    Open,
    /// The function's deepest nesting with its calls inlined.
    Done(u32),
}

pub struct Graph<'a> {
    functions: &'a [Function],
    uses: &'a [Uses],
    states: Vec<State>,
}

impl<'a> Graph<'a> {
    pub fn new(functions: &'a [Function], uses: &'a [Uses]) -> Result<Graph<'a>> {
        let mut graph = Graph { functions, uses, states: vec![State::Unvisited; functions.len()] };
        for index in 0..functions.len() {
            graph.visit(index, 0)?;
        }
        Ok(graph)
    }

    /// The file-level parameters that a kernel mentions, itself or through its calls.
    pub fn globals_used(&mut self, kernel: &Function, uses: &Uses) -> Result<BTreeSet<String>> {
        self.depth(kernel, uses, 0)?;
        let (mut names, mut seen, mut pending) = (BTreeSet::new(), vec![false; self.uses.len()], vec![uses]);
        while let Some(uses) = pending.pop() {
            names.extend(&uses.globals);
            let new = uses.calls.keys().filter(|&&callee| !std::mem::replace(&mut seen[callee], true));
            pending.extend(new.map(|&callee| &self.uses[callee]));
        }
        Ok(names.into_iter().cloned().collect())
    }

    fn visit(&mut self, index: usize, outer: u32) -> Result<u32> {
        if let State::Done(depth) = self.states[index] {
            return Ok(depth);
        }
        self.states[index] = State::Open;
        let depth = self.depth(&self.functions[index], &self.uses[index], outer)?;
        self.states[index] = State::Done(depth);
        Ok(depth)
    }

    /// `outer` is the nesting around the call of `function`.
    fn depth(&mut self, function: &Function, uses: &Uses, outer: u32) -> Result<u32> {
        let mut deepest = function.depth;
        for (&callee, &(depth, loc)) in &uses.calls {
            if let State::Open = self.states[callee] {
                let name = &self.functions[callee].name;
                let error =
                    Diagnostic::at(loc, format!("`{}` is recursive", name.text)).also(name.loc, "declared here");
                return Err(error.help("functions are inlined, so none can lead back to itself; use a loop"));
            }
            if outer + depth <= MAX_NESTING {
                deepest = deepest.max(depth + self.visit(callee, outer + depth)?);
            }
            if outer + deepest.max(depth) > MAX_NESTING {
                return Err(Diagnostic::at(
                    loc,
                    format!("more than {MAX_NESTING} levels of nesting, with calls inlined"),
                ));
            }
        }
        Ok(deepest)
    }
}
