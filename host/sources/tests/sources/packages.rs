//! Debian packages, against what `dpkg-deb` unpacks.

use anyhow::Result;

use crate::rig::Folder;

/// A folder with `root/` ready to be packed, and its files in `installed/` as dpkg would leave them.
fn package(fields: &str, script_prefix: &str) -> Result<Folder> {
    let folder = Folder::new()?;
    folder.sh(&format!(
        r#"rm root/opt/*[12] && cp -a root installed
        mkdir -p -m 755 root/DEBIAN installed/var/lib/dpkg/info
        printf 'Package: pump\nVersion: 1\nMaintainer: none\n{fields}\nDescription: a\n Package: b\n' \
            > root/DEBIAN/control
        for script in preinst postinst prerm postrm config; do
            printf '#!/bin/sh\necho %s\n' $script > root/DEBIAN/$script
            chmod 755 root/DEBIAN/$script
            cp root/DEBIAN/$script installed/var/lib/dpkg/info/{script_prefix}.$script
        done"#
    ))?;
    Ok(folder)
}

#[test]
fn a_package_gives_its_files_and_its_scripts_in_every_compression() -> Result<()> {
    let folder = package("Architecture: arm64", "pump")?;
    for compression in ["none", "gzip -z1", "xz -z1", "zstd -z1"] {
        folder.sh(&format!("dpkg-deb -Z{compression} --build root source"))?;
        assert_eq!(folder.assert_lists("source", "installed")?, [""; 0]);
    }
    Ok(())
}

#[test]
fn a_package_for_another_machine_is_pointed_out() -> Result<()> {
    let folder = package(r"Architecture: amd64\nMulti-Arch: same", "pump:amd64")?;
    folder.sh("dpkg-deb -Znone --build root source")?;
    let notes = folder.assert_lists("source", "installed")?;
    assert_eq!(notes, ["listed, but it is for amd64 and not arm64"]);
    Ok(())
}

#[test]
fn a_package_that_is_cut_short_is_refused() -> Result<()> {
    let folder = package("Architecture: all", "pump")?;
    folder.sh("dpkg-deb -Znone --build root source && truncate -s -9000 source")?;
    folder.assert_refuses("source", "cut short");
    folder.sh("truncate -s 72 source")?;
    folder.assert_refuses("source", "no control.tar");
    Ok(())
}

#[test]
fn a_huge_control_file_is_not_read() -> Result<()> {
    let folder = package("Architecture: all", "pump")?;
    folder.sh("yes ' more' | head -n 200000 >> root/DEBIAN/control")?;
    folder.sh("dpkg-deb -Znone --build root source")?;
    folder.assert_refuses("source", "larger than 1MiB");
    Ok(())
}
