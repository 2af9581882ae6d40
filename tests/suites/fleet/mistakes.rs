//! An operator's mistakes and the events of a host's life, none of which may open a gate.
//!
//! The devices are `cut`, which an operator has quarantined, and `sound`. Both are in report-only
//! mode, so each gate is open whenever nothing but a missing heartbeat would shut it.

use std::collections::BTreeSet;
use std::fs;
use std::net::UdpSocket;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bartizan_fakes::wire::{End, ethernet, ipv4};
use bartizan_harness::namespace::{self, ip, nft, tc};
use bartizan_harness::proxy::{Proxy, TIMEOUT, eventually};
use nix::sys::signal::Signal;

use self::Step::*;
use crate::gates::{DEVICE, PROBE, Way, count, probes};
use crate::tcx;

const PORTS: [&str; 4] = ["cut", "sound", "witness", "uplink"];
const TOP: &str = "[defaults]\nattest = false\nreport_only = true\ntimeout = '1h'\n";
const SOUND: &str = "[device.sound]\nkeys = 'sound.key'\nport = 'sound'\n";
const CUT: &str = "[device.cut]\nkeys = 'cut.key'\nport = 'cut'\n";
const HOST_PORT: u16 = 4009;

const REPLUG: &str = "link delete cut; link add cut type veth peer name cut-end; \
                      link set cut master br0 up; link set cut-end up";

