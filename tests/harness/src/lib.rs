//! The harness: boots systems on the real firmware in QEMU, for the suites in `tests/`.
//!
//! Whatever a test needs is built or fetched on first use. If that fails, so does the test.

pub mod namespace;
pub mod promotion;
pub mod proxy;
mod report;
pub mod simulator;
mod turn;
pub mod wire;

use std::ffi::OsString;
use std::ops::{Deref, DerefMut};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
pub use anyhow::Result;
use bartizan::initramfs::Initramfs;
use bartizan::linux::Kernel;
pub use bartizan::machine::workload;
use bartizan::session::{Options, Session};
use bartizan::workspace;
use bartizan_kernel_map::KernelMap;
use bartizan_pack::{Board, Image, System};
use bartizan_program::program::Program;
pub use turn::Turn;

/// Arguments for `bartizan run` with which a slow host cannot shut the gate.
pub const PATIENT_PROXY: [&str; 2] = ["--proxy=--timeout=120s", "--proxy=--max-check-age=120s"];

/// Arguments with which QEMU runs all cores on one thread. See [`Boot::interleaved`].
pub const INTERLEAVED: [&str; 2] = ["-accel", "tcg,thread=single"];

/// Without this Linux keeps a core busy with testing its ciphers, for longer than most tests last.
pub const NO_CIPHER_TESTS: &str = "cryptomgr.notests";

/// A system call that nothing here makes, so Linux runs on with it damaged.
pub const UNUSED_CALL: &str = "__arm64_sys_acct";

/// The path of a workspace binary, built for the target that its package names.
pub fn binary(package: &str, name: &str) -> Result<PathBuf> {
    workspace::build(package, name)
}

/// What the monitor would watch in `kernel`.
pub fn kernel_map(kernel: &Kernel) -> Result<KernelMap> {
    match Program::parse(std::fs::read(&kernel.image)?)? {
        Program::Image { bytes, .. } => Ok(KernelMap::parse(&bytes)?),
        _ => anyhow::bail!("{} is not an Image", kernel.image.display()),
    }
}

/// The virtual address of the range that `map` watches, by Linux's own account of this boot.
pub fn watched_address(machine: &mut bartizan::machine::Machine, map: &KernelMap) -> Result<u64> {
    let text = machine.run("grep -m 1 -w _stext /proc/kallsyms | cut -c -16")?;
    let header = map.symbol("_stext").context("no _stext")? - map.watched().start;
    Ok(u64::from_str_radix(&text, 16)? - header)
}

/// The physical address of a symbol in the domain `linux`, which runs `kernel`.
pub fn kernel_symbol(image: &Image, kernel: &Kernel, name: &str) -> Result<u64> {
    let offset = kernel_map(kernel)?
        .symbol(name)
        .with_context(|| format!("no {name}"))?;
    Ok(image.contents("linux").context("no Linux")?.kernel.start + offset)
}

/// An ELF file whose one segment holds `image` at `address`.
pub fn elf(image: &[u8], address: u64) -> Vec<u8> {
    const HEADERS: u64 = 64 + 56;
    let (executable, aarch64, load, everything) = (2, 183, 1, 7);
    let size = image.len() as u64;
    let words: [u64; 15] = [
        u64::from_le_bytes(*b"\x7fELF\x02\x01\x01\0"),
        0,
        executable | aarch64 << 16 | 1 << 32,
        address,             // e_entry
        64,                  // e_phoff
        0,                   // e_shoff
        64 << 32 | 56 << 48, // e_ehsize, e_phentsize
        1,                   // e_phnum
        load | everything << 32,
        HEADERS, // p_offset
        address, // p_vaddr
        address, // p_paddr
        size,    // p_filesz
        size,    // p_memsz
        8,       // p_align
    ];
    [words.map(u64::to_le_bytes).as_flattened(), image].concat()
}

/// The command lines that name `folder`, as those of a run's QEMU, proxy and keeper do.
pub fn processes_using(folder: &Path) -> Result<Vec<String>> {
    let all = bartizan::command::output(
        std::process::Command::new("ps").args(["-A", "-ww", "-o", "args="]),
    )?;
    let folder = folder.to_string_lossy();
    let using = all.lines().filter(|line| line.contains(&*folder));
    Ok(using.map(str::to_owned).collect())
}

/// A system to boot, and how.
#[derive(Clone)]
#[must_use]
pub struct Boot {
    text: String,
    board: String,
    gic: Option<u32>,
    deadline: Duration,
    is_interleaved: bool,
    is_quiet: bool,
    options: Options,
}

impl Boot {
    /// A system file without its `board` and `gic` keys. Paths are relative to `tests/`.
    pub fn new(text: &str) -> Self {
        Self {
            text: text.to_owned(),
            board: "qemu-virt".to_owned(),
            gic: None,
            deadline: Duration::from_secs(300),
            is_interleaved: false,
            is_quiet: false,
            options: Options::default(),
        }
    }

    /// Adds tables to the system file.
    pub fn tables(mut self, text: &str) -> Self {
        self.text += text;
        self
    }

    /// Chooses a board other than `qemu-virt`. If the text says nothing about `accept`, the base
    /// accepts the bus masters that it gets there by default, so one text serves every board.
    pub fn board(mut self, name: &str) -> Self {
        self.board = name.to_owned();
        self
    }

    /// Chooses a GIC version other than the board's default.
    pub fn gic(mut self, version: u32) -> Self {
        self.gic = Some(version);
        self
    }

