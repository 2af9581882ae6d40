//! Ethernet frames, laid out by hand so that the tests do not share the proxy's parser.

pub const DEVICE_MAC: [u8; 6] = [0x52, 0x54, 0, 0x12, 0x34, 0x56];
pub const GATEWAY_MAC: [u8; 6] = [0x52, 0x55, 10, 0, 2, 2];
pub const IPV4: u16 = 0x0800;
/// Where a DHCP message starts in its frame.
pub const DHCP: usize = 42;

pub fn ethernet(from: [u8; 6], protocol: u16, payload: &[u8]) -> Vec<u8> {
    [&[0xFF; 6], &from, &protocol.to_be_bytes()[..], payload].concat()
}

pub fn udp(from: [u8; 6], source: [u8; 4], ports: [u16; 2], payload: &[u8]) -> Vec<u8> {
    let length = |headers: u16| (headers + payload.len() as u16).to_be_bytes();
    let ip = [
        &[0x45, 0],
        &length(28),
        &[0, 0, 0, 0, 64, 17, 0, 0][..],
        &source,
        &[0xFF; 4],
    ]
    .concat();
    let udp = [
        ports[0].to_be_bytes(),
        ports[1].to_be_bytes(),
        length(8),
        [0, 0],
    ]
    .concat();
    ethernet(from, IPV4, &[&ip, &udp, payload].concat())
}

/// Ordinary traffic.
pub fn traffic(payload: &[u8]) -> Vec<u8> {
    udp(DEVICE_MAC, [10, 0, 2, 15], [4000, 53], payload)
}

fn dhcp(operation: u8, transaction: u8, kind: u8, options: &[u8]) -> Vec<u8> {
    let mut fixed = [0; 236];
    fixed[..8].copy_from_slice(&[operation, 1, 6, 0, 0, 0, 0, transaction]);
    fixed[28..34].copy_from_slice(&DEVICE_MAC);
    [&fixed[..], &[99, 130, 83, 99, 53, 1, kind], options, &[255]].concat()
}

pub fn discover(transaction: u8, options: &[u8]) -> Vec<u8> {
    udp(
        DEVICE_MAC,
        [0; 4],
        [68, 67],
        &dhcp(1, transaction, 1, options),
    )
}

pub fn offer(transaction: u8, options: &[u8]) -> Vec<u8> {
    let mut message = dhcp(2, transaction, 2, options);
    message[16..20].copy_from_slice(&[10, 0, 2, 15]);
    udp(GATEWAY_MAC, [10, 0, 2, 2], [67, 68], &message)
}

/// The transaction of a frame from [`discover`] or [`offer`], or `None` for any other.
pub fn transaction(frame: &[u8]) -> Option<u8> {
    matches!(frame.get(34..38)?, [0, 67, 0, 68] | [0, 68, 0, 67]).then(|| frame[DHCP + 7])
}
