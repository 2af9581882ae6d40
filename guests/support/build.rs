//! Lets the linker find `guest.ld` when it links a guest that depends on this crate.

fn main() {
    println!("cargo::rustc-link-search={}", env!("CARGO_MANIFEST_DIR"));
    println!("cargo::rerun-if-changed=guest.ld");
}
