//! Stops the controller, whatever state the boot loader or its last owner has left it in.

use super::map::{DMA_CTRL, DMA_STATUS, RDMA, SYS_RBUF_FLUSH_CTRL, TDMA};
use super::{RX_FLUSH, UMAC_SW_RST};
use crate::Registers;

const UMAC_CMD: usize = 0x808;
const UMAC_TX_FLUSH: usize = 0xB34;
const CMD_TX_EN: u32 = 1 << 0;
const CMD_RX_EN: u32 = 1 << 1;
const DMA_EN: u32 = 1;
const DMA_DISABLED: u32 = 1;

/// Milliseconds before an engine counts as stuck. Linux gives it 5.
const USUAL_TIMEOUT: u32 = 50;
/// Milliseconds that it then gets.
const LAST_TIMEOUT: u32 = 10_000;
/// Milliseconds for the frames that are on their way.
const DRAIN: u32 = 10;

/// Goes in the order of Linux's driver: the receiver, both engines, and the transmitter last. It
/// leaves the MAC out of reset. `sleep` takes a millisecond. False if an engine will not stop.
#[must_use]
pub fn stop(device: &mut impl Registers, mut sleep: impl FnMut()) -> bool {
    // A MAC that is held in reset does not answer the bus.
    device.write(SYS_RBUF_FLUSH_CTRL, 0);
    sleep();
    clear(device, UMAC_CMD, CMD_RX_EN);
    for engine in [TDMA, RDMA] {
        // One that its owner has already disabled may still be at work, so both are waited for.
        clear(device, engine + DMA_CTRL, DMA_EN);
        if !stops(device, engine, USUAL_TIMEOUT, &mut sleep) {
            flush(device, &mut sleep);
            if !stops(device, engine, LAST_TIMEOUT, &mut sleep) {
                return false;
            }
        }
        (0..DRAIN).for_each(|_| sleep());
        // The other bits enable rings.
        device.write(engine + DMA_CTRL, 0);
    }
    clear(device, UMAC_CMD, CMD_TX_EN);
    true
}

fn clear(device: &mut impl Registers, offset: usize, bit: u32) {
    let value = device.read(offset);
    device.write(offset, value & !bit);
}

fn stops(
    device: &mut impl Registers,
    engine: usize,
    timeout: u32,
    sleep: &mut impl FnMut(),
) -> bool {
    (0..timeout).any(|_| {
        sleep();
        device.read(engine + DMA_STATUS) & DMA_DISABLED != 0
    })
}

/// Frees an engine that is stuck on a frame, as when the link has gone. Linux pulses the same bits
/// before it starts the engines again.
fn flush(device: &mut impl Registers, sleep: &mut impl FnMut()) {
    for (offset, bit) in [
        (SYS_RBUF_FLUSH_CTRL, UMAC_SW_RST),
        (UMAC_TX_FLUSH, 1),
        (SYS_RBUF_FLUSH_CTRL, RX_FLUSH),
    ] {
        for value in [bit, 0] {
            device.write(offset, value);
            sleep();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A controller whose engines are disabled, but of which one is `stuck` until the `cure` is written.
    struct Stuck {
        stuck: Option<usize>,
        cure: Option<(usize, u32)>,
        reset: u32,
    }

    impl Stuck {
        fn answer(&self, offset: usize) {
            let is_mac = (0x800..0x1000).contains(&offset);
            assert!(!is_mac || self.reset & UMAC_SW_RST == 0, "a bus error");
        }
    }

    impl Registers for Stuck {
        fn read(&mut self, offset: usize) -> u32 {
            self.answer(offset);
            let is_its_status =
                |engine| offset == engine + DMA_STATUS && self.stuck != Some(engine);
            [RDMA, TDMA].into_iter().any(is_its_status).into()
        }

        fn write(&mut self, offset: usize, value: u32) {
            self.answer(offset);
            if offset == SYS_RBUF_FLUSH_CTRL {
                self.reset = value;
            }
            self.stuck.take_if(|_| self.cure == Some((offset, value)));
        }

        fn wait(&mut self, _: u32) {}
    }

    #[test]
    fn a_stuck_engine_is_flushed_and_one_that_stays_stuck_is_reported() {
        for (stuck, cure, has_stopped) in [
            (None, None, true),
            (Some(TDMA), Some((UMAC_TX_FLUSH, 1)), true),
            (Some(TDMA), Some((SYS_RBUF_FLUSH_CTRL, UMAC_SW_RST)), true),
            (Some(RDMA), Some((SYS_RBUF_FLUSH_CTRL, RX_FLUSH)), true),
            (Some(TDMA), None, false),
            (Some(RDMA), None, false),
        ] {
            let reset = UMAC_SW_RST;
            let mut device = Stuck { stuck, cure, reset };
            assert_eq!(
                stop(&mut device, || ()),
                has_stopped,
                "{stuck:x?}, {cure:x?}"
            );
            assert_eq!((device.stuck.is_none(), device.reset), (has_stopped, 0));
        }
    }
}
