//! Finding the signature of a call, with no lock once the thread has seen one like it.

use std::cell::Cell;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::{
    per_thread::{AtThreadExit, unshared_vec},
    signature::{Field, Signature, address, intern, intern_site},
};
use crate::{
    call::{Call, Site},
    fork,
};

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
        Box::leak(Box::new(Self {
            numbers: unshared_vec(),
            ..Self::default()
        }))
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
