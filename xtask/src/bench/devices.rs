//! What the Pi's register filters cost.

mod ethernet;

use anyhow::Result;

use super::Figure;

pub fn measure() -> Result<Vec<Figure>> {
    ethernet::measure()
}
