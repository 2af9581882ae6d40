//! What the filter asks of QEMU's stub on its own account.

use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::time::Duration;

use anyhow::{Context, Result};
use bartizan_abi::image::Span;

use super::link::{Link, Received};

/// gdb's numbers for two registers, and for two signals.
const PC: u32 = 32;
const PSTATE: u32 = 33;
const SIGINT: &str = "T02";
const SIGTRAP: &str = "T05";

const VTTBR_BADDR: u64 = 0xFFFF_FFFF_FFFE;
const WFI: u32 = 0xD503_207F;

/// The error once QEMU has ended, as it does when the system powers off.
#[derive(Debug)]
pub struct Ended;

impl Display for Ended {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the system has stopped")
    }
}

impl std::error::Error for Ended {}

/// Why the machine stopped.
pub struct Stop {
    pub thread: u32,
    packet: String,
}

impl Stop {
    pub fn trap(thread: u32) -> Self {
        let packet = format!("{SIGTRAP}thread:{thread:x};");
        Self { thread, packet }
    }

    pub fn interrupt(thread: u32) -> Self {
        let packet = format!("{SIGINT}thread:{thread:x};");
        Self { thread, packet }
    }

    fn parse(packet: &[u8]) -> Result<Self> {
        if packet.starts_with(b"W") || packet.starts_with(b"X") {
            return Err(Ended.into());
        }
        let packet = String::from_utf8_lossy(packet).into_owned();
        let thread = (packet.split_once("thread:"))
            .and_then(|(_, rest)| u32::from_str_radix(rest.split_once(';')?.0, 16).ok());
        let thread = thread.with_context(|| format!("QEMU stopped with {packet}"))?;
        Ok(Self { thread, packet })
    }

    pub fn is_trap(&self) -> bool {
        self.packet.starts_with(SIGTRAP)
    }

    pub fn packet(&self) -> String {
        self.packet.clone()
    }
}

pub struct Stub {
    link: Link,
    tables: Span,
    /// QEMU's number for `VTTBR_EL2`.
    vttbr: u32,
}

impl Stub {
    /// For the domain whose stage 2 is in `tables`.
    pub fn new(link: Link, tables: Span) -> Result<Self> {
        let mut stub = Self {
            link,
            tables,
            vttbr: 0,
        };
        let mut list = String::new();
        loop {
            let at = list.len();
            let part = stub.request(&format!(
                "qXfer:features:read:system-registers.xml:{at:x},400"
            ))?;
            list += part.get(1..).unwrap_or_default();
            if !part.starts_with('m') {
                break;
            }
        }
        let number = || {
            let (_, rest) = list.split_once(r#"name="VTTBR_EL2""#)?;
            rest.split_once(r#"regnum=""#)?
                .1
                .split_once('"')?
                .0
                .parse()
                .ok()
        };
        stub.vttbr = number().context("QEMU's gdb stub does not show VTTBR_EL2")?;
        Ok(stub)
    }

    fn send(&mut self, packet: &[u8]) -> Result<()> {
        self.link.send(packet).map_err(|_| Ended.into())
    }

    fn receive(&mut self, timeout: Option<Duration>) -> Result<Option<Vec<u8>>> {
        match self.link.receive(timeout)? {
            Received::Packet(packet) => Ok(Some(packet)),
            Received::Nothing | Received::Interrupt => Ok(None),
            Received::Closed => Err(Ended.into()),
        }
    }

    fn reply(&mut self) -> Result<Vec<u8>> {
        self.receive(None)?
            .context("QEMU's gdb stub did not answer")
    }

    pub fn request(&mut self, packet: &str) -> Result<String> {
        self.send(packet.as_bytes())?;
        Ok(String::from_utf8(self.reply()?)?)
    }

    /// Sends one of gdb's packets and returns the reply. What a `monitor` command prints comes first.
    pub fn pass(&mut self, packet: &[u8], gdb: &mut Link) -> Result<Vec<u8>> {
        self.send(packet)?;
        loop {
            let reply = self.reply()?;
            if !packet.starts_with(b"qRcmd") || !reply.starts_with(b"O") || reply == b"OK" {
                return Ok(reply);
            }
            gdb.send(&reply)?;
        }
    }

    /// Makes `thread` the one whose registers and memory are meant.
    pub fn select(&mut self, thread: u32) -> Result<()> {
        self.request(&format!("Hg{thread:x}")).map(drop)
    }

    fn register(&mut self, number: u32) -> Result<u64> {
        let bytes = hex::decode(self.request(&format!("p{number:x}"))?)?;
        Ok(bytes
            .iter()
            .rev()
            .fold(0, |all, &byte| all << 8 | u64::from(byte)))
    }

    pub fn pc(&mut self, thread: u32) -> Result<u64> {
        self.select(thread)?;
        self.register(PC)
    }

    pub fn is_in_domain(&mut self, thread: u32) -> Result<bool> {
        self.select(thread)?;
        let level = self.register(PSTATE)? >> 2 & 3;
        let stage2 = self.register(self.vttbr)? & VTTBR_BADDR;
        Ok(level < 2 && self.tables.contains(Span::new(stage2, 1)))
    }

    pub fn resume(&mut self) -> Result<()> {
        self.send(b"vCont;c")
    }

    pub fn wait(&mut self, timeout: Duration) -> Result<Option<Stop>> {
        let packet = self.receive(Some(timeout))?;
        packet.map(|packet| Stop::parse(&packet)).transpose()
    }

    pub fn interrupt(&mut self) -> Result<Stop> {
        self.link.interrupt().map_err(|_| Ended)?;
        Stop::parse(&self.reply()?)
    }

    /// Has `thread` alone execute one instruction, even at a breakpoint.
    pub fn step(&mut self, thread: u32) -> Result<Stop> {
        let pc = self.pc(thread)?;
        // Nothing might wake it while the others stand still, and a WFI may always end at once.
        if self.request(&format!("m{pc:x},4"))? == hex::encode(WFI.to_le_bytes()) {
            let next = hex::encode(pc.wrapping_add(4).to_le_bytes());
            self.request(&format!("P{PC:x}={next}"))?;
            return Ok(Stop::trap(thread));
        }
        self.send(format!("vCont;s:{thread:x}").as_bytes())?;
        Stop::parse(&self.reply()?)
    }

    /// Takes `thread` past whichever of `traps` stopped it. A watchpoint would stop a step too.
    pub fn step_unseen(&mut self, thread: u32, traps: &BTreeSet<String>) -> Result<()> {
        let watchpoints = || {
            traps
                .iter()
                .filter(|trap| trap.starts_with(['2', '3', '4']))
        };
        for watchpoint in watchpoints() {
            self.request(&format!("z{watchpoint}"))?;
        }
        self.step(thread)?;
        for watchpoint in watchpoints() {
            self.request(&format!("Z{watchpoint}"))?;
        }
        Ok(())
    }
}
