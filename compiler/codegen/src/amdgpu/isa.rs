//! The [`Isa`] of AMD's GPUs.

use super::copies::APART_FROM_COPIES;
use super::generation::Generation;
use super::interleave::Kind;
use crate::gpu::{Approximation, Block, Fragment, Isa, PartitionEmitter, Registers, Source, WordPlace};
use crate::mlir::{Attributes, Builder, Guard, Lane, Predicate, Type, Value};
use std::cell::RefCell;
use std::collections::HashMap;
use tilewright_ir::{self as ir, Buffer, Engine, InstData, Op};
use tilewright_passes::{Numbers, Param};

pub struct Amd {
    pub generation: Generation,
    /// Where an access that is out of bounds reads, if no descriptor checks it.
    pub zeros: Value,
}

#[derive(Default)]
pub struct State {
    /// For each buffer, the number of asynchronous copies that every warp is guaranteed to issue for one slot.
    pub copies: RefCell<HashMap<Buffer, u32>>,
    /// The instructions that the next `Interleave` orders.
    pub issued: RefCell<Vec<Kind>>,
}

pub fn first_lane(b: &Builder, value: Value) -> Value {
    b.intrinsic("llvm.amdgcn.readfirstlane", &[value], &[value.ty])[0]
}

/// The integer type that moves `count` consecutive elements in one access.
pub fn carrier(element: Type, count: u32) -> Type {
    match element.lane_bits() * count {
        bits @ ..32 => Type { lane: Lane::Int(bits as u8), lanes: 1 },
        bits => Type::I32.vector(bits / 32),
    }
}

/// Packs values into their [`carrier`] word by word, because LLVM would scalarise a long vector of bytes.
pub fn carry(b: &Builder, values: &[Value]) -> Value {
    b.pack(&b.words(values, carrier(values[0].ty, values.len() as u32).element()))
}

pub fn uncarry(b: &Builder, carried: Value, element: Type) -> Registers {
    if element == Type::I64 {
        return b.words(&b.unpack(carried), element);
    }
    b.unpack(carried).into_iter().flat_map(|word| b.elements(word, element)).collect()
}

pub fn bytes_of(ty: Type) -> u32 {
    ty.lane_bits() * ty.lanes / 8
}

impl Isa for Amd {
    type State = State;
    const STACK: u8 = 5;
    const DEVICE_SCOPE: Attributes<'static> = &[("syncscope", "\"agent\"")];

    fn start_partition(_: &Block<Self>) -> State {
        State::default()
    }

    fn instruction(e: &PartitionEmitter<Self>, inst: &InstData) -> Option<Registers> {
        let results = &inst.results;
        match &inst.op {
            Op::BlockId => return Some(vec![e.b.value("rocdl.workgroup.id.x", &[], Type::I32, &[])]),
            Op::BlockCount => return Some(vec![e.param(&Param::Blocks)]),
            Op::Load(view) => return Some(e.load(view, results[0])),
            Op::Cast(value) => {
                let casts =
                    [PartitionEmitter::narrow_to_fp8, PartitionEmitter::through_e4m3, PartitionEmitter::widen_eights];
                return casts.into_iter().find_map(|cast| cast(e, *value, results[0]));
            }
            Op::Store(view, value) => e.store(view, *value),
            Op::SharedLoad(slot) => return e.read_dealt_bytes(*slot, results[0]),
            Op::Copy { from, to, engine: Engine::Tdm } => e.tdm_copy(from, *to),
            Op::Copy { from, to, .. } => e.copy(from, *to),
            Op::For { .. } => {
                e.state.issued.take();
                return None;
            }
            Op::Interleave => e.interleave(),
            Op::TakeTurn => e.set_priority(1),
            Op::PassTurn => e.set_priority(0),
            Op::Stagger => e.lone_barrier(true),
            Op::Unstagger => e.lone_barrier(false),
            Op::Wait(_) | Op::Release(_) => {
                e.hold_in_place(&inst.op);
                return None;
            }
            Op::Barrier => e.full_barrier(),
            Op::PipelineBarrier { pipeline, pending } => {
                pending.iter().for_each(|&pending| e.await_copies(*pipeline, pending));
                e.shared_barrier();
            }
            _ => return None,
        }
        Some(vec![])
    }

    fn end_block(e: &PartitionEmitter<Self>, live: &[Value]) {
        e.compute_here(live);
        let zero = || e.b.asm("s_mov_b32 $0, 0", "=s", &[], &[Type::I32])[0];
        e.b.while_loop(&[], |_| e.b.compare(Predicate::Ne, zero(), e.int(0)), |_| Vec::new());
    }

    fn pinned(e: &PartitionEmitter<Self>, value: Value) -> Value {
        e.b.asm("", "=v,0", &[value], &[Type::I32])[0]
    }

    /// Descriptors and the conditions of branches must be in scalar registers.
    fn uniform(e: &PartitionEmitter<Self>, value: Value) -> Value {
        let (b, bits) = (e.b, e.b.to_bits(value));
        b.bitcast(b.trunc(first_lane(b, b.zext(bits, Type::I32)), bits.ty), value.ty)
    }

    fn barrier(e: &PartitionEmitter<Self>) {
        e.shared_barrier();
    }

