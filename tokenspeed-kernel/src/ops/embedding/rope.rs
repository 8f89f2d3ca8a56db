//! The op `embedding.rope`.

use rayon::prelude::*;

use crate::{
    Bindings, Cost, DType, Device, DeviceInfo, Error, Expected, Fill, Key, Op, OperandSpec,
    Operands, Problem, Purpose, Result, Shape, View, ViewMut,
    ops::define::{FP32_ROUNDING, Main, WIDE_FLOATS, define_op, dims, permute, sizes, with_flags},
    shape,
};

/// Where [`Rope`] also stores each token's rotated key, and its value.
#[derive(Debug)]
#[non_exhaustive]
pub struct CacheWrite<'a> {
    /// `v[tokens, kv heads, head size]`.
    pub v: View<'a>,
    /// `slots[tokens]`: each token's page · page size + place in the page. No two may be equal.
    /// A token whose slot is negative, as for padding, is not stored.
    pub slots: View<'a>,
    /// `k_cache[pages, page size, kv heads, head size]`.
    pub k_cache: ViewMut<'a>,
    /// `v_cache`, like `k_cache`.
    pub v_cache: ViewMut<'a>,
}

impl CacheWrite<'_> {
    fn reborrow(&mut self) -> CacheWrite<'_> {
        let Self {
            v,
            slots,
            k_cache,
            v_cache,
        } = self;
        CacheWrite {
            v: v.clone(),
            slots: slots.clone(),
            k_cache: k_cache.reborrow(),
            v_cache: v_cache.reborrow(),
        }
    }

    /// The slots that each cache has.
    pub fn capacity(&self) -> usize {
        self.k_cache.dims()[0] * self.k_cache.dims()[1]
    }
}

define_op! {
    /// Rotates the first `rotary_dim` elements of each head of `q` and `k` in place, in fp32.
    ///
    /// Element `i` of the first half pairs with element `i` of the second, or with the option
    /// `interleaved` each element with its neighbour. A position or slot past its end is an error on
    /// the CPU. A GPU makes that token's rotated elements NaN, and stores nothing for such a slot.
    ///
    /// ```
    /// use tokenspeed_kernel::{Device, View, ViewMut, ops::embedding::{Rope, rope}};
    /// let (mut q, mut k, quarter_turn) = ([1.0f32, 2.0], [3.0f32, 4.0], [0.0f32, 1.0]);
    /// let heads = (ViewMut::from_slice(&mut q, &[1, 1, 2])?, ViewMut::from_slice(&mut k, &[1, 1, 2])?);
    /// let op = Rope::new(heads.0, heads.1, View::from_slice(&[0], &[1])?, View::from_slice(&quarter_turn, &[1, 2])?)?;
    /// rope(&Device::cpu(), op)?;
    /// assert_eq!((q, k), ([-2.0, 1.0], [-4.0, 3.0]));
    /// # Ok::<(), tokenspeed_kernel::Error>(())
    /// ```
    pub struct Rope {
        inputs {
            /// `positions[tokens]`, of int32.
            positions,
            /// `cos_sin[positions, rotary_dim]`, of fp32: in each row the cosines, then the sines.
            cos_sin,
        }
        outputs {
            /// `q[tokens, query heads, head size]`.
            q,
            /// `k[tokens, kv heads, head size]`.
            k,
        }
        optional {
            /// Where keys and values are stored, if they are.
            cache_write: CacheWrite,
        }
        values {
            /// Whether neighbours form the pairs.
            is_interleaved: bool,
        }
    }
    pub fn rope;
}

fn check_widths(head_size: usize, rotary_dim: usize) -> Result<()> {
    if rotary_dim > head_size || !(head_size | rotary_dim).is_multiple_of(2) {
        return Err(Error::invalid(format!(
            "rotary_dim={rotary_dim} and head_size={head_size} must be even, and the first no larger"
        )));
    }
    Ok(())
}

