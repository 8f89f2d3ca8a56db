//! Compiling one target with NVRTC, and checking the result with `ptxas`.

use std::{fs, process::Command};

use anyhow::{Result, ensure};
use tokenspeed_kernel::cuda::{Module, source::read};

use super::target::Target;
use crate::toolchain::Toolchain;

/// The text of the target's output, with its header.
pub fn to_ptx(toolchain: &Toolchain, target: &Target) -> Result<String> {
    let source = std::path::absolute(&target.source)?;
    let mut options = target.options.clone();
    options.extend(source.parent().map(|own| format!("-I{}", own.display())));
    for folder in &toolchain.includes {
        options.push(format!("-I{}", folder.display()));
    }
    let ptx = toolchain
        .compiler
        .compile(&read(&source)?, &source.to_string_lossy(), &options)?;
    Ok(format!("{}{}", target.header, compact(&ptx)))
}

/// Fails if `ptxas` rejects the PTX, and otherwise reports what each kernel uses.
pub fn assemble(toolchain: &Toolchain, target: &Target, ptx: &str) -> Result<String> {
    let mut log = run_ptxas(toolchain, target, ptx, &target.arch)?;
    // `Module::new` loads other text on sm_90, if the PTX has instructions behind `// sm_90:`.
    let raised = Module::for_sm_90(ptx);
    if raised != ptx {
        log = run_ptxas(
            toolchain,
            target,
            &raised,
            target.arch.as_str().max("sm_90"),
        )?;
    }
    Ok(resource_report(&log))
}

/// Returns the log of `ptxas -v`.
fn run_ptxas(toolchain: &Toolchain, target: &Target, ptx: &str, arch: &str) -> Result<String> {
    let folder = tempfile::tempdir()?;
    let input = folder.path().join("module.ptx");
    fs::write(&input, ptx)?;
    let assembled = Command::new(&toolchain.ptxas)
        .args(["-v", "-arch", arch, "-o"])
        .arg(input.with_extension("cubin"))
        .arg(&input)
        .output()?;
    let log = String::from_utf8_lossy(&assembled.stderr);
    ensure!(
        assembled.status.success(),
        "ptxas rejects {} for {arch}:\n{log}",
        target.source.display()
    );
    Ok(log.into())
}

/// Drops comments and padding, which are a third of the text, and shortens labels.
fn compact(ptx: &str) -> String {
    let mut compacted = String::new();
    for line in ptx.lines().map(str::trim) {
        let is_comment = line.starts_with("//") && !line.starts_with("// sm_90:");
        if line.is_empty() || is_comment || is_unused_constant(line, ptx) {
            continue;
        }
        // NVRTC numbers calls across all the modules that one process compiles.
        let line = line.split(" // callseq ").next().unwrap_or(line);
        let has_string = line.contains('"');
        let line = if has_string {
            line.to_owned()
        } else {
            line.replace(" \t", " ").replace(", ", ",")
        };
        compacted += &line.replace("$L__BB", "$L");
        compacted.push('\n');
    }
    compacted
}

/// NVRTC emits a variable for each constant in a namespace, under a name that depends on the source's path.
fn is_unused_constant(line: &str, ptx: &str) -> bool {
    let mut words = line.split([' ', '[', ';']);
    if words.next() != Some(".global") {
        return false;
    }
    let name = words.find(|word| word.contains("_INTERNAL_"));
    name.is_some_and(|name| ptx.matches(name).count() == 1)
}

/// One line per kernel, and any remark about speed, from the log of `ptxas -v`.
fn resource_report(log: &str) -> String {
    let mut report = String::new();
    let mut kernel = "";
    let mut stack = "0";
    let mut spilled = "0";
    for line in log.lines() {
        let number_before = |suffix| line.split_once(suffix)?.0.rsplit(' ').next();
        if line.contains("Compiling entry function") {
            kernel = line.split('\'').nth(1).unwrap_or_default();
        } else if let Some(bytes) = number_before(" bytes spill stores") {
            stack = number_before(" bytes stack frame").unwrap_or_default();
            spilled = bytes;
        } else if let Some(registers) =
            number_before(" registers").filter(|_| line.contains("Used"))
        {
            report += &format!(
                "  {kernel:<28} {registers:>3} registers, {stack} bytes of stack, {spilled} bytes spilled\n"
            );
        } else if line.contains("warning") || line.contains("Performance") {
            report += &format!("  {line}\n");
        }
    }
    report
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_text_does_not_depend_on_earlier_compilations() {
        let ptx = "\t{ // callseq 16, 0\n\tcall.uni f, (param0);\n\t} // callseq 16\n";
        assert_eq!(compact(ptx), "{\ncall.uni f,(param0);\n}\n");
    }
}
