//! The real console, on the service core. Its work comes in small steps, and what has to wait stays
//! in a domain's transmit queue or in the UART. Each step returns the milliseconds until the next.

use bartizan_abi::image::MAX_DOMAINS;
use heapless::Vec;

use crate::domain::{Domain, Domains, ServiceCore, Signal};
use crate::platform::{Clock, Platform, SerialPort};
use crate::vdev::console::{Multiplexer, Progress, Source};

/// The most bytes sent in a millisecond. A real UART's FIFO fills long before.
const OUTPUT_BUDGET: usize = 256;
/// Milliseconds between looks at something that has to wait.
const RETRY: u64 = 10;

pub struct Console<P: Platform> {
    multiplexer: Multiplexer,
    sources: Vec<Source<'static>, MAX_DOMAINS>,
    /// The domain that gets what is typed.
    reader: Option<&'static Domain<P>>,
    /// A domain holds the UART's interrupt line, for another UART on it.
    pub is_polled: bool,
}

impl<P: Platform> Console<P> {
    /// The console of `domains`, whose input goes to the one with the index `reader`.
    pub fn new(domains: &Domains<P>, reader: usize) -> Self {
        let reader = domains.iter().nth(reader);
        let source = |domain: &'static Domain<P>| Source {
            tx_queue: &domain.storage.tx_queue,
            name: domain.config.name(),
            tagged: !domain.is_base(),
            interactive: reader.is_some_and(|reader| reader.id == domain.id) || domain.is_base(),
        };
        let line = P::SERIAL.intid().index();
        let holds = |it: &Domain<P>| it.config.interrupts[line / 64] >> (line % 64) & 1 != 0;
        Self {
            is_polled: domains.iter().any(holds),
            multiplexer: Multiplexer::default(),
            sources: domains.iter().map(source).collect(),
            reader,
        }
    }

    /// Sends some output, and lets a base that was told to wait look again.
    pub fn output(&mut self, domains: &Domains<P>, service: &ServiceCore<P>) -> Option<u64> {
        let send = |byte| P::SERIAL.try_send(byte);
        let progress = self
            .multiplexer
            .pump(&self.sources, P::Cpu::now(), OUTPUT_BUDGET, send);
        for base in domains.iter().filter(|domain| domain.is_base()) {
            if base.uart.lock().is_blocked() {
                base.signal(Signal::Uart);
            }
        }
        match progress {
            Progress::Busy => Some(1),
            Progress::Waiting => Some(RETRY),
            Progress::Idle => {
                service.let_console_sleep();
                // A writer that still saw the console awake sent no kick.
                let missed = self
                    .sources
                    .iter()
                    .any(|source| !source.tx_queue.lock().is_empty());
                missed.then_some(1)
            }
        }
    }

    /// Passes input on. What the reader has no room for waits in the UART, with its interrupt off.
    pub fn input(&self) -> Option<u64> {
        let reader = self.reader?;
        let mut has_input = false;
        let receive = || P::SERIAL.receive().inspect(|_| has_input = true);
        let drained = reader.uart.lock().receive(receive);
        if has_input || !self.is_polled {
            reader.signal(Signal::Uart);
        }
        if self.is_polled {
            return Some(1);
        }
        P::SERIAL.listen(drained);
        (!drained).then_some(RETRY)
    }

    /// Sends all that is queued, however long that takes.
    pub fn flush(&mut self) {
        self.multiplexer
            .flush(&self.sources, |byte| P::SERIAL.send(byte));
    }
}
