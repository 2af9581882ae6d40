//! A card goes from one release to the next, and back.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use bartizan_card::disk;
use bartizan_harness::{Result, binary};

use crate::rig::{Folder, boot, guest};

/// A folder with a ring, and a card that has release A.
struct Bench {
    folder: Folder,
    card: PathBuf,
}

impl Bench {
    /// The releases differ in their payload's version.
    fn release(&self, version: u32, ring: &str) -> Result<String> {
        let ring = self.path(ring);
        let payload = binary("bartizan-probe", "probe")?;
        Ok(format!(
            "keys = {{ ring = {ring:?}, release = true }}
             monitor.m = {{ payload = {payload:?}, watch = 'guest', core = 1, version = {version} }}
             {}",
            guest(0, "sleep")?
        ))
    }

    fn new() -> Result<Self> {
        let folder = Folder::new()?;
        let card = folder.0.path().join("a.card/card.img");
        let bench = Self { folder, card };
        for ring in ["ring", "other"] {
            bartizan_keys::lifecycle::create(&bench.path(ring))?;
        }
        for (name, version, ring) in [("a", 1, "ring"), ("b", 2, "ring"), ("foreign", 3, "other")] {
            let text = format!("board = 'raspi4'\n{}", bench.release(version, ring)?);
            bench.folder.put(&format!("{name}.toml"), text.as_bytes())?;
        }
        bench.run("$0 image a.toml")?;
        Ok(bench)
    }

    fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.0.path().join(name)
    }

    /// Runs a shell command in which `$0` is the tool and `$1` the card.
    fn shell(&self, script: &str) -> Result<Output> {
        let mut shell = Command::new("sh");
        shell.args(["-c", script]).current_dir(self.path(""));
        Ok(shell
            .arg(binary("bartizan", "bartizan")?)
            .arg(&self.card)
            .output()?)
    }

    fn run(&self, script: &str) -> Result<()> {
        let output = self.shell(script)?;
        assert!(output.status.success(), "{output:?}");
        Ok(())
    }

    fn assert_refuses(&self, script: &str, reason: &str) -> Result<()> {
        let before = fs::read(&self.card)?;
        let output = self.shell(script)?;
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && said.contains(reason), "{said}");
        assert!(fs::read(&self.card)? == before, "the card has changed");
        Ok(())
    }

    /// A release's monitor starts only with an identity of its fleet.
    fn assert_boots(&self, version: u32) -> Result<()> {
        let boot = boot(&self.release(1, "ring")?).deadline(60);
        let boot = boot.options(|options| options.card = Some(self.card.clone()));
        let line = boot.start()?.expect("[m] ")?;
        assert!(
            line.contains(&format!("running probe, version {version}")),
            "{line}"
        );
        Ok(())
    }
}

#[test]
fn an_update_keeps_the_keys_and_one_that_is_cut_short_leaves_the_old_release() -> Result<()> {
    let bench = Bench::new()?;
    let booting = || disk::read(&fs::read(&bench.card)?, 0);
    let a = booting()?;
    bench.assert_refuses("$0 roll-back $1", "no whole release")?;
    bench.assert_refuses("$0 update foreign.toml $1", "its identity")?;
    bench.assert_refuses("$0 update b.toml a.toml", "not a card")?;

    // The tool is killed as it writes past this many sectors: a little way into the spare slot.
    let limit = (4 + 128 + 2) << 11;
    let cut = bench.shell(&format!(
        "ulimit -c 0; ulimit -f {limit}; $0 update b.toml $1"
    ))?;
    assert!(!cut.status.success(), "{cut:?}");
    assert!(
        disk::read(&fs::read(&bench.card)?, 1).is_err(),
        "it had not begun"
    );
    assert!(booting()? == a);
    bench.assert_refuses("$0 roll-back $1", "no whole release")?;
    bench.assert_boots(1)?;

    bench.run("$0 update b.toml $1 --reference b.reference")?;
    assert_eq!(booting()?["device.id"], a["device.id"]);
    assert_ne!(
        fs::read(bench.path("b.reference"))?,
        fs::read(bench.path("a.card/card.reference"))?
    );
    bench.assert_boots(2)?;
    bench.run("$0 roll-back $1")?;
    assert!(booting()? == a);
    Ok(())
}

#[test]
#[ignore = "slow"]
fn a_proxy_admits_an_updated_linux_by_its_old_key_once_it_has_both_references() -> Result<()> {
    let bench = Bench::new()?;
    let release = |name: &str| {
        format!(
            "keys = {{ ring = {:?}, release = true }}
             monitor.kernel = {{ payload = 'kernel-integrity', watch = 'linux', core = 3 }}
             [domain.linux]\nrole = 'base'\nkernel = 'debian:6.1'\nmemory = '256MiB'\ncores = [0]
             cmdline = '{} release={name}'",
            bench.path("ring"),
            bartizan_harness::NO_CIPHER_TESTS
        )
    };
    for name in ["a", "b"] {
        let text = format!("board = 'raspi4'\n{}", release(name));
        bench.folder.put(&format!("{name}.toml"), text.as_bytes())?;
    }
    bench.run(
        "$0 key provision ring pump && $0 image a.toml --identity ring/devices/pump/device.id && \
         cp a.card/card.reference a.reference",
    )?;
    let start = |references: &[&str]| {
        let files = (references.iter()).map(|name| bench.path(format!("{name}.reference")));
        let boot = boot(&release("unused")).long_timeouts().options(|options| {
            (options.card, options.unattested) = (Some(bench.card.clone()), true);
            options.device = Some(bartizan_keys::device_files::DeviceFiles {
                identity: bench.path("ring/devices/pump/device.id"),
                proxy: bench.path("ring/devices/pump/proxy.key"),
            });
        });
        boot.proxy(files.flat_map(|file| ["--reference".into(), file]))
            .start()
    };
    let assert_admitted = |name: &str| -> Result<()> {
        let mut machine = start(&["a", "b"])?;
        machine.expect_proxy(&format!("attested: release {name},"))?;
        machine.expect_proxy("admitted")?;
        machine.run(&format!("grep -w release={name} /proc/cmdline"))?;
        Ok(())
    };

    bench.run("$0 update b.toml $1 --reference b.reference")?;
    start(&["a"])?.wait_for_proxy("quarantined: attestation failed")?;
    assert_admitted("b")?;
    bench.run("$0 roll-back $1")?;
    assert_admitted("a")
}

#[test]
fn a_root_disk_becomes_the_third_partition_of_a_system_that_can_read_it() -> Result<()> {
    let bench = Bench::new()?;
    let root = [[7; 512], [0; 512]].concat();
    bench.folder.put("root.img", &root)?;
    bench.assert_refuses("$0 image a.toml --disk root.img", "no domain could read")?;
    let keys = "role = 'base'\ndevices = ['sd']";
    let text = format!("board = 'raspi4'\n{}{keys}", guest(0, "")?);
    bench.folder.put("a.toml", text.as_bytes())?;
    bench.run("$0 image a.toml --disk root.img && $0 update a.toml $1")?;
    let card = fs::read(&bench.card)?;
    let span = disk::parse(&card, card.len() as u64)?.span(2);
    assert_eq!(card[span.start as usize..span.end as usize], root);
    Ok(())
}
