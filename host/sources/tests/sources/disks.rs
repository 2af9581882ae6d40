//! File systems that `mke2fs` made, bare or in a table that `sfdisk` wrote.

use std::fs;

use anyhow::Result;

use crate::rig::Folder;

const MIB: u64 = 1 << 20;
const SUPERBLOCK: u64 = 1024;
/// Has no checksums, so that a test can change any byte.
const UNCHECKED: &str = "-t ext4 -b 1024 -O ^metadata_csum";

impl Folder {
    /// Makes `fs`, of 3 MiB.
    fn mke2fs(&self, options: &str, tree: &str) -> Result<()> {
        self.sh("rm -f fs")?;
        let line = format!("mke2fs -q {options} -d {tree} fs 3M");
        self.tool("e2fsprogs", &line, "").map(drop)
    }

    fn debugfs(&self, commands: &str) -> Result<String> {
        let said = self.tool("e2fsprogs", "debugfs -w -f - fs", commands)?;
        Ok(String::from_utf8(said)?)
    }

    /// Makes `disk`, with a file system of each tree at its offset in MiB.
    fn disk(&self, table: &str, trees: &[(u64, &str)]) -> Result<()> {
        self.sh("rm -f disk && truncate -s 20M disk")?;
        self.tool("fdisk", "sfdisk -q disk", table)?;
        for (offset, tree) in trees {
            self.mke2fs("-t ext4", tree)?;
            self.patch("disk", offset * MIB, &fs::read(self.path("fs"))?)?;
        }
        Ok(())
    }
}

#[test]
fn every_generation_of_ext_gives_the_files_of_its_tree() -> Result<()> {
    let folder = Folder::new()?;
    folder
        .sh("mkdir root/many && cd root/many && for n in $(seq 300); do echo $n > file-$n; done")?;
    // With the smallest blocks, ext2 reaches this through two levels of indirect blocks.
    folder.sh("echo far | dd of=root/far bs=1k seek=600 status=none")?;
    for options in [
        "-t ext2 -b 1024 -I 128",
        "-t ext3 -b 2048",
        "-t ext4 -b 1024 -g 1024 -O ^64bit,^has_journal,^resize_inode",
        "-t ext4 -b 1024 -O bigalloc -C 2048",
        "-t ext4 -b 1024 -O ^metadata_csum,uninit_bg,quota",
        "-t ext4 -b 4096 -O metadata_csum_seed",
    ] {
        println!("{options}");
        folder.mke2fs(&format!("{options} -N 400"), "root")?;
        folder.assert_lists("fs", "root")?;
    }
    // This gives the large folder an index.
    folder.tool("e2fsprogs", "e2fsck -fyD fs", "")?;
    folder.sh("gzip -1 < fs > compressed")?;
    folder.assert_lists("compressed", "root")?;
    Ok(())
}

#[test]
fn blocks_that_were_allocated_and_never_written_are_zeros() -> Result<()> {
    let folder = Folder::new()?;
    folder.mke2fs("-t ext4 -b 1024", "root")?;
    folder.debugfs("fallocate /opt/holes 0 290")?;
    for index in [0, 40, 290] {
        let said = folder.debugfs(&format!("bmap /opt/holes {index}\n"))?;
        let block = said.lines().find_map(|line| line.strip_suffix(" (uninit)"));
        folder.patch("fs", block.expect(&said).parse::<u64>()? * 1024, b"stale")?;
    }
    folder.assert_lists("fs", "root")?;
    Ok(())
}

#[test]
fn a_file_system_that_cannot_be_listed_whole_is_refused() -> Result<()> {
    let folder = Folder::new()?;
    for (commands, cause) in [
        ("feature needs_recovery", "journal needs recovery"),
        ("ssv state 3", "Linux found errors"),
        ("feature inline_data", "`inline_data`"),
        ("feature meta_bg", "`meta_bg`"),
        ("sif /etc/nothing block[1] 0x60004", "extents are damaged"),
        ("ln /usr /usr/bin/loop", "in two places"),
        (
            "sif /etc/nothing flags 0x80800",
            "/etc/nothing: it is encrypted",
        ),
        ("sif /etc/nothing size 0x1100000000", "more than 64GiB"),
    ] {
        folder.mke2fs("-t ext4", "root")?;
        folder.debugfs(commands)?;
        folder.assert_refuses("fs", cause);
    }
    for (offset, bytes, cause) in [
        (0x18, &[21][..], "superblock is damaged"),
        (0x20, &[0; 4], "superblock is damaged"),
        (0x58, &[8, 0], "superblock is damaged"),
        (0xFE, &[32, 0], "superblock is damaged"),
        (0x28, &[4, 0, 0, 0], "inode does not exist"),
        (0x150, &[1], "cut short"),
    ] {
        folder.mke2fs(UNCHECKED, "root")?;
        folder.patch("fs", SUPERBLOCK + offset, bytes)?;
        folder.assert_refuses("fs", cause);
    }
    // A gibibyte, with a group for each block.
    folder.mke2fs(UNCHECKED, "root")?;
    folder.sh("truncate -s 1G fs")?;
    folder.patch("fs", SUPERBLOCK + 0x04, &(1_u32 << 20).to_le_bytes())?;
    folder.patch("fs", SUPERBLOCK + 0x20, &1_u32.to_le_bytes())?;
    folder.assert_refuses("fs", "block groups");
    Ok(())
}

