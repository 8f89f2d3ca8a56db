//! The list of a step's tasks, and the checks of their operands.

use super::{Activation, Attention, Experts, Input};
use crate::{
    DType, Error, Layout, Result, View, ViewMut,
    ops::define::{MAX_SIZE, check_eps},
};

const MAX_SEQUENCES: usize = 8;
const FLOATS: &[DType] = &[DType::F32, DType::F16, DType::BF16];
const INDICES: &[DType] = &[DType::I32, DType::U32, DType::I64];

#[derive(Debug)]
pub(super) enum Task<'a> {
    Embed {
        embeddings: View<'a>,
        tokens: View<'a>,
    },
    Linear {
        input: Input<'a>,
        weights: View<'a>,
        is_gated: bool,
        residual: Option<Activation>,
    },
    Attention {
        qkv: Activation,
        layer: Box<Attention<'a>>,
    },
    Experts {
        input: Input<'a>,
        experts: Box<Experts<'a>>,
        residual: Activation,
    },
    Store {
        activation: Activation,
        out: ViewMut<'a>,
    },
}

/// The tasks of one decode step, in order. Each method adds one.
///
/// All weights and caches have the dtype of the embeddings. A step may round to it between any two
/// operations.
#[derive(Debug)]
pub struct Tasks<'a> {
    pub(super) sequences: usize,
    pub(super) dtype: DType,
    /// Each with the width of what it gives.
    pub(super) list: Vec<(Task<'a>, usize)>,
}

/// The tensor's dimensions, each of which must be what `wanted` has, if it has one.
fn dims_of<const RANK: usize>(
    name: &str,
    tensor: &Layout,
    dtypes: &[DType],
    wanted: [Option<usize>; RANK],
) -> Result<[usize; RANK]> {
    if !dtypes.contains(&tensor.dtype()) {
        let names = Vec::from_iter(dtypes.iter().map(ToString::to_string));
        return Err(Error::invalid(format!(
            "{name} must be {}, not {}",
            names.join(" or "),
            tensor.dtype()
        )));
    }
    let fits = |(&size, wanted): (&usize, Option<usize>)| {
        wanted.map_or((1..=MAX_SIZE).contains(&size), |wanted| size == wanted)
    };
    let dims = <[usize; RANK]>::try_from(tensor.dims()).ok();
    dims.filter(|dims| dims.iter().zip(wanted).all(fits))
        .ok_or_else(|| {
            let sizes = wanted.map(|size| size.map_or("1 or more".into(), |size| size.to_string()));
            Error::invalid(format!(
                "{name} must be [{}], not {:?}",
                sizes.join(", "),
                tensor.dims()
            ))
        })
}

impl<'a> Tasks<'a> {
    /// Starts a list with each sequence's row of `embeddings[vocabulary, hidden]`.
    /// `tokens[sequences]` is of int32, uint32 or int64.
    pub fn embed(embeddings: View<'a>, tokens: View<'a>) -> Result<(Self, Activation)> {
        let [_, hidden] = dims_of("embeddings", &embeddings, FLOATS, [None; 2])?;
        let [sequences] = dims_of("tokens", &tokens, INDICES, [None])?;
        if sequences > MAX_SEQUENCES {
            return Err(Error::invalid(format!(
                "a step has at most {MAX_SEQUENCES} sequences, not {sequences}"
            )));
        }
        let mut tasks = Self {
            sequences,
            dtype: embeddings.dtype(),
            list: Vec::new(),
        };
        let rows = tasks.push(Task::Embed { embeddings, tokens }, hidden);
        Ok((tasks, rows))
    }

    /// `input · weightsᵀ`.
    pub fn linear(&mut self, input: impl Into<Input<'a>>, weights: View<'a>) -> Result<Activation> {
        self.push_linear(input.into(), weights, false, None)
    }

    /// `residual + input · weightsᵀ`.
    pub fn add_linear(
        &mut self,
        residual: Activation,
        input: impl Into<Input<'a>>,
        weights: View<'a>,
    ) -> Result<Activation> {
        self.push_linear(input.into(), weights, false, Some(residual))
    }

    /// `silu(gate) · up`, from `weights` that have the rows of gate and then those of up.
    pub fn swiglu(&mut self, input: impl Into<Input<'a>>, weights: View<'a>) -> Result<Activation> {
        self.push_linear(input.into(), weights, true, None)
    }

