//! What only the writer of a boot image needs: a blank domain, and the sizes of the table pools.

use zerocopy::FromZeros;

use super::image::{Channel, Domain, Mapping, NO_DOMAIN, PAGE, flag};

impl Domain {
    /// A domain with nothing in it.
    pub fn empty() -> Self {
        Self {
            watch: NO_DOMAIN,
            relay: NO_DOMAIN,
            ..Self::new_zeroed()
        }
    }

    /// How large [`Domain::tables`] must be, given the domain that this one watches.
    pub fn table_bytes(&self, watched: Option<&Domain>) -> u64 {
        let count = |mappings: &[Mapping]| mappings.iter().map(Mapping::tables).sum::<u64>();
        let root = 1;
        let gic_cpu = 2;
        let cores = root + gic_cpu + count(&self.ram) + count(&self.devices);
        let window = watched.map_or(0, |watched| count(&watched.ram));
        let streams = match self.flags & flag::OWNS_SMMU_STREAMS {
            0 => 0,
            _ => root + count(&self.ram),
        };
        (cores + window + streams + self.spare_tables()) * PAGE
    }
}

impl Mapping {
    /// An upper bound on the tables below the root that this mapping needs.
    fn tables(&self) -> u64 {
        const BLOCK: u64 = 2 << 20;
        let touched = |unit: u64| self.guest_span().end().div_ceil(unit) - self.guest / unit;
        let blocks_fit = self.guest % BLOCK == self.host.start % BLOCK;
        touched(1 << 30) + if blocks_fit { 2 } else { touched(BLOCK) }
    }
}

impl Channel {
    /// How much an end that maps the memory adds to its [`Domain::table_bytes`].
    pub fn table_bytes(&self) -> u64 {
        (self.memory.size.div_ceil(2 << 20) + 3) * PAGE
    }
}
