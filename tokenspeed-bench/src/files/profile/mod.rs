//! Where the time of a profile went, in any of its formats: ours, Proton's or torch.profiler's.
//!
//! Each reader adds its file to one [`CallTree`], from which all figures are taken.

mod call;
mod call_tree;
mod cards;
mod events;
mod hatchet;
mod operator_frames;
mod operators;
mod scopes;
mod site;
mod timeline;

use std::{collections::BTreeMap, path::Path};

pub use call::{AMD_FP8, Call};
use call_tree::CallTree;
pub use cards::Card;
pub use operators::may_be_op;
pub use scopes::Scope;

use super::{Input, Kind};
use crate::Result;

/// Whose time a profile holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Clock {
    #[default]
    Host,
    Gpu,
    /// Files of both kinds were added up.
    Both,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub calls: u64,
    pub time_ns: f64,
    /// The GPU's idle time that this work ended. It is no part of `time_ns`.
    pub idle_ns: f64,
    /// The part of `idle_ns` that is paid once, before a kernel's first launch.
    pub start_up_ns: f64,
    /// The part of `time_ns` in which work that had started earlier was still running.
    pub overlap_ns: f64,
}

impl Usage {
    pub fn add(&mut self, other: Self) {
        self.calls = self.calls.saturating_add(other.calls);
        self.time_ns += other.time_ns;
        self.idle_ns += other.idle_ns;
        self.start_up_ns += other.start_up_ns;
        self.overlap_ns += other.overlap_ns;
    }
}

/// One kernel on one shape.
#[derive(Clone, Debug, Default)]
pub struct Entry {
    pub usage: Usage,
    /// `None` for device work of which only the name is known.
    pub call: Option<Call>,
}

/// By kernel, then shape, both as text.
pub type Entries = BTreeMap<(String, String), Entry>;

#[derive(Default)]
pub struct Profile {
    /// A kernel's time leaves out the kernels that it calls. Device work outside any kernel's scope
    /// stands under its own name.
    pub usage: Entries,
    /// The root, whose total is the profile's.
    pub scopes: Scope,
    pub clock: Clock,
    /// The gaps between each device's first and last work. `None` if a file does not tell.
    pub idle_ns: Option<f64>,
    /// The time that the total counts twice, because work overlaps. `None` if a file does not tell.
    pub overlap_ns: Option<f64>,
    /// The GPUs that the files describe.
    pub cards: Vec<Card>,
    pub dropped_records: u64,
    tree: CallTree,
}

/// What a reader knows of its file as a whole.
struct About {
    tells_idle: bool,
    tells_overlap: bool,
    cards: Vec<Card>,
    /// `None` for a GPU's profile in which no device work ran.
    clock: Option<Clock>,
    dropped_records: u64,
}

impl Profile {
    pub fn of_files(paths: &[impl AsRef<Path>]) -> Result<Self> {
        let mut profile = Self::default();
        for path in paths {
            profile.read(&Input::open(path.as_ref())?)?;
        }
        Ok(profile)
    }

    /// Adds the file to what is there.
    pub fn read(&mut self, input: &Input) -> Result<()> {
        let about = match Kind::of(input)? {
            Kind::Trace => timeline::read(input, &mut self.tree)?,
            Kind::Tree | Kind::MsgpackTree => hatchet::read(input, &mut self.tree)?,
            other => {
                return Err(input.error(format_args!("this is {}, not a profile", other.name())));
            }
        };
        self.dropped_records = self.dropped_records.saturating_add(about.dropped_records);
        self.cards.extend_from_slice(&about.cards);
        self.tree.files.push(about);

        self.clock = self.tree.clock();
        self.usage = self.tree.entries(|_| false);
        self.scopes = Scope::of(&self.tree);
        let total = self.total();
        let files = self.tree.files.iter();
        let gpu_files = Vec::from_iter(
            files.filter(|file| matches!(file.clock, Some(Clock::Gpu | Clock::Both))),
        );
        let all_tell =
            |tells: fn(&&About) -> bool| self.clock != Clock::Host && gpu_files.iter().all(tells);
        self.idle_ns = all_tell(|file| file.tells_idle).then_some(total.idle_ns);
        self.overlap_ns = all_tell(|file| file.tells_overlap).then_some(total.overlap_ns);
        Ok(())
    }

    /// Like `usage`, but a call that `is_whole` has the time of the kernels that it calls, and
    /// those are left out.
    pub fn outermost(&self, is_whole: impl FnMut(&Call) -> bool) -> Entries {
        self.tree.entries(is_whole)
    }

    fn total(&self) -> Usage {
        let mut total = Usage::default();
        for entry in self.usage.values() {
            total.add(entry.usage);
        }
        total
    }

    pub fn total_ns(&self) -> f64 {
        self.total().time_ns
    }

    /// The longest first.
    pub fn by_kernel(&self) -> Vec<(&str, Usage)> {
        let mut kernels = BTreeMap::<&str, Usage>::new();
        for ((kernel, _), entry) in &self.usage {
            kernels.entry(kernel).or_default().add(entry.usage);
        }
        let mut kernels = Vec::from_iter(kernels);
        kernels.sort_by(|a, b| b.1.time_ns.total_cmp(&a.1.time_ns));
        kernels
    }
}
