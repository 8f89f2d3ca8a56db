//! The rows of a view on the host, at any pitch.
//!
//! The gaps between rows may belong to another view, so no slice ever spans them.

use std::{
    marker::PhantomData,
    ops::{Index, IndexMut, Range},
    slice,
};

use super::{Layout, strides::RowOffsets};
use crate::{Element, Error, Result};

/// The runs of a [`View`](crate::View) along its last dimension, counted in row-major order.
/// Indexing past the end panics, as for a slice.
#[derive(Clone, Debug)]
pub struct Rows<'a, T> {
    first: *mut T,
    offsets: RowOffsets,
    /// Which of the view's rows these are.
    range: Range<usize>,
    width: usize,
    borrow: PhantomData<&'a [T]>,
}

// SAFETY: it gives out only shared slices.
unsafe impl<T: Sync> Send for Rows<'_, T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for Rows<'_, T> {}

impl<'a, T: Element> Rows<'a, T> {
    /// # Safety
    /// The elements of `layout` must be borrowed for `'a`.
    pub(super) unsafe fn new(layout: &Layout) -> Result<Self> {
        let first = layout.host_pointer()?;
        if layout.strides().last().is_some_and(|&stride| stride != 1) {
            return Err(Error::unsupported(format!(
                "needs contiguous rows, but {:?} has the strides {:?}",
                layout.dims(),
                layout.strides()
            )));
        }
        let offsets = RowOffsets::new(layout.dims(), layout.strides());
        Ok(Self {
            first,
            range: 0..offsets.count,
            offsets,
            width: layout.dims().last().copied().unwrap_or(1),
            borrow: PhantomData,
        })
    }

    /// The number of rows.
    pub fn len(&self) -> usize {
        self.range.len()
    }

    /// Whether there are no rows.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The elements of each row.
    pub fn width(&self) -> usize {
        self.width
    }

    /// Each row in turn.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &'a [T]> + use<'_, 'a, T> {
        (0..self.len()).map(|row| self.row(row))
    }

    #[inline(always)]
    fn row(&self, row: usize) -> &'a [T] {
        // SAFETY: the row lies inside the view, which is borrowed for `'a`.
        unsafe { slice::from_raw_parts(self.start_of(row), self.width) }
    }

    #[inline(always)]
    fn start_of(&self, row: usize) -> *mut T {
        assert!(row < self.len(), "row {row} of {}", self.len());
        self.first
            .wrapping_add(self.offsets.of(self.range.start + row))
    }
}

impl<T: Element> Index<usize> for Rows<'_, T> {
    type Output = [T];

    #[inline(always)]
    fn index(&self, row: usize) -> &[T] {
        self.row(row)
    }
}

/// As [`Rows`], to write.
#[derive(Debug)]
pub struct RowsMut<'a, T>(Rows<'a, T>);

impl<'a, T: Element> RowsMut<'a, T> {
    /// # Safety
    /// The elements of `layout` must be disjoint, and borrowed exclusively for `'a`.
    pub(super) unsafe fn new(layout: &Layout) -> Result<Self> {
        // SAFETY: the caller vouches for the borrow.
        unsafe { Rows::new(layout) }.map(Self)
    }

    /// The number of rows.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are no rows.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The elements of each row.
    pub fn width(&self) -> usize {
        self.0.width
    }

    /// Takes the first `count` rows off, or all if there are fewer, to give to another thread.
    #[must_use]
    pub fn take_front(&mut self, count: usize) -> Self {
        let mut front = self.0.clone();
        front.range.end = front.range.start + count.min(self.len());
        self.0.range.start = front.range.end;
        Self(front)
    }

    /// Each row in turn.
    pub fn into_slices(self) -> impl ExactSizeIterator<Item = &'a mut [T]> {
        (0..self.len()).map(move |row| {
            // SAFETY: rows are disjoint, and each is given out once.
            unsafe { slice::from_raw_parts_mut(self.start_of(row), self.width()) }
        })
    }

    /// The first element of `row`, for threads that write blocks which are not whole rows.
    #[inline(always)]
    pub fn start_of(&self, row: usize) -> *mut T {
        self.0.start_of(row)
    }
}

impl<T: Element> Index<usize> for RowsMut<'_, T> {
    type Output = [T];

    #[inline(always)]
    fn index(&self, row: usize) -> &[T] {
        &self.0[row]
    }
}

impl<T: Element> IndexMut<usize> for RowsMut<'_, T> {
    #[inline(always)]
    fn index_mut(&mut self, row: usize) -> &mut [T] {
        // SAFETY: the row lies inside the view, which this value borrows exclusively.
        unsafe { slice::from_raw_parts_mut(self.start_of(row), self.width()) }
    }
}
