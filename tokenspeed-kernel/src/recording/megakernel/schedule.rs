//! Which steps are recorded.

use crate::{Error, Result};

/// What happens to the launches of one step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Action {
    /// They run untraced.
    None,
    /// They are traced, and their records discarded.
    Warmup,
    /// They are traced into the open window.
    Record,
    /// The same, and the step finishes the window.
    RecordAndSave,
}

impl Action {
    pub(super) fn records(self) -> bool {
        matches!(self, Self::Record | Self::RecordAndSave)
    }
}

/// The schedule of torch.profiler: after `skip_first` steps come `repeat` cycles (0 for no end), each
/// of `wait` untraced steps, `warmup` discarded ones, and a window of `active` steps.
pub fn schedule(
    wait: u64,
    warmup: u64,
    active: u64,
    repeat: u64,
    skip_first: u64,
) -> Result<impl Fn(u64) -> Action + Copy> {
    let cycle = wait
        .checked_add(warmup)
        .and_then(|steps| steps.checked_add(active))
        .filter(|_| active > 0);
    let cycle = cycle
        .ok_or_else(|| Error::invalid("active must be positive, and a cycle below 2^64 steps"))?;
    Ok(move |step: u64| {
        match step
            .checked_sub(skip_first)
            .filter(|step| repeat == 0 || step / cycle < repeat)
        {
            None => Action::None,
            Some(step) if step % cycle < wait => Action::None,
            Some(step) if step % cycle < wait + warmup => Action::Warmup,
            Some(step) if step % cycle < cycle - 1 => Action::Record,
            Some(_) => Action::RecordAndSave,
        }
    })
}
