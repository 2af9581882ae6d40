//! Kernels that `pack` understands in part, or not at all. Each is Debian's with a part defaced.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use anyhow::Context;
use bartizan_fetch::linux::Kernel;
use bartizan_harness::{Boot, Result, kernel_map};
use bartizan_kernel_map::{DebugInfo, Error, KernelMap, Rules};
use bartizan_process::command;
use tempfile::TempDir;

const BTF_HEADER: &[u8] = b"\x9F\xEB\x01\0\x18\0\0\0";
/// Part of the strings that the names of symbols are made from.
const SYMBOL_TOKENS: &[u8] = b"0\x001\x002\x003\x004\x005\x006\x007\x008\x009\0";
const SKIP: &str = r#"skip = ["modules", "executable-memory", "processes"]"#;

fn defaced(kernel: &Kernel, part: &[u8]) -> Result<Vec<u8>> {
    let original = fs::read(&kernel.image)?;
    let mut image = original.clone();
    for at in memchr::memmem::find_iter(&original, part) {
        image[at] ^= 0xFF;
    }
    Ok(image)
}

fn system(kernel: &Path, keys: &str) -> Boot {
    system_with(kernel, "", keys)
}

fn system_with(kernel: &Path, domain_keys: &str, keys: &str) -> Boot {
    Boot::new(&format!(
        "[domain.linux]\nrole = 'base'\nkernel = {kernel:?}\nmemory = '256MiB'\ncores = [0]\n{domain_keys}\n\
         [monitor.kernel]\npayload = 'kernel-integrity'\nwatch = 'linux'\ncore = 3\n{keys}"
    ))
}

fn refusal(boot: Boot) -> Result<String> {
    Ok(boot.system().err().context("it was accepted")?.to_string())
}

#[test]
fn a_kernel_without_symbols_is_refused_whatever_is_skipped() -> Result<()> {
    let folder = TempDir::new()?;
    let path = folder.path().join("Image");
    fs::write(&path, defaced(&Kernel::debian("6.1")?, SYMBOL_TOKENS)?)?;
    let report = refusal(system(&path, SKIP))?;
    assert!(report.contains("built with CONFIG_KALLSYMS"), "{report}");
    Ok(())
}

#[test]
fn a_kernel_whose_mailbox_needs_modules_is_refused_as_a_bare_file() -> Result<()> {
    let report = refusal(system(&Kernel::debian("6.1")?.image, "module_files = []"))?;
    assert!(report.contains("CONFIG_VIRTIO_MMIO"), "{report}");
    Ok(())
}

#[test]
fn a_kernel_whose_lsm_hooks_cannot_be_followed_is_refused() -> Result<()> {
    let image = defaced(&Kernel::debian("6.12")?, b"direct_call\0")?;
    let cause = KernelMap::parse(&image).err();
    assert_eq!(cause, Some(Error::Field("ftrace_ops.direct_call")));
    Ok(())
}

#[test]
#[ignore = "slow"]
fn a_kernel_that_the_measurer_cannot_hook_is_refused_by_what_it_lacks() -> Result<()> {
    for (series, cmdline, keys, cause) in [
        ("5.10", "", "", "must be built with CONFIG_IMA"),
        ("6.1", "", "enforce = true", "cannot refuse one"),
        (
            "6.1",
            "lockdown=confidentiality",
            "",
            "forbids the measurer's kprobe",
        ),
        ("6.12", "lsm=yama", "", "put lsm=yama,bpf in `cmdline`"),
        ("6.12", "ima_policy=tcb", "", "a changed file's old digest"),
        ("6.12", "ima_hash=sha1", "", "other digests than SHA-256"),
    ] {
        let boot = Boot::new(&format!(
            "[domain.linux]\nrole = 'base'\nkernel = 'debian:{series}'\nmemory = '256MiB'\n\
             cores = [0]\ninitramfs = false\ncmdline = '{cmdline}'\n[measurement]\n{keys}"
        ));
        let report = format!("{:#}", boot.start().err().context("it was accepted")?);
        assert!(report.contains(cause), "{report}");
    }
    let image = fs::read(Kernel::debian("6.12")?.image)?;
    let modules = bartizan_kernel_map::default_security_modules(&image);
    assert!(
        modules.is_some_and(|list| list.contains(",bpf")),
        "{modules:?}"
    );
    Ok(())
}

