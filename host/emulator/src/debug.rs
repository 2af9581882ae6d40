//! Shows gdb one domain as if it were the whole machine.
//!
//! QEMU's stub has a thread for each physical core, and its breakpoints are virtual addresses that stop
//! any core at any level. Other domains and the hypervisor have code at the same addresses. So gdb talks
//! to this filter, which lists only the domain's cores, resumes unseen after a stop that is not the
//! domain's, and takes a trap to the hypervisor as part of one step. All else passes through.

mod link;
mod stub;

use std::collections::BTreeSet;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use bartizan_abi::image::Span;

use self::link::{Link, Received};
use self::stub::{Stop, Stub};

/// How often gdb's Ctrl-C gets a look while the machine runs.
const POLL: Duration = Duration::from_millis(20);
/// How many more times to stop the machine, if Ctrl-C finds the hypervisor on the domain's core.
const INTERRUPT_TRIES: u32 = 50;

/// The domain to debug.
pub struct Target {
    /// Its physical cores.
    pub cores: Vec<u8>,
    /// The physical memory of its stage 2, by which a core is known to be running it.
    pub tables: Span,
    /// Its first instruction.
    pub entry: u64,
}

/// A machine that is stopped in a domain.
pub struct Filter {
    stub: Stub,
    /// QEMU's numbers for the domain's cores.
    threads: Vec<u32>,
    stop: Stop,
    /// gdb's breakpoints and watchpoints, as what follows `Z` in its packets.
    traps: BTreeSet<String>,
}

impl Filter {
    /// Runs the machine whose stub is at `socket`, and which has not yet started, up to the domain's entry.
    pub fn at_entry(socket: &Path, target: &Target) -> Result<Self> {
        let stream = UnixStream::connect(socket).context("cannot reach QEMU's gdb stub")?;
        let threads = Vec::from_iter(target.cores.iter().map(|&core| u32::from(core) + 1));
        let mut filter = Self {
            stub: Stub::new(Link::new(stream), target.tables)?,
            stop: Stop::trap(threads[0]),
            threads,
            traps: BTreeSet::new(),
        };
        filter.stop = filter.run_to(&[target.entry], None)?;
        Ok(filter)
    }

    /// Serves gdb, until it leaves or the machine ends.
    pub fn serve(mut self, gdb: UnixStream) -> Result<()> {
        let mut gdb = Link::new(gdb);
        loop {
            let packet = match gdb.receive(None)? {
                Received::Packet(packet) => packet,
                Received::Closed => return Ok(()),
                Received::Interrupt | Received::Nothing => continue,
            };
            match self.answer(&packet, &mut gdb) {
                Ok(reply) => gdb.send(&reply)?,
                Err(error) if error.is::<stub::Ended>() => {
                    // After `kill`, gdb may have gone already.
                    if gdb.send(b"W00").is_ok() {
                        // It has yet to acknowledge that, and then hangs up.
                        gdb.receive(None)?;
                    }
                    return Ok(());
                }
                Err(error) => return Err(error),
            }
        }
    }

    fn answer(&mut self, packet: &[u8], gdb: &mut Link) -> Result<Vec<u8>> {
        let text = String::from_utf8_lossy(packet);
        let reply = match &*text {
            "?" => self.stop.packet(),
            "qC" => format!("QC{:x}", self.stop.thread),
            "qfThreadInfo" => {
                let threads = self.threads.iter().map(|thread| format!("{thread:x}"));
                format!("m{}", Vec::from_iter(threads).join(","))
            }
            "qsThreadInfo" => "l".into(),
            "QStartNoAckMode" => String::new(),
            // To QEMU, any thread is the first core.
            "Hg0" | "Hc0" => self
                .stub
                .request(&format!("{}{:x}", &text[..2], self.stop.thread))?,
            // Without this feature, a thread's number is plain.
            _ if text.starts_with("qSupported") => {
                let features = self
                    .stub
                    .request(&text.replace("multiprocess+", "multiprocess-"))?;
                features.replace("multiprocess+", "multiprocess-")
            }
            _ if text.starts_with("vCont;") || text.starts_with(['c', 'C', 's', 'S']) => {
                self.stop = match stepped_thread(&text, self.stop.thread) {
                    Some(thread) => self.step(thread, gdb)?,
                    None => self.run_to(&[], Some(gdb))?,
                };
                self.stub.select(self.stop.thread)?;
                self.stop.packet()
            }
            _ if text.starts_with(['Z', 'z']) => {
                let reply = self.stub.request(&text)?;
                if let Some(trap) = text.strip_prefix('z') {
                    self.traps.remove(trap);
                } else if reply == "OK" {
                    self.traps.insert(text[1..].to_owned());
                }
                reply
            }
            _ => return self.stub.pass(packet, gdb),
        };
        Ok(reply.into())
    }

