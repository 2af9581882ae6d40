//! `bartizan kit`, and the guests that are built in its folder.

use std::fs;

use bartizan_harness::Result;

use super::desk::Desk;

const SYSTEM: &str = "
    [domain.echo]
    kernel = 'echo.kit/guest.elf'
    memory = '1MiB'
    cores = [1]
    [channel.unused]
    between = ['echo', 'client']
    [channel.jobs]
    between = ['client', 'echo']
    [domain.client]
    kernel = 'client.kit/guest.elf'
    memory = '2MiB'
    cores = [0]
";
const SUPERVISED: &str = "watchdog = '500ms'\non_fault = 'restart'\n";

fn a_c_guest_talks_feeds_hangs_and_learns_why(board: &str, gic: u32, more: &str) -> Result<()> {
    let desk = Desk::new(board, gic)?;
    desk.write_system(&[SYSTEM, SUPERVISED, more].concat())?;
    desk.build("client", Some(include_str!("client.c")))?;
    desk.build("echo", None)?;

    // Time is counted in instructions, so that a busy host cannot starve the watchdog.
    let mut run = desk.run(&["--", "-icount", "shift=7"])?;
    run.expect("board, failures 0")?;
    run.expect("checks passed: 3")?;
    run.expect("heard hello")?;
    run.expect("hanging, having outlived a period of 500")?;
    run.expect("watchdog, failures 1")?;
    run.expect("exception: ESR 0xf2")?;
    run.expect("fault, failures 2").map(drop)
}

#[test]
fn a_c_guest_is_built_and_supervised_with_gicv2() -> Result<()> {
    a_c_guest_talks_feeds_hangs_and_learns_why("qemu-virt", 2, "")
}

#[test]
fn a_c_guest_is_built_and_supervised_with_gicv3() -> Result<()> {
    a_c_guest_talks_feeds_hangs_and_learns_why("qemu-virt", 3, "")
}

#[test]
#[ignore = "slow"]
fn a_c_guest_is_built_and_supervised_on_the_pi() -> Result<()> {
    a_c_guest_talks_feeds_hangs_and_learns_why("raspi4", 2, "")
}

#[test]
#[ignore = "slow"]
fn a_c_guest_is_built_and_supervised_as_the_pis_base() -> Result<()> {
    a_c_guest_talks_feeds_hangs_and_learns_why("raspi4", 2, "role = 'base'")
}

#[test]
fn whatever_ends_a_c_guest_is_a_fault_where_it_happened_until_it_is_given_up() -> Result<()> {
    let desk = Desk::new("qemu-virt", 2)?;
    desk.write_system(
        "[domain.rtos]\nkernel = 'rtos.kit/guest.elf'\nmemory = '1MiB'\ncores = [1]
        stray_access = 'abort'\non_fault = 'restart'\nmax_restarts = 4",
    )?;
    desk.build("rtos", Some(include_str!("failing.c")))?;
    let mut run = desk.run(&[])?;
    for text in [
        "exception: ESR 0xf2",
        "rtos restarting",
        "its own report, address 0x50000000, pc 0x4000",
        "setpoint 100",
        "its own report, address 0x3fffffff",
        "its own report, address 0x7,",
        "giving up on rtos",
    ] {
        run.expect(text)?;
    }
    Ok(())
}

#[test]
fn a_kit_has_the_tree_that_is_packed_and_replaces_only_its_own_files() -> Result<()> {
    let desk = Desk::new("qemu-virt", 2)?;
    let system = |memory| SYSTEM.replace("2MiB", memory) + "devices = ['uart1']\ncmdline = 'a b'";
    let [main, header] =
        ["main.c", "include/bartizan_domain.h"].map(|it| desk.path("client.kit").join(it));
    desk.write_system(&system("2MiB"))?;
    desk.build("client", None)?;
    desk.build("echo", None)?;
    desk.tool(&["pack"])?;
    let tree = fs::read(desk.path("client.kit/domain.dtb"))?;
    assert!(memchr::memmem::find(&fs::read(desk.path("bartizan.img"))?, &tree).is_some());

    // The program that was built has none of these sections, which must not stop the next kit.
    fs::write(&main, "mine")?;
    let paging = "\npaging = { local = '256KiB', mode = 'hashed', pin = ['.new'] }";
    desk.write_system(&(system("3MiB") + paging))?;
    desk.tool(&["kit", "bartizan.toml", "client"])?;
    assert!(fs::read_to_string(&header)?.contains("RAM_SIZE 0x300000"));

    fs::write(&header, "mine too")?;
    let refusal = desk.tool(&["kit", "client"]).unwrap_err().to_string();
    assert!(refusal.contains("bartizan_domain.h exists"), "{refusal}");
    assert_eq!(fs::read_to_string(&header)?, "mine too");
    desk.tool(&["kit", "client", "--overwrite"])?;
    assert!(fs::read_to_string(&header)?.contains("RAM_SIZE"));
    assert_eq!(fs::read_to_string(&main)?, "mine");
    Ok(())
}
