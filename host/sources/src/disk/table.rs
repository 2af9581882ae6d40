//! Reads an MBR with its logical partitions, or a GPT. Partitions have the numbers that Linux gives.

use anyhow::{Context, Result, bail, ensure};
use bytemuck::{Pod, bytes_of_mut, pod_read_unaligned};
use gpt_disk_types::{GptHeader, GptPartitionEntry, MasterBootRecord, MbrPartitionRecord};

use crate::region::Region;

const SECTOR: u64 = 512;
/// The type of the one partition in the MBR that comes before a GPT.
const PROTECTIVE: u8 = 0xEE;
const EXTENDED: [u8; 3] = [0x05, 0x0F, 0x85];
/// As many as Linux allows a disk.
const MAX_PARTITIONS: u32 = 256;
/// A GPT's entries usually take 16 KiB.
const MAX_ENTRY_ARRAY: u64 = 1 << 20;

/// Where a table says that a partition is, in bytes. That need not be within the disk.
pub struct Partition {
    pub number: u32,
    pub offset: u64,
    pub length: u64,
}

pub fn partitions(disk: &Region) -> Result<Vec<Partition>> {
    let mbr: MasterBootRecord = read(disk, 0)?;
    if (mbr.partitions.iter()).any(|record| record.os_indicator == PROTECTIVE) {
        return gpt(disk).context("its GPT cannot be read");
    }
    let mut partitions = Vec::new();
    let mut extended = Vec::new();
    for (record, number) in mbr.partitions.iter().zip(1..) {
        if is_extended(record) {
            extended.push(start(record));
        } else {
            partitions.extend(partition(record, number, 0));
        }
    }
    match extended[..] {
        [] => {}
        [offset] => partitions.extend(logical(disk, offset).context("its extended partition")?),
        _ => bail!("it has more than one extended partition"),
    }
    Ok(partitions)
}

/// Follows the chain of records in the extended partition at `first`. Each has a partition, placed
/// from that record, and a link to the next, placed from the first.
fn logical(disk: &Region, first: u64) -> Result<Vec<Partition>> {
    let mut partitions = Vec::new();
    let mut offset = first;
    for _ in 0..MAX_PARTITIONS {
        let table: MasterBootRecord = read(disk, offset)?;
        // An extended partition with nothing in it need not have a record.
        let is_valid = table.signature == [0x55, 0xAA];
        ensure!(is_valid || offset == first, "its chain is broken");
        if !is_valid {
            return Ok(partitions);
        }
        for record in table.partitions.iter().filter(|it| !is_extended(it)) {
            partitions.extend(partition(record, 5 + partitions.len() as u32, offset));
        }
        match table.partitions.iter().find(|record| is_extended(record)) {
            Some(link) => offset = first + start(link),
            None => return Ok(partitions),
        }
    }
    bail!("it has more than {MAX_PARTITIONS} partitions, or its chain is a loop")
}

fn is_extended(record: &MbrPartitionRecord) -> bool {
    EXTENDED.contains(&record.os_indicator)
}

fn start(record: &MbrPartitionRecord) -> u64 {
    u64::from(record.starting_lba.to_u32()) * SECTOR
}

fn partition(record: &MbrPartitionRecord, number: u32, base: u64) -> Option<Partition> {
    let length = u64::from(record.size_in_lba.to_u32()) * SECTOR;
    (length > 0).then(|| Partition {
        number,
        offset: base + start(record),
        length,
    })
}

fn gpt(disk: &Region) -> Result<Vec<Partition>> {
    const REPAIR: &str = "repair a copy with `sgdisk`";
    // The header is in the second block, and an image does not say how large a block is.
    let mut block = SECTOR;
    let mut header: GptHeader = read(disk, block)?;
    if !header.is_signature_valid() {
        block = 4096;
        header = read(disk, block)?;
    }
    let stated = header.header_crc32;
    ensure!(
        header.is_signature_valid() && stated == header.calculate_header_crc32(),
        "the header is damaged; {REPAIR}"
    );
    let size = header.size_of_partition_entry.to_u32() as usize;
    ensure!(
        size >= size_of::<GptPartitionEntry>(),
        "its entries are too short"
    );
    let array = disk.part(
        header.partition_entry_lba.to_u64().saturating_mul(block),
        u64::from(header.number_of_partition_entries.to_u32()) * size as u64,
    )?;
    let array = array.all(MAX_ENTRY_ARRAY)?;
    ensure!(
        crc32fast::hash(&array) == header.partition_entry_array_crc32.0.to_u32(),
        "the entries are damaged; {REPAIR}"
    );
    let entries = array.chunks_exact(size).map(|entry| {
        pod_read_unaligned::<GptPartitionEntry>(&entry[..size_of::<GptPartitionEntry>()])
    });
    let used = entries.zip(1..).filter(|(entry, _)| entry.is_used());
    let partitions = used.map(|(entry, number)| {
        let offset = entry.starting_lba.to_u64().saturating_mul(block);
        let end = (entry.ending_lba.to_u64().saturating_add(1)).saturating_mul(block);
        Partition {
            number,
            offset,
            length: end.saturating_sub(offset),
        }
    });
    Ok(partitions.collect())
}

fn read<T: Pod>(disk: &Region, offset: u64) -> Result<T> {
    let mut value = T::zeroed();
    disk.fill(offset, bytes_of_mut(&mut value))?;
    Ok(value)
}
