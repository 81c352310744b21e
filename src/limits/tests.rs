use futures::FutureExt;
use serde_json::json;

use super::*;

const MINUTE: Duration = Duration::from_secs(60);

fn slots() -> &'static Slots {
    Box::leak(Box::new(Slots::new(2, 1)))
}

#[test]
fn json_weighs_the_same_as_text_and_as_a_value() {
    let value = json!({"a": [1, {}, [], {"b": null}, [[true]]], "{[:,": "]}", "c": {"d": 1.5, "e": ""}});
    assert_eq!(weight::of_json(&value.to_string()), weight::of_value(&value));
    assert_eq!(weight::of_json(&format!("{value:#}")), weight::of_value(&value));
    assert_eq!(weight::of_json(r#""\"{\\""#), weight::of_text(r#"\"{\\"#));
}

#[tokio::test]
async fn a_limit_holds_for_the_sum_and_stays_met() {
    let budget = Budget::new(slots(), "a", Instant::now() + MINUTE);
    let operation = async {
        assert_eq!(reserve(MAX_BYTES - 10).await, Ok(()));
        assert_eq!([require(10), require(10)], [Ok(()); 2]);
        assert_eq!(separately(|| require(MAX_BYTES)), Ok(Ok(())));
        assert_eq!(separately(|| spend(MAX_STEPS + 1)), Ok(Err(Exceeded::Steps)));
        assert_eq!([check(), require(11), spend(1)], [Ok(()), Err(Exceeded::Memory), Err(Exceeded::Memory)]);
        assert_eq!(reserve_object(ORDINARY_OBJECT_BYTES).await, Ok(()));
    };
    budget.scope(operation).await;
    assert_eq!(spend(usize::MAX), Ok(()));
}

#[tokio::test(start_paused = true)]
async fn one_namespace_cannot_take_every_slot_and_small_operations_need_none() {
    let slots = slots();
    let budget = |namespace| Budget::new(slots, namespace, Instant::now() + MINUTE);
    let grow = |budget: &Budget, bytes| budget.scope(reserve(bytes)).now_or_never();
    let [first, second, other, third] = ["a", "a", "b", "c"].map(budget);
    assert_eq!(grow(&first, MAX_BYTES), Some(Ok(())));
    assert_eq!(grow(&second, SMALL_BYTES + 1), None);
    assert_eq!(grow(&other, MAX_BYTES), Some(Ok(())));
    assert_eq!(grow(&third, SMALL_BYTES), Some(Ok(())));
    assert_eq!(grow(&third, 1), None);
    drop(first);
    assert_eq!(grow(&second, 1), Some(Ok(())));
    assert_eq!(third.scope(reserve(1)).await, Err(Exceeded::Time));
}

#[tokio::test(start_paused = true)]
async fn work_is_cancelled_before_its_reconcile_is() {
    let budget = Budget::for_reconcile("a", MINUTE);
    assert_eq!(budget.sync_scope(|| spend(1)), Ok(()));
    tokio::time::sleep(MINUTE * 3 / 4).await;
    assert_eq!(budget.sync_scope(|| advance(0, 1000, 1)), Err(Exceeded::Time));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn only_much_work_delays_the_next_reconcile() {
    let budget = Budget::new(slots(), "a", Instant::now() + MINUTE);
    budget.sync_scope(|| spend(SMALL_STEPS)).unwrap();
    assert_eq!(budget.requeue_delay(), Duration::ZERO);
    budget.sync_scope(|| spend(2_000_000)).unwrap();
    assert_eq!(budget.requeue_delay(), Duration::from_secs(1));
}

#[tokio::test(start_paused = true)]
async fn a_large_operation_that_waits_lets_the_next_have_its_slot() {
    let slots = slots();
    let [first, second] = [(); 2].map(|()| Budget::new(slots, "waits", Instant::now() + MINUTE));
    first.scope(reserve(2 * SMALL_BYTES)).await.unwrap();
    first.sync_scope(pause);
    assert_eq!(second.scope(reserve(2 * SMALL_BYTES)).await, Ok(()));
    assert_eq!(first.scope(reserve(1)).await, Err(Exceeded::Time));
}
