//! Registering a closure as a kernel.

use std::{
    fmt,
    panic::{Location, RefUnwindSafe},
    sync::Arc,
};

use super::{
    Kernel,
    entry::downcast,
    kernel::{Body, KernelSpec},
    needs::{Constraint, Needs},
    snapshots,
};
use crate::{
    Args, DType, Device, Error, OpTable, Result, Scope, Shape, Tolerance,
    call::{Call, Site},
    intern::intern,
    op::prepared::PreparedValue,
    recording::{enter, is_recording},
};

const DEFAULT_PRIORITY: u8 = 10;
const MAX_PRIORITY: u8 = 19;
/// Its crate and its default solution, which only a macro could know.
const RUN_TIME: &str = "runtime";

/// A kernel that is being put together at run time. Its methods are the options of
/// [`#[kernel]`](macro@crate::kernel), and [`register`](Self::register) checks them.
///
/// ```
/// use tokenspeed_kernel::{DType, Kernel, OpTable, ops::activation::SiluAndMul};
///
/// Kernel::builder(OpTable::of::<SiluAndMul>(), "plain_silu")
///     .on_cpu()
///     .dtypes(&[DType::F32])
///     .register(|_device, mut args| {
///         let x = args.input("x")?.as_rows::<f32>()?;
///         let out = args.output("out")?.into_rows::<f32>()?;
///         for (x, out) in x.iter().zip(out.into_slices()) {
///             let (gates, ups) = x.split_at(out.len());
///             for ((out, gate), up) in out.iter_mut().zip(gates).zip(ups) {
///                 *out = gate / (1.0 + (-gate).exp()) * up;
///             }
///         }
///         Ok(())
///     })?;
/// # Ok::<(), tokenspeed_kernel::Error>(())
/// ```
///
/// The bench's worker is the program started again, and must register the same kernels: do it before
/// `App::run`, or with [`register_at_start!`](crate::register_at_start).
#[derive(Debug)]
#[must_use = "nothing is registered until `register` is called"]
pub struct KernelBuilder {
    op: OpTable,
    name: &'static str,
    module_path: &'static str,
    /// `file:line`.
    location: &'static str,
    solution: Option<&'static str>,
    priority: u8,
    tags: Vec<&'static str>,
    tolerance: Tolerance,
    configs: Vec<&'static str>,
    grid: Vec<(String, Vec<String>)>,
    cuda: Option<bool>,
    min_arch: Option<u32>,
    max_arch: Option<u32>,
    available: Option<fn() -> Result<()>>,
    dtypes: Vec<(&'static str, &'static [DType])>,
    constraints: Vec<Constraint>,
    supports: Vec<&'static str>,
}

impl Kernel {
    /// Starts a kernel of `op` that is registered at run time.
    #[track_caller]
    pub fn builder(op: OpTable, name: &str) -> KernelBuilder {
        let caller = Location::caller();
        KernelBuilder {
            op,
            name: intern(name),
            module_path: RUN_TIME,
            location: intern(&format!("{}:{}", caller.file(), caller.line())),
            solution: None,
            priority: DEFAULT_PRIORITY,
            tags: Vec::new(),
            tolerance: Tolerance::Strict,
            configs: Vec::new(),
            grid: Vec::new(),
            cuda: None,
            min_arch: None,
            max_arch: None,
            available: None,
            dtypes: Vec::new(),
            constraints: Vec::new(),
            supports: Vec::new(),
        }
    }
}

impl KernelBuilder {
    /// The module and the `file:line` of a kernel that is written in another language.
    #[doc(hidden)]
    pub fn defined_in(mut self, module: &str, location: &str) -> Self {
        self.module_path = intern(module);
        self.location = intern(location);
        self
    }

    /// The implementation that it belongs to. Default: `runtime`.
    pub fn solution(mut self, solution: &str) -> Self {
        self.solution = Some(intern(solution));
        self
    }

    /// From 0 to 19. Default: 10.
    pub fn priority(mut self, priority: u8) -> Self {
        self.priority = priority;
        self
    }

    /// Adds labels.
    pub fn tags(mut self, tags: &[&str]) -> Self {
        self.tags.extend(tags.iter().map(|tag| intern(tag)));
        self
    }

    /// The tolerance that it is verified by.
    pub fn tolerance(mut self, tolerance: Tolerance) -> Self {
        self.tolerance = tolerance;
        self
    }

    /// It runs only on the CPU.
    pub fn on_cpu(mut self) -> Self {
        self.cuda = Some(false);
        self
    }

