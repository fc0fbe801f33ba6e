//! The language, through its public interface.

mod library;
