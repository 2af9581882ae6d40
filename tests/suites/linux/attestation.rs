//! What Linux and its sandboxes run is measured first, and the evidence holds for the standard tools.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::Context;
use bartizan_abi::machine::RAM;
use bartizan_abi::measure::Digest;
use bartizan_attestation::ima;
use bartizan_fetch::host;
use bartizan_fetch::linux::Kernel;
use bartizan_harness::{Result, elf};
use bartizan_initramfs::File;
use serde_json::json;
use sha2::{Digest as _, Sha256};

use crate::device::{Device, LONG_TIMEOUTS, Setup};
use crate::scaling::programs::code_that_prints;
use crate::ways::{self, LSM_WAYS, WAYS};

/// Its kernel can attach BPF LSM programs, which is what refusing a program takes.
const WITH_LSM: Setup = Setup {
    kernel: "6.12",
    ..LONG_TIMEOUTS
};
const ATTEST: &str = "attest --reference image.reference --key proxy.key";
const LOADER: &str = "/lib/ld-linux-aarch64.so.1";
/// Each as `printf` takes it, and as it is.
const ODD_NAMES: [(&str, &[u8]); 5] = [
    ("a b", b"a b"),
    (r"a\\b", br"a\b"),
    (r"a\nb", b"a\nb"),
    (r"\303\251", "é".as_bytes()),
    (r"\377", b"\xFF"),
];

fn sha256(bytes: impl AsRef<[u8]>) -> Digest {
    Sha256::digest(bytes).into()
}

fn script(number: usize) -> String {
    format!("#!/bin/sh\necho ran {number}\n")
}

/// Has Linux write [`script`]`(number)` to the path that `printf` makes of `name`, and run it.
fn run_script(device: &mut Device, name: &str, number: usize) -> Result<bool> {
    let text = script(number).replace('\n', r"\n");
    let output = device.shell(&format!(
        r#"f=$(printf '{name}'); printf '{text}' >"$f" && chmod +x "$f" && "$f""#
    ))?;
    assert_eq!(
        output.status == 0,
        output.text.contains(&format!("ran {number}")),
        "{output:?}"
    );
    Ok(output.status == 0)
}

/// Attests, and returns the list.
fn attest(device: &mut Device) -> Result<Vec<(Vec<u8>, Digest)>> {
    let (status, said) = device.operate("bartizan", &format!("{ATTEST} --export evidence"))?;
    assert_eq!(status, Some(0), "{said}");
    let mut entries = Vec::new();
    ima::replay(&fs::read(evidence(device, "list.bin"))?[..], |record| {
        entries.extend(
            record
                .entry()
                .map(|entry| (entry.name.to_vec(), entry.digest)),
        );
    })?;
    Ok(entries)
}

fn evidence(device: &Device, name: &str) -> PathBuf {
    device.session().folder().join("evidence").join(name)
}

fn count(list: &[(Vec<u8>, Digest)], name: impl AsRef<[u8]>) -> usize {
    list.iter()
        .filter(|(other, _)| other == name.as_ref())
        .count()
}

