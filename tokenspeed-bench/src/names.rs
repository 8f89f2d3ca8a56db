//! Kernel names, as people can read them.

use std::borrow::Cow;

use cpp_demangle::{DemangleOptions, ParseOptions, Symbol};

/// A damaged symbol can refer to itself so that it expands without end.
const MAX_DEMANGLED_BYTES: usize = 1 << 16;
/// Each level of templates takes about ten, so the default of 96 is too low for CUTLASS's kernels.
const MAX_RECURSION: u32 = 512;
const ELLIPSIS: &str = "...";

/// A C++ or Rust symbol as its source spells it. Any other name stays as it is.
pub fn demangled(name: &str) -> Cow<'_, str> {
    // ROCm names a kernel by its descriptor.
    let symbol = name.strip_suffix(".kd").unwrap_or(name);
    if !symbol.starts_with("_Z") && !symbol.starts_with("_R") {
        return name.into();
    }
    // Rust's older symbols are valid C++ too, but end in a hash.
    let as_rust = rustc_demangle::try_demangle(symbol).ok();
    let as_rust = as_rust.map(|rust| format!("{rust:#}"));
    as_rust
        .or_else(|| demangled_cpp(symbol))
        .map_or(name.into(), Cow::from)
}

fn demangled_cpp(symbol: &str) -> Option<String> {
    struct Bounded(String);
    impl std::fmt::Write for Bounded {
        fn write_str(&mut self, text: &str) -> std::fmt::Result {
            self.0 += text;
            let fits = self.0.len() <= MAX_DEMANGLED_BYTES;
            fits.then_some(()).ok_or(std::fmt::Error)
        }
    }
    let mut text = Bounded(String::new());
    let parsing = ParseOptions::default().recursion_limit(MAX_RECURSION);
    let printing = DemangleOptions::new().recursion_limit(MAX_RECURSION);
    let symbol = Symbol::new_with_options(symbol, &parsing).ok()?;
    symbol.structured_demangle(&mut text, &printing).ok()?;
    Some(text.0)
}

/// The name in at most `width` characters. A function first loses its return type and parameters,
/// then its namespaces, and only then its end.
pub fn shortened(name: &str, width: usize) -> String {
    let fits = |name: &str| name.chars().count() <= width;
    let mut name = name.to_owned();
    for step in [without_signature, without_namespaces] {
        if !fits(&name) {
            name = step(&name);
        }
    }
    if fits(&name) {
        return name;
    }
    // Where little would be left of `family.mode[kernel]`, the kernel says more than its op.
    let kernel = name.strip_suffix(']').and_then(|name| name.split_once('['));
    if let Some((op, kernel)) = kernel
        && op.len() > width / 3
        && fits(&format!("{ELLIPSIS}[{kernel}]"))
    {
        let kept = width - ELLIPSIS.len() - kernel.chars().count() - "[]".len();
        return format!("{op:.kept$}{ELLIPSIS}[{kernel}]");
    }
    let kept = width.saturating_sub(ELLIPSIS.len() + "]".len());
    let start = format!("{name:.kept$}");
    if name.ends_with(']') && start.contains('[') {
        return format!("{start}{ELLIPSIS}]");
    }
    let kept = width.saturating_sub(ELLIPSIS.len());
    format!("{name:.kept$}{ELLIPSIS}")
}

/// This also works inside the brackets of `family.mode[kernel]`.
fn without_signature(name: &str) -> String {
    let name = name.replacen("void ", "", 1);
    let function = name.trim_end_matches(']');
    if !function.ends_with(')') {
        return name;
    }
    let mut depth = 0;
    for (at, c) in function.char_indices().rev() {
        depth += i32::from(c == ')') - i32::from(c == '(');
        // After a space, it is a remark such as that of `Memcpy HtoD (Pageable -> Device)`.
        if depth == 0 && function[..at].ends_with(' ') {
            break;
        } else if depth == 0 {
            return format!("{}{}", &function[..at], &name[function.len()..]);
        }
    }
    name
}

fn without_namespaces(name: &str) -> String {
    let name = name.replace("(anonymous namespace)::", "");
    let mut short = String::new();
    for piece in name.split_inclusive("::") {
        let is_in_word = |c: char| c.is_alphanumeric() || c == '_';
        let before = piece
            .strip_suffix("::")
            .filter(|word| word.ends_with(is_in_word));
        short += before.map_or(piece, |before| before.trim_end_matches(is_in_word));
    }
    short
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn symbols_are_demangled_and_other_names_kept() {
        for (symbol, name) in [
            ("_ZN3lib4gemmEv", "lib::gemm()"),
            ("_Z4gemmILi64EEvPf.kd", "void gemm<64>(float*)"),
            ("_ZN3lib4gemm17h0123456789abcdefE", "lib::gemm"),
            ("_Zebra", "_Zebra"),
            ("i", "i"),
        ] {
            assert_eq!(demangled(symbol), name);
        }
    }

    #[test]
    fn a_name_loses_its_least_telling_parts_first() {
        let name = "a.b[void at::(anonymous namespace)::fill<4, at::Add<float> >(int, f(int))]";
        for (width, short) in [
            (80, name),
            (
                60,
                "a.b[at::(anonymous namespace)::fill<4, at::Add<float> >]",
            ),
            (30, "a.b[fill<4, Add<float> >]"),
            (16, "a.b[fill<4, ...]"),
            (6, "a.b..."),
        ] {
            assert_eq!(shortened(name, width), short);
        }
    }
}