    /// It runs only on CUDA devices.
    pub fn on_cuda(mut self) -> Self {
        self.cuda = Some(true);
        self
    }

    /// The lowest compute capability, such as 90 for sm_90.
    pub fn min_arch(mut self, arch: u32) -> Self {
        self.min_arch = Some(arch);
        self
    }

    /// The highest compute capability.
    pub fn max_arch(mut self, arch: u32) -> Self {
        self.max_arch = Some(arch);
        self
    }

    /// A function that says why it cannot run here.
    pub fn available(mut self, available: fn() -> Result<()>) -> Self {
        self.available = Some(available);
        self
    }

    /// The problem dtypes that it takes. Default: all.
    pub fn dtypes(self, dtypes: &[DType]) -> Self {
        self.dtypes_of("", dtypes)
    }

    /// The dtypes that it takes for one operand.
    pub fn dtypes_of(mut self, role: &str, dtypes: &[DType]) -> Self {
        self.dtypes.push((intern(role), dtypes.to_vec().leak()));
        self
    }

    /// Adds a condition on the shape. `text` is shown where it does not hold.
    pub fn constraint(mut self, text: &str, holds: fn(&Shape) -> bool) -> Self {
        self.constraints.push(Constraint(intern(text), holds));
        self
    }

    /// Adds options of the op that it implements.
    pub fn supports(mut self, options: &[&str]) -> Self {
        self.supports
            .extend(options.iter().map(|option| intern(option)));
        self
    }

    /// Adds configurations by name.
    pub fn configs(mut self, configs: &[&str]) -> Self {
        self.configs
            .extend(configs.iter().map(|config| intern(config)));
        self
    }

    /// Adds an axis to its grid. Each combination of the axes' values is a configuration, which the
    /// kernel reads with [`Device::config_value`].
    pub fn grid(mut self, name: &str, values: impl IntoIterator<Item: fmt::Display>) -> Self {
        let values = values.into_iter().map(|value| value.to_string());
        self.grid.push((name.into(), values.collect()));
        self
    }

    /// Adds the kernel to the registry, for the rest of the process. An error if its name is taken,
    /// or an option does not fit the op.
    pub fn register(
        self,
        run: impl Fn(&Device, Args<'_>) -> Result<()> + Send + Sync + 'static,
    ) -> Result<&'static Kernel> {
        self.add(None, Box::new(move |device, args, _| run(device, args)))
    }

    /// As [`register`](Self::register), for a kernel that wants its weights in a layout of its own.
    /// `prepare` gets the operands that the op marks as weights, and `run` gets its result.
    pub fn register_with_prepare<T: Send + Sync + 'static>(
        self,
        prepare: impl Fn(&Device, Args<'_>) -> Result<T> + Send + Sync + 'static,
        run: impl Fn(&Device, Args<'_>, &T) -> Result<()> + Send + Sync + 'static,
    ) -> Result<&'static Kernel> {
        let prepare: PrepareClosure =
            Box::new(move |device, weights| Ok(Arc::new(prepare(device, weights)?)));
        let run: RunClosure =
            Box::new(move |device, args, prepared| run(device, args, downcast(prepared)?));
        self.add(Some(prepare), run)
    }

    fn add(mut self, prepare: Option<PrepareClosure>, run: RunClosure) -> Result<&'static Kernel> {
        let name = self.name;
        let refuse = |cause| Error::invalid(format!("cannot register {name:?}: {cause}"));
        self.configs
            .extend(grid_labels(&self.grid).map_err(refuse)?);
        self.check(prepare.is_some()).map_err(refuse)?;

