//! Choosing kernels, dtypes and shapes from the command line.

use std::collections::HashSet;

use tokenspeed_kernel::{
    DType, DeviceInfo, Kernel, KeyKind, OpTable, Problem, Purpose, Shape, registry,
};

use super::VERIFY;
use crate::{
    App, Error, Plugin, Result, Stage, Task, World,
    ecs::{IntoSystems, Res, resource_exists},
    files::shapes,
    terminal,
};

/// The fewest default shapes on which `verify` tries each layout or index dtype.
const SHAPES_PER_STORAGE_OPTION: usize = 2;
const BUILT_IN_CRATE: &str = "tokenspeed_kernel";

#[derive(clap::Args)]
#[group(id = "plan")]
pub(super) struct Flags {
    /// Run this kernel, beside the GPU's baseline. It overrides --op
    pub kernel_name: Option<String>,
    #[command(flatten)]
    pub problems: ProblemFlags,
}

#[derive(clap::Args)]
#[group(id = "problems")]
pub(super) struct ProblemFlags {
    /// Run the kernels of this op [default: every op]
    #[arg(long, value_name = "FAMILY.MODE")]
    pub op: Option<String>,
    /// fp32, fp16, bf16 or fp8 [default: bf16, and for verify without --large all]
    #[arg(long)]
    dtype: Option<DType>,
    /// The operand whose dtype --dtype gives [default: the op's main input]
    #[arg(long, value_name = "ROLE")]
    dtype_role: Option<String>,
    /// JSON, `M=16,N=4096,K=4096`, or a JSON, JSON Lines or CSV file. `M=1..512` doubles, and `M=[1,8,64]` lists. May be repeated
    #[arg(long)]
    shapes: Vec<String>,
}

#[derive(clap::Args)]
#[group(id = "configurations")]
pub(super) struct ConfigFlags {
    /// Also run each configuration that a kernel declares, as KERNEL@CONFIG
    #[arg(long)]
    configs: bool,
    /// The same for the baseline alone, which gives it its best
    #[arg(long)]
    baseline_configs: bool,
}

/// Whether to run all of a kernel's configurations.
pub(super) type Sweep = fn(&Kernel) -> bool;

impl ConfigFlags {
    pub fn sweep(&self) -> Sweep {
        match (self.configs, self.baseline_configs) {
            (true, _) => |_| true,
            (_, true) => |kernel| kernel.tags().contains(&"baseline"),
            _ => |_| false,
        }
    }
}

/// Plans the tasks of a plain run and of `verify`.
pub fn plan(app: &mut App) {
    let plan_tasks = |world: &mut World, configs: Res<ConfigFlags>| {
        add_tasks(world, world.flags()?, configs.sweep())
    };
    app.add_plugins(plan_for(App::DEFAULT_COMMAND))
        .add_plugins(plan_for(VERIFY))
        .add_flags::<ConfigFlags>()
        .add_example(
            "tokenspeed-bench                                   every kernel, on default shapes",
        )
        .add_example("tokenspeed-bench --op gemm.mm --dtype fp8 --shapes M=16,N=4096,K=4096")
        .add_systems(Stage::Plan, plan_tasks.run_if(resource_exists::<Flags>));
}

/// Has [`plan`] plan the tasks of your [run command](App::add_run_command), which gets `--op`,
/// `--dtype` and `--shapes`.
pub fn plan_for(command: &'static str) -> impl Plugin {
    move |app: &mut App| {
        app.add_flags_to::<Flags>(command);
    }
}

pub(super) fn add_tasks(world: &mut World, flags: Flags, sweep: Sweep) -> Result<()> {
    let large = world.get::<super::verify::large::Flags>();
    let purpose = match world.command() {
        VERIFY if large.is_ok_and(|flags| flags.large) => Purpose::Large,
        VERIFY => Purpose::Verify,
        _ => Purpose::Bench,
    };
    world.insert(super::files::InputFiles(
        flags.problems.shapes.iter().map(Into::into).collect(),
    ));
    let tasks = Planner::new(flags, world.get()?, purpose)?.tasks(sweep)?;
    world.tasks.extend(tasks);
    Ok(())
}

/// The problems that these flags would benchmark.
pub(super) fn problems(
    flags: Flags,
    device: &DeviceInfo,
) -> Result<Vec<(&'static OpTable, Problem)>> {
    Ok(Planner::new(flags, device, Purpose::Bench)?
        .problems()?
        .into_iter()
        .map(|(_, op, problem)| (op, problem))
        .collect())
}

