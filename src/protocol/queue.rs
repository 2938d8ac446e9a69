//! A queue whose elements are one slice. Working on its front takes a third of the instructions
//! that a `VecDeque` needs.

use std::ops::{Deref, DerefMut};

/// How many elements a queue keeps room for after a burst.
const KEPT: usize = 16;

pub(super) struct Queue<T> {
    /// The elements before `start` have left the queue.
    elements: Vec<T>,
    start: usize,
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        let (elements, start) = Default::default();
        Self { elements, start }
    }
}

impl<T: Copy> Queue<T> {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.elements.len() - self.start
    }

    #[inline(always)]
    pub fn first(&self) -> Option<&T> {
        self.elements.get(self.start)
    }

    /// Whether there is room for one more element, with nothing to move or to allocate.
    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.elements.len() != self.elements.capacity()
    }

    #[inline(always)]
    pub fn push(&mut self, element: T) {
        self.make_room();
        self.push_into_room(element);
    }

    /// The queue [must have room](Queue::has_room).
    #[inline(always)]
    pub fn push_into_room(&mut self, element: T) {
        assert!(self.has_room());
        self.elements.push(element);
    }

    #[inline(always)]
    pub fn make_room(&mut self) {
        if !self.has_room() {
            self.grow();
        }
    }

    /// Moves the elements to the start, and leaves room for at least as many again, so that a push
    /// costs a constant on average.
    #[cold]
    fn grow(&mut self) {
        self.close_up();
        self.elements.reserve(self.elements.len().max(1));
    }

    fn close_up(&mut self) {
        self.elements.drain(..std::mem::take(&mut self.start));
    }

    /// The queue must not be empty.
    #[inline(always)]
    pub fn remove_first(&mut self) {
        self.start += 1;
        if self.start == self.elements.len() {
            self.start = 0;
            self.elements.clear();
        }
    }

    #[inline(always)]
    pub fn remove(&mut self, position: usize) {
        if position > 0 {
            self.move_over(position);
        }
        self.remove_first();
    }

    #[cold]
    fn move_over(&mut self, position: usize) {
        self.copy_within(..position, 1);
    }

    pub fn retain(&mut self, keep: impl FnMut(&T) -> bool) {
        self.close_up();
        self.elements.retain(keep);
    }

    /// Frees the spare memory that a burst has left.
    pub fn shrink(&mut self) {
        self.close_up();
        self.elements.shrink_to(KEPT);
    }
}

impl<T> Deref for Queue<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        &self.elements[self.start..]
    }
}

impl<T> DerefMut for Queue<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.elements[self.start..]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #[test]
        fn it_behaves_as_a_vector_does(steps in proptest::collection::vec(0..16_usize, ..300)) {
            let (mut queue, mut model) = (Queue::default(), Vec::new());
            for (number, step) in steps.into_iter().enumerate() {
                if step < model.len().min(7) {
                    queue.remove(step);
                    model.remove(step);
                } else {
                    queue.push(number);
                    model.push(number);
                }
                assert_eq!((&queue[..], queue.first()), (&model[..], model.first()));
            }
        }
    }
}
