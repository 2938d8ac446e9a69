//! A slab whose ids carry a generation, so that a stale id never finds a reused entry.

use std::collections::VecDeque;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Index, IndexMut};

/// Names an entry of a [`Table`].
pub(crate) struct Id<T> {
    /// The generation above the index. One word, so that an id travels in one register.
    bits: u64,
    of: PhantomData<fn() -> T>,
}

impl<T> Id<T> {
    pub fn index(self) -> u32 {
        self.bits as u32
    }

    pub fn generation(self) -> u32 {
        (self.bits >> 32) as u32
    }

    pub fn to_bits(self) -> u64 {
        self.bits
    }

    pub fn from_bits(bits: u64) -> Self {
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

impl<T> fmt::Debug for Id<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.index(), self.generation())
    }
}

struct Entry<T> {
    generation: u32,
    value: Option<T>,
}

/// Indexing with `[]` is for ids that the caller keeps alive. Ids from the wire go through
/// [`Table::get`].
pub(crate) struct Table<T> {
    entries: Vec<Entry<T>>,
    free: Vec<u32>,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        let (entries, free) = Default::default();
        Self { entries, free }
    }
}

impl<T> Table<T> {
    pub fn len(&self) -> usize {
        self.entries.len() - self.free.len()
    }

    #[inline(always)]
    pub fn insert(&mut self, value: T) -> Id<T> {
        self.insert_with(|_| value)
    }

    #[inline(always)]
    pub fn insert_with(&mut self, make: impl FnOnce(Id<T>) -> T) -> Id<T> {
        let index = self.free.pop().unwrap_or_else(|| self.grow());
        let entry = &mut self.entries[index as usize];
        let id = Id::new(index, entry.generation);
        entry.value = Some(make(id));
        id
    }

    #[cold]
    fn grow(&mut self) -> u32 {
        self.entries.push(Entry {
            generation: 1,
            value: None,
        });
        // Removal must not allocate.
        self.free.reserve(self.entries.len());
        (self.entries.len() - 1) as u32
    }

    #[inline(always)]
    pub fn get(&self, id: Id<T>) -> Option<&T> {
        let entry = self.entries.get(id.index() as usize)?;
        (entry.generation == id.generation()).then_some(entry.value.as_ref()?)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, id: Id<T>) -> Option<&mut T> {
        let entry = self.entries.get_mut(id.index() as usize)?;
        (entry.generation == id.generation()).then_some(entry.value.as_mut()?)
    }

    /// The id of whatever lives at `index` now.
    #[inline(always)]
    pub fn id_at(&self, index: u32) -> Option<Id<T>> {
        let entry = self.entries.get(index as usize)?;
        (entry.value.is_some()).then_some(Id::new(index, entry.generation))
    }

    #[inline(always)]
    pub fn remove(&mut self, id: Id<T>) -> Option<T> {
        let entry = self.entries.get_mut(id.index() as usize)?;
        if entry.generation != id.generation() {
            return None;
        }
        let value = entry.value.take()?;
        entry.generation = entry.generation.wrapping_add(1);
        self.free.push(id.index());
        Some(value)
    }

    /// Like [`Table::remove`] for a live id, without moving the value out.
    #[inline(always)]
    pub fn discard(&mut self, id: Id<T>) {
        let entry = &mut self.entries[id.index() as usize];
        assert!(entry.generation == id.generation(), "{id:?} is not live");
        entry.value = None;
        entry.generation = entry.generation.wrapping_add(1);
        self.free.push(id.index());
    }

    /// One more than the highest index ever used: the bound for a walk with [`Table::id_at`].
    pub fn span(&self) -> u32 {
        self.entries.len() as u32
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.entries.iter().filter_map(|entry| entry.value.as_ref())
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.entries.iter_mut().filter_map(|e| e.value.as_mut())
    }

    /// The ids of the entries that `wanted` picks, for a walk that changes the table.
    pub fn select(&self, wanted: impl Fn(&T) -> bool) -> Vec<Id<T>> {
        let ids = (0..self.span()).filter_map(|index| self.id_at(index));
        ids.filter(|&id| wanted(&self[id])).collect()
    }
}

impl<T> Index<Id<T>> for Table<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, id: Id<T>) -> &T {
        self.get(id).expect("the id's holder keeps its entry alive")
    }
}

impl<T> IndexMut<Id<T>> for Table<T> {
    #[inline(always)]
    fn index_mut(&mut self, id: Id<T>) -> &mut T {
        (self.get_mut(id)).expect("the id's holder keeps its entry alive")
    }
}

/// Removes an element of a queue, which is nearly always its first.
#[inline(always)]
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
        let mut table = Table::default();
        let old = table.insert("old");
        assert_eq!(table.remove(old), Some("old"));
        let new = table.insert("new");
        assert_eq!(new.index(), old.index());
        assert_eq!(table.get(old), None);
        assert_eq!(table.remove(old), None);
        assert_eq!(table.get(Id::from_bits(new.to_bits())), Some(&"new"));
    }
}
