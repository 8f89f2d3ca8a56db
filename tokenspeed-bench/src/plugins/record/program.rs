//! Running a program so that its caller can take this process for it.

use std::{
    ffi::OsString,
    io,
    os::unix::process::{CommandExt, ExitStatusExt},
    process::{self, Child, Command, ExitStatus, Stdio},
    ptr, thread,
    time::{Duration, Instant},
};

use libc::c_int;
use tokenspeed_kernel::__private::record::{change_mask, set_of};

use crate::terminal;

const FORWARDED: [c_int; 7] = [
    libc::SIGHUP,
    libc::SIGINT,
    libc::SIGQUIT,
    libc::SIGTERM,
    libc::SIGUSR1,
    libc::SIGUSR2,
    libc::SIGALRM,
];

/// How long the witness may take to die of a signal.
const WITNESS_PATIENCE: Duration = Duration::from_millis(100);

/// A shell's exit statuses.
const NOT_FOUND: i32 = 127;
const NOT_EXECUTABLE: i32 = 126;
const SIGNAL_BASE: i32 = 128;

#[derive(Clone, Copy)]
pub enum End {
    NotStarted(i32),
    Ended(ExitStatus),
}

impl End {
    /// Ends this process in the same way.
    pub fn repeat(self) -> ! {
        let status = match self {
            Self::NotStarted(code) => process::exit(code),
            Self::Ended(status) => status,
        };
        let Some(signal) = status.signal() else {
            process::exit(status.code().unwrap_or(1));
        };
        // Ours would replace the program's.
        forbid_core_dumps();
        set_default_action(signal);
        change_mask(libc::SIG_UNBLOCK, &set_of(&[signal]));
        // SAFETY: no preconditions.
        unsafe { libc::raise(signal) };
        // A container's first process ignores it.
        process::exit(SIGNAL_BASE + signal)
    }
}

pub struct Program {
    state: Result<Child, End>,
    /// It is in our process group, and dies of any signal that is sent to the whole group, as Ctrl-C is.
    /// The program has such a signal already, and might take a second one for an order to quit at once.
    witness: Option<Child>,
}

impl Program {
    /// From now on, this thread takes the forwarded signals only in [`attend`](Self::attend).
    pub fn start(words: &[OsString], variables: Vec<(&str, OsString)>) -> Self {
        let mask = change_mask(libc::SIG_BLOCK, &set_of(&FORWARDED));
        // If it were ignored, the exit status would be lost.
        set_default_action(libc::SIGCHLD);
        let witness = start_witness();

        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).envs(variables);
        let prepare = move || {
            // Python ignores it for itself.
            set_default_action(libc::SIGXFSZ);
            change_mask(libc::SIG_SETMASK, &mask);
            // SAFETY: no preconditions. SIGKILL is the one signal that cannot be forwarded.
            unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) };
            Ok(())
        };
        // SAFETY: it calls only functions that are async-signal-safe.
        let child = unsafe { command.pre_exec(prepare) }.spawn();
        let state = child.map_err(|error| {
            let name = words[0].display();
            terminal::remark("error", format!("cannot run {name}: {error}"));
            End::NotStarted(match error.kind() {
                io::ErrorKind::NotFound => NOT_FOUND,
                _ => NOT_EXECUTABLE,
            })
        });
        Self { state, witness }
    }

    pub fn end(&mut self) -> Option<End> {
        match &mut self.state {
            Ok(child) => child.try_wait().ok().flatten().map(End::Ended),
            Err(end) => Some(*end),
        }
    }

    /// Waits that long for a signal, and passes it on.
    pub fn attend(&mut self, time: Duration) {
        let timeout = libc::timespec {
            tv_sec: time.as_secs() as _,
            tv_nsec: time.subsec_nanos().into(),
        };
        // SAFETY: the set and the time are live.
        let signal = unsafe { libc::sigtimedwait(&set_of(&FORWARDED), ptr::null_mut(), &timeout) };
        if signal < 0 {
            return;
        }
        let was_for_group = self.has_witness_died();
        if let (None, Ok(child)) = (self.end(), &self.state) {
            let pid = child.id() as libc::pid_t;
            // SAFETY: the child has not been waited for, so the id is still its own.
            unsafe {
                if !was_for_group || libc::getpgid(pid) != libc::getpgrp() {
                    libc::kill(pid, signal);
                }
            }
        }
    }

    /// If it has, there is a new one.
    fn has_witness_died(&mut self) -> bool {
        let waiting = Instant::now();
        while let Some(witness) = &mut self.witness
            && waiting.elapsed() < WITNESS_PATIENCE
        {
            if let Ok(Some(status)) = witness.try_wait() {
                self.witness = start_witness();
                return status.signal().is_some();
            }
            thread::sleep(Duration::from_millis(1));
        }
        false
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        if let Some(witness) = &mut self.witness {
            // This closes its input, which ends it.
            let _ = witness.wait();
        }
    }
}

fn start_witness() -> Option<Child> {
    let mut command = Command::new("cat");
    command.stdin(Stdio::piped());
    command.stdout(Stdio::null()).stderr(Stdio::null());
    let prepare = || {
        forbid_core_dumps();
        for signal in FORWARDED {
            set_default_action(signal);
        }
        change_mask(libc::SIG_SETMASK, &set_of(&[]));
        Ok(())
    };
    // SAFETY: it calls only functions that are async-signal-safe.
    unsafe { command.pre_exec(prepare) }.spawn().ok()
}

fn forbid_core_dumps() {
    let none = libc::rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    // SAFETY: the limit is live.
    unsafe { libc::setrlimit(libc::RLIMIT_CORE, &none) };
}

fn set_default_action(signal: c_int) {
    // SAFETY: no handler is installed.
    unsafe { libc::signal(signal, libc::SIG_DFL) };
}
