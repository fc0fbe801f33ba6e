//! All tests are in one binary, because each binary links LLVM. No test needs a network, Python or a real model.

mod batching;
mod chats;
mod decoding;
mod download;
mod drafts;
mod families;
mod formats;
mod loading;
mod makers;
mod meter;
mod ranks;
mod reference;
mod running;
mod sampling;
mod speculation;
mod templates;
mod text;
mod tiny;

use tilewright_engine::Error;

/// The result must be bad input, and its message must hold each of `parts`.
#[track_caller]
fn assert_refused<T>(result: Result<T, Error>, parts: &[&str]) {
    let Err(error) = result else { panic!("accepted; expected an error with {parts:?}") };
    assert!(error.is_bad_input(), "not bad input: {error}");
    assert!(parts.iter().all(|part| error.to_string().contains(part)), "expected {parts:?} in: {error}");
}
