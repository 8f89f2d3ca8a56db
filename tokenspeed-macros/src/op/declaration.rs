//! What `#[op]` and `#[size]` say, with the fields.

use proc_macro2::Span;
use syn::{
    Attribute, Data, DeriveInput, Error, Expr, Fields, GenericParam, Ident, Lifetime, LitStr,
    Result, Token, Visibility,
    ext::IdentExt,
    parse::{Parse, ParseStream},
};

use super::fields::{Dims, Field, Operand, OperandField, ScalarField, ScalarKind};
use crate::parse::{array, assigned, dtype, keys_in, list, refuse_repeats, strings, word};

const OP_OPTIONS: &str = "family, mode, dtypes, reference, shapes, shapes_with, flops, flops_with, \
                          bytes_with, regimes, repetitions, requires, check, may_be_zero, aliases, keys, function, manual_new";

pub struct Declaration {
    pub name: Ident,
    pub visibility: Visibility,
    pub lifetime: Lifetime,
    pub family: LitStr,
    pub mode: LitStr,
    pub function: Ident,
    pub reference: Expr,
    pub options: OpOptions,
    pub sizes: Vec<Size>,
    pub fields: Vec<Field>,
}

#[derive(Default)]
pub struct OpOptions {
    family: Option<LitStr>,
    mode: Option<LitStr>,
    function: Option<Ident>,
    reference: Option<Expr>,
    may_be_zero: Vec<Ident>,
    pub dtypes: Vec<Ident>,
    pub aliases: Vec<LitStr>,
    pub keys: Vec<Expr>,
    pub shapes: Vec<Expr>,
    pub shapes_with: Option<Expr>,
    pub flops: Option<Expr>,
    pub flops_with: Option<Expr>,
    pub bytes_with: Option<Expr>,
    pub regimes: Option<Expr>,
    pub repetitions: Option<Expr>,
    pub requires: Vec<Expr>,
    pub checks: Vec<Expr>,
    pub manual_new: bool,
}

pub struct Size {
    pub name: Ident,
    pub aliases: Vec<LitStr>,
    pub bounds: Vec<LitStr>,
    pub default: Option<Expr>,
    pub generated: Option<Expr>,
    pub may_be_zero: bool,
}

impl Declaration {
    pub fn parse(item: DeriveInput) -> Result<Self> {
        let name = item.ident;
        let refuse = |message: &str| Error::new(name.span(), message);
        let parameters = Vec::from_iter(&item.generics.params);
        let [GenericParam::Lifetime(lifetime)] = parameters[..] else {
            return Err(refuse(
                "an op has one lifetime and no other parameter, as in `struct TopK<'a>`",
            ));
        };
        let Data::Struct(syn::DataStruct {
            fields: Fields::Named(named),
            ..
        }) = item.data
        else {
            return Err(refuse("an op is a struct with named fields"));
        };
        let fields = named
            .named
            .into_iter()
            .map(Field::parse)
            .collect::<Result<Vec<_>>>()?;

        let mut options = OpOptions::parse(&item.attrs)?;
        let missing = |what: &str| refuse(&format!("#[op(…)] needs {what}"));
        let family = options
            .family
            .take()
            .ok_or_else(|| missing("`family = \"…\"`"))?;
        let mode = options
            .mode
            .take()
            .ok_or_else(|| missing("`mode = \"…\"`"))?;
        let reference = options
            .reference
            .take()
            .ok_or_else(|| missing("`reference = some_fn`"))?;
        if options.dtypes.is_empty() {
            return Err(missing("`dtypes(…)`"));
        }
        if options.shapes.is_empty() == options.shapes_with.is_none() {
            return Err(missing(
                "either `shapes = [shape!(…)]` or `shapes_with = some_fn`",
            ));
        }
        if options.flops.is_some() && options.flops_with.is_some() {
            return Err(missing("at most one of `flops` and `flops_with`"));
        }
        let function = match options.function.take() {
            Some(function) => function,
            None => mode
                .parse()
                .map_err(|_| missing("`function = name`, since the mode is no Rust name"))?,
        };

        let mut op = Self {
            lifetime: lifetime.lifetime.clone(),
            name,
            visibility: item.vis,
            family,
            mode,
            function,
            reference,
            options,
            sizes: Vec::new(),
            fields,
        };
        op.check_operands()?;
        op.gather_sizes(&item.attrs)?;
        op.check_sizes()?;
        Ok(op)
    }

