//! The methods of a derived op, and its function. They only move fields; the schema does the work.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, format_ident, quote};
use syn::{Attribute, Ident, PathArguments, Type};

use super::{
    declaration::Declaration,
    fields::{Field, Operand, OperandField, ScalarField, ScalarKind, inside_option},
    schema::{bind_names, keys, off_value},
};

pub fn op_impl(op: &Declaration) -> TokenStream {
    let Declaration {
        name,
        lifetime,
        family,
        mode,
        reference,
        options,
        ..
    } = op;
    let aliases = &options.aliases;
    let keys = keys(op);
    let roles = op.operands().map(|(_, operand)| &operand.role);
    let flops = flops(op);
    let bytes = match &options.bytes_with {
        Some(bytes) => quote!(#bytes(__problem)),
        None => quote!(__SCHEMA.moved_bytes(__problem)),
    };
    let shapes = match (&options.shapes_with, &options.shapes) {
        (Some(shapes), _) => quote!(#shapes(__purpose, __dtype, __device)),
        (None, shapes) => quote!(::std::vec![#(#shapes),*]),
    };
    let regimes = options.regimes.iter();
    let repetitions = options.repetitions.iter();
    let conversions = conversions(op);
    quote! {
        impl<#lifetime> __krate::Op<#lifetime> for #name<#lifetime> {
            const FAMILY: &'static str = #family;
            const MODE: &'static str = #mode;
            const ALIASES: &'static [&'static str] = &[#(#aliases),*];
            const KEYS: &'static [__krate::Key] = &[#(#keys),*];
            const DTYPES: &'static [__krate::DType] = __SCHEMA.dtypes;
            const ROLES: &'static [&'static str] = &[#(#roles),*];
            #(const REGIMES: &'static [__krate::Regime] = #regimes;)*
            #(const REPETITIONS: &'static [__krate::Repetition] = #repetitions;)*
            const SCHEMA: ::core::option::Option<&'static __private::Schema> =
                ::core::option::Option::Some(__SCHEMA);

            fn describe(&self) -> __krate::Problem {
                __SCHEMA.describe::<{ __SCHEMA.sizes.len() }>(&self.__layouts(), &self.__scalars())
            }

            #[inline]
            fn checked_problem(&self) -> __krate::Result<__krate::Problem> {
                self.__check()?;
                ::core::result::Result::Ok(__krate::Op::describe(self))
            }

            fn operands(problem: &__krate::Problem) -> __krate::Result<::std::vec::Vec<__krate::OperandSpec>> {
                __SCHEMA.operand_specs(problem)
            }

            fn bind(bindings: __krate::Bindings<#lifetime>) -> __krate::Result<Self> {
                <Self as __krate::Op>::from_args(__SCHEMA.args_of(bindings)?)
            }

            fn reference(
                __device: &__krate::Device,
                __operands: &__krate::Operands,
            ) -> __krate::Result<::std::vec::Vec<__krate::Expected>> {
                #reference(&__SCHEMA.inputs(__device, __operands)?)
            }

            fn flops(__problem: &__krate::Problem) -> __krate::Result<f64> {
                #flops
            }

            fn cost(__problem: &__krate::Problem) -> __krate::Result<__krate::Cost> {
                let __flops = <Self as __krate::Op>::flops(__problem)?;
                ::core::result::Result::Ok(__krate::Cost::new(__flops, #bytes?))
            }

            fn shapes(
                __purpose: __krate::Purpose,
                __dtype: __krate::DType,
                __device: &__krate::DeviceInfo,
            ) -> ::std::vec::Vec<__krate::Shape> {
                #shapes
            }

            #conversions
        }
    }
}

fn flops(op: &Declaration) -> TokenStream {
    if let Some(flops) = &op.options.flops_with {
        return quote!(#flops(__problem));
    }
    let count = op
        .options
        .flops
        .as_ref()
        .map_or(quote!(0), ToTokens::to_token_stream);
    let values = Ident::new("values", Span::mixed_site());
    // A product of four sizes fits.
    let bindings = bind_names(op, &count, &values, quote!(u128));
    quote! {
        let __call = __SCHEMA.generate(__problem)?;
        let #values = __call.values();
        #bindings
        ::core::result::Result::Ok((#count) as f64)
    }
}

/// `into_args`, `from_args` and `weight_args`.
fn conversions(op: &Declaration) -> TokenStream {
    let lifetime = &op.lifetime;
    let give = |field: &Field| match field {
        Field::Scalar(scalar) => {
            let ScalarField { field, name, .. } = &**scalar;
            quote!(args = args.with_scalar(#name, self.#field);)
        }
        Field::Operands(field) => {
            let add = |operand: &Operand| {
                let role = &operand.role;
                let method = if operand.is_written() {
                    quote!(with_output)
                } else {
                    quote!(with_input)
                };
                let view = view_in_holder(operand);
                quote!(args = args.#method(#role, #view);)
            };
            with_holder(field, quote!(), field.operands.iter().map(add).collect())
        }
    };
    let take = |field: &Field| match field {
        Field::Scalar(scalar) if scalar.kind == ScalarKind::Option => {
            let ScalarField {
                field, name, ty, ..
            } = &**scalar;
            let off = off_value(scalar);
            quote!(#field: __args.scalar::<::core::option::Option<#ty>>(#name)?.unwrap_or(#off))
        }
        Field::Scalar(scalar) => {
            let ScalarField { field, name, .. } = &**scalar;
            quote!(#field: __args.scalar(#name)?)
        }
        Field::Operands(field) => {
            let name = &field.field;
            let holder = holder(field, |Operand { role, usage, .. }| {
                match usage == "Input" {
                    true => quote!(__args.input(#role)?),
                    false => quote!(__args.output(#role)?),
                }
            });
            if !field.is_optional {
                return quote!(#name: #holder);
            }
            let roles = field.operands.iter().map(|operand| &operand.role);
            quote!(#name: match #(__args.layout(#roles).is_some())||* {
                true => ::core::option::Option::Some(#holder),
                false => ::core::option::Option::None,
            })
        }
    };
    let weights = op
        .operands()
        .filter(|(_, operand)| operand.is_weight)
        .map(|(field, operand)| {
            let role = &operand.role;
            let view = view_in_holder(operand);
            with_holder(
                field,
                quote!(&),
                quote!(args = args.with_input(#role, #view.clone());),
            )
        });
    let given = op.fields.iter().map(give);
    let taken = op.fields.iter().map(take);
    quote! {
        fn into_args(self) -> __krate::Result<__krate::Args<#lifetime>> {
            let problem = __krate::Op::checked_problem(&self)?;
            let mut args = __krate::Args::new();
            #(#given)*
            ::core::result::Result::Ok(__private::with_problem(args, problem))
        }

        fn from_args(mut __args: __krate::Args<#lifetime>) -> __krate::Result<Self> {
            __SCHEMA.check_names(&__args)?;
            Self { #(#taken),* }.checked()
        }

        #[allow(unused_mut)]
        fn weight_args(&self) -> __krate::Args<#lifetime> {
            let mut args = __krate::Args::new();
            #(#weights)*
            args
        }
    }
}

/// Runs `statements` with `holder` bound to the field's view or struct of views, if it is there.
fn with_holder(field: &OperandField, borrow: TokenStream, statements: TokenStream) -> TokenStream {
    let name = &field.field;
    match field.is_optional {
        true => {
            quote!(if let ::core::option::Option::Some(holder) = #borrow self.#name { #statements })
        }
        false => quote!({ let holder = #borrow self.#name; #statements }),
    }
}

fn view_in_holder(operand: &Operand) -> TokenStream {
    let part = operand.part.iter();
    quote!(holder #(.#part)*)
}

/// The field's view or struct of views, made of what `view_of` gives.
fn holder(field: &OperandField, view_of: impl Fn(&Operand) -> TokenStream) -> TokenStream {
    let views = field.operands.iter().map(view_of);
    let (Some(_), Type::Path(ty)) = (&field.operands[0].part, &field.inner_type) else {
        return views.collect();
    };
    let mut path = ty.path.clone();
    for segment in &mut path.segments {
        segment.arguments = PathArguments::None;
    }
    let parts = field.operands.iter().map(|operand| &operand.part);
    quote!(#path { #(#parts: #views),* })
}

/// The parameters that make the field's value, one per view, and that value.
fn parameters(op: &Declaration, field: &OperandField) -> (TokenStream, TokenStream) {
    let lifetime = &op.lifetime;
    let name_of = |operand: &Operand| {
        operand
            .part
            .as_ref()
            .unwrap_or(&field.field)
            .to_token_stream()
    };
    let parameter = |operand: &Operand| {
        let name = name_of(operand);
        let view = if operand.is_written() {
            quote!(ViewMut)
        } else {
            quote!(View)
        };
        quote!(#name: __krate::#view<#lifetime>,)
    };
    (
        field.operands.iter().map(parameter).collect(),
        holder(field, name_of),
    )
}

pub fn inherent_impl(op: &Declaration) -> TokenStream {
    let Declaration { name, lifetime, .. } = op;
    let new = (!op.options.manual_new).then(|| constructor(op));
    let accessors = op.fields.iter().map(|field| match field {
        Field::Operands(field) => (!field.is_manual()).then(|| operand_accessors(op, field)),
        Field::Scalar(scalar) => (!scalar.is_manual).then(|| scalar_accessors(scalar)),
    });
    let outputs = outputs(op);
    let reborrow = reborrow(op);
    let checked = checked(op);
    quote! {
        impl<#lifetime> #name<#lifetime> {
            #new
            #(#accessors)*
            #outputs
            #reborrow
            #checked
        }
    }
}

fn constructor(op: &Declaration) -> TokenStream {
    let mut inputs = TokenStream::new();
    let mut values = Vec::new();
    for field in &op.fields {
        values.push(match field {
            Field::Operands(field) if field.is_optional => {
                let name = &field.field;
                quote!(#name: ::core::option::Option::None)
            }
            Field::Operands(field) => {
                let name = &field.field;
                let (parameters, value) = parameters(op, field);
                inputs.extend(parameters);
                quote!(#name: #value)
            }
            Field::Scalar(scalar) if scalar.is_required => {
                let ScalarField { field, ty, .. } = &**scalar;
                inputs.extend(quote!(#field: #ty,));
                quote!(#field)
            }
            Field::Scalar(scalar) => {
                let name = &scalar.field;
                let off = off_value(scalar);
                quote!(#name: #off)
            }
        });
    }
    quote! {
        /// A call with every option off, or an error that names the argument which does not fit.
        pub fn new(#inputs) -> __krate::Result<Self> {
            Self { #(#values),* }.checked()
        }
    }
}

/// The field's documentation, or else its name.
fn documentation(field: &Ident, docs: &[Attribute]) -> TokenStream {
    let fallback = docs.is_empty().then(|| format!("`{field}`.")).into_iter();
    quote!(#(#docs)* #(#[doc = #fallback])*)
}

fn setter(field: &Ident, parameters: TokenStream, value: TokenStream) -> TokenStream {
    let method = format_ident!("with_{}", field);
    let doc = format!("The call with [`{field}`](Self::{field}).");
    quote! {
        #[doc = #doc]
        pub fn #method(mut self, #parameters) -> __krate::Result<Self> {
            self.#field = #value;
            self.checked()
        }
    }
}

fn operand_accessors(op: &Declaration, field: &OperandField) -> TokenStream {
    let OperandField {
        field: name,
        inner_type,
        ..
    } = field;
    let docs = documentation(name, &field.docs);
    if !field.is_optional {
        return quote!(#docs pub fn #name(&self) -> &#inner_type { &self.#name });
    }
    let (parameters, value) = parameters(op, field);
    let setter = setter(
        name,
        parameters,
        quote!(::core::option::Option::Some(#value)),
    );
    quote! {
        #docs
        pub fn #name(&self) -> ::core::option::Option<&#inner_type> {
            self.#name.as_ref()
        }
        #setter
    }
}

fn scalar_accessors(scalar: &ScalarField) -> TokenStream {
    let ScalarField { field, ty, .. } = scalar;
    let docs = documentation(field, &scalar.docs);
    let setter = (!scalar.is_required).then(|| match inside_option(ty) {
        Some(inner) => setter(
            field,
            quote!(#field: #inner),
            quote!(::core::option::Option::Some(#field)),
        ),
        None => setter(field, quote!(#field: #ty), quote!(#field)),
    });
    quote!(#docs pub fn #field(&self) -> #ty { self.#field } #setter)
}

/// `into_out` for an op whose one output is `out`, and otherwise `into_outputs`.
fn outputs(op: &Declaration) -> TokenStream {
    let fields = op.fields.iter().filter_map(Field::as_operands);
    let written = Vec::from_iter(fields.filter(|field| field.is_written()));
    let names = Vec::from_iter(written.iter().map(|field| &field.field));
    let types = written.iter().map(
        |OperandField {
             inner_type,
             is_optional,
             ..
         }| match is_optional {
            true => quote!(::core::option::Option<#inner_type>),
            false => quote!(#inner_type),
        },
    );
    let listed = Vec::from_iter(names.iter().map(|name| format!("`{name}`")));
    let doc = format!("{}, to write on the host.", listed.join(", "));
    match names[..] {
        [only] => {
            let method = format_ident!("into_{}", only);
            quote!(#[doc = #doc] pub fn #method(self) -> #(#types)* { self.#only })
        }
        _ => {
            quote!(#[doc = #doc] pub fn into_outputs(self) -> (#(#types),*) { (#(self.#names),*) })
        }
    }
}

fn reborrow(op: &Declaration) -> TokenStream {
    let name = &op.name;
    let values = op.fields.iter().map(|field| match field {
        Field::Scalar(scalar) => {
            let field = &scalar.field;
            quote!(#field: self.#field)
        }
        Field::Operands(field) => {
            let name = &field.field;
            let value = holder(field, |operand| {
                let view = view_in_holder(operand);
                quote!(#view.reborrow())
            });
            match field.is_optional {
                true => quote!(#name: self.#name.as_mut().map(|holder| #value)),
                false => quote!(#name: { let holder = &mut self.#name; #value }),
            }
        }
    });
    quote! {
        /// The same call for a shorter time, to pass on and still have afterwards.
        #[inline]
        pub fn reborrow(&mut self) -> #name<'_> {
            #name { #(#values),* }
        }
    }
}

/// `checked`, and the two lists that the schema reads a call from.
fn checked(op: &Declaration) -> TokenStream {
    let layouts = Vec::from_iter(op.operands().map(|(field, operand)| {
        let name = &field.field;
        let view = view_in_holder(operand);
        let layout = quote!({ let layout: &__krate::Layout = &#view; layout });
        match field.is_optional {
            true => quote!(self.#name.as_ref().map(|holder| #layout)),
            false => quote!({ let holder = &self.#name; ::core::option::Option::Some(#layout) }),
        }
    }));
    let scalars = Vec::from_iter(op.scalars().map(|scalar| &scalar.field));
    let operand_count = layouts.len();
    let scalar_count = scalars.len();

    let folding = op
        .operands()
        .enumerate()
        .filter(|(_, (_, operand))| operand.folds);
    let folds = Vec::from_iter(folding.map(|(index, (field, operand))| {
        let name = &field.field;
        let role = &operand.role;
        let unfoldable = quote!(|cause| __private::unfoldable(#role, cause));
        if field.is_optional {
            return quote!(if let ::core::option::Option::Some(dims) =
                self.#name.as_ref().and_then(|view| __SCHEMA.folded_dims(#index, view))
            {
                self.#name = self.#name.map(|view| view.reshape(&dims)).transpose().map_err(#unfoldable)?;
            });
        }
        quote!(if let ::core::option::Option::Some(dims) = __SCHEMA.folded_dims(#index, &self.#name) {
            self.#name = self.#name.reshape(&dims).map_err(#unfoldable)?;
        })
    }));
    let batch_check =
        (!folds.is_empty()).then(|| quote!(__SCHEMA.check_batch_dims(&self.__layouts())?;));
    quote! {
        /// The call with its batch dimensions folded, or what is wrong with it.
        #[inline]
        #[allow(unused_mut)]
        fn checked(mut self) -> __krate::Result<Self> {
            #batch_check
            #(#folds)*
            self.__check()?;
            ::core::result::Result::Ok(self)
        }

        fn __check(&self) -> __krate::Result<()> {
            __SCHEMA.check::<{ __SCHEMA.sizes.len() }>(&self.__layouts(), &self.__scalars())
        }

        #[inline]
        fn __layouts(&self) -> [::core::option::Option<&__krate::Layout>; #operand_count] {
            [#(#layouts),*]
        }

        #[inline]
        fn __scalars(&self) -> [::core::option::Option<__krate::Scalar>; #scalar_count] {
            [#(__krate::ScalarValue::to_scalar(self.#scalars)),*]
        }
    }
}

/// The function that runs the op by selection.
pub fn function(op: &Declaration) -> TokenStream {
    let Declaration {
        name,
        visibility,
        function,
        ..
    } = op;
    let krate = quote!(::tokenspeed_kernel);
    let doc = format!("Runs [`{name}`] by the kernel that selection picks.");
    quote! {
        #[doc = #doc]
        #[allow(dead_code)]
        #visibility fn #function(device: &#krate::Device, mut op: #name<'_>) -> #krate::Result<()> {
            static TABLE: #krate::OpTable = #krate::OpTable::of::<#name<'_>>();
            let problem = #krate::Op::checked_problem(&op)?;
            #krate::selection::dispatch(&TABLE, device, &problem, |kernel, device| {
                #krate::__private::run_selected(kernel, device, op.reborrow())
            })
        }
    }
}
