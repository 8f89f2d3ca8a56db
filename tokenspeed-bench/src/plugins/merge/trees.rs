//! Adding up profile trees.

use std::{collections::HashMap, path::Path};

use serde_json::Value;

use crate::{
    Result,
    files::{
        self, Input,
        tree::{Frame, IDLE, OVERLAP, START_UP, Tree},
    },
};

pub fn merge(inputs: &[Input], output: &Path) -> Result<()> {
    let mut all = None::<Tree>;
    let mut all_tell_gaps = true;
    for input in inputs {
        let tree = Tree::read(input)?;
        all_tell_gaps &= tree.0.tells_gaps() || tree.0.children.is_empty();
        match &mut all {
            None => all = Some(tree),
            Some(all) => {
                add_frame(&mut all.0, tree.0);
                add_devices(&mut all.1, tree.1);
            }
        }
    }
    let Some(Tree(mut root, devices)) = all else {
        return Ok(());
    };
    // The sum over only some of the files would pass for that of all.
    if !all_tell_gaps {
        remove_metrics(&mut root, &[IDLE, START_UP, OVERLAP]);
    }
    let devices = if devices.is_null() {
        serde_json::json!({})
    } else {
        devices
    };
    files::write_json(output, &Tree(root, devices))
}

fn add_frame(sum: &mut Frame, frame: Frame) {
    for (name, value) in frame.metrics {
        let Some(known) = sum.metrics.get_mut(&name) else {
            sum.metrics.insert(name, value);
            continue;
        };
        let whole = known.as_u64().zip(value.as_u64());
        if let Some(total) = whole.and_then(|(known, value)| known.checked_add(value)) {
            *known = total.into();
        } else if let Some((first, second)) = known.as_f64().zip(value.as_f64()) {
            *known = (first + second).into();
        }
    }

    // One kernel has a frame for each device that it ran on.
    let key = |frame: &Frame| {
        let device = frame
            .metrics
            .get("device_id")
            .filter(|_| frame.children.is_empty());
        (frame.frame.name.clone(), device.map(Value::to_string))
    };
    let mut positions: HashMap<_, _> = sum.children.iter().map(key).zip(0..).collect();
    for child in frame.children {
        let position = *positions.entry(key(&child)).or_insert(sum.children.len());
        match sum.children.get_mut(position) {
            Some(known) => add_frame(known, child),
            None => sum.children.push(child),
        }
    }
}

/// Devices are listed by kind, then by ordinal.
fn add_devices(all: &mut Value, more: Value) {
    match (all, more) {
        (Value::Object(all), Value::Object(more)) => {
            for (key, value) in more {
                add_devices(all.entry(key).or_insert(Value::Null), value);
            }
        }
        (all @ Value::Null, more) => *all = more,
        _ => {}
    }
}

fn remove_metrics(frame: &mut Frame, names: &[&str]) {
    frame
        .metrics
        .retain(|name, _| !names.contains(&name.as_str()));
    for child in &mut frame.children {
        remove_metrics(child, names);
    }
}
