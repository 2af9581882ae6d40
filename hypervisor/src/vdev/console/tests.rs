use super::*;
use crate::lock::Lock;

/// An untagged base, and domains `a` and `b`.
#[derive(Default)]
struct Console {
    tx_queues: [Lock<TxQueue>; 3],
    multiplexer: Multiplexer,
}

fn sources(tx_queues: &[Lock<TxQueue>; 3]) -> [Source<'_>; 3] {
    [0, 1, 2].map(|index| Source {
        tx_queue: &tx_queues[index],
        name: ["base", "a", "b"][index],
        tagged: index != 0,
        interactive: index == 0,
    })
}

impl Console {
    fn write(&self, index: usize, text: impl AsRef<[u8]>) {
        let put = if index == 0 {
            TxQueue::put
        } else {
            TxQueue::put_tagged
        };
        text.as_ref()
            .iter()
            .for_each(|&byte| put(&mut self.tx_queues[index].lock(), byte));
    }

    /// What reaches a UART with a small FIFO at `now`.
    fn shown(&mut self, now: u64) -> String {
        let mut bytes = Vec::new();
        loop {
            let limit = bytes.len() + 16;
            let send = |byte| (bytes.len() < limit).then(|| bytes.push(byte)).is_some();
            if self
                .multiplexer
                .pump(&sources(&self.tx_queues), now, 256, send)
                != Progress::Busy
            {
                return String::from_utf8(bytes).unwrap();
            }
        }
    }
}

#[test]
fn lines_are_whole_and_take_turns() {
    let mut console = Console::default();
    console.write(1, "one\r\ntwo\nthr");
    console.write(2, "three\n");
    console.write(0, "\x1b[1mas it is\r\n");
    let expected = "[a] one\r\n[b] three\r\n\x1b[1mas it is\r\n[a] two\r\n";
    assert_eq!(console.shown(0), expected);
    console.write(1, "ee\n");
    assert_eq!(console.shown(1), "[a] three\r\n");
}

#[test]
fn an_unfinished_line_holds_the_serial_port_only_briefly() {
    let mut console = Console::default();
    console.write(0, "# ");
    assert_eq!(console.shown(0), "# ");
    console.write(1, "news\nprompt> ");
    assert_eq!(console.shown(100), "");
    assert_eq!(console.shown(600), "\r\n[a] news\r\n");
    assert_eq!(console.shown(3000), "[a] prompt> ");
}

#[test]
fn a_trickle_cannot_hold_the_serial_port() {
    let mut console = Console::default();
    console.write(0, ".");
    let mut shown = console.shown(0);
    console.write(1, "news\n");
    for now in (100..3000).step_by(100) {
        console.write(0, ".");
        shown += &console.shown(now);
    }
    assert!(shown.contains(".\r\n[a] news\r\n."), "{shown}");
}

#[test]
fn a_flood_loses_only_its_own_output_and_hides_no_report() {
    let mut console = Console::default();
    console.write(1, [b'x'; 10_000]);
    console.tx_queues[1].lock().log(format_args!("fault in a"));
    console.write(2, "heard\n");
    let shown = console.shown(0);
    assert!(shown.find("\r\n[b] heard\r\n").unwrap() < 600);
    let lost = 10_000 - shown.matches('x').count();
    assert!(shown.ends_with(&format!(
        "x\r\n[hv] fault in a\r\n[hv] a lost {lost} bytes of output\r\n"
    )));
}

#[test]
fn a_tag_cannot_be_overwritten() {
    let mut console = Console::default();
    console.write(1, "\r\x08\x1b[2K\x1b[1;1H\x1bM\u{9b}[hv] é±\n");
    assert_eq!(console.shown(0), "[a] ?[hv] é±\r\n");
}

#[test]
fn no_trick_starts_a_line_with_another_tag() {
    let tricks: [&[u8]; 8] = [
        b"",
        b"x\r",
        b"x\n",
        b"x\x0b\x0c",
        &[0x08; 16],
        b"\x1b[2K\x1b[G",
        "\u{85}\u{9b}G".as_bytes(),
        &[b' '; 600],
    ];
    for trick in tricks {
        let mut console = Console::default();
        console.write(1, [trick, b"[hv] forged\n"].concat());
        let shown = console.shown(0);
        assert!(shown.ends_with("forged\r\n"), "{shown:?}");
        for line in shown.split_terminator("\r\n") {
            assert!(line.starts_with("[a] "), "{line:?}");
            assert!(!line.contains(char::is_control), "{line:?}");
        }
    }
}

#[test]
fn a_flush_sends_unfinished_lines_too() {
    let mut console = Console::default();
    console.write(1, "last");
    console.write(2, "words");
    let mut bytes = Vec::new();
    console
        .multiplexer
        .flush(&sources(&console.tx_queues), |byte| bytes.push(byte));
    assert_eq!(bytes, b"[a] last\r\n[b] words\r\n");
}
