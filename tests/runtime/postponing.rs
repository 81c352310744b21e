//! A status that only reports progress is left to a later reconcile, but not for long.

use super::*;

/// Lets every status be postponed, and counts its reconciles. What else it does depends on the object's name.
struct Progressing(Arc<Mutex<HashMap<String, u32>>>);

impl Controller for Progressing {
    type Object = InfraMachine;
    const NAME: &'static str = "progressing";

    async fn reconcile(
        &self,
        view: &View,
        object: &Arc<InfraMachine>,
    ) -> Result<Plan<InfraMachine>, ReconcileError> {
        let name = object.metadata.name();
        *self.0.lock().entry(name.to_owned()).or_default() += 1;
        let (mut plan, mut seen) = (Plan::new(&**object), ConditionState::yes("Seen"));
        plan.may_postpone_status = true;
        match name {
            "busy" => {
                seen = seen.with_message(view.now().to_string());
                plan.requeue_at(view.now() + Duration::from_millis(20));
            }
            "announces" => plan.condition_warning("Seen", "It has been seen"),
            "miswrites" => {
                let metadata = ObjectMeta { name: Some("Not_A_Name".to_owned()), ..object.metadata.clone() };
                plan.write(Write::create(&ConfigMap { metadata, ..ConfigMap::default() }));
            }
            _ => {}
        }
        plan.object.status.conditions.set("Seen", seen, ObservedAt::new(&object.metadata, view.now()));
        Ok(plan)
    }

    fn conditions(object: &mut InfraMachine) -> &mut Conditions {
        &mut object.status.conditions
    }
}

#[test]
fn a_status_waits_no_longer_than_the_delay_and_not_at_all_with_an_event_or_a_failure() {
    let test = Test::prepare("", &[]);
    for name in ["idle", "busy", "announces", "miswrites"] {
        test.provide(&format!("InfraMachine/{name}"), json!({}));
    }
    let reconciles = Arc::default();
    let run = |status_delay| {
        let reader = Reader::of(&test);
        let entered = reader.runtime.enter();
        let options = ReconcileOptions { status_delay, ..ReconcileOptions::default() };
        let mut controllers = ControllerGroup::new(Manager::new(&reader.cache, options));
        controllers.add(Progressing(Arc::clone(&reconciles)), 1.try_into().unwrap());
        tokio::spawn(controllers.manager.run(std::future::pending()));
        drop(entered);
        reader
    };

    let patient = run(Duration::from_hours(1));
    test.wait_condition("InfraMachine/announces", "Seen", "True");
    test.wait_condition("InfraMachine/miswrites", "Seen", "True");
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