    /// Runs every core until the domain comes to one of gdb's traps or to one of `addresses`.
    fn run_to(&mut self, addresses: &[u64], mut gdb: Option<&mut Link>) -> Result<Stop> {
        for address in addresses {
            self.stub.request(&format!("Z1,{address:x},4"))?;
        }
        let stop = loop {
            self.stub.resume()?;
            let stop = loop {
                if let Some(stop) = self.stub.wait(POLL)? {
                    break Some(stop);
                }
                if let Some(gdb) = &mut gdb
                    && !matches!(gdb.receive(Some(Duration::ZERO))?, Received::Nothing)
                {
                    break None;
                }
            };
            match stop {
                Some(stop) if self.stub.is_in_domain(stop.thread)? => break stop,
                Some(stop) => self.stub.step_unseen(stop.thread, &self.traps)?,
                None => break self.interrupt(gdb.expect("it was gdb that asked"))?,
            }
        };
        for address in addresses {
            self.stub.request(&format!("z1,{address:x},4"))?;
        }
        Ok(stop)
    }

    /// Stops the running machine, at a moment when a core is in the domain if there is such a moment.
    fn interrupt(&mut self, gdb: &mut Link) -> Result<Stop> {
        let mut stop = self.stub.interrupt()?;
        for _ in 0..INTERRUPT_TRIES {
            for &thread in &self.threads {
                if self.stub.is_in_domain(thread)? {
                    return Ok(Stop::interrupt(thread));
                }
            }
            if stop.is_trap() {
                self.stub.step_unseen(stop.thread, &self.traps)?;
            }
            self.stub.resume()?;
            stop = match self.stub.wait(POLL)? {
                Some(stop) => stop,
                None => self.stub.interrupt()?,
            };
        }
        let note = "The domain is not running. These are the hypervisor's registers.\n";
        gdb.send(format!("O{}", hex::encode(note)).as_bytes())?;
        Ok(Stop::interrupt(self.threads[0]))
    }

    /// Executes one of the domain's instructions, and whatever the hypervisor does for it.
    fn step(&mut self, thread: u32, gdb: &mut Link) -> Result<Stop> {
        if !self.stub.is_in_domain(thread)? {
            return self.stub.step(thread);
        }
        let pc = self.stub.pc(thread)?;
        let stop = self.stub.step(thread)?;
        if self.stub.is_in_domain(thread)? {
            return Ok(stop);
        }
        // The other cores run meanwhile, since the hypervisor may be waiting for one of them.
        self.run_to(&[pc.wrapping_add(4)], Some(gdb))
    }
}

/// The thread that a packet which resumes the machine has step, if it has any.
fn stepped_thread(packet: &str, current: u32) -> Option<u32> {
    let mut actions = packet.strip_prefix("vCont;").unwrap_or(packet).split(';');
    let step = actions.find(|action| action.starts_with(['s', 'S']))?;
    let named = step
        .split_once(':')
        .and_then(|(_, it)| u32::from_str_radix(it, 16).ok());
    Some(named.unwrap_or(current))
}
