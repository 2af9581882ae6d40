//! The likely cure, when a guest that was built for another machine reaches for what is not there.

use bartizan_abi::image::{Domain, Span, role};
use bartizan_abi::machine::{GIC_CPU, GIC_DISTRIBUTOR, GIC_REDISTRIBUTORS, RAM, UART};

use crate::ids::GuestAddr;
use crate::vgic::Version;

/// What might make `address`, which is outside `domain`, part of it.
pub fn for_stray(domain: &Domain, gic: Version, address: GuestAddr) -> Option<&'static str> {
    let within = |start, end| Span::new(start, end - start).contains(Span::new(address.0, 1));
    let redistributors = within(GIC_REDISTRIBUTORS, UART);
    Some(match gic {
        _ if domain.role != role::GUEST => return None,
        // A GICv2's distributor is only the first page of a GICv3's.
        Version::V2 if redistributors || within(GIC_DISTRIBUTOR, GIC_CPU) => {
            "it expects a GICv3: set `gic = 3` if the board has one, or build it for GICv2"
        }
        Version::V3 if within(GIC_CPU, GIC_CPU + 0x1_0000) => {
            "it expects a GICv2: set `gic = 2` if the board has one, or build it for GICv3"
        }
        Version::V3 if redistributors => "it expects more cores: give it more `cores`",
        _ if within(RAM, 2 * RAM) => {
            "it expects more RAM: raise its `memory`, or check its `load_address`"
        }
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hint_names_the_key_that_would_help() {
        let hint = |gic, address| for_stray(&Domain::empty(), gic, GuestAddr(address));
        for (gic, address, key) in [
            (Version::V2, 0x0800_FFE8, "`gic = 3`"),
            (Version::V2, 0x080A_0014, "`gic = 3`"),
            (Version::V3, 0x0801_0004, "`gic = 2`"),
            (Version::V3, 0x080C_0008, "`cores`"),
            (Version::V2, 0x47FF_FFF0, "`memory`"),
        ] {
            assert!(hint(gic, address).unwrap().contains(key), "{address:#x}");
        }
        assert_eq!(hint(Version::V2, 0), None);
    }
}
