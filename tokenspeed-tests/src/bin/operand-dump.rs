//! Runs each op by selection, and writes its operands before and after, for another library to check.
//!
//! `operand-dump DEVICE FOLDER`. `index.json` lists the cases; `CASE.ROLE.before` and `.after` hold the bytes.

use std::{error::Error, fs, path::Path};

use serde_json::json;
use tokenspeed_bench::Workbench;
use tokenspeed_kernel::{DType, Device, Kernel, Purpose, registry, selection};

fn main() -> Result<(), Box<dyn Error>> {
    let [_, device, folder] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: DEVICE FOLDER".into());
    };
    let (device, folder, mut index) = (
        Device::open(device.parse()?)?,
        Path::new(folder),
        Vec::new(),
    );
    fs::create_dir_all(folder)?;
    for op in registry()?.ops() {
        for &dtype in op.dtypes().iter().filter(|&&dtype| dtype != DType::F32) {
            for shape in op.shapes(Purpose::Verify, dtype, device.info()) {
                let problem = op.problem(dtype, &shape)?;
                let takes_it = |kernel: &Kernel| kernel.check(device.info(), &problem).is_ok();
                if op.cost(&problem)?.bytes > 8e6 || !registry()?.kernels_of(op).any(takes_it) {
                    continue;
                }
                let (specs, mut workbench) = (
                    op.operands(&problem)?,
                    Workbench::new(&device, op, problem.clone(), 1)?,
                );
                for stage in ["before", "after"] {
                    if stage == "after" {
                        selection::dispatch(op, &device, &problem, |kernel, device| {
                            kernel.run_on(device, workbench.operands())
                        })?;
                    }
                    for spec in specs
                        .iter()
                        .filter(|spec| spec.is_output || stage == "before")
                    {
                        let bytes = workbench.operands().get(spec.role)?.to_bytes()?;
                        fs::write(
                            folder.join(format!("{}.{}.{stage}", index.len(), spec.role)),
                            bytes,
                        )?;
                    }
                }
                let operands = specs
                    .iter()
                    .map(|spec| json!({"role": spec.role, "dtype": spec.dtype, "dims": spec.dims}));
                index.push(json!({"op": op.name(), "shape": problem.shape, "operands": Vec::from_iter(operands)}));
            }
        }
    }
    Ok(fs::write(
        folder.join("index.json"),
        serde_json::to_vec(&index)?,
    )?)
}
