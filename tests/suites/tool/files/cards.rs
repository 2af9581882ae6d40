//! A card keeps its last good release, and its data.

use bartizan_harness::Result;

use super::rig::{CARD, Folder, IMAGE};

const UPDATE_B: &str = "update b.toml a.card/card.img";
const UPDATE_C: &str = "update c.toml a.card/card.img";
const ROLL_BACK: &str = "roll-back a.card/card.img";

/// Its card, of today's tool, boots B and has A as the spare.
fn updated() -> Result<Folder> {
    let folder = Folder::new()?;
    folder.run(IMAGE)?;
    folder.run(UPDATE_B)?;
    Ok(folder)
}

#[test]
fn the_same_release_twice_changes_nothing() -> Result<()> {
    let folder = updated()?;
    let before = folder.snapshot()?;
    assert!(folder.run(UPDATE_B)?.contains("Unchanged"));
    assert_eq!(before.differences(&folder.snapshot()?), [""; 0]);
    folder.run(ROLL_BACK)?;
    assert_eq!(folder.releases()?, "ab");
    Ok(())
}

#[test]
fn roll_back_refuses_a_slot_with_garbage_in_it() -> Result<()> {
    let assert_finds = |folder: &Folder, texts: &[&str]| -> Result<()> {
        let whole = folder.snapshot()?;
        for text in texts {
            folder.damage(1, text)?;
            folder.assert_refuses(ROLL_BACK, &["no whole release"])?;
            whole.restore(folder.root())?;
        }
        Ok(())
    };
    assert_finds(&updated()?, &["release=a", "A stand-in", "kernel=bart"])?;

    // A card of 9a1861d has no checksums, until an update records them.
    let folder = Folder::new()?;
    assert_finds(&folder, &["\0\0\0\0\0\0\0\0NAZITRAB", "kernel=bart"])?;
    folder.run(UPDATE_C)?;
    assert_finds(&folder, &["release=b"])?;
    assert!(!folder.run(ROLL_BACK)?.contains("no checksums"));
    Ok(())
}

#[test]
fn roll_back_says_so_if_both_slots_have_one_release() -> Result<()> {
    let folder = Folder::new()?;
    let start = folder.partition(0)? as usize;
    folder.patch_card(
        folder.partition(1)?,
        &folder.read(CARD)?[start..][..8 << 20],
    )?;
    assert_eq!(folder.releases()?, "bb");
    folder.assert_refuses(ROLL_BACK, &["the same release"])?;
    Ok(())
}

#[test]
fn an_update_replaces_a_damaged_release_and_not_the_last_good_one() -> Result<()> {
    let folder = updated()?;
    folder.damage(0, "A stand-in")?;
    assert!(folder.run(UPDATE_C)?.contains("damaged"));
    assert_eq!(folder.releases()?, "ca");
    Ok(())
}

#[test]
fn a_new_image_keeps_the_data_partition() -> Result<()> {
    let folder = Folder::new()?;
    let assert_holds = |start: &[u8]| -> Result<()> {
        let at = folder.partition(2)? as usize;
        assert_eq!(&folder.read(CARD)?[at..][..start.len()], start);
        Ok(())
    };
    folder.run(&format!("{IMAGE} --disk disk"))?;
    // The stamp of version 1, as later releases must find it.
    assert_eq!(&folder.read(CARD)?[512..][..16], b"BARTIZAN DISK 1\0");
    assert!(folder.run(IMAGE)?.contains("Kept"));
    assert_holds(b"datadata")?;

    // It is still as `--disk` made it, so nothing is lost with it.
    folder.write("disk", [b'2'; 1024])?;
    folder.run(&format!("{IMAGE} --disk disk"))?;
    assert_holds(b"2222")?;

    folder.patch_card(folder.partition(2)?, b"mine")?;
    folder.run(&format!("{IMAGE} --overwrite"))?;
    assert_holds(b"mine2222")?;
    folder.assert_refuses(
        &format!("{IMAGE} --disk disk"),
        &["third partition", "--overwrite"],
    )?;
    folder.run(&format!("{IMAGE} --disk disk --overwrite"))?;
    assert_holds(b"2222")?;

    const FOURTH_ENTRY: u64 = 446 + 3 * 16;
    folder.patch_card(FOURTH_ENTRY + 4, &[0x83, 0, 0, 0, 9, 0, 0, 0, 1, 0, 0, 0])?;
    folder.assert_refuses(IMAGE, &["a partition that `image` did not make"])?;
    Ok(())
}

#[test]
fn an_edit_on_the_card_is_not_lost_unasked() -> Result<()> {
    let folder = updated()?;
    let card = folder.read(CARD)?;
    let start = folder.partition(0)? as usize;
    let at = memchr::memmem::find(&card[start..], b"enable_uart=1").expect("config.txt has it");
    folder.patch_card((start + at) as u64, b"enable_uart=0")?;

    assert!(folder.run(UPDATE_B)?.contains("Unchanged"));
    for command in [IMAGE, UPDATE_C] {
        folder.assert_refuses(command, &["config.txt", "config_txt", "--overwrite"])?;
    }
    // The edit is then in the spare slot, which the next update would erase.
    folder.run(&format!("{UPDATE_C} --overwrite"))?;
    folder.assert_refuses(UPDATE_B, &["config.txt"])?;
    folder.run(&format!("{IMAGE} --overwrite"))?;
    Ok(())
}
