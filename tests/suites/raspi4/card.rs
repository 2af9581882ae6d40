//! What `image` writes, and that it is what `run` boots.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Output};

use bartizan_card::{Files, disk};
use bartizan_emulator::session::{Options, Session};
use bartizan_harness::{Result, Turn, binary};
use bartizan_pack::{Board, System};
use bartizan_workspace as workspace;
use dtoolkit::fdt::Fdt;
use dtoolkit::{Node, Property};

use crate::rig::{ETHERNET, Folder, change, guest, overlay, with};

fn image(system: &Path, output: &Path, more: &[&str]) -> Result<Output> {
    let mut command = Command::new(binary("bartizan", "bartizan")?);
    command.arg("image").arg(system).arg("--output").arg(output);
    Ok(command.args(more).output()?)
}

#[test]
fn the_default_card_holds_what_the_firmware_needs_and_is_what_qemu_boots() -> Result<()> {
    let folder = Folder::new()?;
    let output = folder.0.path();
    let file = folder.0.path().join("system.toml");
    fs::copy(workspace::root().join("boards/raspi4/system.toml"), &file)?;
    let write = || -> Result<Vec<u8>> {
        let outcome = image(&file, output, &[])?;
        assert!(outcome.status.success(), "{outcome:?}");
        Ok(fs::read(output.join("card.img"))?)
    };
    let card = write()?;
    assert!(
        write()? == card,
        "a second card has the same keys and bytes"
    );
    let lock = fs::read_to_string(output.join("system.toml.lock"))?;
    for package in ["linux-image-", "busybox-static", "raspi-firmware"] {
        assert!(lock.contains(&format!("name = \"{package}")), "{lock}");
    }
    let files = disk::read(&card, 0)?;
    let mut loose = Files::new();
    for entry in fs::read_dir(output.join("boot"))? {
        let entry = entry?;
        loose.insert(
            entry.file_name().display().to_string(),
            fs::read(entry.path())?,
        );
    }
    assert!(loose == files, "the folder and the image differ");
    let names = Vec::from_iter(files.keys().map(String::as_str)).join(" ");
    let expected = "bartizan.img bartizan.sha256 bcm2711-rpi-4-b.dtb config.txt device.id";
    assert_eq!(
        names,
        format!("{expected} fixup4.dat licence.txt start4.elf")
    );
    let loader = &files["start4.elf"];
    assert!(loader.starts_with(b"\x7FELF"));
    let holds = |part: &[u8]| loader.windows(part.len()).any(|bytes| bytes == part);
    assert!(holds(b"kernel_watchdog_timeout"), "it is from before 2025");
    // `mov x0, #0x73` and `msr actlr_el3, x0`, by which its stub lets EL2 write CPUACTLR_EL1.
    assert!(holds(
        [0xD280_0E60, 0xD51E_1020]
            .map(u32::to_le_bytes)
            .as_flattened()
    ));
    assert_eq!(files["device.id"], fs::read(output.join("keys/device.id"))?);
    for secret in ["card.img", "boot/device.id"] {
        assert_eq!(
            fs::metadata(output.join(secret))?.permissions().mode() & 0o077,
            0
        );
    }

    let config: Vec<_> = str::from_utf8(&files["config.txt"])?.lines().collect();
    let needed = "arm_64bit=1 enable_gic=1 enable_uart=1 kernel_address=0x200000";
    assert!(
        needed.split(' ').all(|line| config.contains(&line)),
        "{config:?}"
    );
    assert!(!config.concat().contains("armstub"), "the stock stub");

    assert_eq!(disk::read(&card, 1)?, Files::new(), "the second slot");
    let sectors = |slot: usize| &card[446 + 16 * slot + 12..][..4];
    assert_eq!(sectors(0), sectors(1));

    let _turn = Turn::wait();
    let mut options = Options::default();
    options.qemu_arguments.push("-S".into());
    let session = Session::start(System::default_for(Board::find("raspi4")?)?, &options)?;
    assert!(fs::read(session.folder().join("kernel"))? == files["bartizan.img"]);
    Ok(())
}

#[test]
fn qemu_gets_a_fresh_seed_at_each_boot_and_the_card_has_none() -> Result<()> {
    let value = |tree: &[u8], path, name| {
        let property = Fdt::new(tree).ok()?.find_node(path)?.property(name)?;
        Some(property.value().to_vec())
    };
    // A tree copied from a running board has a seed in it.
    let folder = Folder::new()?;
    let stale = with(change([]), "rng-seed", [7u8; 64]);
    folder.put("seed.dtbo", &overlay([("/chosen", stale)]))?;
    let mut system = folder.check("overlays = ['seed.dtbo']", "devices = []")?;
    let sources = bartizan_parts::Sources::default();
    let image = sources.pack(&mut system)?;
    let files = bartizan_card::contents::files(&system, &image, &sources, None)?;
    assert_eq!(
        value(&files["bcm2711-rpi-4-b.dtb"], "/chosen", "rng-seed"),
        None
    );

    let card = disk::write(&files)?;
    let boot = || -> Result<Vec<u8>> {
        bartizan_emulator::raspi_firmware::load(&card, folder.0.path())?;
        Ok(fs::read(folder.0.path().join("dtb"))?)
    };
    let trees = [boot()?, boot()?];
    let [first, second] = [0, 1].map(|boot| value(&trees[boot], "/chosen", "rng-seed"));
    assert!(first.is_some() && first != second);
    assert!(value(&trees[0], ETHERNET, "local-mac-address").is_some());
    Ok(())
}

