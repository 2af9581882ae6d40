//! `bartizan-agent measurer`: puts [hooks](bartizan_abi::hooks) into the kernel, which have each
//! program, library, script and module listed before it runs.
//!
//! The hooks talk to the hypervisor themselves, so this process does nothing once they are in. It
//! only holds them, and the port whose closing tells the monitor that they have gone.

mod cache;
mod ima;
mod lsm;
mod pages;
mod shared;
mod writer;

use std::fs::{self, File};
use std::os::fd::OwnedFd;

use anyhow::{Context, Result, anyhow, ensure};
use bartizan_abi::control::{CALLER, Request};
use bartizan_abi::hooks::{Hooks, TRAP_PAGE};
use bartizan_abi::measure;
use bartizan_btf::Types;

use self::shared::Shared;
use crate::control::{self, Control};
use crate::{oom, print};

const TYPES_PATH: &str = "/sys/kernel/btf/vmlinux";

/// Measures until it is killed.
pub fn run(excludes: &[String]) -> Result<()> {
    let mut port =
        Control::dedicated(measure::PORT).context("does the system file have [measurement]?")?;
    let shared = Shared::new(excludes)?;
    let request = Request {
        argument: pages::physical_address(&shared.trap)?,
        ..control::request(TRAP_PAGE, CALLER)
    };
    (port.request(request, &[])).context("a measurer starts once in a boot, before `reference`")?;
    let _hooks = attach(&shared)?;

    // This lists the agent, which has run from before the hooks, and shows that they work.
    pages::map_as_code(&File::open("/proc/self/exe")?).context("cannot measure itself")?;
    ensure!(
        shared.hashed()? > 0,
        "the hooks give no SHA-256: Linux needs `ima_hash=sha256`, and `bpf` in any `lsm=`"
    );
    oom::exempt()?;
    print("ready")?;
    loop {
        nix::unistd::pause();
    }
}

fn attach(shared: &Shared) -> Result<Vec<OwnedFd>> {
    let lacks = |option| anyhow!("this kernel has no hooks, as it was built without {option}");
    let btf = fs::read(TYPES_PATH).with_context(|| lacks("CONFIG_DEBUG_INFO_BTF"))?;
    let types = Types::parse(&btf).with_context(|| format!("cannot read {TYPES_PATH}"))?;
    match Hooks::of(|name| types.has_function(name)).map_err(lacks)? {
        Hooks::Lsm => lsm::attach(&types, shared),
        Hooks::Ima => ima::attach(&types, shared).map(|probe| vec![probe]),
    }
}
