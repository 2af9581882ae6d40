//! What the Pi's register filters cost.

mod card;
mod ethernet;

use anyhow::Result;

use super::Figure;

pub fn measure() -> Result<Vec<Figure>> {
    let mut figures = ethernet::measure()?;
    figures.extend(card::measure()?);
    Ok(figures)
}
