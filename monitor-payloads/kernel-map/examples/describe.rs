//! Prints what would be watched in a kernel, and the offsets of any symbols named after it.

use std::{env, error::Error, fs};

use bartizan_abi::integrity::Site;
use bartizan_kernel_map::KernelMap;
use bartizan_program::program::Program;

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = env::args().skip(1);
    let path = arguments
        .next()
        .ok_or("usage: describe IMAGE [SYMBOL...]")?;
    let Program::Image { bytes, .. } = Program::parse(fs::read(path)?)? else {
        return Err("not an arm64 Image".into());
    };
    let map = KernelMap::parse(&bytes)?;
    let watched = map.watched();
    println!("watched     {:#x}..{:#x}", watched.start, watched.end());
    println!("bytes       {}", watched.size);
    let rules = || map.sites().iter().map(|site| site.rule);
    let jump_labels = rules().filter(|&rule| rule > Site::POINTER_HIGH);
    println!("jump labels {}", jump_labels.count());
    let traceable = rules().filter(|&rule| rule == Site::TRACER_CALL);
    match map.untraceable() {
        None => println!("traceable   {}", traceable.count()),
        Some(cause) => println!("traceable   none: {cause}"),
    }
    for (check, cause) in map.unavailable() {
        println!("unavailable {}: {cause}", check.name());
    }
    for name in arguments {
        match map.symbol(&name) {
            Some(offset) => println!("{offset:#x} {name}"),
            None => println!("unknown {name}"),
        }
    }
    Ok(())
}
