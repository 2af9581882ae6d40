//! Links the guest as `bartizan-guest` asks, straight into an arm64 `Image`.

fn main() {
    let arguments = "-Tguest.ld -pie -znotext -znorelro --oformat=binary";
    for argument in arguments.split(' ') {
        println!("cargo::rustc-link-arg-bins={argument}");
    }
    println!("cargo::rerun-if-changed=build.rs");
}
