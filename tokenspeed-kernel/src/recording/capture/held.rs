//! Annotated calls that reach shape capture later: at each replay of a graph, or once a kernel has not declined.

use super::threads;
use crate::{
    Error, Result,
    recording::core::{
        owned_call::{OwnedCall, ShapeValue},
        switches,
    },
};

/// While it lives, this thread's calls are held. If it is dropped, they go on to the holder before it, or to the capture.
///
/// A child that is forked meanwhile starts with no calls and no holders.
pub struct Holding {
    first_call: usize,
}

impl Holding {
    pub fn start() -> Self {
        threads::with_own(|thread| {
            thread.holders += 1;
            Self {
                first_call: thread.held.len(),
            }
        })
    }

    /// The calls so far, which then go nowhere else.
    pub fn take(&self) -> Vec<OwnedCall> {
        threads::with_own(|thread| {
            let first_call = self.first_call.min(thread.held.len());
            thread.held.drain(first_call..).collect()
        })
    }
}

impl Drop for Holding {
    fn drop(&mut self) {
        threads::with_own(|thread| {
            thread.holders = thread.holders.saturating_sub(1);
            if thread.holders > 0 {
                return;
            }
            // The list keeps its room, which spares the next call an allocation.
            let mut held = std::mem::take(&mut thread.held);
            for call in held.drain(..) {
                thread.record(call.signature, &call.numbers);
            }
            thread.held = held;
        });
    }
}

/// The calls that were captured into a graph.
pub struct GraphCalls(Vec<OwnedCall>);

impl GraphCalls {
    /// Runs `work`, and keeps the calls that this thread makes in it out of shape capture.
    pub fn of<R>(work: impl FnOnce() -> R) -> (Self, R) {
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
        (Self(in_graph.0.take()), outcome)
    }

    pub fn set(&mut self, value: &ShapeValue) -> Result<()> {
        let mut has_such_call = false;
        for call in &mut self.0 {
            has_such_call |= call.set(value);
        }
        if has_such_call {
            return Ok(());
        }
        let ShapeValue { op, key, .. } = value;
        Err(Error::invalid(format!(
            "the graph has no call of {op} with the key {key:?}"
        )))
    }

    /// Counts one replay, if a capture is on.
    pub fn record(&self) {
        if switches::get() & switches::CAPTURE == 0 {
            return;
        }
        threads::with_own(|thread| {
            for call in &self.0 {
                thread.record(call.signature, &call.numbers);
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        kernel,
        recording::{testing, unless_declined},
    };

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
        let (mut calls, ()) = GraphCalls::of(|| decode(1));
        let capture = crate::shape_capture(folder.path().join("shapes.json"));
        let (_never_replayed, ()) = GraphCalls::of(|| decode(99));
        let length_in = |op: &str| ShapeValue {
            op: op.into(),
            key: "seq_len",
            value: 2.into(),
        };
        calls.record();
        calls.set(&length_in("attention.decode")).unwrap();
        calls.record();
        assert!(
            calls
                .set(&length_in("gemm.mm"))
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
        let (graph, ()) = GraphCalls::of(|| three(10));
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
