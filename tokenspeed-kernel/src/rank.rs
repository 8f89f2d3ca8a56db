//! This process's place in a job that `torchrun`, `mpirun` or `srun` started.

/// The variables for the rank, the size and the rank on this host. Inner launchers come first:
/// `torchrun` under `srun` inherits Slurm's.
const LAUNCHERS: [[&str; 3]; 4] = [
    ["RANK", "WORLD_SIZE", "LOCAL_RANK"],
    [
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
    ],
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"],
    ["SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"],
];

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
    /// The rank that the launcher's variables give; `None` outside a job.
    pub fn from_env() -> Option<Self> {
        let number = |name| std::env::var(name).ok()?.trim().parse().ok();
        let rank = |[index, size, local]: [_; 3]| {
            Some(Self {
                index: number(index)?,
                size: number(size)?,
                local: number(local),
            })
        };
        LAUNCHERS
            .into_iter()
            .filter_map(rank)
            .find(|rank| rank.index < rank.size)
    }
}
