//! What is fetched from Debian, and what a lock file holds still, against a mirror of our own.

mod mirror;

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use bartizan_fetch::debian;
use bartizan_harness::{Result, binary};
use bartizan_process::command;

use mirror::Mirror;

/// A mirror of two releases, and a user's folder with a system file.
struct Rig {
    mirror: Mirror,
    tool: PathBuf,
    hypervisor: PathBuf,
}

impl Rig {
    fn new() -> Result<Self> {
        let mut rig = Self {
            mirror: Mirror::new()?,
            tool: binary("bartizan", "bartizan")?,
            hypervisor: binary("bartizan-qemu-virt", "qemu-virt-gicv2")?,
        };
        rig.mirror.release("young", "stable")?;
        rig.mirror.release("old", "oldstable")?;
        rig.add_kernel("young", "6.12.9")?;
        rig.mirror.publish()?;
        rig.name("6.12")?;
        Ok(rig)
    }

    /// Adds a kernel as one package, with its metapackage. Returns the path of the first.
    fn add_kernel(&mut self, suite: &str, version: &str) -> Result<PathBuf> {
        let release = format!("{version}-arm64");
        let name = format!("linux-image-{version}-arm64");
        let files = [
            (format!("boot/vmlinuz-{release}"), image(&release)),
            (format!("lib/modules/{release}/modules.builtin"), vec![]),
        ];
        (self.mirror).add(suite, ["linux-image-arm64", version, &name], &[])?;
        self.mirror.add(suite, [&name, version, ""], &files)
    }

    fn name(&self, series: &str) -> Result<()> {
        let text = format!(
            "board = 'qemu-virt'\ngic = 2\n[domain.linux]\nrole = 'base'\nkernel = 'debian:{series}'\n\
             initramfs = false\nmemory = '256MiB'\ncores = [0]\n"
        );
        Ok(fs::write(self.mirror.path("my.toml"), text)?)
    }

    /// Whether the command succeeded, and what it said.
    fn bartizan(&self, verb: &str) -> Result<(bool, String)> {
        let mut tool = Command::new(&self.tool);
        self.mirror.serve(&mut tool);
        tool.current_dir(self.mirror.path(""))
            .args([verb, "my.toml"]);
        if verb == "pack" {
            tool.arg("--firmware")
                .arg(self.hypervisor.with_file_name(""));
        }
        let output = tool.output()?;
        Ok((output.status.success(), String::from_utf8(output.stderr)?))
    }

    #[track_caller]
    fn expect(&self, verb: &str, succeeds: bool, words: &[&str]) -> Result<()> {
        let (succeeded, said) = self.bartizan(verb)?;
        let has_words = words.iter().all(|word| said.contains(word));
        assert!(succeeded == succeeds && has_words, "{said}");
        Ok(())
    }

    /// Packs the system, checks which kernel went in, and returns the image.
    #[track_caller]
    fn packs(&self, release: &str) -> Result<Vec<u8>> {
        self.expect("pack", true, &[])?;
        let packed = fs::read(self.mirror.path("my.img"))?;
        let found = memchr::memmem::find(&packed, &image(release));
        assert!(found.is_some(), "not {release}:\n{}", self.lock()?);
        Ok(packed)
    }

    fn lock(&self) -> Result<String> {
        Ok(fs::read_to_string(self.mirror.path("my.toml.lock"))?)
    }

    fn remove(&self, name: &str) -> Result<()> {
        let path = self.mirror.path(name);
        if path.is_dir() {
            Ok(fs::remove_dir_all(path)?)
        } else {
            Ok(fs::remove_file(path)?)
        }
    }

    fn let_two_days_pass(&self) -> Result<()> {
        let then = SystemTime::now() - Duration::from_secs(48 * 60 * 60);
        for entry in fs::read_dir(self.mirror.path("cache/recent"))? {
            File::open(entry?.path())?.set_modified(then)?;
        }
        Ok(())
    }
}

/// As much of an arm64 Image as `pack` looks at.
fn image(release: &str) -> Vec<u8> {
    let header = [0, 0, 1 << 20, 0, 0, 0, 0].map(u64::to_le_bytes).concat();
    let banner = format!("Linux version {release} ");
    [&header[..], b"ARM\x64\0\0\0\0", banner.as_bytes()].concat()
}

