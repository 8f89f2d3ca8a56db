//! The expansion of `#[derive(Op)]`: the declaration as data, and conversions to and from it.

mod declaration;
mod fields;
mod methods;
mod schema;

use declaration::Declaration;
use proc_macro2::TokenStream;
use quote::quote;
use syn::{DeriveInput, Result};

pub fn expand(item: DeriveInput) -> Result<TokenStream> {
    let op = Declaration::parse(item)?;
    let schema = schema::schema(&op)?;
    let op_impl = methods::op_impl(&op);
    let inherent_impl = methods::inherent_impl(&op);
    let function = methods::function(&op);
    Ok(quote! {
        // Sizes are bound under their own names, such as `M`, whether or not a formula uses them.
        #[allow(non_snake_case, unused_variables, dead_code, clippy::all, clippy::pedantic)]
        const _: () = {
            use ::tokenspeed_kernel::{self as __krate, __private};
            const __SCHEMA: &__private::Schema = &#schema;
            #op_impl
            #inherent_impl
        };
        #function
    })
}
