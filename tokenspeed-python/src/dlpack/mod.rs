//! Tensors to and from any library that speaks DLPack. The structs are those of `dlpack.h`, version 1.

mod export;
mod import;

use std::ffi::{CStr, c_void};

pub use export::Operand;
pub use import::Imported;
use tokenspeed_kernel::{DType, DeviceId};

const VERSION: [u32; 2] = [1, 1];
const READ_ONLY: u64 = 1;

#[repr(C)]
#[derive(Clone, Copy)]
struct DLTensor {
    data: *mut c_void,
    device: DLDevice,
    ndim: i32,
    dtype: DLDataType,
    shape: *const i64,
    /// Null if it is contiguous.
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
#[derive(Clone, Copy, PartialEq)]
struct DLDevice {
    kind: i32,
    ordinal: i32,
}

impl DLDevice {
    const CPU: i32 = 1;
    const CUDA: i32 = 2;
    const CUDA_HOST: i32 = 3;
    const CUDA_MANAGED: i32 = 13;

    fn of(device: DeviceId) -> Self {
        let (kind, ordinal) = match device {
            DeviceId::Cuda(ordinal) => (Self::CUDA, ordinal as i32),
            _ => (Self::CPU, 0),
        };
        Self { kind, ordinal }
    }

    fn id(self) -> Option<DeviceId> {
        match self.kind {
            Self::CPU | Self::CUDA_HOST => Some(DeviceId::Cpu),
            Self::CUDA | Self::CUDA_MANAGED => self.ordinal.try_into().ok().map(DeviceId::Cuda),
            _ => None,
        }
    }
}

#[repr(C)]
#[derive(Clone, Copy, PartialEq)]
struct DLDataType {
    code: u8,
    bits: u8,
    lanes: u16,
}

impl DLDataType {
    const INT: u8 = 0;
    const UINT: u8 = 1;
    const FLOAT: u8 = 2;
    const BFLOAT: u8 = 4;
    const COMPLEX: u8 = 5;
    const BOOL: u8 = 6;
    const FLOAT8_E4M3FN: u8 = 10;
    const FLOAT8_E8M0FNU: u8 = 14;

    const F64: Self = Self::new(Self::FLOAT, 64);

    const fn new(code: u8, bits: u8) -> Self {
        Self {
            code,
            bits,
            lanes: 1,
        }
    }

    /// `None` for a packed dtype, which no array library has.
    fn of(dtype: DType) -> Option<Self> {
        let code = match dtype {
            DType::I8 | DType::I32 | DType::I64 => Self::INT,
            DType::U8 | DType::U32 => Self::UINT,
            DType::F16 | DType::F32 => Self::FLOAT,
            DType::BF16 => Self::BFLOAT,
            DType::F8E4M3 => Self::FLOAT8_E4M3FN,
            DType::F8E8M0 => Self::FLOAT8_E8M0FNU,
            _ => return None,
        };
        Some(Self::new(code, dtype.bits() as u8))
    }

    fn dtype(self) -> Option<DType> {
        let mut dtypes = DType::ALL.iter().copied();
        dtypes.find(|&dtype| Self::of(dtype) == Some(self))
    }

    fn name(self) -> String {
        let Self { code, bits, .. } = self;
        match code {
            Self::INT => format!("int{bits}"),
            Self::UINT => format!("uint{bits}"),
            Self::FLOAT => format!("float{bits}"),
            Self::BFLOAT => format!("bfloat{bits}"),
            Self::COMPLEX => format!("complex{bits}"),
            Self::BOOL => "bool".into(),
            _ => format!("DLPack's {bits}-bit type {code}"),
        }
    }
}

#[repr(C)]
struct DLManagedTensor {
    tensor: DLTensor,
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
}

#[repr(C)]
struct DLManagedTensorVersioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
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
