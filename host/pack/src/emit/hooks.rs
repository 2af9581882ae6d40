//! Refuses to measure the programs of a Linux that the measurer could not hook.

use bartizan_abi::hooks::Hooks;
use bartizan_kernel_map as kernel_map;
use bartizan_program::program::Program;

use crate::error::{Result, error};
use crate::model::{Domain, Guest, Measurement};
use crate::plan::cmdline;

const DO_WITHOUT: &str = "or write programs = false in [measurement]";

/// Checks the `kernel` that `guest`, the guest of `domain`, runs. Any other than Linux measures by
/// its own means.
pub(super) fn check(
    measurement: &Measurement,
    domain: &Domain,
    guest: &Guest,
    kernel: &Program,
) -> Result<()> {
    let Program::Image {
        bytes, linux: true, ..
    } = kernel
    else {
        return Ok(());
    };
    let checked = check_image(measurement, domain, guest, bytes);
    let context = format!("cannot measure the programs of {}", guest.title);
    checked.map_err(|error| error.context(context).at(&guest.kernel.place))
}

fn check_image(
    measurement: &Measurement,
    domain: &Domain,
    guest: &Guest,
    image: &[u8],
) -> Result<()> {
    if domain.paging.is_some() {
        return Err(error!("its domain is paged").help(format!("page another, {DO_WITHOUT}")));
    }
    let hooks = kernel_map::hooks(image).map_err(|cause| {
        let help = format!(r#"use a kernel with IMA and BTF, such as "debian:6.12", {DO_WITHOUT}"#);
        error!("{cause}").help(help)
    })?;
    let value = |name| cmdline::value(&guest.cmdline, name);
    if let Some(hash) = value("ima_hash").filter(|hash| hash != "sha256") {
        return Err(
            error!("`ima_hash={hash}` gives other digests than SHA-256").help("take it out")
        );
    }
    match hooks {
        Hooks::Lsm => {
            let mut policies = ["ima_policy", "ima_tcb", "ima_appraise_tcb"].into_iter();
            if let Some(word) = policies.find(|word| cmdline::has(&guest.cmdline, word)) {
                let error = error!("with `{word}`, IMA can give a changed file's old digest");
                return Err(error.help("take it out"));
            }
            let default = kernel_map::default_security_modules(image).map(str::to_owned);
            let lacks_bpf = |list: &String| !list.split(',').any(|name| name == "bpf");
            if let Some(list) = value("lsm").or(default).filter(lacks_bpf) {
                let help = format!("put lsm={list},bpf in `cmdline`");
                return Err(error!("`bpf` is not among its security modules").help(help));
            }
        }
        Hooks::Ima if measurement.enforces => {
            return Err(
                error!("its hooks can report a program, but cannot refuse one").help(
                    "use Linux 6.4 or later with CONFIG_BPF_LSM, or take `enforce` out of \
                 [measurement]: an unknown program then quarantines the device",
                ),
            );
        }
        Hooks::Ima if value("lockdown").is_some_and(|mode| mode == "confidentiality") => {
            return Err(
                error!("`lockdown=confidentiality` forbids the measurer's kprobe").help(
                    "write lockdown=integrity, or use Linux 6.4 or later with CONFIG_BPF_LSM",
                ),
            );
        }
        Hooks::Ima => {}
    }
    Ok(())
}
