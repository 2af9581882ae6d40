//! How much source and code runs at EL2.

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Context, Result};
use bartizan_workspace as workspace;

use super::Figure;
use super::sources::{self, INSTRUCTION};

const LINES_TARGET: u64 = 10_500;
const ASSEMBLY: &str = "hypervisor/src/arch";
/// The board that the targets are for.
const BOARD: &str = "qemu-virt";
const OTHER_BOARDS: [&str; 1] = ["raspi4"];

/// Each mechanism, and how the paths of its files start, with `hypervisor/src/` left out. The first
/// that matches has a file.
#[rustfmt::skip]
const MECHANISMS: [(&str, &str); 12] = [
    ("pager",         "pager/ secure-pager/ arch/worker config/validate/paging abi/src/boot/pager"),
    ("access",        "access/ policy/ havc/ abi/src/boot/policy"),
    ("measurement",   "measure/ domain/download/digest abi/src/hypercall/measure abi/src/hypercall/download"),
    ("introspection", "introspect/ abi/src/monitor/"),
    ("ports",         "ipc/ lib/virtio/ vdev/ports vcpu/ports vcpu/signals domain/signals abi/src/hypercall/channel"),
    ("console",       "vdev/ vcpu/uart sched/console domain/service_core"),
    ("cores",         "domain-scaler/ sched/ main_loop hypercall/scaling domain/cores domain/shared_scaler domain/download/"),
    ("interrupts",    "vgic/"),
    ("exits",         "vcpu/ hypercall/ platform/syndrome"),
    ("hardware",      "arch/ drivers/ platform/ boards/"),
    ("boot",          "boot/ config/ state abi/src/boot/"),
    ("domains",       "domain/ lifecycle/ memory/ ids lock lib.rs abi/src/base/"),
];

/// One board's hypervisor.
struct Build {
    /// Each file's path in the workspace, and its text.
    files: Vec<(String, String)>,
    bytes: u64,
}

impl Build {
    fn of(board: &str) -> Result<Self> {
        let all = sources::of_each_instruction(board)?;
        let own = (all.iter().flatten()).filter_map(|file| file.strip_prefix("./"));
        let mut paths = BTreeSet::from_iter(own.map(str::to_owned));
        for entry in fs::read_dir(workspace::root().join(ASSEMBLY))? {
            paths.insert(format!("{ASSEMBLY}/{}", entry?.file_name().display()));
        }
        let mut files = Vec::new();
        for path in paths {
            let file = workspace::root().join(&path);
            if file.is_file() {
                files.push((path, fs::read_to_string(file)?));
            }
        }
        let bytes = all.len() as u64 * INSTRUCTION;
        Ok(Self { files, bytes })
    }

    /// The lines in the files whose paths `count`.
    fn lines(&self, count: impl Fn(&str) -> bool) -> u64 {
        let chosen = self.files.iter().filter(|(path, _)| count(path));
        chosen.map(|(_, text)| code(text).len() as u64).sum()
    }

    fn source(&self, name: String, target: Option<u64>) -> Figure {
        let own = self.lines(|path| path.starts_with("boards/"));
        Figure::new(name, self.lines(|_| true), "lines", target).beside("board's own", own)
    }
}

fn mechanism(path: &str) -> Option<&'static str> {
    let path = path.strip_prefix("hypervisor/src/").unwrap_or(path);
    let has_it = |starts: &str| starts.split(' ').any(|start| path.starts_with(start));
    let found = MECHANISMS.iter().find(|(_, starts)| has_it(starts));
    found.map(|&(name, _)| name)
}

pub fn measure() -> Result<Vec<Figure>> {
    let build = Build::of(BOARD)?;
    let mut figures = vec![build.source("size/source".into(), Some(LINES_TARGET))];
    for board in OTHER_BOARDS {
        figures.push(Build::of(board)?.source(format!("size/source/{board}"), None));
    }
    for (path, _) in &build.files {
        mechanism(path).with_context(|| format!("{path} is no mechanism's in {}", file!()))?;
    }
    for (name, _) in MECHANISMS {
        let lines = build.lines(|path| mechanism(path) == Some(name));
        figures.push(Figure::new(
            format!("size/mechanism/{name}"),
            lines,
            "lines",
            None,
        ));
    }

    let assembly = build.lines(|path| path.ends_with(".S"));
    let rust = build.files.iter().filter(|(path, _)| !path.ends_with(".S"));
    let rust: u64 = rust.map(|(_, text)| unsafe_lines(&code(text))).sum();
    let limit = Some(build.lines(|_| true) / 20);
    figures.extend([
        Figure::new("size/unsafe".into(), rust + assembly, "lines", limit)
            .beside("assembly", assembly),
        Figure::new("size/code".into(), build.bytes, "bytes", None),
    ]);
    Ok(figures)
}

/// The lines that are neither blank nor comments, up to a file's own tests.
fn code(text: &str) -> Vec<&str> {
    let text = text
        .split("#[cfg(test)]\nmod tests {")
        .next()
        .unwrap_or(text);
    let lines = text.lines().map(str::trim);
    lines
        .filter(|line| !line.is_empty() && !line.starts_with("//"))
        .collect()
}

/// How many of them say `unsafe`, or lie within the braces that follow it.
fn unsafe_lines(code: &[&str]) -> u64 {
    let mut depth = 0;
    let mut count = 0;
    for line in code {
        let rest = if depth > 0 {
            Some(*line)
        } else {
            line.find("unsafe ").map(|at| &line[at..])
        };
        if let Some(rest) = rest {
            depth = (depth + rest.matches('{').count()).saturating_sub(rest.matches('}').count());
            count += 1;
        }
    }
    count
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The most lines that CI accepts. Lower it as they go.
    const CAP: u64 = 14_300;

    /// It builds the hypervisor, so `cargo xtask quick` leaves it out.
    mod in_qemu {
        use super::*;

        #[test]
        fn the_trusted_base_stays_under_its_cap() -> Result<()> {
            let lines = Build::of(BOARD)?.lines(|_| true);
            assert!(lines <= CAP, "EL2 has {lines} lines, over its cap of {CAP}");
            Ok(())
        }
    }

    #[test]
    fn comments_and_tests_do_not_count_and_a_block_counts_whole() {
        let text = "// unsafe {\nlet a = unsafe { b };\nif a {\n\nunsafe {\nif c { d }\n}\n}\n\
                    #[cfg(test)]\nmod tests {\nunsafe { e }\n}";
        assert_eq!((code(text).len(), unsafe_lines(&code(text))), (6, 4));
    }
}