        let site = || Site::new(self.op.family, self.op.mode, name, self.op.profiled_cost());
        let closures = Closures {
            site: site(),
            prepare,
            run,
        };
        let kernel = Kernel(KernelSpec {
            site: site(),
            solution: self.solution,
            priority: self.priority,
            tags: self.tags.leak(),
            tolerance: self.tolerance,
            configs: self.configs.leak(),
            needs: Needs {
                cuda: self.cuda.or(self.min_arch.or(self.max_arch).map(|_| true)),
                min_arch: self.min_arch,
                max_arch: self.max_arch,
                available: self.available,
                dtypes: self.dtypes.leak(),
                constraints: self.constraints.leak(),
                supports: self.supports.leak(),
            },
            module_path: self.module_path,
            location: self.location,
            op: Some(self.op),
            body: Some(Body::Closures(Box::leak(Box::new(closures)))),
        });
        let kernel = Box::leak(Box::new(kernel));
        snapshots::add(kernel)?;
        Ok(kernel)
    }

    /// What `#[kernel]` checks when it compiles.
    fn check(&self, has_prepare: bool) -> Result<(), String> {
        let op = self.op.name();
        for word in [self.name].into_iter().chain(self.solution) {
            let is_forbidden = |c: char| c.is_whitespace() || c.is_control() || "[]".contains(c);
            if word.is_empty() || word.contains(is_forbidden) {
                return Err(format!("{word:?} is empty, or has a space or a bracket"));
            }
        }
        if self.priority > MAX_PRIORITY {
            return Err(format!(
                "a priority goes from 0 to {MAX_PRIORITY}, not to {}",
                self.priority
            ));
        }
        if self.cuda == Some(false) && self.min_arch.or(self.max_arch).is_some() {
            return Err("it is for the CPU, but needs a compute capability".into());
        }
        if let Some((min, max)) = self
            .min_arch
            .zip(self.max_arch)
            .filter(|(min, max)| min > max)
        {
            return Err(format!(
                "no device is both sm_{min} or later and sm_{max} or earlier"
            ));
        }
        for option in &self.supports {
            if !self
                .op
                .keys
                .iter()
                .any(|key| key.is_option() && key.name == *option)
            {
                return Err(format!("{option:?} is not an option of {op}"));
            }
        }
        for &(role, dtypes) in &self.dtypes {
            if dtypes.is_empty() {
                return Err("an empty list of dtypes allows no call".into());
            }
            if !role.is_empty() && !self.op.roles.is_empty() && !self.op.roles.contains(&role) {
                return Err(format!("{role:?} is not an operand of {op}"));
            }
        }
        for (index, config) in self.configs.iter().enumerate() {
            if self.configs[..index].contains(config) {
                return Err(format!("the configuration {config:?} is given twice"));
            }
        }
        if has_prepare && !self.op.has_weights() {
            return Err(format!(
                "{op} marks no operand as a weight, so there is nothing to prepare"
            ));
        }
        Ok(())
    }
}

/// `NAME=value,NAME=value` for each combination, with the last axis changing fastest.
fn grid_labels(axes: &[(String, Vec<String>)]) -> Result<Vec<&'static str>, String> {
    let mut combinations = vec![Vec::new(); usize::from(!axes.is_empty())];
    for (index, (name, values)) in axes.iter().enumerate() {
        if values.is_empty() || axes[..index].iter().any(|(earlier, _)| earlier == name) {
            return Err(format!(
                "the axis {name:?} has no values, or is given twice"
            ));
        }
        if let Some(word) = values
            .iter()
            .chain([name])
            .find(|word| word.contains([',', '=']))
        {
            return Err(format!("{word:?} in a grid cannot contain ',' or '='"));
        }
        let extend = |earlier: Vec<String>| {
            let with = move |value| [&earlier[..], &[format!("{name}={value}")]].concat();
            values.iter().map(with)
        };
        combinations = combinations.into_iter().flat_map(extend).collect();
    }
    Ok(combinations
        .iter()
        .map(|settings| intern(&settings.join(",")))
        .collect())
}

type PrepareClosure = Box<dyn Fn(&Device, Args<'_>) -> Result<Arc<PreparedValue>> + Send + Sync>;
type RunClosure =
    Box<dyn Fn(&Device, Args<'_>, Option<&PreparedValue>) -> Result<()> + Send + Sync>;

/// The code of a kernel that was registered at run time.
pub struct Closures {
    site: Site,
    pub(super) prepare: Option<PrepareClosure>,
    run: RunClosure,
}

/// Like an annotated function, a closure answers for its own state after a panic.
impl RefUnwindSafe for Closures {}

impl Closures {
    /// Runs the kernel in a scope, as `#[kernel]` would.
    pub(super) fn call(
        &'static self,
        device: &Device,
        args: Args<'_>,
        prepared: Option<&PreparedValue>,
    ) -> Result<()> {
        let problem = args.problem()?;
        let describe = |call: &mut Call| {
            *call = Call {
                dtype: Some(problem.dtype),
                shape: problem.shape.clone(),
                is_op: true,
            };
        };
        let _scope = if is_recording() {
            enter(&self.site, describe)
        } else {
            Scope::INERT
        };
        (self.run)(device, args, prepared)
    }
}

impl fmt::Debug for Closures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Closures({})", self.site.name)
    }
}
