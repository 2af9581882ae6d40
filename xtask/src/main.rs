//! Builds, runs, lints and measures the workspace.

use std::process::ExitCode;

use anyhow::Result;
use bartizan::linux::{self, Kernel};
use bartizan::qemu::Qemu;
use bartizan::workspace;
use clap::Parser;

/// Builds, runs, lints and measures Bartizan.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Build a package for the target that it runs on, and print its binaries' paths
    Build {
        /// A package of this workspace
        package: String,
        /// One of its binaries [default: all]
        binary: Option<String>,
    },
    /// Fetch QEMU, Debian's kernel and BusyBox, and print where they are
    Fetch {
        /// The kernel's series
        #[arg(default_value = "6.1")]
        series: String,
    },
}

fn main() -> ExitCode {
    perform(Task::parse()).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn perform(task: Task) -> Result<ExitCode> {
    match task {
        Task::Build { package, binary } => {
            for path in workspace::package(&package)?.build(binary.as_deref())? {
                println!("{}", path.display());
            }
        }
        Task::Fetch { series } => {
            let kernel = Kernel::debian(&series)?;
            println!("kernel   {}", kernel.image.display());
            println!("modules  {}", kernel.modules.display());
            println!("busybox  {}", linux::busybox()?.display());
            println!("qemu     {}", Qemu::find(None)?);
        }
    }
    Ok(ExitCode::SUCCESS)
}