#[test]
fn a_series_is_the_newest_kernel_of_its_version_or_suite_with_security_fixes() -> Result<()> {
    let mut rig = Rig::new()?;
    rig.add_kernel("young-security", "6.12.10")?;
    rig.add_kernel("old", "6.1.5")?;
    rig.add_kernel("old-updates", "6.1.6")?;
    rig.add_kernel("old-backports", "6.12.11")?;
    let release = "7.3.1-rt-arm64";
    let suite = "young-backports";
    let mut parts = Vec::new();
    for (part, file) in [
        ("binary", "vmlinuz"),
        ("base", "modules.builtin"),
        ("modules", "kernel/a.ko"),
    ] {
        let name = format!("linux-{part}-{release}");
        let files = [(format!("usr/lib/modules/{release}/{file}"), image(release))];
        rig.mirror.add(suite, [&name, "7.3.1", ""], &files)?;
        parts.push(format!("{name} (= 7.3.1)"));
    }
    let name = format!("linux-image-{release}");
    let depends = parts.join(", ");
    (rig.mirror).add(suite, [&name, "7.3.1", &format!("kmod, {depends}")], &[])?;
    // A later one whose parts have gone, and a whole one whose small `linux-base-` has.
    let gone = "linux-binary-7.3.2-rt-arm64";
    (rig.mirror).add(suite, ["linux-image-7.3.2-rt-arm64", "7.3.2", gone], &[])?;
    let files = [
        "boot/vmlinuz-6.18.1-arm64",
        "lib/modules/6.18.1-arm64/modules.builtin",
    ];
    let files = files.map(|path| (path.to_owned(), image("6.18.1-arm64")));
    let whole = [
        "linux-image-6.18.1-arm64",
        "6.18.1",
        "linux-base-6.18.1-arm64",
    ];
    rig.mirror.add(suite, whole, &files)?;
    // The oldest release still lists a fix that it has withdrawn.
    rig.mirror.release("retired", "oldoldstable")?;
    rig.add_kernel("retired", "5.10.1")?;
    let withdrawn = rig.add_kernel("retired-security", "5.10.2")?;
    rig.mirror.publish()?;
    fs::remove_file(withdrawn)?;
    rig.name("5.10")?;
    rig.expect("pack", true, &["withdrawn linux-image-5.10.2-arm64"])?;

    for (series, release) in [
        ("5.10", "5.10.1-arm64"),
        ("6.18", "6.18.1-arm64"),
        ("6.12", "6.12.10-arm64"),
        ("stable", "6.12.10-arm64"),
        ("6.1", "6.1.6-arm64"),
        ("old-backports", "6.12.11-arm64"),
        ("7.3-rt", release),
    ] {
        rig.name(series)?;
        rig.packs(release)?;
    }
    assert!(!rig.lock()?.contains("6.12"), "it keeps a former kernel");
    rig.name("7.3")?;
    rig.expect(
        "pack",
        false,
        &["no such kernel", "7.3-rt", "old or oldstable"],
    )
}

#[test]
fn a_lock_gives_the_same_image_until_it_is_renewed() -> Result<()> {
    let mut rig = Rig::new()?;
    let first = rig.packs("6.12.9-arm64")?;
    let lock = rig.lock()?;
    let fix = rig.add_kernel("young-security", "6.12.10")?;
    rig.mirror.publish()?;
    rig.remove("cache")?;
    assert!(rig.packs("6.12.9-arm64")? == first && rig.lock()? == lock);

    rig.expect("lock", true, &["debian:6.12 at 6.12.10, from 6.12.9"])?;
    let second = rig.packs("6.12.10-arm64")?;
    let lock = rig.lock()?;

    // Debian drops the fix. The cache still has it.
    let name = fix.file_name().context("no name")?;
    let bytes = fs::read(&fix)?;
    fs::remove_file(&fix)?;
    assert!(rig.packs("6.12.10-arm64")? == second);
    rig.remove("cache")?;
    let remedies = ["no longer has", "cache/packages", "`bartizan lock my.toml`"];
    rig.expect("pack", false, &remedies)?;

    // A point release has copied it to the main archive, or the user has found a copy.
    let other = fs::read(rig.add_kernel("old", "6.1.1")?)?;
    for folder in ["debian/pool/main", "cache/packages"] {
        let copy = rig.mirror.path(folder).join(name);
        fs::write(&copy, &other)?;
        rig.expect("pack", false, &["its SHA-256 is"])?;
        fs::write(&copy, &bytes)?;
        assert!(rig.packs("6.12.10-arm64")? == second);
        fs::remove_file(copy)?;
        rig.remove("cache")?;
        fs::create_dir_all(rig.mirror.path("cache/packages"))?;
    }
    rig.expect("lock", false, &["cannot fetch debian:6.12"])?;
    assert_eq!(rig.lock()?, lock);

    let foreign = "version = 1\n[[package]]\nname = 'mine'\n";
    fs::write(rig.mirror.path("my.toml.lock"), foreign)?;
    for verb in ["pack", "lock"] {
        rig.expect(verb, false, &["my.toml.lock", "move it away"])?;
    }
    assert_eq!(rig.lock()?, foreign);
    Ok(())
}

