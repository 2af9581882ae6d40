//! Linux's own drivers on the card, of which they see only the third partition.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::{Command, Stdio};

use bartizan_abi::wire::Source;
use bartizan_card::disk;
use bartizan_fetch::host;
use bartizan_harness::card::{self, Transfers};
use bartizan_harness::{Machine, NO_CIPHER_TESTS, Result, binary};
use bartizan_process::command;
use bartizan_program::compression;

use crate::rig::{Folder, boot, change, guest, node, overlay, with};

const EMMC2: u64 = 0xFE34_0000;
const MIB: u64 = 1 << 20;
const MONITOR: &str =
    "[monitor.kernel]\npayload = 'kernel-integrity'\nwatch = 'linux'\ncore = 3\nperiod = '10s'";

fn linux(series: &str, devices: &str) -> String {
    format!(
        "[domain.linux]\nrole = 'base'\nkernel = 'debian:{series}'\nmemory = '256MiB'\n\
         cores = [0]\ndevices = [{devices}]\n"
    )
}

fn read_at(path: &Path, at: u64, length: usize) -> Result<Vec<u8>> {
    let mut bytes = vec![0; length];
    File::open(path)?.read_exact_at(&mut bytes, at)?;
    Ok(bytes)
}

/// Takes the controller from its driver, and gives the shell `put OFFSET VALUE` for its registers.
/// The card stays selected.
fn take_over(linux: &mut Machine) -> Result<()> {
    linux.run("echo fe340000.mmc >/sys/bus/platform/drivers/sdhci-iproc/unbind")?;
    linux.run(&format!("put() {{ devmem $(({EMMC2:#x} + $1)) 32 $2; }}"))?;
    linux.run("put 0x2C 0x105; put 0x34 0xFF00FF; put 0x04 0x17200")?;
    Ok(())
}

/// Asserts that the shell's `commands` are refused for a `reason`.
fn assert_refused(linux: &mut Machine, commands: &str, reason: &str) -> Result<()> {
    linux.run(commands)?;
    let line = linux.expect("[hv] refused a write of linux")?;
    assert!(line.contains(reason), "{line}");
    Ok(())
}

#[test]
fn a_root_on_the_card_keeps_its_data_over_a_reboot_and_nothing_else_can_be_reached() -> Result<()> {
    let folder = Folder::new()?;
    let [root, disk] = ["root", "root.img"].map(|name| folder.0.path().join(name));
    fs::create_dir(&root)?;
    fs::copy(bartizan_fetch::linux::busybox()?, root.join("sh"))?;
    let mut mkfs = host::tool("mke2fs", "e2fsprogs")?;
    mkfs.args(["-q", "-t", "ext4", "-d"]).args([&root, &disk]);
    command::output(mkfs.arg("4M"))?;

    let text = linux("6.12", "'ethernet', 'sd'") + MONITOR;
    let boot = card::boot(&text, &disk, Transfers::Pio)?.long_timeouts();
    let mut linux = boot.start()?;
    let slots = linux.session().folder().join("card.slots");
    let hidden = fs::read(&slots)?;
    assert!(disk::read(&hidden, 0)?.contains_key("device.id"));
    let start = bartizan_card::disk::parse(&hidden, u64::MAX)?.span(2).start / 512;
    linux.wait_for(&format!(
        "card: a disk of 4096 KiB from sector {start}, by PIO"
    ))?;

    linux.expect_proxy("admitted")?;
    assert_eq!(linux.run("cat /sys/class/block/mmcblk*/size")?, "8192");
    let in_root = |script: &str| {
        format!(
            "mkdir /mnt && mount /dev/mmcblk0 /mnt && chroot /mnt /sh -c '{script}' && umount /mnt"
        )
    };
    linux.run(&in_root("echo written by Linux >/note"))?;
    linux.launch("reboot")?;
    linux.expect("[hv] linux restarting")?;
    linux.wait_for_shell()?;
    linux.expect_proxy("admitted")?;
    let note = linux.run(&in_root("read -r line </note; echo $line"))?;
    assert_eq!(note, "written by Linux");
    let mut debugfs = host::tool("debugfs", "e2fsprogs")?;
    let note = command::output(debugfs.args(["-R", "cat /note"]).arg(&disk))?;
    assert_eq!(note.trim(), "written by Linux");

    // QEMU's card erases to ones.
    linux.run("blkdiscard /dev/mmcblk0")?;
    assert!(fs::read(&disk)?.iter().all(|&byte| byte == 0xFF));
    assert!(!linux.console().contains("refused"), "a false alarm");

    take_over(&mut linux)?;
    let word = linux.run(&format!(
        "put 8 0; put 12 0x113A0012; devmem {:#x}",
        EMMC2 + 0x20
    ))?;
    assert_eq!(word, "0xFFFFFFFF", "sector 0 is the disk's");
    linux.run("put 0x2C 0x04000105")?;
    // With the disk's start added, this would be the partition table.
    let table = (start as u32).wrapping_neg();
    for (argument, command, reason) in [
        (table, 0x113A_0012, "outside the disk"),
        (table, 0x183A_0002, "outside the disk"),
        (table, 0x201A_0000, "outside the disk"),
        (8192, 0x113A_0012, "outside the disk"),
        (0, 0x2A3A_0002, "command is not on the list"),
    ] {
        assert_refused(
            &mut linux,
            &format!("put 8 {argument}; put 12 {command}"),
            reason,
        )?;
    }
    assert_refused(&mut linux, "put 0x28 0x10", "mode is not on the list")?;
    let verdict = linux.wait_for_proxy("quarantined")?;
    let finding = format!("{}, address {:#x}", Source::FILTER, EMMC2 + 12);
    assert!(verdict.contains(&finding), "{verdict}");
    assert!(fs::read(&slots)? == hidden);
    Ok(())
}

