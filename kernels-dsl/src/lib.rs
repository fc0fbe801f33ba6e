//! The tile language and the kernel library.
