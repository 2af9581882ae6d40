//! Small releases that no board could boot, and a sender with no mind of its own.

use std::fs::File;
use std::io::{Seek, Write};
use std::path::Path;
use std::rc::Rc;

use anyhow::Result;
use bartizan_abi::bundle::CHUNK;
use bartizan_abi::card::{BOOTING, ROOT_HEADER};
use bartizan_abi::monitor::Release;
use bartizan_abi::update::{MAX_DATA, Outcome, Stage, Standing, Step};
use bartizan_bundle::{Bundle, Contents};
use bartizan_fakes::board::{Booted, Hardware};
use bartizan_fakes::device;
use bartizan_keys::signing::SecretKey;
use bartizan_pack::padded;
use zerocopy::FromZeros;

/// A release of four chunks and a root of two.
#[derive(Clone)]
pub struct Sample {
    pub version: u8,
    pub security: u8,
    pub board: &'static str,
    pub name: &'static str,
    pub key: Rc<SecretKey>,
    pub boot_chunks: usize,
    pub root_chunks: usize,
}

impl Sample {
    pub fn new(version: u8) -> Self {
        Self {
            version,
            security: 0,
            board: "qemu-virt",
            name: "pump",
            key: SecretKey::new(&[1; _]).into(),
            boot_chunks: 4,
            root_chunks: 2,
        }
    }

    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    /// It starts with its version and level. Its second chunk is every release's, and its third is zeros.
    pub fn boot(&self) -> Vec<u8> {
        let mut bytes = vec![self.version; self.boot_chunks * CHUNK];
        bytes[1] = self.security;
        bytes[CHUNK..2 * CHUNK].fill(0xEE);
        bytes[2 * CHUNK..3 * CHUNK].fill(0);
        bytes
    }

    pub fn root(&self) -> Vec<u8> {
        vec![!self.version; self.root_chunks * CHUNK]
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        let mut root = tempfile::tempfile()?;
        root.write_all(&self.root())?;
        root.rewind()?;
        let contents = Contents {
            board: padded(self.board),
            fits: &[padded(self.name)],
            version: self.version.into(),
            security: self.security.into(),
            reference: &device::reference(self.version),
            boot: &self.boot(),
            root: Some((&root, self.root().len() as u64)),
        };
        Ok(bartizan_bundle::write(
            &File::create(path)?,
            &contents,
            &self.key,
        )?)
    }

    pub fn bundle(&self) -> Result<Bundle> {
        let file = tempfile::NamedTempFile::new()?;
        self.write(file.path())?;
        Bundle::open(file.path())
    }

    /// A new board, whose card has this release.
    pub fn card(&self) -> Hardware {
        let mut hardware = Hardware::new(true);
        let table = hardware.table();
        hardware.put(table.span(BOOTING).start, &self.boot());
        hardware.put(
            table.root(BOOTING).unwrap().start + ROOT_HEADER,
            &self.root(),
        );
        hardware
    }

    /// Whether all of it is in that slot.
    pub fn is_in(&self, hardware: &Hardware, slot: usize) -> bool {
        let table = hardware.table();
        let root = table.root(slot).unwrap().start + ROOT_HEADER;
        let has = |offset, bytes: Vec<u8>| hardware.get(offset, bytes.len()) == bytes;
        has(table.span(slot).start, self.boot()) && has(root, self.root())
    }

    /// Those that release 1 of `security` level 1 refuses when they are offered, with its reasons.
    pub fn refused(self) -> [(Self, Outcome); 8] {
        let changed = |change: fn(&mut Self)| self.clone().with(|it| it.security = 1).with(change);
        [
            (
                changed(|it| it.key = SecretKey::development().into()),
                Outcome::WRONG_KEY,
            ),
            (changed(|it| it.name = "fan"), Outcome::OTHER_SYSTEM),
            (changed(|it| it.board = "other"), Outcome::OTHER_SYSTEM),
            (changed(|it| it.version = 1), Outcome::NOT_NEWER),
            (changed(|it| it.version = 0), Outcome::NOT_NEWER),
            (changed(|it| it.security = 0), Outcome::SUPERSEDED),
            (changed(|it| it.root_chunks = 64), Outcome::TOO_LARGE),
            (changed(|it| it.root_chunks = 0), Outcome::OTHER_LAYOUT),
        ]
    }
}

