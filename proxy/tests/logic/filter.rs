//! Hostile frames against the filter.

use std::time::{Duration, Instant};

use bartizan_abi::wire::{DEVICE, PROXY};
use bartizan_proxy::dataplane::filter::{Filter, MAX_FRAME, PROXY_MAC, Route};
use proptest::prelude::*;

use crate::frames::*;

const ARP: u16 = 0x0806;
const IPV6: u16 = 0x86DD;
const OPEN: bool = true;
const SHUT: bool = false;

fn outbound(frame: &[u8], open: bool) -> Route {
    Filter::default().outbound(frame, open, Instant::now())
}

/// The route of a frame from the uplink, just after the device has asked for a lease.
fn inbound(frame: &[u8], open: bool) -> Route {
    let mut filter = Filter::default();
    filter.outbound(&discover(1, &[]), SHUT, Instant::now());
    filter.inbound(frame, open, Instant::now())
}

fn replacement(route: Route) -> Vec<u8> {
    match route {
        Route::Replace(frame) => frame,
        other => panic!("{other:?}"),
    }
}

fn arp(sender: [u8; 4], target: [u8; 4]) -> Vec<u8> {
    let request = [
        &[0, 1, 8, 0, 6, 4, 0, 1][..],
        &DEVICE_MAC,
        &sender,
        &[0; 6],
        &target,
    ];
    ethernet(DEVICE_MAC, ARP, &request.concat())
}

fn tagged(frame: &[u8], tag: u16) -> Vec<u8> {
    [&frame[..12], &tag.to_be_bytes(), &[0, 0], &frame[12..]].concat()
}

fn patched(frame: &[u8], offset: usize, bytes: &[u8]) -> Vec<u8> {
    let mut frame = frame.to_vec();
    frame[offset..][..bytes.len()].copy_from_slice(bytes);
    frame
}

/// Frames that resemble `dhcp` or other set-up, and are not address set-up that may cross.
fn lookalikes(dhcp: &[u8]) -> Vec<(&'static str, Vec<u8>)> {
    vec![
        ("ordinary traffic", traffic(b"data")),
        ("ARP", arp([10, 0, 2, 15], [10, 0, 2, 2])),
        ("IPv6", ethernet(DEVICE_MAC, IPV6, &dhcp[14..])),
        ("a VLAN tag", tagged(dhcp, 0x8100)),
        ("two VLAN tags", tagged(&tagged(dhcp, 0x8100), 0x88A8)),
        ("a first fragment", patched(dhcp, 20, &[0x20, 0])),
        ("a later fragment", patched(dhcp, 20, &[0, 1])),
        ("TCP", patched(dhcp, 23, &[6])),
        ("another port", patched(dhcp, 36, &[0, 53])),
        ("another client", patched(dhcp, DHCP + 28, &[2])),
        ("no DHCP cookie", patched(dhcp, DHCP + 236, &[0])),
        (
            "an INFORM",
            patched(&patched(dhcp, DHCP, &[1]), DHCP + 242, &[8]),
        ),
        (
            "the heartbeat port of another host",
            patched(&patched(dhcp, 23, &[6]), 36, &PROXY.port().to_be_bytes()),
        ),
    ]
}

#[test]
fn only_an_open_gate_passes_what_is_not_address_set_up() {
    for (name, frame) in lookalikes(&discover(1, &[])) {
        assert_eq!(outbound(&frame, SHUT), Route::Drop, "{name}");
        assert_eq!(outbound(&frame, OPEN), Route::Forward, "{name}");
    }
    for (name, frame) in lookalikes(&offer(1, &[])) {
        assert_eq!(inbound(&frame, SHUT), Route::Drop, "{name}");
        assert_eq!(inbound(&frame, OPEN), Route::Forward, "{name}");
    }
}

#[test]
fn truncated_and_oversized_frames_go_nowhere() {
    let request = discover(1, &[]);
    let reply = offer(1, &[]);
    for length in 0..request.len() {
        assert_eq!(outbound(&request[..length], SHUT), Route::Drop);
        assert_eq!(inbound(&reply[..length], SHUT), Route::Drop);
    }
    assert_eq!(outbound(&traffic(&[0; MAX_FRAME]), OPEN), Route::Drop);
}

#[test]
fn heartbeats_never_reach_the_uplink() {
    for frame in [
        arp(DEVICE.octets(), PROXY.ip().octets()),
        patched(&traffic(b"to its IP address"), 30, &PROXY.ip().octets()),
        patched(&traffic(b"to its Ethernet address"), 0, &PROXY_MAC.0),
    ] {
        assert_eq!(outbound(&frame, OPEN), Route::Heartbeat);
        assert_eq!(outbound(&frame, SHUT), Route::Heartbeat);
    }
}

