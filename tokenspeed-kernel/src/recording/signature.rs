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

/// One number per field of a signature.
pub type Numbers = SmallVec<[u64; 6]>;

/// How to read a field's number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Field {
    Size,
    Negative,
    Flag,
    /// The value is part of the signature.
    Fixed(Value),
    /// The bits of an `f64`.
    Metric,
}

impl Field {
    #[inline]
    fn split(value: Value) -> (Self, u64) {
        match value {
            Value::Size(size) => (Self::Size, size),
            Value::Negative(negative) => (Self::Negative, !negative as u64),
            Value::Flag(flag) => (Self::Flag, flag.into()),
            Value::Text(_) => (Self::Fixed(value), 0),
        }
    }

    pub fn join(self, number: u64) -> Option<Value> {
        match self {
            Self::Size => Some(number.into()),
            Self::Negative => Some((!number as i64).into()),
            Self::Flag => Some((number != 0).into()),
            Self::Fixed(value) => Some(value),
            Self::Metric => None,
        }
    }
}

/// Every thread reads it on every call, so it shares no cache line with what one of them writes.
#[derive(Debug)]
#[repr(align(128))]
pub struct Signature {
    /// Its position in [`all`].
    pub id: u32,
    pub scope_name: String,
    /// `None` for a user's own scope.
    pub site: Option<&'static Site>,
    pub dtype: Option<DType>,
    pub fields: SmallVec<[(&'static str, Field); 8]>,
}

impl Signature {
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

    #[inline(always)]
    fn fits(&self, call: &Call, numbers: &mut [u64]) -> bool {
        if self.dtype != call.dtype || self.fields.len() != numbers.len() {
            return false;
        }
        for (((known_key, field), (key, value)), number) in
            self.fields.iter().zip(call.shape.entries()).zip(numbers)
        {
            *number = match (field, value) {
                _ if !std::ptr::eq(*known_key, *key) && known_key != key => return false,
                (Field::Size, Value::Size(size)) => *size,
                _ => match Field::split(*value) {
                    (same, number) if same == *field => number,
                    _ => return false,
                },
            };
        }
        true
    }
}

type Identity = (usize, String, Option<DType>, Vec<(&'static str, Field)>);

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

fn intern(
    site: Option<&'static Site>,
    scope_name: String,
    dtype: Option<DType>,
    fields: Vec<(&'static str, Field)>,
) -> &'static Signature {
    let Table {
        all, by_identity, ..
    } = &mut *lock(TABLE.get());
    let identity = (
        site.map_or(0, address),
        scope_name.clone(),
        dtype,
        fields.clone(),
    );
    by_identity.entry(identity).or_insert_with(|| {
        let signature = &*Box::leak(Box::new(Signature {
            id: all.len() as u32,
            scope_name,
            site,
            dtype,
            fields: fields.into_iter().collect(),
        }));
        all.push(signature);
        signature
    })
}

fn address(site: &Site) -> usize {
    std::ptr::from_ref(site) as usize
}

fn leak(text: &str) -> &'static str {
    Box::leak(text.into())
}

/// One thread's view of the table, which spares it the table's lock.
#[derive(Default)]
pub struct Cache {
    /// The signature last used, by a few bits of the site's address.
    recent: [Option<&'static Signature>; 32],
    kernels: FxHashMap<usize, Vec<&'static Signature>>,
    scopes: FxHashMap<&'static str, SmallVec<[&'static Signature; 2]>>,
    sites: FxHashMap<&'static str, SmallVec<[&'static Site; 2]>>,
}

impl Cache {
    /// The signature of a kernel's call. Its numbers are left in `numbers`.
    #[inline(always)]
    pub fn of_call(
        &mut self,
        site: &'static Site,
        call: &Call,
        numbers: &mut Vec<u64>,
    ) -> &'static Signature {
        numbers.resize(call.shape.entries().len(), 0);
        // Sites lie inside kernel records, which are some 256 bytes apart.
        let slot = address(site) / 256 % self.recent.len();
        match self.recent[slot] {
            Some(recent)
                if recent.site.is_some_and(|own| std::ptr::eq(own, site))
                    && recent.fits(call, numbers) =>
            {
                recent
            }
            _ => {
                let signature = self.look_up(site, call, numbers);
                self.recent[slot].insert(signature)
            }
        }
    }

    #[inline(never)]
    fn look_up(
        &mut self,
        site: &'static Site,
        call: &Call,
        numbers: &mut Vec<u64>,
    ) -> &'static Signature {
        let known = self
            .kernels
            .get(&address(site))
            .and_then(|known| known.iter().find(|known| known.fits(call, numbers)));
        known
            .copied()
            .unwrap_or_else(|| self.learn_call(site, call, numbers))
    }

    #[cold]
    fn learn_call(
        &mut self,
        site: &'static Site,
        call: &Call,
        numbers: &mut Vec<u64>,
    ) -> &'static Signature {
        *numbers = call
            .shape
            .iter()
            .map(|(_, value)| Field::split(value).1)
            .collect();
        let fields = call
            .shape
            .iter()
            .map(|(key, value)| (key, Field::split(value).0))
            .collect();
        let signature = intern(Some(site), site.scope_name(), call.dtype, fields);
        self.kernels
            .entry(address(site))
            .or_default()
            .push(signature);
        signature
    }

    /// The signature of a user's own scope.
    pub fn of_scope(&mut self, name: &str, metrics: &[(&'static str, f64)]) -> &'static Signature {
        let keys = || metrics.iter().map(|&(key, _)| (key, Field::Metric));
        let known = self.scopes.get(name).and_then(|known| {
            known
                .iter()
                .find(|known| known.fields.iter().copied().eq(keys()))
        });
        known.copied().unwrap_or_else(|| {
            let signature = intern(None, name.into(), None, keys().collect());
            self.scopes
                .entry(&signature.scope_name)
                .or_default()
                .push(signature);
            signature
        })
    }

    /// The site of a kernel that is named at run time.
    pub fn site(&mut self, family: &str, mode: &str, name: &str) -> &'static Site {
        let known = self.sites.get(name).and_then(|known| {
            known
                .iter()
                .find(|site| (site.family, site.mode) == (family, mode))
        });
        known.copied().unwrap_or_else(|| {
            let make = || {
                &*Box::leak(Box::new(Site::new(
                    leak(family),
                    leak(mode),
                    leak(name),
                    None,
                )))
            };
            let site = *lock(TABLE.get())
                .sites
                .entry([family, mode, name].map(String::from))
                .or_insert_with(make);
            self.sites.entry(site.name).or_default().push(site);
            site
        })
    }
}
