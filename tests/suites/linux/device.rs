//! The system that the suites share, and the ways in which they probe its gate.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::ops::{Deref, DerefMut};

use anyhow::Context;
use bartizan_emulator::network::{GATEWAY, HOST, Packet};
use bartizan_fetch::linux::Kernel;
use bartizan_harness::{Boot, Machine, Result, UNUSED_CALL, kernel_symbol};
use bartizan_initramfs::RELAY_PID_PATH;

/// The monitor's physical core.
pub const MONITOR_CORE: u32 = 3;

/// The Ethernet address that QEMU's user network gives [`GATEWAY`].
const GATEWAY_MAC: &str = "52:55:0a:00:02:02";
/// The number of [`UNUSED_CALL`].
const UNUSED_NUMBER: u64 = 89;

/// What differs between the tests' systems.
#[derive(Clone, Copy)]
pub struct Setup {
    pub board: &'static str,
    pub gic: u32,
    /// The series of Debian's kernel.
    pub kernel: &'static str,
    /// The seconds of silence that shut the gate.
    pub timeout: u32,
    /// Further keys for Linux's table.
    pub base: &'static str,
    /// Keys that take the place of the monitor's core.
    pub schedule: Option<&'static str>,
}

/// For tests in which silence plays no part, however busy the host is.
pub const LONG_TIMEOUTS: Setup = Setup {
    board: "qemu-virt",
    gic: 2,
    kernel: "6.1",
    timeout: 120,
    base: "",
    schedule: None,
};

/// For tests that wait for silence to be noticed.
pub const SHORT_TIMEOUTS: Setup = Setup {
    timeout: 8,
    ..LONG_TIMEOUTS
};

/// As [`LONG_TIMEOUTS`], with the other interrupt controller.
pub const GICV3: Setup = Setup {
    gic: 3,
    ..LONG_TIMEOUTS
};

impl Setup {
    /// Linux on three cores, as a system file's table.
    pub fn linux(self) -> String {
        let Self { kernel, base, .. } = self;
        format!(
            r#"
            [domain.linux]
            role = "base"
            kernel = "debian:{kernel}"
            memory = "256MiB"
            cores = [0, 1, 2]
            {base}
            "#
        )
    }

    /// The monitor, as a system file's table.
    pub fn monitor() -> String {
        format!(
            r#"
            [monitor.kernel]
            payload = "kernel-integrity"
            watch = "linux"
            core = {MONITOR_CORE}
            "#
        )
    }

    /// Boots, and waits until traffic passes.
    pub fn admitted(self) -> Result<Device> {
        self.admitted_with(|boot| boot)
    }

    /// As [`admitted`](Self::admitted), with changes.
    pub fn admitted_with(self, change: impl FnOnce(Boot) -> Boot) -> Result<Device> {
        let mut device = self.start(change)?;
        device.expect_admitted()?;
        Ok(device)
    }

    /// Boots, and waits for nothing.
    pub fn start(self, change: impl FnOnce(Boot) -> Boot) -> Result<Device> {
        let server = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        server.set_nonblocking(true)?;
        let port = server.local_addr()?.port();
        let dedicated = format!("core = {MONITOR_CORE}");
        // At the default period, sweeps would take most of the host's time.
        let unhurried = format!("{dedicated}\nperiod = '2s'");
        let monitor = Self::monitor().replace(&dedicated, self.schedule.unwrap_or(&unhurried));
        let boot = Boot::new(&(self.linux() + &monitor))
            .board(self.board)
            .gic(self.gic)
            .proxy([format!("--timeout={}s", self.timeout)])
            .proxy(["--max-check-age=120s"])
            .options(|options| {
                options.network.capture = true;
                options.network.host_ports.push(port);
            });
        Ok(Device {
            machine: change(boot).start()?,
            setup: self,
            server,
            probes: 0,
        })
    }
}

/// A running system, with a TCP server beyond its gate.
pub struct Device {
    machine: Machine,
    setup: Setup,
    server: TcpListener,
    probes: u8,
}

impl Device {
    /// Waits until the proxy's latest verdict is `word`, and returns that line.
    pub fn verdict(&mut self, word: &str) -> Result<String> {
        const VERDICTS: [&str; 4] = ["waiting", "admitted", "unreachable", "quarantined"];
        let line = self.wait_until(&format!("the verdict `{word}`"), |transcript| {
            let mut lines = transcript.proxy().lines().rev();
            let latest = lines.find(|line| VERDICTS.iter().any(|v| line.starts_with(v)))?;
            // A quarantine is final, so there is no use in waiting on.
            (latest.starts_with(word) || latest.starts_with("quarantined")).then(|| latest.into())
        });
        let line: String = line?;
        assert!(line.starts_with(word), "expected `{word}`, got `{line}`");
        Ok(line)
    }

    /// Waits for admission, and checks that traffic passes.
    pub fn expect_admitted(&mut self) -> Result<()> {
        self.verdict("admitted")?;
        self.assert_traffic_passes()
    }

