//! Machine code through MLIR and LLVM.
