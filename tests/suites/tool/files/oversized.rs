//! Every input is refused by its length, or for not being a file, before it is read.

use std::fs::{self, File};

use bartizan_fetch::linux::Kernel;
use bartizan_harness::Result;
use rustix::fs::{CWD, FileType, Mode, mknodat};

use super::rig::Folder;

/// A command, and one of its inputs.
const INPUTS: [(&str, &str); 24] = [
    ("check a.toml", "idle.bin"),
    ("check a.toml", "board.dtb"),
    ("check a.toml", "probe.payload"),
    ("check more.toml", "allowed"),
    ("check more.toml", "initramfs"),
    ("check more.toml", "policy.te"),
    ("pack a.toml", "a.toml.lock"),
    ("pack a.toml", "firmware/raspi4-gicv2"),
    ("pack linux.toml --kernel big", "big"),
    ("image a.toml --identity big", "big"),
    ("update c.toml a.card/card.img", "boot-loader/start4.elf"),
    ("install-agent root", "firmware/bartizan-agent"),
    ("key list ring", "ring/ring.toml"),
    ("key list ring", "ring/devices.toml"),
    ("key rotate ring", "ring/fleet.key"),
    (
        "key revoke ring --device pump",
        "ring/devices/pump/proxy.key",
    ),
    ("payload sign big --development --version 1", "big"),
    ("payload verify big --development", "big"),
    ("payload inspect big", "big"),
    ("attest --reference big", "big"),
    ("attest --reference a.reference --allow big", "big"),
    ("attest --reference a.reference --key big", "big"),
    (
        "attest verify root --reference a.reference --key disk",
        "root/list.bin",
    ),
    ("pack linux.toml --kernel Image --busybox big", "big"),
];
/// Inputs that may be pipes.
const STREAMS: [(&str, &str); 6] = [
    ("check big", "big"),
    ("policy compile big", "big"),
    ("policy sign big --ring ring --version 1", "big"),
    ("policy query big a b c d", "big"),
    ("attest allow-list big", "big"),
    ("attest replay big", "big"),
];
const LINUX: &str = "board = 'qemu-virt'
    domain.linux = { role = 'base', kernel = 'debian:6.12', memory = '512MiB', cores = [0] }\n";

#[test]
fn a_sparse_file_of_10_gib_or_a_fifo_is_refused_at_once() -> Result<()> {
    let folder = Folder::new()?;
    folder.write("linux.toml", LINUX)?;
    std::os::unix::fs::symlink(Kernel::debian("6.12")?.image, folder.path("Image"))?;
    fs::remove_file(folder.path("firmware/bartizan-agent"))?;
    let agent = bartizan_harness::binary("bartizan-agent", "bartizan-agent")?;
    std::os::unix::fs::symlink(agent, folder.path("firmware/bartizan-agent"))?;
    folder.write(
        "more.toml",
        "board = 'qemu-virt'\npolicy.file = 'policy.te'\nmeasurement.allow = 'allowed'
         [domain.idle]\nrole = 'base'\nkernel = 'idle.bin'\nmemory = '2MiB'\ncores = [0]
         initramfs = 'initramfs'",
    )?;
    folder.write("allowed", format!("{:064}  /a", 0))?;
    folder.write("initramfs", "anything")?;
    let before = folder.snapshot()?;
    for case @ (command, input) in INPUTS.into_iter().chain(STREAMS) {
        let path = folder.path(input);
        if path.exists() {
            fs::remove_file(&path)?;
        }
        File::create(&path)?.set_len(10 << 30)?;
        let said = refusal(&folder, command)?;
        assert!(
            said.contains("is larger than") && said.contains(input),
            "{case:?}: {said}"
        );
        if !STREAMS.contains(&case) {
            fs::remove_file(&path)?;
            mknodat(CWD, &path, FileType::Fifo, Mode::RWXU, 0)?;
            refusal(&folder, command)?;
        }
        fs::remove_file(&path)?;
        before.restore(folder.root())?;
    }
    Ok(())
}

/// What `words` says as it fails, with less memory than the larger limits would let it fill.
fn refusal(folder: &Folder, words: &str) -> Result<String> {
    let mut shell = std::process::Command::new("sh");
    shell.args(["-c", r#"ulimit -d 700000 && exec timeout 120 "$@""#, "sh"]);
    let output = (shell
        .args(folder.arguments(words))
        .current_dir(folder.root()))
    .output()?;
    assert_eq!(output.status.code(), Some(1), "{words}: {output:?}");
    Ok(String::from_utf8(output.stderr)?)
}

#[test]
fn zeros_are_no_list_of_measurements() -> Result<()> {
    let folder = Folder::new()?;
    folder.write("zeros", [0; 4096])?;
    folder.assert_refuses("attest replay zeros", &["record 0", "no template"])?;
    Ok(())
}

#[test]
fn a_bare_image_without_its_mailbox_drivers_cannot_stand_for_a_watched_debian_kernel() -> Result<()>
{
    let folder = Folder::new()?;
    let monitor = "monitor.m = { payload = 'kernel-integrity', watch = 'linux', core = 1 }";
    folder.write("linux.toml", format!("{LINUX}{monitor}"))?;
    let mut system = bartizan_pack::System::load(folder.path("linux.toml"))?;
    let sources = bartizan_parts::Sources {
        kernel: Some(Kernel::debian("6.12")?.image),
        ..Default::default()
    };
    let said = format!("{:#}", sources.pack(&mut system).err().unwrap());
    assert!(
        said.contains("cannot reach its monitor without modules"),
        "{said}"
    );
    Ok(())
}
