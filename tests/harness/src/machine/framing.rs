//! How a command is typed to a shell on the console, and how its output is found there again.
//!
//! Another domain's line can cut the base's output anywhere, so a command's output and status are
//! set off by single control characters, which nothing can cut.

/// What is typed first for each command whose output is wanted.
const OPENING: &str = "true; (printf";
const OUTPUT: char = '\x02';
const STATUS: char = '\x03';
const END: char = '\x04';

/// What to type to run `command`, with its output and its status marked for [`outcome`].
pub(super) fn framed(command: &str) -> String {
    // The end of a background job can interrupt the shell's own write to the terminal, which is then
    // lost, and fails its next built-in command. A subshell has no jobs, and `true` is that next command.
    format!(r"{OPENING} '\2'); {}; (printf '\3%d\4' $?)", typed(command))
}

/// The output and the status of the first command that has ended in `console`, and what follows.
pub(super) fn outcome(console: &str) -> Option<(&str, &str, &str)> {
    let (_, rest) = console.split_once(OUTPUT)?;
    let (output, rest) = rest.split_once(STATUS)?;
    let (status, rest) = rest.split_once(END)?;
    Some((output, status, rest))
}

/// `text`, with `command` on one line in place of the first echo, which is escaped and wrapped.
/// Of what came during the echo, the lines with a tag or a time stay.
pub(super) fn condensed(command: &str, text: &str) -> String {
    let Some((before, rest)) = text.split_once(OPENING) else {
        return text.to_owned();
    };
    let Some((echo, rest)) = rest.split_once(OUTPUT) else {
        return text.to_owned();
    };
    let command = Vec::from_iter(command.split_whitespace()).join(" ");
    let lines = echo.split_inclusive('\n');
    let others = String::from_iter(lines.filter(|line| line.starts_with('[')));
    let rest = rest.replace(&format!("{STATUS}0{END}"), "");
    let rest = rest.replace(STATUS, "(status ").replace(END, ")\n");
    format!("{before}{command}\n{others}{rest}")
}

/// What to type so that `command` gets through the line editor unchanged, however long it is.
pub(super) fn typed(command: &str) -> String {
    const PIECE: usize = 160;
    let is_plain = |byte: u8| matches!(byte, b' '..=b'~') && !b"'\\".contains(&byte);
    let piece = |bytes: &[u8]| -> String {
        let escaped = bytes.iter().map(|&byte| {
            if is_plain(byte) {
                char::from(byte).to_string()
            } else {
                format!("\\0{byte:03o}")
            }
        });
        escaped.collect()
    };
    // Decoding takes a process, which is dear in QEMU.
    let word = if command.len() <= PIECE && command.bytes().all(is_plain) {
        format!("'{command}'")
    } else {
        let pieces: Vec<_> = command.as_bytes().chunks(PIECE).map(piece).collect();
        format!(r#""$(printf %b '{}')""#, pieces.join("'\\\n'"))
    };
    // `command` keeps a syntax error from abandoning the rest of the line.
    format!("command eval {word}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_command_reaches_the_shell_unchanged() {
        let text = "it's\t\\n \"$HOME\" 100% µ1\n".repeat(40);
        let keys = typed(&format!("cat <<'END'\n{text}END"));
        assert!(keys.lines().all(|line| line.len() < 1000));
        assert!(keys.bytes().all(|key| matches!(key, b' '..=b'~' | b'\n')));
        let mut shell = std::process::Command::new("sh");
        let output = bartizan_process::command::output(shell.args(["-c", &keys])).unwrap();
        assert_eq!(output, text);
    }

    #[test]
    fn a_short_command_is_expanded_only_once() {
        let keys = typed(r#"x=1; echo "$x  *" $(echo 2) # 3"#) + "; echo 4";
        let mut shell = std::process::Command::new("sh");
        let output = bartizan_process::command::output(shell.args(["-c", &keys])).unwrap();
        assert_eq!(output, "1  * 2\n4\n");
    }
}
