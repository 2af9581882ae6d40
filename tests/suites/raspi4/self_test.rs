//! The report that a board's owner gets first. What QEMU cannot show must never be `ok` in it.

use std::fs;

use bartizan_abi::machine::SELF_TEST_MARK;
use bartizan_emulator::session::Options;
use bartizan_harness::card::{self, Transfers};
use bartizan_harness::{Result, genet};
use bartizan_pack::{Board, System};

use crate::rig::{Folder, boot};
use crate::start::{End, first_boot_with};

const DISK_SIZE: usize = 1 << 20;

/// One run of the self-test.
struct Run {
    console: String,
    /// What the disk holds afterwards.
    disk: Vec<u8>,
}

impl Run {
    fn of(system: System, disk: Option<&[u8]>) -> Result<Self> {
        let folder = Folder::new()?;
        let path = disk.map(|bytes| folder.put("disk", bytes)).transpose()?;
        let options = Options {
            disk: path.clone(),
            ..Options::default()
        };
        let (console, end) = first_boot_with(system, options)?;
        assert_eq!(end, End::Halt);
        assert!(console.contains("-- to here --"), "{console}");
        let disk = path.map(fs::read).transpose()?.unwrap_or_default();
        Ok(Self { console, disk })
    }

    /// The names of the checks that have this result, in order.
    fn names(&self, result: &str) -> String {
        let marker = format!(": {result}: ");
        let names = (self.console.lines()).filter_map(|line| Some(line.split_once(&marker)?.0));
        Vec::from_iter(names).join("; ")
    }

    #[track_caller]
    fn assert_says(&self, parts: &[&str]) {
        for part in parts {
            assert!(self.console.contains(part), "{part}:\n{}", self.console);
        }
    }
}

fn scratch_disk() -> Vec<u8> {
    SELF_TEST_MARK.repeat(DISK_SIZE / SELF_TEST_MARK.len())
}

#[test]
fn under_qemu_only_what_qemu_has_is_ok_and_a_users_disk_is_not_written() -> Result<()> {
    // One sector of those that it would write lacks the mark.
    let mut disk = scratch_disk();
    disk[31 * 512] ^= 1;
    let run = Run::of(System::self_test_for(Board::find("raspi4")?)?, Some(&disk))?;
    run.assert_says(&[
        "self-test of raspi4 on an emulator",
        "\nmemory: 0x0 to 0x3c000000, 960 MiB",
        "cores: ok: 4 of 4",
        "card's filter: ok: 3 of 3",
        "passed in part: 6 ok, 0 failed, 16 absent",
    ]);
    assert_eq!(
        run.names("ok"),
        "cores; timer; GIC; memory; card; card's filter"
    );
    assert!(run.disk == disk);
    Ok(())
}

#[test]
fn frames_loop_back_through_the_filter_and_the_model() -> Result<()> {
    let board = genet::board("raspi4-genet-model")?;
    let run = Run::of(System::self_test_for(board)?, None)?;
    run.assert_says(&[
        "PHY: ok: 0x600d84a2 at address 1",
        "Ethernet's filter: ok: 6 of 6",
        "Ethernet: ok: 300 frames",
        "card and its filter: absent",
        " 0 failed",
    ]);
    Ok(())
}

#[test]
fn a_disk_that_was_made_for_it_is_written_by_both_methods_and_keeps_its_marks() -> Result<()> {
    let board = card::board(Transfers::Sdma)?;
    let run = Run::of(System::self_test_for(board)?, Some(&scratch_disk()))?;
    run.assert_says(&[
        "card, SDMA: ok",
        "card's filter: ok: 3 of 3",
        "card, writing: ok: 16 KiB by [Pio, Sdma]",
        " 0 failed",
    ]);
    let (written, rest) = run.disk.split_at(16 << 10);
    assert!(
        written != &scratch_disk()[..written.len()] && rest == &scratch_disk()[written.len()..]
    );
    assert!((written.chunks(512)).all(|sector| sector.starts_with(SELF_TEST_MARK)));
    Ok(())
}

#[test]
fn a_qemu_that_passes_for_a_board_fails_for_its_caches_and_its_ethernet() -> Result<()> {
    let folder = Folder::new()?;
    let text = folder.pass_for_real("disabled")?
        + "[domain.test]\nrole = 'base'\nkernel = 'sample:self-test'\nmemory = '2MiB'\n\
           cores = [0, 1]\ndevices = ['ethernet']\ncmdline = 'stress_ms=20'";
    let run = Run::of(boot(&text).system()?, None)?;
    run.assert_says(&[
        "on a real board",
        "caches: FAILED",
        " 0 words stale before a flush",
        "Ethernet: FAILED",
        "sd: absent: this domain does not have it",
        " cycles, ",
        "\nFAILED: ",
    ]);
    Ok(())
}
