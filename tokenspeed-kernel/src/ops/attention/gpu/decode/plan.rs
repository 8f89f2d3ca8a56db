//! The warps, clusters and shares of a decode.

use std::str::FromStr;

use crate::{
    CudaScratch, Device, Error, Result,
    launch::{VECTOR_BYTES, WARP_SIZE},
    ops::{
        attention::gpu::shares::Batch,
        clusters::{MAX_CLUSTER_BLOCKS, ResidentClusters},
        launch::numbers_after,
    },
};

// These are the constants of the same names in the kernel's headers.
const CHUNK_KEYS: usize = 16;
const SMALL_ROW_BYTES: usize = 256;
const STAGES: usize = 3;
pub const UNIT_ROWS: usize = 16;

/// `MAX_THREADS` of block.cuh, in warps.
const MAX_WARPS: usize = 8;
const FIRST_ARCH_WITH_CLUSTERS: u32 = 90;
/// A slice is whole warps of the smallest teams.
const SLICE_GRAIN: usize = 64;
/// Of `Inbox` in inbox.cuh.
const INBOX_BYTES_PER_ELEMENT: usize = 8;
/// Up to this length a block's gaps between sequences cost more than small blocks' slow merging.
const SHORT_KEYS: usize = 1024;

// A model of the time, in µs, from timings on Hopper.
/// For each warp of a full multiprocessor to take one step.
const ROUND_US: f64 = 1.0;
const MEMORY_BYTES_PER_US: f64 = 3.5e6;
const CLUSTER_US: f64 = 0.4;
const CLUSTER_US_PER_BLOCK: f64 = 0.03;
/// Storing partials, finding the last block, and merging there.
const SPLIT_US: f64 = 1.7;
const SPLIT_US_PER_ELEMENT: f64 = 7e-5;
const SECOND_KERNEL_US: f64 = 4.0;

/// All of a call that decides its plan.
#[derive(Clone, Copy)]
pub struct Work {
    pub batch: Batch,
    pub kv_heads: usize,
    /// Of one kv head.
    pub rows: usize,
    pub dim: usize,
    /// Of one key and its value.
    pub row_bytes: usize,
}

impl Work {
    pub fn units_per_kv_head(&self) -> usize {
        self.rows.div_ceil(UNIT_ROWS)
    }

    /// Of one sequence.
    pub fn units(&self) -> usize {
        self.kv_heads * self.units_per_kv_head()
    }

    /// `STEP_KEYS` of decode.cu.
    fn step_keys(&self) -> usize {
        if self.row_bytes <= SMALL_ROW_BYTES {
            2 * CHUNK_KEYS
        } else {
            CHUNK_KEYS
        }
    }

    fn ring_bytes(&self) -> usize {
        STAGES * self.step_keys() * self.row_bytes
    }

    /// Those that a multiprocessor has registers for: `MIN_BLOCKS` of decode.cu.
    fn resident_warps(&self) -> usize {
        if self.row_bytes < SMALL_ROW_BYTES {
            2 * MAX_WARPS
        } else {
            MAX_WARPS
        }
    }
}

pub struct Card {
    shared_bytes: usize,
    /// As in `ResidentClusters`, with zeros if there are no clusters.
    resident_clusters: [usize; MAX_CLUSTER_BLOCKS],
}

impl Card {
    pub fn of(device: &Device, may_have_clusters: bool) -> Result<Self> {
        let info = device.info();
        let mut resident_clusters = [0; MAX_CLUSTER_BLOCKS];
        resident_clusters[0] = info.processors;
        if may_have_clusters && info.arch >= FIRST_ARCH_WITH_CLUSTERS {
            resident_clusters = ResidentClusters::of(device)?.0;
        }
        Ok(Self {
            shared_bytes: info.shared_bytes,
            resident_clusters,
        })
    }

