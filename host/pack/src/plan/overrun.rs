//! The RAM that a filtered bus master's owner must keep its buffers out of.
//!
//! A filter refuses a buffer unless the device could [overrun](crate::board::Dma::overrun) it
//! harmlessly. A healthy Linux puts its buffers anywhere, so its device tree reserves the places where
//! one would be refused.

use bartizan_abi::image::Span;

use super::domain::DomainPlan;
use crate::units::KIB;

/// Linux's code starts no further than this into its Image. Some releases give what comes before it to
/// their allocator.
const IMAGE_HEAD: u64 = 64 * KIB;

fn overrun(plan: &DomainPlan<'_>) -> Option<u64> {
    let devices = plan.domain.devices.iter();
    devices.filter_map(|it| it.dma.as_ref()?.overrun).max()
}

/// The end of each range of the domain's RAM.
pub(crate) fn before_ends(plan: &DomainPlan<'_>) -> Vec<Span> {
    let ranges = plan.placement.guest_ranges();
    let end = |range: &Span| overrun(plan).map(|size| Span::new(range.end() - size, size));
    ranges.iter().filter_map(end).collect()
}

/// What comes before the code of a Linux that is loaded at `image`, since a monitor may protect that.
pub(crate) fn before_code(plan: &DomainPlan<'_>, image: u64) -> Option<Span> {
    let mut ranges = plan.placement.guest_ranges().into_iter();
    let ram = ranges.find(|range| range.contains(Span::new(image, 1)))?;
    let start = image.saturating_sub(overrun(plan)?).max(ram.start);
    Some(Span::new(start, image + IMAGE_HEAD - start))
}
