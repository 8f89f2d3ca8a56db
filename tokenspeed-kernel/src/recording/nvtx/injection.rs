//! NVTX 3's side of the handshake with a tool.
//!
//! NVTX has no library of its own: a tool names its library in `NVTX_INJECTION64_PATH`, and fills
//! in tables of functions. Speaking that protocol works with any CUDA version, or none.

use std::{
    ffi::{c_char, c_void},
    ptr,
    sync::{
        Mutex, OnceLock,
        atomic::{AtomicUsize, Ordering},
    },
};

use smallvec::SmallVec;

use crate::{
    Error, Result,
    cuda::Library,
    loader,
    recording::core::{settings::path_setting, warning::warn},
    sync::lock,
};

const VERSION: u32 = 3;
/// The highest callback of each module, from 1: core, CUDA, OpenCL, CUDA runtime, core 2, sync.
const MODULE_SIZES: [usize; 6] = [15, 8, 14, 6, 15, 6];
const CORE2: usize = 4;
const DOMAIN_RANGE_PUSH: usize = 4;
const DOMAIN_RANGE_POP: usize = 5;
const DOMAIN_NAME_CATEGORY: usize = 8;
const DOMAIN_CREATE: usize = 12;

/// The slots that the tool writes its functions to, by module and callback.
static SLOTS: [[AtomicUsize; 16]; 6] = [const { [const { AtomicUsize::new(0) }; 16] }; 6];

/// `nvtxEventAttributes_v2`.
#[repr(C)]
struct Attributes {
    version: u16,
    size: u16,
    category: u32,
    color_type: i32,
    argb: u32,
    payload: [u64; 2],
    message_type: i32,
    message: *const c_char,
}

pub struct Tool {
    domain: usize,
    push: unsafe extern "C" fn(usize, *const Attributes) -> i32,
    pop: unsafe extern "C" fn(usize) -> i32,
    name_category: Option<unsafe extern "C" fn(usize, u32, *const c_char)>,
    /// A category's number is its position plus 1.
    categories: Mutex<Vec<String>>,
}

/// The tool that is watching this process, if any.
pub fn tool() -> Option<&'static Tool> {
    static TOOL: OnceLock<Option<Tool>> = OnceLock::new();
    let attach = || {
        let path = path_setting("NVTX_INJECTION64_PATH")?;
        loader::stay_loaded();
        Tool::attach(&path)
            .map_err(|error| warn(format_args!("NVTX is off: NVTX_INJECTION64_PATH: {error}")))
            .ok()
    };
    TOOL.get_or_init(attach).as_ref()
}

impl Tool {
    fn attach(path: &std::path::Path) -> Result<Self> {
        type Initialize = unsafe extern "C" fn(extern "C" fn(u32) -> *const c_void) -> i32;
        let refused = || Error::Unavailable(format!("{} does not take ranges", path.display()));
        // SAFETY: the signatures are those of nvtxTypes.h, and an empty slot reads as `None`.
        unsafe {
            if Library::open(path)?.function::<Initialize>("InitializeInjectionNvtx2")?(
                export_table,
            ) == 0
            {
                return Err(refused());
            }
            let create: unsafe extern "C" fn(*const c_char) -> usize =
                slot(DOMAIN_CREATE).ok_or_else(refused)?;
            Ok(Self {
                domain: create(c"tokenspeed".as_ptr()),
                push: slot(DOMAIN_RANGE_PUSH).ok_or_else(refused)?,
                pop: slot(DOMAIN_RANGE_POP).ok_or_else(refused)?,
                name_category: slot(DOMAIN_NAME_CATEGORY),
                categories: Mutex::default(),
            })
        }
    }

    pub fn push(&self, name: &str, argb: u32, category: Option<&str>) {
        let (name, is_argb, is_ascii) = (terminated(name), 1, 1);
        let attributes = Attributes {
            version: VERSION as u16,
            size: size_of::<Attributes>() as u16,
            category: category.map_or(0, |category| self.category_number(category)),
            color_type: is_argb,
            argb,
            payload: [0; 2],
            message_type: is_ascii,
            message: name.as_ptr().cast(),
        };
        // SAFETY: the attributes and the name outlive the call.
        unsafe { (self.push)(self.domain, &attributes) };
    }

    pub fn pop(&self) {
        // SAFETY: the domain is the tool's own.
        unsafe { (self.pop)(self.domain) };
    }

    fn category_number(&self, name: &str) -> u32 {
        let mut categories = lock(&self.categories);
        let index = categories
            .iter()
            .position(|known| known == name)
            .unwrap_or_else(|| {
                categories.push(name.into());
                // SAFETY: the name outlives the call.
                self.name_category.inspect(|tell| unsafe {
                    tell(
                        self.domain,
                        categories.len() as u32,
                        terminated(name).as_ptr().cast(),
                    )
                });
                categories.len() - 1
            });
        index as u32 + 1
    }
}

fn terminated(text: &str) -> SmallVec<[u8; 128]> {
    text.bytes().filter(|&byte| byte != 0).chain([0]).collect()
}

/// # Safety
/// `F` must be the function pointer type of that callback.
unsafe fn slot<F: Copy>(callback: usize) -> Option<F> {
    let address = SLOTS[CORE2][callback].load(Ordering::Acquire);
    // SAFETY: the caller vouches for the type.
    (address != 0).then(|| unsafe { std::mem::transmute_copy(&address) })
}

extern "C" fn export_table(id: u32) -> *const c_void {
    #[repr(C)]
    struct Callbacks(
        usize,
        unsafe extern "C" fn(u32, *mut *const usize, *mut u32) -> i32,
    );
    #[repr(C)]
    struct VersionInfo(usize, u32, u32, extern "C" fn(u32));
    extern "C" fn ignore_tool_version(_: u32) {}
    static CALLBACKS: Callbacks = Callbacks(size_of::<Callbacks>(), module_table);
    static VERSION_INFO: VersionInfo =
        VersionInfo(size_of::<VersionInfo>(), VERSION, 0, ignore_tool_version);
    match id {
        1 => (&raw const CALLBACKS).cast(),
        3 => (&raw const VERSION_INFO).cast(),
        _ => ptr::null(),
    }
}

/// A module's table holds the address of each slot, between two nulls.
unsafe extern "C" fn module_table(module: u32, table: *mut *const usize, size: *mut u32) -> i32 {
    static TABLES: OnceLock<[[usize; 17]; 6]> = OnceLock::new();
    let address = |module: usize, callback| match (1..=MODULE_SIZES[module]).contains(&callback) {
        true => SLOTS[module][callback].as_ptr() as usize,
        false => 0,
    };
    let tables = TABLES.get_or_init(|| {
        std::array::from_fn(|module| std::array::from_fn(|callback| address(module, callback)))
    });
    let module = (module as usize).wrapping_sub(1);
    let Some(addresses) = tables.get(module) else {
        return 0;
    };
    // SAFETY: the tool passes pointers that are valid or null.
    unsafe {
        table
            .as_mut()
            .into_iter()
            .for_each(|table| *table = addresses.as_ptr());
        size.as_mut()
            .into_iter()
            .for_each(|size| *size = MODULE_SIZES[module] as u32 + 1);
    }
    1
}
