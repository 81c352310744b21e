//! A status that only reports progress is left to a later reconcile, but not for long.

use super::*;

#[test]
fn a_status_waits_no_longer_than_the_delay_and_not_at_all_with_an_event_a_failure_or_a_retry() {
    let test = Test::prepare("", &[]);
    for name in ["idle", "busy", "announces", "miswrites", "retries"] {
        test.provide(&format!("InfraMachine/{name}"), json!({}));
    }
    let reconciles = Arc::default();
    let run = |status_delay| {
        let reader = Reader::of(&test);
        let entered = reader.runtime.enter();
        let options = ReconcileOptions { status_delay, ..ReconcileOptions::default() };
        let mut controllers = ControllerGroup::new(Manager::new(&reader.cache, options));
        controllers.add(Moody(Arc::clone(&reconciles)), 1.try_into().unwrap());
        tokio::spawn(controllers.manager.run(std::future::pending()));
        drop(entered);
        reader
    };

    let patient = run(Duration::from_hours(1));
    for name in ["announces", "miswrites", "retries"] {
        test.wait_condition(&format!("InfraMachine/{name}"), "Seen", "True");
    }
    eventually(|| {
        let counts = reconciles.lock();
        (counts.contains_key("idle") && counts.get("busy") > Some(&10))
            .then_some(())
            .ok_or("more reconciles".to_owned())
    });
    for object in ["InfraMachine/idle", "InfraMachine/busy"] {
        assert_eq!(test.get(object)["status"], json!(null));
    }
    drop(patient);

    // Nothing triggers the one again, and the other's status never stops changing.
    let usual = run(ReconcileOptions::default().status_delay);
    test.wait_condition("InfraMachine/idle", "Seen", "True");
    test.wait_condition("InfraMachine/busy", "Seen", "True");
    drop(usual);
    test.finish();
}