#[test]
fn a_tree_of_extents_that_loops_is_refused() -> Result<()> {
    let folder = Folder::new()?;
    folder.mke2fs(UNCHECKED, "root")?;
    let said = folder.debugfs("stat /opt/holes")?;
    let after = said.split_once("(ETB0):").expect("it has a leaf").1;
    let leaf: u32 = after.split(',').next().unwrap().parse()?;
    // One entry, at depth 1, which points to this same block.
    let node = [0x1_F30A, 0x1_0054, 0, 0, leaf, 0].map(u32::to_le_bytes);
    folder.patch("fs", u64::from(leaf) * 1024, node.as_flattened())?;
    folder.assert_refuses("fs", "/opt/holes: its extents are damaged");
    Ok(())
}

#[test]
fn a_tree_of_extents_that_multiplies_is_refused() -> Result<()> {
    const FREE: u32 = 3000;
    let folder = Folder::new()?;
    folder.mke2fs(UNCHECKED, "root")?;
    // The entries of each node all point to the one node below it.
    for depth in 0..4 {
        let header = [84 << 16 | 0xF30A, depth << 16 | 84, 0];
        let entries = [[0, FREE + depth - 1, 0]; 84];
        let words = header.iter().chain(entries.as_flattened());
        let node = Vec::from_iter(words.flat_map(|word: &u32| word.to_le_bytes()));
        folder.patch("fs", u64::from(FREE + depth) * 1024, &node)?;
    }
    let top = FREE + 3;
    folder.debugfs(&format!(
        "sif /opt/holes block[1] 0x40004\nsif /opt/holes block[4] {top}"
    ))?;
    folder.assert_refuses("fs", "more than 1048576 extents");
    Ok(())
}

#[test]
fn each_partition_is_listed_or_has_its_reason() -> Result<()> {
    let folder = Folder::new()?;
    let primary = "1M,3M,L\n4M,1M,L\n5M,1M,S\n";
    for (table, last) in [
        (format!("label: gpt\n{primary}8M,1M,L\n11M,3M,L"), [4, 5]),
        (
            format!("label: dos\n{primary}7M,9M,E\n8M,1M,L\n11M,3M,L"),
            [5, 6],
        ),
    ] {
        folder.disk(&table, &[(1, "root/usr"), (11, "root/etc")])?;
        folder.patch("disk", 5 * MIB + 4086, b"SWAPSPACE2")?;
        folder.patch("disk", 8 * MIB, b"\x01boot loader")?;
        let [unknown, second] = last;
        let expected = [
            "partition 1: listed 2 files".into(),
            "partition 2: not listed: it starts with zeros, and so has no file system".into(),
            "partition 3: not listed: it is swap space".into(),
            format!("partition {unknown}: not listed: it has no file system of a known kind"),
            format!("partition {second}: listed 2 files"),
        ];
        assert_eq!(folder.assert_lists("disk", "root/usr root/etc")?, expected);
        folder.assert_partitions_list("disk", &[second], "root/etc")?;
        assert!(bartizan_sources::list(&folder.path("disk"), &[1, 9]).is_err());
        folder.sh("truncate -s 13M disk")?;
        folder.assert_refuses(
            "disk",
            &format!("partition {second}: its ext file system is cut"),
        );
        folder.sh("truncate -s 11M disk")?;
        folder.assert_refuses("disk", "past the end");
    }
    Ok(())
}

#[test]
fn a_format_that_is_not_read_is_named_and_never_passed_over() -> Result<()> {
    let folder = Folder::new()?;
    folder.tool("squashfs-tools", "mksquashfs root/usr squashed -quiet", "")?;
    let squashed = fs::read(folder.path("squashed"))?;
    for (offset, bytes, name) in [
        (0, &squashed[..], "squashfs file system; unpack it"),
        (0, b"QFI\xFB", "qcow2 image; convert it"),
        (1024, b"\xE2\xE1\xF5\xE0", "erofs"),
        (0x1_0040, b"_BHRfS_M", "btrfs"),
    ] {
        folder.disk("1M,3M,L\n4M,1M,L", &[(1, "root/usr")])?;
        folder.patch("disk", 4 * MIB + offset, bytes)?;
        folder.assert_refuses("disk", name);
        folder.assert_partitions_list("disk", &[1], "root/usr")?;
        folder.sh("tail -c 16M disk > bare")?;
        folder.assert_refuses("bare", name);
    }
    folder.disk("1M,3M,L", &[])?;
    folder.assert_refuses("disk", "no ext2, ext3 or ext4 partition");
    Ok(())
}

#[test]
fn a_damaged_table_is_refused() -> Result<()> {
    let folder = Folder::new()?;
    for (offset, cause) in [
        (512 + 80, "header is damaged"),
        (1024 + 33, "entries are damaged"),
    ] {
        folder.disk("label: gpt\n1M,3M,L", &[(1, "root/usr")])?;
        folder.patch("disk", offset, &[0x7F])?;
        folder.assert_refuses("disk", cause);
    }
    // The number of entries and their size, under a checksum that is right.
    for (offset, value, cause) in [(80, 9000_u32, "larger than 1MiB"), (84, 0, "too short")] {
        folder.disk("label: gpt\n2M,3M,L", &[])?;
        folder.patch("disk", 512 + offset, &value.to_le_bytes())?;
        folder.patch("disk", 512 + 16, &[0; 4])?;
        let checksum = crc32fast::hash(&fs::read(folder.path("disk"))?[512..][..92]);
        folder.patch("disk", 512 + 16, &checksum.to_le_bytes())?;
        folder.assert_refuses("disk", cause);
    }
    // The first record's link to the next becomes one to itself, and then one to nothing.
    for (sector, cause) in [(0_u32, "loop"), (1, "chain is broken")] {
        folder.disk("1M,18M,E\n2M,3M,L\n6M,3M,L", &[(2, "root/usr")])?;
        folder.patch("disk", MIB + 446 + 16 + 8, &sector.to_le_bytes())?;
        folder.assert_refuses("disk", cause);
    }
    Ok(())
}
