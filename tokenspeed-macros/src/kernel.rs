//! The expansion of `#[kernel]`: a static record, its registration, and a guard around the body.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::{
    Block, Expr, FnArg, Ident, ItemFn, Result, Type, ext::IdentExt, parse_quote, spanned::Spanned,
    visit_mut::VisitMut,
};

use crate::{options::Options, signature};

pub fn expand(options: &Options, mut function: ItemFn) -> Result<ItemFn> {
    let op = signature::op_candidate(&function).filter(|_| !options.rest.profile_only);
    let record = record(options, &function, op.as_ref());
    let Some(op) = op else {
        let guard = guard(options, &function);
        prepend(&mut function.block, quote!(#record #guard));
        return Ok(function);
    };

    // The record must name the function, which an associated one cannot do from its own body.
    let mut inner = function.clone();
    inner.sig.ident = format_ident!("__tokenspeed_body");
    inner.vis = syn::Visibility::Inherited;
    let is_inner = |attribute: &syn::Attribute| matches!(attribute.style, syn::AttrStyle::Inner(_));
    inner
        .attrs
        .retain(|attribute| is_inner(attribute) || attribute.path().is_ident("track_caller"));
    function.attrs.retain(|attribute| !is_inner(attribute));
    let arguments = [
        Ident::new("device", Span::mixed_site()),
        Ident::new("op", Span::mixed_site()),
    ];
    if let Some(FnArg::Typed(unnamed)) = inner.sig.inputs.last_mut()
        && matches!(*unnamed.pat, syn::Pat::Wild(_))
    {
        // The guard describes the op, so it needs a name.
        let name = Ident::new("_op", Span::mixed_site());
        *unnamed.pat = parse_quote!(#name);
    }
    let guard = guard(options, &inner);
    prepend(&mut inner.block, guard);
    for (input, name) in function.sig.inputs.iter_mut().zip(&arguments) {
        if let FnArg::Typed(typed) = input {
            typed.attrs.clear();
            *typed.pat = parse_quote!(#name);
        }
    }

    // The registry uses it, even if nothing calls it by name.
    function.attrs.push(parse_quote!(#[allow(dead_code)]));
    let claims = claims(options, &op);
    let body = Ident::new("__tokenspeed_body", inner.sig.output.span());
    function.block = parse_quote!({
        #record
        #claims
        fn __tokenspeed_entry<'a>(
            device: &'a ::tokenspeed_kernel::Device,
            input: ::tokenspeed_kernel::__private::Input<'a>,
        ) -> ::tokenspeed_kernel::Result<()> {
            #[allow(unused_imports)]
            use ::tokenspeed_kernel::__private::NotAnOp as _;
            ::tokenspeed_kernel::__private::Probe::<#op>::run(device, input, #body)
        }
        #[inline]
        #inner
        __tokenspeed_body(#(#arguments),*)
    });
    Ok(function)
}

fn prepend(block: &mut Block, statements: TokenStream) {
    let prefix: Block = parse_quote!({ #statements });
    block.stmts.splice(0..0, prefix.stmts);
}

fn optional(value: Option<impl ToTokens>) -> TokenStream {
    value.map_or(
        quote!(::core::option::Option::None),
        |value| quote!(::core::option::Option::Some(#value)),
    )
}

fn table(op: Option<&Type>) -> TokenStream {
    op.map_or(optional(op), |op| {
        quote!({
            #[allow(unused_imports)]
            use ::tokenspeed_kernel::__private::NotAnOp as _;
            ::tokenspeed_kernel::__private::Probe::<#op>::TABLE
        })
    })
}

fn record(
    Options { family, mode, rest }: &Options,
    function: &ItemFn,
    op: Option<&Type>,
) -> TokenStream {
    let private = quote!(::tokenspeed_kernel::__private);
    let name = rest.name.as_ref().map_or_else(
        || function.sig.ident.unraw().to_string(),
        |name| name.value(),
    );
    let (tags, configs, supports, priority) = (
        &rest.tags,
        &rest.configs,
        &rest.supports,
        rest.priority.unwrap_or(10),
    );
    let (solution, available) = (
        optional(rest.solution.as_ref()),
        optional(rest.available.as_ref()),
    );
    let (cuda, min_arch, max_arch) = (
        optional(rest.cuda),
        optional(rest.min_arch),
        optional(rest.max_arch),
    );
    let (table, entry) = (table(op), optional(op.map(|_| quote!(__tokenspeed_entry))));
    let dtypes = rest.dtypes.iter().map(|(role, dtypes)| {
        let role = role
            .as_ref()
            .map(|role| role.unraw().to_string())
            .unwrap_or_default();
        quote!((#role, &[#(::tokenspeed_kernel::DType::#dtypes),*]))
    });
    let constraints = rest.constraints.iter().map(|condition| {
        let (text, keys, shape) =
            (condition.to_token_stream().to_string(), keys_in(condition), Ident::new("_shape", Span::mixed_site()));
        let names = keys.iter().map(|key| key.unraw().to_string());
        quote!(#private::Constraint(#text, |#shape| { #(let #keys = #private::size(#shape, #names);)* #condition }))
    });
    quote! {
        #[allow(non_snake_case, clippy::manual_is_multiple_of)]
        static __TOKENSPEED_KERNEL: ::tokenspeed_kernel::Kernel = ::tokenspeed_kernel::Kernel(#private::KernelSpec {
            site: #private::Site::new(#family, #mode, #name, #private::cost_of(#table)),
            solution: #solution,
            priority: #priority,
            tags: &[#(#tags),*],
            configs: &[#(#configs),*],
            needs: #private::Needs {
                cuda: #cuda,
                min_arch: #min_arch,
                max_arch: #max_arch,
                available: #available,
                dtypes: &[#(#dtypes),*],
                constraints: &[#(#constraints),*],
                supports: &[#(#supports),*],
            },
            module_path: ::core::module_path!(),
            location: ::core::concat!(::core::file!(), ":", ::core::line!()),
            op: #table,
            entry: #entry,
        });
        #private::inventory::submit!(#private::Registration(&__TOKENSPEED_KERNEL));
    }
}

/// The shape keys that a condition uses: every bare name that is not called.
fn keys_in(condition: &Expr) -> Vec<Ident> {
    struct Keys(Vec<Ident>);
    impl VisitMut for Keys {
        fn visit_expr_call_mut(&mut self, call: &mut syn::ExprCall) {
            call.args
                .iter_mut()
                .for_each(|argument| self.visit_expr_mut(argument));
        }

        fn visit_expr_path_mut(&mut self, path: &mut syn::ExprPath) {
            self.0.extend(
                path.path
                    .get_ident()
                    .filter(|key| !self.0.contains(key))
                    .cloned(),
            );
        }
    }
    let mut keys = Keys(Vec::new());
    keys.visit_expr_mut(&mut condition.clone());
    keys.0
}

/// Compile-time checks of the options against the op, each failing on the user's token.
fn claims(Options { family, mode, rest }: &Options, op: &Type) -> TokenStream {
    let table = table(Some(op));
    let assert = |span, condition, message: String| quote_spanned!(span=> const _: () = ::core::assert!(#condition, "{}", #message););
    let claim = |kind: &str, name: String, span, complaint: &str| {
        let kind = format_ident!("{kind}");
        let holds = quote!(::tokenspeed_kernel::__private::holds(#table, ::tokenspeed_kernel::__private::Claim::#kind, #name));
        assert(span, holds, format!("`{name}` is not {complaint}"))
    };
    let mut claims = vec![
        claim(
            "Family",
            family.value(),
            family.span(),
            "the family of the op that this function takes",
        ),
        claim(
            "Mode",
            mode.value(),
            mode.span(),
            "the mode of the op that this function takes",
        ),
    ];
    claims.extend(rest.supports.iter().map(|option| {
        claim(
            "Option",
            option.value(),
            option.span(),
            "an option of the op",
        )
    }));
    for key in rest.constraints.iter().flat_map(keys_in) {
        claims.push(claim(
            "Size",
            key.unraw().to_string(),
            key.span(),
            "a size of the op; write a constant as `self::NAME`",
        ));
    }
    for role in rest.dtypes.iter().filter_map(|(role, _)| role.as_ref()) {
        claims.push(claim(
            "Role",
            role.unraw().to_string(),
            role.span(),
            "an operand of the op",
        ));
    }
    claims.extend(rest.span_of(&["dtype", "shape"]).map(|span| {
        let message =
            "an op describes its own dtype and shape: remove this option, or add `profile_only`";
        assert(
            span,
            quote!(::core::option::Option::is_none(&#table)),
            message.into(),
        )
    }));
    quote!(#(#claims)*)
}

/// While nothing records, this is one load and one branch, and evaluates none of the user's code.
fn guard(options: &Options, function: &ItemFn) -> TokenStream {
    let private = quote!(::tokenspeed_kernel::__private);
    let (scope, call) = (
        Ident::new("_scope", Span::mixed_site()),
        Ident::new("_call", Span::mixed_site()),
    );
    let shape = match &options.rest.shape {
        Some(entries) => {
            let (keys, values): (Vec<_>, Vec<_>) = entries
                .iter()
                .map(|(key, value)| (key.unraw().to_string(), value))
                .unzip();
            quote!(#(#call.shape.set(#keys, #values);)*)
        }
        None => {
            // Re-spanned, so that lints do not take this for the user's own use of an `_unused` name.
            let arguments: Vec<_> = signature::named_arguments(function)
                .map(|name| {
                    let mut name = name.clone();
                    name.set_span(name.span().located_at(Span::call_site()));
                    name
                })
                .collect();
            let names: Vec<_> = arguments
                .iter()
                .map(|name| name.unraw().to_string())
                .collect();
            // A name keeps its underscores if it needs them to differ from another.
            let keys = names.iter().map(|name| {
                let bare = name.trim_start_matches('_');
                let namesakes = names
                    .iter()
                    .filter(|other| other.trim_start_matches('_') == bare)
                    .count();
                if namesakes > 1 { name } else { bare }
            });
            quote! {
                #[allow(unused_imports)]
                use #private::{IntegerArgument as _, OpArgument as _, OtherArgument as _};
                #((&&#private::Argument(&#arguments)).describe(#keys, #call);)*
            }
        }
    };
    let dtype = options.rest.dtype.iter();
    quote! {
        #[allow(clippy::used_underscore_binding)]
        let #scope = if #private::is_recording() {
            #private::unlikely();
            #private::enter(&__TOKENSPEED_KERNEL.0.site, |#call| {
                #shape
                #(#call.dtype = ::core::option::Option::Some(#dtype);)*
            })
        } else {
            ::tokenspeed_kernel::Scope::INERT
        };
    }
}
