//! Generates the base domain's initramfs: the agent as `/init`, BusyBox, and the modules needed.
//!
//! The archive depends on nothing but its inputs' contents, so the same inputs give the same
//! bytes on any machine.

#![forbid(unsafe_code)]

mod archive;
mod modules;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bartizan_agent::plan::{self, Plan};
use bartizan_agent::{AGENT_PATH, status};
use object::read::elf::{ElfFile64, ProgramHeader};
use object::{Architecture, Endianness, Object, elf};
use sha2::{Digest, Sha256};

use archive::{Archive, Node};
use modules::Modules;

pub use bartizan_agent::{PROMPT, RELAY_PID_PATH};

const BUSYBOX_PATH: &str = "/bin/busybox";
/// As much as a system file may name for one domain.
const MAX_PROGRAM: u64 = 1 << 30;

/// The stock drivers of the mailbox and the other ports, which are a virtio-mmio console.
const MAILBOX_MODULES: [&str; 2] = ["virtio_mmio", "virtio_console"];

/// What goes into an initramfs.
#[derive(Clone, Debug)]
pub struct Initramfs {
    /// `bartizan-agent`, built as a static arm64 program.
    pub agent: PathBuf,
    /// A static arm64 BusyBox.
    pub busybox: PathBuf,
    /// The kernel's `lib/modules/RELEASE`. With none, every driver must be built in.
    pub module_dir: Option<PathBuf>,
    /// The monitors that watch this domain.
    pub monitors: Vec<String>,
    /// If programs are measured, the expressions for the paths that no allow-list binds.
    pub measures: Option<Vec<String>>,
    /// Modules to load once the reference is taken.
    pub load: Vec<String>,
    /// Modules to leave for `modprobe`.
    pub carry: Vec<String>,
    /// The device node of a disk that Linux finds in the background. The shell waits for it.
    pub disk: Option<String>,
    /// Further files. One replaces a generated file of the same name.
    pub files: Vec<File>,
    /// A command to run in place of the console shell, before powering off.
    pub command: Option<Command>,
}

/// A file to add to an initramfs.
#[derive(Clone, Debug)]
pub struct File {
    path: String,
    node: Node,
}

impl File {
    /// An executable file at the absolute `path`.
    pub fn program(path: impl Into<String>, contents: impl Into<Vec<u8>>) -> Self {
        let path = path.into();
        let node = Node::Program(contents.into());
        Self { path, node }
    }

    /// A plain file at the absolute `path`.
    pub fn data(path: impl Into<String>, contents: impl Into<Vec<u8>>) -> Self {
        let path = path.into();
        let node = Node::Data(contents.into());
        Self { path, node }
    }
}

/// A shell command for the base domain, and the means to recognise its exit status.
#[derive(Clone, Debug)]
pub struct Command {
    script: Vec<u8>,
    tag: String,
}

impl Command {
    /// Wraps `script`, which reaches the shell byte for byte.
    pub fn new(script: impl Into<Vec<u8>>) -> Self {
        let script = script.into();
        let digest = Sha256::digest(&script);
        let tag = hex::encode(&digest[..8]);
        Self { script, tag }
    }

    /// If this console line reports the command's end, returns the output that came before the
    /// report on the same line, and the exit status. The report comes more than once.
    pub fn status_in<'a>(&self, line: &'a [u8]) -> Option<(&'a [u8], u8)> {
        status::find(&self.tag, line)
    }
}

impl Initramfs {
    /// An initramfs that gives a shell and nothing else.
    pub fn new(agent: impl Into<PathBuf>, busybox: impl Into<PathBuf>) -> Self {
        Self {
            agent: agent.into(),
            busybox: busybox.into(),
            module_dir: None,
            monitors: Vec::new(),
            measures: None,
            load: Vec::new(),
            carry: Vec::new(),
            disk: None,
            files: Vec::new(),
            command: None,
        }
    }