#[test]
fn only_allowed_programs_start_and_each_is_in_evidence_that_the_standard_tools_accept() -> Result<()>
{
    let folder = tempfile::tempdir()?;
    let root = folder.path().join("root");
    let program = elf(&code_that_prints("allowed"), RAM);
    fs::create_dir(&root)?;
    fs::write(root.join("program"), &program)?;
    for (number, (_, name)) in ODD_NAMES.iter().enumerate() {
        fs::write(root.join(OsStr::from_bytes(name)), script(number))?;
    }
    let tool = bartizan_harness::binary("bartizan", "bartizan")?;
    let sums = std::process::Command::new(tool)
        .args(["attest", "allow-list"])
        .arg(&root)
        .output()?;
    let lists = ["sums", "policy.json"].map(|name| folder.path().join(name));
    fs::write(&lists[0], sums.stdout)?;
    let policy = json!({ "digests": { "/tmp/later": [hex::encode(sha256(script(7)))] }, "excludes": ["/tmp/scratch/", "/memfd:doublemapper"] });
    fs::write(&lists[1], policy.to_string())?;

    let tables = format!(
        "[domain.box]\nkernel = 'sample:sandbox'\nmemory = '4MiB'\n[measurement]\nallow = {lists:?}\nenforce = true\n"
    );
    // Behind one more byte, the image carries this module without allowing it.
    let veth = Kernel::debian(WITH_LSM.kernel)?.modules;
    let veth = fs::read(veth.join("kernel/drivers/net/veth.ko.xz"))?;
    let files = [
        File::data("/root/program", program),
        File::data("/root/veth", [&[0], &veth[..]].concat()),
    ];
    let equipment = ways::equipment()?;
    let device = &mut WITH_LSM.admitted_with(|boot| {
        let boot = boot
            .tables(&tables)
            .interleaved()
            .deadline(900)
            .options(|options| options.admin = true);
        boot.initramfs(equipment)
            .initramfs(move |initramfs| initramfs.files.extend(files.clone()))
    })?;

    each_kind_of_file_is_measured_once_for_each_content(device)?;
    an_unknown_program_does_not_start_and_is_reported(device)?;
    no_way_runs_an_unknown_file(device)?;
    a_download_is_judged_by_its_file_and_its_place(device)?;
    the_standard_tools_accept_the_evidence_and_refuse_it_altered(device)?;

    // The list goes on through a reboot, and the measurer's end in it is no finding.
    let before = attest(device)?;
    device.launch("reboot")?;
    device.expect_proxy("unreachable: the device has shut down")?;
    device.expect("[hv] linux restarting")?;
    device.wait_for_shell()?;
    device.expect_admitted()?;
    let after = attest(device)?;
    assert!(after.starts_with(&before) && count(&after, "/bin/busybox") == 1);

    device.run("kill -9 $(ps | awk '/[a]gent measurer/ { print $1 }')")?;
    device.expect_finding(bartizan_abi::wire::Source::MEASURER, 0)?;
    device.operate("bartizan-proxy", "release device")?;
    device.expect_proxy("released by an operator")?;
    device
        .expect_proxy("quarantined: programs are no longer measured")
        .map(drop)
}

fn each_kind_of_file_is_measured_once_for_each_content(device: &mut Device) -> Result<()> {
    for (number, (name, _)) in ODD_NAMES.iter().enumerate() {
        assert!(run_script(device, &format!("/tmp/{name}"), number)?);
    }
    // One path, with the same content and then another, on a file system that is new.
    device.run("mkdir /mnt && mount -t tmpfs none /mnt")?;
    assert!(run_script(device, "/mnt/x", 0)? && run_script(device, "/mnt/x", 7)?);
    device.run(&format!(
        "{LOADER} /bin/kexec --version && bartizan-agent measure /etc/passwd /etc/passwd"
    ))?;

    let list = attest(device)?;
    for (number, (_, name)) in ODD_NAMES.iter().enumerate() {
        assert!(list.contains(&([b"/tmp/", *name].concat(), sha256(script(number)))));
    }
    let kernel = sha256(fs::read(Kernel::debian(WITH_LSM.kernel)?.image)?);
    assert!(
        list.contains(&(b"linux/kernel".into(), kernel))
            && list.contains(&(b"/mnt/x".into(), sha256(script(7))))
    );
    let boot = [
        "hypervisor",
        "system",
        "policy",
        "linux/initramfs",
        "linux/device-tree",
        "kernel/payload",
        "kernel/config",
    ];
    for name in boot.into_iter().chain([
        "/sbin/bartizan-agent",
        "/bin/busybox",
        "/mnt/x",
        LOADER,
        "/bin/kexec",
        "/lib/libc.so.6",
        "/etc/passwd",
    ]) {
        assert_eq!(count(&list, name), 1, "{name}");
    }
    assert!(
        list.iter()
            .any(|(name, _)| name.ends_with(b"/virtio_net.ko"))
    );
    Ok(())
}

