//! Checks that the measurer's hooks are in the kernel, if this Linux measures its programs.
//!
//! The hypervisor sees the measurer's process end. It does not see root take a hook away and leave
//! that process running, as a write to debugfs does to a kprobe.

use core::sync::atomic::Ordering::Relaxed;

use bartizan_abi::hooks::Hooks;
use bartizan_abi::integrity::{Header, KPROBE, NOP, Site};
use bartizan_payload::{PAGE, Source, Span, Watched};

use crate::symbols::Symbols;
use crate::verdicts::Verdicts;

/// The words that the hooks occupy.
pub struct Measurer([Option<Site>; Hooks::STUBS.len()]);

impl Measurer {
    pub fn among(sites: &[Site]) -> Self {
        let is_hook =
            |site: &&Site| matches!(site.rule, Site::MEASURER_CALL | Site::MEASURER_PROBE);
        let mut hooks = sites.iter().filter(is_hook).copied();
        Self(core::array::from_fn(|_| hooks.next()))
    }

    /// Whether its hook is a kprobe, for which Linux keeps a page of displaced instructions.
    pub fn has_probe(&self) -> bool {
        self.0[0].is_some_and(|site| site.rule == Site::MEASURER_PROBE)
    }

    pub fn check<W: Watched>(
        &self,
        watched: &W,
        header: &Header,
        symbols: Symbols,
        verdicts: &mut Verdicts<W>,
    ) {
        for site in self.0.iter().flatten() {
            let offset = u64::from(site.offset);
            let page = watched.read(Span::new(header.watched.start + offset / PAGE * PAGE, PAGE));
            let unit = page.map(|page| page[(offset % PAGE / 8) as usize].load(Relaxed));
            let word = unit.map_or(NOP, |unit| (unit >> (offset % 8 * 8)) as u32);
            // The comparison of code finds a call's site that holds neither a call nor a NOP.
            if word == NOP || self.has_probe() && word != KPROBE {
                let place = symbols.at(offset);
                verdicts.find(Source::MEASURER, 0, format_args!("{place} has no hook"));
            }
        }
    }
}
