use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::time::{Instant, sleep};

use super::*;

/// The receiver gets the name of each object whose permit has become ready.
fn controller(limits: &ConcurrencyLimits, workers: usize) -> (ControllerLimits, UnboundedReceiver<String>) {
    let (sender, granted) = unbounded_channel();
    let on_grant = Arc::new(move |key: &Key| _ = sender.send(key.name.clone()));
    (limits.add_controller(workers, false, on_grant), granted)
}

fn acquire(limits: &ControllerLimits, namespace: &str, name: &str) -> Option<Permit> {
    limits.try_acquire(&Key::new(namespace, name), Priority::Routine)
}

#[tokio::test(start_paused = true)]
async fn a_spare_worker_is_only_for_a_namespace_that_has_none() {
    let (limits, mut granted) = controller(&ConcurrencyLimits::default(), 1);
    let [_first, second, third, fourth] = [("a", "1"), ("a", "2"), ("b", "3"), ("b", "4")]
        .map(|(namespace, name)| acquire(&limits, namespace, name));
    assert!(second.is_none() && third.is_some() && fourth.is_none());
    drop(third);
    assert_eq!(granted.recv().await.unwrap(), "4");
    assert!(acquire(&limits, "b", "4").is_some() && acquire(&limits, "a", "2").is_none());
}

#[tokio::test(start_paused = true)]
async fn across_controllers_the_longest_wait_ends_first_and_no_reconcile_keeps_its_slot() {
    let (all, start) = (ConcurrencyLimits::default(), Instant::now());
    let [(hanging, _), (early, mut early_granted), (late, mut late_granted)] =
        [(); 3].map(|()| controller(&all, 50));
    let _hanging = ["1", "2", "3", "4"].map(|name| acquire(&hanging, "a", name).unwrap());
    let names = ["1", "2", "3", "4"];
    assert!(
        names.iter().all(|name| acquire(&early, "a", name).is_none()) && acquire(&late, "a", "5").is_none()
    );

    let mut running = Vec::new();
    for name in names {
        assert_eq!(early_granted.recv().await.unwrap(), name);
        running.push(acquire(&early, "a", name).unwrap());
    }
    assert_eq!(start.elapsed(), MAX_SLOT_TIME);
    late_granted.recv().await.unwrap();
    assert_eq!(start.elapsed(), MAX_SLOT_TIME * 2);
}

#[tokio::test(start_paused = true)]
async fn edits_and_routine_reconciles_take_turns_at_a_controllers_last_worker() {
    let (limits, mut granted) = controller(&ConcurrencyLimits::default(), 1);
    let mut running = acquire(&limits, "a", "first");
    for (name, priority) in
        [("r", Priority::Routine), ("s", Priority::Routine), ("e", Priority::Edit), ("f", Priority::Edit)]
    {
        assert!(limits.try_acquire(&Key::new("a", name), priority).is_none());
    }
    let mut order = String::new();
    for _ in 0..4 {
        drop(running.unwrap());
        let name = granted.recv().await.unwrap();
        running = acquire(&limits, "a", &name);
        order += &name;
    }
    assert_eq!(order, "erfs");
}

#[tokio::test(start_paused = true)]
async fn reconciles_wait_for_a_workload_cluster_together_and_then_write_a_few_at_a_time() {
    let ((limits, mut granted), start) = (controller(&ConcurrencyLimits::default(), 1), Instant::now());
    let mut reconciles = Vec::new();
    for name in 0..8 {
        let name = name.to_string();
        let permit = match acquire(&limits, "a", &name) {
            Some(permit) => permit,
            None => acquire(&limits, "a", &granted.recv().await.unwrap()).unwrap(),
        };
        reconciles.push(tokio::spawn(scope(permit, async move {
            let waiting = wait_for_workload();
            sleep(Duration::from_secs(10)).await;
            drop(waiting);
            for _write in 0..2 {
                reacquire().await;
                sleep(Duration::from_millis(50)).await;
            }
            assert_eq!(time_in_workload(), Duration::from_secs(10));
            start.elapsed().as_millis()
        })));
    }
    let mut ends = futures::future::try_join_all(reconciles).await.unwrap();
    ends.sort_unstable();
    assert_eq!(ends, [[10_100; 4], [10_200; 4]].concat());
}

#[tokio::test(start_paused = true)]
async fn at_shutdown_a_backlog_does_not_keep_a_running_reconcile_from_writing_its_status() {
    let all = ConcurrencyLimits::default();
    let (limits, _granted) = controller(&all, 50);
    let running = acquire(&limits, "a", "running").unwrap();
    let others = Vec::from_iter((0..20).map(|name| acquire(&limits, "a", &name.to_string())));
    let reconcile = scope(running, async {
        drop((wait_for_workload(), others));
        sleep(MAX_SLOT_TIME * 2).await;
        all.close();
        reacquire().await;
    });
    tokio::time::timeout(MAX_SLOT_TIME * 3, reconcile).await.unwrap();
}
