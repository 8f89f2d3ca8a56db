//! Ops that are declared in Python.

use std::{
    collections::{BTreeMap, HashMap},
    panic::AssertUnwindSafe,
    sync::Mutex,
};

use pyo3::{exceptions::PyValueError, prelude::*, types::PyDict};
use tokenspeed_kernel::{
    __private::{OpFunctions, RunTimeOp, lock},
    DType, Error, Expected, Fill, Key, OpTable, OperandSpec, Operands, Problem, Purpose, Shape,
    registry,
};

use crate::{
    describe::{intern, known_dtype},
    dlpack::{Imported, Operand},
    error::{exception, kernel_error},
    kernels::shape_object,
};

/// By name. The registry knows an op only once it has a kernel.
static DECLARED: Mutex<BTreeMap<String, OpTable>> = Mutex::new(BTreeMap::new());

pub fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(declare_op, module)?)
}

/// The op called `family.mode`, wherever it was declared.
pub fn find_op(name: &str) -> Result<OpTable, Error> {
    match lock(&DECLARED).get(name) {
        Some(op) => Ok(*op),
        None => registry()?.op(name).copied(),
    }
}

/// The constants of a `Declaration`.
#[derive(FromPyObject)]
struct Constants<'py> {
    family: String,
    mode: String,
    sizes: Vec<String>,
    dtypes: Vec<Bound<'py, PyAny>>,
    roles: Vec<String>,
    weights: Vec<String>,
    shapes: Vec<BTreeMap<String, usize>>,
    verify_shapes: Vec<BTreeMap<String, usize>>,
}

#[pyfunction]
fn declare_op(declaration: &Bound<'_, PyAny>) -> PyResult<()> {
    let constants: Constants<'_> = declaration.extract()?;
    let name = format!("{}.{}", constants.family, constants.mode);
    if find_op(&name).is_ok() {
        return Err(PyValueError::new_err(format!(
            "the op {name} exists already"
        )));
    }

    let interned = |names: &[String]| Vec::from_iter(names.iter().map(|name| intern(name)));
    let shape = |sizes: &BTreeMap<String, usize>| {
        let with = |shape: Shape, (key, &size): (&String, _)| shape.with(intern(key), size);
        sizes.iter().fold(Shape::new(), with)
    };
    let keys = interned(&constants.sizes).into_iter().map(Key::size);
    let dtypes: PyResult<Vec<_>> = constants.dtypes.iter().map(known_dtype).collect();
    let functions = Box::leak(Box::new(PythonOp {
        declaration: AssertUnwindSafe(declaration.clone().unbind()),
        shapes: constants.shapes.iter().map(shape).collect(),
        verify_shapes: constants.verify_shapes.iter().map(shape).collect(),
        specs: Mutex::default(),
    }));
    let op = OpTable::at_run_time(Box::leak(Box::new(RunTimeOp {
        family: intern(&constants.family),
        mode: intern(&constants.mode),
        keys: Vec::from_iter(keys).leak(),
        dtypes: dtypes?.leak(),
        roles: interned(&constants.roles).leak(),
        weights: interned(&constants.weights).leak(),
        functions,
    })));

    for shape in functions.shapes.iter().chain(&functions.verify_shapes) {
        let refuse = |error| PyValueError::new_err(format!("the shape {shape} of {name}: {error}"));
        for &dtype in op.dtypes() {
            let problem = op.problem(dtype, shape).map_err(refuse)?;
            op.cost(&problem).map_err(exception)?;
        }
    }
    lock(&DECLARED).insert(name, op);
    Ok(())
}

#[derive(Debug)]
struct PythonOp {
    /// A Python object answers for its own state after an exception.
    declaration: AssertUnwindSafe<Py<PyAny>>,
    shapes: Vec<Shape>,
    verify_shapes: Vec<Shape>,
    /// Each call of a kernel asks for these, inside its time on the CPU.
    specs: Mutex<HashMap<Problem, Vec<OperandSpec>>>,
}

/// What `Declaration.operands` gives for each.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Described<'py> {
    role: String,
    dtype: Option<Bound<'py, PyAny>>,
    dims: Vec<usize>,
    range: Option<(f64, f64)>,
    is_read: bool,
    is_written: bool,
}

impl Described<'_> {
    fn spec(&self, of_problem: DType) -> PyResult<OperandSpec> {
        let dtype = self.dtype.as_ref().map_or(Ok(of_problem), known_dtype)?;
        let mut spec = OperandSpec::input(intern(&self.role), dtype, &self.dims);
        spec.is_output = self.is_written;
        Ok(match self.range {
            _ if !self.is_read => spec.filled(Fill::Poison),
            Some((low, high)) => spec.filled(Fill::Uniform(low, high)),
            None => spec,
        })
    }
}

/// `tokenspeed_rs.Expected`.
#[derive(FromPyObject)]
struct Given<'py> {
    values: Bound<'py, PyAny>,
    errors: Option<Bound<'py, PyAny>>,
    intermediate_errors: Option<Bound<'py, PyAny>>,
}