    /// Each view, with the field that holds it.
    pub fn operands(&self) -> impl Iterator<Item = (&OperandField, &Operand)> {
        let fields = self.fields.iter().filter_map(Field::as_operands);
        fields.flat_map(|field| field.operands.iter().map(move |operand| (field, operand)))
    }

    pub fn scalars(&self) -> impl Iterator<Item = &ScalarField> {
        self.fields.iter().filter_map(Field::as_scalar)
    }

    pub fn size_index(&self, name: &Ident) -> Option<usize> {
        self.sizes.iter().position(|size| size.name == *name)
    }

    fn check_operands(&self) -> Result<()> {
        match self.operands().next() {
            Some((field, operand)) if !field.is_optional && operand.dtype.is_none() => {}
            _ => {
                let message = "an op's first operand gives the problem's dtype, \
                               so it needs one that is not optional and has no `dtype`";
                return Err(Error::new(self.name.span(), message));
            }
        }
        let roles = self.operands().map(|(_, operand)| &operand.role);
        let mut names = Vec::new();
        for name in roles.chain(self.scalars().map(|scalar| &scalar.name)) {
            if names.contains(&name.value()) {
                return Err(Error::new(
                    name.span(),
                    format!("`{}` is declared twice", name.value()),
                ));
            }
            names.push(name.value());
        }
        Ok(())
    }

    /// Those that only the fields name come first, so that any default may use them.
    fn gather_sizes(&mut self, attributes: &[Attribute]) -> Result<()> {
        let listed = attributes
            .iter()
            .filter(|attribute| attribute.path().is_ident("size"));
        let listed: Vec<Size> = listed.map(Attribute::parse_args).collect::<Result<_>>()?;
        refuse_repeats(listed.iter().map(|size| &size.name), "size")?;

        let is_stated = |scalar: &&ScalarField| matches!(scalar.kind, ScalarKind::Size);
        let is_other_value = |name: &Ident| {
            let mut others = self.scalars().filter(|scalar| !is_stated(scalar));
            name == "dtype" || others.any(|scalar| scalar.field == *name)
        };
        let in_dims = self
            .operands()
            .flat_map(|(_, operand)| operand.dims.listed())
            .flat_map(keys_in);
        let stated = self
            .scalars()
            .filter(is_stated)
            .map(|scalar| scalar.field.clone());
        let mut sizes = Vec::<Size>::new();
        for name in in_dims.chain(stated) {
            if !is_other_value(&name) && listed.iter().chain(&sizes).all(|size| size.name != name) {
                sizes.push(Size::named(name));
            }
        }
        sizes.extend(listed);
        self.sizes = sizes;

        let rows = self
            .operands()
            .next()
            .and_then(|(_, main)| main.dims.listed().first());
        if let Some((index, _)) = rows.and_then(|dim| self.size_in(dim)) {
            let rows = &mut self.sizes[index];
            rows.may_be_zero = rows.generated.is_none();
        }
        for name in &self.options.may_be_zero {
            let unknown = || Error::new(name.span(), "this is not a size of the op");
            let index = self.size_index(name).ok_or_else(unknown)?;
            self.sizes[index].may_be_zero = true;
        }
        Ok(())
    }

    /// A call must give a value to each size that its shape has.
    fn check_sizes(&self) -> Result<()> {
        for (index, size) in self.sizes.iter().enumerate() {
            let is_generated = size.generated.is_some();
            if is_generated && size.may_be_zero {
                return Err(Error::new(
                    size.name.span(),
                    "a size that may be zero must be in the shape",
                ));
            }
            let gives_it = |(field, operand): (&OperandField, &Operand)| {
                let mut sizes = operand
                    .dims
                    .listed()
                    .iter()
                    .filter_map(|dim| self.size_in(dim));
                (is_generated || !field.is_optional) && sizes.any(|(own, _)| own == index)
            };
            let is_stated = self.scalars().any(|scalar| scalar.field == size.name);
            if !is_stated && !self.operands().any(gives_it) {
                let message = format!(
                    "a call cannot tell `{}`: it must be a whole dimension of an operand that is not optional, \
                     or a field marked #[size]. Write a constant as `self::NAME`",
                    size.name
                );
                return Err(Error::new(size.name.span(), message));
            }
        }
        Ok(())
    }