impl<'a> Rope<'a> {
    /// The width of `cos_sin` is the `rotary_dim`.
    pub fn new(
        q: ViewMut<'a>,
        k: ViewMut<'a>,
        positions: View<'a>,
        cos_sin: View<'a>,
    ) -> Result<Self> {
        let (main, [tokens, _, head_size]) = (
            Main("q", &q),
            dims("q", &q, ["num_tokens", "num_q_heads", "head_size"])?,
        );
        let [_, kv_heads, _] = dims("k", &k, ["num_tokens", "num_kv_heads", "head_size"])?;
        let table = dims("cos_sin", &cos_sin, ["positions", "rotary_dim"])?;
        main.has_dtype(Self::DTYPES)?;
        main.expect("k", &k, q.dtype(), &[tokens, kv_heads, head_size])?;
        main.expect("positions", &positions, DType::I32, &[tokens])?;
        main.expect("cos_sin", &cos_sin, DType::F32, &table)?;
        check_widths(head_size, table[1])?;
        Ok(Self {
            positions,
            cos_sin,
            q,
            k,
            cache_write: None,
            is_interleaved: false,
        })
    }

    /// Pairs neighbours, as GPT-J does, instead of halves.
    #[must_use]
    pub fn interleaved(self, is_interleaved: bool) -> Self {
        Self {
            is_interleaved,
            ..self
        }
    }

    /// Also stores the rotated keys, and `v`, in paged caches. See [`CacheWrite`].
    pub fn with_cache_write(
        self,
        v: View<'a>,
        slots: View<'a>,
        k_cache: ViewMut<'a>,
        v_cache: ViewMut<'a>,
    ) -> Result<Self> {
        let [pages, page_size, ..] = dims(
            "k_cache",
            &k_cache,
            ["pages", "page_size", "num_kv_heads", "head_size"],
        )?;
        let (main, dtype, heads) = (Main("q", &self.q), self.q.dtype(), self.k.dims());
        main.expect("v", &v, dtype, heads)?;
        main.expect("slots", &slots, DType::I32, &heads[..1])?;
        main.expect(
            "k_cache",
            &k_cache,
            dtype,
            &[pages, page_size, heads[1], heads[2]],
        )?;
        main.expect("v_cache", &v_cache, dtype, k_cache.dims())?;
        Ok(Self {
            cache_write: Some(CacheWrite {
                v,
                slots,
                k_cache,
                v_cache,
            }),
            ..self
        })
    }

    /// `q`, `k` and the caches, to write on the host.
    pub fn into_outputs(self) -> (ViewMut<'a>, ViewMut<'a>, Option<CacheWrite<'a>>) {
        (self.q, self.k, self.cache_write)
    }
}

fn geometry(shape: &Shape) -> Result<[usize; 5]> {
    sizes(
        shape,
        [
            "num_tokens",
            "num_q_heads",
            "num_kv_heads",
            "head_size",
            "rotary_dim",
        ],
    )
}

fn turn_into_angles(problem: &Problem, table: &mut [f64]) -> Result<()> {
    for row in table.chunks_exact_mut(problem.shape.size("rotary_dim")?) {
        let (cosines, sines) = row.split_at_mut(row.len() / 2);
        cosines
            .iter_mut()
            .zip(sines)
            .for_each(|(cos, sin)| (*sin, *cos) = (3.0 * *cos).sin_cos());
    }
    Ok(())
}

/// Every other slot, in any order. Of several tokens, the last is padding.
fn scatter_slots(_: &Problem, slots: &mut [f64]) -> Result<()> {
    permute(slots);
    slots.iter_mut().for_each(|slot| *slot = 2.0 * *slot + 1.0);
    if let [_, _, .., last] = slots {
        *last = -1.0;
    }
    Ok(())
}

