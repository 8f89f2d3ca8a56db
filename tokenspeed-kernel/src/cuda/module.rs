//! Modules of device code, loaded on first use.

use std::{
    borrow::Cow,
    collections::BTreeMap,
    fmt::Display,
    fs,
    path::{Path, PathBuf},
    ptr,
    sync::{Arc, Mutex},
};

use cudarc::driver::{CudaContext, CudaStream, sys};

use super::{
    Function, RelaxedCapture, check,
    embedded::{PtxBuild, best_ptx},
    image::Image,
    source::{self, Options},
};
use crate::{Error, Result, sync::lock};

/// Device code that is loaded into a context when one of its functions is first needed there.
///
/// It is CUDA source, PTX, a cubin or a fatbin. [`embed_ptx!`](super::embed_ptx) makes one too.
///
/// ```no_run
/// use tokenspeed_kernel::{DType, Device, Tensor, cuda::{Launch, Module}};
///
/// static MODULE: Module = Module::from_source(
///     "fill.cu",
///     r#"extern "C" __global__ void fill(int* x) { x[threadIdx.x] = 7; }"#,
/// );
///
/// let device = Device::cuda(0)?;
/// let stream = device.stream()?;
/// let x = Tensor::zeros(&device, DType::I32, &[32])?;
/// let fill = MODULE.function(stream, "fill")?;
/// // SAFETY: the kernel takes one pointer, and writes the 32 elements that `x` has.
/// unsafe { fill.launch(stream, Launch::new(1, 32), &[&x.cuda_address(&device)?]) }?;
/// assert_eq!(x.to_vec::<i32>()?, [7; 32]);
/// # Ok::<(), tokenspeed_kernel::Error>(())
/// ```
pub struct Module {
    code: Code,
    options: Options,
    loaded: Mutex<Vec<Loaded>>,
}