    /// The attention of each head of q. A row of `qkv` has the heads of q, then those of k and of v.
    pub fn attention(&mut self, qkv: Activation, layer: Attention<'a>) -> Result<Activation> {
        let width = self.width_of(qkv)?;
        let cache_dims = self.dims_of("k_cache", &layer.k_cache, [None; 4])?;
        let [_, _, kv_heads, dim] = cache_dims;
        self.dims_of("v_cache", &layer.v_cache, cache_dims.map(Some))?;
        let sequences = Some(self.sequences);
        dims_of("page_table", &layer.page_table, INDICES, [sequences, None])?;
        dims_of("seq_lens", &layer.seq_lens, INDICES, [sequences])?;
        dims_of("cos_sin", &layer.cos_sin, &[DType::F32], [None, Some(dim)])?;
        if let Some(([q_weight, k_weight], eps)) = &layer.qk_norm {
            self.dims_of("q_weight", q_weight, [Some(dim)])?;
            self.dims_of("k_weight", k_weight, [Some(dim)])?;
            check_eps(*eps)?;
        }
        let kv_width = kv_heads * dim;
        if !width.is_multiple_of(kv_width) || width < 3 * kv_width {
            return Err(Error::invalid(format!(
                "qkv has {width} columns, which are not whole groups of query heads beside {kv_heads} kv heads of {dim}"
            )));
        }
        let layer = Box::new(layer);
        Ok(self.push(Task::Attention { qkv, layer }, width - 2 * kv_width))
    }

    /// `residual` plus the weighted outputs of the experts that the router chooses for `input`.
    pub fn add_experts(
        &mut self,
        residual: Activation,
        input: impl Into<Input<'a>>,
        experts: Experts<'a>,
    ) -> Result<Activation> {
        let input = input.into();
        let hidden = self.input_width(&input)?;
        let [count, _] = self.dims_of("router", &experts.router, [None, Some(hidden)])?;
        let [.., inner] = self.dims_of("w2", &experts.w2, [Some(count), Some(hidden), None])?;
        self.dims_of("w13", &experts.w13, [count, 2 * inner, hidden].map(Some))?;
        self.check_residual(residual, hidden)?;
        if !(1..=count).contains(&experts.top_k) {
            return Err(Error::invalid(format!(
                "top_k={} must be from 1 to the {count} experts",
                experts.top_k
            )));
        }
        let task = Task::Experts {
            input,
            experts: Box::new(experts),
            residual,
        };
        Ok(self.push(task, hidden))
    }

    /// Writes an activation to `out[sequences, width]`, which must be contiguous.
    pub fn store(&mut self, activation: Activation, out: ViewMut<'a>) -> Result<()> {
        let dims = [self.sequences, self.width_of(activation)?];
        self.dims_of("out", &out, dims.map(Some))?;
        if !out.is_contiguous() {
            return Err(Error::invalid("out must be contiguous"));
        }
        // The stride of a lone row may be any.
        let out = out.reshape(&dims)?;
        self.push(Task::Store { activation, out }, 0);
        Ok(())
    }

    fn push(&mut self, task: Task<'a>, width: usize) -> Activation {
        self.list.push((task, width));
        Activation {
            task: self.list.len() - 1,
            width,
        }
    }

    fn push_linear(
        &mut self,
        input: Input<'a>,
        weights: View<'a>,
        is_gated: bool,
        residual: Option<Activation>,
    ) -> Result<Activation> {
        let k = self.input_width(&input)?;
        let [rows, _] = self.dims_of("weights", &weights, [None, Some(k)])?;
        if is_gated && !rows.is_multiple_of(2) {
            return Err(Error::invalid(format!(
                "the weights of SwiGLU must have an even number of rows, not {rows}"
            )));
        }
        let width = if is_gated { rows / 2 } else { rows };
        if let Some(residual) = residual {
            self.check_residual(residual, width)?;
        }
        let task = Task::Linear {
            input,
            weights,
            is_gated,
            residual,
        };
        Ok(self.push(task, width))
    }

    fn dims_of<const RANK: usize>(
        &self,
        name: &str,
        tensor: &Layout,
        wanted: [Option<usize>; RANK],
    ) -> Result<[usize; RANK]> {
        dims_of(name, tensor, &[self.dtype], wanted)
    }

    /// A task that read what no earlier one gives would wait for ever.
    fn width_of(&self, activation: Activation) -> Result<usize> {
        match self.list.get(activation.task) {
            Some(&(_, width)) if width == activation.width => Ok(width),
            _ => Err(Error::invalid(
                "the activation is from another list of tasks",
            )),
        }
    }

    fn input_width(&self, input: &Input<'_>) -> Result<usize> {
        let width = self.width_of(input.activation)?;
        if let Some((weight, eps)) = &input.norm {
            self.dims_of("the norm's weight", weight, [Some(width)])?;
            check_eps(*eps)?;
        }
        Ok(width)
    }

    fn check_residual(&self, residual: Activation, width: usize) -> Result<()> {
        match self.width_of(residual)? {
            own if own == width => Ok(()),
            own => Err(Error::invalid(format!(
                "the residual has {own} columns, but what is added to it has {width}"
            ))),
        }
    }
}