#[test]
fn the_cache_asks_again_after_a_day_and_says_so_when_it_cannot() -> Result<()> {
    let mut rig = Rig::new()?;
    rig.packs("6.12.9-arm64")?;
    rig.add_kernel("young-security", "6.12.10")?;
    rig.mirror.publish()?;
    rig.remove("my.toml.lock")?;
    rig.packs("6.12.9-arm64")?;
    rig.remove("my.toml.lock")?;
    rig.let_two_days_pass()?;
    rig.packs("6.12.10-arm64")?;

    // These lists are signed by a stranger.
    rig.add_kernel("young-security", "6.12.11")?;
    fs::copy(Mirror::new()?.path("secret"), rig.mirror.path("secret"))?;
    rig.mirror.publish()?;
    rig.expect("lock", false, &["is not signed", "BARTIZAN_DEBIAN_MIRROR"])?;

    rig.remove("debian")?;
    rig.remove("my.toml.lock")?;
    rig.let_two_days_pass()?;
    rig.expect("pack", true, &["6.12.10, which may be out of date"])?;
    rig.remove("cache")?;
    rig.remove("my.toml.lock")?;
    rig.expect("pack", false, &["BARTIZAN_DEBIAN_MIRROR", "--kernel"])
}

/// As with Chromium: the package needs the exact version of another, whose security update this
/// machine has installed.
#[test]
fn a_host_package_resolves_beside_an_installed_security_update() -> Result<()> {
    // The settings are in the environment, so the test runs itself again with them.
    const INNER: &str = "BARTIZAN_TEST_FETCHES";
    if std::env::var_os(INNER).is_some() {
        let root = debian::host_package("shell")?;
        assert_eq!(fs::read(root.join("shell"))?, b"2");
        assert!(!root.join("common").exists());
        return Ok(());
    }
    let description = fs::read_to_string("/etc/os-release")?;
    let mut lines = description.lines();
    let release = lines.find_map(|line| line.strip_prefix("VERSION_CODENAME="));
    let release = release.context("this release has no code name")?;
    let mut mirror = Mirror::new()?;
    mirror.release(release, "stable")?;
    for (suite, version) in [(release, "1"), (&format!("{release}-security"), "2")] {
        for (name, depends) in [("common", ""), ("shell", &format!("common (= {version})"))] {
            mirror.add(
                suite,
                [name, version, depends],
                &[(name.into(), version.into())],
            )?;
        }
    }
    mirror.add(&format!("{release}-backports"), ["other", "1", ""], &[])?;
    mirror.publish()?;
    let [status, settings] = ["status", "apt.conf"].map(|name| mirror.path(name));
    let installed =
        "Package: common\nStatus: install ok installed\nVersion: 2\nArchitecture: all\n";
    fs::write(&status, installed)?;
    fs::write(&settings, format!("Dir::State::status {status:?};"))?;

    let mut inner = Command::new(std::env::current_exe()?);
    mirror.serve(inner.env(INNER, "1").env("APT_CONFIG", settings));
    let said = command::output(inner.args(["--nocapture", "a_host_package_resolves"]))?;
    assert!(said.contains(" 1 passed"), "{said}");
    Ok(())
}
