//! The other end of the cable: a host that has every address, and sends each IPv4 packet back as
//! its own.
//!
//! So a connection to a neighbour arrives as one from that neighbour, and both its ends are the real
//! Linux. Swapping two addresses changes no checksum.

const MAC: [u8; 6] = [0x02, 0, 0, 0, 0, 0x02];
const IPV4: [u8; 2] = [0x08, 0x00];
const ARP: [u8; 2] = [0x08, 0x06];
const ARP_REQUEST: u8 = 1;
const ARP_REPLY: u8 = 2;

/// Turns `frame` into the answer to it. False if it gets none.
pub fn answer(frame: &mut [u8]) -> bool {
    let Some((header, packet)) = frame.split_at_mut_checked(14) else {
        return false;
    };
    match [header[12], header[13]] {
        IPV4 if packet.len() >= 20 => packet[12..20].rotate_left(4),
        ARP if packet.len() >= 28 && packet[7] == ARP_REQUEST => {
            packet[7] = ARP_REPLY;
            packet[8..28].rotate_left(10);
            packet[8..14].copy_from_slice(&MAC);
        }
        _ => return false,
    }
    header.copy_within(6..12, 0);
    header[6..12].copy_from_slice(&MAC);
    true
}