    /// Chooses one of QEMU's CPU models.
    pub fn cpu(self, model: &str) -> Self {
        self.qemu(["-cpu", model])
    }

    /// Has the cores take turns on one host thread, which needs only half a [`Turn`]. They never
    /// run at the same instant, so this is not for a test of races.
    pub fn interleaved(mut self) -> Self {
        self.is_interleaved = true;
        self
    }

    /// Prints no transcript at the end, for a program that is not a test.
    pub fn quiet(mut self) -> Self {
        self.is_quiet = true;
        self
    }

    /// Adds arguments for QEMU.
    pub fn qemu(self, arguments: impl IntoIterator<Item: Into<OsString>>) -> Self {
        let arguments = arguments.into_iter().map(Into::into);
        self.options(|options| options.qemu_arguments.extend(arguments))
    }

    /// Adds arguments for the proxy.
    pub fn proxy(self, arguments: impl IntoIterator<Item: Into<OsString>>) -> Self {
        let arguments = arguments.into_iter().map(Into::into);
        self.options(|options| options.proxy_arguments.extend(arguments))
    }

    /// Has the proxy wait ten minutes for anything, so that a busy host cannot shut the gate.
    pub fn patient(self) -> Self {
        self.proxy(["timeout", "max-check-age", "run-timeout"].map(|it| format!("--{it}=10min")))
    }

    /// Sets how many seconds QEMU may run.
    pub fn deadline(mut self, seconds: u64) -> Self {
        self.deadline = Duration::from_secs(seconds);
        self
    }

    /// Changes the generated initramfs.
    pub fn initramfs(self, edit: impl Fn(&mut Initramfs) + Send + Sync + 'static) -> Self {
        self.options(|options| options.sources.edits.push(Arc::new(edit)))
    }

    /// Changes anything else.
    pub fn options(mut self, edit: impl FnOnce(&mut Options)) -> Self {
        edit(&mut self.options);
        self
    }

    /// The system, and so its layout, without booting it.
    pub fn system(&self) -> Result<System> {
        let gic = self.gic.map(|version| format!("gic = {version}\n"));
        let (board, gic) = (&self.board, gic.unwrap_or_default());
        let text = format!("board = {board:?}\n{gic}{}", self.accepting_text()?);
        let path = workspace::root().join("tests/system.toml");
        Ok(System::parse(&text, &path)?)
    }

    fn accepting_text(&self) -> Result<String> {
        let names = Board::find(&self.board)?.usual_bus_masters();
        let mut text = self.text.clone();
        if !names.is_empty() && !text.contains("accept") {
            for role in [r#"role = "base""#, "role = 'base'"] {
                text = text.replace(role, &format!("{role}\naccept.dma = {names:?}"));
            }
        }
        Ok(text)
    }

    /// Boots the system, once it is this test's turn. A test runs one machine at a time.
    pub fn start(mut self) -> Result<Machine> {
        let mut system = self.system()?;
        let linuxes = system.domains().iter().filter(|domain| domain.is_linux());
        for name in Vec::from_iter(linuxes.map(|domain| domain.name.clone())) {
            system.append_cmdline(&name, NO_CIPHER_TESTS)?;
        }
        let turn = if self.is_interleaved {
            self = self.qemu(INTERLEAVED);
            Turn::wait_interleaved()
        } else {
            Turn::wait()
        };
        let mut machine = bartizan::machine::Machine::new(Session::start(system, &self.options)?);
        machine.set_deadline(self.deadline);
        Ok(Machine {
            machine,
            is_quiet: self.is_quiet,
            _turn: turn,
        })
    }
}

/// A running system. QEMU ends with it, and a failing test shows the end of its transcript.
pub struct Machine {
    machine: bartizan::machine::Machine,
    is_quiet: bool,
    _turn: Turn,
}

impl Machine {
    /// Waits for the sample RTOS's next report, and checks that it has yet to miss a period.
    pub fn assert_rtos_on_time(&mut self) -> Result<()> {
        let from = self.console().len();
        let report = self.wait_until("a report", |transcript| {
            let (_, rest) = transcript.console()[from..].split_once("[rtos] periods")?;
            Some(rest.split_once('\n')?.0.to_owned())
        })?;
        assert!(report.contains("missed 0,"), "{report}");
        Ok(())
    }

    /// Runs `bartizan` or `bartizan-proxy` in the session's folder, as its proxy's operator.
    pub fn operate(&mut self, program: &str, words: &str) -> Result<(Option<i32>, String)> {
        let log = self.proxy_log().to_owned();
        let address = log
            .rsplit("http://")
            .next()
            .and_then(|rest| rest.split('/').next());
        let mut command = std::process::Command::new(binary(program, program)?);
        command
            .current_dir(self.session().folder())
            .args(words.split(' '));
        command
            .env("BARTIZAN_ADMIN", address.unwrap_or_default())
            .env("BARTIZAN_TOKEN_FILE", bartizan::session::TOKEN);
        let output = command.output()?;
        Ok((
            output.status.code(),
            String::from_utf8([output.stdout, output.stderr].concat())?,
        ))
    }
}

impl Deref for Machine {
    type Target = bartizan::machine::Machine;

    fn deref(&self) -> &Self::Target {
        &self.machine
    }
}

impl DerefMut for Machine {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.machine
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        // The test runner shows this only if the test fails.
        if !self.is_quiet {
            println!("{}", report::of(&mut self.machine));
        }
    }
}
