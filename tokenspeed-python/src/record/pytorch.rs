//! PyTorch's operators as scopes, through the `RecordFunction` callbacks that torch.profiler uses too.
//!
//! They come on every thread, for custom operators and from compiled code, and change nothing that runs.

use std::{
    cell::RefCell,
    ffi::{CStr, c_void},
    panic::{AssertUnwindSafe, catch_unwind},
    ptr,
    sync::OnceLock,
};

use rustc_hash::FxHashMap;
use tokenspeed_bench::__private::may_be_op;
use tokenspeed_kernel::{
    __private::record::{self, OperatorCall, OperatorTiming},
    Scope,
};

use super::inputs::{self, Layout, Reader};

/// The address of an `at::RecordFunction`.
type Record = *const u8;
/// A `std::unique_ptr` that the callback returns. On x86-64 the caller passes its address first.
type Context = *mut *mut c_void;

/// Positions in `at::RecordScope`.
const OPERATORS: usize = 0;
const USERS_SCOPES: usize = 7;
const SCOPES: usize = 10;

/// `at::RecordFunctionCallback`.
#[repr(C)]
pub struct Callback {
    start: unsafe extern "C" fn(Context, Record) -> Context,
    end: extern "C" fn(Record, *mut c_void),
    sampling_probability: f64,
    scopes: [bool; SCOPES],
    needs_inputs: bool,
    needs_outputs: bool,
    needs_ids: bool,
}

static LAYOUT: OnceLock<Layout> = OnceLock::new();

thread_local! {
    static THREAD: RefCell<Thread> = RefCell::default();
}

#[derive(Default)]
struct Thread {
    /// The outermost first.
    running: Vec<Running>,
    /// The keys of the running operators, one after another. Each is an index into `operators`, then the inputs.
    words: Vec<u64>,
    operators: Vec<Operator>,
    operators_by_name: FxHashMap<Box<[u8]>, usize>,
}

struct Operator {
    name: String,
    may_be_op: bool,
}

/// An operator, or a scope of the user's, that has started.
struct Running {
    record: Record,
    /// Where its key starts and ends in `words`. A user's scope has an empty one.
    key_start: usize,
    key_end: usize,
    /// How many scopes were open at its start.
    depth: usize,
    /// `None` while it waits for a launch.
    scope: Option<Scope>,
}

/// # Safety
/// `layout` must be true of this process's PyTorch.
pub unsafe fn watch(layout: Layout) {
    if LAYOUT.set(layout).is_err() {
        return;
    }
    record::call_before_launches(|| with_thread(|thread, _| thread.open_waiting()));
    let callback = |start, scope: usize| Callback {
        start,
        end,
        sampling_probability: 1.0,
        scopes: std::array::from_fn(|position| position == scope),
        needs_inputs: scope == OPERATORS,
        needs_outputs: false,
        needs_ids: false,
    };
    // SAFETY: the caller vouches for the function, and this library is never unloaded.
    unsafe {
        (layout.add_global_callback)(callback(start_operator, OPERATORS));
        (layout.add_global_callback)(callback(start_users_scope, USERS_SCOPES));
    }
}

/// It does nothing late in a thread's exit. A panic must not unwind into PyTorch.
fn with_thread(use_it: impl FnOnce(&mut Thread, &Layout)) {
    let _ = catch_unwind(AssertUnwindSafe(|| {
        THREAD.try_with(|thread| {
            if let (Ok(mut thread), Some(layout)) = (thread.try_borrow_mut(), LAYOUT.get()) {
                use_it(&mut thread, layout);
            }
        })
    }));
}

unsafe extern "C" fn start_operator(context: Context, record: Record) -> Context {
    // SAFETY: PyTorch passes room for the result, and the record that is starting.
    unsafe {
        with_thread(|thread, layout| thread.start_operator(layout, record));
        context.write(ptr::null_mut());
    }
    context
}

unsafe extern "C" fn start_users_scope(context: Context, record: Record) -> Context {
    // SAFETY: as above.
    unsafe {
        with_thread(|thread, layout| thread.start_users_scope(layout, record));
        context.write(ptr::null_mut());
    }
    context
}

extern "C" fn end(record: Record, _context: *mut c_void) {
    with_thread(|thread, _| thread.end(record));
}

