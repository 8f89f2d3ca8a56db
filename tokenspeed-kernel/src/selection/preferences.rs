//! What a thread asks of selection for a while: an objective, or a particular kernel.

use std::{cell::RefCell, marker::PhantomData};

use super::ranking::Override;
use crate::OpTable;

/// What to prefer among kernels that the oracle scores alike: those with the tag of that name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Objective {
    /// The tag `latency`.
    Latency,
    /// The tag `throughput`.
    Throughput,
    /// The tag `portability`.
    Portability,
    /// The tag `determinism`.
    Determinism,
    /// Also the tag `determinism`.
    Debug,
}

impl Objective {
    fn tag(self) -> &'static str {
        match self {
            Self::Latency => "latency",
            Self::Throughput => "throughput",
            Self::Portability => "portability",
            Self::Determinism | Self::Debug => "determinism",
        }
    }
}

enum Preference {
    Objective(Objective),
    Forced { op: String, name: String },
}

#[derive(Default)]
struct Preferences {
    /// Innermost last, each with its guard's ticket.
    stack: Vec<(u64, Preference)>,
    tickets: u64,
}

thread_local!(static PREFERENCES: RefCell<Preferences> = RefCell::default());

/// Ends a preference of this thread when dropped.
#[must_use = "the preference ends when this is dropped"]
#[derive(Debug)]
pub struct PreferenceGuard(u64, PhantomData<*const ()>);

impl Drop for PreferenceGuard {
    fn drop(&mut self) {
        let _ = PREFERENCES.try_with(|own| {
            own.borrow_mut()
                .stack
                .retain(|(ticket, _)| *ticket != self.0)
        });
    }
}

fn push(preference: Preference) -> PreferenceGuard {
    let pushed = PREFERENCES.try_with(|own| {
        let Preferences { stack, tickets } = &mut *own.borrow_mut();
        *tickets += 1;
        stack.push((*tickets, preference));
        *tickets
    });
    PreferenceGuard(pushed.unwrap_or(0), PhantomData)
}

/// Sets this thread's objective. Guards nest.
pub fn prefer(objective: Objective) -> PreferenceGuard {
    push(Preference::Objective(objective))
}

/// Makes this thread run `op` (`family.mode`) by the kernel or solution `name`. Guards nest, and
/// `TOKENSPEED_KERNEL_OVERRIDE_<FAMILY>_<MODE>` beats them all. An error if there is no such op.
pub fn force(op: &str, name: &str) -> crate::Result<PreferenceGuard> {
    Ok(push(Preference::Forced {
        op: crate::registry()?.op(op)?.name(),
        name: name.into(),
    }))
}

/// The tag to prefer, and the name that is forced on `op`.
#[inline]
pub(super) fn current(op: &OpTable) -> (Option<&'static str>, Option<String>) {
    let read = |own: &RefCell<Preferences>| {
        let (mut tag, mut forced) = (None, None);
        for (_, preference) in &own.borrow().stack {
            match preference {
                Preference::Objective(objective) => tag = Some(objective.tag()),
                Preference::Forced { op: own, name }
                    if own.split_once('.') == Some((op.family(), op.mode())) =>
                {
                    forced = Some(name.clone())
                }
                Preference::Forced { .. } => {}
            }
        }
        (tag, forced)
    };
    PREFERENCES.try_with(read).unwrap_or_default()
}

pub(super) fn override_for(op: &OpTable, forced: Option<&str>) -> Option<Override> {
    let variable =
        format!("TOKENSPEED_KERNEL_OVERRIDE_{}_{}", op.family(), op.mode()).to_uppercase();
    let variable = variable.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
    match std::env::var_os(&variable)
        .map(|name| name.to_string_lossy().trim().to_owned())
        .filter(|name| !name.is_empty())
    {
        Some(name) => Some(Override {
            source: format!("{variable}={name}"),
            name,
        }),
        None => forced.map(|name| Override {
            name: name.into(),
            source: format!("the override {name:?}"),
        }),
    }
}
