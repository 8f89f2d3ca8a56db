//! What `doctor` says about the CUDA version of cudarc's bindings.

use std::{fs, os::unix::fs::symlink};

use crate::{
    build_stand_in,
    support::{Sandbox, finish},
};

/// The line on cudarc, with the sandbox as the only folder of programs and of the driver.
fn bindings_line(sandbox: &Sandbox) -> String {
    let mut doctor = sandbox.command("plain-bench doctor");
    doctor.env("PATH", sandbox.path(""));
    doctor.env("LD_LIBRARY_PATH", sandbox.path(""));
    let report = finish(&mut doctor).expect(0).out;
    let (_, rest) = report.split_once(" cudarc ").unwrap();
    rest.lines().next().unwrap().trim().into()
}

fn install_nvcc(sandbox: &Sandbox, version: &str) {
    let text = format!("Cuda compilation tools, release {version}, V{version}.88");
    let source = format!("#include <stdio.h>\nint main(void) {{ puts(\"{text}\"); }}");
    fs::write(sandbox.path("nvcc.c"), source).unwrap();

    let mut compile = std::process::Command::new("cc");
    compile.args(["nvcc.c", "-o", "nvcc"]);
    finish(compile.current_dir(sandbox.path(""))).expect(0);
}

#[test]
fn a_remedy_is_given_only_when_the_installed_version_differs() {
    const NO_REMEDY: &str = "bindings for CUDA 12.4";

    // The stand-in is a driver for CUDA 12.4.
    let sandbox = Sandbox::new();
    let driver = build_stand_in(&sandbox, "cuda");
    for name in ["libcuda.so", "libcuda.so.1"] {
        symlink(&driver, sandbox.path(name)).unwrap();
    }
    assert_eq!(bindings_line(&sandbox), NO_REMEDY);

    install_nvcc(&sandbox, "12.4");
    assert_eq!(bindings_line(&sandbox), NO_REMEDY);

    install_nvcc(&sandbox, "13.0");
    let line = bindings_line(&sandbox);
    assert!(line.contains("12.4; nvcc is for 13.0"), "{line}");
    assert!(line.ends_with("cuda-version-from-build-system"), "{line}");
}
