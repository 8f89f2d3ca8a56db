//! Scopes in async code, on an executor that polls in an order that the test chooses.

use std::{
    error::Error,
    fmt::Display,
    pin::{Pin, pin},
    task::{Context, Poll, Waker},
    time::Duration,
};

use serde_json::Value;
use tokenspeed_kernel::{
    Data, FutureScope, current_scope, kernel, nvtx_range, scope, shape_capture,
};

use crate::{Turn, call, list, read, total};

/// Is pending once.
async fn yield_now() {
    let mut has_yielded = false;
    let poll = |_: &mut Context| match std::mem::replace(&mut has_yielded, true) {
        true => Poll::Ready(()),
        false => Poll::Pending,
    };
    std::future::poll_fn(poll).await;
}

fn poll_once<F: Future + ?Sized>(future: Pin<&mut F>) -> Poll<F::Output> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

fn block_on<F: Future>(future: F) -> F::Output {
    let mut future = pin!(future);
    loop {
        if let Poll::Ready(output) = poll_once(future.as_mut()) {
            return output;
        }
    }
}

/// Polls each in turn, on this thread.
fn interleave<F: Future>(futures: impl IntoIterator<Item = F>) {
    let mut futures: Vec<_> = futures.into_iter().map(Box::pin).collect();
    while !futures.is_empty() {
        futures.retain_mut(|future| poll_once(future.as_mut()).is_pending());
    }
}

/// Each frame that has calls, as its path and their count.
fn calls(tree: &Value) -> Vec<String> {
    fn add(frame: &Value, outer: &str, lines: &mut Vec<String>) {
        for child in list(&frame["children"]) {
            let path = format!("{outer}/{}", child["frame"]["name"].as_str().unwrap());
            if let Some(count @ 1..) = child["metrics"]["count"].as_u64() {
                lines.push(format!("{path} x{count}"));
            }
            add(child, &path, lines);
        }
    }
    let mut lines = Vec::new();
    add(&tree[0], "", &mut lines);
    lines.sort();
    lines
}

async fn two_steps(n: i64) {
    call(n);
    yield_now().await;
    call(n);
}

#[kernel(family = "test", mode = "wait")]
async fn waits(n: i64) -> i64 {
    two_steps(n).await;
    n
}

#[test]
fn two_requests_on_one_thread_each_have_their_own_calls() {
    let requests = || [("a", 1), ("b", 2)].map(|(name, n)| waits(n).in_scope(name));
    let tree = Turn::take().profile(Data::Tree, || interleave(requests()));
    assert_eq!(
        calls(&tree),
        [
            "/a x1",
            "/a/test.wait[waits]/<n=1> x1",
            "/a/test.wait[waits]/<n=1>/test.call[call]/<fp16: n=1> x2",
            "/b x1",
            "/b/test.wait[waits]/<n=2> x1",
            "/b/test.wait[waits]/<n=2>/test.call[call]/<fp16: n=2> x2",
        ]
    );
}

#[test]
fn a_guard_that_a_scoped_future_holds_waits_with_it() {
    let request = |n| async move {
        let _step = scope("step");
        two_steps(n).await;
    };
    let work = || interleave([request(1).in_scope("a"), request(2).in_scope("b")]);
    assert_eq!(
        calls(&Turn::take().profile(Data::Tree, work)),
        [
            "/a x1",
            "/a/step x1",
            "/a/step/test.call[call]/<fp16: n=1> x2",
            "/b x1",
            "/b/step x1",
            "/b/step/test.call[call]/<fp16: n=2> x2",
        ]
    );
}

#[test]
fn a_future_keeps_its_scope_on_another_thread_and_inside_another_scope() {
    let tree = Turn::take().profile(Data::Tree, || {
        let server = scope("server");
        let mut request = Box::pin(two_steps(1).in_scope("inner").in_scope("request"));
        let mut helper = Box::pin(two_steps(2).in_current_scope());
        let handle = current_scope();
        drop(server);

        assert!(poll_once(request.as_mut()).is_pending());
        let worker = std::thread::spawn(move || {
            let _worker = scope("worker");
            block_on(request);
            block_on(helper.as_mut());
            handle.run(|| call(3));
        });
        worker.join().unwrap();
    });
    assert_eq!(
        calls(&tree),
        [
            "/server x1",
            "/server/request x1",
            "/server/request/inner x1",
            "/server/request/inner/test.call[call]/<fp16: n=1> x2",
            "/server/test.call[call]/<fp16: n=2> x2",
            "/server/test.call[call]/<fp16: n=3> x1",
            "/worker x1",
        ]
    );
}

