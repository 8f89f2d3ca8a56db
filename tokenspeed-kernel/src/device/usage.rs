//! Ordering the uses of one allocation across streams.
//!
//! A use is claimed before its kernel is launched. The borrow of the tensor lasts until the launch,
//! so a conflicting claim comes after it, and can wait for everything that the stream has queued.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicBool, Ordering},
};

use super::stream::Stream;
use crate::{Result, sync::lock};

/// What a stream is about to do with an allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    /// By the only borrower.
    Write,
    /// A read or write while others may have claimed the allocation and not yet launched, as with
    /// the parts of a split view.
    Concurrent,
}

/// The streams that use one allocation.
#[derive(Debug)]
pub(crate) struct Usage {
    owner: Arc<Stream>,
    /// Until another stream comes, the owner's uses need no bookkeeping.
    is_shared: AtomicBool,
    users: Mutex<Users<Arc<Stream>>>,
}

impl Usage {
    pub(crate) fn new(owner: &Arc<Stream>) -> Arc<Self> {
        Arc::new(Self {
            owner: owner.clone(),
            is_shared: AtomicBool::new(false),
            users: Mutex::new(Users::new(owner.clone())),
        })
    }

    pub(crate) fn owner(&self) -> &Arc<Stream> {
        &self.owner
    }

    #[inline]
    pub(crate) fn is_shared(&self) -> bool {
        self.is_shared.load(Ordering::Acquire)
    }

    /// Orders the next work on `stream` after every use that it conflicts with.
    #[inline]
    pub(crate) fn claim(self: &Arc<Self>, stream: &Arc<Stream>, access: Access) -> Result<()> {
        if stream.is_capturing() {
            // Nothing runs yet. The graph claims it at each replay.
            stream.note_graph_use(self, access);
            return Ok(());
        }
        if !self.is_shared() && *stream == self.owner {
            return Ok(());
        }
        self.claim_among_others(stream, access)
    }

    fn claim_among_others(&self, stream: &Arc<Stream>, access: Access) -> Result<()> {
        let mut users = lock(&self.users);
        self.is_shared.store(true, Ordering::Release);
        if !users.all().any(|user| user == stream) {
            // Weights outlive the streams of any number of requests.
            users.forget(|user| user.is_finished());
        }
        for other in users.conflicts(stream, access) {
            stream.wait_for(other)?;
        }
        users.add(stream.clone(), access);
        Ok(())
    }

    /// Blocks until no other stream can still touch the allocation.
    pub(super) fn wait_for_other_streams(&self) -> Result<()> {
        let users = lock(&self.users);
        let mut others = users.all().filter(|user| **user != self.owner);
        others.try_for_each(|user| user.wait_on_host())
    }
}

/// Which streams a new use must wait for.
#[derive(Debug)]
struct Users<S> {
    /// Those whose work every use must follow.
    writers: Vec<S>,
    /// Those that have waited for the writers, and only read since.
    readers: Vec<S>,
}

impl<S: PartialEq> Users<S> {
    fn new(owner: S) -> Self {
        Self {
            writers: vec![owner],
            readers: Vec::new(),
        }
    }

    fn all(&self) -> impl Iterator<Item = &S> {
        let only_readers = self
            .readers
            .iter()
            .filter(|reader| !self.writers.contains(reader));
        self.writers.iter().chain(only_readers)
    }

    fn conflicts(&self, stream: &S, access: Access) -> impl Iterator<Item = &S> {
        let has_waited = self.readers.contains(stream);
        let conflicts = move |other: &S| match access {
            Access::Read => !has_waited && self.writers.contains(other),
            Access::Write | Access::Concurrent => true,
        };
        self.all()
            .filter(move |other| *other != stream && conflicts(other))
    }

    /// Records a use that has waited for its conflicts.
    fn add(&mut self, stream: S, access: Access) {
        match access {
            Access::Read => push_new(&mut self.readers, stream),
            Access::Write => {
                self.readers.clear();
                self.writers.clear();
                self.writers.push(stream);
            }
            // The wait may have come before the others' launches, so none is forgotten.
            Access::Concurrent => {
                for user in self.readers.drain(..).chain([stream]) {
                    push_new(&mut self.writers, user);
                }
            }
        }
    }

    fn forget(&mut self, is_finished: impl Fn(&S) -> bool) {
        self.writers.retain(|user| !is_finished(user));
        self.readers.retain(|user| !is_finished(user));
    }
}

fn push_new<S: PartialEq>(streams: &mut Vec<S>, stream: S) {
    if !streams.contains(&stream) {
        streams.push(stream);
    }
}

#[cfg(test)]
mod tests {
    use super::{Access::*, *};

    /// Each step is a stream, its access, and the streams that it must wait for. `a` owns the memory.
    #[track_caller]
    fn check(steps: &[(char, Access, &str)]) {
        let mut users = Users::new('a');
        for (index, &(stream, access, expected)) in steps.iter().enumerate() {
            let waits: String = users.conflicts(&stream, access).collect();
            assert_eq!(waits, expected, "step {index}");
            users.add(stream, access);
        }
    }

    #[test]
    fn readers_of_weights_wait_once_and_never_for_each_other() {
        check(&[
            ('b', Read, "a"),
            ('c', Read, "a"),
            ('b', Read, ""),
            ('a', Read, ""),
            ('c', Read, ""),
        ]);
    }

    #[test]
    fn a_write_waits_for_every_reader_and_they_wait_again() {
        check(&[
            ('b', Read, "a"),
            ('c', Read, "a"),
            ('a', Write, "bc"),
            ('b', Read, "a"),
        ]);
    }

    #[test]
    fn a_stream_that_takes_a_tensor_over_waits_only_once() {
        check(&[
            ('b', Write, "a"),
            ('b', Write, ""),
            ('b', Read, ""),
            ('a', Read, "b"),
        ]);
    }

    #[test]
    fn every_writer_of_a_part_is_waited_for_until_the_whole_is_written() {
        check(&[
            ('b', Concurrent, "a"),
            ('c', Concurrent, "ab"),
            ('c', Read, "ab"),
            ('c', Write, "ab"),
            ('c', Write, ""),
        ]);
    }
}
