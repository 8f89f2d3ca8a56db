//! The Rust types of elements, and their conversions to and from `f32`.

use float8::F8E4M3;
use half::{bf16, f16};

use super::DType;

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
element!(u8, U8, f32::from, |x: f32| x.round_ties_even() as u8);
element!(i8, I8, f32::from, |x: f32| x.round_ties_even() as i8);
element!(u32, U32, |x| x as f32, |x: f32| x.round_ties_even() as u32);
element!(i32, I32, |x| x as f32, |x: f32| x.round_ties_even() as i32);
element!(i64, I64, |x| x as f32, |x: f32| x.round_ties_even() as i64);
element!(F8E8M0, F8E8M0, F8E8M0::to_f32, F8E8M0::from_f32);
element!(bf16, BF16, widen_bf16, bf16::from_f32);
element!(f16, F16, widen_f16, narrow_f16);
element!(F8E4M3, F8E4M3, widen_e4m3, narrow_e4m3);

/// A power of two from 2⁻¹²⁷ to 2¹²⁷, or NaN: the scale of the MX formats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct F8E8M0(u8);

// SAFETY: it is one byte, and every byte is a value.
unsafe impl bytemuck::Zeroable for F8E8M0 {}
// SAFETY: as above.
unsafe impl bytemuck::Pod for F8E8M0 {}

impl F8E8M0 {
    const NAN: Self = Self(0xff);
    const LARGEST: Self = Self(0xfe);

    /// 2^(`bits` − 127), or NaN for 255.
    pub const fn from_bits(bits: u8) -> Self {
        Self(bits)
    }

    /// The exponent plus 127.
    pub const fn to_bits(self) -> u8 {
        self.0
    }

    /// The exact value.
    pub fn to_f32(self) -> f32 {
        match self {
            Self::NAN => f32::NAN,
            Self(0) => f32::MIN_POSITIVE / 2.0,
            Self(exponent) => f32::from_bits(u32::from(exponent) << 23),
        }
    }

    /// The nearest power of two, and the larger on a tie. A negative value gives NaN.
    pub fn from_f32(value: f32) -> Self {
        if value.is_nan() || value < 0.0 {
            return Self::NAN;
        }
        if value < f32::MIN_POSITIVE {
            return Self((value >= 0.75 * f32::MIN_POSITIVE).into());
        }
        let nearest_exponent = (value.to_bits() + (1 << 22)) >> 23;
        Self(nearest_exponent.min(Self::LARGEST.0.into()) as u8)
    }
}

// Magnitude codes, which are the bits without the sign.
const F16_INFINITY: u32 = 0x7c00;
const F16_NAN: u32 = 0x7e00;
const E4M3_LARGEST: u32 = 0x7e;
const E4M3_NAN: u32 = 0x7f;
const E2M1_LARGEST: u32 = 0x7;

#[inline(always)]
fn widen_bf16(value: bf16) -> f32 {
    f32::from_bits(u32::from(value.to_bits()) << 16)
}

#[inline(always)]
fn widen_f16(value: f16) -> f32 {
    widen_small_float::<5, 10>(value.to_bits().into(), F16_INFINITY)
}

#[inline(always)]
fn narrow_f16(value: f32) -> f16 {
    f16::from_bits(narrow_small_float::<5, 10>(value, F16_INFINITY, F16_NAN) as u16)
}

#[inline(always)]
fn widen_e4m3(value: F8E4M3) -> f32 {
    widen_small_float::<4, 3>(value.to_bits().into(), E4M3_NAN)
}

#[inline(always)]
fn narrow_e4m3(value: f32) -> F8E4M3 {
    F8E4M3::from_bits(narrow_small_float::<4, 3>(value, E4M3_LARGEST, E4M3_NAN) as u8)
}

/// The value of the low four bits.
pub(super) fn widen_e2m1(bits: u8) -> f32 {
    widen_small_float::<2, 1>((bits & 0xf).into(), E2M1_LARGEST + 1)
}

/// fp4 has no NaN, so that becomes the largest value.
pub(super) fn narrow_e2m1(value: f32) -> u8 {
    narrow_small_float::<2, 1>(value, E2M1_LARGEST, E2M1_LARGEST) as u8
}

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
    let bias = (1 << (EXPONENT - 1)) - 1;
    let dropped = 23 - MANTISSA;
    let magnitude = value.abs().to_bits();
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
    fn e8m0_holds_every_power_of_two_and_rounds_to_the_nearest() {
        for bits in 0..0xff {
            let value = F8E8M0::from_bits(bits).to_f32();
            assert_eq!(f64::from(value), 2f64.powi(i32::from(bits) - 127));
            assert_eq!(F8E8M0::from_f32(value).to_bits(), bits);
        }
        let rounded = [1.49, 1.5, 0.0, f32::INFINITY, -1.0].map(|x| F8E8M0::from_f32(x).to_bits());
        assert_eq!(rounded, [127, 128, 0, 254, 255]);
    }
}
