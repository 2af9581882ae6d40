//! Decides, from Linux's load, when a core should move. It does no input or output.
//!
//! Three things keep it from flapping. A core is lent only if the load would then be below the low
//! mark, so a steady load never takes it back. A load must last for several periods. And a loan that
//! is soon recalled doubles the wait for the next, which tames a load that comes and goes.

/// For how many periods in a row Linux must be busy, before a core returns.
const BUSY_PERIODS: u32 = 2;
/// For how many it must be idle before one is lent, at least and at most.
const IDLE_PERIODS: u32 = 5;
const IDLE_PERIODS_MAX: u32 = 320;
/// A loan that ends within so many periods was a mistake. So long a calm halves the wait again.
const SETTLED: u32 = 60;

/// The user's limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bounds {
    /// The fewest and most cores for each sandbox.
    pub min: u32,
    pub max: u32,
    /// The fewest cores for Linux.
    pub keep: u32,
    /// In percent of Linux's cores.
    pub low: u32,
    pub high: u32,
}

/// A sandbox under the balancer's care.
#[derive(Clone, Copy, Debug)]
pub struct Sandbox {
    pub cores: u32,
    /// The most that it can use: none, once it has powered off or faulted.
    pub capacity: u32,
    /// The time that it has had.
    pub ticks: u64,
}

/// Moves one core, to or from the sandbox at an index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transfer {
    Lend(usize),
    Reclaim(usize),
}

/// The balancer's memory. All counts are in periods.
pub struct Balancer {
    bounds: Bounds,
    busy_for: u32,
    idle_for: u32,
    idle_needed: u32,
    /// Since the last loan, or since the wait was last halved. `None` if a core has returned since.
    on_loan_for: Option<u32>,
}

impl Balancer {
    pub fn new(bounds: Bounds) -> Self {
        Self {
            bounds,
            busy_for: 0,
            idle_for: 0,
            idle_needed: IDLE_PERIODS,
            on_loan_for: None,
        }
    }

    /// Takes one period's `load`, in percent of one core, on Linux's `online` cores.
    pub fn step(&mut self, load: u32, online: u32, sandboxes: &[Sandbox]) -> Option<Transfer> {
        let Bounds { low, high, .. } = self.bounds;
        let extend = |run: u32, holds| if holds { run.saturating_add(1) } else { 0 };
        self.busy_for = extend(self.busy_for, load > high * online);
        self.idle_for = extend(self.idle_for, load < low * online.saturating_sub(1));
        self.on_loan_for = self.on_loan_for.map(|periods| periods.saturating_add(1));
        if self
            .on_loan_for
            .is_some_and(|periods| periods.is_multiple_of(SETTLED))
        {
            self.idle_needed = IDLE_PERIODS.max(self.idle_needed / 2);
        }

        let chosen = self.choose(online, sandboxes)?;
        if let Transfer::Lend(_) = chosen {
            self.on_loan_for = Some(0);
        } else if self
            .on_loan_for
            .take()
            .is_some_and(|periods| periods < SETTLED)
        {
            self.idle_needed = IDLE_PERIODS_MAX.min(self.idle_needed * 2);
        }
        self.busy_for = 0;
        self.idle_for = 0;
        Some(chosen)
    }

