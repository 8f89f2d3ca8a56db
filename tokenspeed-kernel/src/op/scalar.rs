//! The arguments of a call that are not tensors.

use std::fmt;

use super::Key;

/// A number, flag or choice with its type erased.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Scalar {
    /// On or off.
    Flag(bool),
    /// Any integer.
    Int(i128),
    /// Any float.
    Float(f64),
    /// The name of a [`Choice`].
    Text(&'static str),
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Flag(value) => value.fmt(f),
            Self::Int(value) => value.fmt(f),
            Self::Float(value) => value.fmt(f),
            Self::Text(value) => value.fmt(f),
        }
    }
}

/// A type that an op's scalar may have: `bool`, a number, a [`Choice`], or an `Option` of one.
pub trait ScalarValue: Copy {
    /// What an option of this type is when it is off, unless the op gives a default.
    #[doc(hidden)]
    const OFF: Self;

    /// The key of an option of this type, with an empty name.
    #[doc(hidden)]
    const KEY: Key = Key::flag("");

    /// The erased value. `None` stands for `Option::None`.
    fn to_scalar(self) -> Option<Scalar>;

    /// The typed value, or `None` if `scalar` is not one.
    fn from_scalar(scalar: Option<Scalar>) -> Option<Self>;
}

/// An enum that an op takes as an option with named values.
///
/// ```
/// #[derive(Clone, Copy, PartialEq)]
/// enum Scoring { Softmax, Sigmoid }
///
/// impl tokenspeed_kernel::Choice for Scoring {
///     const NAMES: &[&str] = &["softmax", "sigmoid"];
///     const VALUES: &[Self] = &[Self::Softmax, Self::Sigmoid];
/// }
/// ```
pub trait Choice: Copy + PartialEq + 'static {
    /// The names in shapes. The first is the default.
    const NAMES: &'static [&'static str];
    /// Every value, in the same order.
    const VALUES: &'static [Self];
}

impl<T: Choice> ScalarValue for T {
    const OFF: Self = {
        assert!(
            T::NAMES.len() == T::VALUES.len(),
            "a choice needs one name per value"
        );
        T::VALUES[0]
    };
    const KEY: Key = Key::choice("", T::NAMES);

    #[inline]
    fn to_scalar(self) -> Option<Scalar> {
        let index = T::VALUES.iter().position(|&value| value == self)?;
        T::NAMES.get(index).copied().map(Scalar::Text)
    }

    #[inline]
    fn from_scalar(scalar: Option<Scalar>) -> Option<Self> {
        let index = T::NAMES
            .iter()
            .position(|&name| scalar == Some(Scalar::Text(name)))?;
        T::VALUES.get(index).copied()
    }
}

impl ScalarValue for bool {
    const OFF: Self = false;

    #[inline]
    fn to_scalar(self) -> Option<Scalar> {
        Some(Scalar::Flag(self))
    }

    #[inline]
    fn from_scalar(scalar: Option<Scalar>) -> Option<Self> {
        match scalar? {
            Scalar::Flag(value) => Some(value),
            _ => None,
        }
    }
}

impl ScalarValue for &'static str {
    const OFF: Self = "";

    fn to_scalar(self) -> Option<Scalar> {
        Some(Scalar::Text(self))
    }

    fn from_scalar(scalar: Option<Scalar>) -> Option<Self> {
        match scalar? {
            Scalar::Text(value) => Some(value),
            _ => None,
        }
    }
}

macro_rules! integer_scalars {
    ($($type:ty),*) => {$(
        impl ScalarValue for $type {
            const OFF: Self = 0;
            const KEY: Key = Key::optional_size("");

            #[inline]
            fn to_scalar(self) -> Option<Scalar> {
                Some(Scalar::Int(self as i128))
            }

            #[inline]
            fn from_scalar(scalar: Option<Scalar>) -> Option<Self> {
                match scalar? {
                    Scalar::Int(value) => value.try_into().ok(),
                    _ => None,
                }
            }
        }
    )*};
}

integer_scalars!(i32, i64, u32, u64, usize);

macro_rules! float_scalars {
    ($($type:ty),*) => {$(
        impl ScalarValue for $type {
            const OFF: Self = 0.0;

            #[inline]
            fn to_scalar(self) -> Option<Scalar> {
                Some(Scalar::Float(self.into()))
            }

            #[inline]
            fn from_scalar(scalar: Option<Scalar>) -> Option<Self> {
                match scalar? {
                    Scalar::Float(value) => Some(value as Self),
                    Scalar::Int(value) => Some(value as Self),
                    _ => None,
                }
            }
        }
    )*};
}

float_scalars!(f32, f64);

impl<T: ScalarValue> ScalarValue for Option<T> {
    const OFF: Self = None;
    const KEY: Key = T::KEY;

    #[inline]
    fn to_scalar(self) -> Option<Scalar> {
        self?.to_scalar()
    }

    #[inline]
    fn from_scalar(scalar: Option<Scalar>) -> Option<Self> {
        match scalar {
            Some(_) => T::from_scalar(scalar).map(Some),
            None => Some(None),
        }
    }
}

/// The value of the scalar `name` as a `T`.
#[inline]
pub(super) fn typed<T: ScalarValue>(name: &str, scalar: Option<Scalar>) -> crate::Result<T> {
    T::from_scalar(scalar).ok_or_else(|| {
        let type_name = std::any::type_name::<T>();
        crate::Error::invalid(match scalar {
            Some(value) => format!("{name} is {value}, which is no value of {type_name}"),
            None => format!("there is no scalar {name:?}"),
        })
    })
}
