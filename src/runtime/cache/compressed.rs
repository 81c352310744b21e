//! Stores an object as compressed JSON, which is several times smaller than the decoded object.
//!
//! The objects that were decoded last keep a decoded copy too, because a change tends to be read by several reconciles.

use std::any::Any;
use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Weak};

use capstan_limits::weight;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::client::redact;

/// The limit on decoded copies in the whole process. Copies that a reconcile is using may exceed it.
const KEPT_BYTES: usize = 32 << 20;
/// A smaller copy counts as this much, so at most 512 copies are kept.
const LEAST_COPY_BYTES: usize = KEPT_BYTES / 512;
/// Objects change over time, so a family gets a new compression dictionary after this many uses. An old dictionary
/// stays in memory while any object that was compressed with it does.
const USES_PER_DICTIONARY: usize = 256;
const MAX_DICTIONARY_BYTES: usize = 8 << 10;

pub(crate) type Erased = Arc<dyn Any + Send + Sync>;
type CopySlot = Mutex<Option<Decoded>>;

struct Decoded {
    object: Erased,
    /// Whether the copy has been read since [`DecodedCopies::add`] last considered dropping it.
    was_read: bool,
}

static COPIES: DecodedCopies = DecodedCopies::new(KEPT_BYTES);

pub(crate) struct Compressed {
    bytes: Box<[u8]>,
    /// The JSON of an earlier object of the same family.
    dictionary: Arc<[u8]>,
    copy: Arc<CopySlot>,
    /// The memory that the object takes when it is decoded.
    pub weight: usize,
}

impl Compressed {
    /// Objects with the same `family` share a compression dictionary, so they should be alike.
    pub(crate) fn new(object: &Value, family: u64) -> Self {
        let json = object.to_string().into_bytes();
        let dictionary = dictionary_for(family, &json);
        let bytes = lz4_flex::block::compress_prepend_size_with_dict(&json, &dictionary);
        // Shrinking the vector in place would not free its spare capacity.
        Self {
            bytes: bytes.as_slice().into(),
            dictionary,
            copy: Arc::default(),
            weight: weight::of_value(object),
        }
    }

    pub(crate) fn stored_bytes(&self) -> usize {
        self.bytes.len()
    }

    /// Decodes the object without keeping a copy.
    pub(crate) fn read<T: DeserializeOwned>(&self) -> Result<T, String> {
        let json = lz4_flex::block::decompress_size_prepended_with_dict(&self.bytes, &self.dictionary)
            .map_err(|error| error.to_string())?;
        serde_json::from_slice(&json).map_err(|error| {
            // The position refers to text that no user has seen, and it changes with every edit.
            let position = format!(" at line {} column {}", error.line(), error.column());
            redact::without_values(&error.to_string().replace(&position, ""))
        })
    }

    /// Returns the shared decoded copy, and decodes the object if there is none.
    pub(crate) fn decoded<T: DeserializeOwned + Send + Sync + 'static>(&self) -> Result<Arc<T>, String> {
        self.decoded_among(&COPIES)
    }

    fn decoded_among<T: DeserializeOwned + Send + Sync + 'static>(
        &self,
        copies: &DecodedCopies,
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

fn dictionary_for(family: u64, json: &[u8]) -> Arc<[u8]> {
    #[derive(Default)]
    struct Dictionary {
        json: Arc<[u8]>,
        uses: usize,
    }
    static DICTIONARIES: Mutex<BTreeMap<u64, Dictionary>> = Mutex::new(BTreeMap::new());
    let mut dictionaries = DICTIONARIES.lock();
    let dictionary = dictionaries.entry(family).or_default();
    if dictionary.uses == 0 {
        dictionary.json = json[..json.len().min(MAX_DICTIONARY_BYTES)].into();
    }
    dictionary.uses = (dictionary.uses + 1) % USES_PER_DICTIONARY;
    dictionary.json.clone()
}

/// Tracks the decoded copies, and drops idle ones once they exceed `max_bytes`.
struct DecodedCopies {
    max_bytes: usize,
    kept: Mutex<Kept>,
}

struct Kept {
    /// The copies with their weights, oldest first.
    slots: VecDeque<(Weak<CopySlot>, usize)>,
    bytes: usize,
}

impl DecodedCopies {
    const fn new(max_bytes: usize) -> Self {
        Self { max_bytes, kept: Mutex::new(Kept { slots: VecDeque::new(), bytes: 0 }) }
    }

    /// Adds a copy, and drops old ones if the total is over the limit. A copy that is in use or was read recently
    /// stays. Otherwise a scan of a large cluster would drop the copies that it has yet to reach. Each call examines up
    /// to three times the weight that it adds, so the total falls again after such a scan.
    fn add(&self, slot: &Arc<CopySlot>, weight: usize) {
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
            DecodedCopies::new(4 * LEAST_COPY_BYTES),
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
        let (copies, object) = (DecodedCopies::new(KEPT_BYTES), Value::from(vec![json!({"a": 1}); 10_000]));
        let objects = Vec::from_iter((0..12).map(|_| Compressed::new(&object, 2)));
        objects.iter().for_each(|compressed| drop(compressed.decoded_among::<Value>(&copies)));
        assert_eq!(objects.iter().filter(|compressed| compressed.copy.lock().is_some()).count(), 4);
    }

    #[test]
    fn repeated_scans_of_more_than_the_limit_keep_their_copies_when_one_object_changes() {
        let (copies, compress) =
            (DecodedCopies::new(4 * LEAST_COPY_BYTES), |number: usize| Compressed::new(&json!(number), 0));
        let scan = |objects: &[Compressed]| {
            Vec::from_iter(objects.iter().map(|it| it.decoded_among::<usize>(&copies).unwrap()))
        };
        let mut objects = Vec::from_iter((0..40).map(compress));
        drop(scan(&objects));
        let before = Vec::from_iter(scan(&objects).iter().map(Arc::downgrade));
        objects[0] = compress(40);
        drop(scan(&objects));
        assert_eq!(before.iter().filter(|copy| copy.upgrade().is_some()).count(), 39);
    }

    #[test]
    fn objects_share_a_dictionary_and_still_decode_after_it_is_replaced() {
        let shared = String::from_iter((0..300).map(|_| rand::random_range('a'..='z')));
        let object =
            |number: usize| json!({"number": number, "shared": shared, "tail": "a".repeat(number * 20)});
        let compressed =
            Vec::from_iter((0..3 * USES_PER_DICTIONARY).map(|number| Compressed::new(&object(number), 1)));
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
