//! The record of one annotated function.

use super::{
    entry::{Entry, Input},
    needs::Needs,
};
use crate::{
    Device, DeviceId, DeviceInfo, Error, Op, OpTable, Operands, Problem, Result, call::Site, fork,
    recording::unless_declined,
};

/// What `#[kernel]` writes down. Only the macro's own version knows these fields.
#[doc(hidden)]
#[derive(Debug)]
pub struct KernelSpec {
    pub site: Site,
    pub solution: Option<&'static str>,
    pub priority: u8,
    pub tags: &'static [&'static str],
    pub configs: &'static [&'static str],
    pub needs: Needs,
    pub module_path: &'static str,
    pub location: &'static str,
    pub op: Option<OpTable>,
    pub entry: Option<Entry>,
}

/// A function that carries `#[kernel]`.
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

    /// The configurations that [`Device::with_config`] may ask of it.
    pub fn configs(&self) -> &'static [&'static str] {
        self.0.configs
    }

    /// The crate that defines it.
    pub fn crate_name(&self) -> &'static str {
        self.0.module_path.split("::").next().unwrap_or_default()
    }

    /// `file:line` of its attribute.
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
        self.check_dtypes(problem)?;
        self.0.needs.check_shape(self.runnable()?.0, &problem.shape)
    }

    /// Checks that the kernel takes `op` on `device`, and runs it.
    pub fn run<'a, O: Op<'a>>(&self, device: &Device, op: O) -> Result<()> {
        self.run_described(device, &op.describe(), &mut Some(op))
    }

    /// As [`run`](Self::run), for a caller that has the op's problem. The kernel takes the op out of `slot`,
    /// since ops are too large to hand down by value.
    pub(crate) fn run_described<'a, O: Op<'a>>(
        &self,
        device: &Device,
        problem: &Problem,
        slot: &mut Option<O>,
    ) -> Result<()> {
        let (table, entry) = self.runnable()?;
        if (table.type_id)() != typeid::of::<O>() {
            return Err(Error::invalid(format!(
                "{} takes {}, not {}.{}",
                self.name(),
                table.name(),
                O::FAMILY,
                O::MODE
            )));
        }
        self.prepare_call(device, problem)?;
        unless_declined(|| Input::pass(slot, device, entry))
    }

    /// Checks that the kernel takes these operands' problem on `device`, binds them and runs it.
    pub fn run_on(&self, device: &Device, operands: &mut Operands) -> Result<()> {
        self.prepare_call(device, operands.problem())?;
        unless_declined(|| self.runnable()?.1(device, Input::from_operands(operands)))
    }

    fn prepare_call(&self, device: &Device, problem: &Problem) -> Result<()> {
        fork::keep_rayon_working();
        if let Some(config) = device
            .config()
            .filter(|config| !self.configs().contains(config))
        {
            return Err(Error::invalid(format!(
                "{} has no configuration {config:?}; it has {:?}",
                self.name(),
                self.configs()
            )));
        }
        self.check(device.info(), problem)
    }

    fn runnable(&self) -> Result<(&OpTable, Entry)> {
        self.op()
            .zip(self.0.entry)
            .ok_or_else(|| Error::unsupported("profile-only: it does not take `(&Device, an op)`"))
    }
}
