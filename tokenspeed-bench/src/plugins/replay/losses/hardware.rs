//! What a profile says of its hardware, and whether results can be from the same.

use std::ops::RangeInclusive;

use crate::{
    Environment, Roofline,
    files::profile::{Card, Clock, Profile},
};

/// The share of its bus's rate at which a card reads memory, with room for error correction.
const BUS_EFFICIENCY: RangeInclusive<f64> = 0.7..=1.02;

#[derive(PartialEq, Eq, Hash)]
pub struct Hardware {
    has_host_time: bool,
    has_gpu_time: bool,
    /// Those that the profiles describe.
    cards: Vec<Card>,
}

impl Hardware {
    pub fn of(profiles: &[&Profile]) -> Self {
        let is_other_than = |clock| profiles.iter().any(|profile| profile.clock != clock);
        let mut cards = Vec::from_iter(profiles.iter().flat_map(|it| it.cards.iter().cloned()));
        cards.sort();
        cards.dedup();
        Self {
            has_host_time: is_other_than(Clock::Gpu),
            has_gpu_time: is_other_than(Clock::Host),
            cards,
        }
    }

    pub fn is_gpu(&self) -> bool {
        self.has_gpu_time
    }

    /// Such as `the host`, `NVIDIA H200` or `a GPU of nvidia:9.0`.
    pub fn name(&self) -> String {
        let mut names = Vec::new();
        if self.has_host_time {
            names.push("the host".to_owned());
        }
        if self.has_gpu_time && self.cards.is_empty() {
            names.push("a GPU".to_owned());
        }
        for card in &self.cards {
            names.push(match (&card.name, &card.platform) {
                (Some(name), _) => name.clone(),
                (None, Some(platform)) => format!("a GPU of {platform}"),
                (None, None) => "a GPU".to_owned(),
            });
        }
        names.join(" and ")
    }

    /// False if the profiles say that any of their work ran elsewhere.
    pub fn may_be(&self, environment: &Environment) -> bool {
        if environment.is_cpu() {
            return !self.has_gpu_time;
        }
        let may_be_card = |card: &Card| match (&card.name, &environment.device) {
            (Some(name), Some(device)) => name == device,
            _ => card.platform.iter().all(|it| *it == environment.platform),
        };
        !self.has_host_time && self.cards.iter().all(may_be_card)
    }

    /// The rate of a card's memory bus in GB/s, if the measured ceiling cannot be that card's.
    /// Proton's trees and our first ones name no card, and this tells an H100 from an H200.
    pub fn unfitting_bus(&self, roofline: Roofline) -> Option<u64> {
        let mut buses = self.cards.iter().filter_map(|card| card.bus_gb_s);
        buses.find(|&bus| !BUS_EFFICIENCY.contains(&(roofline.peak_gb_s / bus as f64)))
    }
}