enum Code {
    Ptx(&'static str),
    Builds {
        name: &'static str,
        builds: &'static [PtxBuild],
    },
    Binary(&'static [u8]),
    Source {
        path: &'static str,
        text: &'static str,
    },
    File(&'static str),
    OwnedFile(PathBuf),
}

/// The defines that one call of `function_with` adds, by name.
type Variant = BTreeMap<String, String>;

/// One variant in one context.
struct Loaded {
    /// Held so that the handles below stay valid.
    context: Arc<CudaContext>,
    variant: Variant,
    handle: usize,
    /// The compute capability that the code was compiled for.
    arch: u32,
    functions: Vec<(String, Function)>,
}

impl Module {
    /// A module of this PTX text, usually a `static` with `include_str!`.
    ///
    /// In PTX for an earlier target, an instruction behind the comment `// sm_90:` takes effect on sm_90
    /// and later.
    pub const fn new(ptx: &'static str) -> Self {
        Self::of(Code::Ptx(ptx))
    }

    /// A module of this file, which is read at run time, so that an edit needs no new build.
    ///
    /// A `.ptx`, `.cubin` or `.fatbin` file is loaded as it is. Any other is CUDA source: NVRTC compiles
    /// it for the card, and the result is kept in `TOKENSPEED_KERNEL_CACHE_DIR`, or else in
    /// `~/.cache/tokenspeed`. It may include headers beside it, those in its
    /// [include paths](Self::include_path), the toolkit's, and `<tokenspeed/…>`.
    pub const fn from_file(path: &'static str) -> Self {
        Self::of(Code::File(path))
    }

    /// As [`from_file`](Self::from_file), for a path that is known only at run time.
    pub fn from_path(path: impl Into<PathBuf>) -> Self {
        Self::of(Code::OwnedFile(path.into()))
    }

    /// As [`from_file`](Self::from_file), for source that is part of the program. Errors cite it as `path`.
    pub const fn from_source(path: &'static str, text: &'static str) -> Self {
        Self::of(Code::Source { path, text })
    }

    /// A module of this cubin or fatbin, usually a `static` with `include_bytes!`.
    pub const fn from_cubin(bytes: &'static [u8]) -> Self {
        Self::of(Code::Binary(bytes))
    }

    /// What `embed_ptx!` expands to.
    #[doc(hidden)]
    pub const fn from_builds(name: &'static str, builds: &'static [PtxBuild]) -> Self {
        Self::of(Code::Builds { name, builds })
    }

    const fn of(code: Code) -> Self {
        Self {
            code,
            options: Options::new(),
            loaded: Mutex::new(Vec::new()),
        }
    }

    /// Adds a folder in which CUDA source finds headers, as nvcc's `-I` does.
    ///
    /// ```
    /// use std::sync::LazyLock;
    /// use tokenspeed_kernel::cuda::Module;
    ///
    /// static MODULE: LazyLock<Module> = LazyLock::new(|| {
    ///     Module::from_file("kernels/scan.cu")
    ///         .include_path("third_party/include")
    ///         .define("THREADS", 256)
    /// });
    /// ```
    #[must_use]
    pub fn include_path(mut self, folder: impl Into<PathBuf>) -> Self {
        self.options.include_paths.push(folder.into());
        self.loaded = Mutex::default();
        self
    }

    /// Defines a macro for CUDA source, as nvcc's `-D` does.
    #[must_use]
    pub fn define(mut self, name: &str, value: impl Display) -> Self {
        self.options.defines.insert(name.into(), value.to_string());
        self.loaded = Mutex::default();
        self
    }

    /// The PTX that is loaded on sm_90 and later.
    #[doc(hidden)]
    pub fn for_sm_90(ptx: &str) -> String {
        if !ptx.contains("// sm_90:") {
            return ptx.into();
        }
        let mut raised = ptx.replace("// sm_90:", "");
        for earlier in [".target sm_80", ".target sm_86", ".target sm_89"] {
            raised = raised.replacen(earlier, ".target sm_90", 1);
        }
        raised
    }

    /// The `extern "C"` kernel `name`, in the context of `stream`.
    pub fn function(&self, stream: &CudaStream, name: &str) -> Result<Function> {
        self.function_of(stream.context(), name, Variant::new())
    }

    /// The kernel `name` of CUDA source that is compiled with these further defines.
    ///
    /// Each set of defines is compiled once, whatever their order. They replace those of the same name
    /// from [`define`](Self::define).
    ///
    /// ```no_run
    /// # use tokenspeed_kernel::{Device, cuda::Module};
    /// static MODULE: Module = Module::from_file("kernels/gemm.cu");
    ///
    /// # let device = Device::cuda(0)?;
    /// let gemm = MODULE.function_with(device.stream()?, "gemm", &[("BLOCK_M", 64), ("STAGES", 3)])?;
    /// # Ok::<(), tokenspeed_kernel::Error>(())
    /// ```
    pub fn function_with(
        &self,
        stream: &CudaStream,
        name: &str,
        defines: &[(&str, impl Display)],
    ) -> Result<Function> {
        let variant = defines
            .iter()
            .map(|(name, value)| (name.to_string(), value.to_string()))
            .collect();
        self.function_of(stream.context(), name, variant)
    }

    fn function_of(
        &self,
        context: &Arc<CudaContext>,
        name: &str,
        variant: Variant,
    ) -> Result<Function> {
        let mut all_loaded = lock(&self.loaded);
        let known = all_loaded.iter().position(|loaded| {
            loaded.context.cu_ctx() == context.cu_ctx() && loaded.variant == variant
        });
        let index = match known {
            Some(index) => index,
            None => {
                all_loaded.push(self.load(context, variant)?);
                all_loaded.len() - 1
            }
        };

        let loaded = &mut all_loaded[index];
        if let Some((_, function)) = loaded.functions.iter().find(|(known, _)| known == name) {
            return Ok(*function);
        }
        let function =
            Function::look_up(context, loaded.handle as sys::CUmodule, name, loaded.arch)?;
        loaded.functions.push((name.to_owned(), function));
        Ok(function)
    }

    fn load(&self, context: &Arc<CudaContext>, variant: Variant) -> Result<Loaded> {
        context.bind_to_thread()?;
        let _relaxed = RelaxedCapture::enter();
        let (major, minor) = context.compute_capability()?;
        let image = self.image((10 * major + minor) as u32, &variant)?;

        let mut handle = ptr::null_mut();
        // SAFETY: an image is machine code of checked length or NUL-terminated text, and outlives the call.
        let status = unsafe { sys::cuModuleLoadData(&mut handle, image.bytes.as_ptr().cast()) };
        if status == sys::CUresult::CUDA_ERROR_NO_BINARY_FOR_GPU && self.is_binary() {
            return Err(Error::unsupported(format!(
                "{} has no code for this card, which is sm_{major}{minor}",
                self.name()
            )));
        }
        check("cuModuleLoadData", status)?;
        Ok(Loaded {
            context: context.clone(),
            variant,
            handle: handle as usize,
            arch: image.arch,
            functions: Vec::new(),
        })
    }

    /// What the driver loads on a card of compute capability `card_arch`.
    fn image(&self, card_arch: u32, variant: &Variant) -> Result<Image> {
        let name = self.name();
        let mut options = self.options.clone();
        options.defines.extend(variant.clone());
        if !self.is_source() && options != Options::new() {
            return Err(Error::invalid(format!(
                "{name} is already compiled, so it takes no defines or include paths"
            )));
        }

        match self.code {
            Code::Ptx(ptx) if card_arch >= 90 => Image::from_ptx(&Self::for_sm_90(ptx)),
            Code::Ptx(ptx) => Image::from_ptx(ptx),
            Code::Builds { name, builds } => Image::from_ptx(&best_ptx(name, builds, card_arch)?),
            Code::Binary(bytes) => Image::from_binary(&name, bytes.into(), card_arch),
            _ if self.is_source() => Ok(Image {
                bytes: source::compile_cached_with(
                    self.path(),
                    &self.source_text()?,
                    card_arch,
                    &options,
                )?,
                arch: card_arch,
            }),
            _ if self.is_binary() => {
                let bytes = fs::read(self.path()).map_err(|error| Error::io(self.path(), error))?;
                Image::from_binary(&name, bytes, card_arch)
            }
            _ => Image::from_ptx_file(&name, &source::read(self.path())?),
        }
    }

    /// Compiles the module's CUDA source followed by `assertions`, for the errors alone. It needs no GPU.
    pub(crate) fn check_source(&self, assertions: &str) -> Result<()> {
        if !self.is_source() {
            return Err(Error::invalid(format!(
                "{} is not CUDA source",
                self.name()
            )));
        }
        let text = format!("{}\n{assertions}", self.source_text()?);
        source::check(self.path(), &text, &self.options)
    }

    fn source_text(&self) -> Result<Cow<'static, str>> {
        match self.code {
            Code::Source { text, .. } => Ok(text.into()),
            _ => Ok(source::read(self.path())?.into()),
        }
    }

    /// Empty for code that has no path.
    fn path(&self) -> &Path {
        match &self.code {
            Code::Source { path, .. } | Code::File(path) => Path::new(path),
            Code::OwnedFile(path) => path,
            Code::Ptx(_) | Code::Builds { .. } | Code::Binary(_) => Path::new(""),
        }
    }

    /// What errors call it.
    fn name(&self) -> String {
        match self.code {
            Code::Ptx(_) => "the embedded PTX".into(),
            Code::Builds { name, .. } => format!("the module {name}"),
            Code::Binary(_) => "the embedded binary".into(),
            _ => self.path().display().to_string(),
        }
    }

    fn is_source(&self) -> bool {
        match self.code {
            Code::Source { .. } => true,
            Code::File(_) | Code::OwnedFile(_) => !self.has_extension("ptx") && !self.is_binary(),
            Code::Ptx(_) | Code::Builds { .. } | Code::Binary(_) => false,
        }
    }

    fn is_binary(&self) -> bool {
        matches!(self.code, Code::Binary(_))
            || self.has_extension("cubin")
            || self.has_extension("fatbin")
    }

    fn has_extension(&self, extension: &str) -> bool {
        self.path().extension().is_some_and(|own| own == extension)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cuda::embed_ptx;

    fn arch_on(module: &Module, card_arch: u32) -> u32 {
        module.image(card_arch, &Variant::new()).unwrap().arch
    }

    fn error_of(module: Module) -> String {
        module.image(90, &Variant::new()).err().unwrap().to_string()
    }

    #[test]
    fn code_knows_the_target_that_it_was_compiled_for() {
        assert_eq!(arch_on(&embed_ptx!("rmsnorm", sm_80, sm_90), 89), 80);
        assert_eq!(arch_on(&embed_ptx!("rmsnorm", sm_80, sm_90), 100), 90);
        assert_eq!(arch_on(&embed_ptx!("rmsnorm", sm_80), 90), 80);

        let patched = Module::new(".target sm_80\n// sm_90: griddepcontrol.wait;");
        assert_eq!(arch_on(&patched, 89), 80);
        assert_eq!(arch_on(&patched, 90), 90);
    }

    #[test]
    fn a_compiled_file_is_checked_by_its_extension() {
        let folder = tempfile::tempdir().unwrap();
        for (name, contents, expected) in [
            ("k.ptx", "", "k.ptx is not PTX"),
            ("k.cubin", "\x7fELF", "k.cubin is truncated"),
            (
                "k.fatbin",
                "text",
                "k.fatbin is neither a cubin nor a fatbin",
            ),
        ] {
            let path = folder.path().join(name);
            fs::write(&path, contents).unwrap();
            let error = error_of(Module::from_path(path));
            assert!(error.contains(expected), "{error}");
        }
    }

    #[test]
    fn compiled_code_takes_no_defines() {
        assert_eq!(
            error_of(Module::from_file("k.cubin").define("TILE", 64)),
            "k.cubin is already compiled, so it takes no defines or include paths"
        );
    }
}
