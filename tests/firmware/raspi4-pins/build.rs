//! Links the hypervisor where the Pi's is.

fn main() {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../hypervisor/link.ld");
    println!("cargo::rerun-if-changed={script}");
    println!("cargo::rustc-link-arg-bins=--defsym=LOAD_ADDRESS=0x200000");
    println!("cargo::rustc-link-arg-bins=--defsym=CORES=4");
    println!("cargo::rustc-link-arg-bins=-T{script}");
}
