//! The arithmetic of dimensions and strides. Both count elements, outermost first.

use smallvec::SmallVec;

pub(crate) type Dims = SmallVec<[usize; 4]>;

/// The strides of a row-major tensor with no gaps.
#[inline]
pub(crate) fn contiguous(dims: &[usize]) -> Dims {
    let mut strides = Dims::from_slice(dims);
    let mut stride = 1usize;
    for slot in strides.iter_mut().rev() {
        let size = std::mem::replace(slot, stride);
        stride = stride.saturating_mul(size);
    }
    strides
}

/// Gives the strides that address nothing one fixed value, so that equal layouts compare equal.
pub(super) fn normalize(dims: &[usize], strides: &mut [usize]) {
    let is_empty = dims.contains(&0);
    let mut gapless = 1;
    for (stride, &size) in strides.iter_mut().zip(dims).rev() {
        if size == 1 || is_empty {
            *stride = gapless;
        }
        gapless = stride.saturating_mul(size);
    }
}

/// The elements from the first to the last, gaps included. `None` on overflow.
pub(crate) fn span(dims: &[usize], strides: &[usize]) -> Option<usize> {
    if dims.contains(&0) {
        return Some(0);
    }
    let mut span = 1usize;
    for (size, stride) in dims.iter().zip(strides) {
        span = span.checked_add((size - 1).checked_mul(*stride)?)?;
    }
    Some(span)
}

/// Whether each dimension steps over all those of smaller stride, so that no two elements meet.
pub(super) fn are_disjoint(dims: &[usize], strides: &[usize]) -> bool {
    let steps = strides.iter().copied().zip(dims.iter().copied());
    let mut steps: SmallVec<[_; 4]> = steps.filter(|&(_, size)| size > 1).collect();
    steps.sort_unstable();
    let mut inner_span = 1;
    for (stride, size) in steps {
        if stride < inner_span {
            return dims.contains(&0);
        }
        inner_span += (size - 1) * stride;
    }
    true
}

/// The size and stride of each run of dimensions that steps as one, innermost first.
pub(super) fn merge(dims: &[usize], strides: &[usize]) -> SmallVec<[(usize, usize); 4]> {
    let mut runs = SmallVec::<[(usize, usize); 4]>::new();
    for (&size, &stride) in dims.iter().zip(strides).rev() {
        match runs.last_mut() {
            _ if size == 1 => {}
            Some((run_size, run_stride)) if *run_size * *run_stride == stride => *run_size *= size,
            _ => runs.push((size, stride)),
        }
    }
    runs
}

/// The strides under which `new_dims` address the same elements in the same order, if any do.
/// Both sets of dimensions must hold the same number of elements, and at least one.
pub(super) fn reshape(dims: &[usize], strides: &[usize], new_dims: &[usize]) -> Option<Dims> {
    let mut runs = merge(dims, strides).into_iter();
    let mut new_strides = Dims::from_elem(1, new_dims.len());
    // What is left of the current run.
    let mut size_left = 1;
    let mut stride = 1;
    for (new_stride, &size) in new_strides.iter_mut().zip(new_dims).rev() {
        if size_left == 1 && size != 1 {
            (size_left, stride) = runs.next()?;
        }
        if !size_left.is_multiple_of(size) {
            return None;
        }
        *new_stride = stride;
        size_left /= size;
        stride *= size;
    }
    Some(new_strides)
}

/// Finds the rows of a tensor: the runs along its last dimension, counted in row-major order.
#[derive(Clone, Debug)]
pub(super) struct RowOffsets {
    pub(super) count: usize,
    /// The size and stride of all outer runs but the outermost, innermost first. A matrix has none.
    inner_runs: Box<[(usize, usize)]>,
    outermost_stride: usize,
}

impl RowOffsets {
    pub(super) fn new(dims: &[usize], strides: &[usize]) -> Self {
        let outer = dims.len().saturating_sub(1);
        let mut inner_runs = merge(&dims[..outer], &strides[..outer]);
        let outermost_stride = inner_runs.pop().map_or(0, |(_, stride)| stride);
        Self {
            count: dims[..outer].iter().product(),
            inner_runs: inner_runs.as_slice().into(),
            outermost_stride,
        }
    }

    /// The offset of `row`, which must be below the count.
    #[inline(always)]
    pub(super) fn of(&self, mut row: usize) -> usize {
        let mut offset = 0;
        for &(size, stride) in &self.inner_runs {
            offset += row % size * stride;
            row /= size;
        }
        offset + row * self.outermost_stride
    }
}
