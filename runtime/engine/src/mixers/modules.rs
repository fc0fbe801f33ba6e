//! The names of a layer's modules in a checkpoint.

pub(crate) struct Modules {
    /// What the names of the layers start with, and what follows a layer's number.
    pub root: &'static str,
    pub suffix: &'static str,
    pub layer: usize,
}

impl Modules {
    pub fn of(&self, name: &str) -> String {
        self.of_layer(self.layer, name)
    }

    pub fn of_layer(&self, layer: usize, name: &str) -> String {
        format!("{}layers.{layer}.{}{name}", self.root, self.suffix)
    }
}
