//! Limits the bytes that the caches keep for large objects, for each namespace and for the whole process.

use std::collections::HashMap;

use parking_lot::Mutex;

pub(crate) struct Quota {
    /// Each object may take this much without being counted, so ordinary objects are never refused.
    free_bytes: usize,
    namespace_bytes: usize,
    total_bytes: usize,
    usage: Mutex<Usage>,
}

#[derive(Default)]
struct Usage {
    total: usize,
    namespaces: HashMap<String, usize>,
    objects: HashMap<Id, Counted>,
}

/// A namespace and a UID.
type Id = (String, String);

#[derive(Default)]
struct Counted {
    bytes: usize,
    /// How many [`Charge`]s exist for the object.
    versions: usize,
}

/// Counts an object towards the quota until this is dropped.
pub(crate) struct Charge {
    quota: &'static Quota,
    id: Id,
}

impl Quota {
    pub(crate) fn new(free_bytes: usize, namespace_bytes: usize, total_bytes: usize) -> Self {
        Self { free_bytes, namespace_bytes, total_bytes, usage: Mutex::default() }
    }

    /// An object is counted once, at the size of its latest version. Otherwise a relist, which holds two copies of
    /// everything for a moment, could be refused. Returns `None` if the object is too small to count. The error names
    /// the limit.
    pub(crate) fn charge(
        &'static self,
        namespace: &str,
        uid: &str,
        bytes: usize,
    ) -> Result<Option<Box<Charge>>, String> {
        let bytes = bytes.saturating_sub(self.free_bytes);
        if bytes == 0 {
            return Ok(None);
        }
        let id: Id = (namespace.to_owned(), uid.to_owned());
        let mut usage = self.usage.lock();
        let before = usage.objects.get(&id).map_or(0, |counted| counted.bytes);
        let in_namespace = usage.namespaces.get(namespace).copied().unwrap_or_default() - before + bytes;
        let total = usage.total - before + bytes;
        if in_namespace > self.namespace_bytes {
            return Err(format!("{} MiB for one namespace", self.namespace_bytes >> 20));
        }
        if total > self.total_bytes {
            return Err(format!("{} MiB for all namespaces", self.total_bytes >> 20));
        }
        usage.total = total;
        usage.namespaces.insert(namespace.to_owned(), in_namespace);
        let counted = usage.objects.entry(id.clone()).or_default();
        counted.bytes = bytes;
        counted.versions += 1;
        Ok(Some(Box::new(Charge { quota: self, id })))
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        let usage = &mut *self.quota.usage.lock();
        let Some(counted) = usage.objects.get_mut(&self.id) else { return };
        counted.versions -= 1;
        if counted.versions > 0 {
            return;
        }
        let (bytes, namespace) = (counted.bytes, &self.id.0);
        usage.objects.remove(&self.id);
        usage.total -= bytes;
        let left = usage.namespaces.remove(namespace).unwrap_or_default() - bytes;
        if left > 0 {
            usage.namespaces.insert(namespace.clone(), left);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn a_full_namespace_stops_neither_others_nor_small_objects_nor_new_versions() {
        let quota: &Quota = Box::leak(Box::new(Quota::new(MIB, 2 * MIB, 3 * MIB)));
        let first = quota.charge("a", "1", 3 * MIB).unwrap();
        assert_eq!(quota.charge("a", "2", MIB + 1).err().unwrap(), "2 MiB for one namespace");
        assert!(quota.charge("a", "2", MIB).unwrap().is_none());
        let next_version = quota.charge("a", "1", 3 * MIB).unwrap();
        drop(first);
        let other = quota.charge("b", "3", 2 * MIB).unwrap();
        assert_eq!(quota.charge("c", "4", MIB + 1).err().unwrap(), "3 MiB for all namespaces");

        drop((next_version, other));
        let usage = quota.usage.lock();
        assert!(usage.total == 0 && usage.namespaces.is_empty() && usage.objects.is_empty());
    }
}