/// The BTF in a kernel's Image.
fn btf_of(kernel: &Kernel) -> Result<Vec<u8>> {
    let image = fs::read(&kernel.image)?;
    let btf = &image[memchr::memmem::find(&image, BTF_HEADER).context("no BTF")?..];
    let word = |index: usize| u32::from_le_bytes(btf.as_chunks().0[index]) as usize;
    // The strings come last. These are the header's length, and their offset and length.
    Ok(btf[..word(1) + word(4) + word(5)].to_vec())
}

#[test]
fn a_kernel_without_btf_gets_every_check_from_a_file_of_its_own_btf_and_no_other() -> Result<()> {
    let folder = TempDir::new()?;
    let kernel = Kernel::debian("6.1")?;
    let [path, btf] = ["Image", "btf"].map(|name| folder.path().join(name));
    let image = defaced(&kernel, BTF_HEADER)?;
    let own = btf_of(&kernel)?;
    let named = KernelMap::parse_with(&image, Some(&DebugInfo::parse(&own)?))?;
    let embedded = kernel_map(&kernel)?;
    assert!(named.settings(0, &Rules::default()) == embedded.settings(0, &Rules::default()));

    let key = format!("debug_info = {btf:?}\nmodule_files = []");
    fs::write(&path, image)?;
    fs::write(&btf, own)?;
    system_with(&path, "initramfs = false", &key).system()?;
    fs::write(&btf, btf_of(&Kernel::debian("6.12")?)?)?;
    let report = refusal(system(&path, &format!("{key}\n{SKIP}")))?;
    assert!(report.contains("is from another build"), "{report}");
    Ok(())
}

#[test]
#[ignore = "slow"]
fn a_gzipped_kernel_without_btf_has_its_code_checked_once_the_rest_is_given_up() -> Result<()> {
    let folder = TempDir::new()?;
    let kernel = Kernel::debian("6.1")?;
    let path = folder.path().join("Image");
    let image = defaced(&kernel, BTF_HEADER)?;
    fs::write(&path, &image)?;
    for (keys, checks) in [
        ("", "`modules`, `executable-memory`, `processes` are"),
        ("skip = ['modules', 'processes']", "`executable-memory` is"),
    ] {
        let report = refusal(system(&path, keys))?;
        let reason = "unavailable: the kernel was built without CONFIG_DEBUG_INFO_BTF";
        assert!(
            report.contains(&format!("`linux`: {checks} {reason}")),
            "{report}"
        );
        assert!(report.contains(SKIP), "{report}");
        assert!(report.contains(r#"debug_info = "vmlinux""#), "{report}");
    }

    // As a package, it still has Debian's modules.
    command::output(Command::new("gzip").arg("-1").arg(&path))?;
    fs::create_dir(folder.path().join("boot"))?;
    let packaged = folder.path().join(kernel.image.strip_prefix(&kernel.root)?);
    fs::rename(path.with_extension("gz"), packaged)?;
    symlink(kernel.root.join("lib"), folder.path().join("lib"))?;
    let boot = system(Path::new("debian:6.1"), SKIP);
    let boot = boot.options(|options| options.sources.kernel = Some(folder.path().into()));
    let mut machine = boot.interleaved().long_timeouts().start()?;
    machine.wait_for_proxy("admitted")?;

    let map = KernelMap::parse(&image)?;
    let start = machine
        .image()
        .contents("linux")
        .context("no Linux")?
        .kernel
        .start;
    for (symbol, distance) in [("__arm64_sys_acct", 0x10), ("sys_call_table", 0x2C8)] {
        let address = start + map.symbol(symbol).context(symbol)? + distance;
        machine.flip_bit(address, 2)?;
        machine.wait_for(&format!(
            "address {address:#x} ({symbol}+{distance:#x}: expected"
        ))?;
    }
    let verdict = machine.wait_for_proxy("quarantined")?;
    assert!(verdict.contains("(__arm64_sys_acct+0x10: "), "{verdict}");
    Ok(())
}
