//! A port's two tc filters, on a `clsact` qdisc. The numbers are those of `linux/pkt_cls.h`.
//!
//! They belong to the interface and not to a process or a name. So they outlast the proxy, a flush
//! of the firewall and a rename, and see every frame before a bridge or the host does.

use std::collections::HashMap;
use std::io;

use anyhow::{Context, Result};
use bartizan_ebpf::Program;
use bartizan_netlink::{NLM_F_CREATE, NLM_F_EXCL, Netlink, attribute, encode, number, text};
use nix::libc::{self, TCA_KIND, TCA_OPTIONS};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::dataplane::kernel::ebpf::Direction;

const TC_H_CLSACT: u32 = 0xFFFF_FFF1;
const TCA_CHAIN: u16 = 11;
const TCA_BPF_OPS_LEN: u16 = 4;
const TCA_BPF_OPS: u16 = 5;
const TCA_BPF_FD: u16 = 6;
const TCA_BPF_NAME: u16 = 7;
const TCA_BPF_FLAGS: u16 = 8;
const TCA_BPF_ID: u16 = 11;
const TCA_BPF_FLAG_ACT_DIRECT: u32 = 1;
const TC_ACT_SHOT: u32 = 2;

/// The first priority, and every protocol.
const INFO: u32 = 1 << 16 | (libc::ETH_P_ALL as u16).to_be() as u32;
/// What tells our filter from others. Adding one with this handle replaces the last in one step.
const HANDLE: u32 = 0xB2A7;

/// `struct tcmsg`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    family: u32,
    index: u32,
    handle: u32,
    parent: u32,
    info: u32,
}

impl Header {
    fn filter(index: u32, direction: Direction) -> Self {
        let parent = match direction {
            Direction::Ingress => 0xFFFF_FFF2,
            Direction::Egress => 0xFFFF_FFF3,
        };
        Self {
            family: 0,
            index,
            handle: HANDLE,
            parent,
            info: INFO,
        }
    }

    fn with(&self, attributes: &[(u16, &[u8])]) -> Vec<u8> {
        [self.as_bytes(), &encode(attributes)].concat()
    }
}

/// Our filter on one side of a port.
#[derive(Debug)]
pub struct Filter {
    /// The ID of its eBPF program and its label, unless it is the one that drops everything.
    pub program: Option<(u32, String)>,
    /// No other filter sees a frame before it.
    pub is_first: bool,
}

/// The kind of each interface's ingress qdisc: `clsact`, or `ingress`, which has no egress side.
pub fn qdiscs(netlink: &Netlink) -> Result<HashMap<u32, String>> {
    let entries = netlink.dump(libc::RTM_GETQDISC, Header::new_zeroed().as_bytes())?;
    let decode = |body: &Vec<u8>| {
        let (header, rest) = Header::read_from_prefix(body).ok()?;
        let kind = text(attribute(rest, TCA_KIND)?);
        (header.parent == TC_H_CLSACT).then_some((header.index, kind))
    };
    Ok(entries.iter().filter_map(decode).collect())
}

pub fn add_qdisc(netlink: &Netlink, index: u32) -> Result<()> {
    let header = Header {
        index,
        handle: 0xFFFF_0000,
        parent: TC_H_CLSACT,
        ..Header::new_zeroed()
    };
    let request = header.with(&[(TCA_KIND, b"clsact\0")]);
    let added = netlink.change(libc::RTM_NEWQDISC, NLM_F_CREATE | NLM_F_EXCL, &request);
    added.context("cannot add a clsact qdisc")
}

pub fn find(netlink: &Netlink, index: u32, direction: Direction) -> Result<Option<Filter>> {
    let all = Header {
        handle: 0,
        info: 0,
        ..Header::filter(index, direction)
    };
    // The kernel lists the first chain in the order in which it runs.
    let request = all.with(&[(TCA_CHAIN, 0_u32.as_bytes())]);
    let mut is_first = true;
    for body in netlink.dump(libc::RTM_GETTFILTER, &request)? {
        let (header, rest) = Header::read_from_prefix(&body)
            .ok()
            .context("a filter has no header")?;
        if (header.info, header.handle) == (INFO, HANDLE)
            && attribute(rest, TCA_KIND) == Some(b"bpf\0")
        {
            let options = attribute(rest, TCA_OPTIONS).unwrap_or_default();
            let id = attribute(options, TCA_BPF_ID).and_then(number);
            let program = id.zip(attribute(options, TCA_BPF_NAME).map(text));
            return Ok(Some(Filter { program, is_first }));
        }
        // An entry without a handle only heads those of one priority.
        is_first &= header.handle == 0;
    }
    Ok(None)
}

/// Has one side drop everything. That is classic BPF, so it needs nothing to be loaded first.
pub fn attach_drop(netlink: &Netlink, index: u32, direction: Direction) -> Result<()> {
    let code = (libc::BPF_RET | libc::BPF_K) as u16;
    let instruction = [code.as_bytes(), &[0, 0], TC_ACT_SHOT.as_bytes()].concat();
    let options = [
        (TCA_BPF_OPS_LEN, 1_u16.as_bytes()),
        (TCA_BPF_OPS, &instruction),
    ];
    replace(netlink, index, direction, options)
}

/// Has one side run `program`, which `tc filter show` then calls `label`.
pub fn attach(
    netlink: &Netlink,
    index: u32,
    direction: Direction,
    program: &Program,
    label: &str,
) -> Result<()> {
    let fd = program.fd();
    let label = [label.as_bytes(), &[0]].concat();
    replace(
        netlink,
        index,
        direction,
        [(TCA_BPF_FD, fd.as_bytes()), (TCA_BPF_NAME, &label)],
    )
}

fn replace(
    netlink: &Netlink,
    index: u32,
    direction: Direction,
    [first, second]: [(u16, &[u8]); 2],
) -> Result<()> {
    let options = encode(&[
        first,
        second,
        (TCA_BPF_FLAGS, TCA_BPF_FLAG_ACT_DIRECT.as_bytes()),
    ]);
    let request =
        Header::filter(index, direction).with(&[(TCA_KIND, b"bpf\0"), (TCA_OPTIONS, &options)]);
    netlink
        .change(libc::RTM_NEWTFILTER, NLM_F_CREATE, &request)
        .map_err(|error| match error.downcast_ref().map(io::Error::kind) {
            Some(io::ErrorKind::InvalidInput) => {
                error.context("cannot add a tc filter; has another one priority 1?")
            }
            _ => error.context("cannot add a tc filter"),
        })
}

/// Removes our filter from one side. The qdisc stays, since others may use it.
pub fn detach(netlink: &Netlink, index: u32, direction: Direction) -> Result<()> {
    let request = Header::filter(index, direction).with(&[(TCA_KIND, b"bpf\0")]);
    let removed = netlink.change(libc::RTM_DELTFILTER, 0, &request);
    removed.context("cannot remove a tc filter")
}
