//! The frames that QEMU has recorded beyond the gate.

/// An Ethernet frame on the uplink.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Packet {
    /// The frame, from its destination address on.
    pub bytes: Vec<u8>,
}

impl Packet {
    /// Whether the guest sent it, rather than the user network, whose addresses start with 52:55
    /// or 52:56.
    pub fn is_from_device(&self) -> bool {
        !matches!(self.bytes.get(6..8), Some([0x52, 0x55 | 0x56]))
    }

    /// Whether it is DHCP, which by default is all that crosses a shut gate.
    pub fn is_dhcp(&self) -> bool {
        const UDP: u8 = 17;
        let plain_ipv4 = matches!(self.bytes.get(12..15), Some([0x08, 0x00, 0x45]));
        let ports = self.bytes.get(34..38);
        plain_ipv4
            && self.bytes.get(23) == Some(&UDP)
            && matches!(ports, Some([0, 68, 0, 67] | [0, 67, 0, 68]))
    }
}

/// The whole records of a pcap file that QEMU, on this host, may still be writing.
pub(super) fn packets(file: &[u8]) -> impl Iterator<Item = Packet> {
    const FILE_HEADER: usize = 24;
    let mut rest = file.get(FILE_HEADER..).unwrap_or_default();
    std::iter::from_fn(move || {
        let (header, body) = rest.split_first_chunk::<16>()?;
        let [_seconds, _microseconds, length, _original_length] = header.as_chunks().0 else {
            return None;
        };
        let bytes;
        (bytes, rest) = body.split_at_checked(u32::from_ne_bytes(*length) as usize)?;
        Some(Packet {
            bytes: bytes.to_vec(),
        })
    })
}
