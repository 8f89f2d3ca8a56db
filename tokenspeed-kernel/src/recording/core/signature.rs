//! A call split into what repeats, which is interned, and its numbers, which are not.
//!
//! An argument that differs on every call therefore costs no memory.

use std::{cell::Cell, sync::Mutex};

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::per_thread::AtThreadExit;
use crate::{
    Cost, DType, Problem, Shape, Value,
    call::{Call, CostFn, Site},
    fork::{self, PerProcess},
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
    /// Empty for a user's own scope, whose name is not interned.
    pub scope_name: String,
    /// `None` for a user's own scope.
    pub site: Option<&'static Site>,
    /// In a capture, the kernel that made the call.
    pub caller: Option<&'static Site>,
    pub dtype: Option<DType>,
    pub fields: SmallVec<[(&'static str, Field); 8]>,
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

    #[inline(always)]
    fn fits(&self, call: &Call, numbers: &mut [u64]) -> bool {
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

/// One call, kept for later.
#[derive(Clone)]
pub struct OwnedCall {
    pub signature: &'static Signature,
    pub numbers: Numbers,
}

/// A value for `key` in the calls of one op.
#[derive(Clone)]
pub struct ShapeValue {
    /// `family.mode`.
    pub op: String,
    pub key: &'static str,
    pub value: Value,
}

impl OwnedCall {
    pub fn new(signature: &'static Signature, numbers: &[u64]) -> Self {
        let numbers = Numbers::from_slice(numbers);
        Self { signature, numbers }
    }

    /// Returns whether any of them is for this call.
    pub fn set_all(&mut self, values: &[ShapeValue]) -> bool {
        let mut has_any = false;
        for value in values {
            has_any |= self.set(value);
        }
        has_any
    }

    /// Returns whether this is a call of that op, with that key.
    pub fn set(&mut self, ShapeValue { op, key, value }: &ShapeValue) -> bool {
        let signature = self.signature;
        let Some(site) = signature.site else {
            return false;
        };
        let is_of_op = op.split_once('.') == Some((site.family, site.mode));
        if !is_of_op || signature.fields.iter().all(|(own, _)| own != key) {
            return false;
        }
        let call = Call {
            dtype: signature.dtype,
            shape: signature.shape(&self.numbers).with(key, *value),
            is_op: false,
        };
        *self = split_call(site, &call, Self::new);
        if let Some(caller) = signature.caller {
            self.signature = self.signature.called_by(caller);
        }
        true
    }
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

fn intern(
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
            fields: fields.into_iter().collect(),
        }));
        all.push(signature);
        signature
    })
}

fn intern_site(family: &str, mode: &str, name: &str) -> &'static Site {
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

/// Gives `use_it` the signature and the numbers of a kernel's call.
#[inline(always)]
pub fn split_call<R>(
    site: &'static Site,
    call: &Call,
    use_it: impl FnOnce(&'static Signature, &[u64]) -> R,
) -> R {
    with_cache(
        #[inline(always)]
        |cache| use_it(cache.of_call(site, call), &cache.numbers),
    )
}

/// Gives `use_it` the signature and the numbers of a user's own scope with these metrics.
pub fn split_metrics<R>(
    metrics: &[(&'static str, f64)],
    use_it: impl FnOnce(&'static Signature, &[u64]) -> R,
) -> R {
    with_cache(|cache| use_it(cache.of_metrics(metrics), &cache.numbers))
}

/// The site of a kernel that is named at run time.
pub fn site(family: &str, mode: &str, name: &str) -> &'static Site {
    with_cache(|cache| cache.site(family, mode, name))
}

thread_local! {
    /// A leaked box. It has no destructor, so it works during the thread's exit too.
    static CACHE: Cell<Option<&'static mut Cache>> = const { Cell::new(None) };
    static FREE_CACHE: AtThreadExit = const { AtThreadExit(free_cache) };
}

// Its signatures are of the parent's table.
fork::in_each_child!({
    CACHE.set(None);
});

fn free_cache() {
    if let Some(cache) = CACHE.take() {
        // SAFETY: it came from a box, and this was the only reference.
        drop(unsafe { Box::from_raw(cache) });
    }
}

#[inline(always)]
fn with_cache<R>(use_it: impl FnOnce(&mut Cache) -> R) -> R {
    let cache = CACHE.take().unwrap_or_else(Cache::leaked);
    let outcome = use_it(cache);
    CACHE.set(Some(cache));
    outcome
}

/// One thread's view of the table, which spares it the table's lock.
#[derive(Default)]
struct Cache {
    /// The numbers of the call that is being recorded.
    numbers: Vec<u64>,
    /// The signature last used, by a few bits of the site's address.
    recent: [Option<&'static Signature>; 32],
    kernels: FxHashMap<usize, Vec<&'static Signature>>,
    scopes: Vec<&'static Signature>,
    sites: FxHashMap<&'static str, SmallVec<[&'static Site; 2]>>,
}

impl Cache {
    #[cold]
    fn leaked() -> &'static mut Self {
        let _ = FREE_CACHE.try_with(|_| ());
        Box::leak(Box::default())
    }

    #[inline(always)]
    fn of_call(&mut self, site: &'static Site, call: &Call) -> &'static Signature {
        let count = call.shape.entries().len();
        if self.numbers.len() != count {
            self.numbers.resize(count, 0);
        }
        // Sites lie inside kernel records, which are some 256 bytes apart.
        let slot = address(site) / 256 % self.recent.len();
        if let Some(recent) = self.recent[slot]
            && recent.site.is_some_and(|own| std::ptr::eq(own, site))
            && recent.fits(call, &mut self.numbers)
        {
            return recent;
        }
        let signature = self.look_up(site, call);
        self.recent[slot] = Some(signature);
        signature
    }

    #[inline(never)]
    fn look_up(&mut self, site: &'static Site, call: &Call) -> &'static Signature {
        let known = self.kernels.entry(address(site)).or_default();
        for &signature in known.iter() {
            if signature.fits(call, &mut self.numbers) {
                return signature;
            }
        }
        let mut fields = Vec::new();
        self.numbers.clear();
        for (key, value) in call.shape.iter() {
            let (field, number) = Field::split(value);
            fields.push((key, field));
            self.numbers.push(number);
        }
        let signature = intern(Some(site), None, call.dtype, fields);
        known.push(signature);
        signature
    }

    fn of_metrics(&mut self, metrics: &[(&'static str, f64)]) -> &'static Signature {
        self.numbers.clear();
        self.numbers
            .extend(metrics.iter().map(|(_, value)| value.to_bits()));

        let fields = || metrics.iter().map(|&(key, _)| (key, Field::Metric));
        let has_fields = |known: &&Signature| known.fields.iter().copied().eq(fields());
        if let Some(known) = self.scopes.iter().copied().find(has_fields) {
            return known;
        }
        let signature = intern(None, None, None, fields().collect());
        self.scopes.push(signature);
        signature
    }

    fn site(&mut self, family: &str, mode: &str, name: &str) -> &'static Site {
        let is_of_op = |site: &&Site| site.family == family && site.mode == mode;
        let namesakes = self.sites.get(name).into_iter().flatten();
        if let Some(known) = namesakes.copied().find(is_of_op) {
            return known;
        }
        let site = intern_site(family, mode, name);
        if site.name == name {
            self.sites.entry(site.name).or_default().push(site);
        }
        site
    }
}
