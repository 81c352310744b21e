//! Unit tests of building a topology's objects and of planning its upgrade.

mod building;
mod upgrades;