    fn processors(&self) -> usize {
        self.resident_clusters[0]
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Config {
    warps: usize,
    /// What splitting aims at.
    blocks_per_processor: usize,
    cluster_blocks: usize,
    must_merge_apart: bool,
}

impl Config {
    fn new(warps: usize, blocks_per_processor: usize, cluster_blocks: usize) -> Self {
        Self {
            warps,
            blocks_per_processor,
            cluster_blocks,
            must_merge_apart: false,
        }
    }
}

impl FromStr for Config {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        if name.contains('c') {
            let [warps, blocks, cluster_blocks] = numbers_after(["w", "b", "c"], name)?;
            return Ok(Self::new(warps, blocks, cluster_blocks));
        }
        let grid = name.trim_end_matches('m');
        let [warps, blocks] = numbers_after(["w", "b"], grid)?;
        Ok(Self {
            must_merge_apart: grid != name,
            ..Self::new(warps, blocks, 1)
        })
    }
}

#[derive(Clone, Copy)]
pub struct Plan {
    work: Work,
    config: Config,
    /// With its shares.
    pub batch: Batch,
}

impl Plan {
    pub fn new(work: Work, config: Config, card: &Card) -> Result<Self> {
        let resident = card.resident_clusters.get(config.cluster_blocks - 1);
        let resident = resident.map_or(0, |clusters| clusters * config.blocks_per_processor);
        if resident == 0 || config.warps > MAX_WARPS {
            return Err(Error::unsupported("has no such block or cluster here"));
        }
        let clusters = resident.min(CudaScratch::COUNTERS / config.cluster_blocks);
        let cluster_warps = config.warps * config.cluster_blocks;
        let batch = work
            .batch
            .divided(clusters / work.units(), cluster_warps * work.step_keys());
        let mut plan = Self {
            work,
            config,
            batch,
        };

        let saved_share = 1.0 - f64::from(batch.sequences) / f64::from(batch.shares);
        let rounds_to_gain = plan.split_us() / (saved_share * ROUND_US);
        plan.batch = batch.split_from((rounds_to_gain * cluster_warps as f64) as usize);
        Ok(plan)
    }

    pub fn choose(work: Work, card: &Card) -> Result<Self> {
        let rings = (card.shared_bytes / work.ring_bytes()).clamp(1, work.resident_warps());
        let all_units = work.batch.sequences as usize * work.units();
        if all_units > card.processors() {
            let warps = warps_of_small_blocks(&work, rings, card);
            return Self::new(work, Config::new(warps, rings / warps, 1), card);
        }

        let fits = |blocks: &usize| card.resident_clusters[blocks - 1] >= all_units;
        let with_cluster =
            |blocks| Self::new(work, Config::new(rings.min(MAX_WARPS), 1, blocks), card);
        let mut fastest = with_cluster(1)?;
        for blocks in (2..=MAX_CLUSTER_BLOCKS).filter(fits) {
            let plan = with_cluster(blocks)?;
            if plan.shared_bytes() <= card.shared_bytes && plan.time_us() < fastest.time_us() {
                fastest = plan;
            }
        }
        Ok(fastest)
    }

    pub fn threads(&self) -> usize {
        self.config.warps * WARP_SIZE
    }

    pub fn cluster_blocks(&self) -> usize {
        self.config.cluster_blocks
    }

    pub fn cluster_warps(&self) -> usize {
        self.config.warps * self.config.cluster_blocks
    }

    /// Of a unit's elements, that each block of a cluster finishes.
    pub fn slice(&self) -> usize {
        let elements = self.work.rows.min(UNIT_ROWS) * self.work.dim;
        let even_share = elements.div_ceil(self.cluster_blocks());
        even_share.next_multiple_of(SLICE_GRAIN)
    }

    pub fn shared_bytes(&self) -> usize {
        let inbox = match self.cluster_blocks() {
            1 => 0,
            blocks => VECTOR_BYTES + blocks * self.slice() * INBOX_BYTES_PER_ELEMENT,
        };
        self.config.warps * self.work.ring_bytes() + inbox
    }

    /// Whether a second kernel merges the splits.
    pub fn merges_apart(&self) -> bool {
        self.config.must_merge_apart || self.last_block_us() > SECOND_KERNEL_US
    }