/// The disk is so large that the card is SDHC. `top` goes at the top of the system file.
fn sdma_works_and_is_fenced(series: &str, top: &str) -> Result<()> {
    let folder = Folder::new()?;
    let disk = folder.put("disk", b"")?;
    let last = 3 * 1024 - 4;
    File::create(&disk)?.set_len((last + 4) * MIB)?;
    let other = "[domain.other]\nkernel = 'sample:sandbox'\nmemory = '8MiB'";
    let text = format!("{top}\n{}{other}", linux(series, "'sd'"));
    let mut linux = card::boot(&text, &disk, Transfers::Sdma)?
        .interleaved()
        .start()?;
    linux.wait_for("by SDMA")?;
    linux.run("dmesg | grep 'mmc0: SDHCI .* using DMA'")?;

    linux.run(&format!(
        "dd if=/bin/busybox of=/dev/mmcblk0 bs=1M seek={last} conv=fsync"
    ))?;
    let busybox = fs::read(bartizan_fetch::linux::busybox()?)?;
    assert!(read_at(&disk, last * MIB, busybox.len())? == busybox);
    linux.run(&format!(
        "dd if=/dev/mmcblk0 of=/tmp/copy bs=1M skip={last} iflag=direct"
    ))?;
    linux.run(&format!(
        "head -c {} /tmp/copy | cmp /bin/busybox",
        busybox.len()
    ))?;
    assert!(!linux.console().contains("refused"), "a false alarm");

    take_over(&mut linux)?;
    let ram = |name| linux.system().layout().domain(name).unwrap().ram[0].host;
    let [own, other] = ["linux", "other"].map(ram);
    let before = linux.read_memory(other.start, 512)?;
    // The first has the hypervisor, and the last ends one word beyond Linux's RAM.
    for address in [0x20_0000, other.start, own.end() - 508] {
        for command in [0x113A_0013, 0x183A_0003] {
            let sector = last * MIB / 512;
            let commands = format!("put 0 {address}; put 8 {sector}; put 12 {command}");
            assert_refused(&mut linux, &commands, "the buffer is not")?;
        }
    }
    assert_eq!(linux.read_memory(other.start, 512)?, before);
    assert_eq!(read_at(&disk, last * MIB, 512)?, busybox[..512]);
    Ok(())
}

#[test]
#[ignore = "slow"]
fn sdma_works_and_is_fenced_on_a_b0_chip() -> Result<()> {
    sdma_works_and_is_fenced("6.12", "")
}

#[test]
#[ignore = "slow"]
fn sdma_works_and_is_fenced_on_a_c0_chip() -> Result<()> {
    // The firmware makes this change to the tree on such a chip.
    let window = with(change([]), "dma-ranges", [0u32, 0, 0, 0, 0xFC00_0000]);
    let bytes = overlay([("/emmc2bus", window), ("/", change([node("c0", [])]))]);
    let folder = Folder::new()?;
    let top = format!("overlays = [{:?}]", folder.put("c0.dtbo", &bytes)?);
    sdma_works_and_is_fenced("6.1", &top)
}

