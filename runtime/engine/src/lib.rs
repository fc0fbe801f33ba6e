//! Checkpoints, the decoder and text generation.
