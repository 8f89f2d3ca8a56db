//! Whether two tensors can share an element.

use std::ops::Range;

use super::Layout;

impl Layout {
    /// `false` only if no byte is in both. It sees through interleaving, as that of q and k in
    /// one fused tensor.
    #[doc(hidden)]
    pub fn may_overlap(&self, other: &Self) -> bool {
        let [own, theirs] = [self, other].map(Self::addresses);
        let are_apart = own.end <= theirs.start || theirs.end <= own.start;
        if are_apart || self.is_empty() || other.is_empty() || self.device() != other.device() {
            return false;
        }
        let steps = self.byte_steps().chain(other.byte_steps());
        let mut periods = steps.map(|(_, stride)| stride).filter(|&stride| stride > 0);
        !periods.any(|period| {
            let distance = (theirs.start % period + period - own.start % period) % period;
            self.extent_within(period) <= distance
                && distance + other.extent_within(period) <= period
        })
    }

    fn addresses(&self) -> Range<u64> {
        self.address..self.address.saturating_add(self.span_bytes() as u64)
    }

    /// The size and stride of each dimension.
    fn byte_steps(&self) -> impl Iterator<Item = (u64, u64)> {
        let steps = self.dims().iter().zip(self.strides());
        steps.map(|(&size, &stride)| (size as u64, self.dtype().bytes_of(stride) as u64))
    }

    /// How many bytes from its first it reaches, with addresses taken modulo `period`.
    fn extent_within(&self, period: u64) -> u64 {
        let steps = self.byte_steps();
        let reaches = steps.map(|(size, stride)| (size - 1) * (stride % period));
        reaches.sum::<u64>() + self.dtype().size() as u64
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use rand::{RngExt, SeedableRng, rngs::SmallRng};

    use crate::View;

    #[test]
    fn parts_of_a_fused_tensor_are_told_apart() {
        let memory = [0i32; 3 * 6 * 4];
        let fused = View::from_slice(&memory, &[3, 6, 4]).unwrap();
        for dim in 0..3 {
            let part = |start, len| fused.narrow(dim, start, len).unwrap();
            assert!(!part(0, 2).may_overlap(&part(2, 1)));
            assert!(!part(2, 1).may_overlap(&part(0, 2)));
            assert!(part(0, 2).may_overlap(&part(1, 2)));
        }
    }

    #[test]
    fn no_shared_element_is_missed() {
        let memory = [0i32; 128];
        let all = View::from_slice(&memory, &[128]).unwrap();
        let mut random = SmallRng::seed_from_u64(1);
        let mut draw = || {
            let start = random.random_range(0..24);
            let [rows, columns] = [0; 2].map(|_| random.random_range(1..5));
            let strides = [0; 2].map(|_| random.random_range(0..13));
            let offset = |at| start + at / columns * strides[0] + at % columns * strides[1];
            let offsets = BTreeSet::from_iter((0..rows * columns).map(offset));
            let rest = all.rows(start..128).unwrap();
            (
                rest.as_strided(&[rows, columns], &strides).unwrap(),
                offsets,
            )
        };
        for _ in 0..20_000 {
            let [(first, own), (second, theirs)] = [draw(), draw()];
            assert!(first.may_overlap(&second) || own.is_disjoint(&theirs));
        }
    }
}
