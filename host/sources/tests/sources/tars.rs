//! Tars, and how the kind of a source is told.

use std::fs;

use anyhow::Result;
use tar::{Builder, EntryType, Header};

use crate::rig::Folder;

#[test]
fn every_format_of_tar_gives_the_files_of_its_tree() -> Result<()> {
    let folder = Folder::new()?;
    folder.assert_lists("root", "root")?;
    for options in [
        "--format=gnu",
        "--format=gnu --sparse",
        "--format=oldgnu --sparse --listed-incremental=snapshot",
        "--format=pax --pax-option=comment=global",
        "--format=pax --sparse-version=0.0",
        "--format=pax --sparse-version=0.1",
        "--format=pax --sparse-version=1.0",
    ] {
        println!("{options}");
        folder.sh(&format!("tar {options} -cf source -C root ."))?;
        folder.assert_lists("source", "root")?;
    }
    for format in ["ustar", "v7"] {
        folder.sh(&format!("tar --format={format} -cf source -C root/usr bin"))?;
        folder.assert_lists("source", "root/usr")?;
    }
    Ok(())
}

#[test]
fn every_compression_is_read_and_its_damage_is_found() -> Result<()> {
    let folder = Folder::new()?;
    folder
        .sh("tar -cf tar -C root . && head -c 70000 tar > first && tail -c +70001 tar > second")?;
    for (package, program) in [
        ("gzip", "gzip"),
        ("xz-utils", "xz"),
        ("zstd", "zstd"),
        ("zstd", "pzstd"),
        ("lz4", "lz4"),
        ("bzip2", "bzip2"),
    ] {
        println!("{program}");
        let [first, second] = ["first", "second"]
            .map(|half| folder.tool(package, &format!("{program} -1 -c {half}"), ""));
        let mut joined = [first?, second?].concat();
        fs::write(folder.path("source"), &joined)?;
        folder.assert_lists("source", "root")?;
        // Each format has a checksum or a length here, after the last byte of the tar.
        let late = joined.len() - 3;
        joined[late] ^= 0x10;
        fs::write(folder.path("source"), &joined)?;
        folder.assert_refuses("source", "");
    }
    folder.sh("xz --format=lzma -1 < tar > source")?;
    folder.assert_lists("source", "root")?;
    folder.sh("gzip -1 < tar > source && head -c 999 /dev/zero >> source")?;
    folder.assert_lists("source", "root")?;
    Ok(())
}

#[test]
fn a_later_member_replaces_an_earlier_but_not_its_hard_links() -> Result<()> {
    let folder = Folder::new()?;
    folder.sh("tar --sort=name -cf source -C root . && cd root
         rm usr/bin/program && echo new > usr/bin/program && echo plain > .wh.usr
         tar -rf ../source usr/bin/program .wh.usr")?;
    folder.assert_lists("source", "root")?;
    Ok(())
}

#[test]
fn a_tar_that_is_not_whole_is_refused() -> Result<()> {
    let folder = Folder::new()?;
    folder.sh("tar -cf tar -C root etc/nothing usr/bin/program usr/bin/twin")?;
    for (script, cause) in [
        ("head -c 512 tar > source", "cut short"),
        ("head -c 700 tar > source", "cut short"),
        ("head -c 9000 tar > source", "cut short"),
        ("cat tar tar > source", "give each by itself"),
        ("tar --delete usr/bin/program < tar > source", "hard link"),
        ("tar -cf source -C root etc/empty", "no files"),
        (
            "tar -M -L 100 -c -f first -f source root/usr/bin/program",
            "type `M`",
        ),
    ] {
        folder.sh(script)?;
        folder.assert_refuses("source", cause);
    }
    Ok(())
}

#[test]
fn what_a_tar_claims_is_refused_before_it_is_read() -> Result<()> {
    let folder = Folder::new()?;
    for format in ["gnu", "pax"] {
        folder.sh(&format!(
            "truncate -s 65G huge && tar --format={format} --sparse -cf source huge"
        ))?;
        folder.assert_refuses("source", "more than 64GiB");
    }
    let sparse = |map: &str| {
        format!(
            "{} GNU.sparse.map={map}\n21 GNU.sparse.size=9\n",
            map.len() + 19
        )
    };
    for (kind, data, cause) in [
        (
            EntryType::GNULongName,
            "a".repeat(2 << 20),
            "1MiB of headers",
        ),
        (EntryType::GNULongName, "a".repeat(5000), "4096 bytes"),
        (
            EntryType::GNULongName,
            "a/..".into(),
            "root is not a folder",
        ),
        (EntryType::XHeader, "99 path=a\n".into(), "damaged PAX"),
        (EntryType::XHeader, sparse("4,1,0,1"), "sparse map"),
        (
            EntryType::XHeader,
            sparse("0,2") + "22 GNU.sparse.major=2\n",
            "format is not known",
        ),
        (EntryType::XHeader, sparse("8,2"), "sparse map"),
        (EntryType::XHeader, sparse("0,1"), "sparse map"),
    ] {
        let mut tar = Builder::new(Vec::new());
        for (kind, data) in [(kind, &data[..]), (EntryType::Regular, "ab")] {
            let mut header = Header::new_gnu();
            header.set_entry_type(kind);
            header.set_size(data.len() as u64);
            tar.append_data(&mut header, "name", data.as_bytes())?;
        }
        fs::write(folder.path("source"), tar.into_inner()?)?;
        folder.assert_refuses("source", cause);
    }
    Ok(())
}

#[test]
fn an_initramfs_and_a_saved_list_are_told_from_the_rest() -> Result<()> {
    let folder = Folder::new()?;
    let cpio = folder.tool(
        "cpio",
        "cpio -o -H newc -D root/usr",
        "bin/program\nbin/twin\n",
    )?;
    fs::write(folder.path("cpio"), cpio)?;
    fs::write(
        folder.path("lz4"),
        folder.tool("lz4", "lz4 -l -c cpio", "")?,
    )?;
    folder.sh("gzip -1 < cpio > gzip && (head -c 512 /dev/zero; cat gzip) > padded")?;
    for source in ["cpio", "lz4", "gzip", "padded"] {
        folder.assert_lists(source, "root/usr")?;
    }
    for mode in ["", "--tag", "--zero", "--binary"] {
        folder.sh(&format!(
            "cd root/usr && sha256sum {mode} bin/* | sed 's|bin/|/bin/|g' > ../../sums"
        ))?;
        folder.assert_lists("sums", "root/usr")?;
    }
    folder.sh("printf '\\177ELF\\2\\1\\1' > program && head -c 9M /dev/zero | gzip -1 > zeros")?;
    folder.assert_refuses("program", "it is not a tar");
    folder.assert_refuses("zeros", "it is not a tar");
    folder.assert_refuses("/dev/zero", "larger than 2GiB");
    Ok(())
}
