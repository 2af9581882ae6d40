//! Links the guest as `bartizan-guest` asks. It stays an ELF file, so its sections can be pinned.

fn main() {
    for argument in ["-Tguest.ld", "-pie", "-znotext", "-znorelro"] {
        println!("cargo::rustc-link-arg-bins={argument}");
    }
    println!("cargo::rerun-if-changed=build.rs");
}
