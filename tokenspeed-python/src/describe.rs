//! A call's dtype and shape, from any Python values.

use std::{cell::RefCell, collections::BTreeSet, sync::Mutex};

use pyo3::{
    prelude::*,
    sync::PyOnceLock,
    types::{PyBool, PyDict, PyFloat, PyInt, PyString, PyType},
};
use rustc_hash::FxHashMap;
use tokenspeed_kernel::{
    __private::{Call, Site, lock, named_site},
    DType, Value,
};

use crate::error::exception;

/// A profile keeps this many values apart that are no integers, since each stays until exit.
const MAX_PROFILE_TEXTS: usize = 1 << 12;
const OTHER_VALUES: &str = "<other values>";
const TENSOR: &str = "<tensor>";
const MAX_KNOWN_DTYPES: usize = 32;
const MAX_KNOWN_NAMES: usize = 1024;
/// Up to here, a float holds every integer.
const MAX_EXACT_FLOAT: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;

/// Texts that live as long as the process.
struct Texts {
    known: Mutex<BTreeSet<&'static str>>,
    limit: usize,
}

static NAMES: Texts = Texts::new(usize::MAX);
static PROFILE_VALUES: Texts = Texts::new(MAX_PROFILE_TEXTS);

impl Texts {
    const fn new(limit: usize) -> Self {
        Self {
            known: Mutex::new(BTreeSet::new()),
            limit,
        }
    }

    fn intern(&self, text: &str) -> &'static str {
        let mut known = lock(&self.known);
        if let Some(known) = known.get(text) {
            return known;
        }
        if known.len() >= self.limit {
            return OTHER_VALUES;
        }
        let copy = &*Box::leak(Box::from(text));
        known.insert(copy);
        copy
    }
}

/// The one `'static` copy of `text`.
pub fn intern(text: &str) -> &'static str {
    NAMES.intern(text)
}

