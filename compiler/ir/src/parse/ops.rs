//! Reads the instructions that have no regions.

use super::Parser;
use crate::fault::Checked;
use crate::{AccessMode, BinaryOp, CompareOp, Engine, Index, MmaPlan, Op, Operand, ReduceOp, Slot, Strip, UnaryOp};
use crate::{AtomicOp, Columns, Role, Tensor, TmemOp, TmemOperand, Value, View};
use std::fmt::Debug;

/// The operation with this printed name.
fn named<T: Copy + Debug>(all: &[T], name: &str) -> Option<T> {
    all.iter().copied().find(|op| format!("{op:?}").to_lowercase() == name)
}

impl Parser<'_> {
    pub(super) fn operation(&mut self, name: &str) -> Checked<Op> {
        Ok(match name {
            "load" => Op::Load(self.view()?),
            "store" => Op::Store(self.view()?, self.after(",")?),
            "atomic_add" => Op::Atomic(self.view()?, self.after(",")?, AtomicOp::Add),
            "atomic_min" => Op::Atomic(self.view()?, self.after(",")?, AtomicOp::Min),
            "atomic_max" => Op::Atomic(self.view()?, self.after(",")?, AtomicOp::Max),
            "atomic_cas" => Op::Atomic(self.view()?, self.after(",")?, AtomicOp::CompareSwap(self.after(",")?)),
            "atomic_signal" => Op::Atomic(self.view()?, self.after(",")?, AtomicOp::Signal),
            "atomic_wait" => Op::Atomic(self.view()?, self.after(",")?, AtomicOp::Wait(self.after(",")?)),
            "store.tma" => {
                let (to, value) = (self.view()?, self.after(",")?);
                self.words.expect("through")?;
                Op::TmaStore { to, value, staging: self.buffer()?, plan: self.plan()? }
            }
            "prefetch" | "prefetch.multicast" => {
                let from = self.view()?;
                self.words.expect("for")?;
                Op::Prefetch { from, buffer: self.buffer()?, multicast: name != "prefetch" }
            }
            "copy.tma" | "copy.multicast" => self.copy(Engine::Tma { multicast: name != "copy.tma" })?,
            "copy.async" => self.copy(Engine::Async)?,
            "copy.tdm" => self.copy(Engine::Tdm)?,
            "copy.threads" => self.copy(Engine::Threads)?,
            "load.shared" => Op::SharedLoad(self.slot()?),
            "store.shared" => {
                Op::SharedStore { value: self.value()?, to: self.words.expect("to").and_then(|()| self.slot())? }
            }
            "load_band" => Op::LoadBand { from: self.slot()?, band: self.words.field("band")?, plan: self.plan()? },
            "load_operand" => {
                let (from, transposed) = (self.slot()?, self.words.accept(".T"));
                let (side, part) =
                    (self.words.field("side")?, self.words.expect("part").and_then(|()| self.words.array())?);
                Op::LoadOperand { from, transposed, side, part, plan: self.plan()? }
            }
            "acquire" => Op::Acquire(self.pipeline()?),
            "are_settled" => Op::AreSettled(self.list(Self::tensor_named)?),
            "await_writers" => Op::AwaitWriters(self.tensor_named()?),
            "reserve" => Op::Reserve(self.pipeline()?),
            "stops_reserving" => Op::StopsReserving { pipeline: self.pipeline()?, bytes: self.words.field("bytes")? },
            "was_reserved" => Op::WasReserved(self.pipeline()?),
            "commit" => Op::Commit(self.pipeline()?),
            "wait" => Op::Wait(self.pipeline()?),
            "peek" => Op::Peek(self.pipeline()?),
            "release" => Op::Release(self.pipeline()?),
            "barrier" if self.words.peek() != "\n" => {
                Op::PipelineBarrier { pipeline: self.pipeline()?, pending: self.words.optional("pending")? }
            }
            _ if let Some(name) = name.strip_prefix("tmem.") => Op::Tmem(self.tmem(name)?),
            "mma" | "mma.scaled" | "mma.strip" => {
                let (a, b) = (self.operand()?, self.words.expect(",").and_then(|()| self.operand())?);
                match name {
                    "mma" => {
                        Op::Mma { a, b, acc: self.after(",")?, scales: self.scales(Self::value)?, plan: self.plan()? }
                    }
                    "mma.strip" => Op::StripMma { a, b, strip: self.strip()?, plan: self.plan()? },
                    _ => Op::ScaledMma { a, b, scale: self.after(",")?, acc: self.after(",")?, plan: self.plan()? },
                }
            }
            _ => {
                let has_operands = !["\n", ":", "pending"].contains(&self.words.peek());
                let operands = if has_operands { self.list(Self::value)? } else { Vec::new() };
                self.on_values(name, operands)?
            }
        })
    }

    /// An instruction whose operands are a plain list.
    fn on_values(&mut self, name: &str, operands: Vec<Value>) -> Checked<Op> {
        use BinaryOp::{Add, And, Div, Max, Min, Mul, Or, Rem, Shl, Shr, Sub, UDiv, URem, Xor};
        use UnaryOp::{Abs, Exp2, Floor, Log2, Neg, Round, Rsqrt, Sqrt, Tf32};
        let unary = named(&[Neg, Abs, Floor, Round, Exp2, Log2, Sqrt, Rsqrt, Tf32], name);
        let binary = named(&[Add, Sub, Mul, Div, Rem, UDiv, URem, Min, Max, And, Or, Xor, Shl, Shr], name);
        let compare = named(&[CompareOp::Eq, CompareOp::Ne, CompareOp::Lt, CompareOp::Le], name);
        let reduce =
            name.strip_prefix("reduce.").and_then(|it| named(&[ReduceOp::Sum, ReduceOp::Min, ReduceOp::Max], it));
        let mut axes = || self.words.expect("axes").and_then(|()| self.words.numbers());
        Ok(match (name, &operands[..]) {
            ("iota", []) => Op::Iota,
            ("block_id", []) => Op::BlockId,
            ("block_count", []) => Op::BlockCount,
            ("await_previous", []) => Op::AwaitPrevious,
            ("launch_dependents", []) => Op::LaunchDependents,
            ("take_turn", []) => Op::TakeTurn,
            ("pass_turn", []) => Op::PassTurn,
            ("stagger", []) => Op::Stagger,
            ("unstagger", []) => Op::Unstagger,
            ("interleave", []) => Op::Interleave,
            ("barrier", []) => Op::Barrier,
            ("cast", &[value]) => Op::Cast(value),
            ("bitcast", &[value]) => Op::Bitcast(value),
            ("halve", &[value]) => Op::Halve(value),
            ("reshape", &[value]) => Op::Reshape(value),
            ("convert", &[value]) => Op::Convert(value),
            ("check_count", &[value]) => Op::CheckCount(value),
            ("break_if", &[value]) => Op::BreakIf(value),
            ("splat", &[value]) => Op::Broadcast { value, axes: Vec::new() },
            ("broadcast", &[value]) => Op::Broadcast { value, axes: axes()? },
            ("transpose", &[value]) => Op::Transpose { value, axes: axes()? },
            ("scan", &[value]) => Op::Scan { value, axis: self.words.field("axis")? },
            ("dequantize", &[codes, scales]) => Op::Dequantize { codes, scales, zeros: None },
            ("dequantize", &[codes, scales, zeros]) => Op::Dequantize { codes, scales, zeros: Some(zeros) },
            ("fma", &[a, b, c]) => Op::Fma(a, b, c),
            ("select", &[condition, a, b]) => Op::Select(condition, a, b),
            ("dot", &[a, b, acc]) => Op::Dot { a, b, acc },
            ("add_strip", &[products, scale, acc]) => {
                Op::AddStrip { products, scale, acc, strip: self.strip()?, plan: self.plan()? }
            }
            ("mma.block_scaled", &[a, b, a_scales, b_scales, acc]) => {
                Op::BlockScaledMma { codes: [a, b], scales: [a_scales, b_scales], acc, plan: self.plan()? }
            }
            ("workspace_sum", &[ref values @ .., slot, part]) => {
                Op::WorkspaceSum { values: values.to_vec(), slot, part, parts: self.words.field("parts")? }
            }
            ("cluster_sum", _) => Op::ClusterSum(operands),
            ("mma_wait", _) => Op::MmaWait { pending: self.words.field("pending")?, values: operands },
            (_, &[value]) if let Some(op) = unary => Op::Unary(op, value),
            (_, &[value]) if let Some(op) = reduce => Op::Reduce { op, value, axis: self.words.field("axis")? },
            (_, &[a, b]) if let Some(op) = binary => Op::Binary(op, a, b),
            (_, &[a, b]) if let Some(op) = compare => Op::Compare(op, a, b),
            _ => return Err(format!("there is no instruction {name:?} with {} operands", operands.len())),
        })
    }

    fn tmem(&mut self, name: &str) -> Checked<TmemOp> {
        Ok(match name {
            "allocate" => TmemOp::Allocate(self.words.field("columns")?),
            "free" => TmemOp::Free,
            "store" => {
                let (value, to) = (self.value()?, self.words.expect("to").and_then(|()| self.columns())?);
                self.words.expect("as")?;
                let role = named(&[Role::Sums, Role::Rows, Role::Scales], self.words.take()?);
                TmemOp::Store { value, to, role: role.ok_or("there is no such role")?, plan: self.plan()? }
            }
            "load" => TmemOp::Load { from: self.columns()?, plan: self.plan()? },
            "mma" => {
                let (operands, scales) = (self.two(Self::tmem_operand)?, self.scales(Self::columns)?);
                let sums = self.words.expect("to").and_then(|()| self.columns())?;
                TmemOp::Mma { operands, scales, sums, adds: self.words.accept("adding"), plan: self.plan()? }
            }
            _ => return Err(format!("tensor memory has no instruction {name:?}")),
        })
    }

    fn columns(&mut self) -> Checked<Columns> {
        let [first, count] = self.words.expect("columns").and_then(|()| self.words.array())?;
        Ok(Columns { first, count })
    }

    fn tmem_operand(&mut self) -> Checked<TmemOperand> {
        if self.words.peek() == "columns" {
            return self.columns().map(TmemOperand::Held);
        }
        Ok(TmemOperand::Shared { slot: self.slot()?, transposed: self.words.accept(".T") })
    }

    fn two<T>(&mut self, read: fn(&mut Self) -> Checked<T>) -> Checked<[T; 2]> {
        Ok([read(self)?, self.words.expect(",").and_then(|()| read(self))?])
    }

    fn scales<T>(&mut self, read: fn(&mut Self) -> Checked<T>) -> Checked<Option<[T; 2]>> {
        self.words.accept("scales").then(|| self.two(read)).transpose()
    }

    fn copy(&mut self, engine: Engine) -> Checked<Op> {
        Ok(Op::Copy { from: self.view()?, to: self.words.expect("to").and_then(|()| self.slot())?, engine })
    }

    fn tensor_named(&mut self) -> Checked<Tensor> {
        let name = self.words.take()?;
        let tensor = self.kernel.tensors.iter().find(|(_, tensor)| tensor.name == name).map(|(tensor, _)| tensor);
        tensor.ok_or_else(|| format!("there is no tensor {name:?}"))
    }

    fn view(&mut self) -> Checked<View> {
        let tensor = self.tensor_named()?;
        let index = self.enclosed(["[", "]"], Self::index)?;
        let only_if = self.words.accept("if").then(|| self.value()).transpose()?;
        let width = self.words.optional("by")?.unwrap_or(1);
        let run = self.words.optional("run")?.unwrap_or(1);
        let [is_paired, is_realigned, evicts_first, is_scattered] =
            ["paired", "realigned", "evict_first", "scattered"].map(|flag| self.words.accept(flag));
        Ok(View {
            tensor,
            index,
            is_paired,
            only_if,
            mode: AccessMode { width, is_realigned, evicts_first, run, is_scattered },
        })
    }

    fn index(&mut self) -> Checked<Index> {
        if let Some(positions) = self.bracketed()? {
            return Ok(Index::Gather(positions));
        }
        let start = self.value()?;
        let Some(len) = self.words.optional("..+")? else { return Ok(Index::At(start)) };
        Ok(Index::Span { start, len, end: self.words.accept("<").then(|| self.value()).transpose()? })
    }

    /// A value in square brackets, if one is next.
    fn bracketed(&mut self) -> Checked<Option<Value>> {
        let value = self.words.accept("[").then(|| self.value()).transpose()?;
        value.map(|value| self.words.expect("]").map(|()| value)).transpose()
    }

    fn slot(&mut self) -> Checked<Slot> {
        Ok(Slot { buffer: self.buffer()?, slot: self.bracketed()? })
    }

    fn operand(&mut self) -> Checked<Operand> {
        if !self.words.peek().starts_with("buffer") {
            return self.value().map(Operand::Registers);
        }
        Ok(Operand::Shared { slot: self.slot()?, transposed: self.words.accept(".T") })
    }

    fn strip(&mut self) -> Checked<Strip> {
        Ok(Strip {
            band: self.words.field("band")?,
            column: self.words.field("column")?,
            set: self.words.field("set")?,
        })
    }

    fn plan(&mut self) -> Checked<MmaPlan> {
        let words = &mut self.words;
        words.expect("(")?;
        let (instruction, rows, columns) = (words.field("#")?, words.numbered("m")?, words.numbered("n")?);
        let [m, n, depth] = words.expect("of").and_then(|()| words.array())?;
        let (groups, swap) = (words.expect("on").and_then(|()| words.array())?, words.accept("swapped"));
        let (run, is_paired) = (words.optional("run")?, words.accept("paired"));
        words.expect(")").map(|()| MmaPlan {
            instruction,
            swap,
            shape: [m, n],
            depth,
            groups,
            rows,
            columns,
            run,
            is_paired,
        })
    }
}
