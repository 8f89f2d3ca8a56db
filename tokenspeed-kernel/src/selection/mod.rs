//! Choosing the kernel for a call.
//!
//! A [`TuningTable`]'s entry comes first. Of the other kernels that take the call, any comes before a
//! vendor's baseline. Then the family's [`Oracle`] decides, then the thread's [`Objective`], then
//! priority. An override replaces all of that.
//!
//! ```
//! use tokenspeed_kernel::{DType, Device, registry, selection, shape};
//! let (cpu, op) = (Device::cpu(), registry()?.op("gemm.mm")?);
//! let problem = op.problem(DType::BF16, &shape!(M = 1, N = 64, K = 64))?;
//! let winner = || selection::explain(op, cpu.info(), &problem).map(|ranking| ranking.candidates[0].kernel.name());
//! assert_eq!(winner()?, "cpu_dot_mm");
//! let _forced = selection::force("gemm.mm", "cpu_packed_mm")?;
//! assert_eq!(winner()?, "cpu_packed_mm");
//! # Ok::<(), tokenspeed_kernel::Error>(())
//! ```

mod preferences;
mod ranking;
mod tuning;

use std::{cell::RefCell, hash::Hasher, rc::Rc};

pub use preferences::{Objective, PreferenceGuard, force, prefer};
pub use ranking::{Candidate, Explanation, Oracle, set_oracle};
use rustc_hash::{FxHashMap, FxHasher};
pub use tuning::{Tuned, TuningTable, set_tuning};

use crate::{Device, DeviceId, DeviceInfo, Error, Kernel, OpTable, Problem, Result, Value};

/// A thread forgets its choices when it has this many.
const MAX_CHOICES: usize = 4096;

/// A ranking, and everything that it depends on.
struct Choice {
    op: (&'static str, &'static str),
    device: DeviceId,
    problem: Problem,
    preferences: (Option<&'static str>, Option<String>),
    generation: u64,
    ranking: Explanation,
}

thread_local!(static CHOICES: RefCell<FxHashMap<u64, Rc<Choice>>> = RefCell::default());

/// Ranks the kernels as a call on this thread would. An error if none takes the problem.
pub fn explain(op: &OpTable, device: &DeviceInfo, problem: &Problem) -> Result<Explanation> {
    let (tag, forced) = preferences::current(op);
    ranking::rank(
        op,
        device,
        problem,
        tag,
        preferences::override_for(op, forced.as_deref()),
    )
}

/// Calls `run` with the best kernel and the device to run it on, and with the next for as long as it returns
/// [`Error::Unsupported`]. An op's public function, such as [`mm`](crate::ops::gemm::mm), is this one call.
///
/// A kernel must not call its own op's function, which may choose it again.
pub fn dispatch(
    op: &OpTable,
    device: &Device,
    problem: &Problem,
    mut run: impl FnMut(&'static Kernel, &Device) -> Result<()>,
) -> Result<()> {
    let (choice, mut refused) = (choose(op, device.info(), problem)?, Vec::new());
    for candidate in &choice.ranking.candidates {
        let configured = candidate
            .config
            .map(|config| device.with_config(Some(config)));
        match run(candidate.kernel, configured.as_ref().unwrap_or(device)) {
            Err(Error::Unsupported(reason)) => refused.push((candidate.kernel, reason)),
            outcome => return outcome,
        }
    }
    Err(ranking::refusal(
        op,
        device.info(),
        problem,
        choice.ranking.overridden_by.as_deref(),
        &refused,
    ))
}

fn choose(op: &OpTable, device: &DeviceInfo, problem: &Problem) -> Result<Rc<Choice>> {
    let (preferences, generation, mut hasher) = (
        preferences::current(op),
        ranking::generation(),
        FxHasher::default(),
    );
    // Only a shortcut to the one entry that is then compared in full.
    hasher.write_usize(
        op.mode().as_ptr() as usize
            ^ problem.dtype as usize
            ^ preferences.0.map_or(0, str::len) << 8,
    );
    hasher.write_usize(if let DeviceId::Cuda(ordinal) = device.id {
        ordinal + 1
    } else {
        0
    });
    problem.shape.entries().iter().for_each(|(key, value)| {
        hasher.write_u64(if let Value::Size(size) = value {
            *size
        } else {
            key.len() as u64
        })
    });
    let is_same = |known: &&Rc<Choice>| {
        (known.generation, known.device, known.problem.dtype)
            == (generation, device.id, problem.dtype)
            && is_same_text(known.op.0, op.family())
            && is_same_text(known.op.1, op.mode())
            && known.preferences == preferences
            && known.problem.shape.entries().len() == problem.shape.entries().len()
            && known
                .problem
                .shape
                .entries()
                .iter()
                .zip(problem.shape.entries())
                .all(|(a, b)| is_same_text(a.0, b.0) && a.1 == b.1)
    };
    if let Ok(Some(known)) = CHOICES.try_with(|choices| {
        choices
            .borrow()
            .get(&hasher.finish())
            .filter(is_same)
            .cloned()
    }) {
        return Ok(known);
    }
    let ranking = explain(op, device, problem)?;
    let choice = Rc::new(Choice {
        op: (op.family(), op.mode()),
        device: device.id,
        problem: problem.clone(),
        preferences,
        generation,
        ranking,
    });
    let _ = CHOICES.try_with(|choices| {
        let mut choices = choices.borrow_mut();
        if choices.len() == MAX_CHOICES {
            choices.clear();
        }
        choices.insert(hasher.finish(), choice.clone());
    });
    Ok(choice)
}

#[inline(always)]
fn is_same_text(a: &str, b: &str) -> bool {
    std::ptr::eq(a, b) || a == b
}
