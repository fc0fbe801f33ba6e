//! All tests are in one binary, because each binary links LLVM. No test needs a network, Python or a real model.

mod all_reduce;
mod batching;
mod caches;
mod chats;
mod decoding;
mod download;
mod drafts;
mod families;
mod formats;
mod fusion;
mod integers;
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

use tilewright_engine::{Drafting, Error, Hub, Model, ModelFiles};
use tilewright_ops::Op;

/// It is faster than glibc's allocator at compiling kernels.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// The ops that `tune --model` finds from a config alone.
fn model_ops(
    (path, draft): (&str, Option<&Drafting>),
    tp: u32,
    format: Option<&str>,
    tokens: &[u32],
) -> Result<Vec<Op>, Error> {
    let model =
        draft.into_iter().try_fold(Model::dummy(&ModelFiles::locate(path, Hub::from_env())?)?, Model::with_draft)?;
    let model = format.into_iter().try_fold(model, Model::with_format)?;
    if tp == 1 { model } else { model.split(tp as usize)? }.ops(&tilewright_passes::Target::sm_90a(), tokens)
}

/// The result must be bad input, and its message must hold each of `parts`.
#[track_caller]
fn assert_refused<T>(result: Result<T, Error>, parts: &[&str]) {
    let Err(error) = result else { panic!("accepted; expected an error with {parts:?}") };
    assert!(error.is_bad_input(), "not bad input: {error}");
    assert!(parts.iter().all(|part| error.to_string().contains(part)), "expected {parts:?} in: {error}");
}
