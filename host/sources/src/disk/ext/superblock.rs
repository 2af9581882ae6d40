//! Refuses a file system that cannot be listed whole, or whose sizes the library would allocate by,
//! and finds the bytes of an inode.
//!
//! The fields have the names of Linux's `ext4_super_block` and `ext4_group_desc`.

use anyhow::{Result, bail, ensure};

use crate::kind::MOUNT;
use crate::region::Region;

const S_BLOCKS_COUNT_LO: usize = 0x04;
const S_FIRST_DATA_BLOCK: usize = 0x14;
const S_LOG_BLOCK_SIZE: usize = 0x18;
const S_BLOCKS_PER_GROUP: usize = 0x20;
const S_INODES_PER_GROUP: usize = 0x28;
const S_STATE: usize = 0x3A;
const S_INODE_SIZE: usize = 0x58;
const S_FEATURE_INCOMPAT: usize = 0x60;
const S_DESC_SIZE: usize = 0xFE;
const S_BLOCKS_COUNT_HI: usize = 0x150;
const BG_INODE_TABLE_LO: usize = 0x08;
const BG_INODE_TABLE_HI: usize = 0x28;

const ERROR_FS: u64 = 0x2;
const INCOMPAT_RECOVER: u64 = 0x4;
const INCOMPAT_64BIT: u64 = 0x80;
/// The features that the library lacks and `mke2fs` offers, by its names for them.
const UNSUPPORTED: [(u64, &str); 6] = [
    (0x8, "journal_dev"),
    (0x10, "meta_bg"),
    (0x400, "ea_inode"),
    (0x4000, "large_dir"),
    (0x8000, "inline_data"),
    (0x2_0000, "casefold"),
];
/// Enough for 32 TiB, with blocks of 4 KiB.
const MAX_GROUPS: u64 = 1 << 18;

pub struct Superblock {
    pub block_size: u64,
    groups: u64,
    inodes_per_group: u64,
    inode_size: u64,
    descriptor_size: u64,
}

impl Superblock {
    pub fn read(region: &Region) -> Result<Self> {
        const DAMAGED: &str = "its ext superblock is damaged";
        let mut bytes = [0; 1024];
        region.fill(1024, &mut bytes)?;
        let features = le32(&bytes, S_FEATURE_INCOMPAT);
        // The library can replay a journal, but stops in silence where the log wraps around.
        ensure!(
            features & INCOMPAT_RECOVER == 0,
            "it is mounted or was not shut down, so its journal needs recovery; \
             run `e2fsck -f` on a copy, and list that"
        );
        ensure!(
            le16(&bytes, S_STATE) & ERROR_FS == 0,
            "Linux found errors in it; run `e2fsck -f` on a copy, and list that"
        );
        if let Some((_, name)) = UNSUPPORTED.iter().find(|(bit, _)| features & bit != 0) {
            bail!("it has ext4's feature `{name}`, which cannot be read; {MOUNT}");
        }

        let mut blocks = le32(&bytes, S_BLOCKS_COUNT_LO);
        let mut descriptor_size = 32;
        // The library takes the upper half whether or not the feature is on.
        blocks |= le32(&bytes, S_BLOCKS_COUNT_HI) << 32;
        if features & INCOMPAT_64BIT != 0 {
            descriptor_size = le16(&bytes, S_DESC_SIZE);
            ensure!((64..=1024).contains(&descriptor_size), DAMAGED);
        }
        let log_block_size = le32(&bytes, S_LOG_BLOCK_SIZE);
        ensure!(log_block_size <= 6, DAMAGED);
        let block_size = 1024 << log_block_size;
        ensure!(
            blocks.saturating_mul(block_size) <= region.length(),
            "its ext file system is cut short"
        );
        let blocks_per_group = le32(&bytes, S_BLOCKS_PER_GROUP);
        let inodes_per_group = le32(&bytes, S_INODES_PER_GROUP);
        let inode_size = le16(&bytes, S_INODE_SIZE);
        let first_block = le32(&bytes, S_FIRST_DATA_BLOCK);
        let is_sound = blocks_per_group > 0
            && inodes_per_group > 0
            && first_block < blocks
            && descriptor_size.is_power_of_two()
            && inode_size.is_power_of_two()
            && (128..=block_size).contains(&inode_size);
        ensure!(is_sound, DAMAGED);
        let groups = (blocks - first_block).div_ceil(blocks_per_group);
        ensure!(
            groups <= MAX_GROUPS,
            "it has more than {MAX_GROUPS} block groups"
        );
        Ok(Self {
            block_size,
            groups,
            inodes_per_group,
            inode_size,
            descriptor_size,
        })
    }

    /// How many bytes the group descriptors take.
    pub fn descriptors_size(&self) -> u64 {
        self.groups * self.descriptor_size
    }

    /// The part that every inode has of the one with `number`, which counts from 1.
    pub fn inode(&self, region: &Region, number: u32) -> Result<[u8; 128]> {
        let index = u64::from(number - 1);
        let group = index / self.inodes_per_group;
        ensure!(group < self.groups, "its inode does not exist");
        // The descriptors start in the block after the superblock's.
        let descriptors = self.block_size.max(2048);
        let mut descriptor = [0; 64];
        region.fill(
            descriptors + group * self.descriptor_size,
            &mut descriptor[..self.descriptor_size.min(64) as usize],
        )?;
        let table =
            le32(&descriptor, BG_INODE_TABLE_HI) << 32 | le32(&descriptor, BG_INODE_TABLE_LO);
        let within = index % self.inodes_per_group * self.inode_size;
        let offset = table.saturating_mul(self.block_size).saturating_add(within);
        let mut inode = [0; _];
        region.fill(offset, &mut inode)?;
        Ok(inode)
    }
}

pub fn le16(bytes: &[u8], offset: usize) -> u64 {
    u16::from_le_bytes([bytes[offset], bytes[offset + 1]]).into()
}

pub fn le32(bytes: &[u8], offset: usize) -> u64 {
    le16(bytes, offset + 2) << 16 | le16(bytes, offset)
}
