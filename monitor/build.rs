//! Gives the binary its linker script.

fn main() {
    let package = env!("CARGO_MANIFEST_DIR");
    println!("cargo::rerun-if-changed=runtime.ld");
    println!("cargo::rustc-link-arg-bins=-T{package}/runtime.ld");
}
