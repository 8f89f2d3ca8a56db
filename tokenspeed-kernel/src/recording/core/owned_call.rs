//! A call that is kept for later, and changes to its shape.

use super::{
    signature::{Numbers, Signature},
    signature_cache::split_call,
};
use crate::{Value, call::Call};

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
