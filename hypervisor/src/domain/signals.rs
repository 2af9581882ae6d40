//! How one domain's core gets something done in another, without waiting for it.
//!
//! It sets a bit and kicks one of the cores that run that domain. If none does, the bit waits.
//! A core that has spent its share of time on signals has them held back for a while.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicU8, AtomicU64};

use bartizan_abi::call::AlarmSource;
use bartizan_abi::image::{MAX_CHANNELS, role};

use super::Domains;
use crate::access::{Permit, may};
use crate::ids::{CoreId, CoreSet, GuestAddr, bits};
use crate::platform::Platform;
use crate::vdev::ports::{MAX_PORTS, Port};
use crate::vgic::Gic;

/// Something for one of a domain's own cores to do.
#[derive(Clone, Copy)]
pub enum Signal {
    /// Move whatever can move through the port with this number.
    Port(usize),
    /// Raise the doorbell of the channel with this index.
    Channel(usize, Checked),
    /// Raise a monitor's doorbell.
    Doorbell(Checked),
    /// Update the UART's interrupt.
    Uart,
    /// Update the ports' interrupt.
    PortsInterrupt,
    /// Say so on the control port.
    CoresChanged,
    /// Update the polled interrupts of its shared devices.
    PolledLines,
}

/// Marks the signals that only this module can make.
#[derive(Clone, Copy)]
pub struct Checked(());

const PLAIN: [Signal; 5] = [
    Signal::Doorbell(Checked(())),
    Signal::Uart,
    Signal::PortsInterrupt,
    Signal::CoresChanged,
    Signal::PolledLines,
];
const FIRST_PLAIN: usize = MAX_PORTS + MAX_CHANNELS;
/// Raised like a signal, so that raising any other sends no kick.
const HELD: u64 = 1 << 63;
const _: () = assert!(FIRST_PLAIN + PLAIN.len() < 64);

impl Signal {
    fn bit(self) -> u64 {
        1 << match self {
            Self::Port(number) => number,
            Self::Channel(index, _) => MAX_PORTS + index,
            Self::Doorbell(_) => FIRST_PLAIN,
            Self::Uart => FIRST_PLAIN + 1,
            Self::PortsInterrupt => FIRST_PLAIN + 2,
            Self::CoresChanged => FIRST_PLAIN + 3,
            Self::PolledLines => FIRST_PLAIN + 4,
        }
    }

    fn at(position: usize) -> Self {
        match position {
            ..MAX_PORTS => Self::Port(position),
            MAX_PORTS..FIRST_PLAIN => Self::Channel(position - MAX_PORTS, Checked(())),
            _ => PLAIN[position - FIRST_PLAIN],
        }
    }
}

/// The doorbells, which are the signals that need a permit.
impl<P: Platform> Domains<P> {
    /// Rings the other end of a channel.
    #[inline(always)]
    pub fn notify_channel(&self, permit: Permit<may::NotifyChannel>) {
        let peer = self.object(&permit);
        let may::NotifyChannel(index) = permit.action();
        let port = peer.port(Port::Channel(index));
        peer.signal(port.map_or(Signal::Channel(index, Checked(())), Signal::Port));
    }

    /// Rings a monitor.
    pub fn notify_monitor(&self, permit: Permit<may::NotifyMonitor>) {
        self.object(&permit).signal(Signal::Doorbell(Checked(())));
    }

    /// Raises an alarm with every monitor, whichever domain that watches. It is the hypervisor's own
    /// finding and no domain's action, so no policy can hold it back.
    pub fn alarm_every_monitor(&self, source: AlarmSource, address: GuestAddr) {
        for monitor in self.iter().filter(|d| d.config.role == role::MONITOR) {
            monitor.queue_alarm(source, address, 0);
            monitor.signal(Signal::Doorbell(Checked(())));
        }
    }
}

/// One domain's signals. A sender writes `raised` and then reads `listeners`, and a core that comes
/// or goes does the opposite, so one of the two always sees the other.
#[derive(Default)]
pub struct Signals {
    raised: AtomicU64,
    listeners: AtomicU8,
}

impl Signals {
    /// Raises one. Only the first since they were last taken sends a kick.
    pub fn raise(&self, gic: &impl Gic, signal: Signal) {
        if self.raise_quietly(signal) {
            self.kick_a_listener(gic);
        }
    }

    /// Likewise, but only says whether a kick is needed.
    pub(super) fn raise_quietly(&self, signal: Signal) -> bool {
        self.raised.fetch_or(signal.bit(), SeqCst) == 0
    }

    /// One of the cores that run the domain.
    pub fn listener(&self) -> Option<CoreId> {
        CoreSet(self.listeners.load(SeqCst)).iter().next()
    }

    /// Takes the first after the one at the position `last`, so that none can crowd the others out.
    /// The caller never holds them back.
    #[inline(always)]
    pub fn take_next(&self, last: &mut u32) -> Option<Signal> {
        let first = last.wrapping_add(1);
        let ahead = bits(self.raised.load(SeqCst).rotate_right(first)).next()?;
        *last = first.wrapping_add(ahead as u32) % u64::BITS;
        let own = 1 << *last;
        (self.raised.fetch_and(!own, SeqCst) & own != 0).then(|| Signal::at(*last as usize))
    }

    /// Whether there are any to take.
    pub fn are_waiting(&self) -> bool {
        (1..HELD).contains(&self.raised.load(Relaxed))
    }

    /// Takes all that are raised.
    pub fn take(&self) -> impl Iterator<Item = Signal> + use<> {
        bits(self.raised.fetch_and(HELD, SeqCst) & !HELD).map(Signal::at)
    }

    /// Forgets all that are raised, and says whether there were any.
    pub fn clear(&self) -> bool {
        self.raised.fetch_and(HELD, SeqCst) & !HELD != 0
    }

    /// Holds them back, until the same core calls [`Self::release`].
    pub fn hold(&self) {
        self.raised.fetch_or(HELD, SeqCst);
    }

    /// The caller then takes them, or stops listening.
    pub fn release(&self) {
        self.raised.fetch_and(!HELD, SeqCst);
    }

    /// Says whether `core` runs the domain from now on. True if signals wait.
    pub fn listen(&self, gic: &impl Gic, core: CoreId, listens: bool) -> bool {
        let own = CoreSet::only(core).0;
        if listens {
            self.listeners.fetch_or(own, SeqCst);
        } else {
            self.listeners.fetch_and(!own, SeqCst);
        }
        let are_waiting = (1..HELD).contains(&self.raised.load(SeqCst));
        if are_waiting {
            self.kick_a_listener(gic);
        }
        are_waiting
    }

    fn kick_a_listener(&self, gic: &impl Gic) {
        if let Some(core) = self.listener() {
            gic.kick(core);
        }
    }
}
