//! What the proxy can tell an operator about a device that is not answering.
//!
//! These are hints. None changes a state or a gate, so it does no harm that strangers can cause
//! some.

use std::fmt::Display;
use std::time::{Duration, Instant};

use bartizan_abi::crash::Crashes;
use bartizan_proxy_api::{self as api, Kind, Moment};

use super::Device;
use crate::config::Port;
use crate::gate::Lapse;

/// A device that falls silent this soon after telling of a crash has probably crashed again.
const RECENT: Duration = Duration::from_secs(10 * 60);

/// The likely reasons why nothing has come from a device, most likely first.
const CHECKLIST: [&str; 4] = [
    "Its console. If Linux panics at every boot, nothing can reach the proxy, and the monitor prints `boot N failed` there with the cause",
    "Its initramfs, which has to run bartizan-agent and load the network card's driver",
    "Its power",
    "Its identity, which has to come from the same `bartizan key provision` as the proxy's key file",
];

impl Device {
    /// Takes the news of boots that crashed. It changes no state, since a panic is not tampering.
    pub fn crashed(&mut self, Crashes { count, cause }: Crashes, now: Instant) {
        let boots = match count {
            1 => "an earlier boot failed".to_owned(),
            _ => format!("{count} earlier boots failed; the last"),
        };
        self.note(Kind::Notice, format_args!("{boots}: {cause}"), now);
        let before = self.crashes.as_ref().map_or(0, |crashes| crashes.count);
        self.crashes = Some(Box::new(api::Crashes {
            time: Moment::now(),
            count: before.saturating_add(count.into()),
            cause: cause.to_string(),
        }));
    }

    /// Notes why a handshake on its own link failed. Anybody there can cause that, so it is only a
    /// hint.
    pub fn handshake_failed(&mut self, reason: impl Display) {
        self.handshake_error = Some(reason.to_string().into());
    }

    /// Words for `lapse`, with the last crash if that may explain it.
    pub(super) fn explain(&self, lapse: Lapse) -> String {
        match (lapse, &self.crashes) {
            (Lapse::Silence(_), Some(crashes)) if self.since <= crashes.time.after(RECENT) => {
                format!("{lapse}; an earlier boot failed: {}", crashes.cause)
            }
            _ => lapse.to_string(),
        }
    }

    /// What is known of it, if no monitor has answered since the proxy started.
    pub(super) fn absence(&self) -> Option<String> {
        if self.heartbeats > 0 || !self.links.is_empty() {
            return None;
        }
        let has_booted = self.persistent.boots.iter().any(|boot| boot.id != [0; _]);
        let what = if has_booted {
            "the device has not connected since the proxy started"
        } else {
            "the device has never connected"
        };
        Some(match &self.handshake_error {
            Some(reason) => format!("{what}; a handshake on its port failed: {reason}"),
            None => format!("{what}; if it is on, see on its console whether Linux boots"),
        })
    }

    /// What an operator should look at.
    pub(super) fn checklist(&self) -> Vec<String> {
        let path = match self.settings.port {
            Port::Sockets { .. } | Port::Bridge(_) => {
                "Its cable, and that it leads to the port in the proxy's file"
            }
            Port::Tunnel(_) => {
                "Its way to the tunnel's endpoint by UDP, and that this host's firewall lets that in, and TCP port 7465 from the tunnel. `wg show` has each peer's last handshake"
            }
            Port::None => {
                "Its way to `listen` by TCP, and that it was provisioned with `--proxy` and that address"
            }
        };
        let items = self
            .absence()
            .into_iter()
            .flat_map(|_| CHECKLIST.into_iter().chain([path]));
        items.map(str::to_owned).collect()
    }
}