fn an_unknown_program_does_not_start_and_is_reported(device: &mut Device) -> Result<()> {
    assert!(!run_script(device, "/mnt/x", 8)?);
    device.expect_proxy("the device did not start a program: entry")?;
    // What is only read or written is neither judged nor refused.
    device.run(
        "cp /bin/kexec /tmp/odd && echo >>/tmp/odd && cp /tmp/odd /tmp/copy && cat /mnt/x >>/tmp/odd
         mkdir /tmp/scratch",
    )?;
    assert!(run_script(device, "/tmp/scratch/x", 8)?);
    let list = attest(device)?;
    assert_eq!(
        ["refused /mnt/x", "/tmp/scratch/x"].map(|name| count(&list, name)),
        [1; 2]
    );
    assert!(!list.iter().any(|(name, _)| name.ends_with(b"/odd")));
    Ok(())
}

fn no_way_runs_an_unknown_file(device: &mut Device) -> Result<()> {
    let all = [WAYS, LSM_WAYS].concat();
    ways::run_listed(device, &all)?;
    let tried = ways::try_unlisted(device, &all, true)?;
    // A JIT has anonymous memory, or a memfd that is excluded.
    device.run("ways huge && ways jit doublemapper && ! ways jit another")?;
    // BusyBox goes on to load a module from memory when its file is refused.
    let signed = device.shell("tail -c +2 /root/veth | unxz >/tmp/veth && insmod /tmp/veth")?;
    assert!(signed.text.contains("not permitted"), "{signed:?}");

    let list = attest(device)?;
    for (way, digest) in &tried[..WAYS.len()] {
        let is_it = |(name, own): &(Vec<u8>, _)| {
            name.starts_with(b"refused /") && hex::encode(own) == *digest
        };
        assert!(list.iter().any(is_it), "{way}");
    }
    Ok(())
}

#[test]
#[ignore = "slow"]
fn where_only_ima_can_be_hooked_every_way_is_reported_and_so_is_the_hooks_removal() -> Result<()> {
    let equipment = ways::equipment()?;
    let device = &mut LONG_TIMEOUTS.admitted_with(|boot| {
        let boot = boot.tables("[measurement]\nallow = []");
        boot.options(|options| options.admin = true)
            .initramfs(equipment)
    })?;
    ways::run_listed(device, WAYS)?;
    device.run("cp /bin/kexec /tmp/odd && echo >>/tmp/odd && cp /tmp/odd /tmp/copy")?;
    attest(device)?;

    let tried = ways::try_unlisted(device, WAYS, false)?;
    device.expect_proxy("quarantined: attestation failed")?;
    let (status, said) = device.operate("bartizan", &format!("{ATTEST} --export evidence"))?;
    assert_eq!(status, Some(3), "{said}");
    let list = fs::read(evidence(device, "list.txt"))?;
    for (way, digest) in tried {
        assert!(String::from_utf8_lossy(&list).contains(&digest), "{way}");
    }

    device.run(
        "mount -t debugfs none /sys/kernel/debug; echo 0 >/sys/kernel/debug/kprobes/enabled",
    )?;
    device
        .wait_for("ima_add_template_entry+0x0 has no hook")
        .map(drop)
}

fn a_download_is_judged_by_its_file_and_its_place(device: &mut Device) -> Result<()> {
    // An allowed file, at another address, is another program.
    let refused = device.shell(&format!(
        "bartizan-agent domain load box '/tmp/a b' --address {:#x}",
        RAM + 4
    ))?;
    assert!(
        refused.status == 1 && refused.text.contains("the allow-list lacks its digest"),
        "{refused:?}"
    );
    device.run(
        "bartizan-agent domain load box '/tmp/a b' && bartizan-agent domain load box /root/program",
    )?;
    device.run("bartizan-agent domain start box")?;
    device.wait_for("[box] allowed")?;
    device.run("bartizan-agent domain stop box")?;
    let list = attest(device)?;
    assert!(list.contains(&(
        b"box/download".into(),
        sha256(elf(&code_that_prints("allowed"), RAM))
    )));
    assert_eq!(count(&list, "refused box/download"), 1);
    Ok(())
}

