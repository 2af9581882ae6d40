//! Lines for the log, in the form that `audit2allow` reads, and a limit on their rate.

use core::fmt;

use crate::class::Permission;
use crate::table::{Name, Table, Type};

/// One decision that the policy wants logged.
#[derive(Clone, Copy, Debug)]
pub struct Record {
    source: Name,
    target: Name,
    class: Name,
    permission: Name,
    granted: bool,
    permissive: bool,
}

impl Record {
    /// The longest line, in bytes.
    pub const MAX: usize = 72 + 4 * Name::MAX;

    /// `None` if the table lacks one of the names.
    pub fn new(table: &Table, source: Type, target: Type, permission: Permission) -> Option<Self> {
        let decision = table.decide(source, target, permission.class);
        let [class, name] = table.permission_name(permission)?;
        Some(Self {
            source: *table.type_name(source)?,
            target: *table.type_name(target)?,
            class: *class,
            permission: *name,
            granted: decision.masks.allow & permission.mask() != 0,
            permissive: decision.permissive,
        })
    }
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let outcome = if self.granted { "granted" } else { "denied" };
        write!(
            f,
            "avc:  {outcome}  {{ {} }} for  scontext=u:r:{} tcontext=u:r:{} tclass={}",
            self.permission, self.source, self.target, self.class
        )?;
        if !self.granted {
            write!(f, " permissive={}", u8::from(self.permissive))?;
        }
        Ok(())
    }
}

/// Lets through a burst of records, and then a steady trickle.
#[derive(Clone, Copy, Debug, Default)]
pub struct RateLimiter {
    /// When a whole burst may pass again.
    rested: u64,
}

impl RateLimiter {
    /// How many records may pass at once.
    pub const BURST: u64 = 16;
    /// Milliseconds between records after that.
    pub const PERIOD: u64 = 500;

    /// One that is ready for a burst.
    pub const fn new() -> Self {
        Self { rested: 0 }
    }

    /// Whether a record may pass at `now`, in milliseconds.
    pub fn admit(&mut self, now: u64) -> bool {
        let rested = self.rested.max(now) + Self::PERIOD;
        let admitted = rested <= now + Self::BURST * Self::PERIOD;
        if admitted {
            self.rested = rested;
        }
        admitted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_becomes_a_burst_and_a_trickle_and_rest_restores_one_burst() {
        let mut limiter = RateLimiter::default();
        let mut passed = |from, to| {
            (from..to)
                .flat_map(|now| [now; 50])
                .filter(|&now| limiter.admit(now))
                .count()
        };
        assert_eq!(passed(0, 1), 16);
        assert_eq!(passed(1, 10_001), 20);
        assert_eq!(passed(1_000_000, 1_000_001), 16);
    }

    #[test]
    fn the_longest_line_is_as_long_as_is_claimed() {
        let name = Name([b'x'; _]);
        let record = Record {
            source: name,
            target: name,
            class: name,
            permission: name,
            granted: false,
            permissive: false,
        };
        assert_eq!(record.to_string().len(), Record::MAX);
    }
}
