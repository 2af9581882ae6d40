//! A proxy that has a device's keys and none of the real one's scruples: it sends any step.

use std::io::{Read, Write};
use std::net::TcpStream;

use anyhow::{Context, Result};
use bartizan_abi::mailbox::Frame;
use bartizan_abi::update::{Standing, Step};
use bartizan_abi::wire::{Report, Request};
use bartizan_keys::proxy_key::Keys;
use bartizan_link::{Channel, Responder};

/// One session with a monitor.
pub struct Courier {
    stream: TcpStream,
    channel: Channel,
}

fn read(mut stream: &TcpStream) -> Result<Vec<u8>> {
    let mut prefix = [0; 2];
    stream.read_exact(&mut prefix)?;
    let mut bytes = vec![0; Frame::length(prefix).context("no frame has that length")?];
    stream.read_exact(&mut bytes)?;
    Ok(bytes)
}

fn frame(bytes: &[u8]) -> Frame<'_> {
    Frame::new(bytes).expect("its length has been checked")
}

fn write(mut stream: &TcpStream, frame: Frame<'_>) -> Result<()> {
    Ok(stream.write_all(&[&frame.prefix(), frame.bytes()].concat())?)
}

impl Courier {
    /// Answers the monitor whose relay has made this connection.
    pub fn answer(stream: TcpStream, keys: &Keys) -> Result<Self> {
        stream.set_nodelay(true)?;
        let mut out = [0; _];
        let (responder, second) =
            Responder::start(&keys.proxy_secret, [7; _], frame(&read(&stream)?), &mut out)?;
        write(&stream, second)?;
        let (channel, _) = responder.finish(frame(&read(&stream)?))?;
        Ok(Self { stream, channel })
    }

    /// Sends `step`, and waits for the response.
    pub fn send(&mut self, step: Step<'_>) -> Result<Standing> {
        write(
            &self.stream,
            self.channel
                .seal(Request::Update(step).encode(&mut [0; _]), &mut [0; _]),
        )?;
        loop {
            let mut out = [0; _];
            let message = self.channel.open(frame(&read(&self.stream)?), &mut out)?;
            if let Some(Report::Update(standing)) = Report::decode(message) {
                return Ok(standing);
            }
        }
    }
}
