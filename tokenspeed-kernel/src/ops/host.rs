//! What the CPU kernels share: dealing rows out to threads, and reading indices.

use rayon::prelude::*;

use crate::{DType, Element, Result, RowsMut, View};

/// Fewer elements are not worth waking a thread for.
const ELEMENTS_PER_TASK: usize = 1 << 16;

/// The fewest rows of `len` elements that are worth a task.
pub fn rows_per_task(len: usize) -> usize {
    ELEMENTS_PER_TASK.div_ceil(len)
}

/// Runs of `count` rows for rayon's threads, each with the number of its first row.
pub fn par_row_runs<T: Element>(
    mut rows: RowsMut<'_, T>,
    count: usize,
) -> impl IndexedParallelIterator<Item = (usize, RowsMut<'_, T>)> {
    let firsts = (0..rows.len()).step_by(count);
    Vec::from_iter(firsts.map(|first| (first, rows.take_front(count)))).into_par_iter()
}

/// The indices of a view of any index dtype, in row-major order. The largest uint32 reads as −1.
pub fn read_indices(view: &View<'_>) -> Result<Vec<i64>> {
    fn read<T: Element>(view: &View<'_>, widen: impl Fn(T) -> i64) -> Result<Vec<i64>> {
        let rows = view.as_rows::<T>()?;
        Ok(rows.iter().flatten().map(|&index| widen(index)).collect())
    }
    match view.dtype() {
        DType::U32 => read(
            view,
            |index: u32| if index == u32::MAX { -1 } else { index.into() },
        ),
        DType::I64 => read(view, |index: i64| index),
        _ => read(view, |index: i32| index.into()),
    }
}
