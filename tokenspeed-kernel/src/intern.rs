//! Names that live as long as the process.

use std::{collections::BTreeSet, sync::Mutex};

use crate::sync::lock;

/// The one `'static` copy of `text`. Each distinct text is kept until exit.
pub(crate) fn intern(text: &str) -> &'static str {
    static TEXTS: Mutex<BTreeSet<&'static str>> = Mutex::new(BTreeSet::new());
    let mut texts = lock(&TEXTS);
    if let Some(known) = texts.get(text) {
        return known;
    }
    let copy = &*Box::leak(Box::from(text));
    texts.insert(copy);
    copy
}
