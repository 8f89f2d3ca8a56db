//! The pieces of syntax that the macros' options share.

use proc_macro2::Span;
use syn::{
    Error, Expr, Ident, LitStr, Result, Token, bracketed, parenthesized,
    parse::{Parse, ParseStream},
    punctuated::Punctuated,
    visit_mut::VisitMut,
};

/// Each dtype's name, and its variant of `DType`.
pub const DTYPES: &[(&str, &str)] = &[
    ("fp32", "F32"),
    ("fp16", "F16"),
    ("bf16", "BF16"),
    ("fp8", "F8E4M3"),
    ("e8m0", "F8E8M0"),
    ("fp4", "F4E2M1"),
    ("int4", "I4"),
    ("uint8", "U8"),
    ("int8", "I8"),
    ("int32", "I32"),
    ("uint32", "U32"),
    ("int64", "I64"),
];

/// Rust's names for the integers.
const DTYPE_ALIASES: &[(&str, &str)] = &[
    ("i4", "I4"),
    ("u8", "U8"),
    ("i8", "I8"),
    ("i32", "I32"),
    ("u32", "U32"),
    ("i64", "I64"),
];

/// The variant of `DType` that is called `name`.
pub fn dtype_variant(name: &Ident) -> Result<Ident> {
    let text = name.to_string();
    let lookup = |known| choose(&text, name.span(), "dtype", known);
    let variant = lookup(DTYPE_ALIASES).or_else(|_| lookup(DTYPES))?;
    Ok(Ident::new(variant, name.span()))
}

pub fn dtype(input: ParseStream) -> Result<Ident> {
    dtype_variant(&input.parse()?)
}

pub fn assigned<T: Parse>(input: ParseStream) -> Result<T> {
    input.parse::<Token![=]>()?;
    input.parse()
}

pub fn refuse_repeats<'a>(names: impl IntoIterator<Item = &'a Ident>, what: &str) -> Result<()> {
    let mut seen = Vec::new();
    for name in names {
        if seen.contains(&name) {
            return Err(Error::new(
                name.span(),
                format!("the {what} `{name}` is given twice"),
            ));
        }
        seen.push(name);
    }
    Ok(())
}

/// A name that stays readable inside `family.mode[name]` and on a command line.
pub fn word(input: ParseStream, also_forbidden: &str) -> Result<LitStr> {
    let literal: LitStr = assigned(input)?;
    let text = literal.value();
    match text.chars().find(|&c| {
        c.is_whitespace() || c.is_control() || "[]".contains(c) || also_forbidden.contains(c)
    }) {
        Some(c) => Err(Error::new(
            literal.span(),
            format!("this name cannot contain {c:?}"),
        )),
        None if text.is_empty() => Err(Error::new(literal.span(), "this name cannot be empty")),
        None => Ok(literal),
    }
}

pub fn strings(input: ParseStream) -> Result<Vec<LitStr>> {
    array(input, <LitStr as Parse>::parse)
}

/// `= [a, b]`
pub fn array<T>(input: ParseStream, item: fn(ParseStream) -> Result<T>) -> Result<Vec<T>> {
    input.parse::<Token![=]>()?;
    let inside;
    bracketed!(inside in input);
    Ok(
        Punctuated::<T, Token![,]>::parse_terminated_with(&inside, item)?
            .into_iter()
            .collect(),
    )
}

/// `(a, b)`
pub fn list<T>(input: ParseStream, item: fn(ParseStream) -> Result<T>) -> Result<Vec<T>> {
    let inside;
    parenthesized!(inside in input);
    Ok(
        Punctuated::<T, Token![,]>::parse_terminated_with(&inside, item)?
            .into_iter()
            .collect(),
    )
}

pub fn choose<T: Copy>(name: &str, span: Span, what: &str, known: &[(&str, T)]) -> Result<T> {
    known
        .iter()
        .find(|(known, _)| *known == name)
        .map(|(_, value)| *value)
        .ok_or_else(|| {
            let names: Vec<_> = known.iter().map(|(name, _)| *name).collect();
            Error::new(
                span,
                format!(
                    "unknown {what} `{name}`; expected one of: {}",
                    names.join(", ")
                ),
            )
        })
}

/// The shape keys that an expression uses: every bare name that is not called.
pub fn keys_in(expression: &Expr) -> Vec<Ident> {
    struct Keys(Vec<Ident>);
    impl VisitMut for Keys {
        fn visit_expr_call_mut(&mut self, call: &mut syn::ExprCall) {
            for argument in &mut call.args {
                self.visit_expr_mut(argument);
            }
        }

        fn visit_expr_path_mut(&mut self, path: &mut syn::ExprPath) {
            let key = path.path.get_ident();
            self.0
                .extend(key.filter(|key| !self.0.contains(key)).cloned());
        }
    }
    let mut keys = Keys(Vec::new());
    keys.visit_expr_mut(&mut expression.clone());
    keys.0
}
