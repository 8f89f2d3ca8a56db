//! Python functions as kernels of the registry.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
};

use pyo3::{
    IntoPyObjectExt,
    exceptions::PyValueError,
    intern,
    prelude::*,
    types::{PyDict, PyType},
};
use tokenspeed_kernel::{
    __private::{argument_names, lock},
    Args, Device, Error, Kernel, KernelBuilder, OpTable, Scalar, Shape, Tolerance, Value,
};

use crate::{
    declared_ops::find_op,
    describe::known_dtype,
    dlpack::Operand,
    error::{Unsupported, exception, kernel_error},
    streams::{keep_stream, stream_handle},
};

static NAMES: Mutex<Vec<&str>> = Mutex::new(Vec::new());

pub fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("Unsupported", module.py().get_type::<Unsupported>())?;
    module.add_class::<Operand>()?;
    module.add_function(wrap_pyfunction!(register_kernel, module)?)
}

pub fn is_in_python(kernel: &Kernel) -> bool {
    let names = lock(&NAMES);
    names.contains(&kernel.name())
}

/// The decorator's options.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Options<'py> {
    op: String,
    name: String,
    module: String,
    location: String,
    solution: String,
    priority: u8,
    device: Option<String>,
    min_arch: Option<u32>,
    max_arch: Option<u32>,
    tags: Vec<String>,
    /// By role. The empty role stands for the problem's dtype.
    dtypes: BTreeMap<String, Vec<Bound<'py, PyAny>>>,
    supports: Vec<String>,
    configs: Vec<String>,
    tolerance: String,
}

impl Options<'_> {
    fn builder(&self, op: OpTable) -> PyResult<KernelBuilder> {
        fn texts(owned: &[String]) -> Vec<&str> {
            owned.iter().map(String::as_str).collect()
        }
        let tolerance = match self.tolerance.as_str() {
            "strict" => Tolerance::Strict,
            "common" => Tolerance::Common,
            other => {
                let message = format!("unknown tolerance {other:?}; expected strict, common");
                return Err(PyValueError::new_err(message));
            }
        };
        let mut builder = Kernel::builder(op, &self.name)
            .defined_in(&self.module, &self.location)
            .solution(&self.solution)
            .priority(self.priority)
            .tags(&texts(&self.tags))
            .supports(&texts(&self.supports))
            .configs(&texts(&self.configs))
            .tolerance(tolerance);
        builder = match self.device.as_deref() {
            None => builder,
            Some("cpu") => builder.on_cpu(),
            Some("cuda") => builder.on_cuda(),
            Some(other) => {
                let message = format!("unknown device {other:?}; expected cpu, cuda");
                return Err(PyValueError::new_err(message));
            }
        };
        if let Some(arch) = self.min_arch {
            builder = builder.min_arch(arch);
        }
        if let Some(arch) = self.max_arch {
            builder = builder.max_arch(arch);
        }
        for (role, dtypes) in &self.dtypes {
            let dtypes: PyResult<Vec<_>> = dtypes.iter().map(known_dtype).collect();
            builder = builder.dtypes_of(role, &dtypes?);
        }
        Ok(builder)
    }
}

/// The user's functions, and what their arguments are made from.
struct PythonKernel {
    run: Py<PyAny>,
    prepare: Option<Py<PyAny>>,
    op_class: Py<PyType>,
    /// `op.config` by label, and under `None` where no configuration is asked for.
    configs: Py<PyDict>,
    op: OpTable,
    argument_names: Vec<&'static str>,
    is_running: AtomicBool,
}

#[pyfunction]
fn register_kernel(
    run: Py<PyAny>,
    prepare: Option<Py<PyAny>>,
    op_class: Py<PyType>,
    configs: Py<PyDict>,
    options: Options<'_>,
) -> PyResult<()> {
    let op = find_op(&options.op).map_err(exception)?;
    let builder = options.builder(op)?;
    let kernel = Arc::new(PythonKernel {
        run,
        prepare,
        op_class,
        configs,
        op,
        argument_names: argument_names(&op),
        is_running: AtomicBool::new(false),
    });

    let registered = match kernel.prepare {
        None => builder.register(move |device, args| kernel.run(device, &args, None)),
        Some(_) => {
            let preparer = kernel.clone();
            builder.register_with_prepare(
                move |device, weights| preparer.prepare(device, &weights),
                move |device, args, prepared| kernel.run(device, &args, Some(prepared)),
            )
        }
    };
    let name = registered.map_err(exception)?.name();
    lock(&NAMES).push(name);
    Ok(())
}

