//! What a function's tokens say about it.

use proc_macro2::{TokenStream, TokenTree};
use quote::ToTokens;
use syn::{
    Error, FnArg, GenericArgument, GenericParam, Ident, ItemFn, Lifetime, Pat, PathArguments,
    Result, Type, visit_mut::VisitMut,
};

pub fn parse_function(attribute: &str, item: &TokenStream) -> Result<ItemFn> {
    let function: ItemFn = syn::parse2(item.clone()).map_err(|error| {
        Error::new(
            error.span(),
            format!("#[{attribute}] needs a function with a body: {error}"),
        )
    })?;
    if let Some(token) = function.sig.constness {
        return Err(Error::new(
            token.span,
            format!("#[{attribute}] cannot record a `const fn`"),
        ));
    }
    Ok(function)
}

/// The type that may be an op, with its lifetimes left to inference.
///
/// The body of such a function moves into a nested one, which rules out `Self` and generics.
pub fn op_candidate(function: &ItemFn, has_prepare: bool) -> Option<Type> {
    let signature = &function.sig;
    let only_lifetimes = signature
        .generics
        .params
        .iter()
        .all(|param| matches!(param, GenericParam::Lifetime(_)));
    let has_target_feature = function
        .attrs
        .iter()
        .any(|attribute| attribute.path().is_ident("target_feature"));
    if !only_lifetimes
        || has_target_feature
        || signature.asyncness.is_some()
        || signature.unsafety.is_some()
        || signature.abi.is_some()
    {
        return None;
    }
    let inputs = Vec::from_iter(&signature.inputs);
    let [FnArg::Typed(device), FnArg::Typed(op), rest @ ..] = &inputs[..] else {
        return None;
    };
    if rest.len() != usize::from(has_prepare) {
        return None;
    }
    let Type::Reference(device) = ungrouped(&device.ty) else {
        return None;
    };
    let (Type::Path(device_path), Type::Path(op_path)) =
        (ungrouped(&device.elem), ungrouped(&op.ty))
    else {
        return None;
    };
    let last = op_path.path.segments.last()?;
    let could_be_op = match &last.arguments {
        PathArguments::AngleBracketed(list) => list
            .args
            .iter()
            .all(|arg| matches!(arg, GenericArgument::Lifetime(_))),
        // Neither a primitive nor the `T` of a surrounding impl.
        _ => {
            last.ident.to_string().starts_with(char::is_uppercase)
                && last.ident.to_string().len() > 1
        }
    };
    let takes_device =
        device.mutability.is_none() && device_path.path.segments.last()?.ident == "Device";
    if !could_be_op || !takes_device || mentions_self(function.to_token_stream()) {
        return None;
    }
    Some(with_open_lifetimes(&Type::Path(op_path.clone())))
}

/// The type with `'_` for each of its lifetimes.
pub fn with_open_lifetimes(ty: &Type) -> Type {
    let mut ty = ty.clone();
    OpenLifetimes::default().visit_type_mut(&mut ty);
    ty
}

pub fn count_lifetimes(ty: &Type) -> usize {
    let mut visitor = OpenLifetimes::default();
    visitor.visit_type_mut(&mut ty.clone());
    visitor.count
}

/// A type passed through `macro_rules!` arrives in an invisible group.
fn ungrouped(ty: &Type) -> &Type {
    match ty {
        Type::Group(group) => ungrouped(&group.elem),
        Type::Paren(paren) => ungrouped(&paren.elem),
        _ => ty,
    }
}

/// `Self` inside a nested `impl` or `trait` is that item's own, and does not count.
fn mentions_self(tokens: TokenStream) -> bool {
    struct DropItems;
    impl VisitMut for DropItems {
        fn visit_block_mut(&mut self, block: &mut syn::Block) {
            block
                .stmts
                .retain(|statement| !matches!(statement, syn::Stmt::Item(_)));
            syn::visit_mut::visit_block_mut(self, block);
        }
    }
    fn search(tokens: TokenStream) -> bool {
        tokens.into_iter().any(|token| match token {
            TokenTree::Ident(ident) => ident == "Self",
            TokenTree::Group(group) => search(group.stream()),
            _ => false,
        })
    }
    syn::parse2::<ItemFn>(tokens).is_ok_and(|mut function| {
        DropItems.visit_item_fn_mut(&mut function);
        search(function.into_token_stream())
    })
}

#[derive(Default)]
struct OpenLifetimes {
    count: usize,
}

impl VisitMut for OpenLifetimes {
    fn visit_lifetime_mut(&mut self, lifetime: &mut Lifetime) {
        self.count += 1;
        *lifetime = Lifetime::new("'_", lifetime.span());
    }
}

/// The arguments that are bound to a plain name and exist in every build.
pub fn named_arguments(function: &ItemFn) -> impl Iterator<Item = &Ident> {
    function.sig.inputs.iter().filter_map(|input| match input {
        FnArg::Typed(typed)
            if !typed
                .attrs
                .iter()
                .any(|attribute| attribute.path().is_ident("cfg")) =>
        {
            match &*typed.pat {
                Pat::Ident(pattern) => Some(&pattern.ident),
                _ => None,
            }
        }
        _ => None,
    })
}
