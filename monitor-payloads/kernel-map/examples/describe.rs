//! Prints what would be watched in a kernel, and the offsets of any symbols named after it.

use std::{env, error::Error, fs};

use bartizan_kernel_map::KernelMap;

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = env::args().skip(1);
    let path = arguments
        .next()
        .ok_or("usage: describe IMAGE [SYMBOL...]")?;
    let map = KernelMap::parse(&fs::read(path)?)?;
    let watched = map.watched();
    println!("watched     {:#x}..{:#x}", watched.start, watched.end());
    println!("bytes       {}", watched.size);
    println!("jump labels {}", map.sites().len());
    for name in arguments {
        match map.symbol(&name) {
            Some(offset) => println!("{offset:#x} {name}"),
            None => println!("unknown {name}"),
        }
    }
    Ok(())
}