impl PythonKernel {
    /// The weights are copies, because what `prepare` returns is often a view of them.
    fn prepare(&self, device: &Device, weights: &Args<'_>) -> Result<Py<PyAny>, Error> {
        let mut operands = Vec::new();
        for (role, layout) in weights.layouts() {
            operands.push((role, Operand::copy(device, layout)?));
        }
        Python::attach(|py| {
            let call = || {
                let fields = PyDict::new(py);
                for role in self
                    .argument_names
                    .iter()
                    .filter(|it| self.op.is_weight(it))
                {
                    fields.set_item(role, py.None())?;
                }
                for (role, operand) in operands {
                    fields.set_item(role, operand)?;
                }
                let op = self.new_op(device, &fields)?;
                let prepare = self.prepare.as_ref().into_bound_py_any(py)?;
                prepare.call1((op,)).map(Bound::unbind)
            };
            call().map_err(|raised| kernel_error(py, raised))
        })
    }

    fn run(
        &self,
        device: &Device,
        args: &Args<'_>,
        prepared: Option<&Py<PyAny>>,
    ) -> Result<(), Error> {
        // Selection then goes on to the next kernel.
        if self.is_running.swap(true, Ordering::Relaxed) {
            return Err(Error::unsupported("it has called its own op"));
        }
        let outcome = self.call(device, args, prepared);
        self.is_running.store(false, Ordering::Relaxed);
        outcome
    }

    fn call(
        &self,
        device: &Device,
        args: &Args<'_>,
        prepared: Option<&Py<PyAny>>,
    ) -> Result<(), Error> {
        let shape = &args.problem()?.shape;
        Python::attach(|py| {
            let mut operands = Vec::new();
            for (role, layout) in args.layouts() {
                let is_output = args.input(role).is_err();
                let operand = Bound::new(py, Operand::borrow(device, layout, is_output)?);
                operands.push((role, operand.map_err(|raised| kernel_error(py, raised))?));
            }

            let call = || {
                let fields = PyDict::new(py);
                for name in &self.argument_names {
                    fields.set_item(name, py.None())?;
                }
                for (role, operand) in &operands {
                    fields.set_item(role, operand)?;
                }
                for (name, scalar) in args.scalars() {
                    fields.set_item(name, scalar_object(py, scalar)?)?;
                }
                fields.set_item(intern!(py, "shape"), shape_object(py, shape)?)?;
                let op = self.new_op(device, &fields)?;
                match prepared {
                    Some(prepared) => self.run.bind(py).call1((op, prepared)),
                    None => self.run.bind(py).call1((op,)),
                }
            };
            let outcome = call().map(drop);

            for (_, operand) in &operands {
                operand.get().expire();
            }
            outcome.map_err(|raised| kernel_error(py, raised))
        })
    }

    fn new_op<'py>(
        &self,
        device: &Device,
        fields: &Bound<'py, PyDict>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = fields.py();
        keep_stream(device).map_err(exception)?;
        fields.set_item(intern!(py, "device"), device.id().to_string())?;
        fields.set_item(intern!(py, "stream"), stream_handle(device))?;
        let config = self.configs.bind(py).get_item(device.config())?;
        fields.set_item(intern!(py, "config"), config)?;
        self.op_class.bind(py).call((), Some(fields))
    }
}

pub fn scalar_object(py: Python<'_>, scalar: Scalar) -> PyResult<Bound<'_, PyAny>> {
    match scalar {
        Scalar::Flag(flag) => flag.into_bound_py_any(py),
        Scalar::Int(integer) => integer.into_bound_py_any(py),
        Scalar::Float(float) => float.into_bound_py_any(py),
        choice => choice.to_string().into_bound_py_any(py),
    }
}

pub fn shape_object<'py>(py: Python<'py>, shape: &Shape) -> PyResult<Bound<'py, PyDict>> {
    let values = PyDict::new(py);
    for (key, value) in shape.iter() {
        match value {
            Value::Size(size) => values.set_item(key, size)?,
            Value::Negative(negative) => values.set_item(key, negative)?,
            Value::Flag(flag) => values.set_item(key, flag)?,
            choice => values.set_item(key, choice.to_string())?,
        }
    }
    Ok(values)
}
