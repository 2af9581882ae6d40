//! `bartizan-agent measure FILE…`: lists files that are not code, such as configuration.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bartizan_abi::control::CALLER;
use bartizan_abi::measure::{self, Digest, EXTEND, MAX_NAME};
use sha2::{Digest as _, Sha256};

use crate::control::{self, Control};
use crate::{port, print};

/// Has each of `paths` listed, and prints its digest.
pub fn run(paths: &[PathBuf]) -> Result<()> {
    ensure!(
        port::all()?.contains_key(measure::PORT),
        "this Linux is not measured: does the system file have [measurement]?"
    );
    for path in paths {
        let digest = list(path).with_context(|| format!("cannot measure {}", path.display()))?;
        let digits = String::from_iter(digest.iter().map(|byte| format!("{byte:02x}")));
        print(&format!("{digits}  {}", path.display()))?;
    }
    Ok(())
}

fn list(path: &Path) -> Result<Digest> {
    let digest = hash(path)?;
    let path = fs::canonicalize(path)?;
    let name = path.as_os_str().as_bytes();
    let name = &name[..name.len().min(MAX_NAME)];
    let request = control::request(EXTEND, CALLER);
    Control::open()?.request(request, &[&digest, name].concat())?;
    Ok(digest)
}

fn hash(path: &Path) -> Result<Digest> {
    // Opening a pipe would otherwise wait for a writer.
    let file = File::options()
        .read(true)
        .custom_flags(nix::libc::O_NONBLOCK)
        .open(path)?;
    ensure!(file.metadata()?.is_file(), "it is not a regular file");
    let mut file = BufReader::with_capacity(64 << 10, file);
    let mut hash = Sha256::new();
    while let bytes @ [_, ..] = file.fill_buf()? {
        hash.update(bytes);
        let length = bytes.len();
        file.consume(length);
    }
    Ok(hash.finalize().into())
}
