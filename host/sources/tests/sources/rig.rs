//! A folder with a small root file system in `root/`, and a shell to make sources of it.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use bartizan_attestation::AllowList;
use tempfile::TempDir;

/// Has what archivers treat specially: long and odd names, links, holes and a FIFO.
const ROOT: &str = r#"
    long=$(printf 'long%.0s' $(seq 40))
    mkdir -p root/usr/bin root/etc/empty "root/opt/$long" && cd root
    seq 30000 > usr/bin/program
    ln usr/bin/program usr/bin/twin
    ln -s usr/bin bin
    ln -s /etc/passwd etc/outside
    : > etc/nothing
    mkfifo etc/fifo
    echo long > "opt/$long/$long"
    ln "opt/$long/$long" "opt/$long/linked"
    echo odd > "$(printf 'etc/a b\\c\377')"
    echo one > "$(printf "opt/$long\n1")"
    echo two > "$(printf "opt/$long\n2")"
    for at in 1 3 5 7 9 11 13; do echo $at | dd of=opt/holes bs=16k seek=$at status=none; done
    truncate -s 300001 opt/holes
"#;

pub struct Folder(TempDir);

impl Folder {
    pub fn new() -> Result<Self> {
        let folder = Self(tempfile::tempdir()?);
        folder.sh(ROOT)?;
        Ok(folder)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn sh(&self, script: &str) -> Result<Vec<u8>> {
        self.run(Command::new("sh").args(["-ec", script]))
    }

    /// Runs a line of words, whose first is a program of Debian's `package`.
    pub fn tool(&self, package: &str, line: &str, input: &str) -> Result<Vec<u8>> {
        let (program, words) = line.split_once(' ').unwrap();
        fs::write(self.path("input"), input)?;
        let mut command = bartizan_fetch::host::tool(program, package)?;
        command.stdin(Stdio::from(File::open(self.path("input"))?));
        self.run(command.args(words.split_whitespace()))
    }

    fn run(&self, command: &mut Command) -> Result<Vec<u8>> {
        let output = command.current_dir(self.path("")).output()?;
        let said = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{command:?}: {said}");
        Ok(output.stdout)
    }

    pub fn patch(&self, name: &str, offset: u64, bytes: &[u8]) -> Result<()> {
        let file = File::options().write(true).open(self.path(name))?;
        Ok(file.write_all_at(bytes, offset)?)
    }

    /// Where `bytes` first come in the file `name`.
    pub fn find(&self, name: &str, bytes: &[u8]) -> Result<u64> {
        let file = fs::read(self.path(name))?;
        let found = file.windows(bytes.len()).position(|it| it == bytes);
        Ok(found.expect("the file has those bytes") as u64)
    }

    /// Asserts that `source` lists what `sha256sum` does in the `trees`, and returns its notes.
    #[track_caller]
    pub fn assert_lists(&self, source: &str, trees: &str) -> Result<Vec<String>> {
        self.assert_partitions_list(source, &[], trees)
    }

    #[track_caller]
    pub fn assert_partitions_list(
        &self,
        source: &str,
        partitions: &[u32],
        trees: &str,
    ) -> Result<Vec<String>> {
        let expected = self.sh(&format!(
            "for tree in {trees}; do (cd $tree; find . -type f -exec sha256sum {{}} +); done |
             LC_ALL=C sed 's|  \\./|  /|'"
        ))?;
        let listing = bartizan_sources::list(&self.path(source), partitions);
        let listing = listing.unwrap_or_else(|error| panic!("{source}: {error:#}"));
        let lines = (listing.files.iter()).flat_map(|(path, digest)| AllowList::line(digest, path));
        assert_eq!(
            sorted(&Vec::from_iter(lines)),
            sorted(&expected),
            "{source}"
        );
        Ok(listing.notes)
    }

    #[track_caller]
    pub fn assert_refuses(&self, source: &str, cause: &str) {
        let error = bartizan_sources::list(&self.path(source), &[]).err();
        let said = format!("{:#}", error.expect(cause));
        assert!(said.contains(cause), "{source}: {said}");
    }
}

fn sorted(lines: &[u8]) -> Vec<String> {
    let lines = lines.split(|&byte| byte == b'\n');
    let mut lines = Vec::from_iter(lines.map(|line| line.escape_ascii().to_string()));
    lines.sort();
    lines
}