    /// The bounds come first, and then the load. Cores go to the poorest and leave the richest.
    fn choose(&self, online: u32, sandboxes: &[Sandbox]) -> Option<Transfer> {
        let Bounds { min, max, keep, .. } = self.bounds;
        let ranked =
            || (sandboxes.iter().enumerate()).map(|(at, s)| (s.cores, s.ticks, at, s.capacity));
        let above = |limit: u32| {
            let over = ranked().filter(|&(cores, .., capacity)| cores > limit.min(capacity));
            over.max().map(|(_, _, at, _)| Transfer::Reclaim(at))
        };
        let below = |limit: u32| {
            let under = ranked().filter(|&(cores, .., capacity)| cores < limit.min(capacity));
            under.min().map(|(_, _, at, _)| Transfer::Lend(at))
        };
        let can_spare = online > keep;
        let is_owed = below(min).is_some();
        if above(max).is_some() {
            above(max)
        } else if is_owed && can_spare {
            below(min)
        } else if is_owed || online < keep || self.busy_for >= BUSY_PERIODS {
            above(min)
        } else if can_spare && self.idle_for >= self.idle_needed {
            below(max)
        } else {
            None
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CORES: u32 = 6;
    const LOOSE: Bounds = Bounds {
        min: 0,
        max: 8,
        keep: 1,
        low: 50,
        high: 85,
    };

    /// Six cores, and two sandboxes that can use three each.
    struct Rig {
        balancer: Balancer,
        sandboxes: [Sandbox; 2],
    }

    impl Rig {
        fn new(bounds: Bounds, cores: [u32; 2]) -> Self {
            let balancer = Balancer::new(bounds);
            let capacity = 3;
            let ticks = 0;
            let sandboxes = cores.map(|cores| Sandbox {
                cores,
                capacity,
                ticks,
            });
            Self {
                balancer,
                sandboxes,
            }
        }

        fn cores(&self) -> [u32; 2] {
            self.sandboxes.map(|sandbox| sandbox.cores)
        }

        /// Runs for `periods` with work for `demand` percent of a core, and counts the moves.
        fn run(&mut self, periods: u32, demand: impl Fn(u32) -> u32) -> usize {
            let step = |period| {
                let online = CORES - self.cores().iter().sum::<u32>();
                let load = demand(period).min(100 * online);
                match self.balancer.step(load, online, &self.sandboxes)? {
                    Transfer::Lend(at) => self.sandboxes[at].cores += 1,
                    Transfer::Reclaim(at) => self.sandboxes[at].cores -= 1,
                }
                Some(())
            };
            (0..periods).filter_map(step).count()
        }
    }

    #[test]
    fn idle_cores_are_shared_out_and_return_when_there_is_work() {
        let mut rig = Rig::new(LOOSE, [0, 0]);
        assert_eq!((rig.run(4 * IDLE_PERIODS, |_| 3), rig.cores()), (4, [2, 2]));
        assert_eq!((rig.run(100, |_| 3), rig.cores()), (1, [3, 2]));
        assert_eq!(
            (rig.run(5 * BUSY_PERIODS, |_| 600), rig.cores()),
            (5, [0, 0])
        );
    }

    #[test]
    fn a_steady_load_moves_cores_one_way_and_then_never() {
        for demand in 0..=700 {
            for start in [[0, 0], [1, 1], [3, 2]] {
                let mut rig = Rig::new(LOOSE, start);
                let moves = rig.run(400, |period| demand + period % 7);
                let lent = |cores: [u32; 2]| cores.iter().sum::<u32>();
                assert_eq!(
                    moves as u32,
                    lent(rig.cores()).abs_diff(lent(start)),
                    "{demand}"
                );
            }
        }
    }

    #[test]
    fn a_spike_or_a_lull_moves_nothing() {
        let spikes = |period| if period % 3 == 0 { 600 } else { 0 };
        assert_eq!(Rig::new(LOOSE, [3, 2]).run(1000, spikes), 0);
        assert_eq!(Rig::new(LOOSE, [0, 0]).run(1000, spikes), 0);
    }

    #[test]
    fn a_load_that_comes_and_goes_is_soon_left_alone_and_later_forgiven() {
        for half in [6, 10, 20, 30] {
            let wave = |period: u32| period / half % 2 * 600;
            let mut rig = Rig::new(LOOSE, [0, 0]);
            rig.run(10 * half, wave);
            assert_eq!(rig.run(1000, wave), 0, "{half}");
            rig.run(1000, |_| 0);
            assert_eq!(
                (rig.cores(), rig.balancer.idle_needed),
                ([3, 2], IDLE_PERIODS)
            );
        }
    }

    #[test]
    fn the_bounds_are_reached_from_anywhere_under_any_load() {
        let bounds = Bounds {
            min: 1,
            max: 2,
            keep: 3,
            ..LOOSE
        };
        for start in [[0, 0], [3, 0], [0, 3], [3, 2], [2, 0]] {
            for (demand, lent) in [(0, 3), (600, 2)] {
                let mut rig = Rig::new(bounds, start);
                rig.run(100, |_| demand);
                assert!(rig.cores().iter().all(|cores| (1..=2).contains(cores)));
                assert_eq!(rig.cores().iter().sum::<u32>(), lent, "{start:?}");
                assert_eq!(rig.run(100, |_| demand), 0);
            }
        }
    }

    #[test]
    fn a_sandbox_that_has_ended_gives_up_its_cores_and_gets_no_more() {
        let mut rig = Rig::new(Bounds { min: 1, ..LOOSE }, [2, 3]);
        rig.sandboxes[0].capacity = 0;
        assert_eq!((rig.run(100, |_| 0), rig.cores()), (2, [0, 3]));
    }
}
