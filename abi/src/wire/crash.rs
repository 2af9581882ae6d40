//! How Linux says on its console that it cannot go on.
//!
//! To the hypervisor a panic is a reset like any other, so the console is all that tells them apart.
//! Linux can print whatever it likes there. So a crash is news for the operator, and never a finding.

use crate::base::detail::Detail;

const PANIC: &[u8] = b"Kernel panic - not syncing";
/// Closes the panic's line when the kernel repeats it, just before it stops for good.
const HALTED: &[u8] = b" ]---";
/// Among the last lines of every panic on arm64.
const PANIC_END: &[u8] = b"Memory Limit: ";
/// Debian's initramfs resets the machine itself when it finds no root. It says why on the line before.
const INITRAMFS: &[u8] = b" automatically due to panic= boot argument";

/// Boots of the watched domain that have crashed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Crashes {
    /// How many.
    pub count: u32,
    /// What the last of them said.
    pub cause: Detail,
}

/// The cause of a crash, if `line` tells of one. `previous` is the line before it.
pub fn cause(previous: &[u8], line: &[u8]) -> Option<Detail> {
    let line = line.trim_ascii_end();
    if line.ends_with(INITRAMFS) {
        return Some(Detail::from_bytes(previous.trim_ascii()));
    }
    let start = line.windows(PANIC.len()).position(|text| text == PANIC)?;
    let panic = &line[start..];
    Some(Detail::from_bytes(
        panic.strip_suffix(HALTED).unwrap_or(panic),
    ))
}

/// Whether `line` is the last of a kernel that has panicked and will not restart, as with `panic=0`.
pub fn is_halt(line: &[u8]) -> bool {
    line.trim_ascii_end().ends_with(HALTED) && cause(b"", line).is_some()
}

/// The cause of the last crash that `console` tells of. It may have lost its start.
pub fn last_cause(console: &[u8]) -> Option<Detail> {
    let lines = console.rsplit(|&byte| byte == b'\n');
    let previous = lines.clone().skip(1).chain([&b""[..]]);
    let cause = (previous.zip(lines)).find_map(|(previous, line)| cause(previous, line));
    let has_end = console
        .windows(PANIC_END.len())
        .any(|text| text == PANIC_END);
    cause
        .or(has_end
            .then(|| Detail::new("a panic whose report is too long to keep; see the console")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_crash_is_quoted_without_what_surrounds_it() {
        const INIT: &str = "Kernel panic - not syncing: Attempted to kill init!";
        for (console, expected) in [
            (&b"[ 1.5] reboot: Restarting system\r\n"[..], None),
            (
                b"Kernel panic - not syncing: old\n# [ 2.5] Kernel panic - not syncing: \
                  Attempted to kill init!\r\n[ 2.6] Call trace:\r\n",
                Some(INIT),
            ),
            (
                b"---[ end Kernel panic - not syncing: Attempted to kill init! ]---",
                Some(INIT),
            ),
            (
                b"sync+0x18c/0x190\r\n[ 3.5] Memory Limit: none\r\n",
                Some("a panic whose report is too long to keep; see the console"),
            ),
            (
                b"ALERT!  /dev/vdb does not exist.\r\n\
                  Rebooting automatically due to panic= boot argument\r\nreboot\r\n",
                Some("ALERT!  /dev/vdb does not exist."),
            ),
        ] {
            assert_eq!(last_cause(console), expected.map(Detail::new));
        }
    }
}
