//! Annotated calls that reach shape capture later: at each replay of a graph, or once a kernel has not declined.

use super::{capture, lane, switches};
use crate::{
    Error, Result, Value,
    call::{Call, Site},
};

pub struct HeldCalls(Vec<(&'static Site, Call)>);

/// While it lives, this thread's calls are held. If it is dropped, they go on to the holder before it, or to the capture.
struct Holding {
    outer: Option<HeldCalls>,
}

impl Holding {
    fn start() -> Self {
        Self { outer: lane::with_own(|lane| lane.held.replace(HeldCalls(Vec::new()))) }
    }

    /// The calls so far, which then go nowhere else.
    fn take(&self) -> HeldCalls {
        HeldCalls(lane::with_own(|lane| lane.held.as_mut().map(|held| std::mem::take(&mut held.0)).unwrap_or_default()))
    }
}

impl Drop for Holding {
    fn drop(&mut self) {
        let mut calls = self.take();
        match &mut self.outer {
            Some(outer) => outer.0.append(&mut calls.0),
            None => calls.record(),
        }
        lane::with_own(|lane| lane.held = self.outer.take());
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

    pub(super) fn push(&mut self, site: &'static Site, call: &Call) {
        self.0.push((site, call.clone()));
    }

    pub(super) fn set(&mut self, op: &str, key: &'static str, value: Value) -> Result<()> {
        let has_key = |(site, call): &&mut (&Site, Call)| {
            op.split_once('.') == Some((site.family, site.mode)) && call.shape.get(key).is_some()
        };
        match self.0.iter_mut().filter(has_key).map(|(_, call)| call.shape.set(key, value)).count() {
            0 => Err(Error::invalid(format!("the graph has no call of {op} with the key {key:?}"))),
            _ => Ok(()),
        }
    }

    pub(super) fn record(&self) {
        if switches::current() & switches::CAPTURE == 0 {
            return;
        }
        lane::with_own(|lane| {
            for (site, call) in &self.0 {
                let signature = lane.signatures.of_call(site, call, &mut lane.numbers);
                capture::record(lane, signature);
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{kernel, recording::testing};

    #[kernel(family = "attention", mode = "decode")]
    fn decode(_seq_len: usize) {}

    fn lengths_in(capture: crate::ShapeCaptureGuard, folder: &testing::Exclusive) -> Vec<serde_json::Value> {
        drop(capture);
        let records = testing::read_json(&folder.path().join("shapes.json"));
        records.as_array().unwrap().iter().map(|record| record["shape_params"]["seq_len"].clone()).collect()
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
        assert!(calls.set("gemm.mm", "seq_len", 2.into()).unwrap_err().to_string().contains("gemm.mm"));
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
}
