//! Annotated calls that reach shape capture later: at each replay of a graph, or once a kernel has not declined.

use super::{
    capture,
    lane::{self, Lane},
    signature::{Numbers, Signature},
    switches,
};
use crate::{Error, Result, Value, call::Call};

#[derive(Default)]
pub struct HeldCalls(Vec<(&'static Signature, Numbers)>);

/// What a thread holds. It keeps its room between calls, which spares each an allocation.
#[derive(Default)]
pub struct Held {
    calls: HeldCalls,
    holders: usize,
}

impl Held {
    #[inline]
    pub(super) fn is_holding(&self) -> bool {
        self.holders > 0
    }

    #[inline]
    pub(super) fn push(&mut self, signature: &'static Signature, numbers: &[u64]) {
        self.calls.0.push((signature, Numbers::from_slice(numbers)));
    }
}

/// While it lives, this thread's calls are held. If it is dropped, they go on to the holder before it, or to the capture.
///
/// A child that is forked meanwhile has a new lane, with no calls and no holders.
struct Holding {
    first_call: usize,
}

impl Holding {
    fn start() -> Self {
        lane::with_own(|Lane { held, .. }| {
            held.holders += 1;
            Self {
                first_call: held.calls.0.len(),
            }
        })
    }

    /// The calls so far, which then go nowhere else.
    fn take(&self) -> HeldCalls {
        lane::with_own(|lane| {
            let calls = &mut lane.held.calls.0;
            HeldCalls(calls.drain(self.first_call.min(calls.len())..).collect())
        })
    }
}

impl Drop for Holding {
    fn drop(&mut self) {
        lane::with_own(|lane| {
            lane.held.holders = lane.held.holders.saturating_sub(1);
            if !lane.held.is_holding() {
                let mut calls = std::mem::take(&mut lane.held.calls);
                calls.record_in(lane);
                calls.0.clear();
                lane.held.calls = calls;
            }
        });
    }
}

/// Runs a kernel. If it returns [`Error::Unsupported`] it did no work, so shape capture does not see its call.
#[inline]
pub fn unless_declined(run: impl FnOnce() -> Result<()>) -> Result<()> {
    let holding = switches::wants_calls(switches::current()).then(Holding::start);
    let outcome = run();
    if let (Some(holding), Err(Error::Unsupported(_))) = (&holding, &outcome) {
        holding.take();
    }
    outcome
}

impl HeldCalls {
    /// Runs `work`, and keeps the calls that this thread makes in it out of shape capture.
    pub(super) fn of_graph<R>(work: impl FnOnce() -> R) -> (Self, R) {
        struct InGraph(Holding);
        impl Drop for InGraph {
            fn drop(&mut self) {
                self.0.take();
                switches::count_graph(-1);
            }
        }
        let in_graph = InGraph(Holding::start());
        switches::count_graph(1);
        let outcome = work();
        (in_graph.0.take(), outcome)
    }

    pub(super) fn set(&mut self, op: &str, key: &'static str, value: Value) -> Result<()> {
        let mut outcome = Err(());
        for (signature, numbers) in &mut self.0 {
            let site = signature
                .site
                .filter(|site| op.split_once('.') == Some((site.family, site.mode)));
            let Some(site) = site.filter(|_| signature.fields.iter().any(|(own, _)| *own == key))
            else {
                continue;
            };
            let call = Call {
                dtype: signature.dtype,
                shape: signature.shape(numbers).with(key, value),
                is_op: false,
            };
            lane::with_own(|lane| {
                *signature = lane.signatures.of_call(site, &call, &mut lane.numbers);
                *numbers = Numbers::from_slice(&lane.numbers);
            });
            outcome = Ok(());
        }
        outcome.map_err(|()| {
            Error::invalid(format!(
                "the graph has no call of {op} with the key {key:?}"
            ))
        })
    }

    pub(super) fn record(&self) {
        if switches::current() & switches::CAPTURE != 0 {
            lane::with_own(|lane| self.record_in(lane));
        }
    }

    /// Records nothing while no capture is on.
    fn record_in(&self, lane: &mut Lane) {
        for (signature, numbers) in &self.0 {
            lane.numbers.clear();
            lane.numbers.extend_from_slice(numbers);
            capture::record(lane, signature);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{kernel, recording::testing};

    #[kernel(family = "attention", mode = "decode")]
    fn decode(_seq_len: usize) {}

    fn lengths_in(
        capture: crate::ShapeCaptureGuard,
        folder: &testing::Exclusive,
    ) -> Vec<serde_json::Value> {
        drop(capture);
        let records = testing::read_json(&folder.path().join("shapes.json"));
        records
            .as_array()
            .unwrap()
            .iter()
            .map(|record| record["shape_params"]["seq_len"].clone())
            .collect()
    }

    #[test]
    fn calls_count_once_per_replay_with_updated_values() {
        let folder = testing::exclusive();
        let (mut calls, ()) = HeldCalls::of_graph(|| decode(1));
        let capture = crate::shape_capture(folder.path().join("shapes.json"));
        let (_never_replayed, ()) = HeldCalls::of_graph(|| decode(99));
        calls.record();
        calls.set("attention.decode", "seq_len", 2.into()).unwrap();
        calls.record();
        assert!(
            calls
                .set("gemm.mm", "seq_len", 2.into())
                .unwrap_err()
                .to_string()
                .contains("gemm.mm")
        );
        assert_eq!(lengths_in(capture, &folder), [1, 2]);
    }

    #[test]
    fn a_call_that_is_declined_is_left_out_of_captures_and_graphs() {
        let folder = testing::exclusive();
        let capture = crate::shape_capture(folder.path().join("shapes.json"));
        let run = |seq_len, outcome: Result<()>| {
            _ = unless_declined(|| {
                decode(seq_len);
                outcome
            })
        };
        let three = |first| {
            run(first, Err(Error::unsupported("declined")));
            run(first + 1, Ok(()));
            run(first + 2, Err(Error::invalid("failed")));
        };
        let (graph, ()) = HeldCalls::of_graph(|| three(10));
        three(0);
        graph.record();
        assert_eq!(lengths_in(capture, &folder), [1, 2, 11, 12]);
    }

    #[test]
    fn a_declined_call_takes_only_its_own_inner_calls_with_it() {
        let folder = testing::exclusive();
        let capture = crate::shape_capture(folder.path().join("shapes.json"));
        let run = |seq_len, inner: &dyn Fn(), is_declined: bool| {
            _ = unless_declined(|| {
                decode(seq_len);
                inner();
                if is_declined {
                    Err(Error::unsupported("declined"))
                } else {
                    Ok(())
                }
            })
        };
        run(
            1,
            &|| {
                [(2, true), (3, false)]
                    .into_iter()
                    .for_each(|(len, declines)| run(len, &|| (), declines))
            },
            false,
        );
        run(4, &|| run(5, &|| (), false), true);
        _ = std::panic::catch_unwind(|| run(6, &|| std::panic::resume_unwind(Box::new(())), false));
        decode(7);
        assert_eq!(lengths_in(capture, &folder), [1, 3, 6, 7]);
    }
}