    fn last_block_us(&self) -> f64 {
        let elements = self.batch.splits_if_even() * self.slice();
        SPLIT_US + SPLIT_US_PER_ELEMENT * elements as f64
    }

    fn split_us(&self) -> f64 {
        self.last_block_us().min(SECOND_KERNEL_US)
    }

    /// For full sequences, without what all plans have alike.
    fn time_us(&self) -> f64 {
        let batch = self.batch;
        let sequences = batch.sequences as usize;
        let steps = batch.max_keys().div_ceil(self.work.step_keys());
        let is_split = sequences * steps >= batch.least_steps_to_split as usize;
        let splits = if is_split { batch.splits_if_even() } else { 1 };

        let blocks = self.cluster_blocks();
        let rounds = steps as f64 / (splits * self.cluster_warps()) as f64;
        let bytes = sequences * self.work.kv_heads * batch.max_keys() * self.work.row_bytes;
        let limits = [rounds * ROUND_US, bytes as f64 / MEMORY_BYTES_PER_US];
        let mut time = limits.iter().map(|us| us.powi(4)).sum::<f64>().powf(0.25);
        if blocks > 1 {
            time += CLUSTER_US + CLUSTER_US_PER_BLOCK * blocks as f64;
        }
        if splits > 1 {
            time += self.split_us();
        }
        time
    }
}

/// With two blocks on a multiprocessor, one covers the other's gaps between sequences. Short sequences
/// get still smaller blocks, if each can then have its own.
fn warps_of_small_blocks(work: &Work, rings: usize, card: &Card) -> usize {
    let all_units = work.batch.sequences as usize * work.units();
    let of_two = (rings / 2).max(1);
    let has_a_block_each = |warps: &usize| all_units <= rings / warps * card.processors();
    if work.batch.max_keys() > SHORT_KEYS {
        return of_two;
    }
    (1..=of_two).rfind(has_a_block_each).unwrap_or(of_two)
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOPPER: Card = Card {
        shared_bytes: 232_448,
        resident_clusters: [132, 66, 39, 30, 22, 17, 15, 15],
    };
    const ADA: Card = Card {
        shared_bytes: 101_376,
        resident_clusters: [128, 0, 0, 0, 0, 0, 0, 0],
    };

    fn chosen(card: &Card, [sequences, keys]: [u32; 2], [rows, kv_heads, dim]: [usize; 3]) -> Plan {
        let batch = Batch {
            sequences,
            max_len: keys,
            window: u32::MAX,
            ..Batch::default()
        };
        let work = Work {
            batch,
            kv_heads,
            rows,
            dim,
            row_bytes: 4 * dim,
        };
        Plan::choose(work, card).unwrap()
    }

    #[test]
    fn a_short_sequence_is_one_cluster_and_a_long_one_fills_the_card() {
        let short = chosen(&HOPPER, [1, 1024], [4, 8, 128]);
        assert!(short.cluster_blocks() >= 4);
        assert!(short.batch.shares == 1 || short.batch.least_steps_to_split > 1024 / 16);

        let long = chosen(&HOPPER, [1, 65536], [8, 1, 128]);
        assert!(long.batch.shares as usize * long.cluster_blocks() >= 110);
        assert!(!long.merges_apart());
        assert!(chosen(&ADA, [1, 65536], [8, 1, 128]).merges_apart());
    }

    #[test]
    fn every_plan_fits_the_card_and_its_counters() {
        for card in [HOPPER, ADA] {
            for sequences in [1, 7, 64, 3000] {
                for heads in [[1, 1, 64], [16, 2, 256], [40, 8, 128], [16, 1, 64]] {
                    for keys in [1, 900, 1 << 20] {
                        let plan = chosen(&card, [sequences, keys], heads);
                        let blocks = plan.work.units() * plan.cluster_blocks();
                        assert!(plan.shared_bytes() <= card.shared_bytes);
                        assert!(blocks * plan.batch.shares as usize <= CudaScratch::COUNTERS);
                    }
                }
            }
        }
    }
}
