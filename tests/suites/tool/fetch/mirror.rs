//! A small Debian mirror in a folder, signed with a key of its own.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::ensure;
use bartizan_fetch::host;
use bartizan_harness::Result;
use bartizan_process::command;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

pub struct Mirror {
    folder: TempDir,
    /// The records of each suite's packages.
    suites: BTreeMap<String, String>,
}

impl Mirror {
    pub fn new() -> Result<Self> {
        let mirror = Self {
            folder: tempfile::tempdir()?,
            suites: BTreeMap::new(),
        };
        mirror.openpgp("generate-key Mirror", "/dev/null".as_ref(), "secret")?;
        mirror.openpgp("extract-cert", &mirror.path("secret"), "keys.asc")?;
        Ok(mirror)
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Has `command` fetch from here, into a cache that is also here.
    pub fn serve(&self, command: &mut Command) {
        let address = format!("file:{}", self.path("debian").display());
        command.env("BARTIZAN_DEBIAN_MIRROR", address);
        command.env_remove("BARTIZAN_DEBIAN_SECURITY_MIRROR");
        command.env("BARTIZAN_DEBIAN_KEYRING", self.path("keys.asc"));
        command.env("BARTIZAN_CACHE", self.path("cache"));
    }

    /// Makes a release with its companion suites, which also answers to `alias`.
    pub fn release(&mut self, name: &str, alias: &str) -> Result<()> {
        fs::create_dir_all(self.path("debian/dists"))?;
        for ending in ["", "-updates", "-security", "-backports"] {
            self.suites.insert(format!("{name}{ending}"), String::new());
        }
        for ending in ["", "-backports"] {
            let link = self.path(format!("debian/dists/{alias}{ending}"));
            std::os::unix::fs::symlink(format!("{name}{ending}"), link)?;
        }
        Ok(())
    }

    /// Adds a package to `suite`, and returns the path of its file.
    pub fn add(
        &mut self,
        suite: &str,
        [name, version, depends]: [&str; 3],
        files: &[(String, Vec<u8>)],
    ) -> Result<PathBuf> {
        let tree = tempfile::tempdir()?;
        let mut control = format!(
            "Package: {name}\nVersion: {version}\nArchitecture: all\nMaintainer: a\nDescription: a\n"
        );
        if !depends.is_empty() {
            control += &format!("Depends: {depends}\n");
        }
        write(&tree.path().join("DEBIAN/control"), control.as_bytes())?;
        for (path, contents) in files {
            write(&tree.path().join(path), contents)?;
        }
        let pool = if suite.ends_with("-security") {
            "pool/updates/main"
        } else {
            "pool/main"
        };
        let file = format!("{pool}/{name}_{version}_all.deb");
        let path = self.path(archive_of(suite)).join(&file);
        write(&path, b"")?;
        let mut build = Command::new("dpkg-deb");
        build.args(["--nocheck", "-Znone", "--build"]);
        command::output(build.arg(tree.path()).arg(&path))?;
        let bytes = fs::read(&path)?;
        let size = bytes.len();
        let digest = hex::encode(Sha256::digest(&bytes));
        *self.suites.entry(suite.to_owned()).or_default() +=
            &format!("{control}Filename: {file}\nSize: {size}\nSHA256: {digest}\n\n");
        Ok(path)
    }

    /// Writes and signs the lists.
    pub fn publish(&self) -> Result<()> {
        let own = command::output(Command::new("dpkg").arg("--print-architecture"))?;
        let mut architectures = vec!["arm64", own.trim()];
        architectures.dedup();
        for (suite, records) in &self.suites {
            let folder = format!("{}/dists/{suite}", archive_of(suite));
            let mut release = format!(
                "Codename: {suite}\nDate: Sat, 01 Jan 2000 00:00:00 UTC\nComponents: main\n\
                 Architectures: {}\nSHA256:\n",
                architectures.join(" ")
            );
            for architecture in &architectures {
                let list = format!("main/binary-{architecture}/Packages");
                write(&self.path(&folder).join(&list), records.as_bytes())?;
                let digest = hex::encode(Sha256::digest(records));
                release += &format!(" {digest} {} {list}\n", records.len());
            }
            let path = self.path(&folder).join("Release");
            write(&path, release.as_bytes())?;
            self.openpgp("sign secret", &path, &format!("{folder}/Release.gpg"))?;
        }
        // apt goes by modification times in whole seconds, which a test outruns.
        for entry in fs::read_dir(self.path("cache")).into_iter().flatten() {
            let lists = entry?.path().join("lists");
            if lists.exists() {
                fs::remove_dir_all(lists)?;
            }
        }
        Ok(())
    }

    fn openpgp(&self, arguments: &str, input: &Path, output: &str) -> Result<()> {
        let mut tool = host::tool("sqop", "sqop")?;
        tool.args(arguments.split(' ')).current_dir(&self.folder);
        tool.stdin(File::open(input)?);
        let status = tool.stdout(File::create(self.path(output))?).status()?;
        ensure!(status.success(), "sqop {arguments} failed");
        Ok(())
    }
}

fn archive_of(suite: &str) -> &'static str {
    if suite.ends_with("-security") {
        "debian-security"
    } else {
        "debian"
    }
}

fn write(path: &Path, contents: &[u8]) -> Result<()> {
    fs::create_dir_all(path.with_file_name(""))?;
    Ok(fs::write(path, contents)?)
}
