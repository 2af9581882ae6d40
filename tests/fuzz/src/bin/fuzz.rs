//! Gives libFuzzer's inputs to the target that `$BARTIZAN_FUZZ_TARGET` names.

#![no_main]

use std::sync::LazyLock;

use bartizan_fuzz::{TARGETS, Target};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = std::env::var("BARTIZAN_FUZZ_TARGET").expect("a target is named");
    let target = TARGETS.iter().find(|target| target.name == name);
    target.expect("the target exists")
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| (TARGET.run)(input));
