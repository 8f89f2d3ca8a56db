//! Wrapping the body of an asynchronous function in another future.

use proc_macro2::TokenStream;
use quote::{quote, quote_spanned};
use syn::{
    Expr, ItemFn, ReturnType, Stmt, Type, parse_quote,
    spanned::Spanned,
    visit_mut::{self, VisitMut},
};

/// Replaces the body with `wrap(body)`, where both are futures. Returns `false`, and changes nothing,
/// if the function is not asynchronous.
pub fn wrap_body(function: &mut ItemFn, wrap: impl FnOnce(TokenStream) -> TokenStream) -> bool {
    if function.sig.asyncness.is_some() {
        let hint = return_type_hint(&function.sig.output);
        let statements = &function.block.stmts;
        let span = function.block.span();
        let wrapped = wrap(quote_spanned!(span=> async move { #hint #(#statements)* }));
        function.block.stmts = parse_quote!(#wrapped.await);
        return true;
    }
    let Some(body) = async_trait_body(function) else {
        return false;
    };
    *body = Expr::Verbatim(wrap(quote!(#body)));
    true
}

/// `#[async_trait]` runs first, and leaves a plain function that ends in `Box::pin(async move {…})`.
fn async_trait_body(function: &mut ItemFn) -> Option<&mut Expr> {
    let mut lifetimes = function.sig.generics.lifetimes();
    let is_its_work = lifetimes.any(|parameter| parameter.lifetime.ident == "async_trait");
    match function.block.stmts.last_mut()? {
        Stmt::Expr(Expr::Call(pin), None) if is_its_work => pin.args.first_mut(),
        _ => None,
    }
}

/// An async block cannot state its type, which `?` and coercions need. It takes that of its first `return`.
fn return_type_hint(output: &ReturnType) -> Option<TokenStream> {
    let mut output: Type = match output {
        ReturnType::Default => parse_quote!(()),
        ReturnType::Type(_, output) => (**output).clone(),
    };
    if let Type::Never(_) = output {
        return None;
    }
    InferImplTraits.visit_type_mut(&mut output);
    Some(quote! {
        if let ::core::option::Option::Some(output) = ::core::option::Option::<#output>::None {
            return output;
        }
    })
}

struct InferImplTraits;

impl VisitMut for InferImplTraits {
    fn visit_type_mut(&mut self, ty: &mut Type) {
        match ty {
            Type::ImplTrait(_) => *ty = parse_quote!(_),
            _ => visit_mut::visit_type_mut(self, ty),
        }
    }
}
