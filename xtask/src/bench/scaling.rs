//! What moving a core costs the hypervisor, how the work follows the core, and how large the code is.

mod command;
mod size;

use anyhow::{Context, Result};
use bartizan_process::progress;
use bartizan_workspace as workspace;

use super::Figure;
use super::guest::{count_instructions, numbers};

/// Each transition, and its target in instructions.
const TARGETS: [(&str, u64); 3] = [("separate", 3600), ("switch", 1500), ("merge", 3600)];
const PHASES: [&str; 3] = ["before", "lent", "returned"];

pub fn measure() -> Result<Vec<Figure>> {
    let mut costs = Vec::new();
    let mut shares = Vec::new();
    for gic in [2, 3] {
        progress("Measuring", format!("transitions with GICv{gic}"));
        let console = count_instructions(&system(gic)?)?;
        for (transition, target) in TARGETS {
            let [cost, most] = numbers(&console, &format!("cost {transition} "))?;
            let name = format!("scaling/gicv{gic}/{transition}");
            let figure = Figure::new(name, cost, "instructions", Some(target));
            costs.push(figure.beside("worst", most));
        }
        shares = work_shares(&console)?;
    }
    Ok([costs, shares, size::measure()?, command::measure()?]
        .into_iter()
        .flatten()
        .collect())
}

/// A base whose first core only directs, and two sandboxes.
fn system(gic: u32) -> Result<String> {
    let guest = workspace::build("bartizan-test-guests", "test-guest")?;
    let guest = format!("kernel = {guest:?}\nmemory = '1MiB'");
    let mut text = format!(
        "board = 'qemu-virt'\ngic = {gic}\ncores = 5\n\
         [domain.base]\n{guest}\nrole = 'base'\ncores = '0-4'\ncmdline = 'bench-scaling; off'\n"
    );
    for name in ["a", "b"] {
        text += &format!("[domain.{name}]\n{guest}\ncmdline = 'serve'\n");
        text += &format!("[channel.{name}]\nbetween = ['base', '{name}']\n");
    }
    Ok(text)
}

/// Each domain's share of the work in each phase.
fn work_shares(console: &str) -> Result<Vec<Figure>> {
    let mut figures = Vec::new();
    for phase in PHASES {
        let work: [u64; 2] = numbers(console, &format!("work {phase} "))?;
        let whole: u64 = work.iter().sum();
        for (domain, work) in ["base", "sandbox"].into_iter().zip(work) {
            let share = (100 * work + whole / 2).checked_div(whole);
            let share = share.context("no work was done")?;
            let name = format!("scaling/work/{phase}/{domain}");
            figures.push(Figure::new(name, share, "percent", None));
        }
    }
    Ok(figures)
}
