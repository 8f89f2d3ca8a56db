//! A model's files, from a folder or from the Hugging Face Hub.

use std::{
    collections::BTreeSet,
    env,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use tokenspeed_kernel::output::{cache_folder, write_whole};
use ureq::tls::{RootCerts, TlsConfig};

/// The path of one of the model's files, fetched if need be. `None` if the model has no such file.
fn find(model: &str, name: &str) -> Result<Option<PathBuf>> {
    let is_plain = |part: &str| {
        !part.starts_with('.')
            && part
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    ensure!(
        is_plain(name),
        "{model} lists the file {name:?}, which is no plain name"
    );
    if Path::new(model).is_dir() {
        return Ok(Some(Path::new(model).join(name)).filter(|path| path.is_file()));
    }
    let is_hub_name = model.split('/').count() == 2
        && model
            .split('/')
            .all(|part| !part.is_empty() && is_plain(part));
    ensure!(
        is_hub_name,
        "{model:?} is neither a folder nor a Hub name such as HuggingFaceTB/SmolLM2-135M-Instruct"
    );
    let (shared, path) = (
        hf_hub::Cache::from_env(),
        cache_folder().join("models").join(model).join(name),
    );
    if let Some(cached) = shared
        .model(model.into())
        .get(name)
        .or(path.is_file().then(|| path.clone()))
    {
        return Ok(Some(cached));
    }

    let endpoint = env::var("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
    let url = format!(
        "{}/{model}/resolve/main/{name}",
        endpoint.trim_end_matches('/')
    );
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .build();
    let mut request = ureq::Agent::config_builder()
        .tls_config(tls)
        .build()
        .new_agent()
        .get(&url);
    if let Some(token) = env::var("HF_TOKEN").ok().or_else(|| shared.token()) {
        request = request.header("Authorization", format!("Bearer {token}"));
    }
    eprintln!("Fetching {url}");
    let mut body = match request.call() {
        Err(ureq::Error::StatusCode(404)) => return Ok(None),
        Err(ureq::Error::StatusCode(401 | 403)) => {
            bail!("the Hub has no model {model}, or it needs HF_TOKEN")
        }
        response => response
            .with_context(|| format!("cannot fetch {url}"))?
            .into_body()
            .into_reader(),
    };
    write_whole(&path, |file| std::io::copy(&mut body, file).map(drop))?;
    Ok(Some(path))
}

/// The path of a file that the model must have.
pub fn file(model: &str, name: &str) -> Result<PathBuf> {
    find(model, name)?.with_context(|| format!("{model} has no {name}"))
}

/// Its one safetensors file, or its shards.
pub fn weight_files(model: &str) -> Result<Vec<PathBuf>> {
    if let Some(whole) = find(model, "model.safetensors")? {
        return Ok(vec![whole]);
    }
    let index = find(model, "model.safetensors.index.json")?
        .with_context(|| format!("{model} has no model.safetensors"))?;
    let json: serde_json::Value =
        serde_json::from_slice(&std::fs::read(&index)?).context(index.display().to_string())?;
    let shards = json["weight_map"]
        .as_object()
        .into_iter()
        .flatten()
        .filter_map(|(_, shard)| shard.as_str());
    BTreeSet::from_iter(shards)
        .into_iter()
        .map(|shard| file(model, shard))
        .collect()
}
