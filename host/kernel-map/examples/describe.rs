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
    let count = |is_counted: fn(&&Site) -> bool| map.sites().iter().filter(is_counted).count();
    println!("jump labels {}", count(|site| site.is_jump_label()));
    println!(
        "traceable   {}",
        count(|site| site.rule == Site::TRACER_CALL)
    );
    println!("LSM hooks   {}", count(|site| site.rule == Site::LSM_CALL));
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
