//! The bytes of a model's tensors, by their names.

use std::{collections::HashMap, path::PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rayon::prelude::*;
use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use tokenspeed_kernel::DType;

use crate::random::Random;

/// Where weights come from.
pub enum Source {
    /// Values that depend only on their names, and that bf16 holds exactly.
    Random,
    /// The contents of safetensors files.
    Files(Vec<(PathBuf, Vec<u8>)>),
}

impl Source {
    /// Reads safetensors files.
    pub fn read(paths: Vec<PathBuf>) -> Result<Self> {
        let read = |path: PathBuf| {
            std::fs::read(&path)
                .with_context(|| path.display().to_string())
                .map(|bytes| (path, bytes))
        };
        Ok(Self::Files(
            paths.into_iter().map(read).collect::<Result<_>>()?,
        ))
    }

    /// The elements of the tensor that Hugging Face calls `name`, in `dtype`.
    pub fn bytes(&self, name: &str, dims: &[usize], dtype: DType) -> Result<Vec<u8>> {
        self.index()?.bytes(name, dims, dtype)
    }

    pub(crate) fn index(&self) -> Result<Index<'_>> {
        let Self::Files(files) = self else {
            return Ok(Index::Random);
        };
        let mut tensors = HashMap::new();
        for (path, bytes) in files {
            let file =
                SafeTensors::deserialize(bytes).with_context(|| path.display().to_string())?;
            for (name, tensor) in file.tensors() {
                tensors.entry(name).or_insert(tensor);
            }
        }
        Ok(Index::Files(tensors))
    }
}

/// A source whose headers have been parsed. A mixture of experts has thousands of tensors.
pub(crate) enum Index<'a> {
    Random,
    Files(HashMap<String, TensorView<'a>>),
}

impl Index<'_> {
    pub fn is_in_a_file(&self, name: &str) -> bool {
        matches!(self, Self::Files(tensors) if tensors.contains_key(name))
    }

    pub fn bytes(&self, name: &str, dims: &[usize], dtype: DType) -> Result<Vec<u8>> {
        let Self::Files(tensors) = self else {
            let values = Random::new(name, dims);
            return Ok(encode(dims, dtype, |at| values.at(at)));
        };
        let Some(tensor) = tensors.get(name) else {
            bail!("the model's files have no tensor {name}");
        };
        ensure!(
            tensor.shape() == dims,
            "{name} is {:?}, but the configuration needs {dims:?}",
            tensor.shape()
        );
        let stored = match tensor.dtype() {
            Dtype::BF16 => DType::BF16,
            Dtype::F16 => DType::F16,
            Dtype::F32 => DType::F32,
            other => bail!("{name} is {other:?}, but only BF16, F16 and F32 load here"),
        };
        if stored == dtype {
            return Ok(tensor.data().into());
        }
        Ok(encode(dims, dtype, |at| {
            stored.decode_at(tensor.data(), at)
        }))
    }
}

fn encode(dims: &[usize], dtype: DType, value: impl Fn(usize) -> f64 + Sync) -> Vec<u8> {
    let mut bytes = vec![0; dims.iter().product::<usize>() * dtype.size()];
    bytes
        .par_chunks_exact_mut(dtype.size())
        .enumerate()
        .for_each(|(at, element)| dtype.encode(value(at), element));
    bytes
}