fn the_standard_tools_accept_the_evidence_and_refuse_it_altered(device: &mut Device) -> Result<()> {
    let list = attest(device)?;
    let folder = evidence(device, "");
    let nonce = fs::read_to_string(folder.join("nonce.txt"))?;
    let run = |program, package, words: &str| -> Result<(bool, String)> {
        let output = host::tool(program, package)?
            .current_dir(&folder)
            .args(words.split_whitespace())
            .output()?;
        Ok((
            output.status.success(),
            String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned(),
        ))
    };
    let evmctl = || {
        run(
            "evmctl",
            "ima-evm-utils",
            "ima_measurement -v --pcrs sha256,registers.txt list.bin",
        )
    };
    let checkquote = |nonce: &str| {
        run(
            "tpm2_checkquote",
            "tpm2-tools",
            &format!(
                "-u key.pem -m quote.msg -s quote.sig -g sha256 -f register.bin -l sha256:10 -q {nonce}"
            ),
        )
    };
    // It is content with any prefix that matches.
    let replayed = evmctl()?;
    let quoted = checkquote(&nonce)?;
    assert!(
        replayed.0
            && replayed
                .1
                .contains(&format!("succeed at entry {}", list.len())),
        "{}",
        replayed.1
    );
    assert!(quoted.0, "{}", quoted.1);
    let replays = ["bin", "txt"].map(|form| {
        device
            .operate("bartizan", &format!("attest replay evidence/list.{form}"))
            .unwrap()
            .1
    });
    let register = hex::encode(fs::read(folder.join("register.bin"))?);
    assert_eq!(
        replays,
        [(); 2].map(|()| format!("entries: {}\nregister 10: {register}\n", list.len()))
    );

    let mut verify = |more: &str, cause: &str| -> Result<()> {
        let (status, said) = device.operate(
            "bartizan",
            &format!("attest verify evidence --reference image.reference{more}"),
        )?;
        assert!(
            said.contains(cause) && status == Some(if cause == "verified" { 0 } else { 3 }),
            "{said}"
        );
        Ok(())
    };
    verify(" --key evidence/key.pem", "verified")?;
    let stale = "ab".repeat(32);
    verify(
        &format!(" --key proxy.key --nonce {stale}"),
        "answers another challenge",
    )?;
    assert!(!checkquote(&stale)?.0);
    bartizan_fakes::device::provision(&folder.join("other.key"))?;
    verify(
        " --key evidence/other.key",
        "not signed by this device's key",
    )?;

    type Edit = fn(&mut Vec<(Vec<u8>, Digest)>);
    let edits: [Edit; 3] = [
        |list| list[20].1[0] ^= 1,
        |list| drop(list.remove(20)),
        |list| list.swap(20, 21),
    ];
    for edit in edits {
        let mut list = list.clone();
        edit(&mut list);
        let records = list.iter().flat_map(|(name, digest)| {
            ima::binary_record(&bartizan_abi::measure::Entry {
                digest: *digest,
                name,
            })
        });
        fs::write(folder.join("list.bin"), Vec::from_iter(records))?;
        verify(
            " --key proxy.key",
            "an entry was edited, removed or reordered",
        )?;
        assert!(!evmctl()?.0);
    }
    let mut message = fs::read(folder.join("quote.msg"))?;
    *message.last_mut().context("it is empty")? ^= 1;
    fs::write(folder.join("quote.msg"), message)?;
    assert!(!checkquote(&nonce)?.0);
    Ok(())
}
