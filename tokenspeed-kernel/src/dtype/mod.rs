//! Element types.

mod element;

use std::{fmt, str::FromStr};

pub use element::{Element, F8E8M0};
use float8::F8E4M3;
use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// How a tensor stores its elements.
///
/// The 4-bit dtypes are packed: a byte holds two elements, the even one in its low bits.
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
    /// 32-bit integer.
    I32,
    /// 8-bit unsigned integer.
    U8,
    /// 8-bit integer.
    I8,
    /// 32-bit unsigned integer.
    U32,
    /// 64-bit integer.
    I64,
    /// An 8-bit exponent with no sign or mantissa: the scale of the MX formats.
    F8E8M0,
    /// Packed 4-bit integer, from −8 to 7.
    I4,
    /// Packed 4-bit float: a sign, and one of 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
    F4E2M1,
}

impl DType {
    /// The floating-point dtypes that kernels compute in, widest first.
    pub const FLOATS: &'static [DType] = &[Self::F32, Self::F16, Self::BF16, Self::F8E4M3];

    /// The dtypes that ids, positions and lengths may have.
    pub const INDICES: &'static [DType] = &[Self::I32, Self::U32, Self::I64];

    /// Every dtype.
    pub const ALL: &'static [DType] = &[
        Self::F32,
        Self::F16,
        Self::BF16,
        Self::F8E4M3,
        Self::F8E8M0,
        Self::F4E2M1,
        Self::I4,
        Self::U8,
        Self::I8,
        Self::I32,
        Self::U32,
        Self::I64,
    ];

    /// Bits per element.
    pub const fn bits(self) -> usize {
        match self {
            Self::I64 => 64,
            Self::F32 | Self::I32 | Self::U32 => 32,
            Self::F16 | Self::BF16 => 16,
            Self::F8E4M3 | Self::F8E8M0 | Self::U8 | Self::I8 => 8,
            Self::I4 | Self::F4E2M1 => 4,
        }
    }

    /// Bytes per element, rounded up. To size memory, use [`bytes_of`](Self::bytes_of).
    pub const fn size(self) -> usize {
        self.bits().div_ceil(8)
    }

    /// The bytes that `len` elements take.
    pub const fn bytes_of(self, len: usize) -> usize {
        if self.is_packed() {
            len.div_ceil(2)
        } else {
            len.saturating_mul(self.size())
        }
    }

    /// Whether two elements share a byte.
    pub const fn is_packed(self) -> bool {
        self.bits() < 8
    }

    /// Whether its values are integers.
    pub const fn is_integer(self) -> bool {
        use DType::*;
        matches!(self, I4 | U8 | I8 | I32 | U32 | I64)
    }

    /// Whether it can hold NaN.
    pub const fn has_nan(self) -> bool {
        !self.is_integer() && !matches!(self, Self::F4E2M1)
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
            Self::F8E8M0 => &["e8m0", "torch.float8_e8m0fnu", "float8_e8m0fnu", "ue8m0"],
            Self::F4E2M1 => &["fp4", "torch.float4_e2m1fn_x2", "float4_e2m1fn_x2", "e2m1"],
            Self::I4 => &["int4", "torch.int4", "i4"],
            Self::U8 => &["uint8", "torch.uint8", "u8"],
            Self::I8 => &["int8", "torch.int8", "i8"],
            Self::I32 => &["int32", "torch.int32", "i32"],
            Self::U32 => &["uint32", "torch.uint32", "u32"],
            Self::I64 => &["int64", "torch.int64", "i64", "long"],
        }
    }

    /// The most that rounding to this dtype can move a value of at most `magnitude`:
    /// half a unit in the last place. Integers must be exact.
    pub fn rounding_error(self, magnitude: f64) -> f64 {
        let (mantissa_bits, min_exponent) = match self {
            Self::F32 => (23, -126),
            Self::F16 => (10, -14),
            Self::BF16 => (7, -126),
            Self::F8E4M3 => (3, -6),
            Self::F8E8M0 => (0, -127),
            Self::F4E2M1 => (1, 0),
            Self::I4 | Self::U8 | Self::I8 | Self::I32 | Self::U32 | Self::I64 => return 0.0,
        };
        let exponent = (magnitude.abs().to_bits() >> 52) as i64 - 1023;
        let half_ulp = exponent.max(min_exponent) - mantissa_bits - 1;
        f64::from_bits(((half_ulp + 1023) as u64) << 52)
    }

    /// The value of one element, given its [`size`](Self::size) bytes. NaN for any other length.
    /// A packed element is taken from the low bits.
    #[inline]
    pub fn decode(self, bytes: &[u8]) -> f64 {
        match (self, bytes) {
            (Self::F32, &[a, b, c, d]) => f32::from_ne_bytes([a, b, c, d]).into(),
            (Self::I32, &[a, b, c, d]) => i32::from_ne_bytes([a, b, c, d]).into(),
            (Self::U32, &[a, b, c, d]) => u32::from_ne_bytes([a, b, c, d]).into(),
            (Self::F16, &[a, b]) => f16::from_ne_bytes([a, b]).widen().into(),
            (Self::BF16, &[a, b]) => bf16::from_ne_bytes([a, b]).widen().into(),
            (Self::F8E4M3, &[byte]) => F8E4M3::from_bits(byte).widen().into(),
            (Self::F8E8M0, &[byte]) => F8E8M0::from_bits(byte).widen().into(),
            (Self::F4E2M1, &[byte]) => element::widen_e2m1(byte).into(),
            (Self::I4, &[byte]) => ((byte << 4) as i8 >> 4).into(),
            (Self::U8, &[byte]) => byte.into(),
            (Self::I8, &[byte]) => (byte as i8).into(),
            (Self::I64, _) => bytes
                .try_into()
                .map_or(f64::NAN, |bytes| i64::from_ne_bytes(bytes) as f64),
            _ => f64::NAN,
        }
    }

    /// Rounds `value` and writes as much of its encoding as fits in `bytes`. An integer is rounded
    /// towards zero and stops at its limits. A packed element goes to the low bits of a whole byte.
    #[inline]
    pub fn encode(self, value: f64, bytes: &mut [u8]) {
        let mut put = |encoded: &[u8]| {
            for (to, from) in bytes.iter_mut().zip(encoded) {
                *to = *from;
            }
        };
        match self {
            Self::F32 => put(&(value as f32).to_ne_bytes()),
            Self::F16 => put(&f16::narrow(value as f32).to_ne_bytes()),
            Self::BF16 => put(&bf16::narrow(value as f32).to_ne_bytes()),
            Self::F8E4M3 => put(&[F8E4M3::narrow(value as f32).to_bits()]),
            Self::F8E8M0 => put(&[F8E8M0::narrow(value as f32).to_bits()]),
            Self::F4E2M1 => put(&[element::narrow_e2m1(value as f32)]),
            Self::I4 => put(&[(value as i8).clamp(-8, 7) as u8 & 0xf]),
            Self::U8 => put(&[value as u8]),
            Self::I8 => put(&[value as i8 as u8]),
            Self::I32 => put(&(value as i32).to_ne_bytes()),
            Self::U32 => put(&(value as u32).to_ne_bytes()),
            Self::I64 => put(&(value as i64).to_ne_bytes()),
        }
    }

    /// The value of element `index` of an array. NaN past its end.
    ///
    /// ```
    /// use tokenspeed_kernel::DType;
    /// assert_eq!([0, 1].map(|index| DType::I4.decode_at(&[0xf3], index)), [3.0, -1.0]);
    /// ```
    #[inline]
    pub fn decode_at(self, array: &[u8], index: usize) -> f64 {
        if self.is_packed() {
            let decode_nibble = |byte: &u8| self.decode(&[byte >> (index % 2 * 4)]);
            return array.get(index / 2).map_or(f64::NAN, decode_nibble);
        }
        let rest = array.get(self.bytes_of(index)..).unwrap_or_default();
        self.decode(rest.get(..self.size()).unwrap_or_default())
    }

    /// Rounds `value` into element `index` of an array. Past its end, nothing is written.
    #[inline]
    pub fn encode_at(self, value: f64, array: &mut [u8], index: usize) {
        if !self.is_packed() {
            let rest = array.get_mut(self.bytes_of(index)..);
            return self.encode(value, rest.unwrap_or_default());
        }
        if let Some(byte) = array.get_mut(index / 2) {
            let mut nibble = [0];
            self.encode(value, &mut nibble);
            let shift = index % 2 * 4;
            *byte = *byte & !(0xf << shift) | nibble[0] << shift;
        }
    }

    /// `fp16 or bf16`, for messages.
    pub(crate) fn alternatives(dtypes: &[Self]) -> String {
        let names: Vec<_> = dtypes.iter().map(|dtype| dtype.name()).collect();
        names.join(" or ")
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
        let is_meant = |name: &&str| name.eq_ignore_ascii_case(text.trim());
        let mut dtypes = Self::ALL.iter().copied();
        let found = dtypes.find(|dtype| dtype.spellings().iter().any(is_meant));
        found.ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|dtype| dtype.name()).collect();
            let names = names.join(", ");
            Error::invalid(format!("unknown dtype {text:?}; expected {names}"))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_error_is_half_a_unit_in_the_last_place() {
        assert_eq!(DType::BF16.rounding_error(1.5), 2f64.powi(-8));
        assert_eq!(DType::F16.rounding_error(-1024.0), 0.5);
        assert_eq!(DType::F16.rounding_error(0.0), 2f64.powi(-25));
        assert_eq!(DType::F8E4M3.rounding_error(448.0), 16.0);
        assert_eq!(DType::F4E2M1.rounding_error(0.3), 0.25);
        assert_eq!(DType::F4E2M1.rounding_error(5.0), 1.0);
    }

    #[test]
    fn names_parse_in_both_spellings() {
        for &dtype in DType::ALL {
            assert_eq!(dtype.name().parse::<DType>().unwrap(), dtype);
            let shouted = dtype.torch_name().to_uppercase();
            assert_eq!(shouted.parse::<DType>().unwrap(), dtype);
        }
        let error = "fp64".parse::<DType>().unwrap_err();
        assert!(error.to_string().contains("fp64"));
    }

    #[test]
    fn packed_elements_have_the_values_of_their_formats() {
        let codes = [0x10, 0x32, 0x54, 0x76, 0x98, 0xba, 0xdc, 0xfe];
        let magnitudes = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
        let fp4 = [magnitudes, magnitudes.map(|value: f64| -value)].concat();
        let int4: Vec<_> = (0..8).chain(-8..0).map(f64::from).collect();
        for (dtype, values) in [(DType::F4E2M1, fp4), (DType::I4, int4)] {
            let mut encoded = [0xaa; 8];
            for (index, &value) in values.iter().enumerate() {
                assert_eq!(dtype.decode_at(&codes, index), value);
                dtype.encode_at(value, &mut encoded, index);
            }
            assert_eq!(encoded, codes);
            assert!(dtype.decode_at(&codes, 16).is_nan());
        }
    }

    #[test]
    fn encoding_rounds_to_even_and_stops_at_the_limits() {
        for (dtype, value, stored) in [
            (DType::F4E2M1, 0.25, 0.0),
            (DType::F4E2M1, 0.75, 1.0),
            (DType::F4E2M1, 2.5, 2.0),
            (DType::F4E2M1, 5.1, 6.0),
            (DType::F4E2M1, -1e9, -6.0),
            (DType::I4, 100.0, 7.0),
            (DType::I8, -200.0, -128.0),
            (DType::U8, 255.0, 255.0),
            (DType::U32, 4e9, 4e9),
            (DType::I64, -1e15, -1e15),
        ] {
            let mut array = [0; 16];
            dtype.encode_at(value, &mut array, 1);
            assert_eq!(dtype.decode_at(&array, 1), stored, "{dtype} {value}");
        }
    }
}