#[test]
fn a_card_of_9a1861d_gives_linux_its_data_after_an_update_and_keeps_it_in_a_roll_back() -> Result<()>
{
    const SAMPLE: &[u8] = include_bytes!("../tool/files/9a1861d-with-throw-away-keys.tar.xz");
    let folder = Folder::new()?;
    let mut tar = Command::new("tar");
    tar.args(["--no-same-owner", "-xf", "-", "-C"])
        .arg(folder.0.path());
    let mut tar = tar.stdin(Stdio::piped()).spawn()?;
    let archive = compression::expand(SAMPLE.to_vec(), 64 << 20)?;
    tar.stdin.take().unwrap().write_all(&archive)?;
    assert!(tar.wait()?.success());
    let card = folder.0.path().join("a.card/card.img");
    let data = fs::read_to_string(folder.0.path().join("disk"))?;
    let tool = |words: &[&str]| {
        let mut tool = Command::new(binary("bartizan", "bartizan")?);
        command::output(tool.args(words).arg(&card).current_dir(folder.0.path()))
    };

    // Its system file still accepts the risks that `sd` used to have.
    let text = linux("6.1", "'sd'")
        + &format!(
            "accept = {{ dma = ['sd'], boot_medium = ['sd'] }}\ncmdline = '{NO_CIPHER_TESTS}'"
        );
    folder.put("new.toml", format!("board = 'raspi4'\n{text}").as_bytes())?;
    tool(&["update", "new.toml"])?;
    let boot = boot(&text).options(|options| options.card = Some(card.clone()));
    let mut linux = boot.interleaved().start()?;
    linux.run("until [ -b /dev/mmcblk0 ]; do usleep 50000; done")?;
    assert_eq!(linux.run("head -c 512 /dev/mmcblk0")?, data);
    linux.run("printf mine | dd of=/dev/mmcblk0 conv=fsync")?;
    drop(linux);

    tool(&["roll-back"])?;
    let card = fs::read(&card)?;
    assert!(
        disk::read(&card, 0)?["bartizan.img"].len() < 4 << 20,
        "the old release boots"
    );
    assert!(card.ends_with(format!("mine{}", &data[4..]).as_bytes()));
    Ok(())
}

#[test]
fn run_refuses_a_disk_that_no_domain_could_reach_or_no_card_could_hold() -> Result<()> {
    let folder = Folder::new()?;
    let disk = folder.put("disk", &[0; 4096])?;
    for (devices, reason) in [
        ("", "has `sd` in its `devices`"),
        ("'sd'", "truncate -s %512K"),
    ] {
        let text = guest(0, "")? + &format!("role = 'base'\ndevices = [{devices}]");
        let outcome = card::boot(&text, &disk, Transfers::Pio)?.start();
        let error = format!("{:#}", outcome.err().expect("it booted"));
        assert!(error.contains(reason), "{error}");
    }
    Ok(())
}

#[test]
fn a_tree_that_the_firmware_would_not_correct_leaves_the_card_without_dma() -> Result<()> {
    let folder = Folder::new()?;
    let disk = folder.put("disk", &[0; 512 << 10])?;
    let alias = overlay([("/aliases", with(change([]), "emmc2bus", "/nowhere"))]);
    let alias = folder.put("alias.dtbo", &alias)?;
    let guest = guest(0, "sleep")?;
    let text = format!("overlays = [{alias:?}]\n{guest}role = 'base'\ndevices = ['sd']");
    let boot = card::boot(&text, &disk, Transfers::Sdma)?;
    let line = boot.interleaved().start()?.wait_for("[hv] card: ")?;
    assert!(line.ends_with("by PIO"), "{line}");
    Ok(())
}

#[test]
fn a_root_that_names_the_cards_own_partition_is_warned_of() -> Result<()> {
    let folder = Folder::new()?;
    let whole = "devices = ['sd-unfiltered']
        accept = { dma = ['sd-unfiltered'], boot_medium = ['sd-unfiltered'] }";
    for (devices, root, warnings) in [
        ("devices = ['sd']", "/dev/mmcblk0p3", 1),
        ("devices = ['sd']", "PARTUUID=5A545242-03", 1),
        ("devices = ['sd']", "/dev/mmcblk0", 0),
        (whole, "/dev/mmcblk0p3", 0),
    ] {
        let system = folder.check("", &format!("{devices}\ncmdline = 'root={root}'"))?;
        assert_eq!(system.warnings().count(), warnings, "{root}");
    }
    Ok(())
}