/// The op's kernels, without those made for another kind of device.
pub(super) fn rivals(op: &OpTable, device: &DeviceInfo) -> Result<Vec<&'static Kernel>> {
    Ok(registry()?
        .kernels_of(op)
        .filter(|kernel| kernel.is_for(device.id))
        .collect())
}

/// Without this note, a table of only the built-in kernels would look like a run of the user's.
fn note_kernels_for_other_devices(op: &OpTable, device: &DeviceInfo) -> Result<()> {
    let mut own = Vec::from_iter(registry()?.kernels_of(op));
    own.retain(|kernel| kernel.crate_name() != BUILT_IN_CRATE);
    if own.is_empty() || own.iter().any(|kernel| kernel.is_for(device.id)) {
        return Ok(());
    }
    let names = Vec::from_iter(own.iter().map(|kernel| kernel.name())).join(", ");
    let remark = format!(
        "left out {names}, which cannot run on {}; --device chooses another",
        device.id
    );
    terminal::remark("note", remark);
    Ok(())
}

/// Refuses a problem whose operands, reference and working copies cannot fit.
pub(super) fn check_memory(
    op: &OpTable,
    problem: &Problem,
    device: &DeviceInfo,
    host: &DeviceInfo,
) -> Result<(), String> {
    let mut operands = 0.0;
    let mut host_copies = 0.0;
    let mut reference = 0.0;
    for spec in op.operands(problem).map_err(|error| error.to_string())? {
        let bytes = spec.span_bytes().map_err(|error| error.to_string())? as f64;
        // The reference reads a contiguous copy of a strided tensor.
        operands += if spec.strides.is_some() {
            2.0 * bytes
        } else {
            bytes
        };
        host_copies += 2.0 * bytes;
        let reference_bytes_per_element = match (spec.is_output, device.id.is_cuda()) {
            // A value and its two bounds.
            (true, _) => size_of::<f64>() + 2 * size_of::<f32>(),
            (false, false) => size_of::<f32>(),
            (false, true) => 0,
        };
        let elements: f64 = spec.dims.iter().map(|&size| size as f64).product();
        reference += elements * reference_bytes_per_element as f64;
    }
    let needs = match device.id.is_cuda() {
        true => vec![
            (device, operands + reference),
            (host, host_copies + 2.0 * reference),
        ],
        false => vec![(host, operands + host_copies + reference)],
    };
    let gib = |bytes: f64| bytes / f64::from(1 << 30);
    needs
        .into_iter()
        .find(|(place, bytes)| *bytes > place.memory_bytes as f64)
        .map_or(Ok(()), |(place, bytes)| {
            Err(format!(
                "too big for memory: it needs {:.1} GiB, and {} has {:.1} GiB",
                gib(bytes),
                place.id,
                gib(place.memory_bytes as f64)
            ))
        })
}

fn with_options(shape: &Shape, options: &Shape) -> Shape {
    let set = |shape: Shape, (key, value)| shape.with(key, value);
    options.iter().fold(shape.clone(), set)
}

struct Planner<'a> {
    flags: ProblemFlags,
    device: &'a DeviceInfo,
    purpose: Purpose,
    named: Option<&'static Kernel>,
    ops: Vec<&'static OpTable>,
}

impl<'a> Planner<'a> {
    fn new(
        Flags {
            kernel_name,
            problems: flags,
        }: Flags,
        device: &'a DeviceInfo,
        purpose: Purpose,
    ) -> Result<Self> {
        if let Some(op) = flags.op.as_ref().filter(|op| !op.contains('.')) {
            let hint = registry()?
                .op(op)
                .err()
                .map(|error| error.to_string())
                .unwrap_or_default();
            return Err(Error::usage(format!(
                "--op takes FAMILY.MODE, such as gemm.mm: {hint}"
            )));
        }
        let named = kernel_name
            .as_ref()
            .map(|name| registry()?.kernel(name))
            .transpose()?;
        let ops = match (named, &flags.op) {
            (Some(kernel), _) => {
                kernel.check_device(device).map_err(|reason| {
                    Error::failure(format!(
                        "{} cannot run on {}: {reason}",
                        kernel.name(),
                        device.id
                    ))
                })?;
                kernel.op().into_iter().collect()
            }
            (None, Some(op)) => vec![registry()?.op(op)?],
            (None, None) => registry()?.ops(),
        };
        Ok(Self {
            flags,
            device,
            purpose,
            named,
            ops,
        })
    }

