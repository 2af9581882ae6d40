//! One suite for both gates. It counts the frames that reach the far side.

use std::os::unix::net::UnixListener;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use bartizan_abi::wire::PROXY;
use bartizan_fakes::device::{FINDING, Running, Simulated};
use bartizan_fakes::wire::{End, arp, ethernet, ipv4, tagged};
use bartizan_harness::namespace;
use bartizan_harness::proxy::{Proxy, TIMEOUT, eventually};
use bartizan_proxy::dataplane::filter::PROXY_MAC;
use nix::sys::signal::Signal;

use crate::DEFAULTS;

pub const DEVICE: [u8; 4] = [10, 0, 0, 5];
const FAR: [u8; 4] = [10, 0, 0, 9];
const CLOCK: ([u8; 4], u16) = ([10, 0, 0, 123], 123);
/// A server whose frames show that those before them have had their chance.
pub const MARKER: ([u8; 4], u16) = ([10, 0, 0, 7], 7);
pub const EXCEPTIONS: &str = "
    [exception.marker]
    address = '10.0.0.7'
    protocol = 'udp'
    port = 7
    rate = 10000
    [exception.clock]
    address = '10.0.0.123'
    protocol = 'udp'
    port = 123
    rate = 5
";
pub const PROBE: &[u8] = b"a probe, padded to the least length of a frame";
const SHORT_LEASE: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, PartialEq)]
pub enum Way {
    Out,
    In,
}

/// UDP or TCP between the device and `server`.
pub fn between(protocol: u8, server: ([u8; 4], u16), way: Way, payload: &[u8]) -> Vec<u8> {
    let own = (DEVICE, 4000);
    let (from, to) = if way == Way::Out {
        (own, server)
    } else {
        (server, own)
    };
    ethernet(way as u8, 0x0800, &ipv4(protocol, from, to, payload))
}

pub fn marker(way: Way, round: u8) -> Vec<u8> {
    between(17, MARKER, way, &[round; 32])
}

/// Frames of every kind, and ones that come close to an exception.
pub fn probes(way: Way) -> Vec<Vec<u8>> {
    let flow = between(6, (FAR, 80), way, PROBE);
    let mut fragment = between(17, CLOCK, way, PROBE);
    // "More fragments", and the checksum to go with it.
    fragment[20] = 0x20;
    fragment[24] -= 0x20;
    let ipv6 = [
        &[0x60, 0, 0, 0, 0, PROBE.len() as u8, 59, 64][..],
        &[0xFE; 32],
        PROBE,
    ]
    .concat();
    vec![
        tagged(&flow, 0),
        tagged(&flow, 7),
        flow,
        fragment,
        ethernet(99, 0x0800, &ipv4(17, ([192, 0, 2, 1], 1), (FAR, 53), PROBE)),
        ethernet(way as u8, 0x86DD, &ipv6),
        ethernet(
            way as u8,
            0x0806,
            &[&arp(way as u8, DEVICE, FAR), PROBE].concat(),
        ),
        ethernet(way as u8, 0x88B5, PROBE),
        between(6, CLOCK, way, PROBE),
        between(17, (CLOCK.0, 124), way, PROBE),
    ]
}

/// Sends `frames`, and returns how many probes came out before two `markers` did.
pub fn count(
    from: &mut End,
    to: &mut End,
    frames: &[Vec<u8>],
    markers: impl Fn(u8) -> Vec<u8>,
) -> Result<usize> {
    frames.iter().try_for_each(|frame| from.send(frame))?;
    let mut count = 0;
    for round in [1, 2] {
        from.send(&markers(round))?;
        loop {
            match to.receive()? {
                frame if frame.ends_with(&[round; 32]) => break,
                frame => count += usize::from(frame.ends_with(PROBE)),
            }
        }
    }
    Ok(count)
}

struct Rig {
    proxy: Proxy,
    is_kernel: bool,
    /// The device's and the uplink's.
    ends: Option<[End; 2]>,
}

impl Rig {
    fn start(&mut self) -> Result<()> {
        self.proxy.start()?;
        let accept = |name: &str| -> Result<End> {
            let path = self.proxy.folder().join(name);
            let listener = UnixListener::bind(&path)?;
            listener.set_nonblocking(true)?;
            let (stream, _) = eventually("the proxy to connect", || Ok(listener.accept().ok()))?;
            stream.set_read_timeout(Some(TIMEOUT))?;
            std::fs::remove_file(path)?;
            Ok(End::Socket(stream))
        };
        self.ends = Some(if self.is_kernel {
            [End::interface("device-end")?, End::interface("uplink-end")?]
        } else {
            [accept("device")?, accept("uplink")?]
        });
        Ok(())
    }

    /// How many of `frames` cross.
    fn crossing(&mut self, way: Way, frames: &[Vec<u8>]) -> Result<usize> {
        let [device, uplink] = self.ends.as_mut().expect("it has started");
        let (from, to) = if way == Way::Out {
            (device, uplink)
        } else {
            (uplink, device)
        };
        count(from, to, frames, |round| marker(way, round))
    }

    #[track_caller]
    fn assert_open(&mut self, is_open: bool) {
        for way in [Way::Out, Way::In] {
            let probes = probes(way);
            assert_eq!(
                self.crossing(way, &probes).unwrap(),
                if is_open { probes.len() } else { 0 }
            );
        }
    }
}

