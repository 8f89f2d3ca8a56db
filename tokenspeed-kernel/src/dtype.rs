//! Element types.

use std::{fmt, str::FromStr};

use float8::F8E4M3;
use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// How a tensor stores its elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "&'static str", try_from = "String")]
#[non_exhaustive]
pub enum DType {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// bfloat16.
    BF16,
    /// 8-bit float with 4 exponent bits, 3 mantissa bits and no infinities.
    F8E4M3,
    /// 32-bit integer, for indices and lengths.
    I32,
}

impl DType {
    /// The floating-point dtypes, widest first.
    pub const FLOATS: &'static [DType] = &[Self::F32, Self::F16, Self::BF16, Self::F8E4M3];

    /// Bytes per element.
    pub const fn size(self) -> usize {
        match self {
            Self::F32 | Self::I32 => 4,
            Self::F16 | Self::BF16 => 2,
            Self::F8E4M3 => 1,
        }
    }

    /// The name on the command line, such as `bf16`.
    pub const fn name(self) -> &'static str {
        self.spellings()[0]
    }

    /// The name in files, such as `torch.bfloat16`.
    pub const fn torch_name(self) -> &'static str {
        self.spellings()[1]
    }

    const fn spellings(self) -> &'static [&'static str] {
        match self {
            Self::F32 => &["fp32", "torch.float32", "float32", "f32", "float"],
            Self::F16 => &["fp16", "torch.float16", "float16", "f16", "half"],
            Self::BF16 => &["bf16", "torch.bfloat16", "bfloat16"],
            Self::F8E4M3 => &["fp8", "torch.float8_e4m3fn", "float8_e4m3fn", "e4m3"],
            Self::I32 => &["int32", "torch.int32", "i32"],
        }
    }

    /// The most that rounding to this dtype can move a value of at most `magnitude`:
    /// half a unit in the last place.
    pub fn rounding_error(self, magnitude: f64) -> f64 {
        let (mantissa_bits, min_exponent) = match self {
            Self::F32 => (23, -126),
            Self::F16 => (10, -14),
            Self::BF16 => (7, -126),
            Self::F8E4M3 => (3, -6),
            Self::I32 => return 0.0,
        };
        let exponent = (magnitude.abs().to_bits() >> 52) as i64 - 1023;
        let half_ulp = exponent.max(min_exponent) - mantissa_bits - 1;
        f64::from_bits(((half_ulp + 1023) as u64) << 52)
    }

    /// The value of one element, given its [`size`](Self::size) bytes. NaN for any other length.
    #[inline]
    pub fn decode(self, bytes: &[u8]) -> f64 {
        match (self, bytes) {
            (Self::F32, &[a, b, c, d]) => f32::from_ne_bytes([a, b, c, d]).into(),
            (Self::I32, &[a, b, c, d]) => i32::from_ne_bytes([a, b, c, d]).into(),
            (Self::F16, &[a, b]) => f16::from_ne_bytes([a, b]).widen().into(),
            (Self::BF16, &[a, b]) => bf16::from_ne_bytes([a, b]).widen().into(),
            (Self::F8E4M3, &[a]) => F8E4M3::from_bits(a).widen().into(),
            _ => f64::NAN,
        }
    }

    /// Rounds `value` and writes as much of its encoding as fits in `bytes`.
    #[inline]
    pub fn encode(self, value: f64, bytes: &mut [u8]) {
        let mut put = |encoded: &[u8]| {
            bytes
                .iter_mut()
                .zip(encoded)
                .for_each(|(to, from)| *to = *from)
        };
        match self {
            Self::F32 => put(&(value as f32).to_ne_bytes()),
            Self::I32 => put(&(value as i32).to_ne_bytes()),
            Self::F16 => put(&f16::narrow(value as f32).to_ne_bytes()),
            Self::BF16 => put(&bf16::narrow(value as f32).to_ne_bytes()),
            Self::F8E4M3 => put(&[F8E4M3::narrow(value as f32).to_bits()]),
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let spelled = |dtype: &&DType| {
            dtype
                .spellings()
                .iter()
                .any(|name| name.eq_ignore_ascii_case(text.trim()))
        };
        Self::FLOATS
            .iter()
            .chain(&[Self::I32])
            .find(spelled)
            .copied()
            .ok_or_else(|| {
                Error::invalid(format!(
                    "unknown dtype {text:?}; expected fp32, fp16, bf16 or fp8"
                ))
            })
    }
}

impl TryFrom<String> for DType {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<DType> for &'static str {
    fn from(dtype: DType) -> Self {
        dtype.torch_name()
    }
}

mod sealed {
    pub trait Sealed {}
}

/// A Rust type that is the element of a [`DType`].
pub trait Element: bytemuck::Pod + Send + Sync + sealed::Sealed {
    /// The dtype of a tensor of these.
    const DTYPE: DType;

    /// The value as `f32`: exact for floats, and free of branches so that loops vectorise.
    fn widen(self) -> f32;

    /// The nearest value of this type. fp8 has no infinity, and stops at ±448.
    fn narrow(value: f32) -> Self;
}

macro_rules! element {
    ($type:ty, $dtype:ident, $widen:expr, $narrow:expr) => {
        impl sealed::Sealed for $type {}

        impl Element for $type {
            const DTYPE: DType = DType::$dtype;

            #[inline(always)]
            fn widen(self) -> f32 {
                $widen(self)
            }

            #[inline(always)]
            fn narrow(value: f32) -> Self {
                $narrow(value)
            }
        }
    };
}

