//! Host tensors for any library that speaks DLPack. The structs are those of `dlpack.h`, version 1.1.

use std::{
    ffi::{CStr, c_void},
    ptr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use pyo3::{exceptions::PyBufferError, ffi, prelude::*, types::PyTuple};
use tokenspeed_kernel::{DType, Device, Error, Layout, Tensor};

const VERSION: [u32; 2] = [1, 1];
/// `kDLCPU`, and its number.
const CPU: (i32, i32) = (1, 0);
const READ_ONLY: u64 = 1;

#[repr(C)]
struct DLTensor {
    data: *mut c_void,
    device: [i32; 2],
    ndim: i32,
    dtype: DLDataType,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct DLDataType {
    code: u8,
    bits: u8,
    lanes: u16,
}

#[repr(C)]
struct DLManagedTensor {
    tensor: DLTensor,
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Export<Self>),
}

#[repr(C)]
struct DLManagedTensorVersioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Export<Self>),
    flags: u64,
    tensor: DLTensor,
}

trait Managed {
    /// A consumer renames the capsule when it takes the tensor over.
    const CAPSULE_NAME: &CStr;
}

impl Managed for DLManagedTensor {
    const CAPSULE_NAME: &CStr = c"dltensor";
}

impl Managed for DLManagedTensorVersioned {
    const CAPSULE_NAME: &CStr = c"dltensor_versioned";
}

/// What a consumer gets a pointer to. It sees only the first field.
#[repr(C)]
struct Export<M> {
    managed: M,
    _elements: Arc<Elements>,
}

/// # Safety
///
/// `export` came from a box, and is not used again.
unsafe extern "C" fn delete<M>(export: *mut Export<M>) {
    // SAFETY: the caller's promise.
    drop(unsafe { Box::from_raw(export) });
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

fn data_type(dtype: DType) -> Result<DLDataType, Error> {
    const INT: u8 = 0;
    const UINT: u8 = 1;
    const FLOAT: u8 = 2;
    const BFLOAT: u8 = 4;
    const FLOAT8_E4M3FN: u8 = 10;
    const FLOAT8_E8M0FNU: u8 = 14;

    let code = match dtype {
        DType::I8 | DType::I32 | DType::I64 => INT,
        DType::U8 | DType::U32 => UINT,
        DType::F16 | DType::F32 => FLOAT,
        DType::BF16 => BFLOAT,
        DType::F8E4M3 => FLOAT8_E4M3FN,
        DType::F8E8M0 => FLOAT8_E8M0FNU,
        _ => {
            return Err(Error::unsupported(format!(
                "a Python kernel cannot take {dtype}"
            )));
        }
    };
    Ok(DLDataType {
        code,
        bits: dtype.bits() as u8,
        lanes: 1,
    })
}

struct Elements {
    address: u64,
    data_type: DLDataType,
    dims: Vec<i64>,
    strides: Vec<i64>,
    /// The memory, if it is not borrowed.
    _copy: Option<Tensor>,
}

/// An operand of a kernel's call. `numpy.from_dlpack` views it with no copy.
#[pyclass(frozen, module = "tokenspeed_rs")]
pub struct Operand {
    elements: Arc<Elements>,
    dtype: DType,
    is_writable: bool,
    has_expired: AtomicBool,
}

impl Operand {
    /// The memory of `layout`, until [`expire`](Self::expire).
    pub fn borrow(layout: &Layout, is_writable: bool) -> Result<Self, Error> {
        Self::new(layout, layout.strided_host_address()?, None, is_writable)
    }

    /// A copy with the same strides, which lasts as long as any view of it.
    pub fn copy(layout: &Layout) -> Result<Self, Error> {
        let source = layout.strided_host_address()? as *const u8;
        let bytes = layout.span_bytes();
        let words = [bytes.div_ceil(size_of::<i64>())];
        let copy = Tensor::zeros(&Device::cpu(), DType::I64, &words)?;
        let address = copy.strided_host_address()?;
        // SAFETY: a layout's span is within its memory, and the copy is new and at least as large.
        unsafe { ptr::copy_nonoverlapping(source, address as *mut u8, bytes) };
        Self::new(layout, address, Some(copy), true)
    }

    fn new(
        layout: &Layout,
        address: u64,
        copy: Option<Tensor>,
        is_writable: bool,
    ) -> Result<Self, Error> {
        let signed = |sizes: &[usize]| sizes.iter().map(|&size| size as i64).collect();
        let elements = Elements {
            address,
            data_type: data_type(layout.dtype())?,
            dims: signed(layout.dims()),
            strides: signed(layout.strides()),
            _copy: copy,
        };
        Ok(Self {
            elements: Arc::new(elements),
            dtype: layout.dtype(),
            is_writable,
            has_expired: AtomicBool::new(false),
        })
    }

    /// Refuses further views. Those that were made cannot be taken back.
    pub fn expire(&self) {
        self.has_expired.store(true, Relaxed);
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
        self.dtype.name()
    }

    fn __dlpack_device__(&self) -> (i32, i32) {
        CPU
    }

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

        if self.has_expired.load(Relaxed) {
            return Err(PyBufferError::new_err("this operand's call has returned"));
        }
        if dl_device.unwrap_or(CPU) != CPU || stream.unwrap_or(NO_STREAM) != NO_STREAM {
            return Err(PyBufferError::new_err("this operand is on the CPU"));
        }
        if copy == Some(true) {
            return Err(PyBufferError::new_err(
                "an operand gives only views: copy the view",
            ));
        }

        let elements = &self.elements;
        let tensor = DLTensor {
            data: elements.address as *mut c_void,
            device: CPU.into(),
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
                deleter: delete,
                flags: if self.is_writable { 0 } else { READ_ONLY },
                tensor,
            };
            return into_capsule(py, managed, elements);
        }
        let managed = DLManagedTensor {
            tensor,
            context: ptr::null_mut(),
            deleter: delete,
        };
        into_capsule(py, managed, elements)
    }
}