    /// Returns the archive, as uncompressed `newc` cpio.
    pub fn build(&self) -> Result<Vec<u8>> {
        let mut archive = Archive::default();
        for directory in ["/proc", "/root", "/run", "/sys", "/tmp"] {
            archive.add(directory, Node::Directory)?;
        }
        archive.add("/dev/console", Node::Console)?;
        archive.add("/etc/passwd", Node::text("root:x:0:0::/root:/bin/sh\n"))?;
        archive.add("/etc/group", Node::text("root:x:0:\n"))?;
        archive.add("/etc/hosts", Node::text("127.0.0.1 localhost\n"))?;

        archive.add(AGENT_PATH, Node::Program(static_program(&self.agent)?))?;
        archive.add("/init", Node::Link(AGENT_PATH))?;

        let busybox = static_program(&self.busybox)?;
        let applets = applets(&busybox)
            .with_context(|| format!("{} is not a BusyBox with `sh`", self.busybox.display()))?;
        for applet in applets {
            archive.add(&format!("/bin/{applet}"), Node::Link(BUSYBOX_PATH))?;
        }
        archive.add(BUSYBOX_PATH, Node::Program(busybox))?;

        // Linux would power off as soon as its measurer met a fault in these.
        if let Some(patterns) = self.measures.as_ref().filter(|it| !it.is_empty()) {
            bartizan_agent::excludes::compile(patterns)?;
        }
        let mut plan = Plan {
            monitors: self.monitors.clone(),
            measures: self.measures.is_some(),
            excludes: self.measures.clone().unwrap_or_default(),
            disk: self.disk.clone(),
            ..Plan::default()
        };
        if let Some(directory) = &self.module_dir {
            let mut modules = Modules::open(directory)?;
            plan.mailbox_modules = modules.select(&MAILBOX_MODULES)?;
            plan.modules = modules.select(&self.load)?;
            modules.select(&self.carry)?;
            modules.install(&mut archive)?;
        }
        if let Some(command) = &self.command {
            plan.command_tag = Some(command.tag.clone());
            archive.add(plan::COMMAND_PATH, Node::Data(command.script.clone()))?;
        }
        let text = plan.to_string();
        ensure!(
            text.parse().as_ref() == Ok(&plan),
            "an exclude, or a monitor's or module's name, is empty, or has a line break or outer spaces"
        );
        archive.add(plan::PATH, Node::text(&text))?;

        for file in &self.files {
            archive.add(&file.path, file.node.clone())?;
        }
        archive.finish()
    }
}

/// Reads a program, and refuses one that could not start in the initramfs.
fn static_program(path: &Path) -> Result<Vec<u8>> {
    let name = path.display();
    let bytes =
        bartizan_files::read(path, MAX_PROGRAM).with_context(|| format!("cannot read {name}"))?;
    let file = ElfFile64::<Endianness>::parse(&*bytes)
        .with_context(|| format!("{name} is not a 64-bit ELF program"))?;
    ensure!(
        file.architecture() == Architecture::Aarch64,
        "{name} is built for {:?}, not arm64",
        file.architecture()
    );
    let mut segments = file.elf_program_headers().iter();
    ensure!(
        segments.all(|segment| segment.p_type(file.endian()) != elf::PT_INTERP),
        "{name} is dynamically linked, and the initramfs has no libraries"
    );
    Ok(bytes)
}

/// Lists a BusyBox's applets without running it, which the host cannot do.
///
/// BusyBox keeps their names as one sorted run of C strings that ends with an empty one. The run
/// opens with `[`, the alias of `test`.
fn applets(busybox: &[u8]) -> Option<Vec<&str>> {
    let mut starts = (0..busybox.len()).filter(|&at| busybox[at..].starts_with(b"[\0"));
    starts.find_map(|start| {
        let names = busybox[start..]
            .split(|&byte| byte == 0)
            .take_while(|name| !name.is_empty())
            .map(|name| str::from_utf8(name).ok())
            .collect::<Option<Vec<_>>>()?;
        (names.is_sorted() && names.contains(&"sh")).then_some(names)
    })
}
