//! The heartbeat ports on one interface, which may come and go.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use nix::net::if_::if_nametoindex;
use tokio::time::{MissedTickBehavior, interval};

use super::packet::PacketSocket;
use crate::config::{BridgePort, Port};
use crate::endpoint::Endpoint;
use crate::fleet::{Fleet, Member};
use crate::lock;

/// How often the interface is looked for, and how long a VLAN stays muted at most.
const LOOK: Duration = Duration::from_secs(1);
/// The most VLANs that are muted at once.
const MAX_MUTED: usize = 256;

struct Listener {
    fleet: Arc<Fleet>,
    interface: String,
    /// The endpoints send through this, and so outlive an interface that is made anew.
    socket: Arc<Mutex<Option<Arc<PacketSocket>>>>,
    endpoints: HashMap<Option<u16>, (Arc<Member>, Endpoint)>,
}

pub async fn listen(fleet: Arc<Fleet>, interface: String) {
    let mut listener = Listener {
        fleet,
        interface,
        socket: Arc::default(),
        endpoints: HashMap::new(),
    };
    let mut looks = interval(LOOK);
    looks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let bound = listener.index();
        let Some(socket) = bound
            .and_then(|index| PacketSocket::open(index).ok())
            .map(Arc::new)
        else {
            looks.tick().await;
            continue;
        };
        *lock(&listener.socket) = Some(socket.clone());
        // A trunk's VLANs share the socket, so one that floods it has to be stopped before that.
        let mut muted = Vec::new();
        loop {
            tokio::task::coop::consume_budget().await;
            tokio::select! {
                // An error tells only that the link has gone down.
                received = socket.receive() => if let Ok((frame, vlan)) = received
                    && !listener.deliver(frame, vlan)
                    && muted.len() < MAX_MUTED
                    && !muted.contains(&vlan.unwrap_or(0))
                {
                    muted.push(vlan.unwrap_or(0));
                    socket.mute(&muted);
                },
                _ = looks.tick() => {
                    if listener.index() != bound {
                        break;
                    }
                    if muted.drain(..).len() > 0 {
                        socket.mute(&[]);
                    }
                }
            }
        }
    }
}

impl Listener {
    fn index(&self) -> Option<u32> {
        if_nametoindex(self.interface.as_str()).ok()
    }

    /// Returns false if no more frames are wanted from `vlan` for now.
    fn deliver(&mut self, frame: Vec<u8>, vlan: Option<u16>) -> bool {
        let port = Port::Bridge(BridgePort {
            interface: self.interface.clone(),
            vlan,
        });
        let Some(member) = self.fleet.roster().on_port(&port) else {
            self.endpoints.remove(&vlan);
            return false;
        };
        if self
            .endpoints
            .get(&vlan)
            .is_none_or(|(owner, _)| !Arc::ptr_eq(owner, &member))
        {
            let socket = self.socket.clone();
            let endpoint = Endpoint::start(&self.fleet, &member, move |frame| {
                if let Some(socket) = &*lock(&socket) {
                    socket.send(frame, vlan);
                }
            });
            self.endpoints.insert(vlan, (member, endpoint));
        }
        self.endpoints
            .get_mut(&vlan)
            .is_some_and(|(_, endpoint)| endpoint.receive(frame))
    }
}