/// `None` for a record that may end on another thread, as a collective's does.
///
/// # Safety
/// `record` must be live, and outlive the name.
unsafe fn name_of<'a>(layout: &Layout, record: Record) -> Option<&'a [u8]> {
    // SAFETY: the caller vouches for the record, whose name is a C string.
    unsafe {
        (!(layout.is_async)(record)).then(|| CStr::from_ptr((layout.name)(record)).to_bytes())
    }
}

impl Thread {
    /// `None` for what PyTorch records besides operators, such as `TorchDynamo Cache Lookup`.
    fn operator_named(&mut self, name: &[u8]) -> Option<usize> {
        if let Some(&known) = self.operators_by_name.get(name) {
            return Some(known);
        }
        let text = str::from_utf8(name).ok()?;
        if text.contains(' ') || !text.contains("::") {
            return None;
        }
        let index = self.operators.len();
        self.operators.push(Operator {
            name: text.into(),
            may_be_op: may_be_op(text),
        });
        self.operators_by_name.insert(name.into(), index);
        Some(index)
    }

    /// # Safety
    /// `record` must be that of a start callback that is running.
    unsafe fn start_operator(&mut self, layout: &Layout, record: Record) {
        // SAFETY: the caller vouches for the record.
        let name = unsafe { name_of(layout, record) };
        let Some(operator) = name.and_then(|name| self.operator_named(name)) else {
            return;
        };
        let key_start = self.words.len();
        self.words.push(operator as u64);
        let mut reader = Reader::new(layout, &mut self.words);
        // SAFETY: as above.
        unsafe { reader.read(record, self.operators[operator].may_be_op) };

        // If a stand-in leads to any work, an operator on real tensors does it.
        let timing = match reader.has_stand_in {
            true => OperatorTiming::Never,
            false => record::operator_timing(reader.uses_gpu),
        };
        if timing == OperatorTiming::Never || self.repeats_innermost(key_start) {
            return self.words.truncate(key_start);
        }
        self.running.push(Running {
            record,
            key_start,
            key_end: self.words.len(),
            depth: record::scope_depth(),
            scope: None,
        });
        if timing == OperatorTiming::AtOnce {
            self.open(self.running.len() - 1);
        }
    }

    /// Whether the key from `key_start` on is that of the innermost operator. A dispatch mode makes
    /// each call a second time, and compiled code runs under one at first.
    fn repeats_innermost(&self, key_start: usize) -> bool {
        let key = &self.words[key_start..];
        let innermost = self.running.last();
        innermost.is_some_and(|it| self.words[it.key_start..it.key_end] == *key)
    }

    /// # Safety
    /// `record` must be live.
    unsafe fn start_users_scope(&mut self, layout: &Layout, record: Record) {
        // SAFETY: the caller vouches for the record.
        let Some(name) = (unsafe { name_of(layout, record) }) else {
            return;
        };
        let name = String::from_utf8_lossy(name);
        self.running.push(Running {
            record,
            key_start: self.words.len(),
            key_end: self.words.len(),
            depth: 0,
            scope: Some(tokenspeed_kernel::scope(&name)),
        });
    }

    fn open(&mut self, position: usize) {
        let running = &mut self.running[position];
        let key = &self.words[running.key_start..running.key_end];
        let operator = &self.operators[key[0] as usize];
        running.scope = Some(record::operator_scope(OperatorCall {
            name: &operator.name,
            key,
            describe: &|| inputs::text(&key[1..]),
            may_be_op: operator.may_be_op,
        }));
    }

    /// Opens the scopes of the operators that are launching work now. One that has a scope open inside it
    /// would close out of order, so it goes on waiting.
    fn open_waiting(&mut self) {
        let depth = record::scope_depth();
        let is_next = |running: &&Running| running.scope.is_none() && running.depth == depth;
        let count = self.running.iter().rev().take_while(is_next).count();
        for position in self.running.len() - count..self.running.len() {
            self.open(position);
        }
    }

    fn end(&mut self, record: Record) {
        let is_ending = |running: &Running| running.record == record;
        if let Some(position) = self.running.iter().rposition(is_ending) {
            self.running.remove(position);
            let last_key_end = self.running.last().map_or(0, |last| last.key_end);
            self.words.truncate(last_key_end);
        }
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        // The innermost scope closes first.
        while self.running.pop().is_some() {}
    }
}
