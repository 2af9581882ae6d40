//! Transitions on a model of the machine, in which any step can fail or be the agent's last.

use super::*;

const NAMES: [&str; 4] = ["linux", "monitor", "a", "b"];
/// Linux's CPU n is on core n + 1, so that mixing the two up shows. The monitor has core 0.
const CPUS: usize = 4;

#[derive(Clone, Debug, PartialEq)]
struct World {
    /// The index of the domain that has each CPU's core.
    owners: [u32; CPUS],
    online: [bool; CPUS],
    activity: [u64; CPUS],
    intents: [Option<IntentRecord>; CPUS],
}

impl World {
    const IDLE: Self = Self {
        owners: [0; _],
        online: [true; _],
        activity: [0; _],
        intents: [None; _],
    };

    fn run(&mut self, command: Command) -> Result<String> {
        self.run_with(command, |_| false).0
    }

    /// Runs `command`, in which the steps that `fails` picks do nothing. Also counts the steps.
    fn run_with(&mut self, command: Command, fails: impl Fn(u32) -> bool) -> (Result<String>, u32) {
        let mut model = Model {
            world: self,
            steps: 0,
            fails: &fails,
        };
        let outcome = Manager::new(&mut model).and_then(|mut manager| command(&mut manager));
        (outcome, model.steps)
    }

    fn bring_online(&mut self, cpu: usize, online: bool) {
        self.online[cpu] = online;
        self.activity[cpu] += 1;
    }

    /// The CPUs that do nothing for anybody.
    fn unused(&self) -> Vec<usize> {
        Vec::from_iter((0..CPUS).filter(|&cpu| self.owners[cpu] == 0 && !self.online[cpu]))
    }
}

type Command = fn(&mut Manager<&mut Model<'_>>) -> Result<String>;

struct Model<'a> {
    world: &'a mut World,
    steps: u32,
    fails: &'a dyn Fn(u32) -> bool,
}

impl Model<'_> {
    fn step(&mut self) -> Result<&mut World> {
        self.steps += 1;
        ensure!(!(self.fails)(self.steps), "step {} fails", self.steps);
        Ok(self.world)
    }
}

impl Platform for &mut Model<'_> {
    fn domains(&mut self) -> Result<Vec<Status>> {
        let owners = self.step()?.owners;
        let status = |(domain, name): (u32, &str)| {
            let cores = (1..).zip(owners).filter(|&(_, owner)| owner == domain);
            let mut status = Status {
                domain,
                role: *[role::BASE, role::MONITOR]
                    .get(domain as usize)
                    .unwrap_or(&role::GUEST),
                vcpus: [4, 1, 2, 1][domain as usize],
                cores: cores.map(|(core, _)| 1 << core).sum(),
                own_cores: [u8::MAX; _],
                ..Status::default()
            };
            status.name[..name.len()].copy_from_slice(name.as_bytes());
            match domain {
                0 => status.own_cores[..CPUS].copy_from_slice(&[1, 2, 3, 4]),
                1 => (status.own_cores[0], status.cores) = (0, 1),
                _ => {}
            }
            status
        };
        Ok((0..).zip(NAMES).map(status).collect())
    }

    fn request(&mut self, request: Request) -> Result<()> {
        let world = self.step()?;
        if request.operation == operation::RESTART {
            ensure!(request.domain >= 2, Refusal::NotASandbox);
            return Ok(());
        }
        let cpu = match request.core as usize {
            1 => bail!(Refusal::LastCore),
            core @ 2..=CPUS => core - 1,
            _ => bail!(Refusal::NotLendable),
        };
        world.owners[cpu] = match request.operation {
            operation::LEND if world.owners[cpu] != 0 => bail!(Refusal::AlreadyLent),
            operation::LEND if request.argument == REHEARSE => 0,
            operation::RECLAIM => 0,
            _ => request.domain,
        };
        assert!(world.owners[cpu] == 0 || !world.online[cpu]);
        Ok(())
    }

    fn own_domain(&mut self) -> Result<u32> {
        self.step().map(|_| 0)
    }

    fn is_online(&mut self, cpu: u32) -> Result<bool> {
        Ok(self.step()?.online[cpu as usize])
    }

    fn set_online(&mut self, cpu: u32, online: bool) -> Result<()> {
        let world = self.step()?;
        ensure!(world.owners[cpu as usize] == 0, "the core is lent");
        world.bring_online(cpu as usize, online);
        Ok(())
    }

    fn activity(&mut self, cpu: u32) -> Result<u64> {
        Ok(self.step()?.activity[cpu as usize])
    }

    fn intent(&mut self, cpu: u32) -> Result<Option<IntentRecord>> {
        Ok(self.step()?.intents[cpu as usize])
    }

    fn set_intent(&mut self, cpu: u32, intent: Option<IntentRecord>) -> Result<()> {
        self.step()?.intents[cpu as usize] = intent;
        Ok(())
    }

    fn log(&mut self, _: &str) {}
}

