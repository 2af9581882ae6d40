//! Judging the groups of checks that the test guest runs on itself.

use anyhow::{bail, ensure};
use bartizan_harness::Result;

/// How many checks each group has. It is stated here, so that a check which stops running is missed.
fn size_of_group(group: &str) -> Result<usize> {
    Ok(match group {
        "state" => 14,
        "lines" => 13,
        "device" | "psci" => 9,
        "nesting" | "priority" => 8,
        "sgi" | "routing" | "migration" | "psci-options" | "transitions" | "channels" => 6,
        "lent-state" => 5,
        "monitor-calls" | "registers" | "hand-over" => 4,
        "calls" => 3,
        "downloads" | "examples" => 2,
        "storm" | "crowd" | "before-reboot" | "after-reboot" => 1,
        "free-core" | "turns" | "slices" | "half" => 1,
        "masking" | "slice-state" | "samples" => 1,
        _ => bail!("the group `{group}` has no size here"),
    })
}

/// Fails unless what the guest `said` has an `ok` for every check of `group`, and no failure.
pub fn all_passed(group: &str, said: &str) -> Result<()> {
    let passed = said.matches("ok ").count();
    let size = size_of_group(group)?;
    ensure!(
        passed == size && !said.contains("failed "),
        "{passed} checks of `{group}` passed, and it has {size}:\n{said}"
    );
    Ok(())
}

#[test]
fn a_group_passes_only_whole() {
    assert!(all_passed("downloads", "ok first ok second").is_ok());
    for said in [
        "",
        "ok first",
        "ok first failed second",
        "ok first ok second failed third",
    ] {
        assert!(all_passed("downloads", said).is_err(), "{said}");
    }
}
