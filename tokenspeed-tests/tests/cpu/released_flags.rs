//! The command lines that a release accepted keep their meaning.
//!
//! Arguments are parsed in order, so a last `-h` checks those before it and runs nothing.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::support::{Finished, Sandbox, list};

const USAGE_ERROR: i32 = 2;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Release {
    operands: BTreeMap<String, String>,
    groups: Vec<Group>,
}

/// Flags that the same commands have.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Group {
    commands: Vec<String>,
    flags: Vec<Flag>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Flag {
    long: String,
    short: Option<String>,
    /// Empty for a switch.
    #[serde(default)]
    values: Vec<String>,
    default: Option<String>,
}

fn release() -> Release {
    toml::from_str(include_str!("../data/command-line-0.1.0.toml")).unwrap()
}

fn for_each_flag(check: impl Fn(&str, &Flag)) {
    for group in release().groups {
        for command in &group.commands {
            for flag in &group.flags {
                check(command, flag);
            }
        }
    }
}

fn parse(line: &str) -> Finished {
    Sandbox::new().run(&format!("{line} -h"))
}

#[track_caller]
fn assert_accepted(line: &str) {
    let run = parse(line);
    assert_eq!(run.status, Some(0), "`{line}` is refused: {}", run.err);
}

#[track_caller]
fn assert_refused(line: &str) {
    assert_eq!(
        parse(line).status,
        Some(USAGE_ERROR),
        "`{line}` is accepted"
    );
}

/// The flag's entry in the command's help, from the end of its name.
fn help_of(command: &str, flag: &Flag) -> String {
    let help = parse(command).expect(0).out;
    let starts_entry = |line: &&str| {
        let mut names = line
            .split_whitespace()
            .take_while(|word| word.starts_with('-'));
        names.any(|name| name == flag.long)
    };
    let mut lines = help.lines().skip_while(|line| !starts_entry(line));
    let Some(first) = lines.next() else {
        panic!("the help of `{command}` lacks {}", flag.long);
    };

    let (_, first) = first.split_once(&flag.long).unwrap();
    let rest = lines.take_while(|line| !line.is_empty() && !line.trim_start().starts_with('-'));
    [first].into_iter().chain(rest).collect()
}

/// Turns `<FILE>...` into `<_>...`, since an operand's name may change.
fn without_name(operand: &str) -> String {
    let name = operand.trim_matches(['<', '>', '[', ']', '.']);
    if name.starts_with('-') {
        operand.into()
    } else {
        operand.replace(name, "_")
    }
}

#[test]
fn each_command_takes_the_same_operands() {
    for (command, operands) in release().operands {
        let help = parse(&command).expect(0).out;
        let usage = help
            .lines()
            .find(|line| line.starts_with("Usage:"))
            .unwrap();

        let found: Vec<_> = usage
            .split_whitespace()
            .filter(|word| word.starts_with(['-', '<', '[']) && *word != "[OPTIONS]")
            .map(without_name)
            .collect();
        assert_eq!(found.join(" "), operands, "{usage}");

        // A command that is gone would be taken for a kernel's name, and show the main help.
        if let Some((_, subcommand)) = command.split_once(' ') {
            assert!(usage.contains(subcommand), "`{command}` is gone");
        }
    }
    for line in [
        "plain-bench --version",
        "plain-bench -V",
        "plain-bench help list",
    ] {
        Sandbox::new().run(line).expect(0);
    }
}

#[test]
fn each_flag_takes_the_same_values_and_as_many() {
    for_each_flag(|command, flag| {
        for name in flag.short.iter().chain([&flag.long]) {
            if flag.values.is_empty() {
                assert_accepted(&format!("{command} {name}"));
                assert_refused(&format!("{command} {name}=true"));
            }
            for value in &flag.values {
                assert_accepted(&format!("{command} {name} {value}"));
            }
        }

        if !flag.values.is_empty() {
            // The help shows an optional value as `[<N>]`, and several as `<N>...` or `<N> <N>`.
            let help = help_of(command, flag);
            let words: Vec<_> = help.split_whitespace().collect();
            let takes_one = words[0].ends_with('>') && !words[1].starts_with('<');
            assert!(takes_one, "{command} {}{help}", flag.long);
        }
    });
}

