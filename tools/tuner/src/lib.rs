//! The autotuner and the benchmark.
