//! What the attributes on an op's fields say.

use proc_macro2::TokenTree;
use quote::ToTokens;
use syn::{
    Attribute, Error, Expr, GenericArgument, Ident, LitStr, Meta, PathArguments, Result, Token,
    Type,
    ext::IdentExt,
    parse::{Parse, ParseStream},
    parse_quote,
    spanned::Spanned,
};

use super::declaration::{each_option, unknown_option};
use crate::parse::{array, assigned, dtype, dtype_variant, refuse_repeats, word};

const OPERAND_OPTIONS: &str =
    "dims, dims_with, dtype, strided, transposed, weight, range, fill, when, part, role, manual";

pub enum Field {
    Operands(Box<OperandField>),
    Scalar(Box<ScalarField>),
}

/// A view, a struct of views, or an `Option` of either.
pub struct OperandField {
    pub field: Ident,
    pub docs: Vec<Attribute>,
    /// Without the `Option`.
    pub inner_type: Type,
    pub is_optional: bool,
    pub operands: Vec<Operand>,
}

pub struct Operand {
    pub role: LitStr,
    /// The variant of `Usage`.
    pub usage: Ident,
    /// Its field in a struct of views.
    pub part: Option<Ident>,
    pub dims: Dims,
    pub folds: bool,
    pub dtype: Option<OperandDType>,
    pub is_strided: bool,
    pub transposed_key: Option<LitStr>,
    pub is_weight: bool,
    pub fill: Option<Expr>,
    pub when: Option<Expr>,
    pub is_manual: bool,
}

pub enum Dims {
    Listed(Vec<Expr>),
    Computed(Expr),
}

pub enum OperandDType {
    Computed(Expr),
    /// Variants of `DType`.
    OneOf(Vec<Ident>),
}

pub struct ScalarField {
    pub field: Ident,
    pub docs: Vec<Attribute>,
    pub ty: Type,
    pub name: LitStr,
    pub kind: ScalarKind,
    pub generated: Option<Expr>,
    pub default: Option<Expr>,
    /// Whether `new` takes it.
    pub is_required: bool,
    /// An option that no result depends on, so that every kernel takes it.
    pub is_hint: bool,
    pub is_manual: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum ScalarKind {
    Plain,
    Size,
    Option,
}

impl Field {
    pub fn parse(field: syn::Field) -> Result<Self> {
        let span = field.span();
        let name = field
            .ident
            .ok_or_else(|| Error::new(span, "an op's fields need names"))?;
        let mut docs = Vec::new();
        let mut operands = Vec::new();
        let mut scalars = Vec::new();
        for attribute in field.attrs {
            let marker = attribute.path().to_token_stream().to_string();
            match marker.as_str() {
                "doc" => docs.push(attribute),
                "input" => operands.push(Operand::parse(&name, "Input", &attribute)?),
                "output" => operands.push(Operand::parse(&name, "Output", &attribute)?),
                "in_place" => operands.push(Operand::parse(&name, "InPlace", &attribute)?),
                "scalar" => scalars.push((ScalarKind::Plain, attribute)),
                "size" => scalars.push((ScalarKind::Size, attribute)),
                "option" => scalars.push((ScalarKind::Option, attribute)),
                _ => {}
            }
        }
        let are_parts = operands.iter().all(|operand| operand.part.is_some());
        match (&scalars[..], operands.len()) {
            ([(kind, attribute)], 0) => {
                let scalar = ScalarField::parse(name, docs, field.ty, *kind, attribute)?;
                Ok(Self::Scalar(Box::new(scalar)))
            }
            ([], count) if count == 1 || (count > 1 && are_parts) => {
                let field = OperandField::new(name, docs, &field.ty, operands)?;
                Ok(Self::Operands(Box::new(field)))
            }
            _ => Err(Error::new(
                name.span(),
                "mark this field as one of #[input], #[output], #[in_place], #[size], #[scalar] and #[option]",
            )),
        }
    }

    pub fn as_operands(&self) -> Option<&OperandField> {
        match self {
            Self::Operands(field) => Some(field),
            Self::Scalar(_) => None,
        }
    }

