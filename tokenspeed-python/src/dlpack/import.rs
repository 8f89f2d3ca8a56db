//! Other libraries' tensors, for us to view.

use std::{
    cell::RefCell,
    ffi::{c_int, c_void},
    mem::MaybeUninit,
    ptr, slice,
};

use pyo3::{
    exceptions::{PyTypeError, PyValueError},
    ffi, intern,
    prelude::*,
    sync::PyOnceLock,
    types::{PyDict, PyType},
};
use tokenspeed_kernel::{__private::Dims, DType, Device, DeviceId, Error, View, ViewMut};

use super::{
    DLDataType, DLDevice, DLManagedTensor, DLManagedTensorVersioned, DLTensor, Managed, READ_ONLY,
    VERSION,
};

const MAX_KNOWN_TYPES: usize = 32;

/// `DLPackExchangeAPI`: C functions that spare a call the Python methods, which take microseconds.
#[repr(C)]
struct ExchangeApi {
    version: [u32; 2],
    older: *const Self,
    _allocate_export_and_import: [*const c_void; 3],
    describe: Option<unsafe extern "C" fn(*mut ffi::PyObject, *mut DLTensor) -> c_int>,
    current_stream: Option<unsafe extern "C" fn(i32, i32, *mut *mut c_void) -> c_int>,
}

