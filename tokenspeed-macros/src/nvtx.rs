//! The options and expansion of `#[nvtx_range]`.

use quote::quote;
use syn::{
    Error, Ident, ItemFn, LitStr, Result, Token,
    ext::IdentExt,
    parse::{Parse, ParseStream},
    parse_quote,
};

use crate::{
    future,
    parse::{assigned, refuse_repeats},
};

pub struct Options {
    name: Option<LitStr>,
    /// Each is a method of the range's builder and its argument.
    settings: Vec<(Ident, LitStr)>,
}

impl Parse for Options {
    fn parse(input: ParseStream) -> Result<Self> {
        let mut options = Self {
            name: input.parse()?,
            settings: Vec::new(),
        };
        while !input.is_empty() {
            if options.name.is_some() || !options.settings.is_empty() {
                input.parse::<Token![,]>()?;
            }
            if input.is_empty() {
                break;
            }
            let option: Ident = input.parse()?;
            if option != "color" && option != "category" {
                return Err(Error::new(
                    option.span(),
                    format!("unknown option `{option}`; expected color or category"),
                ));
            }
            options.settings.push((option, assigned(input)?));
        }
        refuse_repeats(options.settings.iter().map(|(option, _)| option), "option")?;
        Ok(options)
    }
}

pub fn expand(options: Options, mut function: ItemFn) -> ItemFn {
    let name = options.name.map_or_else(
        || function.sig.ident.unraw().to_string(),
        |name| name.value(),
    );
    let settings = options
        .settings
        .iter()
        .map(|(option, value)| quote!(.#option(#value)));
    let range = quote!(::tokenspeed_kernel::NvtxRange::new(#name) #(#settings)*);
    let in_range = |body| quote!(::tokenspeed_kernel::FutureScope::in_range(#body, #range));
    if !future::wrap_body(&mut function, in_range) {
        let guard = Ident::new("_range", proc_macro2::Span::mixed_site());
        let enter = parse_quote!(let #guard = #range.enter(););
        function.block.stmts.insert(0, enter);
    }
    function
}
