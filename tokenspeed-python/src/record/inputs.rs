//! An operator's inputs: read from PyTorch's memory, kept as a few words, and spelt for the tree.
//!
//! PyTorch's accessors are inline C++, and may throw or call Python. So the fields are read directly, at
//! the offsets that `_record_pytorch.py` has found and checked in this process.

use std::{ffi::c_char, slice};

use super::pytorch::Callback;

/// `_record_pytorch.py` has the same fields, and says what each is.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Layout {
    pub add_global_callback: unsafe extern "C" fn(Callback) -> u64,
    pub name: unsafe extern "C" fn(*const u8) -> *const c_char,
    pub is_async: unsafe extern "C" fn(*const u8) -> bool,
    inputs_offset: usize,
    list_items_offset: usize,
    rank_offset: usize,
    dtype_offset: usize,
    keys_offset: usize,
    dense_key: u64,
    cpu_key: u64,
    stand_in_keys: u64,
    tensor_tag: u32,
    list_tag: u32,
    int_tag: u32,
    float_tag: u32,
    bool_tag: u32,
}

/// `c10::IValue`.
#[repr(C)]
struct Value {
    payload: u64,
    tag: u32,
}

/// A tensor holds its sizes and strides itself up to this rank, and points to them beyond it.
const INLINE_RANK: usize = 5;
/// Of a list, such as the parameters that an optimizer updates.
const MAX_TENSORS: usize = 8;

/// PyTorch's `ScalarType`s, whose numbers are part of its stable ABI.
const DTYPES: [(u64, &str); 22] = [
    (0, "uint8"),
    (1, "int8"),
    (2, "int16"),
    (3, "int32"),
    (4, "int64"),
    (5, "float16"),
    (6, "float32"),
    (7, "float64"),
    (8, "complex32"),
    (9, "complex64"),
    (10, "complex128"),
    (11, "bool"),
    (15, "bfloat16"),
    (23, "float8_e5m2"),
    (24, "float8_e4m3fn"),
    (25, "float8_e5m2fnuz"),
    (26, "float8_e4m3fnuz"),
    (27, "uint16"),
    (28, "uint32"),
    (29, "uint64"),
    (44, "float8_e8m0fnu"),
    (45, "float4_e2m1fn_x2"),
];

/// The first word of each input. A tensor goes on with its dtype, rank, sizes and strides, a list with
/// its length and its first tensors, and a scalar with its bits.
mod kind {
    pub const OTHER: u64 = 0;
    pub const DENSE: u64 = 1;
    /// Such as a sparse, nested or quantized tensor.
    pub const NOT_DENSE: u64 = 2;
    pub const LIST: u64 = 3;
    pub const INT: u64 = 4;
    pub const FLOAT: u64 = 5;
    pub const BOOL: u64 = 6;
}

/// Appends the inputs of one call to `words`.
pub struct Reader<'a> {
    layout: &'a Layout,
    words: &'a mut Vec<u64>,
    /// Whether a tensor is not on the CPU.
    pub uses_gpu: bool,
    /// Whether a tensor only stands for others, as a subclass or a fake one of `torch.compile` does.
    pub has_stand_in: bool,
}

/// # Safety
/// `object` must have a `T` at `offset`.
unsafe fn field<T: Copy>(object: *const u8, offset: usize) -> T {
    // SAFETY: the caller vouches for the layout.
    unsafe { object.add(offset).cast::<T>().read() }
}

/// # Safety
/// Unless `count` is 0, there must be that many values at `first`.
unsafe fn values<'a>(first: *const Value, count: usize) -> &'a [Value] {
    match count {
        0 => &[],
        // SAFETY: the caller vouches for them.
        _ => unsafe { slice::from_raw_parts(first, count) },
    }
}

impl<'a> Reader<'a> {
    pub fn new(layout: &'a Layout, words: &'a mut Vec<u64>) -> Self {
        Self {
            layout,
            words,
            uses_gpu: false,
            has_stand_in: false,
        }
    }

    /// Scalars such as a slice's bounds may differ at every call, so only `all_arguments` keeps them.
    ///
    /// # Safety
    /// `record` must be the `RecordFunction` of a start callback that is running.
    pub unsafe fn read(&mut self, record: *const u8, all_arguments: bool) {
        let layout = self.layout;
        // SAFETY: the layout is true, and the inputs live until the callback returns.
        unsafe {
            let first = field(record, layout.inputs_offset);
            let count = field(record, layout.inputs_offset + size_of::<usize>());
            for value in values(first, count) {
                let is_tensors = self.read_tensor(value) || self.read_list(value);
                if all_arguments && !is_tensors {
                    self.read_scalar(value);
                }
            }
        }
    }

    fn read_scalar(&mut self, value: &Value) {
        match value.tag {
            tag if tag == self.layout.int_tag => self.words.extend([kind::INT, value.payload]),
            tag if tag == self.layout.float_tag => self.words.extend([kind::FLOAT, value.payload]),
            tag if tag == self.layout.bool_tag => {
                self.words.extend([kind::BOOL, value.payload & 0xff]);
            }
            _ => self.words.push(kind::OTHER),
        }
    }

