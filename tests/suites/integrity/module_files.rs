//! What `pack` makes of the files of modules. None of this boots.

use std::fs;
use std::path::Path;

use anyhow::Context;
use bartizan_fetch::linux::Kernel;
use bartizan_harness::{Boot, Result, kernel_map, modules};
use bartizan_parts::Sources;
use tempfile::TempDir;

/// Debian's 6.1 as a kernel of the user's own.
fn system(keys: &str) -> Result<Boot> {
    let kernel = Kernel::debian("6.1")?.image;
    Ok(Boot::new(&format!(
        "[domain.linux]\nrole = 'base'\nkernel = {kernel:?}\ninitramfs = false\n\
         memory = '256MiB'\ncores = [0]\n\
         [monitor.kernel]\npayload = 'kernel-integrity'\nwatch = 'linux'\ncore = 3\n{keys}"
    )))
}

fn pack(path: &Path) -> Result<()> {
    let mut system = system(&format!("module_files = {path:?}"))?.system()?;
    Sources::default().pack(&mut system).map(drop)
}

#[test]
fn a_kernel_of_ones_own_must_name_its_modules_or_give_up_the_check() -> Result<()> {
    let refusal = system("")?.system().err().context("it was accepted")?;
    assert!(
        refusal.to_string().contains("module_files = ["),
        "{refusal}"
    );
    system("skip = ['module-files']")?.system().map(drop)
}

#[test]
fn a_folder_may_hold_modules_that_could_not_load_but_a_named_file_must_serve() -> Result<()> {
    let folder = TempDir::new()?;
    let kernel = Kernel::debian("6.1")?;
    let put = |name: &str, bytes: Vec<u8>| {
        let path = folder.path().join(name);
        fs::write(&path, bytes).map(|()| path)
    };
    put("dummy.ko", modules::unsigned(&kernel, "drivers/net/dummy")?)?;
    let foreign = modules::dummy_with(&kernel, " aarch64", " riscv64")?;
    let lonely = modules::unsigned(&kernel, "drivers/net/net_failover")?;
    for (path, cause) in [
        (put("foreign.ko", foreign)?, "built for another kernel (6.1"),
        (put("lonely.ko", lonely)?, "it needs `failover_"),
    ] {
        let refusal = pack(&path).err().context("it was accepted")?;
        assert!(refusal.to_string().contains(cause), "{refusal}");
    }
    pack(folder.path())?;

    put("notes.ko", b"text".into())?;
    let refusal = pack(folder.path()).err().context("it was accepted")?;
    let cause = "notes.ko: it is not an arm64 kernel module";
    assert!(refusal.to_string().contains(cause), "{refusal}");
    Ok(())
}

#[test]
fn no_damage_to_a_module_causes_a_panic() -> Result<()> {
    let kernel = Kernel::debian("6.1")?;
    let image = fs::read(&kernel.image)?;
    let loader = kernel_map(&kernel)?.loader(&image)?;
    // It is small, and has exports, alternatives and jump labels.
    let sound = modules::unsigned(&kernel, "net/llc/llc")?;
    let mut random = fastrand::Rng::with_seed(1);
    let mut outcomes = [0; 3];
    for _ in 0..2000 {
        let mut file = sound.clone();
        for _ in 0..random.usize(1..40) {
            file[random.usize(..sound.len())] = random.u8(..);
        }
        let catalogued = loader.read(&file).map(|it| loader.catalogue(&[it], true));
        outcomes[catalogued.map_or(0, |it| 2 - it.refused.len())] += 1;
    }
    assert!(outcomes.iter().all(|&count| count > 20), "{outcomes:?}");
    Ok(())
}
