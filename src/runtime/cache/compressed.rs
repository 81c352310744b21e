//! Holds an object as compressed JSON, which is several times smaller than the decoded object.
//!
//! The objects that were decoded last keep a decoded copy too, as a change tends to be read by several passes.

use std::any::Any;
use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Weak};

use capstan_limits::weight;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::client::redact;

/// For the whole process. Copies that a pass holds come on top.
const KEPT_BYTES: usize = 32 << 20;
/// A smaller copy counts as this much, which keeps at most 512.
const LEAST_COPY_BYTES: usize = KEPT_BYTES / 512;
/// Objects change over their lives, so the model is renewed. Each lasts as long as any object that was packed by it.
const USES_OF_A_MODEL: usize = 256;
const MAX_MODEL_BYTES: usize = 8 << 10;

pub(crate) type Erased = Arc<dyn Any + Send + Sync>;
type Slot = Mutex<Option<Decoded>>;

struct Decoded {
    object: Erased,
    /// Since the sweep last came by.
    was_read: bool,
}

static COPIES: Copies = Copies::new(KEPT_BYTES);

pub(crate) struct Compressed {
    bytes: Box<[u8]>,
    /// The compression's dictionary: the JSON of an earlier object of the same family.
    model: Arc<[u8]>,
    copy: Arc<Slot>,
    /// The memory that the object takes when it is decoded.
    pub weight: usize,
}

impl Compressed {
    /// The objects of one `family` should be alike.
    pub(crate) fn new(object: &Value, family: u64) -> Self {
        let json = object.to_string().into_bytes();
        let model = model_for(family, &json);
        let bytes = lz4_flex::block::compress_prepend_size_with_dict(&json, &model);
        // Shrinking the vector in place would keep its slack.
        Self { bytes: bytes.as_slice().into(), model, copy: Arc::default(), weight: weight::of_value(object) }
    }

    pub(crate) fn stored_bytes(&self) -> usize {
        self.bytes.len()
    }

    /// Keeps no copy.
    pub(crate) fn read<T: DeserializeOwned>(&self) -> Result<T, String> {
        let json = lz4_flex::block::decompress_size_prepended_with_dict(&self.bytes, &self.model)
            .map_err(|error| error.to_string())?;
        serde_json::from_slice(&json).map_err(|error| {
            // The place is in text that no user has seen, and it moves with every edit.
            let place = format!(" at line {} column {}", error.line(), error.column());
            redact::without_values(&error.to_string().replace(&place, ""))
        })
    }

    pub(crate) fn decoded<T: DeserializeOwned + Send + Sync + 'static>(&self) -> Result<Arc<T>, String> {
        self.decoded_among(&COPIES)
    }

    fn decoded_among<T: DeserializeOwned + Send + Sync + 'static>(
        &self,
        copies: &Copies,
    ) -> Result<Arc<T>, String> {
        if let Some(kept) = &mut *self.copy.lock()
            && let Ok(copy) = kept.object.clone().downcast()
        {
            kept.was_read = true;
            return Ok(copy);
        }
        let copy = Arc::new(self.read::<T>()?);
        if self.copy.lock().replace(Decoded { object: copy.clone(), was_read: false }).is_none() {
            copies.add(&self.copy, self.weight.max(LEAST_COPY_BYTES));
        }
        Ok(copy)
    }
}

fn model_for(family: u64, json: &[u8]) -> Arc<[u8]> {
    #[derive(Default)]
    struct Model {
        json: Arc<[u8]>,
        uses: usize,
    }
    static MODELS: Mutex<BTreeMap<u64, Model>> = Mutex::new(BTreeMap::new());
    let mut models = MODELS.lock();
    let model = models.entry(family).or_default();
    if model.uses == 0 {
        model.json = json[..json.len().min(MAX_MODEL_BYTES)].into();
    }
    model.uses = (model.uses + 1) % USES_OF_A_MODEL;
    model.json.clone()
}

struct Copies {
    max_bytes: usize,
    kept: Mutex<Kept>,
}

struct Kept {
    /// Each with its weight. The oldest is first.
    slots: VecDeque<(Weak<Slot>, usize)>,
    bytes: usize,
}

impl Copies {
    const fn new(max_bytes: usize) -> Self {
        Self { max_bytes, kept: Mutex::new(Kept { slots: VecDeque::new(), bytes: 0 }) }
    }

