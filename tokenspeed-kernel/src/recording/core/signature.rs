//! A call split into what repeats, which is interned, and its numbers, which are not.
//!
//! An argument that differs on every call therefore costs no memory.

use std::sync::Mutex;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::{
    Cost, DType, Problem, Shape, Value,
    call::{Call, CostFn, Site},
    fork::PerProcess,
    sync::lock,
};

/// This many kernels that are named at run time are kept apart, and the rest are pooled by op.
const MAX_RUN_TIME_SITES: usize = 1 << 12;
const OTHER_KERNELS: &str = "<other kernels>";

/// One number per field of a signature.
pub type Numbers = SmallVec<[u64; 6]>;

/// How to read a field's number. Every call tests its tag, which is quickest in a byte of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[repr(u8)]
pub enum Field {
    Size,
    Negative,
    Flag,
    /// The value is part of the signature.
    Fixed(Value),
    /// The bits of an `f64`.
    Metric,
    /// A fixed [`Value::Json`]. It is held as text, so that a partial file can be read back.
    Json(Value),
}

impl Field {
    #[inline]
    pub(super) fn split(value: Value) -> (Self, u64) {
        match value {
            Value::Size(size) => (Self::Size, size),
            Value::Negative(negative) => (Self::Negative, !negative as u64),
            Value::Flag(flag) => (Self::Flag, flag.into()),
            Value::Text(_) => (Self::Fixed(value), 0),
            Value::Json(text) => (Self::Json(Value::Text(text)), 0),
        }
    }

    pub fn join(self, number: u64) -> Option<Value> {
        match self {
            Self::Size => Some(number.into()),
            Self::Negative => Some((!number as i64).into()),
            Self::Flag => Some((number != 0).into()),
            Self::Fixed(value) => Some(value),
            Self::Json(Value::Text(text)) => Some(Value::Json(text)),
            Self::Metric | Self::Json(_) => None,
        }
    }
}

/// Every thread reads it on every call, so it shares no cache line with what one of them writes.
#[derive(Debug)]
#[repr(align(128))]
pub struct Signature {
    /// Its position in [`all`].
    pub id: u32,
    /// Empty for a user's own scope, whose name is not interned.
    pub scope_name: String,
    /// `None` for a user's own scope.
    pub site: Option<&'static Site>,
    /// In a capture, the kernel that made the call.
    pub caller: Option<&'static Site>,
    pub dtype: Option<DType>,
    pub fields: Box<[(&'static str, Field)]>,
}

impl Signature {
    /// The signature of the same calls when `caller` makes them.
    pub fn called_by(&self, caller: &'static Site) -> &'static Self {
        intern(self.site, Some(caller), self.dtype, self.fields.to_vec())
    }

    pub fn shape(&self, numbers: &[u64]) -> Shape {
        let mut shape = Shape::new();
        for (&(key, field), &number) in self.fields.iter().zip(numbers) {
            field
                .join(number)
                .into_iter()
                .for_each(|value| shape.set(key, value));
        }
        shape
    }

    /// Values that are not finite are left out: JSON cannot hold them.
    pub fn metrics<'a>(
        &'a self,
        numbers: &'a [u64],
    ) -> impl Iterator<Item = (&'static str, f64)> + 'a {
        let fields = self
            .fields
            .iter()
            .zip(numbers)
            .filter(|((_, field), _)| *field == Field::Metric);
        fields
            .map(|(&(key, _), &bits)| (key, f64::from_bits(bits)))
            .filter(|(_, value)| value.is_finite())
    }

    /// The cost of the call, and the name that Proton gives its operations.
    pub fn cost(&self, numbers: &[u64]) -> Option<(&'static str, Cost)> {
        let (cost, dtype): (CostFn, _) = self.site?.cost.zip(self.dtype)?;
        let name = match dtype.size() {
            1 => "flops8",
            2 => "flops16",
            _ => "flops32",
        };
        Some((name, cost(&Problem::new(dtype, self.shape(numbers))).ok()?))
    }

    /// Whether `call` has this signature. If so, its numbers are now in `numbers`.
    #[inline(always)]
    pub(super) fn fits(&self, call: &Call, numbers: &mut [u64]) -> bool {
        if self.dtype != call.dtype || self.fields.len() != numbers.len() {
            return false;
        }
        let pairs = self.fields.iter().zip(call.shape.entries());
        for ((known, given), number) in pairs.zip(numbers) {
            *number = match (known, given) {
                ((known_key, Field::Size), (key, Value::Size(size)))
                    if std::ptr::eq(*known_key, *key) =>
                {
                    *size
                }
                _ => match number_in(known, given) {
                    Some(number) => number,
                    None => return false,
                },
            };
        }
        true
    }
}

/// The number of a shape's entry, if the entry is of this field.
#[inline]
fn number_in((known_key, known): &(&str, Field), (key, value): &(&str, Value)) -> Option<u64> {
    let (field, number) = Field::split(*value);
    let is_same_key = std::ptr::eq(*known_key, *key) || known_key == key;
    (is_same_key && field == *known).then_some(number)
}

/// The addresses of the site and the caller or 0, the dtype, and the fields.
type Identity = ([usize; 2], Option<DType>, Vec<(&'static str, Field)>);

#[derive(Default)]
struct Table {
    all: Vec<&'static Signature>,
    by_identity: FxHashMap<Identity, &'static Signature>,
    sites: FxHashMap<[String; 3], &'static Site>,
}

static TABLE: PerProcess<Mutex<Table>> = PerProcess::new(Mutex::default);

/// Every signature from `first_id` on.
pub fn all(first_id: usize) -> Vec<&'static Signature> {
    lock(TABLE.get())
        .all
        .get(first_id..)
        .unwrap_or_default()
        .to_vec()
}

pub(super) fn intern(
    site: Option<&'static Site>,
    caller: Option<&'static Site>,
    dtype: Option<DType>,
    fields: Vec<(&'static str, Field)>,
) -> &'static Signature {
    let Table {
        all, by_identity, ..
    } = &mut *lock(TABLE.get());
    let addresses = [site, caller].map(|site| site.map_or(0, address));
    let identity = (addresses, dtype, fields.clone());
    by_identity.entry(identity).or_insert_with(|| {
        let signature = &*Box::leak(Box::new(Signature {
            id: all.len() as u32,
            scope_name: site.map(Site::scope_name).unwrap_or_default(),
            site,
            caller,
            dtype,
            fields: fields.into(),
        }));
        all.push(signature);
        signature
    })
}

pub(super) fn intern_site(family: &str, mode: &str, name: &str) -> &'static Site {
    let sites = &mut lock(TABLE.get()).sites;
    let mut key = [family, mode, name].map(String::from);
    if sites.len() >= MAX_RUN_TIME_SITES && !sites.contains_key(&key) {
        key[2] = OTHER_KERNELS.into();
    }
    sites.entry(key).or_insert_with_key(|key| {
        let [family, mode, name] = key.each_ref().map(|text| leak(text));
        Box::leak(Box::new(Site::new(family, mode, name, None)))
    })
}

pub fn address(site: &Site) -> usize {
    std::ptr::from_ref(site) as usize
}

fn leak(text: &str) -> &'static str {
    Box::leak(text.into())
}