impl Given<'_> {
    fn expected(&self, spec: &OperandSpec, problem: &Problem) -> PyResult<Expected> {
        let read = |name, object| {
            let tensor = Imported::new(name, object, &mut None)?;
            tensor.to_f64(&spec.dims).map_err(exception)
        };
        let values = read(spec.role, &self.values)?;
        let bounds = |given, default_share| -> PyResult<Vec<f32>> {
            let bounds = match given {
                Some(given) => match Bound::hasattr(given, "__dlpack__")? {
                    true => read("the errors", given)?,
                    false => vec![given.extract()?; values.len()],
                },
                None if spec.dtype.is_integer() => vec![0.0; values.len()],
                None => default_bounds(&values, default_share),
            };
            Ok(bounds.into_iter().map(|bound| bound as f32).collect())
        };

        let errors = bounds(self.errors.as_ref(), arithmetic_share(&problem.shape))?;
        let one_rounding = problem.dtype.rounding_error(1.0);
        let intermediate_errors = bounds(self.intermediate_errors.as_ref(), one_rounding)?;
        Ok(Expected::new(spec.role, values, errors).with_intermediate_errors(intermediate_errors))
    }
}

/// Four standard deviations of a sum along the largest size, and a few approximate functions.
fn arithmetic_share(shape: &Shape) -> f64 {
    let sizes = shape.iter().filter_map(|(key, _)| shape.size(key).ok());
    let longest_sum = sizes.max().unwrap_or(1) as f64;
    (4.0 * longest_sum.sqrt() + 16.0) * DType::F32.rounding_error(1.0)
}

/// A value that is small by cancellation errs as much as a typical one.
fn default_bounds(values: &[f64], share: f64) -> Vec<f64> {
    let finite = values.iter().filter(|value| value.is_finite());
    // The median, since one large value must not loosen the check of all others.
    let mut magnitudes = Vec::from_iter(finite.map(|value| value.abs()).filter(|&it| it > 0.0));
    let typical = match magnitudes.len() {
        0 => 0.0,
        count => {
            let (_, median, _) = magnitudes.select_nth_unstable_by(count / 2, f64::total_cmp);
            *median
        }
    };
    let bound = |value: &f64| share * (value.abs() + typical);
    values.iter().map(bound).collect()
}

impl PythonOp {
    /// Calls a method of the declaration that takes a shape. Its `ValueError` says why that is no problem.
    fn ask<T>(
        &self,
        method: &str,
        problem: &Problem,
        convert: impl FnOnce(Bound<'_, PyAny>) -> PyResult<T>,
    ) -> Result<T, Error> {
        Python::attach(|py| {
            let shape = shape_object(py, &problem.shape);
            let answer =
                shape.and_then(|shape| self.declaration.bind(py).call_method1(method, (shape,)));
            let refuse = |raised: PyErr| Error::invalid(raised.value(py).to_string());
            answer.and_then(convert).map_err(refuse)
        })
    }
}

impl OpFunctions for PythonOp {
    fn operands(&self, problem: &Problem) -> Result<Vec<OperandSpec>, Error> {
        if let Some(known) = lock(&self.specs).get(problem) {
            return Ok(known.clone());
        }
        let specs: Vec<_> = self.ask("operands", problem, |answer| {
            let operands: Vec<Described<'_>> = answer.extract()?;
            operands.iter().map(|it| it.spec(problem.dtype)).collect()
        })?;
        lock(&self.specs).insert(problem.clone(), specs.clone());
        Ok(specs)
    }

    fn reference(&self, operands: &Operands) -> Result<Vec<Expected>, Error> {
        let problem = operands.problem();
        let specs = self.operands(problem)?;
        let mut inputs = Vec::new();
        for spec in specs.iter().filter(|spec| !spec.fill.is_poison()) {
            inputs.push((spec.role, Operand::widened(operands.get(spec.role)?)?));
        }
        Python::attach(|py| {
            let call = || -> PyResult<Vec<Expected>> {
                let fields = PyDict::new(py);
                for (role, operand) in inputs {
                    fields.set_item(role, operand)?;
                }
                fields.set_item("shape", shape_object(py, &problem.shape)?)?;
                let declaration = self.declaration.bind(py);
                let given: Vec<Given<'_>> =
                    declaration.call_method1("expected", (fields,))?.extract()?;
                let outputs = specs.iter().filter(|spec| spec.is_output).zip(given);
                outputs
                    .map(|(spec, it)| it.expected(spec, problem))
                    .collect()
            };
            call().map_err(|raised| kernel_error(py, raised))
        })
    }

    fn flops(&self, problem: &Problem) -> Result<f64, Error> {
        self.ask("flops", problem, |answer| answer.extract())
    }

    fn shapes(&self, purpose: Purpose) -> Vec<Shape> {
        match purpose {
            Purpose::Bench => self.shapes.clone(),
            _ => self.verify_shapes.clone(),
        }
    }
}
