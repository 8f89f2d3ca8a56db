//! The records of a capture file.

use std::{io, path::Path};

use serde::{Deserialize, Serialize, Serializer, ser::SerializeSeq};

use crate::{
    DType, Result, Shape, Value,
    call::Site,
    output,
    recording::core::signature::{Field, Signature},
};

/// One record of a shape capture. The file is a JSON array of these, with sorted keys.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CapturedShape {
    /// How many calls the record stands for. Only captures of counts have it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub count: Option<u64>,
    /// PyTorch's name for the dtype, or `unknown`.
    pub dtype: String,
    /// The op's family.
    pub family: String,
    /// The op of the kernel that made this call, as `family.mode`. Only such calls have it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub inside: Option<String>,
    /// The kernel that ran.
    pub kernel_name: String,
    /// The op's mode.
    pub mode: String,
    /// The call's sizes and options.
    pub shape_params: Shape,
    /// Unix time of the call, or of the first of them.
    pub timestamp_ns: u64,
}

/// A signature as a partial file stores it: a record to fill in, and how to read its numbers.
#[derive(Serialize, Deserialize)]
pub struct Template {
    record: CapturedShape,
    fields: Vec<(Value, Field)>,
}

impl Template {
    pub fn new(signature: &Signature) -> Self {
        let [family, mode, kernel_name] = signature
            .site
            .map_or([""; 3], |site| [site.family, site.mode, site.name])
            .map(String::from);
        let dtype = signature.dtype.map_or("unknown", DType::torch_name).into();
        let op_of = |caller: &Site| format!("{}.{}", caller.family, caller.mode);
        Self {
            record: CapturedShape {
                count: None,
                dtype,
                family,
                inside: signature.caller.map(op_of),
                kernel_name,
                mode,
                shape_params: Shape::new(),
                timestamp_ns: 0,
            },
            fields: signature
                .fields
                .iter()
                .map(|&(key, field)| (Value::Text(key), field))
                .collect(),
        }
    }

    pub fn field_count(&self) -> usize {
        self.fields.len()
    }

    pub fn fill(
        &mut self,
        numbers: &[u64],
        timestamp_ns: u64,
        count: Option<u64>,
    ) -> &CapturedShape {
        for (&(key, field), &number) in self.fields.iter().zip(numbers) {
            if let (Value::Text(key), Some(value)) = (key, field.join(number)) {
                self.record.shape_params.set(key, value);
            }
        }
        (self.record.timestamp_ns, self.record.count) = (timestamp_ns, count);
        &self.record
    }
}

pub type Visit<'a> = &'a mut dyn FnMut(&CapturedShape) -> io::Result<()>;

/// Writes the records that `produce` passes on, without holding them.
pub fn write_all(path: &Path, produce: impl FnOnce(Visit<'_>) -> io::Result<()>) -> Result<()> {
    output::write_whole(path, |out| {
        let mut serializer =
            serde_json::Serializer::pretty(io::BufWriter::with_capacity(1 << 16, out));
        let mut array = serializer.serialize_seq(None)?;
        produce(&mut |record| Ok(array.serialize_element(record)?))?;
        array.end()?;
        io::Write::flush(&mut serializer.into_inner())
    })
}
