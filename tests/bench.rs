//! A fleet's life, measured. `make bench` runs this: see docs/contributing/benchmark.md.

mod fleet;
mod meter;
mod report;
mod subject;
mod workload;

use std::thread::sleep;
use std::time::Duration;

use self::fleet::{Fleet, Size};
use self::meter::Meter;
use self::report::Run;
use self::subject::{Program, Subject};
use crate::support::setting;

/// The fewest writes that a phase takes, for each cluster of one deployment and for each worker: see
/// docs/contributing/benchmark.md.
const FLOOR: [(&str, usize, usize); 3] = [("create", 13, 7), ("roll", 14, 14), ("delete", 7, 4)];

#[test]
#[ignore = "a benchmark"]
fn a_fleet_is_created_rests_is_rolled_and_is_deleted() {
    let programs = Vec::from_iter(["MANAGER", "PEER"].into_iter().filter_map(Program::named));
    let mut runs = vec![Vec::new(); programs.len()];
    // They take turns, because the speed of a computer drifts.
    for number in 1..=setting("RUNS") {
        for (program, runs) in programs.iter().zip(&mut runs) {
            println!("\nRun {number} of {}", program.name);
            runs.push(live(program));
        }
    }
    for (program, runs) in programs.iter().zip(&runs) {
        println!("\n{}: the median of {} runs, and half their range", program.name, runs.len());
        report::print_medians(runs);
    }
    if let [manager, peer] = &runs[..] {
        println!("\nMANAGER's medians, as a share of PEER's");
        report::print_shares(manager, peer);
    }
}

fn live(program: &Program) -> Run {
    let size @ Size { clusters, deployments, workers, .. } = Size::from_settings();
    let mut subject = Subject::install(program);
    let fleet = Fleet::prepare(&subject.site, size);
    let rate = fleet.write_rate();
    println!(
        "{clusters} clusters of {deployments} times {workers} workers. The API server takes {rate:.0} writes a second."
    );
    for (phase, per_cluster, per_worker) in
        FLOOR.into_iter().filter(|_| deployments == 1 && !workload::is_dev())
    {
        let writes = clusters * (per_cluster + workers * per_worker);
        println!("The floor of {phase} is {writes} writes, or {:.0} s.", writes as f64 / rate);
    }
    let mut meter = Meter::new(&subject, clusters);

    fleet.create();
    meter.end_phase("create", &subject);
    sleep(Duration::from_secs(setting("REST")));
    meter.end_phase("rest", &subject);

    meter.retire_processes(&subject);
    subject.restart();
    meter.end_phase("restart", &subject);

    let rolls: bool = setting("ROLL");
    if rolls {
        fleet.roll();
        meter.end_phase("roll", &subject);
    }

    meter.retire_processes(&subject);
    subject.restart();
    let took = fleet.edit_two(rolls);
    meter.end_phase("restart and edit", &subject);
    println!("The edits reached their MachineDeployments in {took:.1?}.");

    fleet.delete();
    meter.end_phase("delete", &subject);
    let run = meter.finish(&subject);
    subject.stop();
    run
}
