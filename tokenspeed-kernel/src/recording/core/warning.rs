//! Telling the user what went wrong, without disturbing the program.

use std::{fmt::Display, io::Write, sync::Once};

/// Unlike `eprintln!`, it cannot panic.
pub fn warn(message: impl Display) {
    let line = format!("tokenspeed-kernel: warning: {message}\n");
    let _ = std::io::stderr().write_all(line.as_bytes());
}

/// Says once per process that the guard of `what` was dropped before one that was opened after it.
#[cold]
pub fn warn_of_guard_order(what: impl Display) {
    static WARNED: Once = Once::new();
    WARNED.call_once(|| {
        warn(format_args!(
            "{what} closed before one that opened inside it, so calls may be counted under the wrong one. \
             In async code, do not hold a guard across an await: use `future.in_scope(name)` from \
             `tokenspeed_kernel::FutureScope`, or put the attribute on the async fn. \
             Elsewhere, drop guards in the reverse order of opening"
        ));
    });
}
