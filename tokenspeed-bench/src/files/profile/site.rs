//! What the events of a trace repeat: a name, the scopes around it, and a shape.

use std::ops::Range;

use serde::Deserialize;
use serde_json::Value;
use tokenspeed_kernel::{DType, Shape};

use super::{call::shape_of_texts, operators::Inputs};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Category {
    /// A GPU kernel, copy or memset.
    Work,
    /// An operator between two CUDA events, from the autograd profiler. These nest.
    DeviceRange,
    /// A call of the GPU's runtime or driver.
    Launch,
    /// A scope with its `call_stack`: ours or Proton's.
    Scope,
    /// PyTorch's `record_function`.
    Annotation,
    Operator,
}

/// What many events have in common.
pub struct Site {
    pub category: Category,
    pub name: String,
    /// The scopes around it, outermost first, where the event lists them.
    pub stack: Option<Vec<String>>,
    /// Whether it is, or lies in, the call of one of our kernels.
    pub has_dtype: bool,
    pub dtype: Option<DType>,
    pub shape: Option<Shape>,
    /// The sizes among the metrics of a scope of Proton's.
    pub metric_shape: Option<Shape>,
    pub inputs: Inputs,
    /// In our traces: 0 for a scope that is no call of its own, such as a future's later poll, and
    /// for a graph's work, how many of the kernel calls around it begin with it.
    pub calls: Option<u64>,
}

/// The keys of `args` that make a [`Site`].
pub const SITE_KEYS: [&[&str]; 9] = [
    &["call_stack"],
    &["dtype"],
    &["shape"],
    &["metrics"],
    &["Input Dims", "Input dims"],
    &["Input type"],
    &["Input Strides"],
    &["Concrete Inputs"],
    &["calls"],
];
/// Positions among those keys.
pub const METRICS: usize = 3;
pub const STRIDES_AND_VALUES: Range<usize> = 6..8;

impl Site {
    pub fn of_operator(name: &str, inputs: Inputs) -> Self {
        Self {
            name: name.into(),
            inputs,
            ..Self::new(Category::Operator, "", Default::default())
        }
    }

    /// `name` and `parts` are JSON, the latter in the order of [`SITE_KEYS`].
    pub fn new(category: Category, name: &str, parts: [&str; 9]) -> Self {
        let [
            stack,
            dtype,
            shape,
            metrics,
            dims,
            types,
            strides,
            values,
            calls,
        ] = parts.map(|text| serde_json::from_str::<Value>(text).unwrap_or_default());
        let mut name = serde_json::from_str::<String>(name).unwrap_or_default();
        let mut stack = Vec::<String>::deserialize(stack).ok();
        if let Some(stack) = &mut stack {
            // Proton appends the metrics to a scope's name.
            let own = stack.pop_if(|last| category == Category::Scope || *last == name);
            name = own.unwrap_or(name);
            if stack.first().is_some_and(|root| root == "ROOT") {
                stack.remove(0);
            }
        }
        let is_size = |name: &str| name != "bytes" && name != "dtype" && !name.starts_with("flops");
        let metric_shape = metrics.as_object().and_then(|metrics| {
            let sizes = metrics.iter().filter(|(name, _)| is_size(name));
            shape_of_texts(sizes.filter_map(|(name, value)| Some((&**name, value.as_str()?))))
        });
        let is_ours = stack.is_some();
        let dtype_name = dtype.as_str().or(metrics["dtype"].as_str());
        Self {
            category,
            name,
            stack,
            calls: calls.as_u64().filter(|_| is_ours),
            has_dtype: dtype.is_string(),
            dtype: dtype_name.and_then(|name| name.parse().ok()),
            shape: Shape::deserialize(shape).ok(),
            metric_shape: metric_shape.filter(|shape| !shape.is_empty()),
            inputs: Inputs {
                dims,
                types,
                strides,
                values,
            },
        }
    }
}
