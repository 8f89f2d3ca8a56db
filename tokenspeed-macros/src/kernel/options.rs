//! The options of `#[kernel]`.

use proc_macro2::Span;
use quote::ToTokens;
use syn::{
    Error, Expr, Ident, Lit, LitInt, LitStr, Result, Token,
    ext::IdentExt,
    parse::{Parse, ParseStream},
};

use crate::parse::{array, assigned, choose, dtype, list, refuse_repeats, strings, word};

const OPTIONS: &str = "family, mode, name, solution, priority, tags, dtypes, device, min_arch, max_arch, requires, \
                       available, constraints, supports, configs, prepare, tolerance, dtype, shape, profile_only";

/// Each hardware feature and the first compute capability that has it.
const FEATURES: &[(&str, u32)] = &[
    ("tensor_core:f16", 70),
    ("tensor_core:int8", 80),
    ("memory:async_copy", 80),
    ("tensor_core:f8", 89),
    ("memory:tma", 90),
    ("compute:cluster", 90),
    ("tensor_core:f4", 100),
];

pub struct Options {
    pub family: LitStr,
    pub mode: LitStr,
    pub rest: Optional,
}

#[derive(Default)]
pub struct Optional {
    pub name: Option<LitStr>,
    pub solution: Option<LitStr>,
    pub priority: Option<u8>,
    pub tags: Vec<LitStr>,
    /// Variants of `DType` by role; no role stands for the problem's dtype.
    pub dtypes: Vec<(Option<Ident>, Vec<Ident>)>,
    pub cuda: Option<bool>,
    pub min_arch: Option<u32>,
    pub max_arch: Option<u32>,
    pub available: Option<Expr>,
    pub constraints: Vec<Expr>,
    pub supports: Vec<LitStr>,
    pub configs: Vec<LitStr>,
    pub prepare: Option<Expr>,
    pub has_common_tolerance: bool,
    pub dtype: Option<Expr>,
    pub shape: Option<Vec<(Ident, Expr)>>,
    pub profile_only: bool,
    /// Every option as the user wrote it, for errors.
    pub given: Vec<Ident>,
}

impl Optional {
    pub fn span_of(&self, names: &[&str]) -> Option<Span> {
        self.given
            .iter()
            .find(|given| names.iter().any(|name| given == name))
            .map(Ident::span)
    }

    fn parse_one(&mut self, option: &Ident, input: ParseStream) -> Result<()> {
        match option.to_string().as_str() {
            "name" => self.name = Some(word(input, "")?),
            "solution" => self.solution = Some(word(input, "")?),
            "priority" => {
                self.priority = Some(integer(input, 0..=19, "a priority from 0 to 19")? as u8)
            }
            "tags" => self.tags = strings(input)?,
            "supports" => self.supports = strings(input)?,
            "configs" if input.peek(syn::token::Paren) => self.configs = grid(option, input)?,
            "configs" => self.configs = strings(input)?,
            "prepare" => self.prepare = Some(assigned(input)?),
            "available" => self.available = Some(assigned(input)?),
            "dtype" => self.dtype = Some(assigned(input)?),
            "profile_only" => self.profile_only = true,
            "constraints" => self.constraints = list(input, Expr::parse)?,
            "min_arch" => self.min_arch = self.min_arch.max(Some(arch(input)?)),
            "max_arch" => self.max_arch = Some(arch(input)?),
            "dtypes" => self.dtypes = dtypes(option, input)?,
            "device" => {
                let device: LitStr = assigned(input)?;
                self.cuda = Some(choose(
                    &device.value(),
                    device.span(),
                    "device",
                    &[("cpu", false), ("cuda", true)],
                )?);
            }
            "tolerance" => {
                let tolerance: LitStr = assigned(input)?;
                self.has_common_tolerance = choose(
                    &tolerance.value(),
                    tolerance.span(),
                    "tolerance",
                    &[("strict", false), ("common", true)],
                )?;
            }
            "requires" => {
                for feature in strings(input)? {
                    self.min_arch = self.min_arch.max(Some(choose(
                        &feature.value(),
                        feature.span(),
                        "feature",
                        FEATURES,
                    )?));
                }
            }
            "shape" => {
                let entries = list(input, |input| {
                    Ok((Ident::parse_any(input)?, assigned(input)?))
                })?;
                refuse_repeats(entries.iter().map(|(key, _)| key), "shape key")?;
                self.shape = Some(entries);
            }
            _ => {
                return Err(Error::new(
                    option.span(),
                    format!("unknown option `{option}`; expected one of: {OPTIONS}"),
                ));
            }
        }
        Ok(())
    }

