//! Lets a payload's own build script name `payload.ld` without a path.

fn main() {
    println!("cargo::rerun-if-changed=payload.ld");
    println!("cargo::rustc-link-search={}", env!("CARGO_MANIFEST_DIR"));
}
