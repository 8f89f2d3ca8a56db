//! Device code in the form that the driver loads.
//!
//! `cuModuleLoadData` takes no length. It trusts the offsets in a binary and reads text up to a NUL, so
//! both are checked here first.

use std::ffi::CString;

use super::embedded::Target;
use crate::{Error, Result};

const ELF_MAGIC: &[u8] = b"\x7fELF";
const FATBIN_MAGIC: &[u8] = &0xBA55_ED50_u32.to_le_bytes();

/// Bytes that the driver can read without leaving them.
pub(super) struct Image {
    pub bytes: Vec<u8>,
    /// The compute capability that the code was compiled for; 0 if it does not say.
    pub arch: u32,
}

impl Image {
    pub fn from_ptx(ptx: &str) -> Result<Self> {
        let text = CString::new(ptx).map_err(|_| Error::invalid("PTX holds a NUL byte"))?;
        Ok(Self {
            bytes: text.into_bytes_with_nul(),
            arch: ptx_target(ptx).map_or(0, |target| target.arch),
        })
    }

    /// The text of a file, which `name` stands for in errors.
    pub fn from_ptx_file(name: &str, text: &str) -> Result<Self> {
        // Programs that save NVRTC's output often keep its terminator.
        let ptx = text.trim_end_matches('\0');
        if ptx.contains('\0') || ptx_target(ptx).is_none() {
            return Err(Error::invalid(format!(
                "{name} is not PTX, which is text with a line such as `.target sm_80`"
            )));
        }
        Self::from_ptx(ptx)
    }

    /// A cubin or a fatbin, for a card of compute capability `card_arch`.
    pub fn from_binary(name: &str, bytes: Vec<u8>, card_arch: u32) -> Result<Self> {
        let arch = if bytes.starts_with(ELF_MAGIC) {
            // The driver loads a cubin only on the architecture that it is for.
            check_cubin(&bytes).map(|()| card_arch)
        } else if bytes.starts_with(FATBIN_MAGIC) {
            fatbin_arch(&bytes, card_arch)
        } else {
            return Err(Error::invalid(format!(
                "{name} is neither a cubin nor a fatbin"
            )));
        };
        match arch {
            Some(arch) => Ok(Self { bytes, arch }),
            None => Err(Error::invalid(format!(
                "{name} is truncated or damaged: its headers do not fit its {} bytes",
                bytes.len()
            ))),
        }
    }
}

fn ptx_target(ptx: &str) -> Option<Target> {
    let mut words = ptx
        .lines()
        .filter_map(|line| line.split("//").next())
        .flat_map(|code| code.split([' ', '\t', ',']))
        .skip_while(|&word| word != ".target");
    words.find_map(Target::parse)
}

/// A little-endian number in a header.
#[derive(Clone, Copy)]
struct Field {
    offset: usize,
    bytes: usize,
}

impl Field {
    const fn new(offset: usize, bytes: usize) -> Self {
        Self { offset, bytes }
    }

    fn read(self, header: &[u8]) -> Option<usize> {
        let mut value = [0; size_of::<usize>()];
        value[..self.bytes].copy_from_slice(part(header, self.offset, self.bytes)?);
        Some(usize::from_le_bytes(value))
    }
}

fn part(bytes: &[u8], offset: usize, len: usize) -> Option<&[u8]> {
    bytes.get(offset..)?.get(..len)
}

/// Fields of 64-bit ELF, under the names of its specification.
mod elf {
    use super::Field;

    pub const E_PHOFF: Field = Field::new(32, 8);
    pub const E_SHOFF: Field = Field::new(40, 8);
    pub const E_PHNUM: Field = Field::new(56, 2);
    pub const E_SHNUM: Field = Field::new(60, 2);
    pub const E_SHSTRNDX: Field = Field::new(62, 2);

    pub const PROGRAM_HEADER_BYTES: usize = 56;
    pub const P_OFFSET: Field = Field::new(8, 8);
    pub const P_FILESZ: Field = Field::new(32, 8);

    pub const SECTION_HEADER_BYTES: usize = 64;
    pub const SH_TYPE: Field = Field::new(4, 4);
    pub const SH_OFFSET: Field = Field::new(24, 8);
    pub const SH_SIZE: Field = Field::new(32, 8);
    pub const SHT_STRTAB: usize = 3;
    pub const SHT_NOBITS: usize = 8;
    pub const SHT_LOPROC: usize = 0x7000_0000;
}

/// `None` if a table, a segment or a section reaches past the end, or a string does not end.
fn check_cubin(cubin: &[u8]) -> Option<()> {
    use elf::*;
    let table = |offset: Field, count: Field, entry_bytes: usize| {
        let entries = part(cubin, offset.read(cubin)?, count.read(cubin)? * entry_bytes)?;
        Some(entries.chunks_exact(entry_bytes))
    };

    for segment in table(E_PHOFF, E_PHNUM, PROGRAM_HEADER_BYTES)? {
        part(cubin, P_OFFSET.read(segment)?, P_FILESZ.read(segment)?)?;
    }
    for section in table(E_SHOFF, E_SHNUM, SECTION_HEADER_BYTES)? {
        let kind = SH_TYPE.read(section)?;
        // Some of NVIDIA's own kinds, such as shared memory, also have a size but no contents.
        if kind == SHT_NOBITS || kind >= SHT_LOPROC {
            continue;
        }
        let contents = part(cubin, SH_OFFSET.read(section)?, SH_SIZE.read(section)?)?;
        if kind == SHT_STRTAB && contents.last().is_some_and(|&last| last != 0) {
            return None;
        }
    }
    (E_SHSTRNDX.read(cubin)? < E_SHNUM.read(cubin)?).then_some(())
}

