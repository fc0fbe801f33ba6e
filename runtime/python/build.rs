//! Keeps the C functions of dependencies, such as llguidance's, out of the extension's exports. An engine may load its own copy.

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,--exclude-libs,ALL");
}