const LIST: Command = |manager| manager.overview().map(|_| String::new());
const START_A: Command = |manager| manager.start("a", None);
const STOP_A: Command = |manager| manager.stop("a", None);

#[test]
fn a_core_goes_round_and_comes_back() -> Result<()> {
    let mut world = World::IDLE;
    assert_eq!(world.run(START_A)?, "core 4: linux -> a");
    assert_eq!(world.run(|m| m.switch("b", None, None))?, "core 4: a -> b");
    assert_eq!((world.owners, world.online[3]), ([0, 0, 0, 3], false));
    assert_eq!(world.run(|m| m.stop("b", None))?, "core 4: b -> linux");
    assert_eq!((world.owners, world.online), ([0; _], [true; _]));
    assert_eq!(world.intents, [None; _]);
    Ok(())
}

#[test]
fn no_failure_or_death_loses_a_core_or_plugs_the_users() -> Result<()> {
    let mut world = World::IDLE;
    world.bring_online(3, false);
    for command in [START_A, START_A, STOP_A] {
        let steps = world.clone().run_with(command, |_| false).1;
        for (at, dies) in (1..=steps).flat_map(|at| [(at, false), (at, true)]) {
            let mut hurt = world.clone();
            let _ = hurt.run_with(command, |step| step == at || dies && step > at);
            // The repair may be killed too.
            for again in 1..=hurt.clone().run_with(LIST, |_| false).1 {
                let mut hurt = hurt.clone();
                let _ = hurt.run_with(LIST, |step| step >= again);
                hurt.run(LIST)?;
                assert_eq!(hurt.unused(), [3], "step {at}, then {again}");
                assert_eq!(hurt.intents, [None; _]);
            }
        }
        world.run(command)?;
    }
    Ok(())
}

#[test]
fn a_note_that_was_paid_does_not_undo_the_users_hotplug() -> Result<()> {
    let mut world = World::IDLE;
    world.run(START_A)?;
    let last = world.clone().run_with(STOP_A, |_| false).1;
    let _ = world.run_with(STOP_A, |step| step == last);
    assert!(world.online[3] && world.intents[3].is_some());
    world.bring_online(3, false);
    world.run(LIST)?;
    assert_eq!(world.unused(), [3]);
    Ok(())
}

#[test]
fn an_impossible_request_is_explained_and_touches_no_cpu() -> Result<()> {
    let mut world = World::IDLE;
    world.run(|m| m.start("b", None))?;
    let refused: [(Command, &str); _] = [
        (|m| m.start("c", None), "no domain `c`, only `linux`"),
        (|m| m.start("monitor", None), "choose from `a`, `b`"),
        (|m| m.start("b", None), "max_cores = 1"),
        (|m| m.start("a", Some(0)), "not one of the base's"),
        (|m| m.start("a", Some(1)), "keeps its first core"),
        (|m| m.start("a", Some(4)), "lent already"),
        (|m| m.start("a", Some(99)), "not one of the base's"),
        (
            |m| m.switch("a", None, Some(0)),
            "no other sandbox has core 0",
        ),
        (|m| m.switch("a", Some("b"), Some(3)), "not have core 3"),
        (|m| m.switch("a", Some("a"), None), "from itself"),
        (|m| m.switch("a", Some("monitor"), None), "not a sandbox"),
        (STOP_A, "stopped already"),
        (|m| m.stop("b", Some(99)), "not have core 99"),
        (|m| m.stop("linux", None), "not a sandbox"),
        (|m| m.restart("monitor"), "not a sandbox"),
    ];
    let before = world.clone();
    for (command, cause) in refused {
        let message = format!("{:#}", world.run(command).unwrap_err());
        assert!(message.contains(cause), "{message}");
        assert_eq!(world, before, "{message}");
    }
    Ok(())
}

#[test]
fn linux_keeps_its_last_online_core_whichever_it_is() {
    let mut world = World::IDLE;
    world.online = [false, false, true, false];
    let before = world.clone();
    for command in [START_A, |m| m.start("a", Some(3))] {
        assert!(world.run(command).unwrap_err().to_string().contains("last"));
    }
    assert_eq!(world, before);
}
