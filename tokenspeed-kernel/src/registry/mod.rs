//! Every kernel that is linked into the program.

pub(crate) mod entry;
pub(crate) mod kernel;
pub(crate) mod needs;

use std::sync::OnceLock;

pub use kernel::Kernel;

use crate::{Error, OpTable, Result};

/// What `#[kernel]` submits at link time.
#[doc(hidden)]
pub struct Registration(pub &'static Kernel);

inventory::collect!(Registration);

/// The program's kernels, sorted by op, solution and name.
#[derive(Debug)]
pub struct Registry {
    kernels: Vec<&'static Kernel>,
}

/// The program's kernels. An error if two kernels or two ops share a name.
pub fn registry() -> Result<&'static Registry> {
    static REGISTRY: OnceLock<Result<Registry, String>> = OnceLock::new();
    let registry = REGISTRY.get_or_init(|| {
        Registry::new(
            inventory::iter::<Registration>()
                .map(|entry| entry.0)
                .collect(),
        )
    });
    registry.as_ref().map_err(Error::invalid)
}

impl Registry {
    fn new(mut kernels: Vec<&'static Kernel>) -> Result<Self, String> {
        // Link order differs between builds.
        kernels.sort_by_key(|kernel| {
            (
                kernel.family(),
                kernel.mode(),
                kernel.solution(),
                kernel.name(),
                kernel.location(),
            )
        });
        let runnable: Vec<_> = kernels
            .iter()
            .filter_map(|kernel| Some((kernel, kernel.op()?)))
            .collect();
        for (index, (kernel, op)) in runnable.iter().enumerate() {
            for (earlier, earlier_op) in &runnable[..index] {
                let places = || format!("{} and {}", earlier.location(), kernel.location());
                if earlier.name() == kernel.name() {
                    return Err(format!(
                        "two kernels are named {:?}, at {}; give one `name = \"…\"`",
                        kernel.name(),
                        places()
                    ));
                }
                if (op.family, op.mode) == (earlier_op.family, earlier_op.mode)
                    && (op.type_id)() != (earlier_op.type_id)()
                {
                    return Err(format!(
                        "two different op types are named {}, used at {}",
                        op.name(),
                        places()
                    ));
                }
            }
        }
        Ok(Self { kernels })
    }

    /// All kernels, those that are only profiled included.
    pub fn kernels(&self) -> &[&'static Kernel] {
        &self.kernels
    }

    /// The kernels that take `op`.
    pub fn kernels_of(&self, op: &OpTable) -> impl Iterator<Item = &'static Kernel> {
        let name = (op.family, op.mode);
        self.kernels
            .iter()
            .copied()
            .filter(move |kernel| kernel.op().is_some_and(|op| (op.family, op.mode) == name))
    }

    /// Each op that has a kernel.
    pub fn ops(&self) -> Vec<&'static OpTable> {
        let mut ops: Vec<_> = self
            .kernels
            .iter()
            .filter_map(|kernel| kernel.op())
            .collect();
        ops.dedup_by_key(|op| (op.family, op.mode));
        ops
    }

    /// The kernel called `name`, preferring one that takes an op. The error suggests near names.
    pub fn kernel(&self, name: &str) -> Result<&'static Kernel> {
        let named = self
            .kernels
            .iter()
            .copied()
            .filter(|kernel| kernel.name() == name);
        named
            .min_by_key(|kernel| kernel.op().is_none())
            .ok_or_else(|| {
                unknown(
                    "kernel",
                    name,
                    self.kernels.iter().map(|kernel| kernel.name().to_owned()),
                )
            })
    }

    /// The op called `family.mode`. The error suggests near names.
    pub fn op(&self, name: &str) -> Result<&'static OpTable> {
        let (ops, (family, mode)) = (self.ops(), name.split_once('.').unwrap_or_default());
        ops.iter()
            .copied()
            .filter(|op| op.is_called(family, mode))
            .min_by_key(|op| op.name() != name)
            .ok_or_else(|| unknown("op", name, ops.iter().map(|op| op.name())))
    }
}

fn unknown(what: &str, name: &str, known: impl Iterator<Item = String>) -> Error {
    let likeness = |known: &str| {
        if known.contains(name) {
            1.0
        } else {
            strsim::jaro_winkler(&name.to_lowercase(), known)
        }
    };
    let mut near: Vec<_> = known
        .map(|known| (likeness(&known), known))
        .filter(|(score, _)| *score > 0.75)
        .collect();
    near.sort_by(|a, b| b.0.total_cmp(&a.0));
    near.dedup();
    let near: Vec<_> = near.into_iter().take(3).map(|(_, name)| name).collect();
    let suggestion = if near.is_empty() {
        ".".into()
    } else {
        format!("; did you mean {}?", near.join(", "))
    };
    Error::invalid(format!(
        "unknown {what} {name:?}{suggestion} If it is in another crate, link that crate with `use my_crate as _;`"
    ))
}
