//! Actions on something that is not an API server, such as etcd.
//!
//! An [`Action`] is plain, typed data, so a planner can return it and a test can compare it. The controller gives the
//! reconcile an [`Executor`] for that type while it observes. A later reconcile can read the [`ActionResult`].

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::sync::Arc;

use futures::future::BoxFuture;
use parking_lot::Mutex;

use crate::fence::LeaseFence;
use crate::memos::Memos;
use crate::wait::Wait;

pub trait Action: Clone + PartialEq + Send + Sync + 'static {
    type Output: Send + Sync + 'static;

    /// Names the action in logs and metrics, such as `remove`.
    fn verb(&self) -> &'static str;

    /// Whether the action is repeated in normal operation, as a poll is. Such an action is logged at debug level.
    fn is_routine(&self) -> bool {
        false
    }
}

pub trait Executor<A: Action>: Send + Sync + 'static {
    /// This must check `fence` just before it changes anything. Later reconciles must see the effect once it returns.
    fn execute<'a>(&'a self, action: &'a A, fence: &'a LeaseFence) -> BoxFuture<'a, Result<A::Output, Wait>>;
}

/// An action that has been carried out, and how it ended.
pub struct ActionResult<A: Action> {
    pub action: A,
    pub result: Result<A::Output, Wait>,
}

/// The memo that has an object's most recent action of type `A`, and its result.
type LastResult<A> = Mutex<Option<Arc<ActionResult<A>>>>;
/// Memos of different types may share a key.
const LAST_RESULT_KEY: u64 = 0;

impl<A: Action> ActionResult<A> {
    pub(crate) fn last(memos: &Memos) -> Option<Arc<Self>> {
        memos.get_or_default::<LastResult<A>>(LAST_RESULT_KEY).lock().clone()
    }

    /// An action can be large, so it is kept only if the controller reads such results.
    fn record(memos: &Memos, action: &A, result: Result<A::Output, Wait>) {
        if let Some(last) = memos.get::<LastResult<A>>(LAST_RESULT_KEY) {
            *last.lock() = Some(Arc::new(Self { action: action.clone(), result }));
        }
    }
}

type Running<'a> = BoxFuture<'a, Result<(), Wait>>;

/// An [`Action`] of any type.
#[derive(Clone)]
pub struct AnyAction(Arc<dyn ErasedAction>);

impl AnyAction {
    pub fn new(action: impl Action) -> Self {
        Self(Arc::new(action))
    }

    pub fn verb(&self) -> &'static str {
        self.0.erased_verb()
    }

    pub(crate) fn is_routine(&self) -> bool {
        self.0.erased_is_routine()
    }

    pub fn downcast<A: Action>(&self) -> Option<&A> {
        (&*self.0 as &dyn Any).downcast_ref()
    }

    /// `None` if there is no executor for the action's type.
    pub(crate) fn start<'a>(
        &'a self,
        executors: &Executors,
        memos: &'a Memos,
        fence: &'a LeaseFence,
    ) -> Option<Running<'a>> {
        self.0.start(executors, memos, fence)
    }
}

impl PartialEq for AnyAction {
    fn eq(&self, other: &Self) -> bool {
        self.0.equals(other)
    }
}

trait ErasedAction: Any + Send + Sync {
    fn erased_verb(&self) -> &'static str;
    fn erased_is_routine(&self) -> bool;
    fn equals(&self, other: &AnyAction) -> bool;
    fn start<'a>(
        &'a self,
        executors: &Executors,
        memos: &'a Memos,
        fence: &'a LeaseFence,
    ) -> Option<Running<'a>>;
}

impl<A: Action> ErasedAction for A {
    fn erased_verb(&self) -> &'static str {
        self.verb()
    }

    fn erased_is_routine(&self) -> bool {
        self.is_routine()
    }

    fn equals(&self, other: &AnyAction) -> bool {
        other.downcast() == Some(self)
    }

    fn start<'a>(
        &'a self,
        executors: &Executors,
        memos: &'a Memos,
        fence: &'a LeaseFence,
    ) -> Option<Running<'a>> {
        let executor = executors.get::<A>()?;
        Some(Box::pin(async move {
            let result = executor.execute(self, fence).await;
            let failure: Option<Wait> = result.as_ref().err().cloned();
            ActionResult::record(memos, self, result);
            failure.map_or(Ok(()), Err)
        }))
    }
}

/// The executors of one reconcile, by the type of action that each carries out.
#[derive(Default)]
pub(crate) struct Executors(Mutex<HashMap<TypeId, Box<dyn Any + Send>>>);

impl Executors {
    pub(crate) fn set<A: Action>(&self, executor: Arc<dyn Executor<A>>) {
        self.0.lock().insert(TypeId::of::<A>(), Box::new(executor));
    }

    fn get<A: Action>(&self) -> Option<Arc<dyn Executor<A>>> {
        self.0.lock().get(&TypeId::of::<A>())?.downcast_ref().cloned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Clone, PartialEq)]
    struct Double(u32);

    impl Action for Double {
        type Output = u32;

        fn verb(&self) -> &'static str {
            "double"
        }
    }

    struct Calculator;

    impl Executor<Double> for Calculator {
        fn execute<'a>(
            &'a self,
            action: &'a Double,
            fence: &'a LeaseFence,
        ) -> BoxFuture<'a, Result<u32, Wait>> {
            Box::pin(async { fence.check().map(|()| action.0 * 2) })
        }
    }

    fn last(memos: &Memos) -> Option<(u32, Option<u32>)> {
        ActionResult::<Double>::last(memos).map(|last| (last.action.0, last.result.clone().ok()))
    }

    #[tokio::test]
    async fn an_action_needs_its_executor_and_the_fence_and_its_result_lasts_while_it_is_read() {
        let (executors, action, fence) =
            (Executors::default(), AnyAction::new(Double(21)), LeaseFence::default());
        let mut memos = Memos::default();
        assert!(action.start(&executors, &memos, &fence).is_none());
        executors.set(Arc::new(Calculator));
        for expected in [None, Some((21, None))] {
            assert!(action.start(&executors, &memos, &fence).unwrap().await.is_err());
            assert_eq!(last(&memos), expected);
        }

        fence.open_for_good();
        action.start(&executors, &memos, &fence).unwrap().await.unwrap();
        for _reconcile in 0..2 {
            memos = memos.for_next_reconcile();
            assert_eq!(last(&memos), Some((21, Some(42))));
        }
        assert_eq!(last(&memos.for_next_reconcile().for_next_reconcile()), None);
    }
}