/// Resets `hardware`, and starts whichever sample its loader takes.
pub fn start(hardware: &mut Hardware) -> Result<Booted> {
    Booted::start(hardware, Sample::new(0).key.public(), |slot| Release {
        version: slot[0].into(),
        security: slot[1].into(),
        board: padded("qemu-virt"),
        name: padded("pump"),
        ..Release::new_zeroed()
    })
}

/// Takes a step, and answers it.
pub type Device<'a> = &'a mut dyn FnMut(Step<'_>) -> Standing;

pub fn offer(device: Device<'_>, bundle: &Bundle) -> Standing {
    let head = &bundle.head;
    let again = |_| {
        Some(device(Step::Begin { attempt: 77, head })).filter(|it| it.outcome != Outcome::BUSY)
    };
    (0..100).find_map(again).expect("Linux lets go of the card")
}

/// Sends `bytes` as the rest of the chunk at `index`, and asks for them to be written.
pub fn send_chunk(device: Device<'_>, bundle: &Bundle, index: usize, bytes: &[u8]) -> Standing {
    let received = device(Step::Query).received.get();
    for (offset, piece) in (received..).step_by(MAX_DATA).zip(bytes.chunks(MAX_DATA)) {
        device(Step::Data(offset, piece));
    }
    let [digest, next] = bundle.step(index).unwrap();
    device(Step::Chunk { digest, next })
}

/// Delivers `bundle` until it is staged or a step fails. Also returns how many chunks were asked for.
pub fn deliver(device: Device<'_>, bundle: &Bundle) -> (Standing, usize) {
    let mut standing = offer(device, bundle);
    let mut sent = 0;
    while standing.stage == Stage::RECEIVING {
        let index = standing.written.get() as usize;
        let bytes = match standing.outcome {
            Outcome::DONE | Outcome::BUSY => Vec::new(),
            Outcome::NEEDS_DATA => bundle
                .chunk(index)
                .unwrap()
                .split_off(standing.received.get() as usize),
            _ => break,
        };
        sent += usize::from(!bytes.is_empty());
        standing = send_chunk(device, bundle, index, &bytes);
    }
    (standing, sent)
}

/// Offers `bundle` with each kind of alteration, none of which may get a chunk written.
pub fn assert_alterations_are_refused(device: Device<'_>, bundle: &Bundle) -> Result<()> {
    let mut head = bundle.head;
    head[head.len() / 2] ^= 1;
    assert_eq!(
        device(Step::Begin {
            attempt: 1,
            head: &head
        })
        .outcome,
        Outcome::ALTERED
    );
    assert_eq!(
        device(Step::Begin {
            attempt: 1,
            head: &[0; _]
        })
        .outcome,
        Outcome::FOREIGN
    );

    assert_eq!(offer(device, bundle).outcome, Outcome::DONE);
    let mut chunk = bundle.chunk(0)?;
    chunk[CHUNK - 1] ^= 1;
    assert_eq!(
        send_chunk(device, bundle, 0, &chunk).outcome,
        Outcome::ALTERED
    );
    // A true chunk in another's place, a chunk that is cut short, and a bundle that is.
    assert_eq!(send_chunk(device, bundle, 1, &[]).outcome, Outcome::ALTERED);
    assert_eq!(
        send_chunk(device, bundle, 0, &chunk[..100]).outcome,
        Outcome::NEEDS_DATA
    );
    assert_eq!(device(Step::Data(0, &[1])).outcome, Outcome::OUT_OF_ORDER);
    let last = device(Step::Try);
    assert_eq!(
        (last.outcome, last.written.get()),
        (Outcome::OUT_OF_ORDER, 0)
    );
    Ok(())
}