/// The one `'static` copy of a shape's key.
fn key_of(key: &Bound<'_, PyAny>) -> PyResult<&'static str> {
    thread_local! {
        /// By address, since Python has one object for each keyword. Holding it keeps the address its own.
        static KNOWN: RefCell<FxHashMap<usize, (Py<PyString>, &'static str)>> = RefCell::default();
    }
    let address = key.as_ptr() as usize;
    if let Some(name) = KNOWN.with_borrow(|known| Some(known.get(&address)?.1)) {
        return Ok(name);
    }

    let text = key.str()?;
    let name = intern(&text.to_string_lossy());
    KNOWN.with_borrow_mut(|known| {
        if text.is(key) && known.len() < MAX_KNOWN_NAMES {
            known.insert(address, (text.clone().unbind(), name));
        }
    });
    Ok(name)
}

/// The kernel of these names. A call that ran while nothing was recorded must not fail now, so any
/// value stands for its text.
pub fn site_of(names: [&Bound<'_, PyAny>; 3]) -> PyResult<&'static Site> {
    type Known = FxHashMap<[usize; 3], ([Py<PyAny>; 3], &'static Site)>;
    thread_local! {
        /// By address, as for keys.
        static KNOWN: RefCell<Known> = RefCell::default();
    }
    let addresses = names.map(|name| name.as_ptr() as usize);
    if let Some(site) = KNOWN.with_borrow(|known| Some(known.get(&addresses)?.1)) {
        return Ok(site);
    }

    let [family, mode, kernel] = names;
    let family = family.str()?;
    let mode = mode.str()?;
    let kernel = match kernel.is_none() {
        true => PyString::new(kernel.py(), ""),
        false => kernel.str()?,
    };
    let site = named_site(
        &family.to_string_lossy(),
        &mode.to_string_lossy(),
        &kernel.to_string_lossy(),
    );
    let is_constant =
        |name: &&Bound<'_, PyAny>| name.is_none() || name.is_exact_instance_of::<PyString>();
    KNOWN.with_borrow_mut(|known| {
        if names.iter().all(is_constant) && known.len() < MAX_KNOWN_NAMES {
            known.insert(addresses, (names.map(|name| name.clone().unbind()), site));
        }
    });
    Ok(site)
}

/// The keys and values of a shape.
pub trait Entries<'py>: IntoIterator<Item = (Bound<'py, PyAny>, Bound<'py, PyAny>)> {}

impl<'py, T: IntoIterator<Item = (Bound<'py, PyAny>, Bound<'py, PyAny>)>> Entries<'py> for T {}

/// A call as a profile has it: a value is an integer, a boolean or text.
pub fn for_profile<'py>(
    dtype: &Bound<'py, PyAny>,
    shape: impl Entries<'py>,
) -> PyResult<Box<Call>> {
    describe(dtype, shape, |value| {
        if let Ok(float) = value.cast::<PyFloat>().map(|float| float.value())
            && float.fract() == 0.0
            && float.abs() <= MAX_EXACT_FLOAT
        {
            return Ok((float as i64).into());
        }
        Ok(PROFILE_VALUES
            .intern(&value.str()?.to_string_lossy())
            .into())
    })
}

/// A call as a capture has it: a value is any JSON, and what JSON lacks is its `str`.
pub fn for_capture<'py>(
    dtype: &Bound<'py, PyAny>,
    shape: impl Entries<'py>,
) -> PyResult<Box<Call>> {
    static DUMPS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = dtype.py();
    describe(dtype, shape, |value| {
        if let Ok(text) = value.cast::<PyString>() {
            return Ok(intern(&text.to_string_lossy()).into());
        }
        let options = PyDict::new(py);
        options.set_item("default", py.get_type::<PyString>())?;
        let dumps = DUMPS.import(py, "json", "dumps")?;
        let json: String = dumps.call((value,), Some(&options))?.extract()?;
        Ok(Value::Json(intern(&json)))
    })
}

fn describe<'py>(
    dtype: &Bound<'py, PyAny>,
    shape: impl Entries<'py>,
    other_value: impl Fn(&Bound<'_, PyAny>) -> PyResult<Value>,
) -> PyResult<Box<Call>> {
    let mut call = Box::<Call>::default();
    match dtype_of(dtype)? {
        NamedDType::Ours(dtype) => call.dtype = Some(dtype),
        NamedDType::Other(name) => call.shape.set("dtype", name),
        NamedDType::None => {}
    }
    for (key, value) in shape {
        let key = key_of(&key)?;
        let value = match flag_or_integer(&value) {
            Some(value) => value,
            None if is_tensor(&value) => TENSOR.into(),
            None => other_value(&value)?,
        };
        call.shape.set(key, value);
    }
    Ok(call)
}

/// Reading a tensor's elements would wait for its GPU, and break the capture of a CUDA graph.
fn is_tensor(value: &Bound<'_, PyAny>) -> bool {
    !value.is_instance_of::<PyInt>() && value.hasattr("__dlpack__").unwrap_or(false)
}

fn flag_or_integer(value: &Bound<'_, PyAny>) -> Option<Value> {
    if value.is_exact_instance_of::<PyInt>()
        && let Ok(integer) = value.extract::<i64>()
    {
        return Some(integer.into());
    }
    if let Ok(flag) = value.cast::<PyBool>() {
        return Some(flag.is_true().into());
    }
    if is_tensor(value) {
        return None;
    }
    let signed = value.extract::<i64>().map(Value::from);
    signed
        .or_else(|_| value.extract::<u64>().map(Value::from))
        .ok()
}

/// One of our dtypes, however Python spells it.
pub fn known_dtype(dtype: &Bound<'_, PyAny>) -> PyResult<DType> {
    dtype_name(dtype)?.parse().map_err(exception)
}

#[derive(Clone, Copy)]
enum NamedDType {
    Ours(DType),
    Other(&'static str),
    None,
}

fn dtype_of(dtype: &Bound<'_, PyAny>) -> PyResult<NamedDType> {
    thread_local! {
        /// By identity, as NumPy takes microseconds to name a dtype.
        static KNOWN: RefCell<Vec<(Py<PyAny>, NamedDType)>> = const { RefCell::new(Vec::new()) };
    }
    let known = KNOWN.with_borrow(|known| {
        let entry = known.iter().find(|(object, _)| dtype.is(object));
        entry.map(|(_, named)| *named)
    });
    if let Some(named) = known {
        return Ok(named);
    }

    let named = name_dtype(dtype)?;
    KNOWN.with_borrow_mut(|known| {
        if known.len() < MAX_KNOWN_DTYPES {
            known.push((dtype.clone().unbind(), named));
        }
    });
    Ok(named)
}

fn name_dtype(dtype: &Bound<'_, PyAny>) -> PyResult<NamedDType> {
    if dtype.is_none() {
        return Ok(NamedDType::None);
    }
    let name = dtype_name(dtype)?;
    Ok(match name.parse() {
        Ok(ours) => NamedDType::Ours(ours),
        Err(_) => NamedDType::Other(intern(&name)),
    })
}

fn dtype_name(dtype: &Bound<'_, PyAny>) -> PyResult<String> {
    // `numpy.float16` is a class.
    let name = match dtype.cast::<PyType>() {
        Ok(class) => class.name()?,
        Err(_) => dtype.str()?,
    };
    Ok(name.to_string_lossy().into_owned())
}
