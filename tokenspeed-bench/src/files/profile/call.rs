//! What a kernel was called for, and how profiles spell that.

use serde::Deserialize;
use serde_json::{Map, Value};
use tokenspeed_kernel::{DType, Shape};

/// An assumption that captures and profiles share.
pub const AMD_FP8: &str = "float8_e4m3fnuz is replayed as fp8, which is float8_e4m3fn";

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Call {
    /// `family.mode`, or a PyTorch operator that is none of our ops.
    pub op: String,
    pub kernel: String,
    pub dtype: Option<DType>,
    /// `None` where the profile has pooled the shapes, or has none.
    pub shape: Option<Shape>,
    /// What the profile did not tell, and what was taken instead.
    pub assumptions: Vec<&'static str>,
    /// Why a PyTorch operator is another problem than the op of its kind.
    pub refusal: Option<&'static str>,
}

impl Call {
    /// The call of a scope named `family.mode[kernel]` or `family.mode`.
    pub(super) fn of_scope(name: &str) -> Self {
        let bracketed = name.strip_suffix(']').and_then(|name| name.split_once('['));
        let (op, kernel) = bracketed.unwrap_or((name, ""));
        Self {
            op: op.into(),
            kernel: kernel.into(),
            ..Self::default()
        }
    }

    /// The dtype and shape as a tree names them, such as `bf16: K=64, M=8, N=64`.
    pub(super) fn shape_text(&self) -> String {
        let Some(shape) = &self.shape else {
            return String::new();
        };
        match (self.dtype, shape.is_empty()) {
            (Some(dtype), false) => format!("{dtype}: {shape}"),
            (Some(dtype), true) => dtype.to_string(),
            (None, false) => shape.to_string(),
            (None, true) => "no shape".into(),
        }
    }
}

/// The inverse of [`Call::shape_text`].
pub fn parse_shape_text(text: &str) -> Option<(Option<DType>, Shape)> {
    if text == "no shape" {
        return Some((None, Shape::new()));
    }
    if let Ok(dtype) = text.parse() {
        return Some((Some(dtype), Shape::new()));
    }
    let typed = text.split_once(": ");
    let typed = typed.and_then(|(dtype, pairs)| Some((Some(dtype.parse().ok()?), pairs)));
    let (dtype, pairs) = typed.unwrap_or((None, text));
    let pairs = pairs.split(", ").map(|pair| pair.split_once('='));
    Some((dtype, shape_of_texts(pairs.collect::<Option<Vec<_>>>()?)?))
}

/// The shape with these keys and values. Whatever is no integer or flag stays text.
pub fn shape_of_texts<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> Option<Shape> {
    let mut values = Map::new();
    for (key, text) in pairs {
        let value = serde_json::from_str::<Value>(text).ok();
        let value = value.filter(|value| value.is_boolean() || value.is_i64() || value.is_u64());
        values.insert(key.into(), value.unwrap_or_else(|| text.into()));
    }
    Shape::deserialize(Value::Object(values)).ok()
}

/// `family.mode`.
pub fn is_op_name(name: &str) -> bool {
    name.contains('.') && !name.contains(|c: char| c.is_whitespace() || "[:/".contains(c))
}

/// `family.mode[kernel]`. An index, as in `model.layers[3]`, names no kernel.
pub fn is_kernel_scope(name: &str) -> bool {
    let call = Call::of_scope(name);
    is_op_name(&call.op) && call.kernel.contains(char::is_alphabetic) && !call.kernel.contains('=')
}

/// Whether a scope's name tells sizes, as Proton's users write them: `matmul [M=64, N=64]`.
pub fn names_sizes(name: &str) -> bool {
    let mut values = name.split('=').skip(1);
    values.any(|value| value.trim_start().starts_with(|c: char| c.is_ascii_digit()))
}
