//! Operations: which kernels run, on which scratch memory.
