//! A fleet's life, measured. `make bench` runs this: see docs/performance.md.

mod fleet;
mod meter;
mod subject;

use std::thread::sleep;
use std::time::Duration;

use self::fleet::Fleet;
use self::meter::Meter;
use self::subject::Subject;
use crate::support::setting;

#[test]
#[ignore = "a benchmark"]
fn a_fleet_is_created_rests_is_rolled_and_is_deleted() {
    let (clusters, workers) = (setting("CLUSTERS"), setting("WORKERS"));
    let mut subject = Subject::install(setting("MANAGER"));
    let fleet = Fleet::prepare(&subject.site.cluster, clusters, workers);
    println!(
        "\n{clusters} clusters of {workers} workers. The API server takes {:.0} writes a second.",
        fleet.write_rate()
    );
    let mut meter = Meter::new(&subject);

    fleet.create();
    meter.end_phase("create", &subject);
    sleep(Duration::from_secs(setting("REST")));
    meter.end_phase("rest", &subject);

    meter.retire_process(&subject);
    subject.restart();
    meter.end_phase("restart", &subject);

    fleet.roll();
    meter.end_phase("roll", &subject);

    meter.retire_process(&subject);
    subject.restart();
    let reaction = fleet.edit_one();
    meter.end_phase("restart and edit", &subject);

    fleet.delete();
    meter.end_phase("delete", &subject);
    meter.sum_up(&subject);
    println!("An edit just after a restart was acted on in {reaction:.1?}.");
    subject.stop();
}
