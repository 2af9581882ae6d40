//! How a command's exit status reaches the host, over the console that also carries its output.
//!
//! The status ends a line, as `[agent] exit TAG STATUS.` The host derives the tag from a hash of
//! the command, so a command does not print it by accident. The full stop shows that the number
//! is whole.

/// How many times the line is printed. Domains share the console, and another's line may cut one
/// copy in two.
const COPIES: usize = 3;

fn opening(tag: &str) -> String {
    format!("[agent] exit {tag} ")
}

/// What the agent prints when the command has ended.
pub fn report(tag: &str, status: u8) -> String {
    format!("{}{status}.\n", opening(tag)).repeat(COPIES)
}

/// If a console line ends in a report, returns the output that came before it, and the status.
pub fn find<'a>(tag: &str, line: &'a [u8]) -> Option<(&'a [u8], u8)> {
    let line = line.trim_ascii_end().strip_suffix(b".")?;
    let digits = line.iter().rev().take_while(|b| b.is_ascii_digit()).count();
    let (rest, number) = line.split_at(line.len() - digits);
    let output = rest.strip_suffix(opening(tag).as_bytes())?;
    Some((output, str::from_utf8(number).ok()?.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_status_is_found_on_every_line_of_its_report() {
        for status in 0..=u8::MAX {
            for line in report("ab", status).lines() {
                assert_eq!(find("ab", line.as_bytes()), Some((&b""[..], status)));
            }
        }
    }

    #[test]
    fn unterminated_output_is_kept() {
        let line = b"\xff 12[agent] exit ab 7.\r\n";
        assert_eq!(find("ab", line), Some((&b"\xff 12"[..], 7)));
    }

    #[test]
    fn a_line_cut_short_gives_no_status() {
        let line = b"[agent] exit ab 127.";
        for length in 0..line.len() {
            assert_eq!(find("ab", &line[..length]), None);
        }
    }

    #[test]
    fn lookalikes_give_no_status() {
        assert_eq!(find("ab", b"[agent] exit cd 0."), None);
        assert_eq!(find("ab", b"[agent] exit ab 256."), None);
        assert_eq!(find("ab", b"[agent] exit ab ."), None);
    }
}
