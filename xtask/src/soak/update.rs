//! A device takes update after update, and its power is cut at random moments of each stage.
//!
//! After every cut it has to come back on the old release or the new, with that one's root, with the
//! user's data, and with the identity that its proxy admits. Three devices share the rounds, side by side.

use std::collections::BTreeMap;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bartizan_harness::Machine;
use bartizan_harness::site::{Release, Site};
use bartizan_process::progress;

pub const ROUNDS: u32 = 200;
const BOARDS: [&str; 2] = ["raspi4", "qemu-virt"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Moment {
    /// Chunks are sent, and written.
    Transfer,
    /// Linux shuts down, and the monitor readies the boot loader.
    Restart,
    Trial,
    Commit,
}

struct Device {
    site: Site,
    board: &'static str,
    random: fastrand::Rng,
    running: u64,
    /// What has last been written to the user's data.
    note: u32,
    /// How long the last whole transfer took, and the last boot.
    transfer: Duration,
    boot: Duration,
    cuts: BTreeMap<Moment, u32>,
}

/// With `series`, only those boards run.
pub fn run(rounds: u32, series: &[String]) -> Result<()> {
    let is_known = |name: &String| BOARDS.contains(&name.as_str());
    ensure!(
        series.iter().all(is_known),
        "--series takes one of {BOARDS:?}"
    );
    let [pi, virt] = BOARDS;
    let on_pi = match BOARDS.map(|board| series.iter().any(|name| name == board)) {
        [true, false] => rounds,
        [false, true] => 0,
        // QEMU's SD card is slow, so this takes each device about as long.
        _ => rounds.div_ceil(10),
    };
    let rest = rounds - on_pi;
    thread::scope(|scope| {
        let shares = [(pi, on_pi), (virt, rest / 2), (virt, rest.div_ceil(2))];
        let threads = shares.map(|(board, cuts)| {
            let tell = move |error: &_| progress("Failed", format_args!("{board}: {error:#}"));
            scope.spawn(move || soak(board, cuts).inspect_err(tell).context(board))
        });
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().expect("it does not panic"))
    })
}

fn soak(board: &'static str, cuts: u32) -> Result<()> {
    if cuts == 0 {
        return Ok(());
    }
    let random = fastrand::Rng::new();
    progress("Seed", format_args!("{} for {board}", random.get_seed()));
    let mut device = Device {
        site: Site::new(board)?,
        board,
        random,
        running: 1,
        note: 0,
        transfer: Duration::from_secs(5),
        boot: Duration::ZERO,
        cuts: BTreeMap::new(),
    };
    device.site.first_card("")?;
    while device.count() < cuts {
        device.update(cuts)?;
    }
    println!(
        "{board}: {:?} cuts, and {} updates",
        device.cuts,
        device.running - 1
    );
    Ok(())
}

impl Device {
    fn count(&self) -> u32 {
        self.cuts.values().sum()
    }

    /// Goes on until the next release is committed. No more cuts are made than `limit`, in all.
    fn update(&mut self, limit: u32) -> Result<()> {
        let next = self.running + 1;
        let keys = format!("security = {}", next / 2);
        self.site.bundle(Release {
            keys: &keys,
            ..Release::plain(next)
        })?;
        let boot = self
            .site
            .boot(&[self.running, next])
            .proxy(["--new-boot=admit"]);
        let mut machine = boot.interleaved().quiet().deadline(3600).start()?;
        machine.timeout = Duration::from_secs(600);
        while self.check(&mut machine)? != next {
            if self.count() == limit {
                machine.expect_proxy(&format!("release {next} is committed"))?;
                break;
            }
            let moment = self.await_moment(&mut machine)?;
            machine.cut_power()?;
            *self.cuts.entry(moment).or_default() += 1;
            progress(
                "Cut",
                format_args!(
                    "{}: {} of {limit}, in the {moment:?} of {next}",
                    self.board,
                    self.count()
                ),
            );
        }
        self.running = next;
        Ok(())
    }

    /// Follows a boot until all is seen to be well, and returns its release.
    fn check(&mut self, machine: &mut Machine) -> Result<u64> {
        let began = Instant::now();
        let line = machine.expect("[kernel] release ")?;
        let version = line.rsplit(' ').next().and_then(|word| word.parse().ok());
        let version = version.filter(|it| [self.running, self.running + 1].contains(it));
        let version = version.with_context(|| format!("it came back with {line:?}"))?;
        self.site.mount(machine, version)?;
        let found = machine.run(&format!(
            "echo note=$(cat /d/note 2>/dev/null || echo 0) && echo {} >/d/note && umount /d",
            self.note + 1
        ))?;
        ensure!(
            found
                .lines()
                .any(|line| line == format!("note={}", self.note)),
            "its data has {found}"
        );
        self.note += 1;
        machine.expect_proxy("admitted")?;
        self.boot = began.elapsed();
        let log = machine.proxy_log();
        ensure!(!log.contains("quarantined"), "{log}");
        if machine
            .operate("bartizan-proxy", "status device --json")?
            .1
            .contains("fell-back")
        {
            let (code, said) = machine.operate("bartizan-proxy", "update device")?;
            ensure!(code == Some(0), "{said}");
        }
        Ok(version)
    }

    fn await_moment(&mut self, machine: &mut Machine) -> Result<Moment> {
        let moments = [
            Moment::Transfer,
            Moment::Restart,
            Moment::Trial,
            Moment::Commit,
        ];
        let moment = moments[self.random.usize(..10).saturating_sub(6)];
        let began = Instant::now();
        if moment > Moment::Transfer {
            machine.expect("restarting, to try")?;
            self.transfer = began.elapsed();
        }
        if moment > Moment::Restart {
            machine.expect(", once")?;
        }
        let length = match moment {
            Moment::Transfer => self.transfer,
            Moment::Restart => Duration::from_secs(3),
            Moment::Trial => self.boot,
            Moment::Commit => {
                machine.expect_proxy("is on trial")?;
                machine.expect_proxy("admitted")?;
                Duration::from_millis(30)
            }
        };
        machine.idle(length.mul_f64(self.random.f64()))?;
        Ok(moment)
    }
}