impl ExchangeApi {
    fn of(object: &Bound<'_, PyAny>) -> Option<&'static Self> {
        type Known = (Py<PyType>, Option<&'static ExchangeApi>);
        thread_local!(static KNOWN: RefCell<Vec<Known>> = const { RefCell::new(Vec::new()) });

        let class = object.get_type();
        let known = KNOWN.with_borrow(|known| {
            let entry = known.iter().find(|(known, _)| class.is(known));
            entry.map(|(_, api)| *api)
        });
        known.unwrap_or_else(|| {
            let api = Self::look_up(&class);
            KNOWN.with_borrow_mut(|known| {
                if known.len() < MAX_KNOWN_TYPES {
                    known.push((class.unbind(), api));
                }
            });
            api
        })
    }

    fn look_up(class: &Bound<'_, PyType>) -> Option<&'static Self> {
        let capsule = class.getattr("__dlpack_c_exchange_api__").ok()?;
        let mut api = content_of::<Self>(&capsule, c"dlpack_exchange_api")?;
        // SAFETY: the tables live as long as the process, and every version starts with these two fields.
        unsafe {
            while !api.is_null() && (*api).version[0] != VERSION[0] {
                api = (*api).older;
            }
            api.as_ref()
        }
    }
}

/// What `capsule` points to, if it is a capsule of that name.
fn content_of<T>(capsule: &Bound<'_, PyAny>, name: &std::ffi::CStr) -> Option<*const T> {
    // SAFETY: both functions take any object, and the second cannot fail after the first.
    unsafe {
        let is_valid = ffi::PyCapsule_IsValid(capsule.as_ptr(), name.as_ptr()) != 0;
        is_valid.then(|| ffi::PyCapsule_GetPointer(capsule.as_ptr(), name.as_ptr()) as *const T)
    }
}

/// A tensor of another library, whose memory is valid while this lives.
pub struct Imported<'py> {
    /// What messages call it.
    name: &'static str,
    address: u64,
    device: DeviceId,
    data_type: DLDataType,
    dims: Dims,
    strides: Dims,
    is_read_only: bool,
    /// The tensor, or its capsule.
    _owner: Bound<'py, PyAny>,
}

impl<'py> Imported<'py> {
    /// `stream` is where a GPU will use it. If that is not yet known, it becomes the current stream
    /// of the tensor's library.
    pub fn new(
        name: &'static str,
        object: &Bound<'py, PyAny>,
        stream: &mut Option<usize>,
    ) -> PyResult<Self> {
        let Some(ExchangeApi {
            describe: Some(describe),
            current_stream: Some(current_stream),
            ..
        }) = ExchangeApi::of(object)
        else {
            return Self::from_capsule(name, ask_for_capsule(name, object, stream)?);
        };

        let succeed = |status| match status {
            0 => Ok(()),
            _ => {
                // PyTorch's message goes on with a C++ stack.
                let message = PyErr::fetch(object.py()).value(object.py()).to_string();
                let cause = message.lines().next().unwrap_or_default();
                Err(PyValueError::new_err(format!("{name}: {cause}")))
            }
        };
        let mut tensor = MaybeUninit::uninit();
        // SAFETY: the functions are those of the object's type, and fill their last arguments.
        unsafe {
            succeed(describe(object.as_ptr(), tensor.as_mut_ptr()))?;
            let tensor = tensor.assume_init();
            let imported = Self::of(name, &tensor, false, object.clone())?;
            if stream.is_none() && imported.device.is_cuda() {
                let DLDevice { kind, ordinal } = tensor.device;
                let mut handle = ptr::null_mut();
                succeed(current_stream(kind, ordinal, &mut handle))?;
                *stream = Some(handle as usize);
            }
            Ok(imported)
        }
    }

    /// The capsule is not consumed, so it frees the tensor when it is dropped.
    fn from_capsule(name: &'static str, capsule: Bound<'py, PyAny>) -> PyResult<Self> {
        type Versioned = DLManagedTensorVersioned;
        let versioned = content_of::<Versioned>(&capsule, Versioned::CAPSULE_NAME);
        let legacy = content_of::<DLManagedTensor>(&capsule, DLManagedTensor::CAPSULE_NAME);
        // SAFETY: a capsule's name and version say what it points to.
        unsafe {
            match (versioned, legacy) {
                (Some(managed), _) if (*managed).version[0] == VERSION[0] => {
                    let is_read_only = (*managed).flags & READ_ONLY != 0;
                    Self::of(name, &(*managed).tensor, is_read_only, capsule)
                }
                (_, Some(managed)) => Self::of(name, &(*managed).tensor, false, capsule),
                _ => Err(PyTypeError::new_err(format!(
                    "the __dlpack__ of {name} gave no capsule of version 1 or earlier"
                ))),
            }
        }
    }

    /// # Safety
    ///
    /// `tensor` is valid, and `owner` keeps its elements alive.
    unsafe fn of(
        name: &'static str,
        tensor: &DLTensor,
        is_read_only: bool,
        owner: Bound<'py, PyAny>,
    ) -> PyResult<Self> {
        let refuse = |fault: &str| PyValueError::new_err(format!("{name} {fault}"));
        let rank = tensor.ndim as usize;
        let list = |first: *const i64| match first.is_null() {
            true => &[][..],
            // SAFETY: the caller's promise.
            false => unsafe { slice::from_raw_parts(first, rank) },
        };
        let dims = Dims::from_iter(list(tensor.shape).iter().map(|&size| size as usize));
        let mut strides = Dims::new();
        for (dim, &size) in dims.iter().enumerate() {
            strides.push(match list(tensor.strides).get(dim) {
                None => dims[dim + 1..].iter().product(),
                Some(..0) if size > 1 => return Err(refuse("has a negative stride")),
                Some(stride) => stride.unsigned_abs() as usize,
            });
        }

        let device = tensor.device.id();
        Ok(Self {
            name,
            address: tensor.data as u64 + tensor.byte_offset,
            device: device.ok_or_else(|| refuse("is neither on the CPU nor on a CUDA device"))?,
            data_type: tensor.dtype,
            dims,
            strides,
            is_read_only,
            _owner: owner,
        })
    }

    pub fn name(&self) -> &'static str {
        self.name
    }

    pub fn device(&self) -> DeviceId {
        self.device
    }

    /// # Safety
    ///
    /// It is on `device`, and nothing writes it while the view lives.
    pub unsafe fn view(&self, device: &Device) -> Result<View<'_>, Error> {
        let Self { dims, strides, .. } = self;
        // SAFETY: the producer vouches for the elements.
        let view =
            unsafe { View::from_raw_strided(device, self.address, self.dtype()?, dims, strides) };
        view.map_err(|error| self.blame(error))
    }

