//! Links the hypervisor where QEMU loads an arm64 Image: 2 MiB into RAM.

fn main() {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../hypervisor/link.ld");
    println!("cargo::rerun-if-changed={script}");
    println!("cargo::rustc-link-arg-bins=--defsym=LOAD_ADDRESS=0x40200000");
    println!("cargo::rustc-link-arg-bins=--defsym=CORES=8");
    println!("cargo::rustc-link-arg-bins=-T{script}");
}
