//! Things that the user should hear of, though they stop nothing.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// For a lock that guards nothing that a panic could leave half done.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Every note so far, and how many of them have been taken.
#[derive(Default)]
pub struct Notes(Mutex<(Vec<String>, usize)>);

impl Notes {
    pub fn add(&self, note: String) {
        let (notes, _) = &mut *lock(&self.0);
        if !notes.contains(&note) {
            notes.push(note);
        }
    }

    /// Adds `start` and `rest` as one note, unless another starts the same way.
    pub fn add_once(&self, start: &str, rest: &str) {
        let (notes, _) = &mut *lock(&self.0);
        if !notes.iter().any(|note| note.starts_with(start)) {
            notes.push(format!("{start}{rest}"));
        }
    }

    pub fn take(&self) -> Vec<String> {
        let (notes, taken) = &mut *lock(&self.0);
        notes[std::mem::replace(taken, notes.len())..].to_vec()
    }
}
