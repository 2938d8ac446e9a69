//! A slab whose ids carry a generation, so that a stale id never finds a reused entry.

use std::collections::VecDeque;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::marker::PhantomData;
use std::ops::{Index, IndexMut};

/// Names an entry of a [`Table`]. `T` only tells the ids of different tables apart.
pub(crate) struct Id<T> {
    /// The generation in the high 32 bits, and the index in the low. One word, so that an id
    /// travels in one register.
    bits: u64,
    of: PhantomData<fn() -> T>,
}

impl<T> Id<T> {
    pub fn index(self) -> u32 {
        self.bits as u32
    }

    fn generation(self) -> u32 {
        (self.bits >> 32) as u32
    }

    pub fn to_bits(self) -> u64 {
        self.bits
    }

    pub const fn from_bits(bits: u64) -> Self {
        let of = PhantomData;
        Self { bits, of }
    }

    fn new(index: u32, generation: u32) -> Self {
        Self::from_bits(u64::from(generation) << 32 | u64::from(index))
    }
}

impl<T> Clone for Id<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Id<T> {}

impl<T> PartialEq for Id<T> {
    fn eq(&self, other: &Self) -> bool {
        self.to_bits() == other.to_bits()
    }
}

impl<T> Eq for Id<T> {}

impl<T> Hash for Id<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.bits.hash(state);
    }
}

impl<T> fmt::Debug for Id<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.index(), self.generation())
    }
}

struct Entry<T> {
    /// The bits of the id that names the entry now, or that will when the entry is next used.
    id: u64,
    value: Option<T>,
}

/// Indexing with `[]` is for ids that the caller keeps alive. Ids from the wire go through
/// [`Table::get`]. `K` is the marker type of the ids.
pub(crate) struct Table<T, K = T> {
    entries: Vec<Entry<T>>,
    free: Vec<u32>,
    ids: PhantomData<Id<K>>,
}

impl<T, K> Default for Table<T, K> {
    fn default() -> Self {
        let (entries, free, ids) = Default::default();
        Self { entries, free, ids }
    }
}

impl<T, K> Table<T, K> {
    pub fn len(&self) -> usize {
        self.entries.len() - self.free.len()
    }

    /// One more than the highest index that has ever been used.
    pub fn span(&self) -> u32 {
        self.entries.len() as u32
    }

    pub fn insert(&mut self, value: T) -> Id<K> {
        self.insert_with(|_| value)
    }

    pub fn insert_with(&mut self, make: impl FnOnce(Id<K>) -> T) -> Id<K> {
        let index = self.free.pop().unwrap_or_else(|| {
            // Most peers have a channel or two, and a vector would start with room for four.
            self.entries
                .reserve_exact(usize::from(self.entries.is_empty()));
            self.entries.push(Entry {
                id: Id::<K>::new(self.entries.len() as u32, 1).to_bits(),
                value: None,
            });
            (self.entries.len() - 1) as u32
        });
        let entry = &mut self.entries[index as usize];
        let id = Id::from_bits(entry.id);
        entry.value = Some(make(id));
        id
    }

    #[inline]
    pub fn get(&self, id: Id<K>) -> Option<&T> {
        let entry = self.entries.get(id.index() as usize)?;
        (entry.id == id.to_bits()).then_some(entry.value.as_ref()?)
    }

    #[inline]
    pub fn get_mut(&mut self, id: Id<K>) -> Option<&mut T> {
        let entry = self.entries.get_mut(id.index() as usize)?;
        (entry.id == id.to_bits()).then_some(entry.value.as_mut()?)
    }

    /// The value at `index`, whatever its generation.
    #[inline]
    pub fn at(&mut self, index: u32) -> Option<&mut T> {
        self.entries.get_mut(index as usize)?.value.as_mut()
    }

    pub fn value_at(&self, index: u32) -> Option<&T> {
        self.entries.get(index as usize)?.value.as_ref()
    }

    pub fn remove(&mut self, id: Id<K>) -> Option<T> {
        self.get(id)?;
        let entry = &mut self.entries[id.index() as usize];
        let generation = id.generation().checked_add(1).unwrap_or(1);
        entry.id = Id::<K>::new(id.index(), generation).to_bits();
        self.free.push(id.index());
        entry.value.take()
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.entries.iter().filter_map(|entry| entry.value.as_ref())
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.entries.iter_mut().filter_map(|e| e.value.as_mut())
    }

    /// The ids of all entries, for a walk that changes the table.
    pub fn ids(&self) -> Vec<Id<K>> {
        let live = self.entries.iter().filter(|entry| entry.value.is_some());
        live.map(|entry| Id::from_bits(entry.id)).collect()
    }
}

impl<T, K> Index<Id<K>> for Table<T, K> {
    type Output = T;

    #[inline]
    fn index(&self, id: Id<K>) -> &T {
        let value = self.entries[id.index() as usize].value.as_ref();
        debug_assert!(self.get(id).is_some());
        value.expect("the id's holder keeps its entry alive")
    }
}

impl<T, K> IndexMut<Id<K>> for Table<T, K> {
    #[inline]
    fn index_mut(&mut self, id: Id<K>) -> &mut T {
        debug_assert!(self.get(id).is_some());
        (self.at(id.index())).expect("the id's holder keeps its entry alive")
    }
}

/// Removes an element of a queue, which is nearly always its first.
#[inline]
pub(super) fn take<T>(queue: &mut VecDeque<T>, position: usize) -> Option<T> {
    match position {
        0 => queue.pop_front(),
        _ => queue.remove(position),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stale_id_misses_the_entry_that_reuses_its_index() {
        let mut table = Table::<&str>::default();
        let old = table.insert("old");
        assert_eq!(table.remove(old), Some("old"));
        let new = table.insert("new");
        assert_eq!(new.index(), old.index());
        assert_eq!(table.get(old), None);
        assert_eq!(table.remove(old), None);
        assert_eq!(table.get(Id::from_bits(new.to_bits())), Some(&"new"));
    }
}
