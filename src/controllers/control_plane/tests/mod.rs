//! The planner, run against a model.

mod building;
mod property;
mod reporting;
mod world;

use self::world::World;
use crate::api::conditions::Truth;

/// A named row of a table changes the world with this.
type Change = fn(&mut World);

#[track_caller]
fn assert_says(world: &World, r#type: &str, status: Truth, words: &str) {
    let verdict = world.condition(r#type);
    assert!(
        verdict.status == status && verdict.message.contains(words),
        "{type} lacks {words:?}: {verdict:?}"
    );
}

fn first_machine(world: &World) -> String {
    world.ids("Machine").remove(0)
}
