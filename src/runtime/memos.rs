//! Values that one object's reconciles keep in memory for each other.

use std::any::Any;
use std::sync::Arc;

use parking_lot::Mutex;

/// A value is kept for as long as every reconcile of the object reads it, so nothing has to clean up.
#[derive(Default)]
pub(crate) struct Memos(Mutex<Vec<Memo>>);

struct Memo {
    key: u64,
    value: Arc<dyn Any + Send + Sync>,
    /// Whether the current reconcile has read it.
    is_in_use: bool,
}

impl Memos {
    pub(crate) fn get_or_default<T: Default + Send + Sync + 'static>(&self, key: u64) -> Arc<T> {
        let mut memos = self.0.lock();
        find(&mut memos, key).unwrap_or_else(|| {
            let value: Arc<T> = Arc::default();
            memos.push(Memo { key, value: value.clone(), is_in_use: true });
            value
        })
    }

    pub(crate) fn get<T: Send + Sync + 'static>(&self, key: u64) -> Option<Arc<T>> {
        find(&mut self.0.lock(), key)
    }

    /// Drops the values that the reconcile which has just ended did not read.
    pub(crate) fn for_next_reconcile(mut self) -> Self {
        let memos = self.0.get_mut();
        memos.retain_mut(|memo| std::mem::take(&mut memo.is_in_use));
        memos.shrink_to_fit();
        self
    }
}

fn find<T: Send + Sync + 'static>(memos: &mut [Memo], key: u64) -> Option<Arc<T>> {
    let memo = memos.iter_mut().find(|memo| memo.key == key && memo.value.is::<T>())?;
    memo.is_in_use = true;
    memo.value.clone().downcast().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_lasts_until_a_reconcile_does_not_read_it() {
        let mut memos = Memos::default();
        *memos.get_or_default::<Mutex<u32>>(1).lock() = 7;
        for _reconcile in 0..2 {
            memos = memos.for_next_reconcile();
            assert_eq!([1, 2].map(|key| *memos.get_or_default::<Mutex<u32>>(key).lock()), [7, 0]);
        }
        let memos = memos.for_next_reconcile().for_next_reconcile();
        assert_eq!(*memos.get_or_default::<Mutex<u32>>(1).lock(), 0);
    }
}