    /// # Safety
    ///
    /// It is on `device`, and nothing else uses it while the view lives.
    pub unsafe fn view_mut(&self, device: &Device) -> Result<ViewMut<'_>, Error> {
        let Self { dims, strides, .. } = self;
        if self.is_read_only {
            return Err(Error::invalid(format!("{} is read-only", self.name)));
        }
        // SAFETY: the producer vouches for the elements.
        let view = unsafe {
            ViewMut::from_raw_strided(device, self.address, self.dtype()?, dims, strides)
        };
        view.map_err(|error| self.blame(error))
    }

    /// The elements in row-major order, if they are float64 or integers on the host, and of `dims`.
    pub fn to_f64(&self, dims: &[usize]) -> Result<Vec<f64>, Error> {
        let refuse = |fault| Err(Error::invalid(format!("{} must {fault}", self.name)));
        let integers = self.data_type.dtype().filter(|dtype| dtype.is_integer());
        if self.device.is_cuda() {
            return refuse("be on the CPU".into());
        }
        if integers.is_none() && self.data_type != DLDataType::F64 {
            let actual = self.data_type.name();
            return refuse(format!("be float64 or integers, not {actual}"));
        }
        if *self.dims != *dims {
            return refuse(format!("have the dims {dims:?}, not {:?}", self.dims));
        }

        let size = usize::from(self.data_type.bits / 8);
        let element = |mut index: usize| {
            let mut offset = 0;
            for (len, stride) in dims.iter().zip(&self.strides).rev() {
                offset += index % len * stride;
                index /= len;
            }
            let first = (self.address as usize + offset * size) as *const u8;
            // SAFETY: the producer vouches for every element that the strides reach.
            unsafe {
                match integers {
                    Some(dtype) => dtype.decode_at(slice::from_raw_parts(first, size), 0),
                    None => first.cast::<f64>().read_unaligned(),
                }
            }
        };
        Ok((0..dims.iter().product()).map(element).collect())
    }

    pub fn dtype(&self) -> Result<DType, Error> {
        self.data_type.dtype().ok_or_else(|| {
            let actual = self.data_type.name();
            Error::invalid(format!("{} is {actual}, which no op takes", self.name))
        })
    }

    fn blame(&self, error: Error) -> Error {
        Error::invalid(format!("{}: {error}", self.name))
    }
}

fn ask_for_capsule<'py>(
    name: &str,
    object: &Bound<'py, PyAny>,
    stream: &mut Option<usize>,
) -> PyResult<Bound<'py, PyAny>> {
    /// DLPack's number for the stream whose handle is null.
    const LEGACY_DEFAULT_STREAM: usize = 1;
    static CURRENT_STREAM: PyOnceLock<Py<PyAny>> = PyOnceLock::new();

    let py = object.py();
    let Ok(export) = object.getattr(intern!(py, "__dlpack__")) else {
        let class = object.get_type().name()?;
        let message = format!("{name} must be a tensor that speaks DLPack, not {class}");
        return Err(PyTypeError::new_err(message));
    };
    let options = PyDict::new(py);
    let device = object.call_method0(intern!(py, "__dlpack_device__"))?;
    let (kind, ordinal) = device.extract()?;
    if (DLDevice { kind, ordinal })
        .id()
        .is_some_and(DeviceId::is_cuda)
    {
        let handle = match *stream {
            Some(handle) => handle,
            None => CURRENT_STREAM
                .import(py, "tokenspeed_rs._streams", "current_stream")?
                .call1((object, ordinal))?
                .extract()?,
        };
        *stream = Some(handle);
        options.set_item(intern!(py, "stream"), handle.max(LEGACY_DEFAULT_STREAM))?;
    }

    let max_version = intern!(py, "max_version");
    options.set_item(max_version, (VERSION[0], VERSION[1]))?;
    match export.call((), Some(&options)) {
        // The protocol says to ask a producer from before version 1 again.
        Err(error) if error.is_instance_of::<PyTypeError>(py) => {
            options.del_item(max_version)?;
            export.call((), Some(&options))
        }
        capsule => capsule,
    }
}