    fn butterfly(e: &PartitionEmitter<Self>, value: Value, mask: u32) -> Value {
        let (b, bits) = (e.b, e.b.to_bits(value));
        let within_row = |control| vec![b.poison(Type::I32), bits, e.int(control), e.int(15), e.int(15), b.bool(true)];
        let (name, operands) = match mask {
            // DPP does quad permutations and rotations within 16 lanes as part of an ordinary instruction.
            1 => ("update.dpp", within_row(0b10_11_00_01)),
            2 => ("update.dpp", within_row(0b01_00_11_10)),
            8 => ("update.dpp", within_row(0x128)),
            32 => ("ds.bpermute", vec![b.shl(b.xor(e.lane, e.int(mask)), 2), bits]),
            _ => ("ds.swizzle", vec![bits, e.int(mask << 10 | 31)]),
        };
        b.bitcast(e.call(name, &operands, Type::I32), value.ty)
    }

    fn shuffle(e: &PartitionEmitter<Self>, word: Value, lane: Value) -> Value {
        e.call("ds.bpermute", &[e.b.shl(lane, 2), word], Type::I32)
    }

    fn load_global(e: &PartitionEmitter<Self>, guard: Value, count: u32, pointer: Value) -> Registers {
        e.b.unpack(e.b.load(Type::I32.vector(count), e.b.select(guard, pointer, e.isa.zeros), 4 * count))
    }

    fn store_global(e: &PartitionEmitter<Self>, guard: Value, values: &[Value], pointer: Value) {
        let value = carry(e.b, values);
        e.b.when(guard, || e.b.store(value, pointer, bytes_of(value.ty)));
    }

    fn load_shared(e: &PartitionEmitter<Self>, guard: Guard, element: Type, count: u32, pointer: Value) -> Registers {
        let (b, ty) = (e.b, carrier(element, count));
        let alignment = bytes_of(ty).to_string();
        e.note(Kind::SharedRead);
        // Thousands of branches would make LLVM slow, so a lane that is masked off reads scratch memory, which is written only
        // between two barriers.
        let pointer = guard.map_or(pointer, |guard| b.select(guard, pointer, e.scratch(e.int(0))));
        let loaded = b.value("llvm.load", &[pointer], ty, &[("alignment", &alignment), APART_FROM_COPIES]);
        uncarry(b, guard.map_or(loaded, |guard| b.select(guard, loaded, b.zero(ty))), element)
    }

    fn store_shared(e: &PartitionEmitter<Self>, guard: Guard, values: &[Value], pointer: Value) {
        let value = carry(e.b, values);
        e.note(Kind::SharedWrite);
        let attributes = [("alignment", &*bytes_of(value.ty).to_string()), APART_FROM_COPIES];
        e.b.guarded(guard, || drop(e.b.op("llvm.store", &[value, pointer], &[], &attributes)));
    }

    fn nanoseconds(e: &PartitionEmitter<Self>) -> Value {
        e.b.mul_const(
            e.b.intrinsic("llvm.readsteadycounter", &[], &[Type::I64])[0],
            e.isa.generation.tick_nanoseconds().into(),
        )
    }

    fn approximate(e: &PartitionEmitter<Self>, function: Approximation, operands: &[Value]) -> Value {
        let name = match function {
            Approximation::Exp2 => "exp2",
            Approximation::Log2 => "log",
            Approximation::Sqrt => "sqrt",
            Approximation::Rsqrt => "rsq",
            Approximation::Reciprocal => "rcp",
            Approximation::Quotient => return e.b.div(operands[0], operands[1]),
        };
        e.call(name, operands, Type::F32)
    }

    fn widen_e4m3(e: &PartitionEmitter<Self>, word: Value) -> [Value; 4] {
        if !e.isa.generation.converts_e4m3() {
            return e.widen_e4m3_word(word);
        }
        let pairs = [false, true].map(|high| e.call("cvt.pk.f32.fp8", &[word, e.b.bool(high)], Type::F32.vector(2)));
        [0, 1, 2, 3].map(|byte| e.b.extract(pairs[byte / 2], byte as u32 % 2))
    }

    fn dequantize(e: &PartitionEmitter<Self>, parts: [ir::Value; 2], codes: &[Value], scales: &[Value]) -> Registers {
        e.dequantize(parts, codes, scales)
    }

    fn read_operand(e: &PartitionEmitter<Self>, source: &Source, place: WordPlace) -> Vec<(WordPlace, Value)> {
        e.read_run(source, place)
    }

    fn multiply(e: &PartitionEmitter<Self>, numbers: Numbers, operands: [&Fragment; 2], sums: &[Value]) -> Registers {
        e.matrix_instruction(numbers, operands, sums)
    }

    /// LLVM 22 sinks RDNA3's WMMA into a branch that only some lanes take, where the others give it no operands.
    fn keep_converged(e: &PartitionEmitter<Self>, sums: &[Value]) {
        if e.isa.generation == Generation::Rdna3 {
            e.compute_here(sums);
        }
    }
}

impl Block<'_, Amd> {
    /// Gives each value a use that emits nothing, so that its computation is not moved past this place.
    fn compute_here(&self, values: &[Value]) {
        values.iter().for_each(|&value| drop(self.b.asm("", "v", &[value], &[])));
    }

    /// Calls an intrinsic, named without `llvm.amdgcn.`, that has one result.
    pub fn call(&self, name: &str, operands: &[Value], result: Type) -> Value {
        self.b.intrinsic(&format!("llvm.amdgcn.{name}"), operands, &[result])[0]
    }

    /// Calls an intrinsic that has no result.
    pub fn perform(&self, name: &str, operands: &[Value]) {
        self.b.intrinsic(&format!("llvm.amdgcn.{name}"), operands, &[]);
    }
}