#[derive(Clone, Copy, Debug)]
enum Step {
    Start,
    /// A start that fails with these words.
    Fail(&'static str),
    Stop,
    Kill,
    /// The host loses all that is not on its disk, and the boot unit runs before the ports exist.
    Reboot,
    /// Likewise, but the ports come first, and the firewall is flushed last.
    RebootWithPorts,
    /// Likewise, with no boot unit. Nothing is checked until the next step.
    RebootBare,
    Ip(&'static str),
    Nft(&'static str),
    /// Nothing is checked until the next step.
    Tc(&'static str),
    /// Gives `cut` this entry in the file.
    Entry(&'static str),
    Write(&'static str, &'static str),
    Remove(&'static str),
    Revoke,
    Reload,
    /// A reload that reports these words as an error.
    Complain(&'static str),
    Run(&'static str),
    Log(&'static str),
    /// `status` comes to have these words.
    Status(&'static str),
    /// The gate of `sound` is open.
    Sound,
    /// From here on, the gate of `cut` is to be open, or not.
    Open(bool),
}

struct Host {
    proxy: Proxy,
    is_open: bool,
}

fn marker(round: u8) -> Vec<u8> {
    ethernet(77, 0x88B5, &[round; 46])
}

/// How many kinds of frame cross from `port` to the uplink, from the uplink, and to the host
/// itself.
fn crossing(port: &str) -> Result<[usize; 3]> {
    let [mut device, mut uplink, mut witness] =
        [port, "uplink", "witness"].map(|name| End::interface(&format!("{name}-end")).unwrap());
    let host = UdpSocket::bind(("0.0.0.0", HOST_PORT))?;
    host.set_read_timeout(Some(TIMEOUT))?;
    let to_host = |payload| {
        ethernet(
            5,
            0x0800,
            &ipv4(17, (DEVICE, 1), ([255; 4], HOST_PORT), payload),
        )
    };
    let link_local = [&[0x01, 0x80, 0xC2, 0, 0, 0x0E], &to_host(&[2; 46])[6..]].concat();

    probes(Way::Out)
        .iter()
        .try_for_each(|frame| device.send(frame))?;
    let out = count(&mut witness, &mut uplink, &[], marker)?;

    // What reaches the witness has had its chance to reach the device.
    let mut listener = End::interface(&format!("{port}-end"))?;
    count(&mut uplink, &mut witness, &probes(Way::In), marker)?;
    listener.hurry(Duration::from_millis(1))?;
    let received = std::iter::from_fn(|| listener.receive().ok());
    let inward = received.filter(|frame| frame.ends_with(PROBE)).count();

    device.send(&to_host(&[1; 46]))?;
    device.send(&link_local)?;
    witness.send(&to_host(&[0; 46]))?;
    // The far ends are interfaces of this host too, so it may get a frame more than once.
    let mut reached = BTreeSet::new();
    let mut number = [0];
    while host.recv(&mut number).map(|_| number != [0])? {
        reached.insert(number);
    }
    Ok([out, inward, reached.len()])
}

fn all_frames() -> [usize; 3] {
    [probes(Way::Out).len(), probes(Way::In).len(), 2]
}

impl Host {
    fn new() -> Result<Self> {
        namespace::bridge(&PORTS)?;
        assert_eq!(
            crossing("cut")?,
            all_frames(),
            "the probes would miss a leak"
        );
        let mut proxy = Proxy::new()?;
        proxy.provision("cut")?;
        proxy.provision("sound")?;
        proxy.configure(&format!("{TOP}{SOUND}{CUT}"))?;
        proxy.start()?;
        proxy.run("quarantine cut")?;
        Ok(Self {
            proxy,
            is_open: false,
        })
    }

    fn power_off(&mut self) -> Result<()> {
        self.proxy.kill();
        nft("flush ruleset")?;
        // One request for all of them waits for the kernel only once.
        for link in ["br0", "cut-end", "sound", "witness", "uplink"] {
            ip(&format!("link set {link} group 7"))?;
        }
        ip("link delete group 7")
    }

    /// What the boot unit does. It fails with a file that is wrong, but only after its work.
    fn shut(&self) {
        let _ = self.proxy.run("shut proxy.toml");
    }

    fn take(&mut self, step: Step) -> Result<()> {
        let file = |name: &str| self.proxy.folder().join(name);
        match step {
            Start => self.proxy.start()?,
            Fail(words) => {
                let error = self.proxy.start().err().context("it started")?;
                ensure!(self.proxy.log().concat().contains(words), "{error:#}");
            }
            Stop => assert!(self.proxy.stop(Signal::SIGTERM)?.success()),
            Kill => self.proxy.kill(),
            Reboot => {
                self.power_off()?;
                self.shut();
                namespace::bridge(&PORTS)?;
            }
            RebootWithPorts => {
                self.take(RebootBare)?;
                self.shut();
                nft("flush ruleset")?;
            }
            RebootBare => {
                self.power_off()?;
                namespace::bridge(&PORTS)?;
            }
            Ip(commands) => ip(commands).and_then(|()| namespace::settle())?,
            Nft(script) => drop(nft(script)?),
            Tc(words) => tc(words)?,
            Entry(entry) => self.proxy.configure(&format!("{TOP}{SOUND}{entry}"))?,
            Write(name, text) => fs::write(file(name), text)?,
            Remove(name) => fs::remove_file(file(name))?,
            Revoke => {
                let text = fs::read_to_string(file("cut.key"))?;
                fs::write(file("cut.key"), text + "revoked = 2026-01-01\n")?;
            }
            Reload => drop(self.proxy.run("reload")?),
            Complain(words) => {
                let error = self.proxy.run("reload").err().context("it took the file")?;
                ensure!(format!("{error:#}").contains(words), "{error:#}");
            }
            Run(words) => drop(self.proxy.run(words)?),
            Log(words) => drop(self.proxy.expect(words)?),
            Status(words) => eventually(words, || {
                let status = Vec::from_iter(self.proxy.run("status")?.split_whitespace()).join(" ");
                Ok(status.contains(words).then_some(()))
            })?,
            Sound => {
                self.take(Status("sound waiting open"))?;
                ensure!(
                    crossing("sound")? == all_frames(),
                    "the sound device is cut"
                );
            }
            Open(is_open) => self.is_open = is_open,
        }
        Ok(())
    }

    /// Takes each step, and counts the frames of `cut` after it.
    fn follow(&mut self, steps: &[Step]) -> Result<()> {
        for (number, &step) in steps.iter().enumerate() {
            let context = || format!("at step {number} of {steps:?}");
            self.take(step).with_context(context)?;
            if !self.is_open && !matches!(step, RebootBare | Tc(_) | Open(_)) {
                let crossed = crossing("cut").with_context(context)?;
                ensure!(crossed == [0; 3], "{crossed:?} crossed {}", context());
            }
        }
        ensure!(
            !self.is_open || crossing("cut")? == all_frames(),
            "it is shut after {steps:?}"
        );
        Ok(())
    }
}

/// Runs each row on a host of its own.
fn table(rows: &[&[Step]]) -> Result<()> {
    namespace::test(Proxy::new, || {
        rows.iter().try_for_each(|steps| {
            let mut host = Host::new()?;
            host.follow(steps)?;
            host.power_off()
        })
    })
}

#[test]
fn no_event_on_the_host_opens_a_gate_whether_the_proxy_runs_or_not() -> Result<()> {
    let events = [
        Nft("flush set bridge bartizan guarded"),
        Nft("flush set bridge bartizan filtered"),
        Nft("flush ruleset"),
        Ip("link set cut nomaster"),
        Ip("link set cut master br0"),
        Ip("link set cut down; link set cut name other; link set other up"),
        Ip("link set other down; link set other name cut; link set cut up"),
    ];
    let rows = [Stop, Kill].map(|end| {
        [
            &[end][..],
            &events,
            &[Start, Sound, end, Ip(REPLUG), Start, Sound],
        ]
        .concat()
    });
    let running = [
        &events[..],
        &[
            // It ends with a round, so the rules are back by then.
            Reload,
            Status("cut quarantined shut"),
            Sound,
            Ip(REPLUG),
            Sound,
        ],
    ]
    .concat();
    table(&[&rows[0], &rows[1], &running])
}

#[test]
#[rustfmt::skip]
fn a_running_proxy_puts_back_whatever_is_removed() -> Result<()> {
    table(&[&[
        Nft("flush set bridge bartizan guarded"), Log("nftables rules had been changed"), Ip(REPLUG),
        Status("cut quarantined shut"),
        Tc("qdisc delete dev cut clsact"), Log("the tc filters of cut had been removed"),
        Tc("filter delete dev cut egress"), Log("the tc filters of cut had been removed"),
        Tc("filter add dev cut ingress prio 1 bpf bytecode 1,6_0_0_0 da"), Log("another tc filter comes before"),
        Status("cut quarantined unguarded"), Sound,
    ]])
}

#[test]
#[rustfmt::skip]
fn the_gates_hold_from_the_boot_of_a_host_whose_proxy_cannot_start() -> Result<()> {
    const DAMAGE: Step = Write("state/db", "this is no database, but is long enough to be taken for one");
    table(&[
        &[Reboot, Start, Sound, RebootWithPorts, Start, Sound],
        &[Stop, DAMAGE, Reboot, Fail("database"), RebootBare, Fail("database"), Nft("flush ruleset")],
        &[Entry("[device.cut\n"), Reboot, Fail("TOML"), RebootBare, Fail("TOML")],
        &[Stop, Write("state/db.ports", ""), Entry("[device.cut]\nport = 'cut'\nkeys = \n"), Reboot],
    ])
}

#[test]
#[rustfmt::skip]
fn a_port_that_leaves_the_file_stays_shut_until_it_is_freed() -> Result<()> {
    const VACANT: Step = Status("until `bartizan-proxy free`: cut");
    table(&[
        &[Entry(""), Reload, VACANT, Reboot, Start, VACANT, Sound, RebootWithPorts, RebootBare, Start],
        // The database alone is the whole state.
        &[Entry(""), Stop, Remove("state/db.ports"), RebootBare, Start, VACANT, Reboot],
        &[Entry(""), Stop, Write("state/db.ports", "version = 1\nports = [\"so"), Start, VACANT, Reboot],
        // It got a new name while no proxy ran.
        &[
            Stop, Ip("link set cut down; link set cut name other; link set other up"), Start,
            Status("no interface is called cut"), Status("until `bartizan-proxy free`: other"),
        ],
        &[
            Entry(""), Reload, Open(true), Run("free cut --reason scrapped"),
            Log("the port cut was freed by an operator: scrapped"),
        ],
        &[Entry(""), Reload, Open(true), Run("free cut"), Reboot, Start, Sound],
    ])
}

#[test]
#[rustfmt::skip]
fn revoking_a_device_cuts_it_and_no_other() -> Result<()> {
    let admit = [Open(true), Run("release cut"), Status("cut waiting open")];
    let rows: [&[Step]; _] = [
        &[Revoke, Reload, Open(false), Status("cut disabled shut"), Sound, Reboot, Start, Sound, Status("revoked")],
        &[Remove("cut.key"), Complain("cut.key"), Open(false), Status("cut disabled shut"), Sound],
        // The rest of the file cannot even be read.
        &[Revoke, Entry("]"), Complain("stays in force"), Open(false), Status("cut disabled shut"), Sound],
    ];
    let rows = rows.map(|row| [&admit, row].concat());
    table(&rows.each_ref().map(Vec::as_slice))
}

#[test]
#[rustfmt::skip]
fn a_bad_entry_takes_no_other_device_down() -> Result<()> {
    table(&[
        &[
            Entry("[device.cut]\nkeys = 'cut.key'\nport = 'cut'\ntimeuot = '5s'"),
            Complain("line 16: unknown field `timeuot`"), Sound, Status("cut quarantined shut"),
            Reboot, Start, Sound, Status("cut disabled shut"),
            Entry(CUT), Reload, Status("cut quarantined shut"),
        ],
        &[
            Entry("[device.cut]\nkeys = 'cut.key'\nport = 'cut'\nvlan = 0"),
            Complain("`vlan` must be"), RebootBare, Start, Sound,
            // It clashes with a device that is running, which goes on.
            Entry("[device.cut]\nkeys = 'cut.key'\nport = 'sound'"), Complain("the same port"), Sound,
        ],
    ])
}

#[test]
fn a_table_of_the_hosts_own_firewall_is_not_taken_over() -> Result<()> {
    const FIREWALL: &str = "table inet filter { chain input { type filter hook input priority 0; tcp dport 23 drop; }; }";
    namespace::test(Proxy::new, || {
        let mut host = Host::new()?;
        host.follow(&[RebootBare])?;
        nft(FIREWALL)?;
        let before = nft("list ruleset")?;
        host.proxy
            .configure(&format!("table = 'filter'\n{TOP}{SOUND}{CUT}"))?;
        host.follow(&[Fail("`inet filter` is not a proxy's")])?;
        assert_eq!(nft("list ruleset")?, before);

        // Its own table is still known for its own when little is left of it.
        host.follow(&[
            Entry(CUT),
            Start,
            Stop,
            Nft("flush table inet bartizan; delete set inet bartizan guarded"),
            Start,
            Sound,
        ])
    })
}

#[test]
fn a_port_is_found_by_any_name_and_one_that_cannot_be_guarded_is_named() -> Result<()> {
    const LONG: &str = "the-port-in-the-pump-house";
    namespace::test(Proxy::new, || {
        let host = &mut Host::new()?;
        ip(&format!(
            "link property add dev sound altname {LONG}; link add loose type veth peer name loose-end"
        ))?;
        ip("link add shaped type veth peer name shaped-end")?;
        tc("qdisc add dev shaped ingress")?;
        for (port, is_guarded, problem) in [
            ("cutt", false, "no interface is called cutt"),
            ("br0", false, "br0 is a bridge"),
            ("lo", false, "lo is no Ethernet interface"),
            (LONG, false, "is the same interface as sound"),
            ("shaped", false, "has an `ingress` qdisc"),
            ("loose", true, "loose is in no bridge"),
        ] {
            host.proxy.configure(&format!(
                "{TOP}{SOUND}{}",
                CUT.replace("'cut'", &format!("'{port}'"))
            ))?;
            host.follow(&[Reload, Log(problem), Status(problem), Sound])?;
            let status = host.proxy.json("status cut")?;
            assert!(
                status["guarded"] == is_guarded && status["open"] != is_guarded,
                "{status}"
            );
            assert!(host.proxy.run("events cut")?.contains(problem));
            let (_, metrics) = host.proxy.http("GET /metrics", &host.proxy.bearer()?)?;
            assert!(
                metrics.contains("bartizan_port_problem{device=\"cut\"} 1\n"),
                "{metrics}"
            );
        }
        let vacant = host.proxy.json("status")?["vacant_ports"].clone();
        assert_eq!(
            vacant,
            serde_json::json!(["cut", "shaped"]),
            "a name that never led anywhere is forgotten"
        );
        for (port, refusal) in [(LONG, "is a device's port"), ("uplink", "is not guarded")] {
            let error = host.proxy.run(&format!("free {port}")).unwrap_err();
            assert!(format!("{error:#}").contains(refusal), "{error:#}");
        }

        // By an alternative name, through a rename, and across a replug, its lease follows it.
        host.proxy.configure(&format!(
            "{TOP}{CUT}{}",
            SOUND.replace("'sound'", &format!("'{LONG}'"))
        ))?;
        host.follow(&[Reload, Sound])?;
        host.follow(&[
            Ip("link set cut down; link set cut name other; link set other up"),
            Status("cut is now called other"),
            Open(true),
            Run("release cut"),
            Status("cut waiting open"),
        ])?;
        ip(&REPLUG.replace("delete cut", "delete other"))?;
        eventually("the new interface to open", || {
            Ok((crossing("cut")? == all_frames()).then_some(()))
        })
    })
}

#[test]
fn a_tcx_program_is_named_and_its_port_is_dropped_by_name() -> Result<()> {
    namespace::test(Proxy::new, || {
        let host = &mut Host::new()?;
        for side in [tcx::INGRESS, tcx::EGRESS] {
            let program = tcx::pass_everything("cut", side)?;
            host.take(Log("unguarded: cannot guard cut: a tcx program"))?;
            assert_eq!(crossing("cut")?[..2], [0, 0]);
            drop(program);
            host.follow(&[Log("cut is guarded"), Sound])?;
        }
        Ok(())
    })
}

/// nftables cannot match an alternative name, so only the udev rule's `shut` guards this port.
#[test]
fn a_port_with_an_alternative_name_is_shut_as_it_is_plugged_in() -> Result<()> {
    namespace::test(Proxy::new, || {
        let host = &mut Host::new()?;
        host.follow(&[
            Ip("link property add dev cut altname usb-1"),
            Entry("[device.cut]\nkeys = 'cut.key'\nport = 'usb-1'\n"),
            Reload,
            Open(true),
            Reboot,
            Ip("link property add dev cut altname usb-1"),
            Open(false),
            Run("shut proxy.toml"),
            Start,
            Run("shut proxy.toml"),
            Sound,
        ])?;
        let log = host.proxy.log().concat();
        assert!(!log.contains("are back"), "{log}");
        Ok(())
    })
}
