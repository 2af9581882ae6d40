//! The sandbox's work: finding one prime after another by trial division.

/// How many numbers are tried between looks at the channels.
const BATCH: u64 = 256;

/// How far the search has come.
#[derive(Default)]
pub struct Primes {
    pub count: u64,
    pub largest: u64,
    tried: u64,
}

impl Primes {
    pub fn search(&mut self) {
        for number in self.tried.max(2)..self.tried + BATCH {
            if least_factor(number) == number {
                self.count += 1;
                self.largest = number;
            }
        }
        self.tried += BATCH;
    }
}

/// The least prime that divides `number`, which is at least 2.
pub fn least_factor(number: u64) -> u64 {
    let candidates = [2].into_iter().chain((3..).step_by(2));
    let mut candidates = candidates.take_while(|factor| factor * factor <= number);
    (candidates.find(|&factor| number.is_multiple_of(factor))).unwrap_or(number)
}