    /// The index of the size and the constant, if a dimension is `size` or `size + 1`.
    pub fn size_in(&self, dim: &Expr) -> Option<(usize, usize)> {
        match dim {
            Expr::Path(path) => Some((self.size_index(path.path.get_ident()?)?, 0)),
            Expr::Binary(syn::ExprBinary {
                left,
                op: syn::BinOp::Add(_),
                right,
                ..
            }) => {
                let Expr::Lit(syn::ExprLit {
                    lit: syn::Lit::Int(constant),
                    ..
                }) = &**right
                else {
                    return None;
                };
                let (index, plus) = self.size_in(left)?;
                Some((index, plus + constant.base10_parse::<usize>().ok()?))
            }
            _ => None,
        }
    }
}

impl Dims {
    pub fn listed(&self) -> &[Expr] {
        match self {
            Self::Listed(dims) => dims,
            Self::Computed(_) => &[],
        }
    }
}

/// Calls `parse_one` for each option of a comma-separated list, and returns their names.
pub fn each_option(
    input: ParseStream,
    mut parse_one: impl FnMut(&Ident, ParseStream) -> Result<()>,
) -> Result<Vec<Ident>> {
    let mut given = Vec::new();
    while !input.is_empty() {
        let option = Ident::parse_any(input)?;
        parse_one(&option, input)?;
        given.push(option);
        if !input.is_empty() {
            input.parse::<Token![,]>()?;
        }
    }
    Ok(given)
}

pub fn unknown_option(span: Span, option: &str, known: &str) -> Error {
    Error::new(
        span,
        format!("unknown option `{option}`; expected one of: {known}"),
    )
}

impl OpOptions {
    fn parse(attributes: &[Attribute]) -> Result<Self> {
        let mut options = Self::default();
        let mut given = Vec::new();
        for attribute in attributes
            .iter()
            .filter(|attribute| attribute.path().is_ident("op"))
        {
            let parse = |input: ParseStream| {
                each_option(input, |option, input| options.parse_one(option, input))
            };
            given.extend(attribute.parse_args_with(parse)?);
        }
        refuse_repeats(given.iter().filter(|option| *option != "check"), "option")?;
        Ok(options)
    }

    fn parse_one(&mut self, option: &Ident, input: ParseStream) -> Result<()> {
        match option.to_string().as_str() {
            "family" => self.family = Some(word(input, ".")?),
            "mode" => self.mode = Some(word(input, "")?),
            "function" => self.function = Some(assigned(input)?),
            "reference" => self.reference = Some(assigned(input)?),
            "dtypes" => self.dtypes = list(input, dtype)?,
            "aliases" => self.aliases = strings(input)?,
            "keys" => self.keys = array(input, Expr::parse)?,
            "shapes" => self.shapes = array(input, Expr::parse)?,
            "shapes_with" => self.shapes_with = Some(assigned(input)?),
            "flops" => self.flops = Some(assigned(input)?),
            "flops_with" => self.flops_with = Some(assigned(input)?),
            "regimes" => self.regimes = Some(assigned(input)?),
            "repetitions" => self.repetitions = Some(assigned(input)?),
            "bytes_with" => self.bytes_with = Some(assigned(input)?),
            "requires" => self.requires = list(input, Expr::parse)?,
            "check" => self.checks.push(assigned(input)?),
            "may_be_zero" => self.may_be_zero = list(input, Ident::parse)?,
            "manual_new" => self.manual_new = true,
            other => return Err(unknown_option(option.span(), other, OP_OPTIONS)),
        }
        Ok(())
    }
}

impl Size {
    fn named(name: Ident) -> Self {
        Self {
            name,
            aliases: Vec::new(),
            bounds: Vec::new(),
            default: None,
            generated: None,
            may_be_zero: false,
        }
    }
}

impl Parse for Size {
    fn parse(input: ParseStream) -> Result<Self> {
        let mut size = Self::named(input.parse()?);
        input.parse::<Option<Token![,]>>()?;
        let given = each_option(input, |option, input| {
            match option.to_string().as_str() {
                "aliases" => size.aliases = strings(input)?,
                "bounds" => size.bounds = strings(input)?,
                "default" => size.default = Some(assigned(input)?),
                "generated" => size.generated = Some(assigned(input)?),
                other => {
                    let known = "aliases, bounds, default, generated";
                    return Err(unknown_option(option.span(), other, known));
                }
            }
            Ok(())
        })?;
        refuse_repeats(&given, "option")?;
        Ok(size)
    }
}
