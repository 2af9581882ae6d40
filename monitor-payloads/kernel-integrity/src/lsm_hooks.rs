//! Tells a BPF LSM program, which systemd attaches unasked, from a tracer.
//!
//! Linux has a stub for each LSM hook, and attaches a program by having the function tracer patch
//! that stub. So the patch looks like any tracer's, and what differs is where it leads: to a
//! trampoline in BPF's own memory. The stub calls that directly if it is within a branch's reach.
//! Otherwise it calls `ftrace_caller`, which jumps to the `direct_call` of the stub's `ftrace_ops`.

use bartizan_abi::integrity::{Feature, PatchTable, Site, call_target};
use bartizan_payload::{Finding, Source, Watched};

use crate::allocations::Area;
use crate::linux::Linux;
use crate::verdicts::{GracePeriod, Verdicts};

pub fn check<W: Watched>(linux: &Linux<W>, patches: PatchTable, verdicts: &mut Verdicts<W>) {
    let code = linux.header.lsm_hooks.code;
    let sites = patches.within(code.start as u32, code.size as u32).sites;
    let is_call = |site: &&Site| matches!(site.rule, Site::LSM_CALL | Site::MEASURER_CALL);
    for site in sites.iter().filter(is_call) {
        let Some(destination) = destination(linux, patches, site.offset) else {
            continue;
        };
        let offset = u64::from(site.offset);
        let address = linux.header.watched.start + offset;
        let place = linux.symbols.at(offset);
        let owner = Area::holding(linux, destination).and_then(|area| area.owner);
        if owner == Some(Feature::Bpf) {
            if site.rule != Site::MEASURER_CALL {
                let detail = format_args!("{place}: an LSM program");
                verdicts.in_use(Feature::Bpf, address, detail);
            }
            continue;
        }
        // While Linux swaps one trampoline for another, the stub goes through the list of all
        // tracers, for as long as a grace period takes. Anything else is at most a race with a
        // trampoline that is being freed.
        let (grace, detail) = match destination {
            0 => (GracePeriod::Long, format_args!("{place}: a tracer")),
            _ => (
                GracePeriod::Short,
                format_args!("{place}: it calls {destination:#x}, which is not BPF's"),
            ),
        };
        let source = Source::FUNCTION_TRACING;
        if verdicts.has_lasted(grace, Finding { source, address }, destination) {
            verdicts.in_use(Feature::FunctionTracing, address, detail);
        }
    }
}

/// The address that the call at `offset` leads to, 0 if it stays in the tracer, or `None` if there
/// is no call. A word that is neither a call nor a NOP is found by the comparison of code.
fn destination(linux: &Linux<impl Watched>, patches: PatchTable, offset: u32) -> Option<u64> {
    let text = linux.placement.text;
    let target = call_target(offset.into(), linux.half(text, offset.into())?)?;
    if !patches.tracers.contains(&target) {
        return Some(linux.address(target as u64));
    }
    let operations = linux.word(text, Site::pointer_of(offset).into());
    let direct = operations.and_then(|at| linux.word(at, linux.header.lsm_hooks.direct_call));
    Some(direct.unwrap_or(0))
}
