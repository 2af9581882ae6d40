//! A command replaces only what it made, unless it is told otherwise, and never an input.

use std::fs;
use std::os::unix::fs::symlink;

use bartizan_harness::Result;

use super::rig::{Folder, IMAGE};

const UNIT: &str = "root/etc/systemd/system/bartizan-relay.service";

#[test]
fn a_file_of_the_users_is_replaced_only_with_the_flag() -> Result<()> {
    let folder = Folder::new()?;
    let sign = "payload sign firmware/probe --ring ring --version 1 -o new";
    let update = "update c.toml a.card/card.img --reference mine";
    for (command, file, remedy) in [
        ("init new.toml", "new.toml", "another file"),
        ("pack c.toml", "c.img", "--output"),
        ("pack c.toml", "c.reference", "--output"),
        (sign, "new", "--output"),
        ("policy compile a.te", "a.bin", "--output"),
        (
            "policy sign a.te --ring ring --version 2",
            "a.signed",
            "--output",
        ),
        (update, "mine", "--reference"),
        (IMAGE, "a.card/card.img", "--output"),
        (IMAGE, "a.card/card.reference", "--output"),
        (IMAGE, "a.card/boot/start4.elf", "--output"),
        (IMAGE, "a.card/boot/config.txt", "--output"),
        ("install-agent root", UNIT, "move it"),
        (
            "install-agent root",
            "root/usr/sbin/bartizan-agent",
            "move it",
        ),
    ] {
        folder.write(file, "precious")?;
        let said = folder.assert_refuses(command, &[file, remedy, "--overwrite"])?;
        assert_eq!(said.contains("--output"), remedy == "--output", "{said}");
        folder.run(&format!("{command} --overwrite"))?;
        assert!(!folder.read(file)?.starts_with(b"precious"), "{file}");
        // Now it is the command's own.
        folder.run(command)?;
    }
    Ok(())
}

#[test]
fn an_input_is_never_replaced_even_if_it_looks_like_an_output() -> Result<()> {
    let folder = Folder::new()?;
    let system = String::from_utf8(folder.read("a.toml")?)?;
    folder.write("rtos.toml", system.replace("idle.bin", "rtos.img"))?;
    folder.write("rtos.img", format!("{:64}BARTIZAN", ""))?;
    symlink("board.dtb", folder.path("link"))?;
    for command in [
        "pack rtos.toml",
        "pack a.toml -o link",
        "pack a.toml -o probe.payload",
        "policy compile a.te --system a.toml -o idle.bin",
        "update c.toml a.card/card.img --reference a.card/card.img",
        &format!("{IMAGE} --disk a.card/card.img"),
    ] {
        folder.assert_refuses(&format!("{command} --overwrite"), &["is an input"])?;
    }
    let firmware = "pack a.toml -o firmware/bartizan-agent --overwrite";
    folder.assert_refuses(firmware, &["which this command reads"])?;
    Ok(())
}

#[test]
fn a_boot_folder_of_another_system_is_left_alone() -> Result<()> {
    let folder = Folder::new()?;
    folder.write("c.card/boot/config.txt", "kernel=kernel8.img")?;
    // Nor is a device provisioned for the card that is refused.
    folder.assert_refuses("image c.toml", &["config.txt", "--overwrite"])?;
    Ok(())
}

#[test]
fn reference_values_do_not_outlast_their_image() -> Result<()> {
    let folder = Folder::new()?;
    let system = "board = 'raspi4'\ndevice_tree = 'board.dtb'
                  domain.idle = { kernel = 'idle.bin', memory = '2MiB', cores = [0] }";
    folder.write("a.toml", system)?;
    folder.run("pack a.toml")?;
    assert!(!folder.path("a.reference").exists());
    folder.write("a.reference", "precious")?;
    folder.run("pack a.toml")?;
    assert_eq!(folder.read("a.reference")?, b"precious");
    Ok(())
}

#[test]
fn the_agent_of_any_release_is_replaced_but_not_an_edited_or_masked_unit() -> Result<()> {
    let folder = Folder::new()?;
    let install = "install-agent root";
    folder.run(install)?;
    let edited = [folder.read(UNIT)?, b"Nice=-5\n".into()].concat();
    folder.write("firmware/bartizan-agent", "\x7FELF bartizan-agent 2")?;
    folder.run(install)?;
    folder.write(UNIT, &edited)?;
    folder.assert_refuses(install, &["bartizan-relay.service", "--overwrite"])?;

    // Without the record, that is what an earlier release's unit looks like.
    fs::remove_dir_all(folder.path("root/usr/share"))?;
    folder.write("firmware/bartizan-agent", "\x7FELF bartizan-agent 3")?;
    folder.run(install)?;

    fs::remove_file(folder.path(UNIT))?;
    symlink(folder.path("disk"), folder.path(UNIT))?;
    folder.assert_refuses(install, &["is a link", "--overwrite"])?;
    folder.run(&format!("{install} --overwrite"))?;
    assert!(folder.read("disk")?.starts_with(b"data"));
    Ok(())
}
