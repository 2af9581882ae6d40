//! What the proxy receives on one port: heartbeats, and the DHCP of devices whose gates are shut.
//!
//! A frame belongs to the device of its interface and VLAN, whatever addresses it has. A VLAN that
//! sends too much is muted in the kernel for a moment, so that it cannot crowd out the rest of its
//! trunk.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use smoltcp::wire::{EthernetAddress, EthernetFrame};
use tokio::sync::watch;
use tokio::time::{MissedTickBehavior, interval, sleep};

use super::Kernel;
use super::guard::{Binding, PortStatus};
use super::packet::{MAX_FRAME, PacketSocket};
use crate::base::{RateLimiter, lock};
use crate::config::{BridgePort, Port};
use crate::dataplane::endpoint::Endpoint;
use crate::dataplane::filter::{self, Filter, Route};
use crate::fleet::{Fleet, Member};

/// How long a VLAN stays muted at most, and how soon a socket that failed is tried again.
const PERIOD: Duration = Duration::from_secs(1);
/// The most VLANs that are muted at once.
const MAX_MUTED: usize = 256;

struct Listener {
    kernel: Arc<Kernel>,
    fleet: Arc<Fleet>,
    interface: String,
    /// The endpoints send through this, and so outlive an interface that is made anew.
    socket: Arc<Mutex<Option<Arc<PacketSocket>>>>,
    devices: HashMap<Option<u16>, Box<VlanDevice>>,
    complaints: RateLimiter,
}

/// The device of one VLAN, or of the whole port.
struct VlanDevice {
    member: Arc<Member>,
    endpoint: Endpoint,
    filter: Filter,
}

/// Listens on whichever interface `status` gives for that name.
pub async fn listen(
    kernel: Arc<Kernel>,
    fleet: Arc<Fleet>,
    interface: String,
    mut status: watch::Receiver<PortStatus>,
) {
    let mut listener = Listener {
        kernel,
        fleet,
        interface,
        socket: Arc::default(),
        devices: HashMap::new(),
        complaints: RateLimiter::new(1, Duration::from_secs(600)),
    };
    loop {
        let binding = status.borrow().binding;
        tokio::select! {
            () = listener.serve(binding) => {}
            has_ended = async { status.wait_for(|status| status.binding != binding).await.is_err() } => {
                if has_ended {
                    return;
                }
            }
        }
    }
}

impl Listener {
    /// Never ends.
    async fn serve(&mut self, binding: Option<Binding>) {
        *lock(&self.socket) = None;
        let Some(binding) = binding else {
            return std::future::pending().await;
        };
        let socket = Arc::new(self.open(binding).await);
        *lock(&self.socket) = Some(socket.clone());
        let mut ticks = interval(PERIOD);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        // A trunk's VLANs share the socket, so one that floods it has to be stopped before that.
        let mut muted = Vec::new();
        let mut buffer = vec![0; MAX_FRAME];
        loop {
            tokio::task::coop::consume_budget().await;
            tokio::select! {
                // An error tells only that the link has gone down.
                received = socket.receive(&mut buffer) => if let Ok((frame, vlan)) = received
                    && !self.deliver(&socket, binding, frame, vlan)
                    && muted.len() < MAX_MUTED
                    && !muted.contains(&vlan.unwrap_or(0))
                {
                    if muted.is_empty() {
                        ticks.reset();
                    }
                    muted.push(vlan.unwrap_or(0));
                    self.mute(&socket, &muted);
                },
                _ = ticks.tick(), if !muted.is_empty() => {
                    // Until this works it is tried at each tick, or those VLANs would stay unheard.
                    if self.mute(&socket, &[]) {
                        muted.clear();
                    }
                }
            }
        }
    }

    /// Returns whether that has worked.
    fn mute(&mut self, socket: &PacketSocket, vlans: &[u16]) -> bool {
        let outcome = socket.mute(vlans);
        if let Err(error) = &outcome
            && self.complaints.try_acquire(Instant::now())
        {
            let name = &self.interface;
            self.fleet.journal.record(format_args!(
                "cannot change which VLANs of {name} are muted: {error}"
            ));
        }
        outcome.is_ok()
    }

    async fn open(&self, binding: Binding) -> PacketSocket {
        let mut has_complained = false;
        loop {
            match PacketSocket::open(binding.index) {
                Ok(socket) => return socket,
                Err(error) if !has_complained => {
                    let name = &self.interface;
                    self.fleet.journal.record(format_args!(
                        "cannot listen on {name}, still trying: {error}"
                    ));
                    has_complained = true;
                }
                Err(_) => {}
            }
            sleep(PERIOD).await;
        }
    }

    /// Returns false if no more frames are wanted from `vlan` for now.
    fn deliver(
        &mut self,
        socket: &PacketSocket,
        binding: Binding,
        frame: Vec<u8>,
        vlan: Option<u16>,
    ) -> bool {
        let Some(device) = self.device(vlan) else {
            return false;
        };
        if filter::is_for_proxy(&frame) {
            return device.endpoint.receive(frame);
        }
        // The rest is DHCP, which an open gate has passed as it was.
        let is_within_rate = device.endpoint.count_frame();
        if !is_within_rate || device.member.lease_id().is_some() {
            return is_within_rate;
        }
        let Self {
            fleet,
            kernel,
            interface,
            devices,
            ..
        } = self;
        let device = devices.get_mut(&vlan).expect("it has just been found");
        let port = BridgePort {
            interface: interface.clone(),
            vlan,
        };
        let now = Instant::now();
        device.filter.except(&fleet.roster().exceptions);
        if let Route::Replace(mut request) = device.filter.outbound(&frame, false, now) {
            if let Some(transaction) = device.filter.dhcp_transaction() {
                kernel.change(|leases| leases.expect_dhcp(port.seat(), transaction.to_be_bytes()));
            }
            let mut ethernet = EthernetFrame::new_unchecked(&mut request);
            ethernet.set_src_addr(EthernetAddress(binding.stand_in));
            socket.send_as_device(request, vlan);
        } else if let Route::Replace(reply) = device.filter.inbound(&frame, false, now) {
            socket.send(reply, vlan);
        }
        true
    }

    fn device(&mut self, vlan: Option<u16>) -> Option<&mut VlanDevice> {
        if self
            .devices
            .get(&vlan)
            .is_none_or(|device| device.member.is_removed())
        {
            self.devices.remove(&vlan);
            let interface = self.interface.clone();
            let member = self
                .fleet
                .roster()
                .on_port(&Port::Bridge(BridgePort { interface, vlan }))?;
            let socket = self.socket.clone();
            let endpoint = Endpoint::new(&self.fleet, &member, move |frame| {
                if let Some(socket) = &*lock(&socket) {
                    socket.send(frame, vlan);
                }
            });
            let device = VlanDevice {
                member,
                endpoint,
                filter: Filter::default(),
            };
            self.devices.insert(vlan, Box::new(device));
        }
        self.devices.get_mut(&vlan).map(Box::as_mut)
    }
}
