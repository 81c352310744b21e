mod building;
mod upgrades;
