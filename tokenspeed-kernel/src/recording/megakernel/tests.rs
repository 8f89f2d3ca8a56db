use std::{cell::Cell, num::NonZeroUsize};

use serde_json::{Value, json};

use super::{Action::*, *};
use crate::{
    Device, Error, Result,
    recording::testing::{exclusive, read_json},
};

const LANES: Lanes = Lanes::new("toy", &["load", "multiply"], 2, 4);

fn launch(records: u32) {
    let mut call = prepare_call(&Device::cpu(), &LANES, "forward");
    for mut tracer in call.tracers() {
        (0..records).for_each(|task| {
            if task == 0 {
                tracer.begin_wait(1, 5, task)
            } else {
                tracer.begin(1, 5, task)
            }
        });
    }
    call.complete();
}

/// Pending and pooled.
fn buffers() -> (usize, usize) {
    session::with_active(|session| {
        Ok((
            session.completed.len(),
            session.pool.values().map(Vec::len).sum(),
        ))
    })
    .unwrap()
}

fn keys(object: &Value) -> Vec<&str> {
    object
        .as_object()
        .unwrap()
        .keys()
        .map(String::as_str)
        .collect()
}

/// Launches once in each step, and ends during the last. Returns each window's steps.
fn windows_of(actions: &[Action]) -> Vec<Vec<u64>> {
    let mut windows = Vec::new();
    let note = |trace: &Trace| {
        assert_eq!(trace.window_index(), windows.len() as u64);
        windows.push(
            trace
                .invocations()
                .iter()
                .map(|invocation| invocation.step)
                .collect(),
        );
        Ok(())
    };
    let options = mega_kernel_profile()
        .schedule(|step| actions[step as usize])
        .on_trace_ready(note);
    let work = |profiler: &mut Profiler<'_>| {
        actions.iter().zip(0..).try_for_each(|(&action, step)| {
            if step > 0 {
                profiler.step()?;
            }
            assert_eq!(
                (profiler.step_num(), profiler.current_action()),
                (step, action)
            );
            assert_eq!(
                prepare_call(&Device::cpu(), &LANES, "").is_traced(),
                action != None
            );
            launch(1);
            Ok::<_, Error>(())
        })
    };
    options.run(work).unwrap();
    windows
}

#[test]
fn the_schedule_is_that_of_torch_profiler() {
    let actions = |schedule: &dyn Fn(u64) -> Action| Vec::from_iter((0..11).map(schedule));
    let cycle = [None, Warmup, Record, RecordAndSave];
    assert_eq!(
        actions(&schedule(1, 1, 2, 2, 2).unwrap()),
        [&[None; 2][..], &cycle, &cycle, &[None]].concat()
    );
    assert_eq!(
        actions(&schedule(0, 0, 1, 0, 0).unwrap()),
        [RecordAndSave; 11]
    );
    assert!(schedule(1, 1, 0, 0, 0).is_err() && schedule(u64::MAX, 0, 1, 0, 0).is_err());
}

#[test]
fn every_transition_keeps_or_discards_its_steps() {
    let _turn = exclusive();
    let expected: [[&[&[u64]]; 4]; 4] = [
        [&[], &[], &[&[1]], &[&[1]]],
        [&[], &[], &[&[1]], &[&[1]]],
        [&[&[0]], &[&[0]], &[&[0, 1]], &[&[0, 1]]],
        [&[&[0]], &[&[0]], &[&[0], &[1]], &[&[0], &[1]]],
    ];
    let actions = [None, Warmup, Record, RecordAndSave];
    for (first, expected) in actions.into_iter().zip(expected) {
        for (second, expected) in actions.into_iter().zip(expected) {
            assert_eq!(
                windows_of(&[first, second]),
                expected,
                "{first:?} then {second:?}"
            );
        }
    }
}

