//! `list`.

use serde_json::json;
use tokenspeed_kernel::registry;

use crate::{App, Result, files, table::Table, terminal};

#[derive(clap::Args)]
struct Flags {
    /// Print a JSON array
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    device: super::device::Flags,
}

/// Adds the command `list`.
pub fn list(app: &mut App) {
    app.add_command("list", "List the kernels, and why any cannot run here", run);
}

fn run(flags: Flags) -> Result<()> {
    let device = flags.device.query(None)?;
    let kernels = registry()?.kernels().iter().map(|kernel| {
        (
            kernel,
            kernel
                .check_device(&device)
                .err()
                .map(|reason| reason.to_string()),
        )
    });
    if flags.json {
        let describe = |(kernel, reason): (&&tokenspeed_kernel::Kernel, Option<String>)| {
            json!({
                "name": kernel.name(),
                "family": kernel.family(),
                "mode": kernel.mode(),
                "solution": kernel.solution(),
                "crate": kernel.crate_name(),
                "priority": kernel.priority(),
                "tags": kernel.tags(),
                "configs": kernel.configs(),
                "profile_only": kernel.op().is_none(),
                "available": reason.is_none(),
                "reason": reason,
            })
        };
        return files::print_json(&kernels.map(describe).collect::<Vec<_>>());
    }
    let mut table = Table::new(&[
        "Op",
        "Kernel",
        "Solution",
        "Crate",
        "Priority",
        &format!("On {}", device.id),
    ]);
    for (kernel, reason) in kernels {
        let names = [kernel.name(), kernel.solution(), kernel.crate_name()].map(String::from);
        let op = format!("{}.{}", kernel.family(), kernel.mode());
        table.push([op].into_iter().chain(names).chain([
            kernel.priority().to_string(),
            reason.unwrap_or("runs".into()),
        ]));
    }
    terminal::print_exactly(&table.text())
}