    /// Each with where it came from.
    fn problems(&self) -> Result<Vec<(String, &'static OpTable, Problem)>> {
        let mut problems = Vec::new();
        for argument in &self.flags.shapes {
            let (rows, mut notes) = shapes::read(argument, &self.ops)?;
            for row in rows {
                for (op, problem) in self.problems_of_row(&row)? {
                    for (column, _) in row.unknown_to(op) {
                        notes.ignore(column);
                    }
                    problems.push((row.origin.clone(), op, problem));
                }
            }
            notes.print();
        }
        for &op in self.ops.iter().filter(|_| self.flags.shapes.is_empty()) {
            for dtype in self.dtypes(op, self.flags.dtype) {
                for problem in self.default_problems(op, dtype)? {
                    problems.push(("a default shape".into(), op, problem));
                }
            }
        }
        self.keep_role(&mut problems)?;
        Ok(problems)
    }

    fn default_shapes(&self, op: &OpTable, dtype: DType) -> Vec<Shape> {
        if self.purpose != Purpose::Large || !op.repetitions().is_empty() {
            return op.shapes(self.purpose, dtype, self.device);
        }
        // One problem, whose verdict then says that it was not checked at a large size.
        let mut shapes = op.shapes(Purpose::Verify, dtype, self.device);
        shapes.truncate(1);
        shapes
    }

    /// The op's own shapes. `verify` also runs them with each other way to store the operands that
    /// some kernel takes.
    fn default_problems(&self, op: &OpTable, dtype: DType) -> Result<Vec<Problem>> {
        let shapes = self.default_shapes(op, dtype);
        let mut problems = Vec::new();
        for shape in &shapes {
            problems.push(op.problem(dtype, shape)?);
        }
        if self.purpose != Purpose::Verify {
            return Ok(problems);
        }

        let mut kernels = rivals(op, self.device)?;
        kernels.retain(|kernel| self.named.is_none_or(|named| named.name() == kernel.name()));
        // Every combination would take too long, so shapes and options go round together.
        let options = op.storage_options();
        let turns = shapes.len().max(SHAPES_PER_STORAGE_OPTION * options.len());
        let pairs = shapes.iter().rev().cycle().zip(options.iter().cycle());
        for (shape, options) in pairs.take(turns) {
            let problem = op.problem(dtype, &with_options(shape, options))?;
            if kernels
                .iter()
                .any(|kernel| kernel.check(self.device, &problem).is_ok())
            {
                problems.push(problem);
            }
        }
        Ok(problems)
    }

    fn tasks(&self, sweep: Sweep) -> Result<Vec<Task>> {
        let problems = self.problems()?;
        for op in &self.ops {
            if problems.iter().any(|(_, run, _)| run.name() == op.name()) {
                note_kernels_for_other_devices(op, self.device)?;
            }
        }

        let host = DeviceInfo::query(tokenspeed_kernel::DeviceId::Cpu)?;
        let mut seen = HashSet::new();
        let mut tasks = Vec::new();
        for (origin, op, problem) in problems
            .into_iter()
            .filter(|(_, op, problem)| seen.insert((op.name(), problem.clone())))
        {
            check_memory(op, &problem, self.device, &host)
                .map_err(|cause| Error::usage(format!("{origin}: {} is {cause}", problem.shape)))?;
            let mut kernels = rivals(op, self.device)?;
            if let Some(named) = self.named {
                let is_compared =
                    self.purpose == Purpose::Bench && named.check(self.device, &problem).is_ok();
                kernels.retain(|kernel| {
                    kernel.name() == named.name()
                        || (is_compared && kernel.tags().contains(&"baseline"))
                });
            }
            tasks.extend(
                (!kernels.is_empty()).then(|| Task::new(op, problem, &kernels, self.device, sweep)),
            );
        }
        match (tasks.is_empty(), self.flags.dtype) {
            (false, _) => Ok(tasks),
            (true, _) if self.ops.is_empty() => Err(Error::failure(
                "no kernel is linked in; link a crate's kernels with `use my_crate as _;`",
            )),
            (true, dtype) => Err(Error::failure(format!(
                "no kernel matches{} on {}",
                dtype.map(|dtype| format!(" {dtype}")).unwrap_or_default(),
                self.device.id
            ))),
        }
    }

