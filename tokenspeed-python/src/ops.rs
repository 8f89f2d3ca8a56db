//! Calling the registry's ops, by their declarations alone.

use pyo3::{
    exceptions::{PyTypeError, PyValueError},
    prelude::*,
    types::{PyDict, PyTuple},
};
use tokenspeed_kernel::{
    __private::{OperandDims, Presence, ScalarDecl, ScalarKind, Schema, Usage, schema_of},
    Args, DType, Device, DeviceId, Error, KeyKind, OpTable, Scalar, registry, selection,
};

use crate::{
    describe::intern,
    dlpack::Imported,
    error::{exception, op_exception},
    kernels::scalar_object,
    streams::{CurrentContext, device_of_stream},
};

pub fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<OpFunction>()?;
    module.add_function(wrap_pyfunction!(op_functions, module)?)
}

/// One for each derived op.
#[pyfunction]
fn op_functions() -> PyResult<Vec<OpFunction>> {
    let ops = registry().map_err(exception)?.ops();
    Ok(ops.into_iter().filter_map(OpFunction::of).collect())
}

/// The Python type of a scalar.
#[derive(Clone, Copy)]
enum ScalarType {
    Bool,
    Int,
    Float,
    Str,
}

impl ScalarType {
    fn of(scalar: &ScalarDecl) -> Self {
        // A float takes an integer too, so it is tried first.
        let samples = [
            (Scalar::Float(0.5), Self::Float),
            (Scalar::Int(1), Self::Int),
            (Scalar::Flag(true), Self::Bool),
        ];
        let mut samples = samples.into_iter();
        let accepted = samples.find(|(sample, _)| (scalar.accepts)(Some(*sample)));
        accepted.map_or(Self::Str, |(_, accepted)| accepted)
    }

    fn name(self) -> &'static str {
        match self {
            Self::Bool => "bool",
            Self::Int => "int",
            Self::Float => "float",
            Self::Str => "str",
        }
    }
}

fn choices_of(scalar: &ScalarDecl) -> &'static [&'static str] {
    if let ScalarKind::Option { key, .. } = &scalar.kind
        && let KeyKind::Choice(choices) = key.kind
    {
        return choices;
    }
    &[]
}

/// Takes each of its op's `parameters` by position, or `None` for one that is left out, and then the stream.
#[pyclass(frozen, module = "tokenspeed_rs._native")]
struct OpFunction {
    op: &'static OpTable,
    schema: &'static Schema,
    scalar_types: Vec<ScalarType>,
}

#[pymethods]
impl OpFunction {
    #[getter]
    fn family(&self) -> &'static str {
        self.op.family()
    }

    #[getter]
    fn mode(&self) -> &'static str {
        self.op.mode()
    }

    /// The fields of a `Parameter` for each operand, then for each scalar.
    fn parameters<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyDict>>> {
        let mut parameters = Vec::new();
        for operand in self.schema.operands {
            let fields = PyDict::new(py);
            let kind = match operand.usage {
                Usage::Input => "input",
                Usage::Output => "output",
                Usage::InPlace => "in_place",
            };
            fields.set_item("name", operand.role)?;
            fields.set_item("kind", kind)?;
            fields.set_item("is_required", matches!(operand.presence, Presence::Always))?;
            if let OperandDims::Listed(dims, _) = operand.dims {
                fields.set_item("dims", dims)?;
            }
            parameters.push(fields);
        }

        for (scalar, scalar_type) in self.schema.scalars.iter().zip(&self.scalar_types) {
            let fields = PyDict::new(py);
            let default = match scalar.kind {
                ScalarKind::Option { off, .. } => off(),
                _ => None,
            };
            fields.set_item("name", scalar.name)?;
            fields.set_item("kind", scalar_type.name())?;
            fields.set_item("is_required", default.is_none() && !(scalar.accepts)(None))?;
            fields.set_item("choices", choices_of(scalar))?;
            if let Some(default) = default {
                fields.set_item("default", scalar_object(py, default)?)?;
            }
            parameters.push(fields);
        }
        Ok(parameters)
    }

    #[pyo3(signature = (*arguments))]
    fn __call__(&self, arguments: &Bound<'_, PyTuple>) -> PyResult<()> {
        let Schema {
            operands, scalars, ..
        } = self.schema;
        let stream = arguments.get_borrowed_item(operands.len() + scalars.len())?;
        let mut stream = stream.extract().map_err(|_| {
            PyTypeError::new_err("stream must be the handle of a CUDA stream, as an int")
        })?;
        let mut given = arguments.iter_borrowed();
        let mut tensors = Vec::with_capacity(operands.len());
        for (operand, object) in operands.iter().zip(&mut given) {
            if !object.is_none() || matches!(operand.presence, Presence::Always) {
                let tensor = Imported::new(operand.role, &object, &mut stream)?;
                tensors.push((tensor, operand.usage != Usage::Input));
            }
        }

        let (device, _context) = match common_device(&tensors).map_err(exception)? {
            DeviceId::Cuda(ordinal) => {
                let context = CurrentContext::save().map_err(exception)?;
                let device = device_of_stream(ordinal, stream.unwrap_or_default());
                (device.map_err(exception)?, Some(context))
            }
            _ => (Device::cpu(), None),
        };
        let mut args = Args::new();
        for ((scalar, &scalar_type), object) in scalars.iter().zip(&self.scalar_types).zip(given) {
            if !object.is_none() {
                args = with_scalar(args, scalar, scalar_type, &object)?;
            }
        }
        let args = with_views(args, self.schema, &tensors, &device).map_err(exception)?;
        // On a GPU too, a call can take long: it may load a module, or find the queue full.
        let run = || selection::run_args(self.op, &device, args);
        arguments.py().detach(run).map_err(op_exception)
    }
}