#[test]
fn the_trace_has_the_documented_layout() {
    let folder = exclusive();
    let path = folder.path().join("new/t.json");
    let work =
        |profiler: &mut Profiler<'_>| (0..2).try_for_each(|_| (launch(2), profiler.step()).1);
    mega_kernel_profile()
        .detailed_task_names(true)
        .run(work)
        .unwrap()
        .export_chrome_trace(&path)
        .unwrap();
    let trace = read_json(&path);
    let (about, events) = (
        &trace["megaKernelCycleTrace"],
        trace["traceEvents"].as_array().unwrap(),
    );
    assert_eq!(keys(&trace), ["megaKernelCycleTrace", "traceEvents"]);
    let invocation = |id: usize| {
        json!({
            "invocationId": id, "step": id, "direction": "forward", "kernelName": "toy", "rank": 0, "deviceId": -1,
            "anchorCycle": about["invocations"][id]["anchorCycle"].as_u64().unwrap(), "recordCount": 4, "droppedRecordCount": 0,
            "workerCapacities": [4, 4], "profileBufferBytes": 480,
        })
    };
    let expected = json!({
        "schemaVersion": 1, "windowIndex": 0, "anchorCycle": invocation(0)["anchorCycle"], "cycleFrequencyMHz": 1000,
        "invocationCount": 2, "recordCount": 8, "droppedRecordCount": 0, "detailedTaskNames": true,
        "invocations": [invocation(0), invocation(1)], "warnings": [],
    });
    assert_eq!(*about, expected);
    let (metadata, durations) = events.split_at(3);
    assert!(
        metadata.iter().all(|event| event["ph"] == "M")
            && durations.iter().all(|event| event["ph"] == "X")
    );
    assert!(
        durations.len() == 8
            && durations.is_sorted_by_key(|event| event["ts"].as_f64())
            && durations[0]["ts"] == 0.0
    );
    let [first, second] = [0, 1].map(|id| invocation(id)["anchorCycle"].as_u64().unwrap());
    assert_eq!(durations[4]["ts"], (second - first) as f64 / 1e3);
    assert_eq!(
        (&durations[4]["name"], &durations[4]["cat"]),
        (
            &json!("wait for multiply (owner 5, task 0)"),
            &json!("wait")
        )
    );
    let args = json!({"task_type": "multiply", "owner": 5, "task": 0, "invocation_id": 1, "step": 1, "direction": "forward"});
    assert_eq!(durations[4]["args"], args);
}

#[test]
fn an_export_needs_a_finished_window_which_may_be_empty() {
    let folder = exclusive();
    let (path, mut profiler) = (
        folder.path().join("t.json"),
        mega_kernel_profile()
            .schedule(|_| RecordAndSave)
            .start()
            .unwrap(),
    );
    assert!(
        profiler
            .export_chrome_trace(&path)
            .unwrap_err()
            .to_string()
            .starts_with("no window has finished")
    );
    profiler.step().unwrap();
    assert!(profiler.export_chrome_trace(folder.path()).is_err());
    profiler
        .finish()
        .unwrap()
        .export_chrome_trace(&path)
        .unwrap();
    let about = json!({
        "schemaVersion": 1, "windowIndex": 0, "invocationCount": 0, "recordCount": 0, "droppedRecordCount": 0,
        "detailedTaskNames": false, "invocations": [], "warnings": [],
    });
    assert_eq!(
        read_json(&path),
        json!({"traceEvents": [], "megaKernelCycleTrace": about})
    );
    assert!(
        mega_kernel_profile()
            .start()
            .unwrap()
            .finish()
            .unwrap()
            .trace()
            .is_err()
    );
}

#[test]
fn seven_records_too_many_are_counted_and_write_nothing() {
    let _turn = exclusive();
    let profiler = mega_kernel_profile().start().unwrap();
    let mut call = prepare_call(&Device::cpu(), &LANES, "");
    for (mut tracer, records) in call.tracers().into_iter().zip([4, 4 + 7]) {
        (0..records).for_each(|task| tracer.begin(0, 0, task));
    }
    call.complete();
    let finished = profiler.finish().unwrap();
    assert_eq!(
        finished.trace().unwrap().warnings(),
        ["Device dropped 7 cycle trace records"]
    );
    let invocation = &finished.trace().unwrap().invocations()[0];
    assert_eq!(
        Vec::from_iter(invocation.records.iter().map(|record| record.task)),
        [0, 1, 2, 3, 0, 1, 2, 3]
    );
    assert!(!invocation.is_guard_damaged);
}

#[test]
fn buffers_are_drained_at_the_limit_and_reused_zeroed() {
    let _turn = exclusive();
    let options = mega_kernel_profile().max_pending_calls(NonZeroUsize::new(2).unwrap());
    let mut profiler = options
        .schedule(|step| if step == 0 { Warmup } else { Record })
        .start()
        .unwrap();
    for _ in 0..2 {
        assert_eq!(
            [4, 4, 4].map(|records| (launch(records), buffers().0).1),
            [1, 2, 1]
        );
        profiler.step().unwrap();
    }
    prepare_call(&Device::cpu(), &LANES, "writes nothing").complete();
    assert_eq!(buffers(), (2, 0));
    let finished = profiler.finish().unwrap();
    let invocations = finished.trace().unwrap().invocations().iter();
    assert_eq!(
        Vec::from_iter(invocations.map(|one| (one.id, one.records.len()))),
        [(3, 8), (4, 8), (5, 8), (6, 0)]
    );
}