/// The heads of `role` after their rotation.
fn rotated(operands: &Operands, role: &'static str) -> Result<Expected> {
    let (shape, heads) = (&operands.problem().shape, operands.get(role)?);
    let ([tokens, .., head_size, rotary_dim], is_interleaved) =
        (geometry(shape)?, shape.flag("interleaved"));
    let (positions, table) = (
        operands.get("positions")?.to_vec::<i32>()?,
        operands.get("cos_sin")?.to_f64()?,
    );
    let (mut values, mut errors, half) = (heads.to_f64()?, vec![0.0; heads.len()], rotary_dim / 2);
    let each_head = values
        .par_chunks_mut(head_size)
        .zip(errors.par_chunks_mut(head_size));
    each_head.enumerate().for_each(|(head, (values, errors))| {
        let angles =
            &table[positions[head / (heads.len() / head_size / tokens)] as usize * rotary_dim..];
        for pair in 0..half {
            let (a, b) = if is_interleaved {
                (2 * pair, 2 * pair + 1)
            } else {
                (pair, pair + half)
            };
            let (x, y, cos, sin) = (values[a], values[b], angles[pair], angles[half + pair]);
            for (at, first, second) in [(a, x * cos, -y * sin), (b, y * cos, x * sin)] {
                (values[at], errors[at]) = (
                    first + second,
                    (2.0 * FP32_ROUNDING * (first.abs() + second.abs())) as f32,
                );
            }
        }
    });
    Ok(Expected::new(role, values, errors))
}

/// The cache of `role` with the tokens of `stored` in their slots.
fn cached(operands: &Operands, role: &'static str, stored: &Expected) -> Result<Expected> {
    let (mut cache, slots) = (
        Expected::within_roundings(role, operands.get(role)?.to_f64()?, 0),
        operands.get("slots")?,
    );
    let width = stored.values.len() / slots.len();
    for (token, slot) in slots
        .to_vec::<i32>()?
        .into_iter()
        .enumerate()
        .filter(|(_, slot)| *slot >= 0)
    {
        let (from, to) = (token * width..(token + 1) * width, slot as usize * width);
        cache.values[to..][..width].copy_from_slice(&stored.values[from.clone()]);
        cache.arithmetic_errors[to..][..width].copy_from_slice(&stored.arithmetic_errors[from]);
    }
    Ok(cache)
}

