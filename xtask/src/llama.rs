//! `cargo xtask llama`.

use std::ffi::OsString;

use anyhow::Result;

use crate::{build_and_become, cargo};

pub fn run(args: Vec<OsString>) -> Result<()> {
    let is_random = args
        .iter()
        .any(|arg| arg.as_encoded_bytes().starts_with(b"--random-weights"));
    let features = if is_random { "" } else { "--features text" };
    build_and_become(
        &mut cargo(&format!(
            "build --release --package llama --bin llama {features}"
        )),
        args,
    )
}
