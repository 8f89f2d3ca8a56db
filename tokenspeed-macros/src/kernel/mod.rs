//! The expansion of `#[kernel]`: a static record, its registration, and a guard around the body.

mod options;

pub use options::Options;
use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::{
    Block, Error, FnArg, Ident, ItemFn, Result, Type, ext::IdentExt, parse_quote, spanned::Spanned,
};

use crate::{future, parse::keys_in, signature};

pub fn expand(options: &Options, mut function: ItemFn) -> Result<ItemFn> {
    let has_prepare = options.rest.prepare.is_some();
    let op = signature::op_candidate(&function, has_prepare).filter(|_| !options.rest.profile_only);
    let record = record(options, &function, op.as_ref());
    let Some(op) = op else {
        if let Some(span) = options.rest.span_of(&["prepare"]) {
            let message = "a kernel with `prepare` is a free function of `(&Device, an op, &Prepared)`, \
                           where `Prepared` is what that step returns";
            return Err(Error::new(span, message));
        }
        let scope = scope_variable();
        let is_async = future::wrap_body(&mut function, |body| quote!(#scope.around(#body)));
        let guard = guard(options, &function, is_async);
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
    if let FnArg::Typed(unnamed) = &mut inner.sig.inputs[1]
        && matches!(*unnamed.pat, syn::Pat::Wild(_))
    {
        // The guard describes the op, so it needs a name.
        let name = Ident::new("_op", Span::mixed_site());
        *unnamed.pat = parse_quote!(#name);
    }
    let guard = guard(options, &inner, false);
    prepend(&mut inner.block, guard);

    let arguments = ["device", "op", "prepared"].map(|name| Ident::new(name, Span::mixed_site()));
    let arguments = &arguments[..function.sig.inputs.len()];
    for (input, name) in function.sig.inputs.iter_mut().zip(arguments) {
        if let FnArg::Typed(typed) = input {
            typed.attrs.clear();
            *typed.pat = parse_quote!(#name);
        }
    }

    // The registry uses it, even if nothing calls it by name.
    function.attrs.push(parse_quote!(#[allow(dead_code)]));
    let claims = claims(options, &op);
    let entry = entry(options, &inner, &op);
    function.block = parse_quote!({
        #record
        #claims
        #entry
        #[inline]
        #inner
        __tokenspeed_body(#(#arguments),*)
    });
    Ok(function)
}

/// The function that the registry calls. It recovers the op by a type id, which ignores lifetimes,
/// so the op goes through a function in which its lifetime is unknown, and unrelated to the device's.
fn entry(options: &Options, function: &ItemFn, op: &Type) -> TokenStream {
    let krate = quote!(::tokenspeed_kernel);
    let body = Ident::new("__tokenspeed_body", function.sig.output.span());
    let mut kernel = quote!(#body);
    let mut parameter = None;
    let mut argument = None;
    let mut look_up = None;
    if let (Some(prepare), Some(FnArg::Typed(prepared))) =
        (&options.rest.prepare, function.sig.inputs.last())
    {
        let prepared_type = signature::with_open_lifetimes(&prepared.ty);
        kernel = quote!(|device, op| #body(device, op, __prepared));
        parameter = Some(quote!(__prepared: #prepared_type));
        argument = Some(quote!(__prepared));
        look_up = Some(quote!(let __prepared = __input.prepared(#prepare)?;));
    }
    quote! {
        fn __tokenspeed_entry<'a>(
            __device: &'a #krate::Device,
            __input: #krate::__private::Input<'a>,
        ) -> #krate::Result<()> {
            #[allow(unused_imports)]
            use #krate::__private::NotAnOp as _;
            #[inline(always)]
            fn __at_any_lifetime(device: &#krate::Device, op: #op, #parameter) -> #krate::Result<()> {
                #krate::__private::Probe::<#op>::run(device, op, #kernel)
            }
            #look_up
            __at_any_lifetime(__device, #krate::__private::Probe::<#op>::take(__input)?, #argument)
        }
    }
}

fn body(options: &Options, op: &Type) -> TokenStream {
    let private = quote!(::tokenspeed_kernel::__private);
    let prepare = options.rest.prepare.as_ref().map(
        |prepare| quote!(|__device, __weights| #private::erase_prepared(__device, __weights, #prepare)),
    );
    let prepare = optional(prepare);
    quote!(#private::Body::Function {
        entry: __tokenspeed_entry,
        prepare: #prepare,
        has_open_lifetime: #private::has_open_lifetime::<fn(#op), #op>,
    })
}

fn prepend(block: &mut Block, statements: TokenStream) {
    let prefix: Block = parse_quote!({ #statements });
    block.stmts.splice(0..0, prefix.stmts);
}

pub fn optional(value: Option<impl ToTokens>) -> TokenStream {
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

fn record(options: &Options, function: &ItemFn, op: Option<&Type>) -> TokenStream {
    let Options { family, mode, rest } = options;
    let private = quote!(::tokenspeed_kernel::__private);
    let name = match &rest.name {
        Some(name) => name.value(),
        None => function.sig.ident.unraw().to_string(),
    };
    let options::Optional {
        tags,
        configs,
        supports,
        ..
    } = rest;
    let priority = rest.priority.unwrap_or(10);
    let solution = optional(rest.solution.as_ref());
    let available = optional(rest.available.as_ref());
    let cuda = optional(rest.cuda);
    let min_arch = optional(rest.min_arch);
    let max_arch = optional(rest.max_arch);
    let tolerance = match rest.has_common_tolerance {
        true => quote!(Common),
        false => quote!(Strict),
    };
    let table = table(op);
    let body = optional(op.map(|op| body(options, op)));
    let dtypes = rest.dtypes.iter().map(|(role, dtypes)| {
        let role = role
            .as_ref()
            .map(|role| role.unraw().to_string())
            .unwrap_or_default();
        quote!((#role, &[#(::tokenspeed_kernel::DType::#dtypes),*]))
    });
    let constraints = rest.constraints.iter().map(|condition| {
        let text = condition.to_token_stream().to_string();
        let keys = keys_in(condition);
        let shape = Ident::new("_shape", Span::mixed_site());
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
            tolerance: ::tokenspeed_kernel::Tolerance::#tolerance,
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
            body: #body,
        });
        #private::inventory::submit!(#private::Registration(&__TOKENSPEED_KERNEL));
    }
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
    if let Some(span) = rest.span_of(&["prepare"]) {
        let private = quote!(::tokenspeed_kernel::__private);
        let has_weights = quote!(
            ::core::option::Option::is_some(&#table) && #private::holds(#table, #private::Claim::Weights, "")
        );
        let message = "`prepare` needs a derived op that marks an operand as a `weight`";
        claims.push(assert(span, has_weights, message.into()));
    }
    if signature::count_lifetimes(op) > 1 {
        let is_no_op = quote!(::core::option::Option::is_none(&#table));
        claims.push(assert(
            op.span(),
            is_no_op,
            "an op's type may have only one lifetime".into(),
        ));
    }
    quote!(#(#claims)*)
}

fn scope_variable() -> Ident {
    Ident::new("_scope", Span::mixed_site())
}

/// While nothing records, this is one load and one branch, and evaluates none of the user's code.
fn guard(options: &Options, function: &ItemFn, is_async: bool) -> TokenStream {
    let private = quote!(::tokenspeed_kernel::__private);
    let scope = scope_variable();
    let (begin, kind) = match is_async {
        true => (quote!(AsyncCall::begin), quote!(__private::AsyncCall)),
        false => (quote!(enter), quote!(Scope)),
    };
    let call = Ident::new("_call", Span::mixed_site());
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
            #private::#begin(&__TOKENSPEED_KERNEL.0.site, |#call| {
                #shape
                #(#call.dtype = ::core::option::Option::Some(#dtype);)*
            })
        } else {
            ::tokenspeed_kernel::#kind::INERT
        };
    }
}
