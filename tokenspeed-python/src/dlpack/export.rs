//! Our tensors, for other libraries to view.

use std::{
    any::Any,
    ffi::c_void,
    ptr,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use pyo3::{exceptions::PyBufferError, ffi, prelude::*, types::PyTuple};
use tokenspeed_kernel::{__private::MemoryPin, DType, Device, DeviceId, Error, Layout, Tensor};

use super::{
    DLDataType, DLDevice, DLManagedTensor, DLManagedTensorVersioned, DLTensor, Managed, READ_ONLY,
    VERSION,
};
use crate::streams::stream_handle;

/// What a consumer gets a pointer to. It sees only the first field.
#[repr(C)]
struct Export<M> {
    managed: M,
    _elements: Arc<Elements>,
}

/// # Safety
///
/// `managed` is that of a boxed [`Export`], and is not used again.
unsafe extern "C" fn delete<M>(managed: *mut M) {
    // SAFETY: the caller's promise.
    drop(unsafe { Box::from_raw(managed.cast::<Export<M>>()) });
}

/// # Safety
///
/// `capsule` is being freed, and was made by [`into_capsule`] for the same `M`.
unsafe extern "C" fn delete_unless_consumed<M: Managed>(capsule: *mut ffi::PyObject) {
    let name = M::CAPSULE_NAME.as_ptr();
    // SAFETY: under its first name, the capsule still owns the box.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, name) != 0 {
            delete::<M>(ffi::PyCapsule_GetPointer(capsule, name).cast());
        }
    }
}

fn into_capsule<'py, M: Managed>(
    py: Python<'py>,
    managed: M,
    elements: &Arc<Elements>,
) -> PyResult<Bound<'py, PyAny>> {
    let export = Box::into_raw(Box::new(Export {
        managed,
        _elements: elements.clone(),
    }));
    let name = M::CAPSULE_NAME.as_ptr();
    // SAFETY: the name is static, the destructor fits the pointer, and the result is a new reference.
    unsafe {
        let capsule = ffi::PyCapsule_New(export.cast(), name, Some(delete_unless_consumed::<M>));
        Bound::from_owned_ptr_or_err(py, capsule)
    }
}

/// Shared by an operand and all views of it.
struct Elements {
    address: u64,
    device: DeviceId,
    data_type: DLDataType,
    dims: Vec<i64>,
    strides: Vec<i64>,
    /// What keeps the memory alive, unless a running call has borrowed it.
    owner: OnceLock<Box<dyn Any + Send + Sync>>,
}

/// An operand of a kernel's call. `from_dlpack` of NumPy or PyTorch views it with no copy.
#[pyclass(frozen, module = "tokenspeed_rs")]
pub struct Operand {
    elements: Arc<Elements>,
    dtype_name: &'static str,
    stream: Option<usize>,
    is_writable: bool,
    has_expired: AtomicBool,
}

impl Operand {
    /// The memory of `layout`, until [`expire`](Self::expire). Packed elements are given as bytes.
    pub fn borrow(device: &Device, layout: &Layout, is_writable: bool) -> Result<Self, Error> {
        let signed = |sizes: &[usize]| Vec::from_iter(sizes.iter().map(|&size| size as i64));
        let dtype = layout.dtype();
        let mut dims = signed(layout.dims());
        let mut strides = signed(layout.strides());
        if dtype.is_packed() {
            let (Some(width), Some((1, outer))) = (dims.last_mut(), strides.split_last_mut())
            else {
                let reason = format!("a Python kernel needs contiguous rows of {dtype}");
                return Err(Error::Unsupported(reason));
            };
            *width /= 2;
            outer.iter_mut().for_each(|stride| *stride /= 2);
        }

        let elements = Elements {
            address: match device.id().is_cuda() {
                false => layout.strided_host_address()?,
                true => layout.strided_cuda_address(device)?,
            },
            device: device.id(),
            data_type: DLDataType::of(dtype).unwrap_or(DLDataType::new(DLDataType::UINT, 8)),
            dims,
            strides,
            owner: OnceLock::new(),
        };
        Ok(Self {
            elements: Arc::new(elements),
            dtype_name: dtype.name(),
            stream: stream_handle(device),
            is_writable,
            has_expired: AtomicBool::new(false),
        })
    }