impl OpFunction {
    fn of(op: &'static OpTable) -> Option<Self> {
        let schema = schema_of(op)?;
        Some(Self {
            op,
            schema,
            scalar_types: schema.scalars.iter().map(ScalarType::of).collect(),
        })
    }
}

/// Each tensor, and whether the op writes it.
type Tensors<'py> = [(Imported<'py>, bool)];

fn common_device(tensors: &Tensors<'_>) -> Result<DeviceId, Error> {
    let Some((first, _)) = tensors.first() else {
        return Ok(DeviceId::Cpu);
    };
    match tensors.iter().find(|(it, _)| it.device() != first.device()) {
        None => Ok(first.device()),
        Some((other, _)) => Err(Error::invalid(format!(
            "{} is on {}, but {} is on {}",
            other.name(),
            other.device(),
            first.name(),
            first.device()
        ))),
    }
}

/// Checks what Rust's borrows would have: that no operand shares memory with an output.
fn with_views<'a>(
    mut args: Args<'a>,
    schema: &Schema,
    tensors: &'a Tensors<'_>,
    device: &Device,
) -> Result<Args<'a>, Error> {
    let mut problem_dtype = None;
    for (tensor, is_written) in tensors {
        let role = tensor.name();
        let first_dtype = *problem_dtype.get_or_insert(tensor.dtype()?);
        // Array libraries hold what is not a type of theirs as bytes.
        let is_bytes = tensor.dtype()? == DType::U8;
        let declared = is_bytes.then(|| schema.computed_dtype(role, first_dtype, &args));
        let meant = declared
            .flatten()
            .filter(|it| it.is_packed() || *it == DType::F8E8M0);
        // SAFETY: all are on the device, and the views are not used if any overlap.
        args = unsafe {
            match (is_written, meant) {
                (true, None) => args.with_output(role, tensor.view_mut(device)?),
                (true, Some(it)) => {
                    args.with_output(role, tensor.view_mut(device)?.reinterpret(it)?)
                }
                (false, None) => args.with_input(role, tensor.view(device)?),
                (false, Some(it)) => args.with_input(role, tensor.view(device)?.reinterpret(it)?),
            }
        };
    }

    // The outputs come last.
    let inputs = tensors.iter().filter(|(_, is_written)| !is_written).count();
    for (index, (output, written)) in args.layouts().enumerate().skip(inputs) {
        let mut earlier = args.layouts().take(index);
        if let Some((other, _)) = earlier.find(|(_, layout)| written.may_overlap(layout)) {
            return Err(Error::invalid(format!(
                "{output} is written, so it must not overlap {other}"
            )));
        }
    }
    Ok(args)
}

fn with_scalar<'a>(
    args: Args<'a>,
    scalar: &ScalarDecl,
    scalar_type: ScalarType,
    object: &Bound<'_, PyAny>,
) -> PyResult<Args<'a>> {
    let name = scalar.name;
    let refuse = |_| {
        let expected = scalar_type.name();
        PyTypeError::new_err(format!("{name} must be of type {expected}, not {object:?}"))
    };
    Ok(match scalar_type {
        ScalarType::Bool => args.with_scalar(name, object.extract::<bool>().map_err(refuse)?),
        ScalarType::Int => args.with_scalar(name, object.extract::<i64>().map_err(refuse)?),
        ScalarType::Float => args.with_scalar(name, object.extract::<f64>().map_err(refuse)?),
        ScalarType::Str => {
            let text: &str = object.extract().map_err(refuse)?;
            args.with_scalar(name, choice(scalar, text)?)
        }
    })
}

fn choice(scalar: &ScalarDecl, text: &str) -> PyResult<&'static str> {
    let choices = choices_of(scalar);
    match choices.iter().find(|&&choice| choice == text) {
        Some(choice) => Ok(choice),
        None if choices.is_empty() => Ok(intern(text)),
        None => Err(PyValueError::new_err(format!(
            "{} must be one of {}, not {text}",
            scalar.name,
            choices.join(", ")
        ))),
    }
}
