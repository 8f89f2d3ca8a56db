//! Opening and closing the scope of one call.

use std::marker::PhantomData;

use super::{
    capture, lane,
    nvtx::{self, NvtxRange},
    profiling,
    switches::{self, CAPTURE, NVTX, PROFILE},
};
use crate::{
    DType, Shape,
    call::{Call, Site},
};

/// An open scope, which closes when dropped. It stays on the thread that opened it.
#[must_use = "the scope closes when this is dropped"]
#[derive(Debug)]
pub struct Scope {
    /// The profile's ticket for the scope, doubled, plus 1 if an NVTX range was pushed.
    open: u64,
    same_thread: PhantomData<*const ()>,
}

impl Scope {
    /// The scope of a call that nothing records.
    pub const INERT: Self = Self::new(0, false);

    const fn new(ticket: u64, pushed_range: bool) -> Self {
        Self {
            open: ticket << 1 | pushed_range as u64,
            same_thread: PhantomData,
        }
    }

    /// Whether a profile or NVTX sees this scope.
    pub fn is_recorded(&self) -> bool {
        self.open != 0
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

#[inline(never)]
fn close(open: u64) {
    if open >> 1 != 0 {
        lane::with_own(|lane| {
            lane.profile
                .as_mut()
                .map(|profile| profile.close(open >> 1))
        });
    }
    if open & 1 != 0 {
        nvtx::pop();
    }
}

/// Records one call of an annotated function. Out of line, so that the function itself stays small.
#[inline(never)]
pub fn enter(site: &'static Site, describe: impl FnOnce(&mut Call)) -> Scope {
    let on = switches::current();
    if on == 0 {
        return Scope::INERT;
    }
    let mut call = Call::default();
    describe(&mut call);
    record(site, &call, on)
}

fn record(site: &'static Site, call: &Call, on: u32) -> Scope {
    let (signature, ticket) = lane::with_own(
        #[inline(always)]
        |lane| {
            let signature = lane.signatures.of_call(site, call, &mut lane.numbers);
            if lane.held.is_holding() && switches::wants_calls(on) {
                lane.held.push(signature, &lane.numbers);
            } else if on & CAPTURE != 0 {
                capture::record(lane, signature);
            }
            (
                signature,
                if on & PROFILE != 0 {
                    profiling::open(lane, signature)
                } else {
                    0
                },
            )
        },
    );
    Scope::new(
        ticket,
        on & NVTX != 0 && NvtxRange::new(&signature.scope_name).push(),
    )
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
    match switches::current() & (PROFILE | NVTX) {
        0 => Scope::INERT,
        on => {
            let site = lane::with_own(|lane| lane.signatures.site(family, mode, kernel_name));
            record(
                site,
                &Call {
                    dtype: Some(dtype),
                    shape: shape.clone(),
                    is_op: false,
                },
                on,
            )
        }
    }
}

/// Opens a scope of your own, such as a layer or a step. Calls inside it nest under it.
///
/// Each distinct name is kept until exit, so leave counters out of it.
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
    if let Some((key, value)) = metrics.iter().find(|(_, value)| !value.is_finite()) {
        static ONCE: std::sync::Once = std::sync::Once::new();
        ONCE.call_once(|| {
            super::warn(format_args!(
                "{key} is {value} in {name}; a profile leaves out such metrics"
            ))
        });
    }
    let on = switches::current();
    let open = |lane: &mut lane::Lane| {
        let signature = lane.signatures.of_scope(name, metrics);
        lane.numbers.clear();
        lane.numbers
            .extend(metrics.iter().map(|(_, value)| value.to_bits()));
        profiling::open(lane, signature)
    };
    Scope::new(
        if on & PROFILE != 0 {
            lane::with_own(open)
        } else {
            0
        },
        on & NVTX != 0 && NvtxRange::new(name).push(),
    )
}
