//! The GPUs that a profile describes.

use serde_json::Value;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Card {
    pub name: Option<String>,
    /// As results give it, such as `nvidia:9.0`.
    pub platform: Option<String>,
    /// What its memory bus can carry.
    pub bus_gb_s: Option<u64>,
}

/// From the second element of a tree: devices by kind, then by ordinal.
pub fn of_tree(devices: &Value) -> Vec<Card> {
    let mut cards = Vec::new();
    for (kind, vendor) in [("CUDA", "nvidia"), ("HIP", "amd")] {
        for device in devices[kind]
            .as_object()
            .into_iter()
            .flat_map(|it| it.values())
        {
            let arch = match &device["arch"] {
                Value::String(arch) => Some(arch.clone()),
                arch => arch.as_u64().map(|arch| arch.to_string()),
            };
            let platform = arch.map(|arch| match arch.parse::<u64>() {
                Ok(number) => format!("{vendor}:{}.{}", number / 10, number % 10),
                Err(_) => format!("{vendor}:{arch}"),
            });
            cards.push(Card {
                name: device["name"].as_str().map(String::from),
                platform,
                bus_gb_s: bus_gb_s(device).filter(|&rate| rate > 0),
            });
        }
    }
    cards
}

fn bus_gb_s(device: &Value) -> Option<u64> {
    let clock_khz = device["memory_clock_rate"].as_f64()?;
    let bytes = device["bus_width"].as_f64()? / 8.0;
    // The bus transfers on both edges of its clock.
    Some((2.0 * clock_khz * bytes / 1e6) as u64)
}

/// From the top-level keys of a trace. torch.profiler lists every GPU of the host, so they say
/// where the work ran only if they are all alike.
pub fn of_trace(header: &Value) -> Vec<Card> {
    let devices = header["deviceProperties"].as_array().into_iter().flatten();
    let mut names = Vec::from_iter(devices.filter_map(|device| device["name"].as_str()));
    names.dedup();
    let [name] = names[..] else {
        return Vec::new();
    };
    vec![Card {
        name: Some(name.into()),
        platform: None,
        bus_gb_s: None,
    }]
}
