//! A guest's loads and stores on its emulated devices.

use bartizan_abi::image::PAGE;
use bartizan_abi::machine::GIC_REDISTRIBUTOR_STRIDE;

use super::Board;
use super::runner::{Flow, Runner};
use super::signals::Signal;
use crate::access::Action;
use crate::devices::ports::Port;
use crate::drivers::Controller;
use crate::ids::GuestAddr;
use crate::pl011;
use crate::syndrome::{Syndrome, Transfer};
use crate::vgic::{Change, Gic, Intid, Register, Sgi, Version, v2, v3};

/// An emulated device, and an offset into it.
#[derive(Clone, Copy)]
pub enum Place {
    Distributor(usize),
    Redistributors(usize),
    /// The second page of a GICv2 CPU interface.
    Deactivation(usize),
    Uart(usize),
    Ports(usize),
}

impl<B: Board> Runner<'_, B> {
    #[inline(always)]
    pub fn place(&self, address: GuestAddr) -> Option<Place> {
        let at = &self.domain.config.emulated;
        let within = |base: u64, size: u64| {
            let offset = address.0.wrapping_sub(base);
            (offset < size).then_some(offset as usize)
        };
        let gic = match B::Gic::VERSION {
            Version::V2 => (within(at.gic_distributor, v2::DISTRIBUTOR_SIZE)
                .map(Place::Distributor))
            .or_else(|| within(at.gic_cpu + v2::DIR, PAGE).map(Place::Deactivation)),
            Version::V3 => (within(at.gic_distributor, v3::DISTRIBUTOR_SIZE)
                .map(Place::Distributor))
            .or_else(|| {
                let size = self.domain.vcpus as u64 * GIC_REDISTRIBUTOR_STRIDE;
                within(at.gic_cpu, size).map(Place::Redistributors)
            }),
        };
        gic.or_else(|| within(at.uart, PAGE).map(Place::Uart))
            .or_else(|| {
                within(at.mailbox, PAGE)
                    .filter(|_| at.mailbox != 0)
                    .map(Place::Ports)
            })
    }

    /// Nearly every access is of a whole word, and that case is compiled on its own.
    #[inline(always)]
    pub fn emulate(&mut self, syndrome: Syndrome, transfer: Transfer, address: GuestAddr) -> Flow {
        match transfer.as_plain_word() {
            Some(word) => self.transfer(syndrome, word, address),
            None => self.rare_transfer(syndrome, transfer, address),
        }
    }

    #[inline(never)]
    fn rare_transfer(
        &mut self,
        syndrome: Syndrome,
        transfer: Transfer,
        address: GuestAddr,
    ) -> Flow {
        self.transfer(syndrome, transfer, address)
    }

    #[inline(always)]
    fn transfer(&mut self, syndrome: Syndrome, transfer: Transfer, address: GuestAddr) -> Flow {
        let size = transfer.size();
        let aligned = address.0 as usize & (size - 1) == 0;
        let Some(place) = self.place(address).filter(|_| aligned) else {
            return self.abort(syndrome);
        };
        if transfer.is_write() {
            // No device has a register that takes more than 32 bits.
            let value = transfer.stored(self.registers.get(transfer.operand())) as u32;
            self.store(place, size, value)?;
        } else {
            let value = self.load(place, size)?;
            self.registers
                .set(transfer.operand(), transfer.loaded(value));
        }
        self.registers.skip(syndrome);
        Ok(())
    }

    fn decode(&self, place: Place, size: usize) -> Register {
        let cores = self.domain.vcpus;
        match (place, B::Gic::VERSION) {
            (Place::Distributor(offset), Version::V2) => {
                v2::distributor(self.vcpu, cores, offset, size)
            }
            (Place::Distributor(offset), Version::V3) => v3::distributor(offset, size),
            (Place::Redistributors(offset), _) => v3::redistributor(cores, offset, size),
            _ => Register::RESERVED,
        }
    }

    /// Of the reads, only those of enable bits skip the full decoding.
    #[inline(always)]
    fn load(&mut self, place: Place, size: usize) -> Flow<u64> {
        let enables = match place {
            Place::Distributor(offset) => match Register::enables(offset) {
                // With GICv3, bank 0 is in the redistributors.
                Some(0) if B::Gic::VERSION == Version::V3 => return Ok(0),
                bank => bank.map(|bank| (self.vcpu, bank)),
            },
            Place::Redistributors(offset) => v3::enables(offset).map(|vcpu| (vcpu, 0)),
            _ => None,
        };
        match enables.filter(|_| size == 4) {
            Some((vcpu, bank)) => Ok(self.domain.vgic.lock().enabled(vcpu, bank).into()),
            None => self.rare_load(place, size),
        }
    }

    #[inline(never)]
    fn rare_load(&mut self, place: Place, size: usize) -> Flow<u64> {
        match (place, self.decode(place, size)) {
            (Place::Uart(offset), _) => Ok(self.uart(offset, None).into()),
            (Place::Ports(offset), _) => Ok(self.domain.ports.lock().read(offset).into()),
            (_, register) if register.reads_lists() => self.with_recall(register, None),
            (_, register) => Ok(self.domain.vgic.lock().read(B::GIC, register)),
        }
    }

    #[inline(always)]
    fn store(&mut self, place: Place, size: usize, value: u32) -> Flow {
        if let (Place::Distributor(v2::SGIR), Version::V2, 4) = (place, B::Gic::VERSION, size) {
            self.send(v2::sgi(self.vcpu, value));
            return Ok(());
        }
        self.rare_store(place, size, value)
    }

    #[inline(never)]
    fn rare_store(&mut self, place: Place, size: usize, value: u32) -> Flow {
        match place {
            Place::Deactivation(0) => self.deactivate(B::Gic::number(value))?,
            Place::Uart(offset) => drop(self.uart(offset, Some(value))),
            Place::Ports(offset) => self.write_ports(offset, value),
            _ => drop(self.with_recall(self.decode(place, size), Some(value))?),
        }
        Ok(())
    }

    /// Reads or writes the distributor while no core that it concerns has anything listed.
    #[inline(never)]
    fn with_recall(&mut self, register: Register, written: Option<u32>) -> Flow<u64> {
        loop {
            let mut vgic = self.domain.vgic.lock();
            vgic.fold(B::GIC, self.lists);
            if vgic.recall(B::GIC, self.vcpu, register, written) {
                vgic.release(self.vcpu);
                return Ok(match written {
                    None => vgic.read(B::GIC, register),
                    Some(value) => {
                        vgic.write(B::GIC, self.vcpu, register, value);
                        0
                    }
                });
            }
            drop(vgic);
            self.pause()?;
        }
    }

    #[inline(always)]
    pub fn send(&mut self, sgi: Sgi) {
        if !self.lists.try_send(B::GIC, sgi) {
            self.send_through_distributor(sgi);
        }
    }

    #[inline(never)]
    fn send_through_distributor(&mut self, sgi: Sgi) {
        let mut vgic = self.domain.vgic.lock();
        if sgi.is_for(self.vcpu) {
            vgic.fold(B::GIC, self.lists);
        }
        vgic.send(B::GIC, sgi);
    }

    /// A write to GICV_DIR or ICC_DIR_EL1.
    #[inline(never)]
    pub fn deactivate(&mut self, number: u32) -> Flow {
        if let Some(intid) = Intid::new(number).filter(|_| B::GIC.guest_splits_end()) {
            let register = Register::Bits(self.vcpu, intid.bank() as u8, Change::Deactivate);
            self.with_recall(register, Some(intid.bit()))?;
        }
        Ok(())
    }

    #[inline(never)]
    fn uart(&mut self, offset: usize, written: Option<u32>) -> u32 {
        let domain = self.domain;
        let mut uart = domain.uart.lock();
        let level = uart.interrupt();
        let value = if written.is_none() {
            uart.read(offset)
        } else {
            0
        };
        if let Some(byte) = written.and_then(|value| uart.write(offset, value)) {
            // The base is made to wait for the wire, since nothing of its console may be lost.
            // Other domains lose output rather than time.
            let mut outbox = domain.outbox.lock();
            if domain.is_base() {
                outbox.put(byte);
                uart.set_room(outbox.has_room());
            } else {
                outbox.put_tagged(byte);
            }
            // Only output that exists paces the service core, so a dropped byte must not wake it.
            let queued = !outbox.is_empty();
            drop(outbox);
            if queued {
                self.core.kernel.wake_console(B::GIC);
            }
        }
        if uart.attached && offset == pl011::DR {
            self.tell_attached();
        }
        if uart.interrupt() != level {
            self.fold();
            domain.drive_line(B::GIC, domain.config.emulated.uart_intid, !level);
        }
        value
    }

    /// Tells the base that there is output, or room for input, on this domain's console port.
    #[cold]
    fn tell_attached(&self) {
        let (id, kernel) = (self.domain.id, self.core.kernel);
        for reader in kernel.domains() {
            if let Some(port) = reader.port(Port::Console(id))
                && kernel.would_allow(reader, Action::UseConsole, id)
            {
                reader.signal(B::GIC, Signal::Port(port));
            }
        }
    }
}
