//! Actions on something that is not an API server, such as etcd.
//!
//! An [`Action`] is plain, typed data, so a planner can return it and a test can compare it. The controller gives the
//! reconcile an [`Executor`] for that type while it observes. A later reconcile can read the action's result.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::sync::Arc;

use futures::future::BoxFuture;
use parking_lot::Mutex;

use crate::fence::LeaseFence;
use crate::wait::Wait;

pub trait Action: PartialEq + Send + Sync + 'static {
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

type Erased = Arc<dyn Any + Send + Sync>;
type Running<'a> = BoxFuture<'a, Result<Erased, Wait>>;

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
    pub(crate) fn start<'a>(&'a self, executors: &Executors, fence: &'a LeaseFence) -> Option<Running<'a>> {
        self.0.start(executors, fence)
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
    fn start<'a>(&'a self, executors: &Executors, fence: &'a LeaseFence) -> Option<Running<'a>>;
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

    fn start<'a>(&'a self, executors: &Executors, fence: &'a LeaseFence) -> Option<Running<'a>> {
        let executor = executors.get::<A>()?;
        Some(Box::pin(async move { Ok(Arc::new(executor.execute(self, fence).await?) as Erased) }))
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

/// The results of one object's actions. Each is kept for the next reconcile, and then for as long as every reconcile
/// reads it. They are only in memory, so after a restart a planner finds none and plans the action again.
#[derive(Default)]
pub(crate) struct ActionResults(Mutex<Vec<ActionResult>>);

struct ActionResult {
    action: AnyAction,
    output: Erased,
    /// Whether the current reconcile has produced or read it.
    is_in_use: bool,
}

impl ActionResults {
    pub(crate) fn record(&self, action: &AnyAction, output: Erased) {
        let mut results = self.0.lock();
        results.retain(|earlier| earlier.action != *action);
        results.push(ActionResult { action: action.clone(), output, is_in_use: true });
    }

    pub(crate) fn get<A: Action>(&self, action: &A) -> Option<Arc<A::Output>> {
        let mut results = self.0.lock();
        let result = results.iter_mut().find(|result| result.action.downcast() == Some(action))?;
        result.is_in_use = true;
        result.output.clone().downcast().ok()
    }

    /// Drops the results that the reconcile which has just ended neither produced nor read.
    pub(crate) fn for_next_reconcile(mut self) -> Self {
        let results = self.0.get_mut();
        results.retain_mut(|result| std::mem::take(&mut result.is_in_use));
        results.shrink_to_fit();
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(PartialEq)]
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

    #[tokio::test]
    async fn an_action_needs_its_executor_and_the_fence_and_its_result_lasts_while_it_is_read() {
        let (executors, action, fence) =
            (Executors::default(), AnyAction::new(Double(21)), LeaseFence::default());
        assert!(action.start(&executors, &fence).is_none());
        executors.set(Arc::new(Calculator));
        assert!(action.start(&executors, &fence).unwrap().await.is_err());

        fence.open_for_good();
        let mut results = ActionResults::default();
        results.record(&action, action.start(&executors, &fence).unwrap().await.unwrap());
        for _reconcile in 0..2 {
            results = results.for_next_reconcile();
            assert_eq!((results.get(&Double(21)), results.get(&Double(1))), (Some(Arc::new(42)), None));
        }
        assert_eq!(results.for_next_reconcile().for_next_reconcile().get(&Double(21)), None);
    }
}