/// A fatbin is a header, and then entries that each have a header and a payload.
mod fatbin {
    use super::Field;

    pub const HEADER_BYTES: Field = Field::new(6, 2);
    pub const ENTRIES_BYTES: Field = Field::new(8, 8);

    pub const ENTRY_KIND: Field = Field::new(0, 2);
    pub const ENTRY_HEADER_BYTES: Field = Field::new(4, 4);
    pub const ENTRY_PAYLOAD_BYTES: Field = Field::new(8, 8);
    pub const ENTRY_ARCH: Field = Field::new(28, 4);
    pub const KIND_PTX: usize = 1;
}

/// The newest architecture among the entries that the card can run. `None` if one reaches past the end.
fn fatbin_arch(bytes: &[u8], card_arch: u32) -> Option<u32> {
    use fatbin::*;
    let mut entries = part(bytes, HEADER_BYTES.read(bytes)?, ENTRIES_BYTES.read(bytes)?)?;
    let mut newest = 0;
    while !entries.is_empty() {
        let (header, rest) = entries.split_at_checked(ENTRY_HEADER_BYTES.read(entries)?)?;
        entries = rest.get(ENTRY_PAYLOAD_BYTES.read(header)?..)?;

        let arch = ENTRY_ARCH.read(header)? as u32;
        let is_ptx = ENTRY_KIND.read(header)? == KIND_PTX;
        let is_same_major = arch / 10 == card_arch / 10;
        if arch <= card_arch && (is_ptx || is_same_major) {
            newest = newest.max(arch);
        }
    }
    Some(newest)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cuda::{Library, nvrtc};

    fn put(bytes: &mut [u8], field: Field, value: usize) {
        bytes[field.offset..][..field.bytes].copy_from_slice(&value.to_le_bytes()[..field.bytes]);
    }

    /// A fatbin with an entry for each kind and architecture.
    fn fatbin_of(entries: &[(usize, usize)]) -> Vec<u8> {
        use fatbin::*;
        let mut bytes = [FATBIN_MAGIC, &[0; 12]].concat();
        put(&mut bytes, HEADER_BYTES, 16);
        put(&mut bytes, ENTRIES_BYTES, 72 * entries.len());
        for &(kind, arch) in entries {
            let mut entry = [0; 72];
            put(&mut entry, ENTRY_KIND, kind);
            put(&mut entry, ENTRY_HEADER_BYTES, 64);
            put(&mut entry, ENTRY_PAYLOAD_BYTES, 8);
            put(&mut entry, ENTRY_ARCH, arch);
            bytes.extend(entry);
        }
        bytes
    }

    fn assert_only_the_whole_loads(binary: &[u8]) {
        assert!(Image::from_binary("k", binary.into(), 90).is_ok());
        for len in ELF_MAGIC.len()..binary.len() {
            let error = Image::from_binary("k", binary[..len].into(), 90).err();
            let message = error.map(|error| error.to_string()).unwrap_or_default();
            assert!(
                message.starts_with("k is truncated"),
                "{len} bytes: {message}"
            );
        }
    }

    #[test]
    fn ptx_knows_its_target() {
        let ptx = "// .target sm_100\n.version 8.4\n.target sm_90a, debug\n\0";
        assert_eq!(Image::from_ptx_file("k.ptx", ptx).unwrap().arch, 90);
        assert!(Image::from_ptx_file("k.ptx", "int main() {}").is_err());
    }

    #[test]
    fn a_fatbin_has_the_architecture_of_the_entry_that_runs() {
        const KIND_CUBIN: usize = 2;
        let bytes = fatbin_of(&[(fatbin::KIND_PTX, 80), (KIND_CUBIN, 90)]);
        for (card_arch, expected) in [(86, 80), (90, 90), (100, 80)] {
            assert_eq!(fatbin_arch(&bytes, card_arch), Some(expected));
        }
        assert_only_the_whole_loads(&bytes);
    }

    #[test]
    #[ignore = "needs NVRTC, which `cargo xtask ci` fetches"]
    fn a_truncated_cubin_is_refused() -> Result<()> {
        let source = r#"extern "C" __global__ void k(int* x) {
            __shared__ int staged[8192];
            staged[x[0]] = 1;
            x[1] = staged[x[2]];
        }"#;
        let compiler = nvrtc::Compiler::new(&Library::find(&nvrtc::LIBRARY)?)?;
        let options = ["--gpu-architecture=sm_90".into()];
        assert_only_the_whole_loads(&compiler.compile_to_cubin(source, "k.cu", &options)?);
        Ok(())
    }
}
