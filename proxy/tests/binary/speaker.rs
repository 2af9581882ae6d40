//! A holder of the device's key that says whatever it likes.

use std::io::Write;
use std::net::TcpStream;

use bartizan_abi::mailbox::Frame;
use bartizan_abi::wire::{Introduction, Nonce, Report, Request};
use bartizan_link::{Channel, Initiator};

use crate::rig::{Rig, prefixed, receive};

pub struct Speaker(TcpStream, Channel);

impl Speaker {
    pub fn new(rig: &Rig) -> Self {
        Self::introduced(rig, Introduction::SOLE)
    }

    pub fn introduced(rig: &Rig, introduction: Introduction) -> Self {
        let mut stream = rig.connect();
        let mut out = [0; _];
        let (initiator, first) = Initiator::start(&rig.identity, [9; 32], &mut out).unwrap();
        stream.write_all(&prefixed(first.bytes())).unwrap();
        let answer = receive(&mut stream);
        let answer = Frame::new(&answer).unwrap();
        let (channel, last) = initiator.finish(answer, &introduction, &mut out).unwrap();
        stream.write_all(&prefixed(last.bytes())).unwrap();
        Self(stream, channel)
    }

    /// The next request, still encoded.
    pub fn hear(&mut self) -> Vec<u8> {
        let frame = receive(&mut self.0);
        let mut out = [0; _];
        self.1
            .open(Frame::new(&frame).unwrap(), &mut out)
            .unwrap()
            .to_vec()
    }

    pub fn challenge(&mut self) -> Nonce {
        match Request::decode(&self.hear()) {
            Some(Request::Challenge(nonce)) => nonce,
            other => panic!("{other:?}"),
        }
    }

    pub fn say(&mut self, report: Report) {
        self.say_bytes(report.encode(&mut [0; _]));
    }

    pub fn say_bytes(&mut self, message: &[u8]) {
        let frame = prefixed(self.1.seal(message, &mut [0; _]).bytes());
        self.0.write_all(&frame).unwrap();
    }
}
