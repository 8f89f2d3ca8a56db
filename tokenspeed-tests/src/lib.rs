//! Compiles the Rust snippets of the manual as doctests. It is also a shared library for tests to load.

mod plugin;

macro_rules! pages {
    ($($name:ident: $path:literal,)*) => {$(
        #[cfg(doctest)]
        #[doc = include_str!(concat!("../../", $path))]
        mod $name {}
    )*};
}

pages! {
    readme: "README.md",
    kernels: "docs/kernels.md",
    tensors: "docs/tensors.md",
    declaring_ops: "docs/declaring-ops.md",
    cuda: "docs/cuda.md",
    ops: "docs/ops.md",
    attention: "docs/attention.md",
    experts: "docs/experts.md",
    sampling: "docs/sampling.md",
    step: "docs/step.md",
    megakernels: "docs/megakernels.md",
    plugins: "docs/plugins.md",
    profiling: "docs/profiling.md",
    servers: "docs/servers.md",
}
