//! Types and values, as handles that borrow nothing.

use std::fmt;

/// The type of a scalar, or of each lane of a vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Lane {
    /// Of this many bits.
    Int(u8),
    F16,
    Bf16,
    F32,
    /// Into this address space.
    Pointer(u8),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Type {
    pub lane: Lane,
    /// 1 for a scalar: there are no vectors of one lane.
    pub lanes: u32,
}

impl Type {
    pub const I1: Type = Type::scalar(Lane::Int(1));
    pub const I8: Type = Type::scalar(Lane::Int(8));
    pub const I16: Type = Type::scalar(Lane::Int(16));
    pub const I32: Type = Type::scalar(Lane::Int(32));
    pub const I64: Type = Type::scalar(Lane::Int(64));
    pub const F16: Type = Type::scalar(Lane::F16);
    pub const BF16: Type = Type::scalar(Lane::Bf16);
    pub const F32: Type = Type::scalar(Lane::F32);
    pub const PTR: Type = Type::pointer(0);

    const fn scalar(lane: Lane) -> Type {
        Type { lane, lanes: 1 }
    }

    pub const fn pointer(address_space: u8) -> Type {
        Type::scalar(Lane::Pointer(address_space))
    }

    /// The same kind of lane, `lanes` wide.
    pub const fn vector(self, lanes: u32) -> Type {
        Type { lane: self.lane, lanes }
    }

    pub const fn element(self) -> Type {
        self.vector(1)
    }

    pub fn is_float(self) -> bool {
        matches!(self.lane, Lane::F16 | Lane::Bf16 | Lane::F32)
    }

    /// The width of one lane. A pointer counts as 64 bits.
    pub fn lane_bits(self) -> u32 {
        match self.lane {
            Lane::Int(bits) => bits.into(),
            Lane::F16 | Lane::Bf16 => 16,
            Lane::F32 => 32,
            Lane::Pointer(_) => 64,
        }
    }
}

/// As MLIR spells it.
impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.lane {
            _ if self.lanes > 1 => write!(f, "vector<{}x{}>", self.lanes, self.element()),
            Lane::Int(bits) => write!(f, "i{bits}"),
            Lane::F16 => f.write_str("f16"),
            Lane::Bf16 => f.write_str("bf16"),
            Lane::F32 => f.write_str("f32"),
            Lane::Pointer(space) => write!(f, "!llvm.ptr<{space}>"),
        }
    }
}

/// An SSA value of the builder that made it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Value {
    pub(super) number: u32,
    pub ty: Type,
}