    fn settle_device(&mut self) -> Result<()> {
        let Some(span) = self.span_of(&["min_arch", "max_arch", "requires"]) else {
            return Ok(());
        };
        if self.cuda.replace(true) == Some(false) {
            return Err(Error::new(
                span,
                "this is a need of a CUDA device, but `device` is \"cpu\"",
            ));
        }
        match self.min_arch.zip(self.max_arch) {
            Some((min, max)) if min > max => Err(Error::new(
                span,
                format!("no device is both sm_{min} or later and sm_{max} or earlier"),
            )),
            _ => Ok(()),
        }
    }
}

impl Parse for Options {
    fn parse(input: ParseStream) -> Result<Self> {
        let (mut family, mut mode, mut rest) = (None, None, Optional::default());
        while !input.is_empty() {
            let option = Ident::parse_any(input)?;
            match option.to_string().as_str() {
                "family" => family = Some(word(input, ".")?),
                "mode" => mode = Some(word(input, "")?),
                _ => rest.parse_one(&option, input)?,
            }
            rest.given.push(option);
            if !input.is_empty() {
                input.parse::<Token![,]>()?;
            }
        }
        refuse_repeats(&rest.given, "option")?;
        rest.settle_device()?;
        let missing = |name| {
            Error::new(
                Span::call_site(),
                format!("missing `{name}`, as in #[kernel(family = \"gemm\", mode = \"mm\")]"),
            )
        };
        Ok(Self {
            family: family.ok_or_else(|| missing("family"))?,
            mode: mode.ok_or_else(|| missing("mode"))?,
            rest,
        })
    }
}

fn dtypes(option: &Ident, input: ParseStream) -> Result<Vec<(Option<Ident>, Vec<Ident>)>> {
    let entries = list(input, |input| match input.peek2(Token![=]) {
        true => Ok((Some(Ident::parse_any(input)?), array(input, dtype)?)),
        false => Ok((None, vec![dtype(input)?])),
    })?;
    if entries.is_empty() || entries.iter().any(|(_, dtypes)| dtypes.is_empty()) {
        return Err(Error::new(
            option.span(),
            "an empty list of dtypes allows no call",
        ));
    }
    let (mut by_role, bare): (Vec<_>, Vec<_>) =
        entries.into_iter().partition(|(role, _)| role.is_some());
    refuse_repeats(by_role.iter().filter_map(|(role, _)| role.as_ref()), "role")?;
    if !bare.is_empty() {
        by_role.push((
            None,
            bare.into_iter().flat_map(|(_, dtypes)| dtypes).collect(),
        ));
    }
    Ok(by_role)
}

fn integer(
    input: ParseStream,
    range: std::ops::RangeInclusive<u32>,
    expected: &str,
) -> Result<u32> {
    input.parse::<Token![=]>()?;
    let span = input.span();
    let value = input
        .parse::<LitInt>()
        .and_then(|literal| literal.base10_parse())
        .ok();
    value
        .filter(|value| range.contains(value))
        .ok_or_else(|| Error::new(span, format!("expected {expected}")))
}

fn arch(input: ParseStream) -> Result<u32> {
    integer(input, 30..=999, "a compute capability such as 90 for sm_90")
}

/// `(BLOCK_M = [64, 128], SPLIT = [true, false])`, as the name of each combination.
fn grid(option: &Ident, input: ParseStream) -> Result<Vec<LitStr>> {
    let axes = list(input, |input| {
        Ok((Ident::parse_any(input)?, array(input, grid_value)?))
    })?;
    refuse_repeats(axes.iter().map(|(name, _)| name), "axis")?;
    if axes.is_empty() {
        return Err(Error::new(
            option.span(),
            "a grid needs an axis, as in `BLOCK_M = [64, 128]`",
        ));
    }
    let mut combinations = vec![Vec::new()];
    for (name, values) in &axes {
        let is_repeated = |(index, value)| values[..index].contains(value);
        if values.is_empty() || values.iter().enumerate().any(is_repeated) {
            return Err(Error::new(
                name.span(),
                "an axis needs values, each given once",
            ));
        }
        let extend = |earlier: Vec<String>| {
            let with = move |value| [&earlier[..], &[format!("{}={value}", name.unraw())]].concat();
            values.iter().map(with)
        };
        combinations = combinations.into_iter().flat_map(extend).collect();
    }
    let label = |settings: &Vec<String>| LitStr::new(&settings.join(","), option.span());
    Ok(combinations.iter().map(label).collect())
}

fn grid_value(input: ParseStream) -> Result<String> {
    match input.parse()? {
        Lit::Int(number) => Ok(number.base10_digits().into()),
        Lit::Float(number) => Ok(number.base10_digits().into()),
        Lit::Bool(flag) => Ok(flag.to_token_stream().to_string()),
        Lit::Str(text) if !text.value().contains([',', '=']) => Ok(text.value()),
        other => Err(Error::new(
            other.span(),
            "expected a number, a boolean, or text without ',' and '='",
        )),
    }
}
