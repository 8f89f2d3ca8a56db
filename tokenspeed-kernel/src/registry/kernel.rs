//! The record of one kernel.

use super::{
    builder::Closures,
    entry::{Entry, Prepare},
    needs::Needs,
};
use crate::{DeviceId, DeviceInfo, Error, OpTable, Problem, Result, Tolerance, call::Site};

/// What `#[kernel]` writes down. Only the macro's own version knows these fields.
#[doc(hidden)]
#[derive(Debug)]
pub struct KernelSpec {
    pub site: Site,
    pub solution: Option<&'static str>,
    pub priority: u8,
    pub tags: &'static [&'static str],
    pub tolerance: Tolerance,
    pub configs: &'static [&'static str],
    pub needs: Needs,
    pub module_path: &'static str,
    pub location: &'static str,
    pub op: Option<OpTable>,
    pub body: Option<Body>,
}

/// The code of a kernel that takes an op.
#[doc(hidden)]
#[derive(Debug)]
pub enum Body {
    Function {
        entry: Entry,
        prepare: Option<Prepare>,
        /// Whether the signature leaves a lifetime of the op's type open.
        has_open_lifetime: fn() -> bool,
    },
    Closures(&'static Closures),
}

/// A function that carries `#[kernel]`, or a closure that was [registered](Self::builder).
#[derive(Debug)]
pub struct Kernel(#[doc(hidden)] pub KernelSpec);

impl Kernel {
    /// Its name, unique among kernels that take an op.
    pub fn name(&self) -> &'static str {
        self.0.site.name
    }

    /// The family of its op.
    pub fn family(&self) -> &'static str {
        self.0.site.family
    }

    /// The mode of its op.
    pub fn mode(&self) -> &'static str {
        self.0.site.mode
    }

    /// The implementation that it belongs to, such as `cublas`. By default, its crate.
    pub fn solution(&self) -> &'static str {
        self.0.solution.unwrap_or(self.crate_name())
    }

    /// From 0 to 19; higher is preferred.
    pub fn priority(&self) -> u8 {
        self.0.priority
    }

    /// Its free-form labels. `baseline` marks the kernel that others are compared with.
    pub fn tags(&self) -> &'static [&'static str] {
        self.0.tags
    }

    /// The tolerance that it asks to be verified by.
    pub fn tolerance(&self) -> Tolerance {
        self.0.tolerance
    }

    /// The configurations that [`Device::with_config`](crate::Device::with_config) may ask of it.
    pub fn configs(&self) -> &'static [&'static str] {
        self.0.configs
    }

    /// The crate that defines it.
    pub fn crate_name(&self) -> &'static str {
        self.0.module_path.split("::").next().unwrap_or_default()
    }

    /// `file:line` of its attribute or its builder.
    pub fn location(&self) -> &'static str {
        self.0.location
    }

    /// Its op; `None` if the function is only profiled.
    pub fn op(&self) -> Option<&OpTable> {
        self.0.op.as_ref()
    }

    /// Whether it is written for that kind of device, whatever else it needs.
    pub fn is_for(&self, device: DeviceId) -> bool {
        self.0
            .needs
            .cuda
            .is_none_or(|needs_cuda| needs_cuda == device.is_cuda())
    }

    /// [`Error::Unsupported`] with the reason, if it cannot run on `device`.
    pub fn check_device(&self, device: &DeviceInfo) -> Result<()> {
        self.runnable()?;
        self.0.needs.check_device(device)
    }

    /// [`Error::Unsupported`] with the reason, if it does not take the dtypes of `problem`.
    pub fn check_dtypes(&self, problem: &Problem) -> Result<()> {
        self.0.needs.check_dtypes(self.runnable()?.0, problem)
    }

    /// [`Error::Unsupported`] with the reason, if it cannot run `problem` on `device`.
    pub fn check(&self, device: &DeviceInfo, problem: &Problem) -> Result<()> {
        self.check_device(device)?;
        let (op, _) = self.runnable()?;
        self.0.needs.check_dtypes(op, problem)?;
        self.0.needs.check_options(op, &problem.shape)?;
        if op.does_nothing(problem) {
            return Ok(());
        }
        self.0.needs.check_constraints(&problem.shape)
    }

    /// Whether it has a `prepare` step for its weights.
    pub fn has_prepare(&self) -> bool {
        match self.0.body {
            Some(Body::Function { prepare, .. }) => prepare.is_some(),
            Some(Body::Closures(closures)) => closures.prepare.is_some(),
            None => false,
        }
    }

    #[inline]
    pub(super) fn runnable(&self) -> Result<(&OpTable, &Body)> {
        let profile_only =
            || Error::unsupported("profile-only: it does not take `(&Device, an op)`");
        self.op().zip(self.0.body.as_ref()).ok_or_else(profile_only)
    }
}
