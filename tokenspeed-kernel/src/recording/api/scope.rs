//! Opening and closing the scope of one call.

use std::{marker::PhantomData, sync::Once};

use super::{bootstrap::current_switches, nvtx::NvtxRange};
use crate::{
    DType, Error, Result, Shape,
    call::{Call, Site},
    recording::{
        capture::{self, held::Holding, nesting},
        core::{
            signature::Signature,
            signature_cache,
            switches::{self, NVTX, PROFILE},
            warning::warn,
        },
        nvtx,
        profiling::{
            thread::{Label, Ticket},
            threads,
        },
    },
};

/// An open scope, which closes when dropped. It stays on the thread that opened it.
///
/// Around an `await`, use [`in_scope`](crate::FutureScope::in_scope) instead.
#[must_use = "the scope closes when this is dropped"]
#[derive(Debug)]
pub struct Scope {
    /// From the top: the profile's ticket or 0, whether a capture has it as the caller of the calls
    /// inside, and the depth of its NVTX range. One word is one test in `drop`.
    open: u64,
    same_thread: PhantomData<*const ()>,
}

const IS_CALLER: u64 = 1 << nvtx::Depth::BITS;
const TICKET_SHIFT: u32 = nvtx::Depth::BITS + 1;

impl Scope {
    /// The scope of a call that nothing records.
    pub const INERT: Self = Self::new(0, 0);

    pub(super) const fn new(ticket: Ticket, range: nvtx::Depth) -> Self {
        Self {
            open: ticket << TICKET_SHIFT | range as u64,
            same_thread: PhantomData,
        }
    }

    /// A scope that only a capture sees, as the caller of the calls inside.
    pub(super) fn of_caller(call: &Signature) -> Self {
        let mut scope = Self::INERT;
        if nesting::enter(call) {
            scope.open = IS_CALLER;
        }
        scope
    }

    /// Whether a profile or NVTX sees this scope.
    #[inline(always)]
    pub fn is_recorded(&self) -> bool {
        self.open & !IS_CALLER != 0
    }
}

/// Keeps the branch that calls it, and its use of registers, off the fast path.
#[cold]
#[inline(always)]
pub fn unlikely() {}

impl Drop for Scope {
    #[inline(always)]
    fn drop(&mut self) {
        if self.open != 0 {
            unlikely();
            close(self.open);
        }
    }
}

#[inline]
fn close(open: u64) {
    if open & IS_CALLER != 0 {
        nesting::leave();
    }
    if open != IS_CALLER {
        close_in_profile_and_nvtx(open);
    }
}

#[inline(never)]
fn close_in_profile_and_nvtx(open: u64) {
    let ticket = open >> TICKET_SHIFT;
    let range = open as nvtx::Depth;
    if ticket != 0 {
        threads::with_own(
            #[inline(always)]
            |profile| profile.close(ticket),
        );
    }
    if range != 0 {
        nvtx::pop(range);
    }
}

/// Records one call of an annotated function. Out of line, so that the function itself stays small.
#[inline(never)]
pub fn enter(site: &'static Site, describe: impl FnOnce(&mut Call)) -> Scope {
    let on = current_switches();
    if on == 0 {
        return Scope::INERT;
    }
    let mut call = Call::default();
    describe(&mut call);
    record(site, &call, on)
}

fn record(site: &'static Site, call: &Call, on: u32) -> Scope {
    signature_cache::split_call(
        site,
        call,
        #[inline(always)]
        |signature, numbers| {
            let mut is_caller = false;
            if switches::wants_calls(on) {
                capture_call(signature, numbers);
                is_caller = nesting::enter(signature);
            }
            let ticket = open(Label::of_call(signature, numbers), on);
            let mut scope = Scope::new(ticket, push_range(&signature.scope_name, on));
            if is_caller {
                scope.open |= IS_CALLER;
            }
            scope
        },
    )
}

#[inline(always)]
pub(super) fn capture_call(signature: &'static Signature, numbers: &[u64]) {
    capture::threads::with_own(
        #[inline(always)]
        |thread| thread.add(signature, numbers),
    );
}

#[inline(always)]
fn open(label: Label<'_>, on: u32) -> Ticket {
    if on & PROFILE == 0 {
        return 0;
    }
    let ticket = threads::with_own(
        #[inline(always)]
        |profile| profile.open(label),
    );
    ticket.unwrap_or(0)
}

#[inline(always)]
fn push_range(name: &str, on: u32) -> nvtx::Depth {
    match on & NVTX {
        0 => 0,
        _ => NvtxRange::new(name).push(),
    }
}

/// Runs a kernel. If it returns [`Error::Unsupported`] it did no work, so shape capture does not see its call.
#[inline]
pub fn unless_declined(run: impl FnOnce() -> Result<()>) -> Result<()> {
    let holding = switches::wants_calls(current_switches()).then(Holding::start);
    let outcome = run();
    if let (Some(holding), Err(Error::Unsupported(_))) = (&holding, &outcome) {
        holding.take();
    }
    outcome
}

/// Opens the profile scope `family.mode[kernel_name]`, for a kernel that cannot carry the attribute.
/// An empty name gives `family.mode`. It does not feed shape capture: see
/// [`ShapeCapture::record`](crate::ShapeCapture::record).
pub fn kernel_scope(
    family: &str,
    mode: &str,
    dtype: DType,
    kernel_name: &str,
    shape: &Shape,
) -> Scope {
    if current_switches() & (PROFILE | NVTX) == 0 {
        return Scope::INERT;
    }
    let call = Call {
        dtype: Some(dtype),
        shape: shape.clone(),
        is_op: false,
    };
    call_scope(signature_cache::site(family, mode, kernel_name), &call)
}

/// As [`kernel_scope`], for a call whose dtype may be unknown.
pub fn call_scope(site: &'static Site, call: &Call) -> Scope {
    let on = current_switches() & (PROFILE | NVTX);
    record(site, call, on)
}

/// Opens a scope of your own, such as a layer or a step. Calls inside it nest under it.
///
/// A tree keeps 4,096 names apart within one scope, and pools the rest as `<other scopes>`.
#[inline]
pub fn scope(name: &str) -> Scope {
    scope_with_metrics(name, &[])
}

/// As [`scope`], with numbers that a tree sums and a trace lists.
///
/// ```
/// let _step = tokenspeed_kernel::scope_with_metrics("decode", &[("tokens", 8.0)]);
/// ```
#[inline]
pub fn scope_with_metrics(name: &str, metrics: &[(&'static str, f64)]) -> Scope {
    if switches::is_recording() {
        open_own(name, metrics)
    } else {
        Scope::INERT
    }
}

fn open_own(name: &str, metrics: &[(&'static str, f64)]) -> Scope {
    let on = current_switches();
    let ticket = with_label(name, metrics, |label| open(label, on));
    Scope::new(ticket, push_range(name, on))
}

/// Gives `use_it` the label of a user's scope.
pub(super) fn with_label<R>(
    name: &str,
    metrics: &[(&'static str, f64)],
    use_it: impl FnOnce(Label<'_>) -> R,
) -> R {
    static WARNED: Once = Once::new();
    if let Some((key, value)) = metrics.iter().find(|(_, value)| !value.is_finite()) {
        WARNED.call_once(|| {
            warn(format_args!(
                "{key} is {value} in {name}; a profile leaves out such metrics"
            ))
        });
    }
    signature_cache::split_metrics(metrics, |signature, numbers| {
        use_it(Label {
            signature,
            numbers,
            name,
        })
    })
}
