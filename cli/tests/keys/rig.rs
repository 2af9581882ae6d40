//! A user's folder with a ring in it.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use bartizan_abi::monitor::{PAYLOAD, PAYLOAD_MAGIC, PAYLOAD_VERSION, PayloadHeader};
use serde_json::Value;
use tempfile::TempDir;
use zerocopy::IntoBytes;

pub const RELEASE: &str = "[keys]\nring = 'keys'\nrelease = true\n";
pub const DEVELOPMENT: &str = "[keys]\nring = 'keys'\nrelease = false\n";

/// The ELF file of a payload that has a header and no code.
pub fn elf(name: &[u8], reference_format: u64) -> Vec<u8> {
    let [code, data] = [0x1000, 0x2000].map(|offset| PAYLOAD.start + offset);
    let mut header = PayloadHeader {
        magic: PAYLOAD_MAGIC,
        version: PAYLOAD_VERSION,
        code,
        entry: code,
        data,
        end: data,
        name: [0; _],
        reference_format,
    };
    header.name[..name.len()].copy_from_slice(name);
    let start = PAYLOAD.start;
    let size = size_of_val(&header) as u64;
    let parts: [&[u8]; _] = [
        b"\x7FELF\x02\x01\x01\0\0\0\0\0\0\0\0\0",
        [2u16, 183, 1, 0].as_bytes(), // an AArch64 executable, version 1
        &[start, 64, 0].map(u64::to_le_bytes).concat(),
        [0u16, 0, 64, 56, 1, 0, 0, 0].as_bytes(), // one program header
        [1u32, 7].as_bytes(),                     // loadable, with every permission
        &[120, start, start, size, size, 4]
            .map(u64::to_le_bytes)
            .concat(),
        header.as_bytes(),
    ];
    parts.concat()
}

/// Has the ring `keys`, and `mine.elf`, a payload called `mine`.
pub struct Folder(TempDir);

impl Folder {
    pub fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        folder.run("key new keys");
        folder.write("mine.elf", elf(b"mine", 1));
        folder
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub fn text(&self, name: &str) -> String {
        String::from_utf8(self.read(name)).unwrap()
    }

    /// Writes `my.toml`, whose monitor runs `payload`, and which ends with `more`.
    pub fn system(&self, payload: &str, more: &str) {
        let text = format!(
            "board = 'raspi4'
             domain.app = {{ kernel = 'sample:sandbox', memory = '4MiB', cores = [0] }}
             monitor.m = {{ payload = '{payload}', watch = 'app', core = 1 }}\n{more}"
        );
        self.write("my.toml", text);
    }

    /// The mode and the contents of `name` and of everything in it.
    pub fn tree(&self, name: &str) -> BTreeMap<PathBuf, (u32, Vec<u8>)> {
        let mut tree = BTreeMap::new();
        let mut paths = vec![self.path(name)];
        while let Some(path) = paths.pop() {
            let entries = fs::read_dir(&path).into_iter().flatten();
            paths.extend(entries.map(|entry| entry.unwrap().path()));
            let mode = path.metadata().unwrap().permissions().mode();
            tree.insert(path.clone(), (mode, fs::read(path).unwrap_or_default()));
        }
        tree
    }

    /// One field of each of the ring's keys of that kind.
    pub fn listed(&self, kind: &str, field: &str) -> Vec<String> {
        let rows: Vec<Value> = serde_json::from_str(&self.run("key list keys --json")).unwrap();
        let rows = rows.iter().filter(|row| row["kind"] == kind);
        rows.map(|row| row[field].as_str().unwrap_or("").to_owned())
            .collect()
    }

    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_bartizan"));
        // With no programs to be found, nothing is built or fetched.
        command
            .args(arguments.split(' '))
            .current_dir(&self.0)
            .env_clear();
        command
            .env("PATH", self.0.path())
            .env("BARTIZAN_CACHE", "cache");
        command
    }

    /// Its standard output, having succeeded.
    #[track_caller]
    pub fn run(&self, arguments: &str) -> String {
        let output = self.command(arguments).output().unwrap();
        assert!(output.status.success(), "{arguments}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    #[track_caller]
    pub fn refuses(&self, arguments: &str, cause: &str) {
        let output = self.command(arguments).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(1) && said.contains(cause),
            "{arguments}: {}: {said}",
            output.status
        );
    }
}
