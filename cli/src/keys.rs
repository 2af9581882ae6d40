//! `bartizan keys`: a fresh identity for one device, and the matching key file for its proxy.

use std::fs::{self, DirBuilder};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use bartizan_proxy::keys::Keys;
use tempfile::NamedTempFile;

/// Make a device's identity and its proxy's key file
#[derive(Debug, clap::Args)]
pub struct Args {
    /// The folder for device.id and proxy.key; it is created if need be
    #[arg(value_name = "DIR")]
    pub directory: PathBuf,
}

/// The two files that belong to one device.
#[derive(Clone, Debug)]
pub struct Files {
    /// The device's identity, which the boot loader passes as the initial RAM disk.
    pub identity: PathBuf,
    /// The proxy's key file.
    pub proxy: PathBuf,
}

impl Files {
    /// The files' names in `directory`.
    pub fn in_dir(directory: &Path) -> Self {
        Self {
            identity: directory.join("device.id"),
            proxy: directory.join("proxy.key"),
        }
    }
}

/// Runs the command.
pub fn run(args: &Args) -> Result<()> {
    let files = generate(&args.directory)?;
    println!("{}: for the device", files.identity.display());
    println!("{}: for its proxy", files.proxy.display());
    Ok(())
}

/// Writes both files with fresh keys, for their owner's eyes only. On failure it writes neither,
/// and it never replaces a file.
pub fn generate(directory: &Path) -> Result<Files> {
    let (keys, identity) =
        Keys::generate(bartizan_abi::payload::DEVELOPMENT_FLEET_KEY).context("cannot make keys")?;
    let created = DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(directory);
    created.with_context(|| format!("cannot create the folder {}", directory.display()))?;

    let files = Files::in_dir(directory);
    create(directory, &files.identity, &identity.encode())?;
    create(directory, &files.proxy, keys.encode().as_bytes()).inspect_err(|_| {
        let _ = fs::remove_file(&files.identity);
    })?;
    Ok(files)
}

/// Makes `path` appear whole or not at all. A temporary file has mode 0600 from the start.
pub(crate) fn create(directory: &Path, path: &Path, contents: &[u8]) -> Result<()> {
    let write = || {
        let mut file = NamedTempFile::new_in(directory)?;
        file.write_all(contents)?;
        file.as_file().sync_all()?;
        file.persist_noclobber(path).map_err(|failed| failed.error)
    };
    let path = path.display();
    write().map(drop).map_err(|error| match error.kind() {
        ErrorKind::AlreadyExists => {
            anyhow!("{path} exists, and keys are never replaced; choose another name")
        }
        _ => anyhow!("cannot write {path}: {error}"),
    })
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use bartizan_abi::identity::Identity;

    use super::*;

    #[test]
    fn each_device_gets_its_own_keys_in_private_files() -> Result<()> {
        let root = tempfile::tempdir()?;
        let mut secrets = std::collections::HashSet::new();
        for name in ["fleet/a", "fleet/b"] {
            let files = generate(&root.path().join(name))?;
            secrets.insert(Identity::decode(&fs::read(&files.identity)?)?.device_secret);
            secrets.insert(Keys::load(&files.proxy)?.proxy_secret);
            for file in [files.identity, files.proxy] {
                assert_eq!(fs::metadata(file)?.permissions().mode() & 0o777, 0o600);
            }
        }
        assert_eq!(secrets.len(), 4);
        Ok(())
    }

    #[test]
    fn an_existing_file_is_kept_and_gets_no_mismatched_partner() -> Result<()> {
        for name in ["device.id", "proxy.key"] {
            let folder = tempfile::tempdir()?;
            fs::write(folder.path().join(name), "precious")?;
            let error = generate(folder.path()).unwrap_err().to_string();
            assert!(error.contains(&format!("{name} exists")), "{error}");
            assert_eq!(fs::read(folder.path().join(name))?, b"precious");
            assert_eq!(fs::read_dir(&folder)?.count(), 1);
        }
        Ok(())
    }

    #[test]
    fn a_dangling_link_does_not_lead_a_secret_elsewhere() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let elsewhere = folder.path().join("elsewhere");
        symlink(&elsewhere, folder.path().join("device.id"))?;
        assert!(generate(folder.path()).is_err());
        assert!(!elsewhere.exists());
        Ok(())
    }
}
