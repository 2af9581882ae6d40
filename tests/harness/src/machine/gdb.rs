//! Reaches memory and registers through QEMU's gdb stub, unknown to the software that is running.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

/// The most bytes of memory that fit in one packet, with room to spare.
const CHUNK: usize = 1024;

/// A connection to the stub.
pub(super) struct Stub {
    stream: BufReader<UnixStream>,
    running: bool,
}

impl Stub {
    /// Takes over a new connection, which has itself stopped the machine.
    pub(super) fn attach(stream: UnixStream, timeout: Duration) -> Result<Self> {
        stream.set_read_timeout(Some(timeout))?;
        let mut stub = Self {
            stream: BufReader::new(stream),
            running: false,
        };
        stub.send("Qqemu.PhyMemMode:1")?;
        // A report of the stop may come first.
        while stub.receive()? != "OK" {}
        Ok(stub)
    }

    /// Stops the machine. The cores in `resume` run again when the result is dropped.
    pub(super) fn pause(&mut self, resume: Vec<u32>) -> Result<Paused<'_>> {
        if std::mem::take(&mut self.running) {
            self.stream.get_mut().write_all(b"\x03")?;
            self.receive()?;
        }
        Ok(Paused { stub: self, resume })
    }

    fn send(&mut self, packet: &str) -> Result<()> {
        let sum = packet.bytes().fold(0, u8::wrapping_add);
        let framed = format!("${packet}#{sum:02x}");
        Ok(self.stream.get_mut().write_all(framed.as_bytes())?)
    }

    fn receive(&mut self) -> Result<String> {
        let mut packet = Vec::new();
        let mut read = || {
            self.stream.skip_until(b'$')?;
            self.stream.read_until(b'#', &mut packet)?;
            self.stream.read_exact(&mut [0; 2])?;
            self.stream.get_mut().write_all(b"+")
        };
        read().context("QEMU's gdb stub did not answer")?;
        packet.pop();
        Ok(String::from_utf8(packet)?)
    }

    fn request(&mut self, packet: &str) -> Result<String> {
        self.send(packet)?;
        let reply = self.receive()?;
        let refused = reply.is_empty() || reply.starts_with('E');
        ensure!(!refused, "QEMU's gdb stub refused {packet:.40}: {reply}");
        Ok(reply)
    }
}

/// Something that stops the machine just before any core does it, by virtual address.
#[derive(Clone, Copy, Debug)]
pub enum Trap {
    /// Executing this instruction.
    Execute(u64),
    /// Reading any of these eight bytes.
    Read(u64),
}

/// A machine whose cores are all stopped. They run again when this is dropped.
pub struct Paused<'a> {
    stub: &'a mut Stub,
    resume: Vec<u32>,
}

impl Paused<'_> {
    /// Reads physical memory.
    pub fn read_memory(&mut self, address: u64, length: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(length);
        while bytes.len() < length {
            let at = address + bytes.len() as u64;
            let count = length - bytes.len();
            let packet = format!("m{at:x},{:x}", count.min(CHUNK));
            bytes.extend(hex::decode(&self.stub.request(&packet)?)?);
        }
        Ok(bytes)
    }

    /// Writes physical memory.
    pub fn write_memory(&mut self, address: u64, bytes: &[u8]) -> Result<()> {
        for (at, chunk) in (address..).step_by(CHUNK).zip(bytes.chunks(CHUNK)) {
            let packet = format!("M{at:x},{:x}:{}", chunk.len(), hex::encode(chunk));
            self.stub.request(&packet)?;
        }
        Ok(())
    }

    /// Reads a physical core's `x0` to `x30`, `sp`, `pc`, `cpsr`, or a system register by QEMU's
    /// name for it, such as `VTTBR_EL2`.
    pub fn register(&mut self, core: u32, name: &str) -> Result<u64> {
        let number = self.select(core, name)?;
        let bytes = hex::decode(&self.stub.request(&format!("p{number:x}"))?)?;
        let append = |value: u64, &byte: &u8| value << 8 | u64::from(byte);
        Ok(bytes.iter().rev().fold(0, append))
    }

    /// Writes a physical core's `x0` to `x30`, `sp`, `pc` or `cpsr`.
    pub fn set_register(&mut self, core: u32, name: &str, value: u64) -> Result<()> {
        let writable = general_register(name).is_some();
        ensure!(writable, "QEMU's gdb stub cannot write {name}");
        let number = self.select(core, name)?;
        let packet = format!("P{number:x}={}", hex::encode(value.to_le_bytes()));
        self.stub.request(&packet).map(drop)
    }

    /// Lets the machine run until it comes to one of `traps`. It does not move if it is at one.
    pub fn run_until(&mut self, traps: &[Trap]) -> Result<()> {
        let describe = |trap: &Trap| match trap {
            Trap::Execute(address) => format!("1,{address:x},4"),
            Trap::Read(address) => format!("3,{address:x},8"),
        };
        for trap in traps {
            self.stub.request(&format!("Z{}", describe(trap)))?;
        }
        self.stub.request(&self.resumption())?;
        for trap in traps {
            self.stub.request(&format!("z{}", describe(trap)))?;
        }
        Ok(())
    }

    /// Whether `core` is at EL2, and not just past a WFI. EL2's addresses are physical.
    pub(super) fn is_at_work_in_hypervisor(&mut self, core: u32) -> Result<bool> {
        const WFI: u32 = 0xD503_207F;
        if self.register(core, "cpsr")? >> 2 & 7 != 2 {
            return Ok(false);
        }
        let previous = self.register(core, "pc")?.wrapping_sub(4);
        Ok(self.read_memory(previous, 4)? != WFI.to_le_bytes())
    }

    /// Keeps `core` stopped when the others run again.
    pub(super) fn leave_stopped(&mut self, core: u32) {
        self.resume.retain(|&other| other != core);
    }

    fn resumption(&self) -> String {
        let action = |&core: &u32| format!(";c:{:x}", thread(core));
        format!("vCont{}", String::from_iter(self.resume.iter().map(action)))
    }

    /// Makes `core` the subject of register requests, and returns the register's number.
    fn select(&mut self, core: u32, name: &str) -> Result<u32> {
        self.stub.request(&format!("Hg{:x}", thread(core)))?;
        if let Some(number) = general_register(name) {
            return Ok(number);
        }
        let mut list = String::new();
        loop {
            let file = "system-registers.xml";
            let at = list.len();
            let packet = format!("qXfer:features:read:{file}:{at:x},{CHUNK:x}");
            let reply = self.stub.request(&packet)?;
            list += &reply[1..];
            if reply.starts_with('l') {
                break;
            }
        }
        let number = || {
            let (_, rest) = list.split_once(&format!(r#"name="{name}""#))?;
            let (_, rest) = rest.split_once(r#"regnum=""#)?;
            rest.split_once('"')?.0.parse().ok()
        };
        number().with_context(|| format!("QEMU has no register called {name}"))
    }
}

impl Drop for Paused<'_> {
    fn drop(&mut self) {
        // If this fails QEMU has gone, which the next wait reports.
        self.stub.running = !self.resume.is_empty() && self.stub.send(&self.resumption()).is_ok();
    }
}

fn thread(core: u32) -> u32 {
    core + 1
}

fn general_register(name: &str) -> Option<u32> {
    match name {
        "sp" => Some(31),
        "pc" => Some(32),
        "cpsr" => Some(33),
        _ => name.strip_prefix('x')?.parse().ok().filter(|&n| n < 31),
    }
}