    /// The problem dtypes to try for `op`.
    fn dtypes(&self, op: &OpTable, asked: Option<DType>) -> Vec<DType> {
        let mut dtypes = op.dtypes().to_vec();
        match (asked, self.purpose) {
            _ if self.flags.dtype_role.is_some() => {}
            (Some(asked), _) => dtypes.retain(|&dtype| dtype == asked),
            (None, Purpose::Bench | Purpose::Large) => {
                // bf16, unless the op or the kernel that was named has no such form.
                let is_taken = |dtype| {
                    let problem = op
                        .shapes(Purpose::Bench, dtype, self.device)
                        .first()
                        .and_then(|shape| op.problem(dtype, shape).ok());
                    self.named
                        .zip(problem)
                        .is_none_or(|(kernel, problem)| kernel.check_dtypes(&problem).is_ok())
                };
                dtypes.sort_by_key(|&dtype| (!is_taken(dtype), dtype != DType::BF16));
                dtypes.truncate(1);
            }
            (None, _) => {}
        }
        dtypes
    }

    /// Of the ops that know most of its names, a row goes to each that it fits. If it fits none, the simplest says why.
    /// A row of only options stands for each op's own shapes with those options.
    fn problems_of_row(&self, row: &shapes::Row) -> Result<Vec<(&'static OpTable, Problem)>> {
        let (own_dtype, own_op) = (row.dtype()?, row.op()?);
        let at_row =
            |cause: tokenspeed_kernel::Error| Error::usage(format!("{}: {cause}", row.origin));
        let own_op = own_op
            .map(|name| registry()?.op(name.trim()))
            .transpose()
            .map_err(at_row)?;
        let mut ops: Vec<_> = self
            .ops
            .iter()
            .copied()
            .filter(|op| own_op.is_none_or(|own| own.name() == op.name()))
            .collect();
        // An empty K under a header of M, N and K is a mistake, and no shape of an op that has only M and N.
        let likest = ops.iter().map(|op| row.likeness(op)).max();
        ops.retain(|op| Some(row.likeness(op)) == likest);
        // M, N and K alone mean a product of full weights.
        let is_plain_product = |op: &&OpTable| op.name() == "gemm.mm" && !row.has_only_options(op);
        if ops.iter().any(is_plain_product) {
            ops.retain(|op| op.name() != "gemm.mm_w4");
        }
        ops.sort_by_key(|op| {
            op.keys()
                .iter()
                .filter(|key| key.kind == KeyKind::Size)
                .count()
        });
        let (mut problems, mut first_error) = (Vec::new(), None);
        for op in ops {
            row.check_spelling(op)?;
            let dtypes =
                own_dtype.map_or_else(|| self.dtypes(op, self.flags.dtype), |dtype| vec![dtype]);
            let mut outcomes = Vec::new();
            match row.shape(op) {
                Ok(given) => {
                    for dtype in dtypes {
                        let shapes = match row.has_only_options(op) {
                            true => self.default_shapes(op, dtype),
                            false => vec![Shape::new()],
                        };
                        let fit = |shape| {
                            op.problem(dtype, &with_options(shape, &given))
                                .map_err(at_row)
                        };
                        outcomes.extend(shapes.iter().map(fit));
                    }
                }
                Err(error) => outcomes.push(Err(error)),
            }
            for outcome in outcomes {
                match outcome {
                    Ok(problem) => problems.push((op, problem)),
                    Err(error) => drop(first_error.get_or_insert(error)),
                }
            }
        }
        first_error
            .filter(|_| problems.is_empty())
            .map_or(Ok(problems), Err)
    }

    /// With `--dtype-role`, keeps the problems in which that operand has the dtype.
    fn keep_role(&self, problems: &mut Vec<(String, &'static OpTable, Problem)>) -> Result<()> {
        let Some(role) = &self.flags.dtype_role else {
            return Ok(());
        };
        let wanted = self
            .flags
            .dtype
            .or((self.purpose == Purpose::Bench).then_some(DType::BF16));
        let mut roles = std::collections::BTreeSet::new();
        problems.retain(|(_, op, problem)| {
            let specs = op.operands(problem).unwrap_or_default();
            roles.extend(specs.iter().map(|spec| spec.role));
            specs
                .iter()
                .any(|spec| spec.role == role && wanted.is_none_or(|wanted| spec.dtype == wanted))
        });
        if roles.is_empty() || roles.contains(role.as_str()) {
            return Ok(());
        }
        Err(Error::usage(format!(
            "--dtype-role: no operand is called {role:?}; the roles are {}",
            Vec::from_iter(roles).join(", ")
        )))
    }
}