    /// Returns whether it is a tensor.
    ///
    /// # Safety
    /// `value` must be a live one of PyTorch's.
    unsafe fn read_tensor(&mut self, value: &Value) -> bool {
        let layout = self.layout;
        if value.tag != layout.tensor_tag {
            return false;
        }
        let tensor = value.payload as *const u8;
        // SAFETY: the payload of a tensor points to its `TensorImpl`, and the layout is true.
        unsafe {
            let keys: u64 = field(tensor, layout.keys_offset);
            let is_undefined = keys == 0;
            if is_undefined {
                return false;
            }
            self.uses_gpu |= keys & layout.cpu_key == 0;
            self.has_stand_in |= keys & layout.stand_in_keys != 0;

            let kind = match keys & layout.dense_key {
                0 => kind::NOT_DENSE,
                _ => kind::DENSE,
            };
            let dtype: u16 = field(tensor, layout.dtype_offset);
            let rank: usize = field(tensor, layout.rank_offset);
            let storage = tensor.add(layout.rank_offset).cast::<u64>().add(1);
            let (sizes, first_stride) = match rank {
                ..=INLINE_RANK => (storage, INLINE_RANK),
                _ => (*storage as *const u64, rank),
            };
            self.words.extend([kind, dtype.into(), rank as u64]);
            self.words.extend(slice::from_raw_parts(sizes, rank));
            let strides = slice::from_raw_parts(sizes.add(first_stride), rank);
            self.words.extend(strides);
        }
        true
    }

    /// Returns whether it is a list with tensors.
    ///
    /// # Safety
    /// `value` must be a live one of PyTorch's.
    unsafe fn read_list(&mut self, value: &Value) -> bool {
        if value.tag != self.layout.list_tag {
            return false;
        }
        // SAFETY: the payload of a list points to its `ListImpl`, which has a `std::vector` there.
        let items = unsafe {
            let [first, end]: [usize; 2] =
                field(value.payload as *const u8, self.layout.list_items_offset);
            values(first as *const Value, (end - first) / size_of::<Value>())
        };
        if !items.iter().any(|item| item.tag == self.layout.tensor_tag) {
            return false;
        }
        self.words.extend([kind::LIST, items.len() as u64]);
        for item in items.iter().take(MAX_TENSORS) {
            // SAFETY: the list keeps its items alive.
            if !unsafe { self.read_tensor(item) } {
                self.words.push(kind::OTHER);
            }
        }
        true
    }
}

/// Such as `float32[8,64], float32[64,4]:[1,64], (int64[2] _), 0.5`. The bench reads this back.
pub fn text(mut words: &[u64]) -> String {
    let inputs = std::iter::from_fn(|| next_text(&mut words));
    Vec::from_iter(inputs).join(", ")
}

fn next_text(words: &mut &[u64]) -> Option<String> {
    let mut next = || words.split_off_first().copied();
    let text = match next()? {
        kind::INT => (next()? as i64).to_string(),
        kind::FLOAT => format!("{:?}", f64::from_bits(next()?)),
        kind::BOOL => (next()? != 0).to_string(),
        kind::LIST => {
            let length = next()? as usize;
            let items = (0..length.min(MAX_TENSORS)).map_while(|_| next_text(words));
            let mut items = Vec::from_iter(items);
            if length > MAX_TENSORS {
                items.push(format!("and {} more", length - MAX_TENSORS));
            }
            format!("({})", items.join(" "))
        }
        kind @ (kind::DENSE | kind::NOT_DENSE) => {
            let dtype = dtype_name(next()?);
            let rank = next()? as usize;
            let sizes = words.split_off(..rank)?;
            let strides = words.split_off(..rank)?;
            match kind {
                kind::NOT_DENSE => format!("not_dense_{dtype}{}", list(sizes)),
                _ if is_contiguous(sizes, strides) => format!("{dtype}{}", list(sizes)),
                _ => format!("{dtype}{}:{}", list(sizes), list(strides)),
            }
        }
        _ => "_".into(),
    };
    Some(text)
}

fn dtype_name(number: u64) -> String {
    let known = DTYPES.iter().find(|(known, _)| *known == number);
    known.map_or_else(|| format!("dtype{number}"), |(_, name)| (*name).into())
}

fn list(numbers: &[u64]) -> String {
    let numbers = numbers.iter().map(|&number| (number as i64).to_string());
    format!("[{}]", Vec::from_iter(numbers).join(","))
}

fn is_contiguous(sizes: &[u64], strides: &[u64]) -> bool {
    let mut gapless: u64 = 1;
    for (&size, &stride) in sizes.iter().zip(strides).rev() {
        if size > 1 && stride != gapless {
            return false;
        }
        gapless = gapless.saturating_mul(size.max(1));
    }
    true
}
