//! The recorded inputs of one operator.

use serde_json::{Value, json};
use tokenspeed_kernel::DType;

use crate::files::trace::whole_number;

/// Each list has one entry for each argument. Older versions of PyTorch record no strides or
/// values, and the oldest no types.
#[derive(Clone, Default)]
pub struct Inputs {
    pub dims: Value,
    pub types: Value,
    pub strides: Value,
    pub values: Value,
}

#[derive(Clone)]
pub struct Tensor {
    pub dims: Vec<u64>,
    /// Those of a contiguous tensor where the trace has none.
    pub strides: Vec<u64>,
    pub dtype: Option<DType>,
}

impl Inputs {
    /// Reads the inputs as `record` spells them: `float32[8,64], float32[64,4]:[1,64], _, 0.5`.
    /// A tensor has its strides after the colon, unless it is contiguous.
    pub fn of_text(text: &str) -> Self {
        let list = |text: &str| serde_json::from_str::<Value>(text).unwrap_or_default();
        let mut dims = Vec::new();
        let mut types = Vec::new();
        let mut strides = Vec::new();
        for argument in text.split(", ") {
            let (dtype, lists) = argument.split_at(argument.find('[').unwrap_or(argument.len()));
            let (own_dims, own_strides) = lists.split_once(':').unwrap_or((lists, ""));
            dims.push(list(own_dims));
            types.push(cpp_type(dtype));
            strides.push(list(own_strides));
        }
        Self {
            dims: dims.into(),
            types: types.into(),
            strides: strides.into(),
            values: text.split(", ").collect(),
        }
    }

    pub fn are_recorded(&self) -> bool {
        self.dims.is_array()
    }

    pub fn have_strides(&self) -> bool {
        self.strides.is_array()
    }

    pub fn have_types(&self) -> bool {
        self.types[0].is_string()
    }

    pub fn have_amd_fp8(&self) -> bool {
        let mut types = self.types.as_array().into_iter().flatten();
        types.any(|name| name == "c10::Float8_e4m3fnuz")
    }

    /// The argument, if it is a tensor with dimensions and elements.
    pub fn tensor(&self, index: usize) -> Option<Tensor> {
        let dims = sizes(&self.dims[index])?;
        let elements = dims
            .iter()
            .try_fold(1, |all: u64, &size| all.checked_mul(size))?;
        if dims.is_empty() || elements == 0 {
            return None;
        }
        let strides = sizes(&self.strides[index]);
        let strides = strides.filter(|strides| strides.len() == dims.len());
        let contiguous = (1..=dims.len()).map(|inner| dims[inner..].iter().product());
        Some(Tensor {
            strides: strides.unwrap_or_else(|| contiguous.collect()),
            dtype: self.types[index].as_str().and_then(dtype_of),
            dims,
        })
    }

    pub fn number(&self, index: usize) -> Option<f64> {
        self.values[index].as_str()?.parse().ok()
    }

    pub fn flag(&self, index: usize) -> Option<bool> {
        self.values[index].as_str()?.to_lowercase().parse().ok()
    }

    /// The dimensions of the tensors, such as `[8,64], [64]`.
    pub fn text(&self) -> String {
        let arguments = self.dims.as_array().into_iter().flatten();
        let tensors = arguments.filter(|dims| dims.as_array().is_some_and(|dims| !dims.is_empty()));
        Vec::from_iter(tensors.map(Value::to_string)).join(", ")
    }

    /// The inputs that consist of one argument each of other operators.
    pub fn of_arguments(arguments: [(&Self, usize); 2]) -> Self {
        Self {
            dims: json!(arguments.map(|(inputs, index)| &inputs.dims[index])),
            types: json!(arguments.map(|(inputs, index)| &inputs.types[index])),
            ..Self::default()
        }
    }
}

fn sizes(list: &Value) -> Option<Vec<u64>> {
    let sizes = list.as_array()?.iter();
    sizes.map(|size| whole_number(&size.to_string())).collect()
}

/// The name that torch.profiler has for a dtype, if it is one of ours.
fn cpp_type(dtype: &str) -> &str {
    match dtype {
        "float32" => "float",
        "float16" => "c10::Half",
        "bfloat16" => "c10::BFloat16",
        "float8_e4m3fn" => "c10::Float8_e4m3fn",
        "float8_e4m3fnuz" => "c10::Float8_e4m3fnuz",
        "int8" => "signed char",
        "uint8" => "unsigned char",
        other => other,
    }
}

/// PyTorch records the names of C++ types.
fn dtype_of(name: &str) -> Option<DType> {
    match name.trim_start_matches("c10::") {
        "float" => Some(DType::F32),
        "Half" => Some(DType::F16),
        "BFloat16" => Some(DType::BF16),
        "Float8_e4m3fn" | "Float8_e4m3fnuz" => Some(DType::F8E4M3),
        "signed char" => Some(DType::I8),
        "unsigned char" => Some(DType::U8),
        _ => None,
    }
}

impl Tensor {
    pub fn elements(&self) -> u64 {
        self.dims.iter().product()
    }

    pub fn columns(&self) -> u64 {
        self.dims[self.dims.len() - 1]
    }

    /// All dimensions but the last, as one.
    pub fn rows(&self) -> u64 {
        self.elements() / self.columns()
    }

    /// With two dimensions exchanged.
    pub fn transposed(mut self, first: usize, second: usize) -> Self {
        self.dims.swap(first, second);
        self.strides.swap(first, second);
        self
    }

    pub fn has_contiguous_rows(&self) -> bool {
        self.columns() == 1 || self.strides.last() == Some(&1)
    }

    pub fn is_contiguous(&self) -> bool {
        let mut gapless = 1;
        for (&size, &stride) in self.dims.iter().zip(&self.strides).rev() {
            if size > 1 && stride != gapless {
                return false;
            }
            gapless *= size;
        }
        true
    }

    /// Whether a dimension repeats the same elements.
    pub fn is_broadcast(&self) -> bool {
        let mut dims = self.dims.iter().zip(&self.strides);
        dims.any(|(&size, &stride)| size > 1 && stride == 0)
    }

    /// Whether it is what our option `strided` stands for.
    pub fn is_strided(&self) -> bool {
        self.has_contiguous_rows() && !self.is_contiguous() && !self.is_broadcast()
    }
}
