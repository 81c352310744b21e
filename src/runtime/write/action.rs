//! Actions on something that is not an API server, such as etcd.
//!
//! An [`Action`] is plain, typed data, so a planner can return it and a test can compare it. The controller gives the
//! reconcile an [`Executor`] for that type while it observes.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::sync::Arc;

use futures::future::BoxFuture;
use parking_lot::Mutex;

use crate::fence::LeaseFence;
use crate::wait::Wait;

pub trait Action: PartialEq + Send + Sync + 'static {
    /// Names the action in logs and metrics, such as `remove`.
    fn verb(&self) -> &'static str;

    /// Whether the action is repeated in normal operation, as a poll is. Such an action is logged at debug level.
    fn is_routine(&self) -> bool {
        false
    }
}

pub trait Executor<A: Action>: Send + Sync + 'static {
    /// This must check `fence` just before it changes anything. Later reconciles must see the effect once it returns.
    fn execute<'a>(&'a self, action: &'a A, fence: &'a LeaseFence) -> BoxFuture<'a, Result<(), Wait>>;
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
        Some(Box::pin(async move { executor.execute(self, fence).await }))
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

    #[derive(PartialEq)]
    struct Add(u32);

    impl Action for Add {
        fn verb(&self) -> &'static str {
            "add"
        }
    }

    impl Executor<Add> for Mutex<u32> {
        fn execute<'a>(&'a self, action: &'a Add, fence: &'a LeaseFence) -> Running<'a> {
            Box::pin(async { fence.check().map(|()| *self.lock() += action.0) })
        }
    }

    #[tokio::test]
    async fn an_action_needs_its_executor_and_an_open_fence() {
        let (executors, action, fence) =
            (Executors::default(), AnyAction::new(Add(2)), LeaseFence::default());
        assert!(action.start(&executors, &fence).is_none());
        let sum = Arc::new(Mutex::new(0));
        executors.set(sum.clone());
        assert!(action.start(&executors, &fence).unwrap().await.is_err());

        fence.open_for_good();
        action.start(&executors, &fence).unwrap().await.unwrap();
        assert_eq!(*sum.lock(), 2);
    }
}
