//! Builds, runs, lints and measures the workspace.

mod bench;
mod demo;
mod dist;
mod firmware;
mod fuzz;
mod lint;
mod peers;
mod picture;
mod quick;
mod soak;
mod toolchain;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use bartizan::commands::{image, run};
use bartizan::defaults;
use bartizan_abi::machine::SELF_TEST_MARK;
use bartizan_emulator::qemu::Qemu;
use bartizan_fetch::linux::{self, Kernel};
use bartizan_harness::workload;
use bartizan_pack::{Board, System};
use bartizan_process::command;
use bartizan_workspace as workspace;
use clap::Parser;

/// Builds, runs, lints and measures Bartizan.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Boot a system in QEMU, behind a proxy if it has a monitor
    Run {
        #[command(flatten)]
        choice: Choice,
        #[command(flatten)]
        args: Box<run::Options>,
    },
    /// Write a system's SD card, as an image and as a folder
    ///
    /// A system file's `device_tree`, `overlays` and `config_txt` adapt the card to your board.
    Image {
        #[command(flatten)]
        choice: Choice,
        /// The folder to write in [default: target/BOARD, or target/BOARD-self-test]
        #[arg(short, long, value_name = "DIR")]
        output: Option<PathBuf>,
        #[command(flatten)]
        args: Box<image::Options>,
    },
    /// Flip a bit in a running Linux, and watch it being cut off
    Demo {
        /// Also draw what it prints, as SVG
        #[arg(long, value_name = "FILE")]
        picture: Option<PathBuf>,
    },
    /// Measure the hypervisor against its targets
    Bench(bench::Args),
    /// Repeat an operation for far longer than the tests do
    Soak(soak::Args),
    /// Fuzz the parsers, and the interfaces that guests reach
    Fuzz(fuzz::Args),
    /// Run the tests that need no QEMU, no root and no network
    Quick(quick::Args),
    /// Check formatting and the direction between crates, and run each language's linter
    Lint,
    /// Get each target's standard library: with rustup, or failing that from source
    Toolchain,
    /// Build the release archive and the proxy's .deb, in target/dist
    Dist,
    /// Build the programs that `bartizan --firmware` takes, into one folder
    Firmware {
        /// Where to put them
        #[arg(value_name = "DIR")]
        folder: PathBuf,
    },
    /// Build a package for the target that it runs on, and print its binaries' paths
    Build {
        /// A package of this workspace [default: all that do not run on the host]
        package: Option<String>,
        /// One of its binaries [default: all]
        binary: Option<String>,
    },
    /// Fetch QEMU, Debian's kernel and BusyBox, and print where they are
    Fetch {
        /// The kernel's series
        #[arg(default_value = "6.12")]
        series: String,
        /// Also fetch the programs that the tests run in Linux
        #[arg(long)]
        workload: bool,
    },
}

/// Which system to use.
#[derive(clap::Args)]
struct Choice {
    /// The board [default: the system file's, or qemu-virt]
    #[arg(long)]
    board: Option<String>,
    /// The system file [default: the board's own]
    #[arg(long, value_name = "FILE")]
    system: Option<PathBuf>,
    /// Use a system that tests the board, and prints a report
    #[arg(long, conflicts_with = "system")]
    self_test: bool,
}

fn main() -> ExitCode {
    bartizan::exit_code(perform(Task::parse()))
}

fn perform(task: Task) -> Result<ExitCode> {
    match task {
        Task::Run { choice, mut args } => {
            let is_self_test = choice.self_test;
            let system = choose_system(choice)?;
            if is_self_test {
                add_scratch_disk(&system, &mut args.disk)?;
            }
            return run::boot(system, *args);
        }
        Task::Image {
            choice,
            output,
            mut args,
        } => {
            let is_self_test = choice.self_test;
            let suffix = if is_self_test { "-self-test" } else { "" };
            let mut system = choose_system(choice)?;
            if is_self_test {
                add_scratch_disk(&system, &mut args.disk)?;
            }
            let usual = workspace::target_dir().join(format!("{}{suffix}", system.board().name));
            image::write(&mut system, &output.unwrap_or(usual), &args)?;
        }
        Task::Demo { picture: None } => demo::run()?,
        Task::Demo {
            picture: Some(path),
        } => demo::draw(&path)?,
        Task::Bench(args) => bench::run(&args)?,
        Task::Soak(args) => soak::run(&args)?,
        Task::Dist => drop(dist::build()?),
        Task::Fuzz(args) => fuzz::run(&args)?,
        Task::Quick(args) => quick::run(&args)?,
        Task::Lint => lint::run()?,
        Task::Toolchain => toolchain::run()?,
        Task::Firmware { folder } => firmware::gather(&folder)?,
        Task::Build { package, binary } => {
            let paths = match package {
                Some(package) => workspace::package(&package)?.build(binary.as_deref())?,
                None => workspace::build_all()?,
            };
            for path in paths {
                println!("{}", path.display());
            }
        }
        Task::Fetch { series, workload } => {
            let kernel = Kernel::debian(&series)?;
            println!("kernel   {}", kernel.image.display());
            println!("modules  {}", kernel.modules.display());
            println!("busybox  {}", linux::busybox()?.display());
            println!("qemu     {}", Qemu::find(None)?);
            if workload {
                drop((workload::equipment()?, workload::kexec()?));
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn choose_system(choice: Choice) -> Result<System> {
    let board = choice.board;
    let file = choice.system;
    let wanted = Board::find(board.as_deref().unwrap_or(defaults::BOARD))?;
    if choice.self_test {
        return Ok(System::self_test_for(wanted)?);
    }
    let Some(file) = file else {
        return Ok(System::default_for(wanted)?);
    };
    let system = System::load(&file)?;
    ensure!(
        board.is_none() || system.board().name == wanted.name,
        "{} is for {}, not {}",
        file.display(),
        system.board().name,
        wanted.name
    );
    Ok(system)
}

/// Gives the self-test a disk that it may write to, if it can use one and has none.
fn add_scratch_disk(system: &System, disk: &mut Option<PathBuf>) -> Result<()> {
    if disk.is_none() && system.qemu_disk_device().is_some() {
        let path = workspace::target_dir().join("self-test.disk");
        std::fs::write(
            &path,
            SELF_TEST_MARK.repeat((1 << 20) / SELF_TEST_MARK.len()),
        )?;
        *disk = Some(path);
    }
    Ok(())
}

/// Builds a program for the host as users would get it, and returns its path.
fn optimised(binary: &str) -> Result<PathBuf> {
    command::shown(workspace::cargo("build").args(["--release", "--workspace", "--bin", binary]))?;
    Ok(workspace::target_dir().join("release").join(binary))
}
