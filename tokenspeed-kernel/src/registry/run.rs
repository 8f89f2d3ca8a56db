//! Running one kernel, and preparing its weights.

use std::sync::{Arc, Once};

use super::{Kernel, entry::Input, kernel::Body};
use crate::{
    Args, Bindings, Device, Error, Op, Operands, Problem, Result, fork,
    op::prepared::{PreparedValue, PreparedWeights},
    recording::{unless_declined, warn},
};

/// A kernel with its weights in the layout that it wants. Make one per layer, and keep it.
///
/// [`Kernel::prepare`] and [`selection::prepare`](crate::selection::prepare) make it.
#[derive(Debug)]
pub struct Prepared {
    kernel: &'static Kernel,
    config: Option<&'static str>,
    /// `None` if the kernel takes its weights as they are.
    weights: Option<PreparedWeights>,
}

impl Prepared {
    /// The kernel that it runs.
    pub fn kernel(&self) -> &'static Kernel {
        self.kernel
    }

    /// Runs the kernel in the configuration that it was prepared in. `op` must have the same
    /// weights as then, and may have any other operands that the kernel takes.
    pub fn run<'a, O: Op<'a>>(&self, device: &Device, op: O) -> Result<()> {
        if !self.kernel.accepts(device, &op)? {
            return Ok(());
        }
        if let Some(weights) = &self.weights {
            weights.check_fits(&op.weight_args())?;
        }
        let configured = device.with_config(self.config);
        let prepared = self.weights.as_ref().map(|weights| &**weights.value());
        self.kernel
            .call_bound(&configured.for_kernel(), &mut Some(op), prepared)
    }
}

impl Kernel {
    /// Checks that the kernel takes `op` on `device`, and runs it.
    ///
    /// A kernel that has a `prepare` step then takes it on every call: see [`prepare`](Self::prepare).
    pub fn run<'a, O: Op<'a>>(&self, device: &Device, op: O) -> Result<()> {
        if !self.accepts(device, &op)? {
            return Ok(());
        }
        self.run_checked(device, &mut Some(op))
    }

    /// As [`run`](Self::run), for a call with its type erased.
    pub fn run_args(&self, device: &Device, args: Args<'_>) -> Result<()> {
        let (op, _) = self.runnable()?;
        let args = op.check_args(args)?;
        let problem = args.problem()?.clone();
        if op.does_nothing(&problem) {
            return Ok(());
        }
        self.check(device.info(), &problem)?;
        self.run_checked_args(device, &problem, args)
    }

    /// Checks that the kernel takes these operands' problem on `device`, binds them and runs it.
    /// The operands keep the kernel's prepared weights, so only its first call prepares them.
    pub fn run_on(&self, device: &Device, operands: &mut Operands) -> Result<()> {
        let device = &*device.for_kernel();
        self.check_config(device)?;
        self.check(device.info(), operands.problem())?;
        let prepared = self.prepared_in(device, operands)?;
        self.call_unbound(device, operands.bindings(), prepared.as_deref())
    }

    /// Brings the weights of `op` into the kernel's own layout, if it has one, for the device's
    /// configuration. `op` is any call with those weights, such as one with no rows.
    pub fn prepare<'a, O: Op<'a>>(&'static self, device: &Device, op: &O) -> Result<Prepared> {
        let device = &*device.for_kernel();
        self.check_type::<O>()?;
        self.check_config(device)?;
        self.check(device.info(), &op.checked_problem()?)?;
        let prepare = || self.prepare_weights(device, op.weight_args());
        Ok(Prepared {
            kernel: self,
            config: device.config(),
            weights: self.has_prepare().then(prepare).transpose()?,
        })
    }

    /// Runs a call that the kernel is known to take.
    #[inline]
    pub(crate) fn run_checked<'a, O: Op<'a>>(
        &self,
        device: &Device,
        slot: &mut Option<O>,
    ) -> Result<()> {
        let device = &*device.for_kernel();
        self.check_config(device)?;
        let prepared = match slot {
            Some(op) if self.has_prepare() => {
                Some(self.prepare_for_one_call(device, op.weight_args())?)
            }
            _ => None,
        };
        self.call_bound(device, slot, prepared.as_deref())
    }

    /// The same for an erased call that has been checked against the op.
    fn run_checked_args(&self, device: &Device, problem: &Problem, args: Args<'_>) -> Result<()> {
        let device = &*device.for_kernel();
        self.check_config(device)?;
        let (op, _) = self.runnable()?;
        let prepare = || self.prepare_for_one_call(device, op.weights_of(&args));
        let prepared = self.has_prepare().then(prepare).transpose()?;
        self.call_unbound(device, Bindings::new(problem, args), prepared.as_deref())
    }

