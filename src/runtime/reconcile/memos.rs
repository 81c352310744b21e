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
        for memo in memos.iter_mut().filter(|memo| memo.key == key) {
            if let Ok(value) = memo.value.clone().downcast::<T>() {
                memo.is_in_use = true;
                return value;
            }
        }
        let value = Arc::new(T::default());
        memos.push(Memo { key, value: value.clone(), is_in_use: true });
        value
    }

    /// Drops the values that the reconcile which has just ended did not read.
    pub(crate) fn for_next_reconcile(mut self) -> Self {
        let memos = self.0.get_mut();
        memos.retain_mut(|memo| std::mem::take(&mut memo.is_in_use));
        memos.shrink_to_fit();
        self
    }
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