#[test]
fn each_flag_has_the_same_default() {
    for_each_flag(|command, flag| {
        let Some(released) = &flag.default else {
            return;
        };
        let help = help_of(command, flag);
        let default = help
            .split_once("[default: ")
            .and_then(|(_, rest)| rest.split([',', ']']).next())
            .map(|default| default.trim_matches('"'));
        assert_eq!(default, Some(released.as_str()), "{command} {}", flag.long);
    });
}

/// These defaults depend on other flags, so the help only describes them.
#[test]
fn a_run_has_the_defaults_that_the_help_describes() {
    let line = "plain-bench cpu_dot_mm --shapes M=1,N=2,K=3 --device cpu --cache warm --time-budget 60 --format json";
    let save = Sandbox::new().run(line).expect(0).json();
    let result = &save["results"][0];
    assert_eq!(result["dtype"], "torch.bfloat16");
    assert_eq!(list(&result["timing"]["samples_us"]).len(), 100);
}

/// The bench reads `--device` only when it runs, so `-h` does not check it.
#[test]
fn each_device_name_is_known() {
    let is_known = |device: &str| {
        let run = Sandbox::new().run(&format!("plain-bench list --device {device}"));
        !run.err.contains("unknown device")
    };
    for device in ["auto", "cpu", "cuda", "cuda:1"] {
        assert!(is_known(device), "{device}");
    }
    assert!(!is_known("abacus"));
}

#[test]
fn each_alias_of_an_op_or_a_key_names_the_same_problem() {
    const HEADS: &str = "num_kv_heads=1,head_dim=64";

    let explain = |op: &str, shape: &str| {
        let line = format!("plain-bench explain --device cpu --op {op} --shapes {shape}");
        Sandbox::new().run(&line).expect(0).out
    };
    let decode = format!("batch=2,seq_len=3,num_q_heads=4,{HEADS}");
    let prefill = format!("batch_size=2,total_q=6,num_q_heads=4,{HEADS}");

    for alias in ["attn.decode", "attention.mha_decode_with_kvcache"] {
        assert_eq!(
            explain(alias, &decode),
            explain("attention.decode", &decode)
        );
    }

    let rope = "num_tokens=2,num_q_heads=4,num_kv_heads=1,head_size=64";
    let mlp = "M=1,hidden=64,intermediate=128,blocks=1";
    for (op, shape, key, alias) in [
        ("activation.silu_and_mul", "M=2,N=8", "M", "num_tokens"),
        (
            "activation.silu_and_mul",
            "M=2,N=8",
            "N",
            "intermediate_size",
        ),
        ("attention.decode", &decode, "batch", "batch_size"),
        ("attention.decode", &decode, "seq_len", "context_len"),
        ("attention.decode", &decode, "num_q_heads", "heads"),
        ("attention.decode", &decode, "num_q_heads", "num_heads"),
        ("attention.mha_prefill", &prefill, "batch_size", "batch"),
        ("attention.mha_prefill", &prefill, "total_q", "num_tokens"),
        ("embedding.rope", rope, "head_size", "head_dim"),
        ("gemm.bmm", "B=2,M=3,N=4,K=8", "B", "batch"),
        ("mlp.decode", mlp, "M", "num_tokens"),
        ("mlp.decode", mlp, "hidden", "hidden_size"),
        ("mlp.decode", mlp, "intermediate", "intermediate_size"),
        ("norm.rmsnorm", "M=2,N=8", "M", "num_tokens"),
        ("norm.rmsnorm", "M=2,N=8", "N", "hidden_size"),
        (
            "quantization.fp8_with_scale",
            "M=2,K=128",
            "M",
            "num_tokens",
        ),
        (
            "quantization.fp8_with_scale",
            "M=2,K=128",
            "K",
            "hidden_size",
        ),
        ("sampling.argmax", "M=2,N=8", "M", "batch"),
        ("sampling.argmax", "M=2,N=8", "N", "vocab_size"),
    ] {
        let renamed = shape.replace(&format!("{key}="), &format!("{alias}="));
        assert_ne!(renamed, shape);
        assert_eq!(explain(op, &renamed), explain(op, shape), "{renamed}");
    }
}
