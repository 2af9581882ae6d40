//! Moving a domain's virtual cores round its physical ones, which no guest should notice.

use crate::ids::{CoreSet, DomainId};
use crate::{Kind, Phase, Scaler, Wake};

impl Scaler {
    /// Begins to move each virtual core to the next one's physical core. Only tests want that.
    pub fn rotate(&mut self, domain: DomainId) -> Wake {
        let domain = self.domain_mut(domain);
        let at_home =
            !matches!(domain.kind, Kind::Sandbox(_)) && domain.owned.count() == domain.kind.vcpus();
        if !at_home || domain.phase != Phase::Running || domain.busy == CoreSet::EMPTY {
            return Wake(CoreSet::EMPTY);
        }
        domain.phase = Phase::Rotating;
        Wake(domain.busy)
    }
}
