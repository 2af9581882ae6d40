//! What a compromised Linux could do to the heartbeats. Only the tests put this in a guest.
//!
//! `hostile-relay ADDRESS:PORT DIRECTORY` listens for the real relay, and passes its frames to and
//! from the proxy. It is honest until a file named for a trick appears in `DIRECTORY`, and it
//! creates `TRICK.played` there whenever it cheats.
//!
//! A START looks like a challenge, and a STARTED or an END like a reply. So the tricks that name
//! those go by counting, and need a proxy that sends only one challenge on a connection.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use bartizan_abi::mailbox::Frame;
use bartizan_abi::wire::{self, Report, Status};

/// How many frames of each direction belong to the handshake.
const DEVICE_HANDSHAKE: usize = 2;
const PROXY_HANDSHAKE: usize = 1;
/// What AES-GCM adds to a message.
const TAG: usize = 16;

struct Tricks(PathBuf);

impl Tricks {
    /// Whether to play `trick` now.
    fn play(&self, trick: &str) -> bool {
        let path = self.0.join(trick);
        path.exists() && File::create(path.with_extension("played")).is_ok()
    }

    /// Sends an extra copy of `frame` if its `message` is to be replayed. True if it is to be dropped.
    fn mishandle(&self, message: &str, to: &TcpStream, frame: &[u8]) -> io::Result<bool> {
        if self.play(&format!("replay-{message}")) {
            write(to, frame)?;
        }
        Ok(self.play(&format!("drop-{message}")))
    }
}

fn main() -> io::Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [address, directory] = arguments.as_slice() else {
        return Err(io::Error::other("expected ADDRESS:PORT and DIRECTORY"));
    };
    let tricks = Tricks(directory.into());
    for device in TcpListener::bind(address)?.incoming() {
        let device = device?;
        let Ok(proxy) = TcpStream::connect(wire::PROXY) else {
            continue;
        };
        let hang_up = |_: io::Result<()>| {
            for stream in [&device, &proxy] {
                let _ = stream.shutdown(Shutdown::Both);
            }
        };
        thread::scope(|scope| {
            scope.spawn(|| hang_up(challenges(&proxy, &device, &tricks)));
            hang_up(reports(&device, &proxy, &tricks));
        });
    }
    Ok(())
}

fn challenges(proxy: &TcpStream, device: &TcpStream, tricks: &Tricks) -> io::Result<()> {
    for _ in 0..PROXY_HANDSHAKE {
        write(device, &read(proxy)?)?;
    }
    for index in 0.. {
        let mut frame = read(proxy)?;
        if index > 0 {
            if tricks.play("hold-start") {
                println!("holding START");
                while fs::remove_file(tricks.0.join("go")).is_err() {
                    thread::sleep(Duration::from_millis(10));
                }
            }
            if tricks.mishandle("start", device, &frame)? {
                continue;
            }
        }
        if tricks.play("alter-challenge") {
            frame[1] ^= 1;
        }
        write(device, &frame)?;
    }
    Ok(())
}

fn reports(device: &TcpStream, proxy: &TcpStream, tricks: &Tricks) -> io::Result<()> {
    for _ in 0..DEVICE_HANDSHAKE {
        write(proxy, &read(device)?)?;
    }
    // Encryption hides what a frame says, but an alert is the first that is not as long as good news.
    let good_news = Report::Reply([0; _], Status::default());
    let usual_length = good_news.encode(&mut [0; _]).len() + TAG;
    let mut previous = Vec::new();
    let mut has_alerted = false;
    for index in 0.. {
        let mut frame = read(device)?;
        let is_alert = !has_alerted && frame.len() != usual_length;
        has_alerted |= is_alert;
        if index > 0 && !is_alert {
            let message = ["end", "started"][index % 2];
            if message == "end" && tricks.play("hold-start") {
                println!("passing END");
            }
            if tricks.mishandle(message, proxy, &frame)? {
                continue;
            }
        }
        if is_alert {
            // In this order, so that no alert slips between as the first gives way to the second.
            if tricks.play("redial-at-alerts") {
                return Ok(());
            }
            if tricks.play("drop-alerts") {
                continue;
            }
        }
        if tricks.play("alter-reply") {
            frame[1] ^= 1;
        }
        if !previous.is_empty() && tricks.play("replay-reply") {
            frame = previous;
        }
        write(proxy, &frame)?;
        previous = frame;
    }
    Ok(())
}

fn read(mut stream: &TcpStream) -> io::Result<Vec<u8>> {
    let mut prefix = [0; 2];
    stream.read_exact(&mut prefix)?;
    let mut frame = vec![0; Frame::length(prefix).ok_or(io::ErrorKind::InvalidData)?];
    stream.read_exact(&mut frame)?;
    Ok(frame)
}

fn write(mut stream: &TcpStream, bytes: &[u8]) -> io::Result<()> {
    let frame = Frame::new(bytes).ok_or(io::ErrorKind::InvalidData)?;
    stream.write_all(&[&frame.prefix(), frame.bytes()].concat())
}