    /// A copy that is in use or has been read again stays. Otherwise a scan of a large cluster would push out the copies
    /// that it has yet to reach. Looking at three times the weight that was added brings the total down again afterwards.
    fn add(&self, slot: &Arc<Slot>, weight: usize) {
        let mut kept = self.kept.lock();
        kept.slots.push_back((Arc::downgrade(slot), weight));
        kept.bytes += weight;
        let mut to_look_at = kept.bytes.saturating_sub(self.max_bytes).min(3 * weight);
        while to_look_at > 0
            && let Some((oldest, its_weight)) = kept.slots.pop_front()
        {
            to_look_at = to_look_at.saturating_sub(its_weight);
            let is_idle = |copy: &mut Decoded| {
                !std::mem::take(&mut copy.was_read) && Arc::strong_count(&copy.object) == 1
            };
            if oldest.upgrade().is_some_and(|slot| slot.lock().take_if(is_idle).is_none()) {
                kept.slots.push_back((oldest, its_weight));
            } else {
                kept.bytes -= its_weight;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn copies_are_shared_while_in_use_and_then_shrink_to_the_limit() {
        let (copies, objects) = (
            Copies::new(4 * LEAST_COPY_BYTES),
            Vec::from_iter((0..40).map(|it| Compressed::new(&json!(it), 0))),
        );
        let read = |number: usize| objects[number].decoded_among::<usize>(&copies).unwrap();
        let kept = || Vec::from_iter((0..40).filter(|&number| objects[number].copy.lock().is_some()));

        let in_use = Vec::from_iter((0..10).map(read));
        assert!((0..10).all(|number| Arc::ptr_eq(&read(number), &in_use[number])));
        drop(in_use);
        (10..40).for_each(|number| drop(read(number)));
        assert_eq!(kept(), [36, 37, 38, 39]);
        assert_eq!(*read(7), 7);
    }

    #[test]
    fn fewer_copies_are_kept_of_objects_that_take_more_memory() {
        let (copies, object) = (Copies::new(KEPT_BYTES), Value::from(vec![json!({"a": 1}); 10_000]));
        let objects = Vec::from_iter((0..12).map(|_| Compressed::new(&object, 2)));
        objects.iter().for_each(|compressed| drop(compressed.decoded_among::<Value>(&copies)));
        assert_eq!(objects.iter().filter(|compressed| compressed.copy.lock().is_some()).count(), 4);
    }

    #[test]
    fn repeated_scans_of_more_than_the_limit_keep_their_copies_when_one_object_changes() {
        let (copies, pack) =
            (Copies::new(4 * LEAST_COPY_BYTES), |number: usize| Compressed::new(&json!(number), 0));
        let scan = |objects: &[Compressed]| {
            Vec::from_iter(objects.iter().map(|it| it.decoded_among::<usize>(&copies).unwrap()))
        };
        let mut objects = Vec::from_iter((0..40).map(pack));
        drop(scan(&objects));
        let before = Vec::from_iter(scan(&objects).iter().map(Arc::downgrade));
        objects[0] = pack(40);
        drop(scan(&objects));
        assert_eq!(before.iter().filter(|copy| copy.upgrade().is_some()).count(), 39);
    }

    #[test]
    fn objects_are_packed_by_what_they_share_and_outlast_their_model() {
        let shared = String::from_iter((0..300).map(|_| rand::random_range('a'..='z')));
        let object =
            |number: usize| json!({"number": number, "shared": shared, "tail": "a".repeat(number * 20)});
        let compressed =
            Vec::from_iter((0..3 * USES_OF_A_MODEL).map(|number| Compressed::new(&object(number), 1)));
        for (number, compressed) in compressed.iter().enumerate() {
            assert_eq!(compressed.read(), Ok(object(number)));
            assert!(compressed.bytes.len() < shared.len(), "{number}");
        }
    }

    #[test]
    fn an_error_names_no_place_and_quotes_no_text() {
        let error = Compressed::new(&json!("hunter2"), 0).decoded::<usize>().unwrap_err();
        assert_eq!(error, "invalid type: string [redacted], expected usize");
        let error = Compressed::new(&json!(true), 0).decoded::<usize>().unwrap_err();
        assert_eq!(error, "invalid type: boolean `true`, expected usize");
    }
}
