//! The two files of one device: its identity, and its proxy's entry.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use bartizan_abi::identity::Identity;
use bartizan_abi::payload::FleetKey;

use crate::proxy_key::Keys;
use crate::store::Store;

/// The paths of one device's two files.
#[derive(Clone, Debug)]
pub struct DeviceFiles {
    /// The device's identity, which the boot loader passes as the initial RAM disk.
    pub identity: PathBuf,
    /// The proxy's key file.
    pub proxy: PathBuf,
}

impl DeviceFiles {
    /// The files' names in `directory`.
    pub fn in_dir(directory: &Path) -> Self {
        Self {
            identity: directory.join("device.id"),
            proxy: directory.join("proxy.key"),
        }
    }

    /// Plans both, over whatever is there.
    pub(crate) fn plan(&self, store: &mut Store, (keys, identity): &(Keys, Identity)) {
        store.replace(&self.identity, identity.encode());
        store.replace(&self.proxy, keys.encode());
    }
}

/// Writes both files for a device that no ring lists. It never replaces a file.
pub fn generate(directory: &Path, fleet_key: FleetKey) -> Result<DeviceFiles> {
    let mut store = Store::create(directory)?;
    let files = DeviceFiles::in_dir(Path::new(""));
    store.require_free(&files.identity)?;
    store.require_free(&files.proxy)?;
    files.plan(
        &mut store,
        &Keys::generate(fleet_key).context("cannot make keys")?,
    );
    store.commit()?;
    Ok(DeviceFiles::in_dir(directory))
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn an_existing_file_is_kept_and_gets_no_mismatched_partner() -> Result<()> {
        for name in ["device.id", "proxy.key"] {
            let folder = tempfile::tempdir()?;
            fs::write(folder.path().join(name), "precious")?;
            let error = generate(folder.path(), [1; _]).unwrap_err().to_string();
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
        assert!(generate(folder.path(), [1; _]).is_err());
        assert!(!elsewhere.exists());
        Ok(())
    }
}
