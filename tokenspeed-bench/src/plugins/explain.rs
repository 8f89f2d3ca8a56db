//! `explain`: which kernel selection picks, and why.

use tokenspeed_kernel::selection;

use super::{device, plan};
use crate::{App, Error, Result, table::Table, terminal};

#[derive(clap::Args)]
struct Flags {
    #[command(flatten)]
    problems: plan::Flags,
    #[command(flatten)]
    device: device::Flags,
}

/// Adds the command `explain`.
pub fn explain(app: &mut App) {
    app.add_command(
        "explain",
        "Show which kernel selection picks for each shape, and why the others lose",
        run,
    );
}

fn run(flags: Flags) -> Result<()> {
    let device = flags.device.query(None)?;
    let problems = plan::problems(flags.problems, &device)?;
    if problems.is_empty() {
        return Err(Error::failure("nothing matches: no op has that dtype"));
    }
    for (op, problem) in problems {
        let explanation = selection::explain(op, &device, &problem)?;
        let mut table = Table::new(&["Kernel", "Oracle", "Priority", "Outcome"]);
        for (place, candidate) in explanation.candidates.iter().enumerate() {
            let outcome = if place == 0 {
                "SELECTED"
            } else {
                candidate.loses_by(&explanation.candidates[0])
            };
            let config = candidate
                .config
                .map(|config| format!("@{config}"))
                .unwrap_or_default();
            table.push([
                format!(
                    "{}{config}{}",
                    candidate.kernel.name(),
                    if candidate.is_tuned { " (tuned)" } else { "" }
                ),
                candidate.oracle.to_string(),
                candidate.kernel.priority().to_string(),
                outcome.into(),
            ]);
        }
        for (kernel, reason) in explanation.rejected {
            table.push([
                kernel.name().into(),
                "-".into(),
                kernel.priority().to_string(),
                reason,
            ]);
        }
        let forced = explanation
            .overridden_by
            .map(|source| format!(", with {source}"))
            .unwrap_or_default();
        terminal::print(format_args!(
            "{} in {} at {} on {}{forced}\n{}",
            op.name(),
            problem.dtype,
            problem.shape,
            device.id,
            table.text()
        ))?;
    }
    Ok(())
}
