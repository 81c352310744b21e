mod obstacles;
mod property;
mod rollouts;
mod world;