element!(f32, F32, std::convert::identity, std::convert::identity);
element!(i32, I32, |x| x as f32, |x: f32| x.round_ties_even() as i32);
element!(
    bf16,
    BF16,
    |x: bf16| f32::from_bits(u32::from(x.to_bits()) << 16),
    bf16::from_f32
);
element!(
    f16,
    F16,
    |x: f16| widen_small_float::<5, 10>(x.to_bits().into(), 0x7c00),
    |x| f16::from_bits(narrow_small_float::<5, 10>(x, 0x7c00, 0x7e00) as u16)
);
element!(
    F8E4M3,
    F8E4M3,
    |x: F8E4M3| widen_small_float::<4, 3>(x.to_bits().into(), 0x7f),
    |x| F8E4M3::from_bits(narrow_small_float::<4, 3>(x, 0x7e, 0x7f) as u8)
);

/// `first_special` is the smallest magnitude code that is not a finite number.
#[inline(always)]
fn widen_small_float<const EXPONENT: u32, const MANTISSA: u32>(
    bits: u32,
    first_special: u32,
) -> f32 {
    let bias = (1 << (EXPONENT - 1)) - 1;
    let code = bits & ((1 << (EXPONENT + MANTISSA)) - 1);
    let shifted = code << (23 - MANTISSA);
    let normal = shifted + ((127 - bias) << 23);
    let subnormal = code as i32 as f32 * f32::from_bits((128 - bias - MANTISSA) << 23);
    let finite = if code >> MANTISSA == 0 {
        subnormal.to_bits()
    } else {
        normal
    };
    let magnitude = if code >= first_special {
        shifted | 0x7f80_0000
    } else {
        finite
    };
    f32::from_bits(magnitude | (bits >> (EXPONENT + MANTISSA)) << 31)
}

/// Rounds to nearest even. `overflow` and `nan` are the magnitude codes of those results.
#[inline(always)]
fn narrow_small_float<const EXPONENT: u32, const MANTISSA: u32>(
    value: f32,
    overflow: u32,
    nan: u32,
) -> u32 {
    let (bias, dropped, magnitude) = (
        (1 << (EXPONENT - 1)) - 1,
        23 - MANTISSA,
        value.abs().to_bits(),
    );
    let rounded = magnitude + (1 << (dropped - 1)) - 1 + (magnitude >> dropped & 1);
    let normal = rounded.wrapping_sub((127 - bias) << 23) >> dropped;
    // Beside this number, fp32's last place is one subnormal step.
    let anchor = f32::from_bits((128 - bias + dropped) << 23);
    let subnormal = (value.abs() + anchor)
        .to_bits()
        .wrapping_sub(anchor.to_bits());
    let code = if magnitude < (128 - bias) << 23 {
        subnormal
    } else {
        normal.min(overflow)
    };
    (if value.is_nan() { nan } else { code }) | (value.to_bits() >> 31) << (EXPONENT + MANTISSA)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn same(a: f32, b: f32) -> bool {
        a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan())
    }

    #[test]
    fn widening_matches_the_float_crates_on_every_bit_pattern() {
        for bits in 0..=u16::MAX {
            assert!(
                same(f16::from_bits(bits).widen(), f16::from_bits(bits).to_f32()),
                "{bits:#x}"
            );
            assert!(
                same(
                    bf16::from_bits(bits).widen(),
                    bf16::from_bits(bits).to_f32()
                ),
                "{bits:#x}"
            );
        }
        for bits in 0..=u8::MAX {
            let value = F8E4M3::from_bits(bits);
            assert!(same(value.widen(), value.to_f32()), "{bits:#x}");
        }
    }

    #[test]
    fn narrowing_matches_the_float_crates_at_and_around_every_tie() {
        for value in
            (0..1 << 20).flat_map(|high| [0, 1, 0xfff].map(|low| f32::from_bits(high << 12 | low)))
        {
            assert!(
                same(f16::narrow(value).widen(), f16::from_f32(value).to_f32()),
                "{value:e}"
            );
            assert!(
                same(
                    F8E4M3::narrow(value).widen(),
                    F8E4M3::from_f32(value).to_f32()
                ),
                "{value:e}"
            );
        }
    }

    #[test]
    fn rounding_error_is_half_a_unit_in_the_last_place() {
        assert_eq!(DType::BF16.rounding_error(1.5), 2f64.powi(-8));
        assert_eq!(DType::F16.rounding_error(-1024.0), 0.5);
        assert_eq!(DType::F16.rounding_error(0.0), 2f64.powi(-25));
        assert_eq!(DType::F8E4M3.rounding_error(448.0), 16.0);
    }

    #[test]
    fn names_parse_in_both_spellings() {
        for &dtype in DType::FLOATS {
            assert_eq!(dtype.name().parse::<DType>().unwrap(), dtype);
            assert_eq!(
                dtype.torch_name().to_uppercase().parse::<DType>().unwrap(),
                dtype
            );
        }
        assert!(
            "fp64"
                .parse::<DType>()
                .unwrap_err()
                .to_string()
                .contains("fp64")
        );
    }
}