    /// A copy with the same strides, which lasts as long as any view of it.
    pub fn copy(device: &Device, layout: &Layout) -> Result<Self, Error> {
        let copy = Tensor::copy_of(device, layout)?;
        let operand = Self::borrow(device, &copy, true)?;
        operand.elements.owner.get_or_init(|| Box::new(copy));
        Ok(operand)
    }

    /// A copy on the host, in float64 or int64.
    pub fn widened(tensor: &Tensor) -> Result<Self, Error> {
        let words: Vec<i64> = match tensor.dtype() {
            DType::I64 => tensor.to_vec()?,
            dtype => {
                let word = |value: f64| match dtype.is_integer() {
                    true => value as i64,
                    false => value.to_bits() as i64,
                };
                tensor.to_f64()?.into_iter().map(word).collect()
            }
        };
        let (data_type, dtype_name) = match tensor.dtype().is_integer() {
            true => (DLDataType::new(DLDataType::INT, 64), "int64"),
            false => (DLDataType::F64, "float64"),
        };
        let dims = Vec::from_iter(tensor.dims().iter().map(|&size| size as i64));
        let stride = |dim: usize| dims[dim + 1..].iter().product();
        let elements = Elements {
            address: words.as_ptr() as u64,
            device: DeviceId::Cpu,
            data_type,
            strides: (0..dims.len()).map(stride).collect(),
            dims,
            owner: OnceLock::from(Box::new(words) as Box<_>),
        };
        Ok(Self {
            elements: Arc::new(elements),
            dtype_name,
            stream: None,
            is_writable: true,
            has_expired: AtomicBool::new(false),
        })
    }

    /// Refuses further views. Those that live on cannot be taken back, so they keep the memory.
    pub fn expire(&self) {
        self.has_expired.store(true, Relaxed);
        let elements = &self.elements;
        if Arc::strong_count(elements) > 1 {
            let pin = || Box::new(MemoryPin::at(elements.address)) as Box<_>;
            elements.owner.get_or_init(pin);
        }
    }
}

#[pymethods]
impl Operand {
    /// Its sizes.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.elements.dims)
    }

    /// Its dtype's name, such as `bf16`.
    #[getter]
    fn dtype(&self) -> &'static str {
        self.dtype_name
    }

    /// The handle of the CUDA stream to work on, or `None` on the CPU.
    #[getter]
    fn stream(&self) -> Option<usize> {
        self.stream
    }

    fn __dlpack_device__(&self) -> (i32, i32) {
        let DLDevice { kind, ordinal } = DLDevice::of(self.elements.device);
        (kind, ordinal)
    }

    /// The consumer's stream is not made to wait: a kernel must work on the operand's own.
    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<i64>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        /// The stream of a consumer that asks for no synchronisation.
        const NO_STREAM: i64 = -1;

        let elements = &self.elements;
        if self.has_expired.load(Relaxed) {
            return Err(PyBufferError::new_err("this operand's call has returned"));
        }
        let wants_gpu = stream.is_some_and(|stream| stream != NO_STREAM);
        if dl_device.is_some_and(|wanted| wanted != self.__dlpack_device__())
            || (wants_gpu && !elements.device.is_cuda())
        {
            let message = format!("this operand is on {}", elements.device);
            return Err(PyBufferError::new_err(message));
        }
        if copy == Some(true) {
            return Err(PyBufferError::new_err(
                "an operand gives only views: copy the view",
            ));
        }

        let tensor = DLTensor {
            data: elements.address as *mut c_void,
            device: DLDevice::of(elements.device),
            ndim: elements.dims.len() as i32,
            dtype: elements.data_type,
            shape: elements.dims.as_ptr(),
            strides: elements.strides.as_ptr(),
            byte_offset: 0,
        };
        if max_version.is_some_and(|(major, _)| major >= VERSION[0]) {
            let managed = DLManagedTensorVersioned {
                version: VERSION,
                context: ptr::null_mut(),
                deleter: Some(delete),
                flags: if self.is_writable { 0 } else { READ_ONLY },
                tensor,
            };
            return into_capsule(py, managed, elements);
        }
        let managed = DLManagedTensor {
            tensor,
            context: ptr::null_mut(),
            deleter: Some(delete),
        };
        into_capsule(py, managed, elements)
    }
}
