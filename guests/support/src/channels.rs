//! The channels that the device tree gives this domain.

use core::ops::Range;

use bartizan_client::Channel;
use dtoolkit::fdt::FdtNode;
use dtoolkit::standard::NodeStandard;
use dtoolkit::{Node, Property};

use crate::machine::{machine, ranges, shared_interrupt};

/// This domain's end of a channel.
#[derive(Clone, Debug)]
pub struct End {
    name: &'static str,
    index: u32,
    doorbell: u32,
    halves: [Range<usize>; 2],
}

/// Every channel, in the order of the system file. Start-up has mapped them all.
pub fn all() -> impl Iterator<Item = End> {
    let nodes = machine().tree.root().children();
    let nodes = nodes.filter(|node| node.is_compatible("bartizan,channel"));
    nodes.map(|node| End::read(node).expect("a channel's node is incomplete"))
}

/// The channel called `name`.
pub fn find(name: &str) -> Option<End> {
    all().find(|end| end.name == name)
}

impl End {
    fn read(node: FdtNode<'static>) -> Option<Self> {
        let mut halves = ranges(node);
        Some(Self {
            name: node.property("label")?.value_as().ok()?,
            index: node.property("bartizan,index")?.value_as().ok()?,
            doorbell: shared_interrupt(node)?,
            halves: [halves.next()?, halves.next()?],
        })
    }

    /// The channel's name.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// The channel's index in the system.
    pub fn index(&self) -> u32 {
        self.index
    }

    /// The edge-triggered interrupt that the other end raises.
    pub fn doorbell(&self) -> u32 {
        self.doorbell
    }

    /// The half that this end writes, and then the one that it can only read.
    pub fn halves(&self) -> [Range<usize>; 2] {
        self.halves.clone()
    }

    /// Opens it for reading and writing.
    #[allow(unsafe_code)]
    pub fn open(&self) -> Channel {
        // SAFETY: the tree says that a channel is there, and start-up has mapped it as RAM.
        let channel = unsafe { Channel::open(self.halves[0].start, self.index) };
        channel.expect("the hypervisor set the channel up")
    }
}