impl<'a> Op<'a> for Rope<'a> {
    const FAMILY: &'static str = "embedding";
    const MODE: &'static str = "rope";
    const KEYS: &'static [Key] = &[
        Key::size("num_tokens"),
        Key::size("num_q_heads"),
        Key::size("num_kv_heads").default_to(|shape| shape.size("num_q_heads").ok()),
        Key::size("head_size").aliases(&["head_dim"]),
        Key::size("rotary_dim").default_to(|shape| shape.size("head_size").ok()),
        Key::flag("interleaved"),
        Key::flag("cache_write"),
    ];
    const DTYPES: &'static [DType] = WIDE_FLOATS;
    const ROLES: &'static [&'static str] = &[
        "q",
        "k",
        "positions",
        "cos_sin",
        "v",
        "slots",
        "k_cache",
        "v_cache",
    ];

    fn describe(&self) -> Problem {
        let shape = shape!(
            num_tokens = self.q.dims()[0],
            num_q_heads = self.q.dims()[1],
            num_kv_heads = self.k.dims()[1],
            head_size = self.q.dims()[2],
            rotary_dim = self.cos_sin.dims()[1],
        );
        let flags = [
            ("interleaved", self.is_interleaved),
            ("cache_write", self.cache_write.is_some()),
        ];
        Problem::new(self.q.dtype(), with_flags(shape, flags))
    }

    fn operands(&Problem { dtype, ref shape }: &Problem) -> Result<Vec<OperandSpec>> {
        let [tokens, q_heads, kv_heads, head_size, rotary_dim] = geometry(shape)?;
        check_widths(head_size, rotary_dim)?;
        let in_place =
            |role, dims: &[usize]| OperandSpec::output(role, dtype, dims).filled(Fill::Normal);
        let (positions, cache) = (tokens + 63, [tokens.div_ceil(8), 16, kv_heads, head_size]);
        let mut specs = vec![
            in_place("q", &[tokens, q_heads, head_size]),
            in_place("k", &[tokens, kv_heads, head_size]),
            OperandSpec::input("positions", DType::I32, &[tokens])
                .filled(Fill::Uniform(0.0, positions as f64)),
            OperandSpec::input("cos_sin", DType::F32, &[positions, rotary_dim])
                .filled(Fill::Custom(turn_into_angles)),
        ];
        if shape.flag("cache_write") {
            specs.extend([
                OperandSpec::input("v", dtype, &[tokens, kv_heads, head_size]),
                OperandSpec::input("slots", DType::I32, &[tokens])
                    .filled(Fill::Custom(scatter_slots)),
                in_place("k_cache", &cache),
                in_place("v_cache", &cache),
            ]);
        }
        Ok(specs)
    }

    fn bind(mut bindings: Bindings<'a>) -> Result<Self> {
        let (shape, q, k) = (
            &bindings.problem().shape,
            bindings.output("q")?,
            bindings.output("k")?,
        );
        let op = Self::new(
            q,
            k,
            bindings.input("positions")?,
            bindings.input("cos_sin")?,
        )?
        .interleaved(shape.flag("interleaved"));
        if !shape.flag("cache_write") {
            return Ok(op);
        }
        let (v, slots) = (bindings.input("v")?, bindings.input("slots")?);
        op.with_cache_write(
            v,
            slots,
            bindings.output("k_cache")?,
            bindings.output("v_cache")?,
        )
    }

    fn reference(_: &Device, operands: &Operands) -> Result<Vec<Expected>> {
        let (k, mut outputs) = (rotated(operands, "k")?, vec![rotated(operands, "q")?]);
        if let Ok(v) = operands.get("v") {
            let v = Expected::within_roundings("v", v.to_f64()?, 0);
            outputs.extend([
                cached(operands, "k_cache", &k)?,
                cached(operands, "v_cache", &v)?,
            ]);
        }
        outputs.push(k);
        Ok(outputs)
    }

    fn flops(problem: &Problem) -> Result<f64> {
        let [tokens, q_heads, kv_heads, _, rotary_dim] =
            geometry(&problem.shape)?.map(|size| size as f64);
        Ok(3.0 * tokens * (q_heads + kv_heads) * rotary_dim)
    }

    /// Only the elements that are rotated or stored move.
    fn cost(problem: &Problem) -> Result<Cost> {
        let [tokens, q_heads, kv_heads, head_size, rotary_dim] =
            geometry(&problem.shape)?.map(|size| size as f64);
        let stored = if problem.shape.flag("cache_write") {
            kv_heads * (4.0 * head_size - rotary_dim)
        } else {
            0.0
        };
        let elements = 2.0 * (q_heads + kv_heads) * rotary_dim + stored;
        Ok(Cost::new(
            Self::flops(problem)?,
            tokens * (elements * problem.dtype.size() as f64 + 4.0 * rotary_dim),
        ))
    }

    fn shapes(purpose: Purpose, _: DType, device: &DeviceInfo) -> Vec<Shape> {
        let heads = |tokens: usize, [q, kv, size, rotary]: [usize; 4]| {
            shape!(
                num_tokens = tokens,
                num_q_heads = q,
                num_kv_heads = kv,
                head_size = size,
                rotary_dim = rotary
            )
        };
        let llama = |tokens| heads(tokens, [32, 8, 128, 128]).with("cache_write", true);
        match purpose {
            Purpose::Bench if device.id.is_cuda() => [1, 64, 8192].map(llama).into(),
            Purpose::Bench => vec![llama(256)],
            Purpose::Verify => vec![
                heads(1, [1, 1, 2, 2]),
                llama(19),
                heads(5, [3, 1, 80, 32])
                    .with("interleaved", true)
                    .with("cache_write", true),
                heads(7, [2, 2, 22, 10]).with("cache_write", true),
                heads(3, [2, 1, 14, 14]).with("interleaved", true),
            ],
        }
    }
}
