//! The sizes of a tile's axes.

use crate::Few;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::{Deref, DerefMut};

/// Held inline, because the front end and the passes copy and compare one for nearly every instruction.
#[derive(Clone, Default, Eq)]
pub struct Shape(Few<u32>);

impl Shape {
    pub const SCALAR: Shape = Shape(Few::new_const());
}

impl Deref for Shape {
    type Target = Few<u32>;

    #[inline]
    fn deref(&self) -> &Few<u32> {
        &self.0
    }
}

impl DerefMut for Shape {
    fn deref_mut(&mut self) -> &mut Few<u32> {
        &mut self.0
    }
}

impl AsRef<[u32]> for Shape {
    #[inline]
    fn as_ref(&self) -> &[u32] {
        self
    }
}

impl<T: AsRef<[u32]> + ?Sized> PartialEq<T> for Shape {
    fn eq(&self, other: &T) -> bool {
        self.iter().eq(other.as_ref())
    }
}

impl Hash for Shape {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}

impl From<&[u32]> for Shape {
    fn from(sizes: &[u32]) -> Shape {
        Shape(Few::from_slice(sizes))
    }
}

impl FromIterator<u32> for Shape {
    fn from_iter<I: IntoIterator<Item = u32>>(sizes: I) -> Shape {
        Shape(sizes.into_iter().collect())
    }
}

impl<'a> IntoIterator for &'a Shape {
    type Item = &'a u32;
    type IntoIter = std::slice::Iter<'a, u32>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
