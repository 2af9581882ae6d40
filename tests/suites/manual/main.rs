//! The manual against the tree and the product: its links and paths resolve, and its tutorial works.

mod links;
mod page;
mod tutorial;
