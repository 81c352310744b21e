mod back_off;
mod checks;
mod external;
mod outage;
mod property;
mod threshold;
mod world;

const NONE: [&str; 0] = [];
