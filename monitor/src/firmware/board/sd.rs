//! The Pi's card, whose controller is borrowed from Linux for each piece of work.

use core::time::Duration;

use aarch64_cpu::asm::barrier;
use bartizan_abi::board::operation;
use bartizan_abi::call::Error;
use bartizan_abi::update::Outcome;
use bartizan_devices::Registers;
use bartizan_devices::sd::{Borrower, Failure};
use bartizan_update::Result;

use crate::mmio::Register;
use crate::{hypervisor, timer};

/// How long one claim waits for Linux to end a request. Heartbeats wait meanwhile.
const CLAIM_TIMEOUT: Duration = Duration::from_millis(250);
/// After so many claims in a row have failed, the card is taken by force. Linux's request then fails,
/// and a healthy Linux makes it again.
const CLAIMS_BEFORE_FORCE: u32 = 20;

struct Controller(u64);

impl Registers for Controller {
    fn read(&mut self, offset: usize) -> u32 {
        Register::at(self.0 + offset as u64).read()
    }

    fn write(&mut self, offset: usize, value: u32) {
        Register::at(self.0 + offset as u64).write(value);
    }

    fn wait(&mut self, nanoseconds: u32) {
        barrier::dsb(barrier::SY);
        let end = timer::now() + Duration::from_nanos(nanoseconds.into());
        while timer::now() <= end {}
    }
}

pub struct SharedCard {
    controller: Controller,
    borrower: Borrower,
    /// How many claims are open.
    depth: u32,
    failed_claims: u32,
}

impl SharedCard {
    pub fn new(registers: u64) -> Self {
        Self {
            controller: Controller(registers),
            borrower: Borrower::default(),
            depth: 0,
            failed_claims: 0,
        }
    }

    pub fn claim(&mut self) -> Result<()> {
        let deadline = timer::now() + CLAIM_TIMEOUT;
        while self.depth == 0 {
            match self.borrow() {
                Ok(()) => break,
                Err(Failure::Busy) if timer::now() < deadline => self.controller.wait(50_000),
                Err(failure) => {
                    self.failed_claims += 1;
                    Self::give_back();
                    return Err(match failure {
                        Failure::Busy => Outcome::BUSY,
                        Failure::Failed => Outcome::CARD_FAILED,
                    });
                }
            }
        }
        self.failed_claims = 0;
        self.depth += 1;
        Ok(())
    }

    fn borrow(&mut self) -> core::result::Result<(), Failure> {
        let by_force = self.failed_claims >= CLAIMS_BEFORE_FORCE;
        let how = if by_force {
            operation::SEIZE_CARD
        } else {
            operation::BORROW_CARD
        };
        let rca = match hypervisor::board(how) {
            Ok(rca) => rca as u32,
            Err(Error::Again) => return Err(Failure::Busy),
            Err(_) => return Err(Failure::Failed),
        };
        let begun = self.borrower.begin(&mut self.controller, rca, by_force);
        begun.inspect_err(|_| self.end())
    }

    pub fn release(&mut self) {
        self.depth -= 1;
        if self.depth == 0 {
            self.end();
        }
    }

    fn end(&mut self) {
        self.borrower.end(&mut self.controller);
        Self::give_back();
    }

    /// This fails only if the policy withholds the card altogether, as the claim has said.
    fn give_back() {
        _ = hypervisor::board(operation::RETURN_CARD);
    }

    pub fn read(&mut self, offset: u64, into: &mut [u8]) -> Option<()> {
        self.borrower.read(&mut self.controller, offset, into).ok()
    }

    pub fn write(&mut self, offset: u64, bytes: &[u8]) -> Option<()> {
        self.borrower
            .write(&mut self.controller, offset, bytes)
            .ok()
    }
}