    /// Waits for the verdict `word`, checks that nothing passes, and returns the proxy's line.
    pub fn expect_cut_off(&mut self, word: &str) -> Result<String> {
        let line = self.verdict(word)?;
        self.assert_nothing_passes()?;
        Ok(line)
    }

    /// Waits for a quarantine that names `cause` and `address`, and checks that nothing passes.
    pub fn expect_finding(&mut self, cause: impl std::fmt::Display, address: u64) -> Result<()> {
        let expected = format!("quarantined: {cause}, address {address:#x}");
        let line = self.expect_cut_off("quarantined")?;
        assert_eq!(line.split(" (").next(), Some(expected.as_str()), "{line}");
        Ok(())
    }

    /// Replaces the proxy with one that remembers nothing.
    pub fn replace_proxy(&mut self) -> Result<()> {
        let from = self.proxy_log().len();
        self.restart_proxy()?;
        self.wait_until("a new proxy", |transcript| {
            transcript.proxy()[from..].contains("waiting").then_some(())
        })
    }

    /// Ends the relay that init started, so that it stays away, and waits until the mailbox is free.
    pub fn kill_relay(&mut self) -> Result<()> {
        self.run(&format!(
            "p=$(cat {RELAY_PID_PATH}) && kill $p && while [ -e /proc/$p ]; do usleep 10000; done"
        ))
        .map(drop)
    }

    /// Every frame that has been beyond the gate.
    pub fn captured(&self) -> Result<Vec<Packet>> {
        self.session().network().context("no network")?.captured()
    }

    /// The frames from Linux that only an open gate passes.
    pub fn escaped(&self) -> Result<Vec<Packet>> {
        let mut packets = self.captured()?;
        packets.retain(|packet| packet.is_from_device() && !packet.is_dhcp());
        Ok(packets)
    }

    /// Checks that a ping reaches the uplink and that its answer comes back.
    pub fn assert_traffic_passes(&mut self) -> Result<()> {
        self.prepare_probe()?;
        assert_eq!(self.probe(60)?, (true, true), "(got out, was answered)");
        Ok(())
    }

    /// Checks that Linux can send, and that neither that nor anything else reaches the uplink.
    pub fn assert_nothing_passes(&mut self) -> Result<()> {
        self.prepare_probe()?;
        let before = self.escaped()?.len();
        assert_eq!(self.probe(1)?, (false, false), "(got out, was answered)");
        assert_eq!(self.escaped()?[before..], [], "frames passed a shut gate");
        Ok(())
    }

    /// Waits for a lease, and takes ARP out of the picture so that a probe really leaves Linux.
    fn prepare_probe(&mut self) -> Result<()> {
        self.run(&format!(
            "until ip route get {GATEWAY} >/dev/null 2>&1; do usleep 50000; done; \
             arp -s {GATEWAY} {GATEWAY_MAC}"
        ))
        .map(drop)
    }

    /// Sends one ping unlike any other. Returns whether it got out, and whether it was answered.
    fn probe(&mut self, seconds: u32) -> Result<(bool, bool)> {
        self.probes += 1;
        let mark = 0xA0 + self.probes;
        let ping = self.shell(&format!("ping -c 1 -W {seconds} -p {mark:x} {GATEWAY}"))?;
        assert!(ping.text.contains("1 packets transmitted"), "{ping:?}");
        let marked = |packet: &Packet| packet.bytes.ends_with(&[mark; 32]);
        Ok((self.escaped()?.iter().any(marked), ping.status == 0))
    }

    /// The shell command that connects to the server.
    pub fn netcat(&self) -> Result<String> {
        Ok(format!("nc {HOST} {}", self.server.local_addr()?.port()))
    }

    /// Waits for Linux to connect to the server.
    pub fn accept(&mut self) -> Result<TcpStream> {
        let server = &self.server;
        let (stream, _) = self.machine.wait_until("a connection", |_| {
            let accepted = server.accept();
            let waiting = matches!(&accepted, Err(error) if error.kind() == ErrorKind::WouldBlock);
            (!waiting).then_some(accepted)
        })??;
        stream.set_nonblocking(false)?;
        stream.set_read_timeout(Some(self.timeout))?;
        Ok(stream)
    }

    /// The physical address of a byte of code that never runs.
    pub fn unused_code(&self) -> Result<u64> {
        Ok(self.symbol(UNUSED_CALL)? + 13)
    }

    /// The physical address of a byte in the system-call table that is never read.
    pub fn unused_table_entry(&self) -> Result<u64> {
        Ok(self.symbol("sys_call_table")? + 8 * UNUSED_NUMBER + 1)
    }

    fn symbol(&self, name: &str) -> Result<u64> {
        kernel_symbol(self.image(), &Kernel::debian(self.setup.kernel)?, name)
    }
}

impl Deref for Device {
    type Target = Machine;

    fn deref(&self) -> &Machine {
        &self.machine
    }
}

impl DerefMut for Device {
    fn deref_mut(&mut self) -> &mut Machine {
        &mut self.machine
    }
}
