//! The conformance suite and its float64 references.