#[test]
fn the_uplink_cannot_speak_as_the_proxy() {
    for frame in [
        arp(PROXY.ip().octets(), DEVICE.octets()),
        udp(GATEWAY_MAC, PROXY.ip().octets(), [1, 2], b""),
        udp(PROXY_MAC.0, [10, 0, 2, 2], [1, 2], b""),
    ] {
        assert_eq!(inbound(&frame, OPEN), Route::Drop);
        assert_eq!(
            inbound(&tagged(&tagged(&frame, 0x8100), 0x88A8), OPEN),
            Route::Drop
        );
    }
}

#[test]
fn a_lease_keeps_what_a_client_needs() {
    let contains = |frame: &[u8], option: &[u8]| frame.windows(option.len()).any(|at| at == option);
    let asked = [[50, 4, 10, 0, 2, 15], [54, 4, 10, 0, 2, 2]];
    let request = replacement(outbound(&discover(9, asked.as_flattened()), SHUT));
    assert_eq!(transaction(&request), Some(9));
    assert!(asked.iter().all(|option| contains(&request, option)));

    let given = [
        [1, 4, 255, 255, 255, 0],
        [3, 4, 10, 0, 2, 2],
        [6, 4, 10, 0, 2, 3],
        [51, 4, 0, 1, 0, 0],
        asked[1],
    ];
    let reply = replacement(inbound(&offer(1, given.as_flattened()), SHUT));
    assert_eq!(reply[DHCP + 16..][..4], [10, 0, 2, 15]);
    assert!(given.iter().all(|option| contains(&reply, option)));
}

#[test]
fn requests_are_rate_limited() {
    let mut filter = Filter::default();
    let start = Instant::now();
    let mut crossings = |second| {
        let now = start + Duration::from_secs(second);
        (0..100)
            .filter(|_| filter.outbound(&discover(1, &[]), SHUT, now) != Route::Drop)
            .count()
    };
    assert_eq!([0, 0, 1, 4, 1000].map(&mut crossings), [8, 0, 1, 3, 8]);
}

#[test]
fn only_a_few_replies_cross_and_only_to_the_latest_request() {
    let mut filter = Filter::default();
    assert_eq!(
        filter.inbound(&offer(1, &[]), SHUT, Instant::now()),
        Route::Drop
    );
    filter.outbound(&discover(1, &[]), SHUT, Instant::now());
    let mut crossings = |id| {
        (0..100)
            .filter(|_| filter.inbound(&offer(id, &[]), SHUT, Instant::now()) != Route::Drop)
            .count()
    };
    assert_eq!([2, 1].map(&mut crossings), [0, 4]);
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(1000))]

    #[test]
    fn data_hidden_in_dhcp_does_not_cross(hidden: [u8; 32], option in prop::sample::select(&[12, 43, 55, 60, 61, 224][..])) {
        let options = [&[option, 32][..], &hidden].concat();
        let stuff = |frame: Vec<u8>| {
            // The destination, the IP identification, `secs`, `siaddr` and `giaddr`, the padding
            // of `chaddr`, `sname`, `file`, and a trailer after the datagram.
            let places = [(0, 6), (18, 2), (DHCP + 8, 2), (DHCP + 20, 8), (DHCP + 34, 10), (DHCP + 44, 32), (DHCP + 108, 32)];
            let frame = places.iter().fold(frame, |frame, &(at, count)| patched(&frame, at, &hidden[..count]));
            [&frame[..], &hidden].concat()
        };
        prop_assert_eq!(
            replacement(outbound(&stuff(discover(1, &options)), SHUT)),
            replacement(outbound(&discover(1, &[]), SHUT))
        );
        prop_assert_eq!(
            replacement(inbound(&stuff(offer(1, &options)), SHUT)),
            replacement(inbound(&offer(1, &[]), SHUT))
        );
    }

    #[test]
    fn no_mutation_gets_more_than_a_short_dhcp_message_through_a_shut_gate(
        options in prop::collection::vec(0..64u8, 0..40),
        changes in prop::collection::vec((prop_oneof![12..46usize, 0..283usize], any::<u8>()), 0..4),
    ) {
        let mutate = |frame| changes.iter().fold(frame, |frame: Vec<u8>, &(at, byte)| patched(&frame, at, &[byte]));
        for route in [outbound(&mutate(discover(1, &options)), SHUT), inbound(&mutate(offer(1, &options)), SHUT)] {
            match route {
                Route::Replace(frame) => prop_assert!(transaction(&frame).is_some() && frame.len() == DHCP + 300),
                other => prop_assert_eq!(other, Route::Drop),
            }
        }
    }
}