#[test]
fn an_unfinished_call_holds_up_the_window_until_it_is_cancelled() {
    let _turn = exclusive();
    let mut profiler = mega_kernel_profile()
        .schedule(|_| RecordAndSave)
        .start()
        .unwrap();
    launch(1);
    let call = prepare_call(&Device::cpu(), &LANES, "");
    assert_eq!(
        profiler.step().unwrap_err().to_string(),
        "1 traced launches are neither completed nor cancelled"
    );
    call.cancel();
    profiler.step().unwrap();
    assert_eq!((profiler.step_num(), buffers()), (1, (0, 1)));

    let late = prepare_call(&Device::cpu(), &LANES, "");
    assert!(profiler.finish().is_err());
    let next = mega_kernel_profile().start().unwrap();
    late.complete();
    assert!(next.finish().unwrap().trace().is_err());
}

#[test]
fn an_error_or_a_panic_discards_the_window_and_frees_the_process() {
    let _turn = exclusive();
    let windows = Cell::new(0);
    let count = |_: &Trace| {
        windows.set(windows.get() + 1);
        Ok(())
    };
    let options = || mega_kernel_profile().on_trace_ready(count);
    let failing = |_: &mut Profiler<'_>| -> Result<()> {
        launch(1);
        mega_kernel_profile().start().map(drop)
    };
    assert!(
        options()
            .run(failing)
            .unwrap_err()
            .to_string()
            .contains("already active")
    );
    let panicking = || options().run(|_| -> Result<()> { panic!("{:?}", launch(1)) });
    assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(panicking)).is_err());
    assert!(windows.get() == 0 && !prepare_call(&Device::cpu(), &LANES, "").is_traced());
    options()
        .run(|profiler| (launch(1), profiler.step()).1)
        .unwrap();
    assert_eq!(windows.get(), 1);
}

#[test]
fn a_failing_callback_or_allocation_is_the_steps_error_and_loses_nothing() {
    let folder = exclusive();
    let options = mega_kernel_profile()
        .schedule(|_| RecordAndSave)
        .on_trace_ready(|_| Err(Error::invalid("mine")));
    let mut profiler = options.start().unwrap();
    launch(1);
    assert!(
        !prepare_call(
            &Device::cpu(),
            &Lanes::new("huge", &[], u32::MAX, 1 << 24),
            ""
        )
        .is_traced()
    );
    assert!(matches!(profiler.step(), Err(Error::OutOfMemory { .. })));
    assert_eq!(profiler.step().unwrap_err().to_string(), "mine");
    profiler
        .export_chrome_trace(folder.path().join("t.json"))
        .unwrap();
    assert_eq!(
        read_json(&folder.path().join("t.json"))["megaKernelCycleTrace"]["recordCount"],
        2
    );
}

#[test]
fn each_lanes_own_clock_is_put_on_the_common_one() {
    let times = |first_cycle: u64, per_ns: u64, begin: [u64; 2]| {
        let at =
            |[cycle_ns, timer_ns]: [u64; 2]| [first_cycle + per_ns * cycle_ns, 1000 + timer_ns];
        let mut records = Vec::new();
        lane::read(
            &[
                [at([0, 0]), at([960, 960]), [1, 32]],
                [at(begin), at([500, 480]), [0, 0]],
            ],
            0,
            7,
            &mut records,
        );
        (records[0].start_ns, records[0].end_ns)
    };
    assert_eq!(
        [times(5, 2, [100, 96]), times(1 << 40, 3, [100, 96])],
        [(1107, 1507); 2]
    );
    // The clock ran fast for a while, and the timer knows better.
    assert_eq!(times(5, 2, [300, 96]), (1135, 1507));
}

#[test]
fn damaged_lanes_never_panic() {
    let mut state = 1u64;
    let mut word = || {
        state = state
            .wrapping_mul(6364136223846793005)
            .wrapping_add(1442695040888963407);
        [0, 2, u64::MAX, state, state >> 40][(state >> 33) as usize % 5]
    };
    for _ in 0..10_000 {
        let (lane, mut records) = (
            [(); 3].map(|()| [(); 3].map(|()| [word(), word()])),
            Vec::new(),
        );
        let dropped = lane::read(&lane, 0, word() as i64, &mut records);
        assert!(
            records.len() as u64 + dropped == lane[0][2][0]
                && records
                    .iter()
                    .all(|record| record.start_ns <= record.end_ns)
        );
    }
}