#[test]
fn a_cancelled_or_panicking_future_leaves_no_scope_open() {
    struct CallsWhenDropped;
    impl Drop for CallsWhenDropped {
        fn drop(&mut self) {
            call(1);
        }
    }
    let tree = Turn::take().profile(Data::Tree, || {
        let cancelled = async {
            let _step = scope("step");
            let _cleanup = CallsWhenDropped;
            yield_now().await;
        };
        assert!(poll_once(pin!(cancelled.in_scope("cancelled"))).is_pending());
        let panics = async { std::panic::resume_unwind(Box::new(())) };
        let outcome = std::panic::catch_unwind(|| block_on(panics.in_scope("panics")));
        assert!(outcome.is_err());
        drop(async {}.in_scope("never polled"));
        call(2);
    });
    assert_eq!(
        calls(&tree),
        [
            "/cancelled x1",
            "/cancelled/step x1",
            "/cancelled/step/test.call[call]/<fp16: n=1> x1",
            "/panics x1",
            "/test.call[call]/<fp16: n=2> x1",
        ]
    );
}

#[test]
fn a_request_that_began_before_a_profile_counts_in_it() {
    let turn = Turn::take();
    let steps = async {
        two_steps(1).await;
        two_steps(1).await;
    };
    let mut request = pin!(steps.in_scope("request"));
    assert!(poll_once(request.as_mut()).is_pending());
    for count in [2, 1] {
        let tree = turn.profile(Data::Tree, || _ = poll_once(request.as_mut()));
        let inside = format!("/request/test.call[call]/<fp16: n=1> x{count}");
        assert_eq!(calls(&tree), ["/request x1", &inside]);
    }
}

#[test]
fn polls_count_as_one_call_and_waiting_is_not_its_time() {
    const WAIT: Duration = Duration::from_millis(300);
    let turn = Turn::take();
    let work = || {
        let mut request = pin!(waits(1).in_scope_with_metrics("request", &[("tokens", 8.0)]));
        assert!(poll_once(request.as_mut()).is_pending());
        std::thread::sleep(WAIT);
        assert_eq!(poll_once(request), Poll::Ready(1));
    };
    let capture = shape_capture(turn.path("shapes.json"));
    let tree = turn.profile(Data::Tree, work);
    drop(capture);
    assert_eq!(total(&tree[0], "tokens"), 8);
    assert!(u128::from(total(&tree[0], "time (ns)")) < WAIT.as_nanos());
    assert_eq!(list(&read(&turn.path("shapes.json"))).len(), 3);

    let trace = turn.profile(Data::Trace, work);
    let events = list(&trace["traceEvents"]).iter();
    let polls = Vec::from_iter(events.filter(|event| event["name"] == "request"));
    let [first, second] = polls[..] else {
        panic!("{polls:?}")
    };
    assert_eq!(first["args"]["metrics"]["tokens"], 8);
    assert!(first["args"]["calls"].is_null());
    assert!(second["args"]["metrics"].is_null());
    assert_eq!(second["args"]["calls"], 0);
}

struct Engine(String);

impl Engine {
    #[kernel(family = "test", mode = "parse")]
    #[nvtx_range(color = "red")]
    async fn parse(&self, add: u8) -> Result<Box<dyn Display>, Box<dyn Error>> {
        if add == 0 {
            return Err("nothing to add".into());
        }
        yield_now().await;
        Ok(Box::new(self.0.parse::<u8>()? + add))
    }

    #[kernel(family = "test", mode = "borrow", shape(len = self.0.len()))]
    async fn borrow(&self, (_, end): (u8, usize)) -> &str {
        &self.0[..end]
    }

    #[nvtx_range]
    async fn opaque<T: Display>(self, mut value: Option<T>) -> Option<impl Display> {
        value.take()
    }
}

#[async_trait::async_trait]
trait Serve {
    async fn serve(&self, n: i64) -> usize;
}

#[async_trait::async_trait]
impl Serve for Engine {
    #[kernel(family = "test", mode = "serve")]
    #[nvtx_range]
    async fn serve(&self, n: i64) -> usize {
        two_steps(n).await;
        self.0.len()
    }
}

/// The receiver is not `Sync`, so a future that borrowed it would not be `Send`.
#[kernel(family = "test", mode = "receive")]
async fn receive(receiver: std::sync::mpsc::Receiver<u8>) -> bool {
    yield_now().await;
    receiver.try_recv().is_ok()
}

#[test]
fn an_async_fn_keeps_its_signature() {
    fn sendable<F: Future + Send>(future: F) -> F {
        future
    }
    let engine = Engine("40".into());
    let tree = Turn::take().profile(Data::Tree, || {
        assert_eq!(block_on(engine.parse(2)).unwrap().to_string(), "42");
        assert!(block_on(engine.parse(0)).is_err());
        assert_eq!(block_on(engine.borrow((0, 1))), "4");
        assert_eq!(block_on(engine.serve(5)), 2);
        assert!(!block_on(sendable(receive(std::sync::mpsc::channel().1))));
        assert_eq!(block_on(engine.opaque(Some(7))).unwrap().to_string(), "7");
    });
    assert_eq!(
        calls(&tree),
        [
            "/test.borrow[borrow]/<len=2> x1",
            "/test.parse[parse]/<add=0> x1",
            "/test.parse[parse]/<add=2> x1",
            "/test.receive[receive]/<no shape> x1",
            "/test.serve[serve]/<n=5> x1",
            "/test.serve[serve]/<n=5>/test.call[call]/<fp16: n=5> x2",
        ]
    );
}