#[test]
fn a_card_that_cannot_be_made_is_refused_and_nothing_is_lost() -> Result<()> {
    let folder = Folder::new()?;
    let output = folder.0.path().join("out");
    let precious = folder.put("precious", b"not an identity")?;
    let system = |board: &str, more: &str| {
        let text = format!("board = '{board}'\n{}{more}", guest(0, "")?);
        folder.put("system.toml", text.as_bytes())
    };
    let refused = |outcome: Output, reason: &str| {
        let said = String::from_utf8_lossy(&outcome.stderr);
        assert!(!outcome.status.success() && said.contains(reason), "{said}");
    };
    let identity = ["--identity", precious.to_str().unwrap()];
    let payload = binary("bartizan-probe", "probe")?;
    let monitor = format!("[monitor.m]\npayload = {payload:?}\nwatch = 'guest'\ncore = 1");

    refused(
        image(&system("qemu-virt", "")?, &output, &[])?,
        "these boards do: raspi4",
    );
    refused(
        image(&system("raspi4", "")?, &precious, &[])?,
        "is not a folder",
    );
    refused(
        image(&system("raspi4", "")?, &output, &identity)?,
        "has no monitor",
    );
    refused(
        image(&system("raspi4", &monitor)?, &output, &identity)?,
        "cannot use",
    );
    assert_eq!(fs::read(&precious)?, b"not an identity");
    assert!(!output.exists());
    Ok(())
}

#[test]
fn config_txt_sets_the_pins_of_assigned_devices_and_ends_with_the_users_lines() -> Result<()> {
    let folder = Folder::new()?;
    let top = "config_txt = ['[cm4]', 'force_turbo=0']";
    let config = folder
        .check(top, "devices = ['i2c1']")?
        .config_txt()
        .unwrap();
    assert!(
        config.ends_with("\ngpio=2-3=a0,pu\n[cm4]\nforce_turbo=0\n"),
        "{config}"
    );
    assert!(config.contains("\nforce_turbo=1\n"), "{config}");
    assert!(
        !config.contains("gpio=7-11") && !config.contains("initramfs"),
        "{config}"
    );

    let long = "x".repeat(99);
    for (line, reason) in [
        ("Kernel=other.img", "depends on `kernel`"),
        ("initramfs x 0", "depends on `initramfs`"),
        ("enable_gic = 0", "depends on `enable_gic`"),
        ("start_file=x.elf", "depends on `start_file`"),
        ("start_x=1", "depends on `start_x`"),
        ("fixup_file=x.dat", "depends on `fixup_file`"),
        ("boot_ramdisk=1", "depends on `boot_ramdisk`"),
        ("include more.txt", "settings that nothing checks"),
        ("device_tree_overlay=x", "list compiled overlays"),
        ("dtoverlay=disable-bt", "list compiled overlays"),
        ("a=1\narmstub=x", "printable ASCII"),
        (&long, "at most 98"),
    ] {
        let refusal = folder.refusal(&format!("config_txt = [{line:?}]"), "devices = []");
        assert!(refusal.contains(reason), "{refusal}");
    }
    Ok(())
}

#[test]
fn a_release_card_gets_one_device_of_its_ring() -> Result<()> {
    let folder = Folder::new()?;
    let [ring, output] = ["ring", "out"].map(|name| folder.0.path().join(name));
    bartizan_keys::lifecycle::create(&ring)?;
    let guest = guest(0, "")?;
    let payload = binary("bartizan-probe", "probe")?;
    let text = format!(
        "board = 'raspi4'
         keys = {{ ring = 'ring', release = true }}
         monitor.m = {{ payload = {payload:?}, watch = 'guest', core = 1 }}\n{guest}"
    );
    let system = folder.put("system.toml", text.as_bytes())?;
    for _ in 0..2 {
        let outcome = image(&system, &output, &[])?;
        assert!(outcome.status.success(), "{outcome:?}");
        let provisioned = fs::read(ring.join("devices/device-00001/device.id"))?;
        assert!(fs::read(output.join("boot/device.id"))? == provisioned);
    }
    assert_eq!(fs::read_dir(ring.join("devices"))?.count(), 1);
    Ok(())
}
