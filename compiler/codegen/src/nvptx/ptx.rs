//! Single PTX instructions. They are inline assembly wherever they need a predicate, which the `nvvm` dialect's
//! operations and LLVM's loads and stores cannot take: a branch around each would stop ptxas from batching them.

use crate::gpu::SHARED;
use crate::mlir::{Builder, Guard, Lane, Predicate, Type, Value};
use tilewright_ir::ReduceOp;

#[derive(Clone, Copy)]
pub struct Ptx<'a>(pub &'a Builder);

pub fn constraint(ty: Type) -> &'static str {
    match ty.lane {
        Lane::Int(1) => "b",
        Lane::Int(16) => "h",
        Lane::F32 => "f",
        Lane::Int(32) | Lane::Pointer(SHARED) => "r",
        _ => "l",
    }
}

/// `{$first, ...}` for `count` operands.
pub fn operand_list(first: usize, count: usize) -> String {
    format!("{{{}}}", (first..first + count).map(|i| format!("${i}")).collect::<Vec<_>>().join(", "))
}

impl Ptx<'_> {
    /// Inline PTX that is ordered with all memory accesses. Its results are `$0` and up, and its operands follow. The
    /// first `tied` operands are tied to the results, as their initial values.
    pub fn asm(self, text: &str, results: &[Type], tied: usize, operands: &[Value]) -> Vec<Value> {
        let outputs = results.iter().map(|&ty| format!("={}", constraint(ty)));
        let input = |(i, value): (usize, &Value)| if i < tied { i.to_string() } else { constraint(value.ty).into() };
        let all: Vec<_> = outputs.chain(operands.iter().enumerate().map(input)).chain(["~{memory}".into()]).collect();
        self.0.asm(text, &all.join(","), operands, results)
    }

    pub fn run(self, text: &str, operands: &[Value]) {
        self.asm(text, &[], 0, operands);
    }

    pub fn run_if(self, guard: Guard, text: &str, operands: &[Value]) {
        match guard {
            Some(guard) => self.run(&format!("@${} {text}", operands.len()), &[operands, &[guard]].concat()),
            None => self.run(text, operands),
        }
    }

    /// Runs `text` with `values` tied to its results, so that no use of them can move above it and no definition of
    /// them below it.
    pub fn pin(self, text: &str, values: &[Value]) -> Vec<Value> {
        self.asm(text, &values.iter().map(|value| value.ty).collect::<Vec<_>>(), values.len(), values)
    }

    pub fn special(self, register: &str) -> Value {
        self.0.value(&format!("nvvm.read.ptx.sreg.{register}"), &[], Type::I32, &[])
    }

    pub fn shuffle(self, mode: &str, value: Value, lane: Value) -> Value {
        let b = self.0;
        let operands = [b.i32(-1), b.bitcast(value, Type::I32), lane, b.i32(31)];
        b.bitcast(b.intrinsic(&format!("llvm.nvvm.shfl.sync.{mode}.i32"), &operands, &[Type::I32])[0], value.ty)
    }

    /// Lane 0's value. This shows ptxas that the whole warp agrees on it, so it can use uniform registers.
    pub fn uniform(self, value: Value) -> Value {
        self.shuffle("idx", value, self.0.i32(0))
    }

    /// The value of the lane whose number differs in the bits of `mask`.
    pub fn butterfly(self, value: Value, mask: u32) -> Value {
        self.shuffle("bfly", value, self.0.i32(mask.cast_signed()))
    }

    /// One `redux.sync` in place of five shuffles. It takes only integers, so a float is mapped to an integer with the
    /// same ordering. A NaN is mapped to the reduction's identity, which maps back to a NaN.
    pub fn reduce_warp(self, op: ReduceOp, value: Value) -> Option<Value> {
        let b = self.0;
        let (name, loser) = match op {
            ReduceOp::Sum if value.ty.is_float() => return None,
            ReduceOp::Sum => ("add", 0),
            ReduceOp::Min => ("min", i32::MAX),
            ReduceOp::Max => ("max", i32::MIN),
        };
        let reduce = |own| b.intrinsic(&format!("llvm.nvvm.redux.sync.{name}"), &[own, b.i32(-1)], &[Type::I32])[0];
        if !value.ty.is_float() {
            return Some(reduce(value));
        }
        let ranked = |bits| b.xor(bits, b.select(b.compare(Predicate::Lt, bits, b.i32(0)), b.i32(i32::MAX), b.i32(0)));
        let own = b.select(b.compare(Predicate::Eq, value, value), ranked(b.bitcast(value, Type::I32)), b.i32(loser));
        Some(b.bitcast(ranked(reduce(own)), value.ty))
    }

    /// A bit for each lane in which the condition holds.
    pub fn ballot(self, condition: Value) -> Value {
        self.0.intrinsic("llvm.nvvm.vote.ballot.sync", &[self.0.i32(-1), condition], &[Type::I32])[0]
    }

    pub fn count_bits(self, word: Value) -> Value {
        self.0.pure_asm("popc.b32 $0, $1;", "=r,r", &[word], &[Type::I32])[0]
    }

    /// The place of a word's highest set bit, or -1 if it has none.
    pub fn highest_bit(self, word: Value) -> Value {
        self.0.pure_asm("bfind.u32 $0, $1;", "=r,r", &[word], &[Type::I32])[0]
    }

    /// True in one lane of the warp, always the same.
    pub fn elect(self) -> Value {
        self.asm("elect.sync _|$0, -1;", &[Type::I1], 0, &[])[0]
    }

    pub fn sync_warp(self) {
        self.run("bar.warp.sync -1;", &[]);
    }

    /// Orders this thread's generic-proxy accesses to shared memory with those of TMA and `wgmma`.
    pub fn fence_async_proxy(self) {
        self.fence_async_proxy_if(None);
    }

    pub fn fence_async_proxy_if(self, guard: Guard) {
        self.run_if(guard, "fence.proxy.async.shared::cta;", &[]);
    }

    /// One thread should initialise all barriers: if lanes have different addresses, each needs its own fence.
    pub fn init_barrier(self, barrier: Value, arrivals: u32) {
        self.run(&format!("mbarrier.init.shared::cta.b64 [$0], {arrivals};"), &[barrier]);
    }

    /// Waits until the mbarrier's phase of that parity is complete. On a fresh barrier, parity 1 counts as complete.
    pub fn await_phase(self, barrier: Value, parity: Value) {
        let text = "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1; \
                    @!done bra again; }";
        self.run(text, &[barrier, parity]);
    }

    /// Whether [`Ptx::await_phase`] would return at once. If so, this orders memory as that would.
    pub fn test_phase(self, barrier: Value, parity: Value) -> Value {
        self.asm("mbarrier.test_wait.parity.shared::cta.b64 $0, [$1], $2;", &[Type::I1], 0, &[barrier, parity])[0]
    }

    /// The address of the same place in the shared memory of another block of the cluster.
    pub fn in_block(self, place: Value, rank: Value) -> Value {
        self.0.pure_asm("mapa.shared::cluster.u32 $0, $1, $2;", "=r,r,r", &[place, rank], &[Type::I32])[0]
    }

    /// Arrives on the mbarrier at the same address in block `rank` of the cluster.
    pub fn arrive_at(self, guard: Guard, barrier: Value, rank: Value) {
        self.run_if(guard, "mbarrier.arrive.shared::cluster.b64 _, [$0];", &[self.in_block(barrier, rank)]);
    }

    /// A hardware approximation on `f32`, such as `ex2.approx.ftz`.
    pub fn approximate(self, name: &str, operands: &[Value]) -> Value {
        let (text, constraints) = if operands.len() == 1 { ("$0, $1", "=f,f") } else { ("$0, $1, $2", "=f,f,f") };
        self.0.pure_asm(&format!("{name}.f32 {text};"), constraints, operands, &[Type::F32])[0]
    }

    /// Reads `count` consecutive elements in one access, or returns zeros where the guard fails.
    pub fn load(self, guard: Guard, element: Type, count: u32, pointer: Value) -> Vec<Value> {
        let Some(guard) = guard else {
            let vector = self.0.load(element.vector(count), pointer, Access::of(element, count).bytes);
            return (0..count).map(|lane| self.0.extract(vector, lane)).collect();
        };
        self.load_as(&format!("ld.{}", space(pointer)), guard, element, count, pointer)
    }

    /// As [`Ptx::load`], by an instruction such as `ld.global.cg`.
    pub fn load_as(self, name: &str, guard: Value, element: Type, count: u32, pointer: Value) -> Vec<Value> {
        let (b, Access { bytes, register, words: n, form }) = (self.0, Access::of(element, count));
        let text = format!("@${} {name}.{form} {}, [${}];", 2 * n + 1, operand_list(0, n), 2 * n);
        let operands = [vec![b.zero(register); n], vec![pointer, guard]].concat();
        let words = b.pack(&self.asm(&text, &vec![register; n], n, &operands));
        let vector = b.bitcast(if bytes == 1 { b.trunc(words, Type::I8) } else { words }, element.vector(count));
        (0..count).map(|lane| b.extract(vector, lane)).collect()
    }

    /// Writes consecutive elements in one access.
    pub fn store(self, guard: Guard, values: &[Value], pointer: Value) {
        let (b, access) = (self.0, Access::of(values[0].ty, values.len() as u32));
        if guard.is_none() {
            return b.store(b.pack(values), pointer, access.bytes);
        }
        let words = match access.bytes {
            1 => vec![b.zext(values[0], Type::I16)],
            _ => b.words(values, access.register),
        };
        let text = format!("st.{}.{} [$0], {};", space(pointer), access.form, operand_list(1, access.words));
        self.run_if(guard, &text, &[&[pointer], &words[..]].concat());
    }
}

fn space(pointer: Value) -> &'static str {
    if pointer.ty == Type::pointer(SHARED) { "shared" } else { "global" }
}

/// How PTX spells an access of 1 to 16 bytes.
struct Access {
    bytes: u32,
    register: Type,
    words: usize,
    form: &'static str,
}

impl Access {
    fn of(element: Type, count: u32) -> Access {
        let bytes = element.lane_bits() / 8 * count;
        let (register, words, form) = match bytes {
            1 => (Type::I16, 1, "u8"),
            2 => (Type::I16, 1, "b16"),
            4 => (Type::I32, 1, "b32"),
            8 => (Type::I32, 2, "v2.b32"),
            _ => (Type::I32, 4, "v4.b32"),
        };
        Access { bytes, register, words, form }
    }
}
