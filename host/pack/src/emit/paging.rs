//! A paged domain as the boot image describes it to the hypervisor.

use bartizan_abi::image::{Mapping, PAGE, Pins, Span};
use bartizan_abi::pager;
use bartizan_program::program::Program;
use zerocopy::FromZeros;

use crate::error::Result;
use crate::model::{Domain, Paging};
use crate::read::pins::{pinned, total};

/// What the hypervisor is told, given the domain's `local` memory, its `kernel` and where its
/// `worker` is in the image. The pool holds the frames first, and then the pinned pages.
pub(super) fn describe(
    domain: &Domain,
    paging: &Paging,
    local: Span,
    kernel: &Program,
    worker: Span,
) -> Result<pager::Paging> {
    let pinned = pinned(domain, paging, Some(kernel))?;
    let frames = (paging.local - total(&pinned)) / PAGE;
    let mut pins = Pins::new_zeroed();
    let mut next = local.start + frames * PAGE;
    for span in pinned {
        let guest = span.start;
        let host = Span::new(next, span.size);
        pins.push(Mapping { guest, host })
            .expect("the ranges were counted");
        next = host.end();
    }
    Ok(pager::Paging {
        local,
        frames,
        pins,
        worker,
        primitive: paging.primitive as u32,
        policy: paging.policy as u32,
    })
}
