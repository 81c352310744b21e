//! Tests of the MachineHealthCheck planner, against the simulated cluster in `world`.

mod backoff;
mod checks;
mod external;
mod outage;
mod property;
mod threshold;
mod world;

const NONE: [&str; 0] = [];
