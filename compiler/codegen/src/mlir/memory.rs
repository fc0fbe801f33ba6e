//! Pointers and accesses. Offsets and alignments are in bytes.

use super::control::quoted;
use super::{Attributes, Builder, Type, Value};
use melior::ir::Region;

impl Builder {
    /// Declares `bytes` of memory that the launch provides, such as a GPU's dynamic shared memory, and gives its
    /// address. Call it once for each name, inside a function.
    pub fn external_global(&self, name: &str, bytes: u32, align: u32, address_space: u8) -> Value {
        let attributes = [
            ("sym_name", &*quoted(name)),
            ("global_type", &format!("!llvm.array<{bytes} x i8>")),
            ("linkage", "#llvm.linkage<external>"),
            ("alignment", &align.to_string()),
            ("addr_space", &format!("{address_space} : i32")),
        ];
        self.global(&attributes);
        self.address_of(name, address_space)
    }

    /// Defines `bytes` of zeros, which take no room in the binary.
    pub fn zeroed_global(&self, name: &str, bytes: u32) {
        self.global(&[
            ("sym_name", &quoted(name)),
            ("global_type", &format!("!llvm.array<{bytes} x i8>")),
            ("linkage", "#llvm.linkage<internal>"),
            ("alignment", "64"),
            ("value", "#llvm.zero"),
        ]);
    }

    /// Defines a GPU global, zeroed if `is_zero` and otherwise uninitialised, as shared memory must be. Call it once
    /// for each name, inside a function.
    pub fn device_global(&self, name: &str, bytes: u32, address_space: u8, is_zero: bool) -> Value {
        let attributes = [
            ("sym_name", &*quoted(name)),
            ("global_type", &format!("!llvm.array<{bytes} x i8>")),
            ("linkage", "#llvm.linkage<internal>"),
            ("alignment", if is_zero { "16" } else { "1024" }),
            ("addr_space", &format!("{address_space} : i32")),
            ("value", "#llvm.zero"),
        ];
        self.global(&attributes[..attributes.len() - usize::from(!is_zero)]);
        self.address_of(name, address_space)
    }

    fn global(&self, attributes: Attributes) {
        self.at_top_level(|| self.op_with_regions("llvm.mlir.global", &[], &[], attributes, vec![Region::new()]));
    }

    pub fn address_of(&self, global: &str, address_space: u8) -> Value {
        let symbol = format!("@{}", quoted(global));
        self.hoisted("llvm.mlir.addressof", &[], Type::pointer(address_space), &[("global_name", &symbol)])
    }

    /// A stack slot that lasts as long as the function runs.
    pub fn alloca(&self, bytes: u32, align: u32) -> Value {
        self.alloca_in(0, bytes, align)
    }

    pub fn alloca_in(&self, address_space: u8, bytes: u32, align: u32) -> Value {
        let attributes = [("elem_type", &*format!("!llvm.array<{bytes} x i8>")), ("alignment", &align.to_string())];
        self.hoisted("llvm.alloca", &[self.i32(1)], Type::pointer(address_space), &attributes)
    }

    /// `pointer` moved by a signed integer, or by a vector of them. The result need not be in bounds.
    pub fn offset(&self, pointer: Value, bytes: Value) -> Value {
        let attributes = [("elem_type", "i8"), ("rawConstantIndices", "array<i32: -2147483648>")];
        let ty = pointer.ty.vector(pointer.ty.lanes.max(bytes.ty.lanes));
        self.value("llvm.getelementptr", &[pointer, bytes], ty, &attributes)
    }

    pub fn offset_const(&self, pointer: Value, bytes: i64) -> Value {
        if bytes == 0 { pointer } else { self.offset(pointer, self.i64(bytes)) }
    }

    pub fn load(&self, ty: Type, pointer: Value, align: u32) -> Value {
        self.value("llvm.load", &[pointer], ty, &[("alignment", &align.to_string())])
    }

    pub fn store(&self, value: Value, pointer: Value, align: u32) {
        self.op("llvm.store", &[value, pointer], &[], &[("alignment", &align.to_string())]);
    }

    /// Reads the lanes that `mask` has set, and gives zero in the others. `pointer` is the address of a vector, or a
    /// vector of addresses.
    pub fn masked_load(&self, ty: Type, pointer: Value, mask: Value) -> Value {
        if ty.lanes == 1 {
            let load = || vec![self.load(ty, pointer, ty.lane_bits() / 8)];
            return self.if_else(mask, &[ty], load, || vec![self.zero(ty)])[0];
        }
        let name = if pointer.ty.lanes > 1 { "llvm.intr.masked.gather" } else { "llvm.intr.masked.load" };
        let alignment = format!("{} : i32", ty.lane_bits() / 8);
        self.value(name, &[pointer, mask, self.zero(ty)], ty, &[("alignment", &alignment)])
    }

    /// Writes the lanes that `mask` has set. `pointer` is as for [`Builder::masked_load`].
    pub fn masked_store(&self, value: Value, pointer: Value, mask: Value) {
        let align = value.ty.lane_bits() / 8;
        if value.ty.lanes == 1 {
            return self.when(mask, || self.store(value, pointer, align));
        }
        let name = if pointer.ty.lanes > 1 { "llvm.intr.masked.scatter" } else { "llvm.intr.masked.store" };
        self.op(name, &[value, pointer, mask], &[], &[("alignment", &format!("{align} : i32"))]);
    }
}
