//! The declaration as constants: the `Schema`, and the keys of its shapes.

use proc_macro2::{Span, TokenStream, TokenTree};
use quote::{ToTokens, quote, quote_spanned};
use syn::{Error, Expr, Ident, Result, spanned::Spanned};

use super::{
    declaration::{Declaration, Size},
    fields::{Dims, Field, Operand, OperandDType, OperandField, ScalarField, ScalarKind, name_of},
};
use crate::kernel::optional;

pub fn schema(op: &Declaration) -> Result<TokenStream> {
    check_defaults(op)?;
    let Declaration { name, function, .. } = op;
    let dtypes = &op.options.dtypes;
    let sizes = op.sizes.iter().map(|size| size_decl(op, size));
    let operands = op
        .operands()
        .map(|(field, operand)| operand_decl(op, field, operand));
    let scalars = op.scalars().map(|scalar| scalar_decl(op, scalar));
    let check = check(op);
    Ok(quote!(__private::Schema {
        dtypes: &[#(__krate::DType::#dtypes),*],
        sizes: &[#(#sizes),*],
        operands: &[#(#operands),*],
        scalars: &[#(#scalars),*],
        check: #check,
        check_args: |args| __krate::Op::into_args(<#name<'_> as __krate::Op>::from_args(args)?),
        run: |__device, __args| #function(__device, __krate::Op::from_args(__args)?),
    }))
}

/// The `Key` of each size and option.
pub fn keys(op: &Declaration) -> Vec<TokenStream> {
    let in_shapes = op.sizes.iter().filter(|size| size.generated.is_none());
    let mut keys: Vec<_> = in_shapes.map(|size| size_key(op, size)).collect();
    for field in &op.fields {
        match field {
            Field::Scalar(scalar) if scalar.kind == ScalarKind::Option => {
                keys.push(option_key(scalar))
            }
            Field::Operands(field) if field.is_optional && field.when().is_none() => {
                let name = name_of(&field.field);
                keys.push(quote!(__krate::Key::flag(#name)));
            }
            _ => {}
        }
    }
    for (_, operand) in op.operands() {
        if let Some(OperandDType::OneOf(dtypes)) = &operand.dtype {
            let name = operand.dtype_key();
            keys.push(quote!(__krate::Key::choice(#name, const { &[#(__krate::DType::#dtypes.name()),*] })));
        }
        if let Some(name) = &operand.transposed_key {
            keys.push(quote!(__krate::Key::flag(#name)));
        }
    }
    if op.operands().any(|(_, operand)| operand.is_strided) {
        keys.extend([quote!(__private::STRIDED), quote!(__private::ODD_PITCH)]);
    }
    keys.extend(op.options.keys.iter().map(Expr::to_token_stream));
    keys
}

/// What an option is when it is not given.
pub fn off_value(scalar: &ScalarField) -> TokenStream {
    let ty = &scalar.ty;
    match &scalar.default {
        Some(default) => quote!(::core::convert::identity::<#ty>(#default)),
        None => quote_spanned!(ty.span()=> <#ty as ::tokenspeed_kernel::ScalarValue>::OFF),
    }
}

/// Statements that bind each size and scalar which `code` mentions, from the `Values` in `values`.
pub fn bind_names(
    op: &Declaration,
    code: &TokenStream,
    values: &Ident,
    size_type: TokenStream,
) -> TokenStream {
    let binding = |name: Ident| {
        if let Some(index) = op.size_index(&name) {
            return quote!(let #name = #values.size(#index) as #size_type;);
        }
        match op
            .scalars()
            .enumerate()
            .find(|(_, scalar)| scalar.field == name)
        {
            Some((index, ScalarField { ty, name: key, .. })) => {
                quote!(let #name = #values.scalar::<#ty>(#key, #index)?;)
            }
            None => quote!(let #name = #values.dtype;),
        }
    };
    declared_names(op, code).into_iter().map(binding).collect()
}

/// The sizes, scalars and `dtype` that `code` mentions, as its own tokens, so that hygiene holds.
fn declared_names(op: &Declaration, code: &TokenStream) -> Vec<Ident> {
    let mut names = Vec::new();
    let mut pending = Vec::from_iter(code.clone());
    pending.reverse();
    while let Some(token) = pending.pop() {
        match token {
            TokenTree::Group(group) => {
                pending.extend(Vec::from_iter(group.stream()).into_iter().rev())
            }
            TokenTree::Ident(name) if !names.contains(&name) => {
                let is_scalar = op.scalars().any(|scalar| scalar.field == name);
                if is_scalar || name == "dtype" || op.size_index(&name).is_some() {
                    names.push(name);
                }
            }
            _ => {}
        }
    }
    names
}

/// A `Formula` that gives the value of `code`.
fn formula(op: &Declaration, code: impl ToTokens) -> TokenStream {
    let code = code.into_token_stream();
    let values = Ident::new("values", Span::mixed_site());
    let bindings = bind_names(op, &code, &values, quote!(usize));
    quote!(|#values| { #bindings ::core::result::Result::Ok(#code) })
}

fn check(op: &Declaration) -> TokenStream {
    let require = |condition: &Expr| {
        let condition = condition.to_token_stream();
        let text = condition.to_string();
        let names = declared_names(op, &condition);
        let labels = names.iter().map(name_of);
        quote!(if !(#condition) {
            return ::core::result::Result::Err(__private::unmet(#text, &[#((#labels, &#names)),*]));
        })
    };
    let requirements = op.options.requires.iter().map(require);
    let checks = &op.options.checks;
    formula(op, quote!({ #(#requirements)* #((#checks)?;)* }))
}

fn size_decl(op: &Declaration, size: &Size) -> TokenStream {
    let name = name_of(&size.name);
    let may_be_zero = size.may_be_zero;
    let generated = optional(size.generated.as_ref().map(|value| formula(op, value)));
    quote!(__private::SizeDecl { name: #name, may_be_zero: #may_be_zero, generated: #generated })
}

fn size_key(op: &Declaration, size: &Size) -> TokenStream {
    let Size {
        aliases, bounds, ..
    } = size;
    let name = name_of(&size.name);
    let default = size.default.as_ref().map(|default| {
        let shape = Ident::new("shape", Span::mixed_site());
        let earlier = declared_names(op, &default.to_token_stream());
        let labels = earlier.iter().map(name_of);
        quote!(.default_to(|#shape| {
            #(let #earlier = #shape.size(#labels).ok()?;)*
            ::core::option::Option::Some(#default)
        }))
    });
    quote!(__krate::Key::size(#name).aliases(&[#(#aliases),*]).bounds(&[#(#bounds),*]) #default)
}

/// A default is worked out from the part of the shape that has been read.
fn check_defaults(op: &Declaration) -> Result<()> {
    for (index, size) in op.sizes.iter().enumerate() {
        let is_earlier = |other: usize| other < index && op.sizes[other].generated.is_none();
        for name in declared_names(op, &size.default.to_token_stream()) {
            if !op.size_index(&name).is_some_and(is_earlier) {
                return Err(Error::new(
                    name.span(),
                    "a default may use only the shape's sizes before it",
                ));
            }
        }
    }
    Ok(())
}

fn operand_decl(op: &Declaration, field: &OperandField, operand: &Operand) -> TokenStream {
    let Operand {
        role,
        usage,
        folds,
        is_strided,
        is_weight,
        ..
    } = operand;
    let presence = match field.when() {
        Some(condition) => {
            let text = condition.to_token_stream().to_string();
            let condition = formula(op, condition);
            quote!(When(#text, #condition))
        }
        None if field.is_optional => {
            let key = name_of(&field.field);
            quote!(Optional(#key))
        }
        None => quote!(Always),
    };
    let dtype = match &operand.dtype {
        None => quote!(OfProblem),
        Some(OperandDType::Computed(dtype)) => {
            let dtype = formula(op, dtype);
            quote!(Computed(#dtype))
        }
        Some(OperandDType::OneOf(dtypes)) => {
            let key = operand.dtype_key();
            quote!(OneOf(#key, &[#(__krate::DType::#dtypes),*]))
        }
    };
    let dims = dims(op, &operand.dims);
    let transposed_key = optional(operand.transposed_key.as_ref());
    let fill = optional(operand.fill.as_ref().map(|fill| formula(op, fill)));
    quote!(__private::OperandDecl {
        role: #role,
        usage: __private::Usage::#usage,
        presence: __private::Presence::#presence,
        dtype: __private::OperandDType::#dtype,
        dims: __private::OperandDims::#dims,
        folds: #folds,
        may_be_strided: #is_strided,
        transposed_key: #transposed_key,
        is_weight: #is_weight,
        fill: #fill,
    })
}

fn dims(op: &Declaration, dims: &Dims) -> TokenStream {
    let listed = match dims {
        Dims::Listed(listed) => listed,
        Dims::Computed(dims) => {
            let dims = formula(
                op,
                quote!(<__private::Dims as ::core::iter::FromIterator<usize>>::from_iter(#dims)),
            );
            return quote!(Computed(#dims));
        }
    };
    let dim = |dim: &Expr| match op.size_in(dim) {
        Some((index, plus)) => quote!(__private::Dim::Size { index: #index, plus: #plus }),
        None => {
            let size = formula(op, dim);
            quote!(__private::Dim::Computed(#size))
        }
    };
    let texts = Vec::from_iter(listed.iter().map(|dim| dim.to_token_stream().to_string()));
    let text = texts.join(", ");
    let dims = listed.iter().map(dim);
    quote!(Listed(#text, &[#(#dims),*]))
}

fn option_key(scalar: &ScalarField) -> TokenStream {
    let ScalarField { ty, name, .. } = scalar;
    let of_inputs = scalar.is_hint.then(|| quote!(.of_inputs()));
    quote_spanned!(ty.span()=> <#ty as ::tokenspeed_kernel::ScalarValue>::KEY.named(#name) #of_inputs)
}

fn scalar_decl(op: &Declaration, scalar: &ScalarField) -> TokenStream {
    let ScalarField { name, ty, .. } = scalar;
    let erase = |value: TokenStream| quote!(<#ty as __krate::ScalarValue>::to_scalar(#value));
    let kind = match (scalar.kind, op.size_index(&scalar.field)) {
        (ScalarKind::Size, Some(index)) => quote!(Size(#index)),
        (ScalarKind::Option, _) => {
            let key = option_key(scalar);
            let off = erase(off_value(scalar));
            quote!(Option { key: #key, off: || #off })
        }
        _ => quote!(Plain),
    };
    let generated = scalar.generated.as_ref();
    let generated = optional(generated.map(|value| formula(op, erase(value.to_token_stream()))));
    quote!(__private::ScalarDecl {
        name: #name,
        kind: __private::ScalarKind::#kind,
        accepts: |value| <#ty as __krate::ScalarValue>::from_scalar(value).is_some(),
        generated: #generated,
    })
}
