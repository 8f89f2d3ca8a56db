//! This process's place in a job that `torchrun`, `mpirun` or `srun` started.

/// A launcher's variables for the rank, the size and the rank on this host.
type Launcher = [&'static str; 3];

const TORCHRUN: Launcher = ["RANK", "WORLD_SIZE", "LOCAL_RANK"];
const OPEN_MPI: Launcher = [
    "OMPI_COMM_WORLD_RANK",
    "OMPI_COMM_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_RANK",
];
const PMI: Launcher = ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"];
const SLURM: Launcher = ["SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"];

/// Slurm gives higher ids to the steps of `sbatch`'s script and `salloc`'s shell.
const LAST_SRUN_STEP: usize = 0xffff_fff0;

/// One process of a launched job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rank {
    /// Its number in the job, from 0.
    pub index: usize,
    /// The number of processes in the job.
    pub size: usize,
    /// Its number on this host, if the launcher tells.
    pub local: Option<usize>,
}

impl Rank {
    /// The rank that the launcher's variables give; `None` outside a job. The script of `sbatch`
    /// is no rank until it calls `srun`.
    pub fn from_env() -> Option<Self> {
        Self::from_variables(|name| std::env::var(name).ok()?.trim().parse().ok())
    }

    fn from_variables(number: impl Fn(&str) -> Option<usize>) -> Option<Self> {
        let rank_by = |[index, size, local]: Launcher| {
            let rank = Self {
                index: number(index)?,
                size: number(size)?,
                local: number(local),
            };
            (rank.index < rank.size).then_some(rank)
        };

        // A job's script is task 0 of N, but the other tasks were never started.
        let step = number("SLURM_STEP_ID").or_else(|| number("SLURM_STEPID"));
        let is_under_srun = step.is_some_and(|step| step <= LAST_SRUN_STEP);
        let is_job_script = number("SLURM_JOB_ID").is_some() && !is_under_srun;
        let slurm = rank_by(SLURM).filter(|rank| !(is_job_script && rank.index == 0));

        // Inner launchers come first: `torchrun` under `srun` inherits Slurm's variables.
        let ranks = [rank_by(TORCHRUN), rank_by(OPEN_MPI), rank_by(PMI), slurm];
        let ranks = || ranks.into_iter().flatten();
        let innermost = ranks().next()?;

        // `srun --mpi=pmi2` sets PMI's rank and size, and only Slurm's local rank.
        let local = ranks()
            .filter(|rank| rank.index == innermost.index && rank.size == innermost.size)
            .find_map(|rank| rank.local);
        Some(Self { local, ..innermost })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The index, size and local rank under these variables.
    fn rank(variables: &str) -> Option<(usize, usize, Option<usize>)> {
        let number = |name: &str| {
            let mut pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
            pairs.find(|pair| pair.0 == name)?.1.parse().ok()
        };
        Rank::from_variables(number).map(|rank| (rank.index, rank.size, rank.local))
    }

    #[test]
    fn a_job_script_is_no_rank_until_it_calls_a_launcher() {
        let script = "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_LOCALID=0";
        for (more, expected) in [
            ("", None),
            ("SLURM_STEP_ID=4294967290", None),
            ("SLURM_STEP_ID=0", Some((0, 4, Some(0)))),
            ("SLURM_STEPID=3", Some((0, 4, Some(0)))),
            ("RANK=1 WORLD_SIZE=2 LOCAL_RANK=1", Some((1, 2, Some(1)))),
        ] {
            assert_eq!(rank(&format!("{script} {more}")), expected, "{more}");
        }
    }

    #[test]
    fn the_local_rank_comes_from_any_launcher_that_agrees_on_the_rank() {
        let srun = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=5 SLURM_NTASKS=8 SLURM_LOCALID=1";
        for (inner, expected) in [
            ("PMI_RANK=5 PMI_SIZE=8", (5, 8, Some(1))),
            ("RANK=5 WORLD_SIZE=8", (5, 8, Some(1))),
            ("PMI_RANK=5 PMI_SIZE=8 MPI_LOCALRANKID=2", (5, 8, Some(2))),
            ("RANK=5 WORLD_SIZE=16", (5, 16, None)),
        ] {
            assert_eq!(rank(&format!("{srun} {inner}")), Some(expected), "{inner}");
        }
    }
}