    pub fn as_scalar(&self) -> Option<&ScalarField> {
        match self {
            Self::Operands(_) => None,
            Self::Scalar(field) => Some(field),
        }
    }
}

impl OperandField {
    fn new(field: Ident, docs: Vec<Attribute>, ty: &Type, operands: Vec<Operand>) -> Result<Self> {
        let is_optional = inside_option(ty).is_some();
        for operand in &operands {
            let refuse = |message| Err(Error::new(operand.role.span(), message));
            if operand.when.is_some() && !is_optional {
                return refuse("an operand with `when` must be an `Option`");
            }
            if operand.folds && operand.part.is_some() {
                return refuse("a `part` cannot fold its batch dimensions");
            }
            if operand.transposed_key.is_some() && operand.dims.listed().len() != 2 {
                return refuse("only a matrix can be `transposed`");
            }
            if operand.is_weight && operand.is_written() {
                return refuse("a `weight` must be an input");
            }
            if operand.fill.is_some() && operand.usage == "Output" {
                return refuse("an output starts as poison; one that has values is #[in_place]");
            }
        }
        Ok(Self {
            field,
            docs,
            inner_type: inside_option(ty).unwrap_or(ty).clone(),
            is_optional,
            operands,
        })
    }

    /// The condition under which it is there, if that is no option of its own.
    pub fn when(&self) -> Option<&Expr> {
        self.operands
            .iter()
            .find_map(|operand| operand.when.as_ref())
    }

    pub fn is_manual(&self) -> bool {
        self.operands.iter().any(|operand| operand.is_manual)
    }

    pub fn is_written(&self) -> bool {
        self.operands.iter().any(Operand::is_written)
    }
}

impl Operand {
    pub fn is_written(&self) -> bool {
        self.usage != "Input"
    }

    /// The option that says which of its dtypes it has.
    pub fn dtype_key(&self) -> String {
        format!("{}_dtype", self.role.value())
    }

    fn parse(field: &Ident, usage: &str, attribute: &Attribute) -> Result<Self> {
        let mut operand = Self {
            role: name_of(field),
            usage: Ident::new(usage, attribute.span()),
            part: None,
            dims: Dims::Listed(Vec::new()),
            folds: false,
            dtype: None,
            is_strided: false,
            transposed_key: None,
            is_weight: false,
            fill: None,
            when: None,
            is_manual: false,
        };
        let parse = |input: ParseStream| {
            each_option(input, |option, input| operand.parse_one(option, input))
        };
        let given = attribute.parse_args_with(parse)?;
        refuse_repeats(&given, "option")?;
        let count = |names: &[&str]| {
            given
                .iter()
                .filter(|given| names.iter().any(|name| given == name))
                .count()
        };
        if count(&["dims", "dims_with"]) != 1 {
            return Err(Error::new(
                attribute.span(),
                "an operand needs either `dims = […]` or `dims_with = …`",
            ));
        }
        if count(&["range", "fill"]) > 1 {
            return Err(Error::new(
                attribute.span(),
                "give either `range` or `fill`",
            ));
        }
        if let Some(part) = operand.part.as_ref().filter(|_| count(&["role"]) == 0) {
            operand.role = name_of(part);
        }
        Ok(operand)
    }

    fn parse_one(&mut self, option: &Ident, input: ParseStream) -> Result<()> {
        match option.to_string().as_str() {
            "dims" => self.parse_dims(input)?,
            "dims_with" => self.dims = Dims::Computed(assigned(input)?),
            "dtype" => self.dtype = Some(OperandDType::parse(input)?),
            "strided" => self.is_strided = true,
            "transposed" => self.transposed_key = Some(word(input, "")?),
            "weight" => self.is_weight = true,
            "range" => self.fill = Some(uniform_fill(assigned(input)?)?),
            "fill" => self.fill = Some(assigned(input)?),
            "when" => self.when = Some(assigned(input)?),
            "part" => self.part = Some(assigned(input)?),
            "role" => self.role = word(input, "")?,
            "manual" => self.is_manual = true,
            other => return Err(unknown_option(option.span(), other, OPERAND_OPTIONS)),
        }
        Ok(())
    }

