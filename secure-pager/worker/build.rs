//! Links either build of the worker, straight into a flat binary.

fn main() {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../worker/worker.ld");
    println!("cargo::rerun-if-changed={script}");
    println!("cargo::rustc-link-arg-bins=-T{script}");
    println!("cargo::rustc-link-arg-bins=--oformat=binary");
}