fn suite(is_kernel: bool) -> Result<()> {
    let rig = &mut Rig {
        proxy: Proxy::new()?,
        is_kernel,
        ends: None,
    };
    let identity = rig.proxy.provision("pump")?;
    let port = if is_kernel {
        "port = 'device'"
    } else {
        "sockets = ['device', 'uplink']"
    };
    let file = |timeout| {
        format!(
            "{DEFAULTS}{EXCEPTIONS}[device.pump]\nkeys = 'pump.key'\n{port}\ntimeout = '{timeout:?}'"
        )
    };
    rig.proxy.configure(&file(TIMEOUT))?;
    rig.start()?;
    rig.assert_open(false);
    an_exception_is_rate_limited(rig)?;

    let mut device = rig.proxy.boot(&identity)?;
    rig.proxy.expect("admitted")?;
    rig.assert_open(true);
    nobody_speaks_for_the_proxy(rig)?;
    a_finding_cuts_and_outlasts_the_proxy(rig, &mut device)?;

    rig.proxy.configure(&file(SHORT_LEASE))?;
    rig.proxy.run("reload")?;
    a_frozen_or_killed_proxy_passes_nothing(rig, &mut device)
}

fn an_exception_is_rate_limited(rig: &mut Rig) -> Result<()> {
    for way in [Way::Out, Way::In] {
        let ends = if way == Way::Out {
            [DEVICE, CLOCK.0]
        } else {
            [CLOCK.0, DEVICE]
        };
        let who_has = ethernet(
            way as u8,
            0x0806,
            &[&arp(way as u8, ends[0], ends[1]), PROBE].concat(),
        );
        for frame in [between(17, CLOCK, way, PROBE), who_has] {
            let start = Instant::now();
            let crossed = rig.crossing(way, &vec![frame; 100])?;
            assert!(
                (5..=6 + start.elapsed().as_millis() as usize / 200).contains(&crossed),
                "{crossed}"
            );
        }
    }
    Ok(())
}

/// Even an open gate keeps the proxy's addresses to the device's own link.
fn nobody_speaks_for_the_proxy(rig: &mut Rig) -> Result<()> {
    let address = PROXY.ip().octets();
    let who_has = |from, to| ethernet(1, 0x0806, &[&arp(1, from, to), PROBE].concat());
    let with_mac = |at: usize| {
        let mut frame = ethernet(1, 0x88B5, PROBE);
        frame[at..at + 6].copy_from_slice(&PROXY_MAC.0);
        frame
    };
    assert_eq!(
        rig.crossing(Way::Out, &[with_mac(0), who_has(DEVICE, address)])?,
        0
    );
    let reset = between(6, (address, PROXY.port()), Way::In, PROBE);
    let behind = |tags, frame: &[u8]| (0..tags).fold(frame.to_vec(), |it, _| tagged(&it, 0));
    let forged = [
        with_mac(6),
        who_has(address, DEVICE),
        behind(1, &reset),
        behind(2, &reset),
        behind(3, &reset),
        behind(9, &reset),
        behind(2, &who_has(address, DEVICE)),
        reset,
    ];
    assert_eq!(rig.crossing(Way::In, &forged)?, 0);
    let honest = [2, 3].map(|tags| behind(tags, &between(6, (FAR, 80), Way::In, PROBE)));
    assert_eq!(rig.crossing(Way::In, &honest)?, 2);
    Ok(())
}

fn a_finding_cuts_and_outlasts_the_proxy(rig: &mut Rig, device: &mut Running) -> Result<()> {
    device.send(Simulated::tamper)?;
    rig.proxy.expect(&format!("pump: quarantined: {FINDING}"))?;
    rig.assert_open(false);

    device.lock().state.status.finding = None;
    rig.start()?;
    device.reconnect(rig.proxy.address)?;
    eventually("heartbeats", || {
        Ok((rig.proxy.json("status pump")?["heartbeats"].as_u64() > Some(2)).then_some(()))
    })?;
    rig.assert_open(false);
    rig.proxy.run("release pump")?;
    rig.proxy.expect("admitted")?;
    rig.assert_open(true);
    Ok(())
}

fn a_frozen_or_killed_proxy_passes_nothing(rig: &mut Rig, device: &mut Running) -> Result<()> {
    let beats = |rig: &Rig| {
        Ok::<_, anyhow::Error>(
            rig.proxy.json("status pump")?["heartbeats"]
                .as_u64()
                .unwrap_or(0),
        )
    };
    let before = beats(rig)?;
    eventually("a short lease", || {
        Ok((beats(rig)? > before + 1).then_some(()))
    })?;
    rig.proxy.signal(Signal::SIGSTOP)?;
    device.hang_up();
    thread::sleep(SHORT_LEASE + Duration::from_millis(100));
    if !rig.is_kernel {
        // These wait in its socket until it wakes.
        let [device, _] = rig.ends.as_mut().expect("it has started");
        probes(Way::Out)
            .iter()
            .try_for_each(|frame| device.send(frame))?;
        rig.proxy.signal(Signal::SIGCONT)?;
    }
    rig.assert_open(false);

    // Its successor admits the device by itself.
    rig.start()?;
    device.reconnect(rig.proxy.address)?;
    rig.proxy.expect("admitted")?;
    rig.proxy.kill();
    if rig.is_kernel {
        thread::sleep(SHORT_LEASE + Duration::from_millis(100));
        rig.assert_open(false);
    }
    Ok(())
}

#[test]
fn the_userspace_gate_passes_only_what_it_should() -> Result<()> {
    suite(false)
}

#[test]
fn the_kernel_gate_passes_only_what_it_should() -> Result<()> {
    namespace::test(Proxy::new, || {
        namespace::bridge(&["device", "uplink"]).and_then(|()| suite(true))
    })
}