    fn parse_dims(&mut self, input: ParseStream) -> Result<()> {
        let mut dims = array(input, Expr::parse)?;
        if let Some(Expr::Range(syn::ExprRange {
            start: None,
            end: Some(rows),
            ..
        })) = dims.first()
        {
            self.folds = true;
            dims[0] = (**rows).clone();
        }
        self.dims = Dims::Listed(dims);
        Ok(())
    }
}

impl OperandDType {
    fn parse(input: ParseStream) -> Result<Self> {
        if input.peek(Token![=]) && input.peek2(syn::token::Bracket) {
            let span = input.span();
            let dtypes = array(input, dtype)?;
            if dtypes.is_empty() {
                return Err(Error::new(span, "an empty list of dtypes allows no call"));
            }
            return Ok(Self::OneOf(dtypes));
        }
        let expression: Expr = assigned(input)?;
        let Expr::Path(path) = &expression else {
            return Ok(Self::Computed(expression));
        };
        Ok(match path.path.get_ident() {
            Some(name) if name == "index" => {
                let variants =
                    ["I32", "U32", "I64"].map(|variant| Ident::new(variant, name.span()));
                Self::OneOf(variants.into())
            }
            Some(name) if name != "dtype" => {
                let variant = dtype_variant(name)?;
                Self::Computed(parse_quote!(__krate::DType::#variant))
            }
            _ => Self::Computed(expression),
        })
    }
}

/// `low..high` or `low..=high`, as a `Fill`.
fn uniform_fill(range: Expr) -> Result<Expr> {
    let Expr::Range(syn::ExprRange {
        start: Some(low),
        limits,
        end: Some(high),
        ..
    }) = range
    else {
        return Err(Error::new(
            range.span(),
            "expected a range with both ends, such as `0..experts`",
        ));
    };
    Ok(match limits {
        syn::RangeLimits::HalfOpen(_) => {
            parse_quote!(__krate::Fill::Uniform((#low) as f64, (#high) as f64))
        }
        // Integers are rounded down.
        syn::RangeLimits::Closed(_) => {
            parse_quote!(__krate::Fill::Uniform((#low) as f64, ((#high) + 1) as f64))
        }
    })
}

impl ScalarField {
    fn parse(
        field: Ident,
        docs: Vec<Attribute>,
        ty: Type,
        kind: ScalarKind,
        attribute: &Attribute,
    ) -> Result<Self> {
        let mut scalar = Self {
            name: name_of(&field),
            field,
            docs,
            ty,
            kind,
            generated: None,
            default: None,
            is_required: kind != ScalarKind::Option,
            is_hint: false,
            is_manual: false,
        };
        if !matches!(attribute.meta, Meta::Path(_)) {
            let parse = |input: ParseStream| {
                each_option(input, |option, input| scalar.parse_one(option, input))
            };
            refuse_repeats(&attribute.parse_args_with(parse)?, "option")?;
        }
        let is_float =
            |token| matches!(token, TokenTree::Ident(name) if name == "f32" || name == "f64");
        let needs_value =
            kind == ScalarKind::Plain || scalar.ty.to_token_stream().into_iter().any(is_float);
        if needs_value && scalar.generated.is_none() {
            let message = "shapes do not hold this value, so the bench needs `generated = …`";
            return Err(Error::new(attribute.span(), message));
        }
        Ok(scalar)
    }

    fn parse_one(&mut self, option: &Ident, input: ParseStream) -> Result<()> {
        use ScalarKind::*;
        match (option.to_string().as_str(), self.kind) {
            ("manual", _) => self.is_manual = true,
            ("generated", Plain | Option) => self.generated = Some(assigned(input)?),
            ("default", Option) => self.default = Some(assigned(input)?),
            ("name", Option) => self.name = word(input, "")?,
            ("required", Option) => self.is_required = true,
            ("hint", Option) => self.is_hint = true,
            (other, kind) => {
                let known = match kind {
                    Plain => "generated, manual",
                    Size => "manual",
                    Option => "default, generated, name, required, hint, manual",
                };
                return Err(unknown_option(option.span(), other, known));
            }
        }
        Ok(())
    }
}

pub fn name_of(ident: &Ident) -> LitStr {
    LitStr::new(&ident.unraw().to_string(), ident.span())
}

/// The `T` of `Option<T>`.
pub fn inside_option(ty: &Type) -> Option<&Type> {
    let Type::Path(path) = ty else { return None };
    let last = path
        .path
        .segments
        .last()
        .filter(|last| last.ident == "Option")?;
    let PathArguments::AngleBracketed(list) = &last.arguments else {
        return None;
    };
    match list.args.first()? {
        GenericArgument::Type(inner) => Some(inner),
        _ => None,
    }
}