    /// An error unless the kernel takes `op`. `false` if the call has nothing to do.
    fn accepts<'a, O: Op<'a>>(&self, device: &Device, op: &O) -> Result<bool> {
        self.check_type::<O>()?;
        let problem = op.checked_problem()?;
        if self.runnable()?.0.does_nothing(&problem) {
            return Ok(false);
        }
        self.check(device.info(), &problem)?;
        Ok(true)
    }

    fn check_type<'a, O: Op<'a>>(&self) -> Result<()> {
        let (op, _) = self.runnable()?;
        if (op.type_id)() == typeid::of::<O>() {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "{} takes {}, not {}.{}",
            self.name(),
            op.name(),
            O::FAMILY,
            O::MODE
        )))
    }

    #[inline]
    fn check_config(&self, device: &Device) -> Result<()> {
        match device.config() {
            Some(config) if !self.configs().contains(&config) => Err(Error::invalid(format!(
                "{} has no configuration {config:?}; it has {:?}",
                self.name(),
                self.configs()
            ))),
            _ => Ok(()),
        }
    }

    #[inline]
    fn call_bound<'a, O: Op<'a>>(
        &self,
        device: &Device,
        slot: &mut Option<O>,
        prepared: Option<&PreparedValue>,
    ) -> Result<()> {
        fork::keep_rayon_working();
        unless_declined(|| match self.runnable()?.1 {
            Body::Function { entry, .. } => entry(device, Input::bound(slot, prepared)),
            Body::Closures(closures) => {
                self.check_type::<O>()?;
                let args = slot.take().map(O::into_args).transpose()?;
                closures.call(device, args.unwrap_or_default(), prepared)
            }
        })
    }

    fn call_unbound(
        &self,
        device: &Device,
        bindings: Bindings<'_>,
        prepared: Option<&PreparedValue>,
    ) -> Result<()> {
        fork::keep_rayon_working();
        unless_declined(|| match self.runnable()? {
            (_, Body::Function { entry, .. }) => entry(device, Input::unbound(bindings, prepared)),
            (op, Body::Closures(closures)) => {
                closures.call(device, op.args_of(bindings)?, prepared)
            }
        })
    }

    fn prepare_weights(&self, device: &Device, weights: Args<'_>) -> Result<PreparedWeights> {
        fork::keep_rayon_working();
        let (_, body) = self.runnable()?;
        PreparedWeights::make(
            self.name(),
            device.config(),
            weights,
            |weights| match body {
                Body::Function {
                    prepare: Some(prepare),
                    ..
                } => prepare(device, weights),
                Body::Closures(super::builder::Closures {
                    prepare: Some(prepare),
                    ..
                }) => prepare(device, weights),
                _ => Err(Error::invalid(format!("{} has no `prepare`", self.name()))),
            },
        )
    }

    /// For a caller that did not prepare: right, but slow.
    #[cold]
    fn prepare_for_one_call(
        &self,
        device: &Device,
        weights: Args<'_>,
    ) -> Result<Arc<PreparedValue>> {
        const REMEDY: &str =
            "keep the result of `selection::prepare` or `Kernel::prepare`, and run that";
        let name = self.name();
        if let Ok(stream) = device.ordered_stream()
            && stream.is_captured_by_anyone()?
        {
            // The graph would outlive the prepared weights.
            return Err(Error::unsupported(format!(
                "{name} cannot prepare its weights inside a graph: {REMEDY}"
            )));
        }
        static ONCE: Once = Once::new();
        ONCE.call_once(|| {
            warn(format_args!(
                "{name} prepares its weights on every call: {REMEDY}"
            ))
        });
        Ok(self.prepare_weights(device, weights)?.value().clone())
    }

    /// The prepared weights that `operands` keep for this kernel and configuration, made if need be.
    fn prepared_in(
        &self,
        device: &Device,
        operands: &mut Operands,
    ) -> Result<Option<Arc<PreparedValue>>> {
        if !self.has_prepare() {
            return Ok(None);
        }
        let is_own = |known: &&PreparedWeights| {
            known.kernel == self.name() && known.config == device.config()
        };
        if let Some(known) = operands.prepared.iter().find(is_own) {
            return Ok(Some(known.value().clone()));
        }
        let (op, _) = self.runnable()?;
        let weights = op.weights_of(&op.args_of(operands.bindings())?);
        let prepared = self.prepare_weights(device, weights)?;
        let value = prepared.value().clone();
        operands.prepared.push(prepared);
        Ok(Some(value))
    }
}
